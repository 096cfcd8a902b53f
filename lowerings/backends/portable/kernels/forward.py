"""The forward kernels. A CTA owns a tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.careful import Outputs, redo_hard_rows, store_output
from inductor_ext.lowerings.backends.portable.kernels.flat_rows import FLAT, find_flat_rows, mean_value
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrix,
    Operands,
    accumulate,
    added,
    as_factor,
    dense,
    dot_rows,
    load_rows,
    load_sums,
    load_tile,
    operand_at,
    scaled,
    store_rows,
    zero_if_finite,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.rows import check_indices, check_key_indices, write_new_rows
from inductor_ext.lowerings.backends.portable.kernels.scans import Flags, find_cause, is_bounded, sum_flags, take_sample
from inductor_ext.lowerings.backends.portable.kernels.tiles import (
    SCAN,
    Queries,
    Runs,
    live_tiles,
    over_live_tiles,
    own_queries,
    own_run,
    own_tile,
    sampled_tile,
    tiles_in_range,
)
from inductor_ext.lowerings.block_mask.lookup import BLOCK
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, moved, origin, unflatten
from inductor_ext.lowerings.device_code.floats import LN2
from inductor_ext.lowerings.device_code.peaks import INFINITY, largest_size, logit_range, raise_by_rows
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.softmax import (
    RowOutputs,
    RowStats,
    shifted,
    store_row_stats,
    taint_of,
    with_sink,
)
from inductor_ext.lowerings.device_code.static import constant

# In one turn of a fix-up's loop. Most of its time goes into fetching its code, which grows with this.
SCANNED_ROWS = constant(1024)


class Splits(NamedTuple):
    """For split-KV. Each row of each split leaves its accumulator and its statistics in `partials`."""

    partials: tl.tensor
    count: tl.tensor


class _Softmax(NamedTuple):
    acc: tl.tuple
    stats: RowStats


@triton.jit
def _own_queries(config: tl.constexpr, problem: DeviceProblem, number: tl.tensor, order: Order) -> Queries:
    """With GQA packing, the rows of a tile are the few queries of all the heads that share its keys."""
    if config.gqa_axis is None:
        return own_queries(config, problem, number, order)
    else:
        rows = problem.seqlen_q * problem.batch[config.gqa_axis]
        matrix, tile = own_tile(number, tl.cdiv(rows, config.block), order, True)
        gqa_row = tile * config.block + tl.arange(0, config.block)[:, None]
        ok = gqa_row < rows
        gqa_row = tl.where(ok, gqa_row, 0)
        b = unflatten(origin(problem.batch), matrix, problem.batch, config.axes)
        b = moved(b, config.gqa_axis, gqa_row // problem.seqlen_q)
        bi, i = flatten(b, problem.batch), gqa_row % problem.seqlen_q
        return Queries(b, bi, tile * 0, i, problem.seqlen_q, ok, bi.to(tl.int64) * problem.seqlen_q + i)


@triton.jit
def _empty_softmax(config: tl.constexpr) -> _Softmax:
    # Columns, not vectors: only then does Triton keep them in the products' layout when a mask is loaded.
    row_max, zero = tl.full([config.block, 1], config.floor, tl.float32), tl.zeros([config.block, 1], tl.float32)
    return _Softmax(zeros(config.block, config.v), RowStats(row_max, zero, zero))


@triton.jit
def _step(
    softmax: _Softmax,
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    j0: tl.tensor,
    q: tl.tuple,
    keys: Matrix,
    values: Matrix,
    closure: tl.tuple,
) -> _Softmax:
    stats, length = softmax.stats, problem.seqlen_k if mods.checks_bounds else None
    j = j0 + tl.arange(0, mods.size)[None, :]
    k = as_factor(load_tile(keys, config.k, j0, mods.size, length), config.k)
    s = dot_rows(q, k)
    x, closure = mods.score_mod(s, (j0, j), closure)
    if mods.checks_bounds:
        x = tl.where(j < problem.seqlen_k, x, float("-inf"))
    row_max = tl.maximum(stats.max, tl.max(x, 1, keep_dims=True) * mods.factor)
    p = tl.exp2(shifted(x, mods.factor, row_max))
    weights, counted, _ = mods.prob_mod(p, closure)
    alpha = tl.exp2(stats.max - row_max)
    row_sum, exact_sum = stats.sum * alpha + tl.sum(counted, 1, keep_dims=True), stats.exact_sum
    if config.has_exact_sum:
        exact_sum = exact_sum * alpha + tl.sum(p, 1, keep_dims=True)
    if config.value_in_key:
        v = k[: len(config.v.chunks)]
    else:
        v = as_factor(load_tile(values, config.v, j0, mods.size, length), config.v)
    return _Softmax(accumulate(scaled(softmax.acc, alpha), weights, v, config.v), RowStats(row_max, row_sum, exact_sum))


@triton.jit
def _share(tiles: tl.tensor, split: tl.tensor, num_splits: tl.tensor) -> tl.tuple:
    return tiles * split // num_splits, tiles * (split + 1) // num_splits


@triton.jit
def _online_softmax(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    queries: Queries,
    closure: tl.tuple,
    new_rows: tl.tuple,
    split: tl.tensor = 0,
    num_splits: tl.tensor = 1,
) -> _Softmax:
    """The fast path, over one split of the live keys."""
    q = as_factor(load_rows(operand_at(operands.q, config.q, queries.b), config.q, queries.i, queries.ok), config.q)
    if config.writes_caches:
        write_new_rows(config, problem, operands, queries.b, new_rows)
    fixed = q, operand_at(operands.k, config.k, queries.b), operand_at(operands.v, config.v, queries.b), closure
    softmax = _empty_softmax(config)
    if config.key_range is None:
        live = live_tiles(problem, queries.b, queries.i0, queries.end, config.full.size, False)
        begin, end = _share(live.num_live, split, num_splits)
        softmax = over_live_tiles(_step, softmax, config, problem, live, begin, end, fixed)
    else:
        first, stop = tiles_in_range(config, problem, queries, closure, config.partial.size)
        begin, end = _share(stop - first, split, num_splits)
        for n in tl.range(first + begin, first + end, num_stages=config.partial.stages):
            softmax = _step(softmax, config, config.partial, problem, n * config.partial.size, *fixed)
    check_indices(config.q, operands.q, queries.b, queries.i, queries.ok)
    begin, end = _share(tl.cdiv(problem.seqlen_k, BLOCK), split, num_splits)
    check_key_indices(config, operands, queries.b, begin * BLOCK, tl.minimum(end * BLOCK, problem.seqlen_k))
    return softmax


@triton.jit
def _is_easy(config: tl.constexpr, row_max: tl.tensor, row_sum: tl.tensor, is_bounded: tl.tensor) -> tl.tensor:
    return (row_max > config.floor) & (row_max < config.ceiling) & (row_sum > 0) & is_bounded


@triton.jit
def _finish(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    outputs: Outputs,
    queries: Queries,
    closure: tl.tuple,
    sink: tl.tensor,
    softmax: _Softmax,
    is_bounded: tl.tensor,
) -> None:
    """Stores the easy rows and redoes the hard ones. Where NaNs spread, a fix-up has to do that."""
    acc, stats = softmax
    scale = config.keep_scale
    if sink is not None:
        stats, alpha = with_sink(stats, sink)
        scale = alpha * config.keep_scale
    stats = RowStats(stats.max, stats.sum + zero_if_finite(acc), stats.exact_sum)
    hard = queries.ok & (_is_easy(config, stats.max, stats.sum, is_bounded) == 0)
    done = queries.ok & (hard == 0) if outputs.rows.taint is None else queries.ok
    out = scaled(acc, scale / stats.sum)
    store_output(config, outputs, queries, out, done)
    check_indices(config.output, outputs.aux, queries.b, queries.i, queries.ok)
    store_row_stats(config, outputs.rows, stats, queries.bi, queries.i, problem.seqlen_q, done)
    if outputs.peaks is None:
        has_hard_rows = tl.max(hard.to(tl.int32)) > 0
    else:
        easy = queries.ok & (hard == 0)
        sizes = tl.where(easy, largest_size(out, True, by_row=True), -INFINITY)
        has_hard_rows = raise_by_rows(outputs.peaks, logit_range(stats.max * LN2, easy), sizes, hard)
    if outputs.rows.taint is None:
        if has_hard_rows:
            is_spoilt = redo_hard_rows(config, problem, operands, outputs, queries, closure, sink, hard)
            if outputs.peaks is not None:
                if is_spoilt:
                    find_cause(config, problem, operands, outputs.peaks, queries)
        if outputs.peaks is not None and config.samples:
            if tl.program_id(0) % (tl.num_programs(0) // config.samples | 1) == 0:
                take_sample(config, problem, operands, outputs.peaks, queries)


@triton.jit
def forward(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    operands: Operands,
    outputs: Outputs,
    norms: Flags = None,
    new_rows: tl.tuple = None,
) -> None:
    bounded = is_bounded(config, norms)
    queries = _own_queries(config, problem, tl.program_id(0), order)
    closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
    sink = None if config.sink is None else config.sink(closure)
    softmax = _online_softmax(config, problem, operands, queries, closure, new_rows)
    _finish(config, problem, operands, outputs, queries, closure, sink, softmax, bounded)


@triton.jit
def _partial_of(config: tl.constexpr, splits: Splits, queries: Queries, split: tl.tensor) -> tl.tuple:
    """The matrix of accumulators, a split's rows in it, and where their statistics lie."""
    rows = queries.row * splits.count + split
    return dense(splits.partials, config.partial_size), rows, splits.partials + (rows + 1) * config.partial_size - 4


