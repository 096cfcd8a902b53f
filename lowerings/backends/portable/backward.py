"""The portable backward: a pass over queries for dQ, then one over keys for dK and dV. Also the parts of it that
complete a backward of another backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from inductor_ext.ir.expr.row_tables import RowTable
from inductor_ext.lowerings.backends.base import Choice, UnscaledSum
from inductor_ext.lowerings.backends.portable import aux_grads, calls
from inductor_ext.lowerings.backends.portable.configs import (
    Tiling,
    fallback_tilings,
    fixup_tiling,
    multiplied_tables,
    padded_widths,
    rows_in,
    tilings,
)
from inductor_ext.lowerings.backends.portable.context import PARTIALS
from inductor_ext.lowerings.backends.portable.forward import tile_order
from inductor_ext.lowerings.backends.portable.launches import context_for, launch_fixups, launch_kernel
from inductor_ext.lowerings.backends.portable.reduction import summed
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer, TensorMeta, long_stride, matrix_strides
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, product

PASSES = ("queries", "keys")


class Targets:
    """Where a pass puts operands' gradients: in place, or as float32 partials that are summed afterwards."""

    def __init__(self, problem: Problem, gradients: Sequence[str], batch: Sequence[Int], num_splits: int = 1) -> None:
        self.names: list[str] = []
        self.buffers: dict[str, Buffer] = {}
        self.integers: dict[str, Integer] = {}
        self.sums = LaunchPlan()
        for name in (name for name in gradients if name in problem.tensors):
            gradient = problem.tensors[name]
            if num_splits == 1 and tuple(batch) == gradient.shape[:-2]:
                self.names.append(name)
                continue
            partials = Buffer(PARTIALS[name], (num_splits, *batch, *gradient.shape[-2:]))
            each = TensorMeta.contiguous(partials.shape[1:])
            self.names.append(partials.name)
            self.buffers[partials.name] = partials
            self.integers |= {**matrix_strides(partials.name, each), f"{partials.name}_STRIDE": long_stride(each.numel)}
            self.sums += summed(problem, partials, TensorMeta.contiguous(partials.shape), name, gradient)


def plan_queries(problem: Problem, tiling: Tiling) -> LaunchPlan:
    targets = Targets(problem, ["DQ"], problem.batch)
    tables = multiplied_tables(problem)
    context = context_for(problem, tiling, problem.seqlen_k, targets=tuple(targets.names), tables=tables)
    integers = {**tile_order(problem, problem.batch_heads, ("K", "V")), **targets.integers}
    grid = problem.batch_heads * ceil_div(problem.seqlen_q, tiling.outer)
    buffers, sums = dict(targets.buffers), targets.sums
    for table, width in tables:
        if table.slot in context.learned_tables:
            by_row = buffers[f"G{table.slot}"] = Buffer(f"G{table.slot}", (*problem.batch, problem.seqlen_q, width))
            sums += aux_grads.plan_table(problem, table, by_row)
    return launch_kernel(problem, calls.backward_dq, context, grid, integers, buffers) + sums


def _shared_axes(problem: Problem) -> tuple[tuple[int, ...], Int, Int]:
    """The batch axes along which keys and values are both the same, their size, and that of the other axes."""
    shared = problem.attention.shared_kv_axes
    others = (size for axis, size in enumerate(problem.batch) if axis not in shared)
    return shared, product(problem.batch[axis] for axis in shared), product(others)


def _tables_by_keys(problem: Problem) -> tuple[tuple[RowTable, int], ...]:
    """Those that the pass over keys multiplies. Loading wider ones is faster: at 64 columns, over three times."""
    return tuple(each for each in multiplied_tables(problem) if each[1] <= 16)


def plan_keys(problem: Problem, tiling: Tiling) -> LaunchPlan:
    """If the sums for dK and dV do not fit the registers together, each gets a launch."""
    wanted = [name for name in ("DK", "DV") if name in problem.tensors]
    if not (wanted or problem.analysis.key_slots):
        return LaunchPlan()
    each_thread = tiling.outer * sum(padded_widths(problem.attention)) // (32 * tiling.warps)
    room = 96 if _tables_by_keys(problem) else 192
    groups = [[name] for name in wanted] if wanted and each_thread > room else [wanted]
    return joined(_plan_keys(problem, tiling, gradients) for gradients in groups)


