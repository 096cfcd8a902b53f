"""The backward kernels whose CTAs own a tile of queries: the preprocessing, and dQ.

They also make the gradients of the sink, of the aux tensors that do not vary with the key, and of row tables.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import (
    DELTA,
    GROUP,
    LOG_SUM,
    NET_DELTA,
    SHIFT,
    EasyRows,
    HardRows,
    Statistics,
    add_row_sums,
    any_flagged,
    flags_of,
    load_row_stats,
    padded_queries,
    plane_of,
    tile_gradients,
)
from inductor_ext.lowerings.backends.portable.kernels.flat_rows import FLAT
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Matrix,
    Operands,
    accumulate,
    added,
    as_factor,
    columns,
    dense,
    dot_rows,
    load_rows,
    load_seen,
    load_sums,
    load_tile,
    matrix_at,
    row_products,
    scaled,
    scores,
    store_rows,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import (
    Queries,
    Runs,
    live_tiles,
    over_live_tiles,
    own_queries,
    own_run,
)
from inductor_ext.lowerings.block_mask.lookup import BLOCK
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.floats import LN2, LOG2E, narrow, widen
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.softmax import relative


class _Sums(NamedTuple):
    dq: tl.tuple
    aux: tl.tuple


@triton.jit
def _store_stats(
    config: tl.constexpr,
    problem: DeviceProblem,
    stats: Statistics,
    bi: tl.tensor,
    i0: tl.tensor,
    rows: EasyRows,
    delta: tl.tensor,
    any_hard: tl.tensor,
) -> None:
    i = i0 + tl.arange(0, config.block)[:, None]
    tl.store(plane_of(problem, stats, SHIFT, bi) + i, rows.shift)
    tl.store(plane_of(problem, stats, NET_DELTA, bi) + i, rows.delta)
    tl.store(plane_of(problem, stats, DELTA, bi) + i, delta)
    if config.precise:
        tl.store(plane_of(problem, stats, LOG_SUM, bi) + i, rows.log_sum)
    tl.store(flags_of(problem, stats, bi) + i0 // GROUP + tl.arange(0, config.block // GROUP), any_hard)


@triton.jit
def _delta(config: tl.constexpr, queries: Queries, do: tl.tuple, out32: tl.tensor, ok: tl.tensor) -> tl.tensor:
    return row_products(do, load_sums(dense(out32, config.v.size), config.v, queries.row, ok))


@triton.jit
def _preprocess(
    config: tl.constexpr,
    problem: DeviceProblem,
    stats: Statistics,
    queries: Queries,
    closure: tl.tuple,
    delta: tl.tensor,
) -> tl.tuple:
    """Fills the rows' statistics. Returns them, whether any row is hard, and the sink's part of each aux gradient."""
    row_max = tl.load(stats.row_max + queries.row, mask=queries.ok, other=0.0)
    row_sum = tl.load(stats.row_sum + queries.row, mask=queries.ok, other=1.0)
    net_delta = delta if stats.dlse is None else delta - tl.load(stats.dlse + queries.row, mask=queries.ok, other=0.0)
    is_easy = queries.ok & (row_sum > 0) & (row_max < float("inf"))
    any_hard = tl.max(((row_sum > 0) | (row_sum == FLAT)).to(tl.int32) ^ 1)
    log_sum = tl.where(is_easy, tl.log2(row_sum), 0.0)
    shift = tl.where(is_easy, row_max if config.precise else row_max + log_sum, float("inf"))
    rows = EasyRows(shift, tl.where(is_easy, net_delta * config.early_scale, 0.0), log_sum)
    _store_stats(config, problem, stats, queries.bi, queries.i0, rows, delta, any_hard.to(tl.float32))
    if config.block < BLOCK:
        if queries.end == problem.seqlen_q:
            for i0 in range(queries.i0 + config.block, padded_queries(problem), config.block):
                _store_stats(config, problem, stats, queries.bi, i0, EasyRows(float("inf"), 0.0, 0.0), 0.0, 0.0)
    sums = ()
    for n in tl.static_range(len(config.aux_widths)):
        sums += (tl.zeros([config.block, config.aux_widths[n]], tl.float32),)
    if config.sink_grad is not None:
        sink = config.sink(closure)
        weight = tl.where(row_sum > 0, tl.exp2(sink * LOG2E - row_max), -relative(sink, row_max))
        sums = added(sums, config.sink_grad(-net_delta * weight / row_sum, closure))
    return rows, any_hard > 0, sums


@triton.jit
def _step(
    sums: _Sums,
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    j0: tl.tensor,
    q: tl.tuple,
    do: tl.tuple,
    keys: Matrix,
    values: Matrix,
    is_real: tl.tensor,
    rows: tl.tuple,
    closure: tl.tuple,
) -> _Sums:
    j, length = j0 + tl.arange(0, mods.size)[None, :], problem.seqlen_k if mods.checks_bounds else None
    ok = j < problem.seqlen_k if mods.checks_bounds else None
    k = as_factor(load_tile(keys, config.k, j0, mods.size, length), config.k)
    v = as_factor(load_tile(values, config.v, j0, mods.size, length), config.v)
    s, dp = scores(mods, q, k), dot_rows(do, v)
    x, _, ds, aux_grads = tile_gradients(config, mods, s, dp, rows, (j0, j), closure, ok)
    dq = sums.dq
    if config.has_dq:
        if mods.kind == "careful" and not config.reads_masked:
            k = as_factor(load_seen(keys, config.k, j0, is_real & ok & (x != float("-inf"))), config.k)
        dq = accumulate(dq, ds, k, config.q)
    return _Sums(dq, add_row_sums(sums.aux, aux_grads))


@triton.jit
def _add_hard_rows(
    sums: _Sums,
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    rows: HardRows,
    queries: Queries,
    closure: tl.tuple,
    q: tl.tuple,
    do: tl.tuple,
) -> _Sums:
    mods: tl.constexpr = config.careful
    keys, values = matrix_at(operands.k, queries.b), matrix_at(operands.v, queries.b)
    for start in tl.range(0, problem.seqlen_k, mods.size, num_stages=mods.stages):
        j0 = tl.multiple_of(start, mods.size)
        sums = _step(sums, config, mods, problem, j0, q, do, keys, values, queries.ok, rows, closure)
    return sums


@triton.jit
def _store_aux_grads(queries: Queries, aux_grads: tl.tuple, sums: tl.tuple) -> None:
    for n in tl.static_range(len(aux_grads)):
        offsets = queries.row * sums[n].shape[1] + tl.arange(0, sums[n].shape[1])[None, :]
        tl.store(aux_grads[n] + offsets, sums[n], mask=queries.ok)


@triton.jit
def backward_preprocess(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    do: Matrices,
    out32: tl.tensor,
    stats: Statistics,
    aux_grads: tl.tuple,
    counter: tl.tensor,
    dq32: tl.tensor = None,
    dq32_stride: tl.tensor = None,
    deltas: tl.tensor = None,
) -> None:
    """For another backend's kernel. Also zeroes its counter, and the sum of dQ that it adds to."""
    queries = own_queries(config, problem, tl.program_id(0), order)
    closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
    needs_delta = queries.ok
    if config.own_delta:
        needs_delta &= (tl.load(stats.row_sum + queries.row, mask=queries.ok, other=1.0) > 0) == 0
    if deltas is None:
        upstream = load_rows(matrix_at(do, queries.b), config.v, queries.i, needs_delta)
        delta = _delta(config, queries, upstream, out32, needs_delta)
    else:
        delta = tl.load(deltas + queries.row, mask=needs_delta, other=0.0)
    _, _, sums = _preprocess(config, problem, stats, queries, closure, delta)
    if dq32 is not None:
        tl.debug_barrier()  # it may lie over `out32`
        store_rows(dense(dq32, dq32_stride), config.q, queries.row, zeros(config.block, config.q), queries.ok)
    tl.store(counter, 0.0, mask=tl.program_id(0) == 0)
    _store_aux_grads(queries, aux_grads, sums)