@triton.jit
def forward_split(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    operands: Operands,
    splits: Splits,
    new_rows: tl.tuple = None,
) -> None:
    split = tl.program_id(0) % splits.count
    queries = _own_queries(config, problem, tl.program_id(0) // splits.count, order)
    closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
    acc, stats = _online_softmax(config, problem, operands, queries, closure, new_rows, split, splits.count)
    partials, rows, stats_at = _partial_of(config, splits, queries, split)
    store_rows(partials, config.v, rows, acc, queries.ok)
    for n in tl.static_range(3 if config.has_exact_sum else 2):
        tl.store(stats_at + n, stats[n], mask=queries.ok)


@triton.jit
def _with_split(
    softmax: _Softmax, config: tl.constexpr, splits: Splits, queries: Queries, split: tl.tensor
) -> _Softmax:
    acc, stats = softmax
    partials, rows, stats_at = _partial_of(config, splits, queries, split)
    ok = queries.ok & (split < splits.count)
    own_max = tl.load(stats_at, mask=ok, other=config.floor)
    row_max = tl.maximum(stats.max, own_max)
    alpha, beta = tl.exp2(stats.max - row_max), tl.exp2(own_max - row_max)
    row_sum, exact_sum = stats.sum * alpha + tl.load(stats_at + 1, mask=ok, other=0.0) * beta, stats.exact_sum
    if config.has_exact_sum:
        exact_sum = exact_sum * alpha + tl.load(stats_at + 2, mask=ok, other=0.0) * beta
    acc = added(scaled(acc, alpha), scaled(load_sums(partials, config.v, rows, ok), beta))
    return _Softmax(acc, RowStats(row_max, row_sum, exact_sum))


@triton.jit
def forward_combine(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    operands: Operands,
    outputs: Outputs,
    splits: Splits,
    norms: Flags = None,
) -> None:
    """Joins what `forward_split` has left, and ends as `forward` does."""
    bounded = is_bounded(config, norms)
    queries = _own_queries(config, problem, tl.program_id(0), order)
    closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
    sink = None if config.sink is None else config.sink(closure)
    softmax = _empty_softmax(config)
    for first in range(0, splits.count, config.splits_at_once):
        for offset in tl.static_range(config.splits_at_once):
            softmax = _with_split(softmax, config, splits, queries, first + offset)
    _finish(config, problem, operands, outputs, queries, closure, sink, softmax, bounded)


@triton.jit
def _has_hard_rows(
    config: tl.constexpr,
    problem: DeviceProblem,
    outputs: Outputs,
    first: tl.tensor,
    end: tl.tensor,
    bounded: tl.tensor,
    bias_flag: tl.tensor,
) -> tl.tensor:
    """Whether a run of tiles has any, or one of its batch positions is tainted. The others raise the peaks."""
    rows, tiles = outputs.rows, tl.cdiv(problem.seqlen_q, config.block)
    low = (first // tiles).to(tl.int64) * problem.seqlen_q + first % tiles * config.block
    count = ((end // tiles).to(tl.int64) * problem.seqlen_q + end % tiles * config.block - low).to(tl.int32)
    row_max_at, row_sum_at, steps = rows.max + low, rows.sum + low, tl.cdiv(count, SCANNED_ROWS)
    if rows.taint is not None:
        taint = taint_of(rows, first // tiles, problem.seqlen_q)
        reach = ((end - 1) // tiles - first // tiles + 1) * (problem.seqlen_q + rows.probes)
        steps = tl.maximum(steps, tl.cdiv(reach, SCAN))
    found, nothing = tl.zeros([SCANNED_ROWS], tl.int1), tl.full([SCANNED_ROWS], -INFINITY, tl.float32)
    lanes, logits, depths = tl.arange(0, SCANNED_ROWS), nothing, nothing
    for step in range(steps):
        start = step * SCANNED_ROWS
        is_row = lanes < count - start
        row_max = tl.load(row_max_at + start + lanes, mask=is_row, other=0.0)
        row_sum = tl.load(row_sum_at + start + lanes, mask=is_row, other=1.0)
        if rows.taint is not None:
            for part in tl.static_range(0, SCAN, SCANNED_ROWS):
                is_taint = part + lanes < reach - step * SCAN
                row_sum += tl.load(taint + step * SCAN + (part + lanes), mask=is_taint, other=0.0) * 0.0
        is_easy = _is_easy(config, row_max, row_sum, bounded & (bias_flag == 0))
        found |= is_easy == 0
        more = logit_range(row_max * LN2, is_easy & is_row)
        logits, depths = tl.maximum(logits, more[0]), tl.maximum(depths, more[1])
    if outputs.peaks is None:
        return tl.max(found.to(tl.int32)) > 0
    else:
        return raise_by_rows(outputs.peaks, (logits, depths), nothing, found)


@triton.jit
def _is_tainted(problem: DeviceProblem, rows: RowOutputs, bi: tl.tensor, bias_flag: tl.tensor) -> tl.tensor:
    """Whether a batch position has a NaN or a huge logit, whose like may outweigh the mask of a skipped tile."""
    taint, count = taint_of(rows, bi, problem.seqlen_q), problem.seqlen_q + rows.probes
    found = tl.zeros([1024], tl.float32)
    for start in range(0, count, 1024):
        lanes = start + tl.arange(0, 1024)
        found += tl.load(taint + lanes, mask=lanes < count, other=0.0) * 0.0
    return tl.sum(found) + bias_flag != 0


@triton.jit
def _store_flat_rows(
    config: tl.constexpr, outputs: Outputs, queries: Queries, mean: tl.tuple, is_flat: tl.tensor
) -> None:
    store_output(config, outputs, queries, added(zeros(config.block, config.v), mean), is_flat)
    tl.store(outputs.rows.max + queries.row, config.flat.logit, mask=is_flat)
    if outputs.out32 is not None:
        tl.store(outputs.rows.sum + queries.row, FLAT, mask=is_flat)


@triton.jit
def forward_fixup(
    config: tl.constexpr,
    problem: DeviceProblem,
    runs: Runs,
    operands: Operands,
    outputs: Outputs,
    norms: Flags = None,
    bias_flags: Flags = None,
) -> None:
    """Redoes the hard rows that another kernel has left. All rows of a tainted batch position are hard.

    CTAs without a run each take a sample meanwhile, and those that meet a spoilt row search for the cause.
    """
    bounded, bias_flag = is_bounded(config, norms), sum_flags(bias_flags)
    first, end = own_run(runs)
    if first < end:
        is_needed = _has_hard_rows(config, problem, outputs, first, end, bounded, bias_flag)
        mean, mean_of = zeros(1, config.v), first * 0 - 1  # and its batch position
        taint, taint_from = first < 0, first * 0 - 1
        spoilt = first * 0 - 1
        for offset in range(0, tl.where(is_needed, end - first, 0)):
            queries = own_queries(config, problem, first + offset, None)
            closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
            sink = None if config.sink is None else config.sink(closure)
            row_max = tl.load(outputs.rows.max + queries.row, mask=queries.ok, other=0.0)
            row_sum = tl.load(outputs.rows.sum + queries.row, mask=queries.ok, other=1.0)
            is_tainted = None
            if outputs.rows.taint is not None:
                if taint_from != queries.bi:
                    taint, taint_from = _is_tainted(problem, outputs.rows, queries.bi, bias_flag), queries.bi
                is_tainted = taint
                row_sum = tl.where(is_tainted, 0.0, row_sum)
            hard = queries.ok & (_is_easy(config, row_max, row_sum, bounded) == 0)
            if config.flat is not None:
                if tl.max(hard.to(tl.int32)) > 0:
                    is_clean = hard if is_tainted is None else hard & (is_tainted == 0)
                    is_flat = find_flat_rows(config, problem, operands, queries, closure, is_clean)
                    if tl.max(is_flat.to(tl.int32)) > 0:
                        if mean_of != queries.bi:
                            values = operand_at(operands.v, config.v, queries.b)
                            mean, mean_of = mean_value(problem, values, config.v, config.flat.mean_rows), queries.bi
                        _store_flat_rows(config, outputs, queries, mean, is_flat)
                    hard &= is_flat == 0
            if tl.max(hard.to(tl.int32)) > 0:
                is_spoilt = redo_hard_rows(config, problem, operands, outputs, queries, closure, sink, hard, is_tainted)
                spoilt = tl.where(is_spoilt, first + offset, spoilt)
        if outputs.peaks is not None:
            if spoilt >= 0:
                find_cause(config, problem, operands, outputs.peaks, own_queries(config, problem, spoilt, None))
    elif outputs.peaks is not None:
        take_sample(config, problem, operands, outputs.peaks, own_queries(config, problem, sampled_tile(runs), None))
