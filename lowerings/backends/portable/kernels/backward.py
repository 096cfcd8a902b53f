"""What the backward kernels share: each row's statistics, and a tile's gradients.

The statistics are float32 planes of `[batch positions, queries padded to a block]`. The last holds a flag for
each group of 16 rows: whether any may be hard.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.flat_rows import FLAT
from inductor_ext.lowerings.backends.portable.kernels.tiles import SCAN
from inductor_ext.lowerings.block_mask.lookup import BLOCK
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.floats import LN2
from inductor_ext.lowerings.device_code.softmax import relative, shifted
from inductor_ext.lowerings.device_code.static import constant

SHIFT = constant(0)  # turns logits into probabilities; +inf in hard rows
NET_DELTA = constant(1)  # delta less dlse, times `ScoreAnalysis.early_scale`; 0 in hard rows
DELTA = constant(2)
LOG_SUM = constant(3)  # in base 2, where `config.precise` keeps it out of the shift
_FLAGS = constant(4)
GROUP = constant(16)


class Statistics(NamedTuple):
    planes: tl.tensor
    plane_stride: tl.tensor
    # As the forward has left them, and the gradient of its log-sum-exp.
    row_max: tl.tensor = None
    row_sum: tl.tensor = None
    dlse: tl.tensor = None


class EasyRows(NamedTuple):
    shift: tl.tensor
    delta: tl.tensor
    log_sum: tl.tensor


class HardRows(NamedTuple):
    is_hard: tl.tensor
    top: tl.tensor
    total: tl.tensor
    delta: tl.tensor
    dlse: tl.tensor


@triton.jit
def padded_queries(problem: DeviceProblem) -> tl.tensor:
    return tl.cdiv(problem.seqlen_q, BLOCK) * BLOCK


@triton.jit
def plane_of(problem: DeviceProblem, stats: Statistics, plane: tl.constexpr, bi: tl.tensor) -> tl.tensor:
    return stats.planes + bi.to(tl.int64) * padded_queries(problem) + plane * stats.plane_stride


@triton.jit
def _num_flags(problem: DeviceProblem) -> tl.tensor:
    return tl.cdiv(problem.seqlen_q, BLOCK) * (BLOCK // GROUP)


@triton.jit
def flags_of(problem: DeviceProblem, stats: Statistics, bi: tl.tensor) -> tl.tensor:
    return stats.planes + _FLAGS * stats.plane_stride + bi.to(tl.int64) * _num_flags(problem)


@triton.jit
def any_flagged(problem: DeviceProblem, stats: Statistics, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Whether the batch positions from `first` to `last` may have a hard row."""
    flags, count = flags_of(problem, stats, first), (last - first + 1) * _num_flags(problem)
    found = tl.zeros([SCAN], tl.int1)
    for start in range(0, count, SCAN):
        found |= tl.load(flags + start + tl.arange(0, SCAN), mask=tl.arange(0, SCAN) < count - start, other=0.0) > 0
    return tl.max(found.to(tl.int32)) > 0


@triton.jit
def load_row_stats(
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    stats: Statistics,
    bi: tl.tensor,
    i: tl.tensor,
    ok: tl.tensor,
    takes_all: tl.tensor = None,
) -> tl.tuple:
    """`HardRows` for the careful path, which easy rows join if it `takes_all`, and `EasyRows` for the fast one."""
    if mods.kind == "careful":
        row = bi.to(tl.int64) * problem.seqlen_q
        top = tl.load(stats.row_max + row + i, mask=ok, other=0.0)
        total = tl.load(stats.row_sum + row + i, mask=ok, other=1.0)
        # A row that the forward found easy is hard too if the backward's preprocessing has taken it off the fast path.
        is_off = tl.load(plane_of(problem, stats, SHIFT, bi) + i, mask=ok, other=0.0) == float("inf")
        if takes_all is not None:
            is_off |= takes_all
        is_hard = (((total > 0) == 0) | (is_off & (top < float("inf")))) & (total != FLAT)
        delta = tl.load(plane_of(problem, stats, DELTA, bi) + i, mask=ok, other=0.0)
        dlse = 0.0 if stats.dlse is None else tl.load(stats.dlse + row + i, mask=ok, other=0.0)
        return HardRows(is_hard, tl.where(total > 0, top * LN2, top), tl.abs(total), delta, dlse)
    else:
        shift = tl.load(plane_of(problem, stats, SHIFT, bi) + i)
        delta = tl.load(plane_of(problem, stats, NET_DELTA, bi) + i)
        return EasyRows(shift, delta, tl.load(plane_of(problem, stats, LOG_SUM, bi) + i) if config.precise else 0.0)


@triton.jit
def tile_gradients(
    config: tl.constexpr,
    mods: tl.constexpr,
    s: tl.tensor,
    dp: tl.tensor,
    rows: tl.tuple,
    positions: tl.tuple,
    closure: tl.tuple,
    ok: tl.tensor,
) -> tl.tuple:
    """Logits, weights, and the gradients of the scores and of aux tensors. Each path has zeros in the other's rows."""
    x, closure = mods.score_mod(s, positions, closure)
    if mods.kind == "careful":
        p = tl.where(rows.is_hard if ok is None else rows.is_hard & ok, relative(x, rows.top) / rows.total, 0.0)
    else:
        if ok is not None:
            x = tl.where(ok, x, float("-inf"))
        exponent = shifted(x, mods.factor, rows.shift)
        p = tl.exp2(exponent - rows.log_sum if config.precise else exponent)
    weights, _, closure = mods.prob_mod(p, closure)
    ds, aux_grads = mods.score_grad(dp, rows.delta, rows.dlse if mods.kind == "careful" else None, closure)
    return x, weights, ds, aux_grads


@triton.jit
def add_row_sums(sums: tl.tuple, tiles: tl.tuple) -> tl.tuple:
    """Adds the sums along each tile's rows to one of the first `sums`. A row table's tile comes summed by column."""
    added = ()
    for n in tl.static_range(len(sums)):
        if n >= len(tiles):
            added += (sums[n],)
        else:
            added += (sums[n] + (tl.sum(tiles[n], 1, keep_dims=True) if sums[n].shape[1] == 1 else tiles[n]),)
    return added
