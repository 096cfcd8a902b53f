"""A step takes one tile of queries with all their keys, so the softmax is not online and the backward has one pass.

A CTA has a run of steps. If the queries fit one tile too, the steps go over batch positions, and a bias that those
share stays in registers. Otherwise they go over the tiles of one matrix of queries, and its keys and values stay.
Triton's shapes are powers of two, so the keys may come in parts, such as 64 and 16 for 77.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics, load_row_stats
from inductor_ext.lowerings.backends.portable.kernels.careful import Outputs, store_output
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Operands,
    accumulate,
    dot_rows,
    load_factor,
    matrix_at,
    rounded_factor,
    scaled,
    store_rows,
    zero_if_finite,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Queries
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.softmax import RowStats, shifted, store_row_stats


class Steps(NamedTuple):
    groups: tl.tensor  # batch positions along the axes that no step changes
    count: tl.tensor  # of each group
    splits: tl.tensor  # CTAs among which they are divided


class _Run(NamedTuple):
    b: tl.tuple
    split: tl.tensor
    first: tl.tensor
    count: tl.tensor
    closures: tl.tuple  # one for each part of the keys


@triton.jit
def _keys(config: tl.constexpr, part: tl.constexpr) -> tl.tensor:
    return tl.arange(config.key_starts[part], config.key_starts[part] + config.keys[part])


@triton.jit
def _own_run(config: tl.constexpr, problem: DeviceProblem, steps: Steps) -> _Run:
    split, zero, closures = tl.program_id(0) // steps.groups, tl.program_id(0) * 0, ()
    b = unflatten(origin(problem.batch), tl.program_id(0) % steps.groups, problem.batch, config.axes)
    for n in tl.static_range(len(config.keys)):
        j0, j = zero + config.key_starts[n], _keys(config, n)[None, :]
        if config.over_batch:
            closures += (config.hoist(b, (zero, tl.arange(0, config.block)[:, None], j0, j), problem.aux),)
        else:
            closures += (config.hoist(b, (flatten(b, problem.batch), j0, j), problem.aux),)
    each = tl.cdiv(steps.count, steps.splits)
    return _Run(b, split, split * each, tl.minimum(each, steps.count - split * each), closures)


@triton.jit
def _step_of(config: tl.constexpr, problem: DeviceProblem, b: tl.tuple, number: tl.tensor) -> tl.tuple:
    """Its queries, and its positions as the mods take them."""
    if config.over_batch:
        b, i0 = unflatten(b, number, problem.batch, config.step_axes), 0
    else:
        i0 = number * config.block
    bi, i = flatten(b, problem.batch), i0 + tl.arange(0, config.block)[:, None]
    queries = Queries(
        b, bi, bi * 0 + i0, i, problem.seqlen_q, i < problem.seqlen_q, bi.to(tl.int64) * problem.seqlen_q + i
    )
    return queries, b + (bi,) if config.over_batch else (i0, i)


@triton.jit
def _keys_and_values(config: tl.constexpr, problem: DeviceProblem, operands: Operands, b: tl.tuple) -> tl.tuple:
    """A pair of factors for each part of the keys."""
    parts = ()
    for n in tl.static_range(len(config.keys)):
        j, length = _keys(config, n)[:, None], problem.seqlen_k
        k, v = load_factor(operands.k, config.k, b, j, length), load_factor(operands.v, config.v, b, j, length)
        parts += ((k, v),)
    return parts


@triton.jit
def forward(config: tl.constexpr, problem: DeviceProblem, steps: Steps, operands: Operands, outputs: Outputs) -> None:
    mods: tl.constexpr = config.mods
    run = _own_run(config, problem, steps)
    if not config.over_batch:
        parts = _keys_and_values(config, problem, operands, run.b)
    for offset in tl.range(0, run.count, num_stages=config.stages):
        queries, positions = _step_of(config, problem, run.b, run.first + offset)
        q = load_factor(operands.q, config.q, queries.b, queries.i, problem.seqlen_q)
        if config.over_batch:
            parts = _keys_and_values(config, problem, operands, queries.b)
        logits, row_max = (), tl.full([config.block, 1], config.floor, tl.float32)
        for n in tl.static_range(len(parts)):
            x, closure = mods.score_mod(dot_rows(q, parts[n][0]), positions, run.closures[n])
            if n == len(parts) - 1:
                x = tl.where(_keys(config, n)[None, :] < problem.seqlen_k, x, float("-inf"))
            logits += ((x, closure),)
            row_max = tl.maximum(tl.max(x, 1, keep_dims=True) * mods.factor, row_max)
        acc, row_sum, exact_sum = zeros(config.block, config.v), tl.zeros_like(row_max), tl.zeros_like(row_max)
        for n in tl.static_range(len(parts)):
            p = tl.exp2(shifted(logits[n][0], mods.factor, row_max))
            weights, counted, _ = mods.prob_mod(p, logits[n][1])
            acc = accumulate(acc, weights, parts[n][1], config.v)
            row_sum += tl.sum(counted, 1, keep_dims=True)
            exact_sum += tl.sum(p, 1, keep_dims=True)
        stats = RowStats(row_max, row_sum + zero_if_finite(acc), exact_sum)
        store_output(config, outputs, queries, scaled(acc, config.keep_scale / stats.sum), queries.ok)
        store_row_stats(config, outputs.rows, stats, queries.bi, queries.i, problem.seqlen_q, queries.ok)


@triton.jit
def _over_queries(total: tl.tuple, tile: tl.tensor, rows: tl.tuple, head: tl.constexpr) -> tl.tuple:
    """`total + tile.T @ rows`. The tile is rounded first, since transposing takes it through shared memory."""
    return accumulate(total, tl.trans(rounded_factor((tile,), head)[0][0]), rows, head)


@triton.jit
def _no_sums(config: tl.constexpr) -> tl.tuple:
    """dK and dV, for each part of the keys."""
    sums = ()
    for n in tl.static_range(len(config.keys)):
        sums += ((zeros(config.keys[n], config.k), zeros(config.keys[n], config.v)),)
    return sums


@triton.jit
def _store_by_key(
    config: tl.constexpr, problem: DeviceProblem, dk: Matrices, dv: Matrices, place: tl.tuple, sums: tl.tuple
) -> None:
    for n in tl.static_range(len(sums)):
        j = _keys(config, n)[:, None]
        if config.has_dk:
            store_rows(matrix_at(dk, place), config.k, j, scaled(sums[n][0], config.score_scale), j < problem.seqlen_k)
        if config.has_dv:
            store_rows(matrix_at(dv, place), config.v, j, scaled(sums[n][1], config.keep_scale), j < problem.seqlen_k)


@triton.jit
def _pairs(
    config: tl.constexpr,
    s: tl.tensor,
    dp: tl.tensor,
    shift: tl.tensor,
    is_query: tl.tensor,
    is_key: tl.tensor,
    positions: tl.tuple,
    closure: tl.tuple,
) -> tl.tuple:
    """For one part of the keys: the probabilities, the weights, `dp`, which pairs are real, and the mods' closure."""
    # Padding lanes hold whatever the mods make of zeros. Without mods, a row's shift rules out its finite logits.
    ok = is_key if config.is_plain else is_key & is_query
    x, closure = config.mods.score_mod(tl.where(is_query, s, 0.0) if config.is_plain else s, positions, closure)
    p = tl.exp2(shifted(tl.where(ok, x, float("-inf")), config.mods.factor, shift))
    weights, _, closure = config.mods.prob_mod(p, closure)
    return p, weights, dp, ok, closure


