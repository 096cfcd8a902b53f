"""Sums a float32 buffer into a gradient, in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from inductor_ext.lowerings.backends.portable.launches import TEMPLATES
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.launches import Body, launch
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.shapes import Shapes, TensorMeta
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, largest, product

LONG_LOOP = 16  # iterations, above which a few CTAs' sums are cut into parts


@dataclass(frozen=True)
class Dim:
    size: Int
    source: Int  # strides
    target: Int  # 0 along a dimension that is summed


def merged(dims: Sequence[Dim]) -> list[Dim]:
    """Each dimension costs the kernel a division for each element."""
    found: list[Dim] = []
    for dim in dims:
        if found and (found[-1].source, found[-1].target) == (dim.size * dim.source, dim.size * dim.target):
            found[-1] = replace(dim, size=found[-1].size * dim.size)
        else:
            found.append(dim)
    return found or [Dim(1, 0, 0)]


def _count(dims: Sequence[Dim]) -> Int:
    return product(dim.size for dim in dims)


@lru_cache(maxsize=256)
def _body(target: str, ranks: tuple[int, int], tile: tuple[int, int], dtype: torch.dtype, dialect: Dialect) -> Body:
    context = {"ranks": ranks, "tile": tile, "rounded": dialect.narrow("total", dtype), "wide": dialect.wide}
    return Body("attention_sums", source.render(TEMPLATES / "sums.py.jinja", names=("VALUES", target), **context))


@dataclass(frozen=True)
class _Sum:
    """For each element along `results`, the sum along `terms`."""

    shapes: Shapes
    values: Buffer
    results: list[Dim]
    terms: list[Dim]

    @property
    def tile(self) -> tuple[int, int]:
        """Results and terms that a CTA takes at once."""
        length = hint(_count(self.terms))
        return (
            (1024, 1) if length < 8 else (1, 2048) if hint(self.terms[-1].source) == 1 and length >= 256 else (128, 8)
        )

    def into(self, target: str | Buffer, parts: int = 1) -> LaunchPlan:
        """A gradient of the call, or a buffer with room for each part's sums."""
        shapes, tile, dims = self.shapes, self.tile, (*self.results, *self.terms)
        count, length = _count(self.results), _count(self.terms)
        integers = {"RESULTS": count, "TERMS": length, "EACH": ceil_div(length, parts * tile[1]) * tile[1]}
        for label, own in (("RESULT", self.results), ("TERM", self.terms)):
            for n, dim in enumerate(own):
                integers |= {f"{label}{n}_SIZE": dim.size, f"{label}{n}_FROM": dim.source, f"{label}{n}_TO": dim.target}
        int64_index = sum(dim.size * largest(dim.source, dim.target) for dim in dims) >= 2**30
        buffers = {"VALUES": self.values}
        if isinstance(target, Buffer):
            name, dtype, buffers["PARTS"] = "PARTS", torch.float32, target
        else:
            name, dtype = target, shapes.tensors[target].dtype
        dialect = Dialect("tl", shapes.device.interpreted, int64_index)
        body = _body(name, (len(self.results), len(self.terms)), tile, dtype, dialect)
        return launch(shapes, body, parts * ceil_div(count, tile[0]), integers, buffers)


def summed(shapes: Shapes, buffer: Buffer, values: TensorMeta, name: str, gradient: TensorMeta) -> LaunchPlan:
    """`gradient.copy_(values.sum_to_size(gradient.shape))`, for layouts that start at the buffer and at `name`."""
    strides = (0,) * (len(values.shape) - len(gradient.shape)) + gradient.strides
    dims = [Dim(*each) for each in zip(values.shape, values.strides, strides, strict=True) if each[0] != 1]
    results, terms = (merged([dim for dim in dims if bool(dim.target) == kept]) for kept in (True, False))
    whole = _Sum(shapes, buffer, results, terms)
    grid, iterations = (
        ceil_div(hint(_count(own)), size) for own, size in zip((results, terms), whole.tile, strict=True)
    )
    parts = min(2 * shapes.device.num_sms // grid, iterations // 4) if iterations > LONG_LOOP else 0
    if parts < 2:
        return whole.into(name)
    partials = Buffer(f"{name}_PARTS", (parts, _count(results)))
    packed = [replace(dim, target=_count(results[n + 1 :])) for n, dim in enumerate(results)]
    unpacked = [replace(dim, source=each.target) for dim, each in zip(results, packed, strict=True)]
    second = _Sum(shapes, partials, unpacked, [Dim(parts, _count(results), 0)])
    return _Sum(shapes, buffer, packed, terms).into(partials, parts) + second.into(name)