@triton.jit
def backward_dq(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    operands: Operands,
    out32: tl.tensor,
    stats: Statistics,
    dq: Matrices,
    aux_grads: tl.tuple,
) -> None:
    """Also fills the statistics, for the kernels after it. That is all it does if its config has no mods."""
    queries = own_queries(config, problem, tl.program_id(0), order)
    closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
    if config.full is not None:
        q = as_factor(load_rows(matrix_at(operands.q, queries.b), config.q, queries.i, queries.ok), config.q)
    upstream = load_rows(matrix_at(operands.do, queries.b), config.v, queries.i, queries.ok)
    delta = _delta(config, queries, upstream, out32, queries.ok)
    rows, any_hard, aux_sums = _preprocess(config, problem, stats, queries, closure, delta)
    sums = _Sums(zeros(config.block, config.q), aux_sums)
    if config.full is not None:
        do = as_factor(upstream, config.v)
        live = live_tiles(problem, queries.b, queries.i0, queries.end, config.full.size, False)
        fixed = q, do, matrix_at(operands.k, queries.b), matrix_at(operands.v, queries.b), queries.ok, rows, closure
        sums = over_live_tiles(_step, sums, config, problem, live, 0, live.num_live, fixed)
        if any_hard:
            hard = load_row_stats(config, config.careful, problem, stats, queries.bi, queries.i, queries.ok)
            sums = _add_hard_rows(sums, config, problem, operands, hard, queries, closure, q, do)
    if config.has_dq:
        store_rows(matrix_at(dq, queries.b), config.q, queries.i, scaled(sums.dq, config.score_scale), queries.ok)
    _store_aux_grads(queries, aux_grads, sums.aux)


