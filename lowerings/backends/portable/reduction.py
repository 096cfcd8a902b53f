"""Sums a float32 buffer into a gradient, in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from inductor_ext.lowerings.backends.portable.context import KERNELS
from inductor_ext.lowerings.backends.portable.launches import body_of
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.module import Body, KernelCall, call, tuple_of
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
def _body(target: str, ranks: tuple[int, int], tile: tuple[int, int], index_type: torch.dtype) -> Body:
    def along(label: str, rank: int, what: str) -> str:
        return tuple_of(f"{label}{dim}_{what}" for dim in range(rank))

    results, terms = (
        call("Dims", f"{label}S", along(label, rank, "SIZE"), along(label, rank, "FROM"))
        for label, rank in zip(("RESULT", "TERM"), ranks, strict=True)
    )
    config = {"results": tile[0], "terms": tile[1], "index_type": index_type}
    arguments = {"source": "VALUES", "results": results, "terms": terms, "each": "EACH", "target": target}
    arguments["target_strides"] = along("RESULT", ranks[0], "TO")
    return body_of([KernelCall(f"{KERNELS}.aux_grads", "sums", config, arguments)])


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
            buffers["PARTS"] = target
        name = "PARTS" if isinstance(target, Buffer) else target
        body = _body(name, (len(self.results), len(self.terms)), tile, torch.int64 if int64_index else torch.int32)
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
    to_partials = [replace(dim, target=_count(results[n + 1 :])) for n, dim in enumerate(results)]
    from_partials = [replace(dim, source=each.target) for dim, each in zip(results, to_partials, strict=True)]
    second = _Sum(shapes, partials, from_partials, [Dim(parts, _count(results), 0)])
    return _Sum(shapes, buffer, to_partials, terms).into(partials, parts) + second.into(name)
