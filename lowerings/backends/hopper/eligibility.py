"""Why the Hopper kernels do not take a call. The portable kernels take everything."""

from __future__ import annotations

import torch

from inductor_ext.ir.expr.simplify import on_both_axes
from inductor_ext.lowerings.analysis.segments import key_segments
from inductor_ext.lowerings.backends.hopper.fetch import fetch_of
from inductor_ext.lowerings.backends.hopper.tiles import is_addressable, segment_tiles
from inductor_ext.lowerings.backends.portable.backward import why_no_fixup
from inductor_ext.lowerings.backends.portable.configs import UNROLLED_OPERATIONS, loads_segments
from inductor_ext.lowerings.problem import MATRICES, Problem
from inductor_ext.lowerings.shapes import TensorMeta
from inductor_ext.lowerings.sizes import largest

MAX_BATCH_AXES = 3  # TMA has five dimensions
MAX_OPERATIONS = UNROLLED_OPERATIONS // 32  # a thread holds at least so many scores
MIN_QUERIES = 33  # a consumer warpgroup works on 64


def why_not_forward(problem: Problem) -> str | None:
    attention = problem.attention
    dtypes = {attention.query.dtype, attention.key.dtype, attention.value.dtype}
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        return "the operands are not all bfloat16 or all float16"
    if any(width % 8 or width > 256 for width in (attention.query.head_dim, attention.value.head_dim)):
        return "a head size is not a multiple of 8 up to 256"
    if attention.value.mod or attention.output_dtype != attention.value.dtype:
        return "the values have a mod, or the output's mod changes its type"
    if attention.key.mod and not _reads_segments(problem):
        return "the keys have a mod, other than a join of two segments with aligned rows"
    if problem.analysis.operations > MAX_OPERATIONS:
        return f"the score has more than {MAX_OPERATIONS} operations"
    if len(problem.batch) > MAX_BATCH_AXES:
        return f"there are more than {MAX_BATCH_AXES} batch axes"
    if problem.seqlen_q < MIN_QUERIES:
        return f"there are fewer than {MIN_QUERIES} queries"
    if problem.int64_index or problem.batch_heads * largest(*problem.lengths) >= 2**36:
        return "positions or offsets need more than 32 bits"
    for name, tensor in problem.tensors.items():
        if name in MATRICES and not (is_addressable(tensor, tensor.strides) and _has_own_rows(tensor)):
            return f"the rows of {name} are not contiguous, distinct and aligned to 16 bytes"
    return _why_not_aux(problem)


def _reads_segments(problem: Problem) -> bool:
    segments = key_segments(problem.attention.key)
    return loads_segments(problem.attention) and all(segment_tiles(problem, each, "K", 64, 64) for each in segments)


def _why_not_aux(problem: Problem) -> str | None:
    """Consumers have no registers to spare for loading whole tiles, which only pays at the edge of a mask."""
    analysis = problem.analysis
    if any(node.op == "load" and on_both_axes(node) for node in analysis.weight.walk()):
        return "a tensor applied after the softmax varies with both the query and the key"
    for slot in analysis.slots("full"):
        if on_both_axes(analysis.loads[slot]) and not fetch_of(problem, slot, "j", 128, 2):
            return "a bias is gathered, or its rows are not contiguous and aligned to 16 bytes"
    return None


def _has_own_rows(tensor: TensorMeta) -> bool:
    return tensor.strides[-2] != 0 or tensor.shape[-2] == 1


def why_not_backward(problem: Problem) -> str | None:
    attention = problem.attention
    if problem.options.deterministic:
        return "its sums have no fixed order, and deterministic algorithms are on"
    if max(attention.query.head_dim, attention.value.head_dim) > 128 and not {"DK", "DV"} & problem.tensors.keys():
        return "a head size is above 128, and neither the key nor the value needs a gradient"
    if problem.analysis.row_slots:
        return "an aux tensor that does not vary with the key needs a gradient"
    return why_no_fixup(problem) or why_not_forward(problem)