@triton.jit
def backward_dq_fixup(
    config: tl.constexpr,
    problem: DeviceProblem,
    runs: Runs,
    operands: Operands,
    stats: Statistics,
    dq: Matrices,
    aux_grads: tl.tuple,
) -> None:
    """Adds the hard rows' part to what another kernel has stored."""
    first, end = own_run(runs)
    if first < end:
        tiles = tl.cdiv(problem.seqlen_q, config.block)
        is_needed = any_flagged(problem, stats, first // tiles, (end - 1) // tiles)
        for offset in range(0, tl.where(is_needed, end - first, 0)):
            queries = own_queries(config, problem, first + offset, None)
            closure = config.hoist(queries.b, (queries.bi, queries.i0, queries.i), problem.aux)
            flags = tl.load(flags_of(problem, stats, queries.bi) + queries.i // GROUP, mask=queries.ok, other=0.0)
            if tl.max(flags) > 0:
                q = as_factor(load_rows(matrix_at(operands.q, queries.b), config.q, queries.i, queries.ok), config.q)
                do = as_factor(load_rows(matrix_at(operands.do, queries.b), config.v, queries.i, queries.ok), config.v)
                aux_sums = [tl.load(each + queries.row, mask=queries.ok, other=0.0) for each in aux_grads]
                sums = _Sums(zeros(config.block, config.q), aux_sums)
                hard = load_row_stats(config, config.careful, problem, stats, queries.bi, queries.i, queries.ok)
                sums = _add_hard_rows(sums, config, problem, operands, hard, queries, closure, q, do)
                if config.has_dq:
                    # In a hard row the fast path has left zeros, or NaNs where a score overflowed.
                    part, is_easy = scaled(sums.dq, config.score_scale), queries.ok & (hard.is_hard == 0)
                    store_rows(matrix_at(dq, queries.b), config.q, queries.i, part, queries.ok, adds=is_easy)
                _store_aux_grads(queries, aux_grads, sums.aux)


@triton.jit
def _rounded(x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The nearest finite numbers of the operands' type."""
    x = tl.minimum(tl.maximum(x, -config.largest, tl.PropagateNan.ALL), config.largest, tl.PropagateNan.ALL)
    return widen(narrow(x, config.q.dtype))


@triton.jit
def surrogate_output(
    config: tl.constexpr, problem: DeviceProblem, do: Matrices, stats: Statistics, out: Matrices, lse: tl.tensor
) -> None:
    """What a library's backward reads in place of the output and its log-sum-exp.

    It only sums the output times DO, and a rounded output would spoil that delta. So it gets a row whose sum is the
    true delta: one column, where DO is second largest, makes up for the rounding of all the others. A row where it
    cannot, as when DO has only one column that is not zero, becomes hard. Its heads have one chunk.
    """
    queries = own_queries(config, problem, tl.program_id(0), None)
    upstream = load_rows(matrix_at(do, queries.b), config.v, queries.i, queries.ok)[0].to(tl.float32)
    delta = tl.load(plane_of(problem, stats, NET_DELTA, queries.bi) + queries.i) / config.early_scale
    size, column = tl.abs(upstream), columns(config.v, 0)
    is_last = column == tl.argmax(tl.where(column == tl.argmax(size, 1, keep_dims=True), -1.0, size), 1, keep_dims=True)
    total = tl.sum(tl.where(is_last, 0.0, size), 1, keep_dims=True)
    even = _rounded(delta / tl.where(total > 0, total, 1.0), config)
    last = tl.sum(tl.where(is_last, upstream, 0.0), 1, keep_dims=True)
    rest = _rounded((delta - even * total) / tl.where(last == 0, 1.0, last), config)
    misses = queries.ok & (tl.abs(delta - even * total - rest * last) > tl.abs(delta) * 2.0**-15)
    shifts = plane_of(problem, stats, SHIFT, queries.bi) + queries.i
    shift = tl.where(misses, float("inf"), tl.load(shifts))
    tl.debug_barrier()
    tl.store(shifts, shift, mask=misses)
    tl.store(flags_of(problem, stats, queries.bi) + queries.i // GROUP, 1.0, mask=misses)
    # A larger log-sum-exp is the one way to put the early scale into a library's score gradients.
    tl.store(lse + queries.row, (shift + config.early_bits) * LN2, mask=queries.ok)
    surrogate = tl.where(is_last, rest, tl.where(upstream < 0, -even, even))
    store_rows(matrix_at(out, queries.b), config.q, queries.i, (surrogate,), queries.ok)
