"""The portable forward, and the fix-up that completes a forward of any backend."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from inductor_ext.ir.index import FEW_QUERIES
from inductor_ext.lowerings.backends.base import Choice
from inductor_ext.lowerings.backends.portable import bias_scan, calls
from inductor_ext.lowerings.backends.portable.configs import (
    Tiling,
    fallback_tilings,
    fixup_tiling,
    multiplied_tables,
    padded,
    padded_widths,
    rows_in,
    tilings,
)
from inductor_ext.lowerings.backends.portable.launches import Caller, context_for, launch_fixups, launch_kernel
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import Int, ceil_div, hint

L2_BYTES = 16 * 2**20  # of streamed operands, which the CTAs that run together should stay within
# One CTA joins all splits of so many rows, and reads only about 17 GB/s.
COMBINED_ROWS, COMBINED_BYTES = 16, 2**18
COMBINED_COLUMNS = 16  # for each of its warps
SAMPLES = 4  # of the operands, for the peaks. An H100 has so many SMs beyond a power of two


def tile_order(problem: Problem, batch_heads: Int, streamed: tuple[str, str]) -> dict[str, Int]:
    """The integers of the kernels' `Order`. Without a mask all tiles are equally long."""
    section = 1
    if problem.analysis.mask or problem.analysis.band:
        total = sum(hint(problem.tensors[name].nbytes) for name in streamed)
        section = ceil_div(hint(batch_heads), ceil_div(total, L2_BYTES))
    return {"MATRICES": batch_heads, "SECTION": section}


def _gqa_axis(problem: Problem) -> int | None:
    """A batch axis whose heads can share a tile's rows, since keys, values and the mask are the same along it."""
    attention, mask = problem.attention, problem.analysis.mask
    if problem.is_general or not problem.has_few_queries:
        return None
    for axis in reversed(range(len(problem.batch))):
        is_masked = mask is not None and axis in mask.axes
        if not (attention.key.spans[axis] or attention.value.spans[axis] or is_masked) and problem.batch[axis] > 1:
            return axis
    return None


def _rows(problem: Problem, gqa_axis: int | None) -> tuple[Int, Int]:
    """How many matrices of rows the tiles are cut from, and the rows of each."""
    if gqa_axis is None:
        return problem.batch_heads, problem.seqlen_q
    return problem.batch_heads // problem.batch[gqa_axis], problem.seqlen_q * problem.batch[gqa_axis]


