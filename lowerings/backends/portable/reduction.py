"""Sums float32 scratch into a gradient. Unlike torch's own operations, these steps need only addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from inductor_ext.lowerings.codegen import compiler, source
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.problem import Call, Run, ceil_div
from inductor_ext.lowerings.steps import Scratch

LONG_LOOP = 16  # steps, above which a few programs' sums are cut into parts


@dataclass(frozen=True)
class Dim:
    size: int
    source: int  # strides
    target: int  # 0 along a dimension that is summed


def _merged(dims: Sequence[Dim]) -> list[Dim]:
    """Each dimension costs the kernel a division for each element."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and (merged[-1].source, merged[-1].target) == (dim.size * dim.source, dim.size * dim.target):
            merged[-1] = replace(dim, size=merged[-1].size * dim.size)
        else:
            merged.append(dim)
    return merged or [Dim(1, 0, 0)]


def _count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


@lru_cache(maxsize=256)
def _kernel(
    names: tuple[str, str], ranks: tuple[int, int], tile: tuple[int, int], dtype: torch.dtype, dialect: Dialect
) -> compiler.Kernel:
    rounded = dialect.narrow("total", dtype)
    body = source.render("sums", names=names, ranks=ranks, tile=tile, rounded=rounded, wide=dialect.wide)
    return compiler.Kernel("attention_sums", body)


def _steps(call: Call, names: tuple[str, str], results: list[Dim], terms: list[Dim], may_cut: bool) -> list[Run]:
    count, length = _count(results), _count(terms)
    tile = (1024, 1) if length < 8 else (1, 2048) if terms[-1].source == 1 and length >= 256 else (128, 8)
    programs, steps = ceil_div(count, tile[0]), ceil_div(length, tile[1])
    parts = min(2 * call.processors // programs, steps // 4) if may_cut and steps > LONG_LOOP else 0
    if parts < 2:
        return [_launch(call, names, results, terms, tile, 1)]
    packed = [replace(dim, target=_count(results[n + 1 :])) for n, dim in enumerate(results)]
    unpacked = [replace(dim, source=each.target) for dim, each in zip(results, packed, strict=True)]
    return [
        Scratch(call.device, {"PARTS": (parts, count)}),
        _launch(call, (names[0], "PARTS"), packed, terms, tile, parts),
        *_steps(call, ("PARTS", names[1]), unpacked, [Dim(parts, count, 0)], may_cut=False),
    ]


def _launch(
    call: Call, names: tuple[str, str], results: list[Dim], terms: list[Dim], tile: tuple[int, int], parts: int
) -> Run:
    count, length = _count(results), _count(terms)
    scalars = {"RESULTS": count, "TERMS": length, "EACH": ceil_div(length, parts * tile[1]) * tile[1]}
    for label, dims in (("RESULT", results), ("TERM", terms)):
        for n, dim in enumerate(dims):
            scalars.update({f"{label}{n}_SIZE": dim.size, f"{label}{n}_FROM": dim.source, f"{label}{n}_TO": dim.target})
    wide = sum(dim.size * max(dim.source, dim.target) for dim in (*results, *terms)) >= 2**30
    dtype = call.tensors[names[1]].dtype if names[1] in call.tensors else torch.float32
    kernel = _kernel(names, (len(results), len(terms)), tile, dtype, Dialect("tl", call.capability == 0, wide))
    target = compiler.Target(call.device, call.card, wide)
    return compiler.bind(kernel, parts * ceil_div(count, tile[0]), call.tensors, scalars, target)


def summed(call: Call, source_name: str, values: Tensor, target_name: str, gradient: Tensor) -> Run:
    """`gradient.copy_(values.sum_to_size(gradient.shape))`, in a fixed order.

    The two tensors give only a layout, which starts at the address of the call's tensor of that name.
    """
    strides = gradient.expand(values.shape).stride()
    dims = [Dim(*each) for each in zip(values.shape, values.stride(), strides, strict=True) if each[0] != 1]
    results, terms = (_merged([dim for dim in dims if bool(dim.target) == kept]) for kept in (True, False))
    return compiler.chain(_steps(call, (source_name, target_name), results, terms, may_cut=True))


def layout(*shape: int) -> Tensor:
    """Stands for contiguous scratch."""
    return torch.empty(shape, device="meta")
