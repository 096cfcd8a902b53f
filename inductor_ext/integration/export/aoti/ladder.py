"""Calls of a site at other sizes than the example's, for which a package is to hold plans as well."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import sympy
import torch
from torch import Tensor

from inductor_ext.guard.reference import eager
from inductor_ext.ir.index import BLOCK, FEW_QUERIES, dynamic_size
from inductor_ext.ir.reference import Ref
from inductor_ext.ir.shapes import Geometry, resolve
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.ir.stored import StoredSite
from inductor_ext.runtime.launcher import Arguments
from inductor_ext.runtime.unfused import original_of

aten = torch.ops.aten

Range = tuple[int, float]  # of a dynamic size, with both ends

BATCHES, LENGTHS, FEW = (256, 16, 2, 1), (4096, 1024, 128), (FEW_QUERIES - 1, 1)
QUERIES = (1023, *FEW)  # where the keys have a length of their own
MAX_BYTES = 2**30  # of one call's inputs
MAX_LOOKED_UP = 2**24  # elements
_LOOKUPS = (aten.index, aten.index_select, aten.embedding, aten.gather)


def _lengths(most: float) -> Iterator[int]:
    """Kernels differ by whether a length is whole tiles, whole vectors or neither."""
    for level in LENGTHS:
        top = int(min(level, most))
        yield from (top // BLOCK * BLOCK, (top - 8) // 16 * 16 + 8, (top - 1) | 1)
    yield from FEW


def _within(values: Iterable[int], least: int, most: float) -> list[int]:
    least = 1 if least <= 2 else least  # export takes every dynamic size to be at least 2
    return [value for value in dict.fromkeys(int(min(each, most)) for each in values) if value >= least] or [least]


def _sizes(spec: SiteSpec, example: Sequence[int], ranges: Sequence[Range]) -> Iterator[tuple[int, ...]]:
    """Sizes of one kind move together. Those that are neither a batch size nor a length stay."""
    binding, symbols = spec.binding, [dynamic_size(number) for number in range(len(example))]
    queries, keys = binding.queries.free_symbols, binding.keys.free_symbols - binding.queries.free_symbols
    batch = sympy.Mul(*binding.batch).free_symbols - queries - keys
    changes = []
    for members, values in ((batch, BATCHES), (queries, QUERIES if keys else None), (keys, None)):
        if numbers := [number for number, symbol in enumerate(symbols) if symbol in members]:
            least, most = max(ranges[n][0] for n in numbers), min(ranges[n][1] for n in numbers)
            changes.append([dict.fromkeys(numbers, x) for x in _within(values or _lengths(most), least, most)])
    for combination in itertools.product(*changes):
        changed = {number: value for part in combination for number, value in part.items()}
        yield tuple(changed.get(number, value) for number, value in enumerate(example))


def _strides(tensor: Tensor, shape: Sequence[int], order: tuple[int, ...]) -> list[int]:
    """With the gaps that the example has, as a slice of a packed projection or of a cache does."""
    strides, old_extent, extent = [0] * len(shape), 1, 1
    for dim in reversed(order):
        old = tensor.stride(dim) if tensor.shape[dim] > 1 else old_extent
        strides[dim] = extent if old <= old_extent else old * math.ceil(extent / old)
        old_extent, extent = max(old, old_extent) * tensor.shape[dim], strides[dim] * shape[dim]
    return strides


def _stretched(tensor: Tensor, shape: Sequence[int], order: tuple[int, ...]) -> Tensor:
    """Each element is repeated or dropped, so that a mask keeps its outline. What shrinks goes first."""
    result = tensor.new_empty_strided(shape, _strides(tensor, shape, order))
    for dim in sorted(range(len(shape)), key=lambda dim: shape[dim] > tensor.shape[dim]):
        if (old := tensor.shape[dim]) != (new := shape[dim]):
            tensor = tensor.index_select(dim, torch.arange(new, device=tensor.device) * old // new)
    return result.copy_(tensor)


def _require_valid(site: StoredSite, spec: SiteSpec, arguments: Arguments) -> None:
    """A range does not say all that sizes must meet. An index past its table would end the process on a card."""
    nodes, sizes = spec.reference.nodes, arguments.sizes

    def run(device: str, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        original = original_of(site.spec(torch.device(device), spec.settings), arguments)
        return eager.run(replace(original, dropout=0.0), inputs, wanted=[*map(Ref, wanted)]) if wanted else []

    shapes = [resolve(node.shape, sizes) for node in nodes]
    found = run("meta", [each.to("meta") for each in arguments.inputs], range(len(nodes)))
    if any(isinstance(each, Tensor) and each.shape != shape for each, shape in zip(found, shapes, strict=True)):
        raise ValueError("an operation has another shape than the site says")
    kinds = [getattr(node.target, "overloadpacket", None) for node in nodes]
    lookups = [number for number, node in enumerate(nodes) if kinds[number] in _LOOKUPS and not node.on_path]
    if any(math.prod(shapes[number]) > MAX_LOOKED_UP for number in lookups):
        raise ValueError("its indices are too many to check")
    operands = spec.binding.inputs_of("query", "key", "value")
    if lookups:
        run("cpu", [x.to("meta" if n in operands else "cpu") for n, x in enumerate(arguments.inputs)], lookups)


def other_calls(site: StoredSite, spec: SiteSpec, example: Arguments, ranges: Sequence[Range]) -> Iterator[Arguments]:
    """The example's own data, stretched to each of a ladder of sizes that the program allows and the card can hold."""
    for sizes in _sizes(spec, example.sizes, ranges):
        geometry = Geometry(spec.binding, sizes)
        shapes = [
            resolve(site.inputs[number].shape, sizes) if number in site.inputs else tensor.shape
            for number, tensor in enumerate(example.inputs)
        ]
        size = sum(math.prod(shape) * tensor.itemsize for shape, tensor in zip(shapes, example.inputs, strict=True))
        is_empty = min(*geometry.batch, geometry.queries, geometry.keys) < 1
        if is_empty or size > MAX_BYTES or sizes == tuple(example.sizes):
            continue
        try:
            orders = (each.order for each in spec.binding.inputs)
            arguments = example._replace(inputs=[*map(_stretched, example.inputs, shapes, orders)], sizes=sizes)
            _require_valid(site, spec, arguments)
        except (RuntimeError, IndexError, ValueError):
            continue
        yield arguments
