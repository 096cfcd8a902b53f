"""Searches the biases that a mask is added to. In eager a NaN or an infinity there outlasts the mask."""

from __future__ import annotations

from functools import lru_cache

import torch

from inductor_ext.lowerings.analysis.masks import overwhelming
from inductor_ext.lowerings.backends.portable.context import KERNELS
from inductor_ext.lowerings.backends.portable.launches import body_of
from inductor_ext.lowerings.backends.portable.reduction import Dim, merged
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.module import Body, KernelCall, tuple_of
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer
from inductor_ext.lowerings.sizes import ceil_div, hint, product

CHUNK = 4096  # elements that a CTA reads at once
MAX_FLAGS = 1024  # one for each CTA of each bias; the fix-up loads them at once


@lru_cache(maxsize=256)
def _body(slot: int, sign: int, limit: float, rank: int, int64_index: bool) -> Body:
    config = {"sign": sign, "limit": limit, "chunk": CHUNK, "index_type": torch.int64 if int64_index else torch.int32}
    sizes, strides = (tuple_of(f"{name}{dim}" for dim in range(rank)) for name in ("SIZE", "STRIDE"))
    arguments = {"bias": aux_name(slot), "count": "COUNT", "sizes": sizes, "strides": strides}
    return body_of(
        [KernelCall(f"{KERNELS}.scans", "bias_scan", config, {**arguments, "flags": "BIAS_FLAGS + FIRST_FLAG"})]
    )


def _grid(problem: Problem) -> int:
    biases = problem.analysis.masked_biases
    chunks = max(ceil_div(hint(problem.tensors[aux_name(slot)].numel), CHUNK) for slot, _ in biases)
    return max(1, min(chunks, 4 * problem.device.num_sms, MAX_FLAGS // len(biases)))


def flags(problem: Problem) -> Buffer:
    """Each is 0, or NaN if its CTA has found something."""
    return Buffer("BIAS_FLAGS", (len(problem.analysis.masked_biases) * _grid(problem),))


def _plan_one(problem: Problem, number: int, slot: int, sign: int) -> LaunchPlan:
    tensor, grid = problem.tensors[aux_name(slot)], _grid(problem)
    dims = [Dim(size, stride, 0) for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    if not (problem.is_general and dims):
        dims = merged(sorted((dim for dim in dims if dim.source), key=lambda dim: -hint(dim.source)))
    count = product(dim.size for dim in dims)
    integers = {"COUNT": Integer(count), "FIRST_FLAG": Integer(number * grid)}
    for n, dim in enumerate(dims):
        integers |= {f"SIZE{n}": Integer(dim.size), f"STRIDE{n}": Integer(dim.source, unit=True)}
    body = _body(slot, sign, -overwhelming(problem.attention) / 2, len(dims), problem.int64_index or count >= 2**30)
    return launch(problem, body, grid, integers, {"BIAS_FLAGS": flags(problem)})


def plan_scan(problem: Problem) -> LaunchPlan:
    return joined(_plan_one(problem, number, *bias) for number, bias in enumerate(problem.analysis.masked_biases))