def _num_splits(problem: Problem, tiling: Tiling, gqa_axis: int | None) -> int:
    """For split-KV, with which few queries still fill the card."""
    if problem.is_general:  # the workspace would grow with any number of queries
        return 1
    matrices, rows = map(hint, _rows(problem, gqa_axis))
    for_each_sm = 1 if tiling.outer > 32 else 8 if problem.attention.key.head_dim <= 256 else 2  # CTAs
    wanted = problem.device.num_sms * for_each_sm // (matrices * ceil_div(rows, tiling.outer))
    split_bytes = min(rows, COMBINED_ROWS) * 4 * calls.partial_size(problem.attention)
    return max(1, min(wanted, hint(problem.seqlen_k) // 256, 64, COMBINED_BYTES // split_bytes))


def _score_bounds(problem: Problem) -> tuple[dict[str, Int], dict[str, Buffer]]:
    count = 2 if problem.device.interpreted else min(4 * problem.device.num_sms, 512)
    return {"NUM_NORMS": count}, {"NORMS": Buffer("NORMS", (2 * count,))}


def _watching(problem: Problem) -> dict[str, Any]:
    """Fields of a `Context`. A decode step is too short to hide a sample in."""
    if "PEAKS" not in problem.tensors:
        return {}
    with problem.conditions.for_speed():
        is_decoding = problem.has_few_queries and problem.seqlen_q < problem.seqlen_k
    return {"has_peaks": True, "samples": 0 if is_decoding else 1 if problem.device.interpreted else SAMPLES}


def plan_score_bound(problem: Problem) -> LaunchPlan:
    """What comes before any forward of a site with a `score_limit`."""
    if not problem.analysis.score_limit:
        return LaunchPlan()
    (integers, buffers), rows = _score_bounds(problem), rows_in(8192, padded_widths(problem.attention)[0])
    context = context_for(problem, Tiling(rows, 16, 4, 1))
    search = launch_kernel(problem, calls.score_bound, context, integers["NUM_NORMS"], integers, buffers)
    if not problem.attention.writes:
        return search
    return launch_kernel(problem, calls.write_caches, context, problem.batch_heads) + search  # it must see new keys


def plan_forward(problem: Problem, tiling: Tiling, gqa_axis: int | None = None, num_splits: int = 1) -> LaunchPlan:
    (matrices, rows), (integers, buffers) = _rows(problem, gqa_axis), _score_bounds(problem)
    integers |= {**tile_order(problem, matrices, ("K", "V")), "SPLITS": num_splits}
    partials = (problem.batch_heads, problem.seqlen_q, num_splits, calls.partial_size(problem.attention))
    buffers["PARTS"] = Buffer("PARTS", partials)

    def stage(caller: Caller, tiling: Tiling, inner_length: Int | None, copies: int = 1) -> LaunchPlan:
        fields = {} if caller is calls.forward_split else _watching(problem)
        fields |= {"gqa_axis": gqa_axis, "tables": multiplied_tables(problem)}
        context = context_for(problem, tiling, inner_length, **fields)
        grid = matrices * ceil_div(rows, tiling.outer) * copies
        return launch_kernel(problem, caller, context, grid, integers, buffers)

    if num_splits == 1:
        return stage(calls.forward, tiling, problem.seqlen_k)
    warps = min(max(padded(problem.attention.value.head_dim) // COMBINED_COLUMNS, 4), 16)
    combine = stage(calls.forward_combine, Tiling(COMBINED_ROWS, min(tiling.inner, 32), warps, 1), None)
    return stage(calls.forward_split, tiling, problem.seqlen_k, num_splits) + combine


def choices(problem: Problem, fallbacks: bool = False) -> list[Choice]:
    gqa_axis = _gqa_axis(problem)
    rows = _rows(problem, gqa_axis)[1]

    def choice(tiling: Tiling) -> Choice:
        num_splits = _num_splits(problem, tiling, gqa_axis)
        name = f"triton {tiling}" + ("" if gqa_axis is None else " packed") + (" split" if num_splits > 1 else "")
        whole = Choice(name, partial(plan_forward, problem, tiling, gqa_axis, num_splits), split_kv=num_splits > 1)
        return with_fixup(problem, whole) if problem.spreads else whole

    options = tilings(problem, "forward" if problem.is_general or rows > FEW_QUERIES else "decode", rows)
    return [choice(tiling) for tiling in (fallback_tilings(options[0]) if fallbacks else options)]


def plan_fixup(problem: Problem) -> LaunchPlan:
    """Redoes the hard rows on the careful path."""
    tiling = fixup_tiling(problem, "forward", problem.seqlen_q)
    tiles = problem.batch_heads * ceil_div(problem.seqlen_q, tiling.outer)
    (integers, buffers), scan = _score_bounds(problem), LaunchPlan()
    if problem.spreads and problem.analysis.masked_biases:
        scan, buffers["BIAS_FLAGS"] = bias_scan.plan_scan(problem), bias_scan.flags(problem)
        integers["NUM_FLAGS"] = buffers["BIAS_FLAGS"].shape[0]
    context = context_for(problem, tiling, is_fixup=True, **_watching(problem))
    passes = {"QUERY": (calls.forward_fixup, context, tiles)}
    return scan + launch_fixups(problem, passes, integers, buffers, spare=context.samples)


def _plan_probes(problem: Problem) -> LaunchPlan:
    if not problem.probes:
        return LaunchPlan()
    rows = rows_in(8192, max(padded_widths(problem.attention)))
    context = context_for(problem, Tiling(rows, 16, 4, 1))
    # It loads nothing along the keys, so their number's alignment is not worth a build.
    return launch_kernel(
        problem, calls.unread_keys, context, problem.batch_heads * problem.probes, {"NK": problem.seqlen_k}
    )


def with_fixup(problem: Problem, fast: Choice) -> Choice:
    """A forward that has only the fast path, with the search of unread keys before it and the fix-up after it."""
    return replace(fast, make_plan=lambda: _plan_probes(problem) + fast.plan + plan_fixup(problem))