@triton.jit
def _delta(config: tl.constexpr, pairs: tl.tuple) -> tl.tensor:
    """Without the output. The probabilities add up to 1 only to the weights' precision, so their own sum counts."""
    total, products = 0.0, 0.0
    for n in tl.static_range(len(pairs)):
        p, weights, dp, _, _ = pairs[n]
        total += tl.sum(p, 1, keep_dims=True)
        products += tl.sum(weights * dp, 1, keep_dims=True)
    return tl.where(total > 0, products * (config.keep_scale * config.early_scale) / total, 0.0)


@triton.jit
def backward(
    config: tl.constexpr,
    problem: DeviceProblem,
    steps: Steps,
    operands: Operands,
    stats: Statistics,
    dq: Matrices,
    dk: Matrices,
    dv: Matrices,
) -> None:
    """The first batch axis of `dk` and `dv` is the split. A bias's gradient is added to its `destination`."""
    run, sums = _own_run(config, problem, steps), _no_sums(config)
    if not config.over_batch:
        parts = _keys_and_values(config, problem, operands, run.b)
    bias_sums = tl.zeros([config.block, config.keys[0]], tl.float32)  # steps over the batch have one part
    for offset in tl.range(0, run.count, num_stages=config.stages):
        queries, positions = _step_of(config, problem, run.b, run.first + offset)
        q = load_factor(operands.q, config.q, queries.b, queries.i, problem.seqlen_q)
        do = load_factor(operands.do, config.v, queries.b, queries.i, problem.seqlen_q)
        if config.over_batch:
            parts = _keys_and_values(config, problem, operands, queries.b)
        rows = load_row_stats(config, config.mods, problem, stats, queries.bi, queries.i, None)
        pairs = ()
        for n in tl.static_range(len(parts)):
            s, dp = dot_rows(q, parts[n][0]), dot_rows(do, parts[n][1])
            is_key = _keys(config, n)[None, :] < problem.seqlen_k if n == len(parts) - 1 else True
            pairs += (_pairs(config, s, dp, rows.shift, queries.ok, is_key, positions, run.closures[n]),)
        delta = rows.delta + _delta(config, pairs) if config.own_delta else rows.delta
        own_dq, own_sums = zeros(config.block, config.q), ()
        for n in tl.static_range(len(parts)):
            _, weights, dp, ok, closure = pairs[n]
            ds, aux_grads = config.mods.score_grad(dp, delta, None, closure)
            if not config.is_plain:
                ds = tl.where(ok, ds, 0.0)
            if config.destination is not None:
                bias_sums += aux_grads[0]
            if config.has_dq:
                own_dq = accumulate(own_dq, ds, parts[n][0], config.k)
            own_dk = _over_queries(sums[n][0], ds, q, config.k) if config.has_dk else sums[n][0]
            own_dv = _over_queries(sums[n][1], weights, do, config.v) if config.has_dv else sums[n][1]
            own_sums += ((own_dk, own_dv),)
        if config.has_dq:
            store_rows(matrix_at(dq, queries.b), config.q, queries.i, scaled(own_dq, config.score_scale), queries.ok)
        if config.over_batch:
            _store_by_key(config, problem, dk, dv, (run.split * 0,) + queries.b, own_sums)
        else:
            sums = own_sums
    if not config.over_batch:
        _store_by_key(config, problem, dk, dv, (run.split,) + run.b, sums)
    if config.destination is not None:
        pointers, is_real = config.destination(run.closures[0])
        pointers += tl.zeros(bias_sums.shape, tl.int32)
        tl.atomic_add(pointers, bias_sums, mask=is_real & (bias_sums != 0), sem="relaxed")
