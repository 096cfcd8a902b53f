"""Draws a site's sizes, and lays its operands out in memory."""

import math
from bisect import bisect
from dataclasses import dataclass, replace

import torch

# These keep the float64 reference within about 2 GB.
MOST_SCORES, MOST_ELEMENTS = 2**24, 2**22
MOST_BLOCKS = 9  # in the interpreter, where each takes about 0.1 s
LAYOUTS = {"contiguous": 8, "transposed": 6, "packed": 3, "sliced": 3, "misaligned": 1, "columns": 0.5}


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int

    def along(self, axes):
        sizes = {"b": self.batch, "h": self.heads, "i": self.queries, "j": self.keys}
        return [sizes[axis] for axis in axes]


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _length(rng, least, most):
    length = rng.randint(least, most)
    step = pick(rng, {128: 3, 64: 1, 8: 2, 1: 3})
    aligned = length // step * step + pick(rng, {0: 10, 1: 1, -1: 1})
    return aligned if aligned >= least else length


def _draw_large(rng, regime):
    least, most = {"short": (1, 140), "decode": (100, 4200), "many": (200, 640), "long": (600, 4096)}[regime]
    keys = _length(rng, least, most)
    queries = keys if rng.random() < 0.65 else _length(rng, min(least, 33), most)
    if regime == "decode":
        queries = rng.choice([1, 1, 1, 2, 4, 7, 16, 32, 33])
    # With more tiles than the card has processors, a persistent kernel goes round its rings.
    batch = rng.choice([3, 4, 7, 8, 12, 16] if regime == "many" else [1, 2, 2, 3, 4])
    heads = rng.choice([6, 8, 12, 16] if regime == "many" else [1, 2, 3, 4, 8])
    return batch, heads, queries, keys


def _draw_small(rng):
    keys = _length(rng, *pick(rng, {(1, 70): 1, (129, 400): 3}))
    queries = pick(rng, {keys: 5, _length(rng, 33, 300): 3, rng.choice([1, 4, 32]): 2})
    return *rng.choice([(1, 1), (1, 2), (2, 1), (2, 2), (1, 4)]), queries, keys


def _fits(shape, width, large):
    elements = shape.batch * shape.heads * max(shape.queries, shape.keys) * width
    if large:
        return elements <= MOST_ELEMENTS and math.prod(shape.along("bhij")) <= MOST_SCORES
    return shape.batch * shape.heads * math.ceil(shape.queries / 128) * math.ceil(shape.keys / 128) <= MOST_BLOCKS


def _specialisation(shape):
    """Shapes that agree in this nearly always run the same compiled kernels."""
    tiles = [shape.batch * shape.heads * math.ceil(shape.queries / rows) for rows in (64, 128)]
    lengths = [(math.gcd(length, 128), bisect([1, 32, 64, 128, 511], length - 1)) for length in shape.along("ij")]
    blocks = [math.ceil(shape.keys / size) % 8 == 0 for size in (64, 128)]  # a stride in a BlockMask
    return lengths, blocks, shape.queries > 1024, [(count > 66, count > 132) for count in tiles]


def draw_shapes(rng, width, large):
    """One shape, or on a card two that share their kernels."""
    regime = pick(rng, {"short": 1, "decode": 1.5, "many": 3.5, "long": 4}) if large else None
    while True:
        batch, heads, queries, keys = _draw_large(rng, regime) if large else _draw_small(rng)
        groups = [size for size in range(1, heads + 1) if heads % size == 0]
        first = Shape(batch, heads, rng.choice(groups) if rng.random() < 0.4 else heads, queries, keys)
        if _fits(first, width, large):
            break
    for _ in range(200 * large):
        step = 8 * rng.randint(-50, 50)
        other = replace(first, queries=queries + step * (queries > 64), keys=keys + step)
        is_valid = step and min(other.queries, other.keys) > 0 and _fits(other, width, large)
        if is_valid and _specialisation(other) == _specialisation(first):
            return [first, other]
    return [first]


def with_length(shape, length, width, large):
    """As many queries as keys, in as much of the batch as fits."""
    square = replace(shape, queries=length, keys=length)
    smaller = [replace(square, batch=batch) for batch in range(shape.batch, 0, -1)]
    return next((each for each in smaller if _fits(each, width, large)), Shape(1, 1, 1, length, length))


def laid_out(values, layout):
    """`values` as a view of a buffer whose gaps hold NaN, so that a stray read shows."""
    batch, heads, length, width = values.shape

    def buffer(*sizes):
        return values.new_full(sizes, torch.nan)

    views = {
        "contiguous": lambda: buffer(*values.shape),
        "transposed": lambda: buffer(batch, length, heads, width).transpose(1, 2),
        "packed": lambda: buffer(batch, length, 3, heads, width)[:, :, 1].transpose(1, 2),
        "sliced": lambda: buffer(batch, heads, length + 40, width + 8)[:, :, 8 : length + 8, :width],
        "misaligned": lambda: buffer(batch, heads, length, width + 1)[..., 1:],
        "columns": lambda: buffer(batch, heads, width, length).mT,
    }
    return views[layout]().copy_(values)