def _plan_keys(problem: Problem, tiling: Tiling, gradients: Sequence[str]) -> LaunchPlan:
    shared, members, kv_heads = _shared_axes(problem)
    tiles = kv_heads * ceil_div(problem.seqlen_k, tiling.outer)
    # Few long CTAs leave the card idle, more so when a mask makes them uneven.
    waves = 4 if problem.analysis.mask or problem.analysis.band else 1
    wanted = problem.device.num_sms * waves * (128 // max(tiling.outer, 64))
    num_splits = min(hint(members), 1 << max(wanted // hint(tiles), 1).bit_length() - 1)
    batch = [1 if axis in shared else size for axis, size in enumerate(problem.batch)]
    targets = Targets(problem, gradients, batch, num_splits)
    fields = {"shared": shared, "targets": tuple(targets.names), "tables": _tables_by_keys(problem)}
    context = context_for(problem, tiling, problem.seqlen_q, **fields)
    integers = {
        **tile_order(problem, kv_heads, ("Q", "DO")),
        "MEMBERS": members,
        "SPLITS": num_splits,
    } | targets.integers
    return (
        launch_kernel(problem, calls.backward_dkdv, context, tiles * num_splits, integers, targets.buffers)
        + targets.sums
    )


def pass_tilings(problem: Problem, name: str, fallbacks: bool = False) -> list[Tiling]:
    """For one of PASSES, best guess first."""
    options = tilings(problem, name, problem.seqlen_q if name == "queries" else problem.seqlen_k)
    return fallback_tilings(options[0]) if fallbacks else options


def one_pass(problem: Problem, name: str, tiling: Tiling) -> Choice:
    return Choice(f"triton {tiling}", partial(plan_queries if name == "queries" else plan_keys, problem, tiling))


def both_passes(problem: Problem, queries: Tiling, keys: Tiling) -> Choice:
    def plan() -> LaunchPlan:
        return plan_queries(problem, queries) + plan_keys(problem, keys)

    slots = tuple(table.slot for table, _ in multiplied_tables(problem))
    return Choice(f"triton {queries} + {keys}", plan, dbias_slots=slots)


def why_no_fixup(problem: Problem) -> str | None:
    """The fix-up adds to each gradient in place, so each element must have one writer."""
    attention = problem.attention
    if attention.key.spans != attention.value.spans or problem.tensors["Q"].shape[:-2] != problem.batch:
        return "the query is shared along a batch axis, or the key and the value are shared along different ones"
    return None


def dq_accumulator(problem: Problem) -> Buffer:
    """dQ's sum in float32. Its rows are those of the kept output if they have room, so that it can take its memory."""
    query, value = problem.attention.query.head_dim, problem.attention.value.head_dim
    return Buffer(
        "DQ32", (problem.batch_heads, problem.seqlen_q, max(query, value)), "OUT32" if value >= query else None
    )


def dq_sum(problem: Problem) -> UnscaledSum:
    buffer, shape = dq_accumulator(problem), problem.tensors["DQ"].shape
    meta = replace(TensorMeta.contiguous((*shape[:-1], buffer.shape[-1])), shape=shape)
    return UnscaledSum(buffer, meta, problem.analysis.score_scale)


def plan_preprocess(problem: Problem, accumulator: Buffer | None = None, own_delta: bool = False) -> LaunchPlan:
    """Fills STATS with each row's shift and delta for another backend, and zeroes COUNTER and the accumulator."""
    has_deltas = "DELTAS" in problem.workspace
    tiling = Tiling(rows_in(8192, padded_widths(problem.attention)[1]) if own_delta or has_deltas else 32, 16, 4, 1)
    context = context_for(problem, tiling, zeroes_dq=bool(accumulator), own_delta=own_delta, has_deltas=has_deltas)
    integers: dict[str, Int] = tile_order(problem, problem.batch_heads, ("K", "V"))
    if accumulator is not None:
        integers["DQ32_s0"] = Integer(accumulator.shape[-1], aligns=True)
    grid = problem.batch_heads * ceil_div(problem.seqlen_q, context.tiling.outer)
    return launch_kernel(
        problem, calls.backward_preprocess, context, grid, integers, {"DQ32": accumulator} if accumulator else {}
    )


def plan_fixup(
    problem: Problem, passes: Sequence[str] = PASSES, dq: UnscaledSum | None = None, clamps: bool = True
) -> LaunchPlan:
    """Adds the hard rows' part to the gradients that a fast path has stored, or to the sum `dq`.

    `clamps` is what that path gave `TileCode.score_mod`.
    """
    mends_overflow = not clamps and problem.analysis.shrink != 1
    shared, members, kv_heads = _shared_axes(problem)
    work = {
        "queries": ("QUERY", calls.backward_dq, problem.batch_heads, problem.seqlen_q, ("DQ",), ()),
        "keys": ("KEY", calls.backward_dkdv, kv_heads, problem.seqlen_k, ("DK", "DV"), shared),
    }
    fixups = {}
    for name in passes:
        position, caller, matrices, length, gradients, summed_axes = work[name]
        tiling, targets = fixup_tiling(problem, name, length), tuple(x for x in gradients if x in problem.tensors)
        options = {"adds_to_dq32": dq is not None, "mends_overflow": mends_overflow, "is_fixup": True}
        context = context_for(problem, tiling, shared=summed_axes, targets=targets, **options)
        fixups[position] = caller, context, matrices * ceil_div(length, tiling.outer)
    integers, buffers = ({}, {}) if dq is None else (matrix_strides("DQ32", dq.meta), {"DQ32": dq.buffer})
    return launch_fixups(problem, fixups, {"MEMBERS": members, **integers}, buffers)


def plan_flat_rows(problem: Problem, dq: UnscaledSum | None) -> LaunchPlan:
    """Adds their part to the gradients, or to the sum `dq`. Only a fix-up marks rows as flat."""
    if problem.analysis.flat_rows is None or not problem.spreads:
        return LaunchPlan()
    shared, members, kv_heads = _shared_axes(problem)
    targets = tuple(name for name in PARTIALS if name in problem.tensors)
    # Each CTA walks through a whole head alone, so it needs many loads in flight.
    tiling = Tiling(128, 128, 8, 2) if problem.device.shared_memory > 200 * 1024 else Tiling(64, 64, 8, 1)
    context = context_for(problem, tiling, shared=shared, targets=targets, adds_to_dq32=dq is not None)
    integers, buffers = ({}, {}) if dq is None else (matrix_strides("DQ32", dq.meta), {"DQ32": dq.buffer})
    return launch_kernel(
        problem, calls.backward_flat_rows, context, kv_heads, {"MEMBERS": members, **integers}, buffers
    )
