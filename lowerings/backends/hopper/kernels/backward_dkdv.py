"""dK and dV for heads so wide that one warpgroup's registers hold only one of them.

Both warpgroups work on the same 64 keys: one makes the scores and dV, the other dP and dK. They hand each other one
tile in turn, so each signal also says that the other buffer is free.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from inductor_ext.lowerings.backends.hopper.kernels.copies import release_aux, store_rows
from inductor_ext.lowerings.backends.hopper.kernels.over_keys import (
    Buffers,
    Tensors,
    add_aux_sums,
    add_to_sum,
    for_each_query,
    head_of,
    is_partial,
    new_operand_buffers,
    no_aux_sums,
    num_heads,
    own_keys,
    probabilities,
    produce,
    step_queries,
    store_aux_sums,
)
from inductor_ext.lowerings.backends.hopper.kernels.pipeline import (
    await_use,
    new_barriers,
    new_buffers,
    ready,
    release,
    stage_of,
)
from inductor_ext.lowerings.backends.hopper.kernels.primitives import (
    accumulator,
    left_factor,
    moving_zero,
    specialize,
    start_row_products,
    to_half,
    uniform,
    warpgroup_barrier,
)
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import Schedule, Work, await_tile, take_work
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten


class _Exchange(NamedTuple):
    dp: Shared
    ds: Shared
    has_dp: Shared  # barriers
    has_ds: Shared


@gluon.jit
def _chunks(config: gl.constexpr, tile: Shared) -> gl.tuple:
    """Of a tile of queries or keys. Its padding beyond them is not multiplied."""
    if len(config.chunks) == 1:
        return (tile,)
    else:
        return tile.slice(0, config.chunks[0], 1), tile.slice(config.chunks[0], config.chunks[1], 1)


@gluon.jit
def _store_gradient(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    target: gl.base_value,
    head_dim: gl.constexpr,
    work: Work,
    values: gl.tensor,
    padded: gl.constexpr,
    column: gl.constexpr = 0,
) -> None:
    """Into `Rows`, or else into a float32 sum whose rows are `padded`."""
    if target is not None and config.accumulates:
        add_to_sum(config, problem, schedule, target + column, work.b, work.tile * 64, values, padded)
    elif target is not None:
        store_rows(target, head_dim, work.b, work.tile * 64, problem.seqlen_k, values, column)


@gluon.jit
def _add_dv(
    config: gl.constexpr,
    mods: gl.constexpr,
    problem: DeviceProblem,
    buffers: Buffers,
    exchange: _Exchange,
    s: gl.tensor,
    queries: gl.tuple,
    j: gl.tensor,
    closure: gl.tuple,
    dv: gl.tensor,
    aux_sums: gl.tuple,
    step: gl.tensor,
    aux_use: gl.tensor,
) -> gl.tuple:
    """The scores' gradient is worked out and handed over while dV's product runs."""
    p, closure = probabilities(config, mods, problem, buffers, s, queries, j, closure, step, aux_use, 0)
    weights, _, closure = mods.prob_mod(p, closure)
    weights = gl.convert_layout(to_half(weights, config.q.dtype), left_factor(config.v.shape[1]))
    ready(buffers.do_pipeline, step)
    # If both branches work out one descriptor, ptxas may drop either's: see `codegen.sass_check`.
    do = stage_of(buffers.do, uniform(step) if mods.kind == "partial" else step)
    pending = warpgroup_mma(weights, do, dv, is_async=True)
    await_use(exchange.has_dp, step)
    dp = exchange.dp.index(moving_zero(step)).load(s.type.layout)
    ds, aux_grads = mods.score_grad(dp, for_each_query(buffers.deltas, step, s), None, closure)
    aux_sums = add_aux_sums(aux_sums, aux_grads)
    exchange.ds.index(moving_zero(step)).store(to_half(ds, config.q.dtype))
    fence_async_shared()
    warpgroup_barrier()
    mbarrier.arrive(exchange.has_ds.index(0))
    release(buffers.query_pipeline, step)
    aux_use = release_aux(mods, buffers.aux, aux_use)
    dv, weights = warpgroup_mma_wait(0, deps=[pending, weights])
    return dv, aux_sums, aux_use


@gluon.jit
def _sum_dv(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    tensors: Tensors,
    buffers: Buffers,
    exchange: _Exchange,
) -> None:
    use, key_use, step, aux_use = 0, 0, 0, 0
    tile = await_tile(buffers.mailbox, use)
    while tile >= 0:
        work = take_work(problem, buffers.mailbox, use, tile)
        j0, j = own_keys(config, tile * 64)
        dv = gl.zeros([64, config.v.shape[1]], gl.float32, accumulator(config.v.shape[1]))
        if work.count > 0:
            ready(buffers.key_pipeline, key_use)
        for head in range(num_heads(schedule)):
            b = head_of(config, schedule, work.b, head)
            bi = flatten(b, problem.batch)
            closure, aux_sums = config.hoist(b, (bi, j0, j), problem.aux), no_aux_sums(config, tensors)
            for n in range(work.count):
                ready(buffers.query_pipeline, step)
                keys = _chunks(config, buffers.k.index(moving_zero(step)))
                pending = start_row_products(keys, _chunks(config, stage_of(buffers.q, step)))
                queries = step_queries(config, problem, buffers, work, n, step)
                s = warpgroup_mma_wait(0, deps=[pending])
                arguments = problem, buffers, exchange, s, queries, j, closure, dv, aux_sums, step, aux_use
                if config.partial is None:
                    dv, aux_sums, aux_use = _add_dv(config, config.full, *arguments)
                elif is_partial(config, problem, work, n, queries[0], j0):
                    dv, aux_sums, aux_use = _add_dv(config, config.partial, *arguments)
                else:
                    dv, aux_sums, aux_use = _add_dv(config, config.full, *arguments)
                release(buffers.do_pipeline, step)
                step += 1
            store_aux_sums(problem, tensors, bi, j0, aux_sums)
        if work.count > 0:
            release(buffers.key_pipeline, key_use)
            key_use += 1
        dv *= config.keep_scale
        _store_gradient(config, problem, schedule, tensors.dv, config.value_dim, work, dv, config.v.shape[1])
        use += 1
        tile = await_tile(buffers.mailbox, use)


@gluon.jit
def _start_dp(buffers: Buffers, step: gl.tensor) -> gl.base_value:
    ready(buffers.do_pipeline, step)
    return start_row_products((buffers.v.index(moving_zero(step)),), (stage_of(buffers.do, step),))


@gluon.jit
def _hand_over(buffers: Buffers, exchange: _Exchange, dp: gl.tensor, step: gl.tensor) -> None:
    exchange.dp.index(moving_zero(step)).store(dp)
    warpgroup_barrier()
    mbarrier.arrive(exchange.has_dp.index(0))
    release(buffers.do_pipeline, step)


@gluon.jit
def _start_dk(config: gl.constexpr, buffers: Buffers, exchange: _Exchange, dk: gl.tuple, step: gl.tensor) -> gl.tuple:
    await_use(exchange.has_ds, step)
    ready(buffers.query_pipeline, step)
    ds, q, pending = exchange.ds.index(moving_zero(step)), _chunks(config, stage_of(buffers.q, step)), ()
    for n in gl.static_range(len(dk)):
        pending += (warpgroup_mma(ds, q[n], dk[n], is_async=True),)
    return pending


@gluon.jit
def _finished(pending: gl.tuple) -> gl.tuple:
    results = warpgroup_mma_wait(0, deps=pending)
    return (results,) if len(pending) == 1 else results


@gluon.jit
def _sum_dk(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    tensors: Tensors,
    buffers: Buffers,
    exchange: _Exchange,
) -> None:
    """Works out dP one step ahead."""
    use, key_use, step = 0, 0, 0
    tile = await_tile(buffers.mailbox, use)
    while tile >= 0:
        work = take_work(problem, buffers.mailbox, use, tile)
        dk = ()
        for n in gl.static_range(len(config.chunks)):
            dk += (gl.zeros([64, config.chunks[n]], gl.float32, accumulator(config.chunks[n])),)
        if work.count > 0:
            ready(buffers.key_pipeline, key_use)
            _hand_over(buffers, exchange, warpgroup_mma_wait(0, deps=[_start_dp(buffers, step)]), step)
            for _ in range(1, work.count * num_heads(schedule)):
                results = _finished((_start_dp(buffers, step + 1),) + _start_dk(config, buffers, exchange, dk, step))
                dp, dk = results[0], results[1:]
                release(buffers.query_pipeline, step)
                step += 1
                _hand_over(buffers, exchange, dp, step)
            release(buffers.key_pipeline, key_use)
            key_use += 1
            dk = _finished(_start_dk(config, buffers, exchange, dk, step))
            release(buffers.query_pipeline, step)
            step += 1
        for n in gl.static_range(len(dk)):
            own = work, dk[n] * config.score_scale
            _store_gradient(
                config, problem, schedule, tensors.dk, config.key_dim, *own, config.k.shape[1], n * config.chunks[0]
            )
        use += 1
        tile = await_tile(buffers.mailbox, use)


@gluon.jit
def _consume(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    tensors: Tensors,
    buffers: Buffers,
    exchange: _Exchange,
    warpgroup: gl.constexpr,
) -> None:
    if warpgroup == 0:
        _sum_dv(config, problem, schedule, tensors, buffers, exchange)
    else:
        _sum_dk(config, problem, schedule, tensors, buffers, exchange)


@gluon.jit
def backward_dkdv(
    config: gl.constexpr, problem: DeviceProblem, schedule: Schedule, tensors: Tensors, aux_maps: gl.tuple
) -> None:
    buffers = new_operand_buffers(config, problem, aux_maps)
    exchange = _Exchange(new_buffers(config.dp, 1), new_buffers(config.ds, 1), new_barriers(1, 1), new_barriers(1, 1))
    specialize(config, _consume, produce, (config, problem, schedule, tensors, buffers, exchange))
