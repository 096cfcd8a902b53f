"""The backward in one pass. A work tile is 128 keys, of which each warpgroup sums 64 rows of dK and dV.

The two swap their score gradients through shared memory, and each adds half of a step's dQ to a float32 sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from inductor_ext.lowerings.backends.hopper.kernels.copies import coordinates, release_aux, store_tile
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
    add_out,
    left_factor,
    moving_zero,
    reinterpret,
    specialize,
    stage_out,
    to_half,
    warpgroup_barrier,
)
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import Schedule, Work, await_tile, take_work
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten


class _Exchange(NamedTuple):
    ds: Shared
    arrived: Shared  # barriers; None without dQ
    staging: Shared  # float32, for each warpgroup's dQ, and in the end its dK and dV
    dbias: Shared


class _Sums(NamedTuple):
    dk: gl.tensor
    dv: gl.tensor
    aux: gl.tuple


@gluon.jit
def _gradients(
    config: gl.constexpr,
    mods: gl.constexpr,
    problem: DeviceProblem,
    buffers: Buffers,
    exchange: _Exchange,
    s: gl.tensor,
    pending_dp: gl.base_value,
    queries: gl.tuple,
    j: gl.tensor,
    closure: gl.tuple,
    aux_sums: gl.tuple,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """The weights and the scores' gradient in 16 bits, the new `aux_sums` and the next `aux_use`."""
    p, closure = probabilities(config, mods, problem, buffers, s, queries, j, closure, step, aux_use, warpgroup)
    ready(buffers.query_pipeline, step)  # long true, but ptxas cannot lift the next wait over it
    dp = warpgroup_mma_wait(0, deps=[pending_dp])
    delta = for_each_query(buffers.deltas, step, s)
    weights, _, closure = mods.prob_mod(p, closure)
    ds, aux_grads = mods.score_grad(dp, delta, None, closure)
    if exchange.dbias is not None:
        exchange.dbias.index(warpgroup + moving_zero(step)).permute((1, 0)).store(aux_grads[len(aux_sums)])
    aux_sums = add_aux_sums(aux_sums, aux_grads)
    weights = gl.convert_layout(to_half(weights, config.q.dtype), left_factor(config.q.shape[1]))
    return weights, to_half(ds, config.q.dtype), aux_sums, release_aux(mods, buffers.aux, aux_use)


@gluon.jit
def _start_dq(
    config: gl.constexpr, exchange: _Exchange, keys: Shared, step: gl.tensor, warpgroup: gl.constexpr
) -> gl.base_value:
    """The warpgroups split it by rows if it has 128, and else by columns."""
    width: gl.constexpr = config.staging.shape[1]
    await_use(exchange.arrived, step)
    ds, unused = stage_of(exchange.ds, step), gl.zeros([64, width], gl.float32, accumulator(width))
    if config.step_size == 128:
        ds = ds.slice(64 * warpgroup, 64, 1)
    else:
        keys = keys.slice(width * warpgroup, width, 1)
    return warpgroup_mma(ds.permute((1, 0)), keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(
    config: gl.constexpr,
    tensors: Tensors,
    exchange: _Exchange,
    dq: gl.tensor,
    bi: gl.tensor,
    i0: gl.tensor,
    step: gl.tensor,
    warpgroup: gl.constexpr,
) -> None:
    """TMA drops the columns that are padding."""
    half: gl.constexpr = config.q.shape[1] // 2
    stage_out(exchange.staging.index(warpgroup + moving_zero(step)), dq, 0 if exchange.dbias is None else 1)
    if config.step_size == 128:
        halves = reinterpret(exchange.staging.index(warpgroup), gl.float32, [2, 64, half], config.staging.layout)
        add_out(tensors.dq32, [bi, i0 + 64 * warpgroup, 0], halves.index(0))
        add_out(tensors.dq32, [bi, i0 + 64 * warpgroup, half], halves.index(1))
    else:
        add_out(tensors.dq32, [bi, i0, half * warpgroup], exchange.staging.index(warpgroup))


@gluon.jit
def _step(
    sums: _Sums,
    config: gl.constexpr,
    problem: DeviceProblem,
    tensors: Tensors,
    buffers: Buffers,
    exchange: _Exchange,
    work: Work,
    b: gl.tuple,
    keys: gl.tuple,
    closure: gl.tuple,
    n: gl.tensor,
    key_use: gl.tensor,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """All five products. Returns the new sums and the next `aux_use`."""
    has_dq: gl.constexpr = tensors.dq32 is not None
    stage = key_use % config.work_stages + moving_zero(step)
    all_keys = buffers.k.index(stage)
    k, v = all_keys.slice(64 * warpgroup, 64), buffers.v.index(stage).slice(64 * warpgroup, 64)
    q, do = stage_of(buffers.q, step), stage_of(buffers.do, step)
    ready(buffers.query_pipeline, step)
    unused = gl.zeros([64, config.step_size], gl.float32, accumulator(config.step_size))
    pending_s = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
    pending_dp = warpgroup_mma(v, do.permute((1, 0)), unused, use_acc=False, is_async=True)
    queries = step_queries(config, problem, buffers, work, n, step)
    if exchange.dbias is not None:
        tma.store_wait(1 if has_dq else 0)  # only the last step's dQ may still be on its way
        warpgroup_barrier()
    s = warpgroup_mma_wait(1, deps=[pending_s])
    arguments = problem, buffers, exchange, s, pending_dp, queries, keys[1], closure, sums.aux, step, aux_use
    if config.partial is None:
        weights, ds, aux_sums, aux_use = _gradients(config, config.full, *arguments, warpgroup)
    elif is_partial(config, problem, work, n, queries[0], keys[0]):
        weights, ds, aux_sums, aux_use = _gradients(config, config.partial, *arguments, warpgroup)
    else:
        weights, ds, aux_sums, aux_use = _gradients(config, config.full, *arguments, warpgroup)
    own_ds = gl.convert_layout(ds, weights.type.layout)
    pending_dv = warpgroup_mma(weights, do, sums.dv, is_async=True)
    if has_dq:
        # The other warpgroup left this buffer before it announced the last step, which we waited for.
        stage_of(exchange.ds, step).slice(64 * warpgroup, 64).store(ds)
    if has_dq or exchange.dbias is not None:
        fence_async_shared()
    if has_dq:
        mbarrier.arrive(stage_of(exchange.arrived, step))
    if exchange.dbias is not None:
        position = coordinates(tensors.dbias32, b, (queries[0], keys[0]), config.dbias32.axes)
        add_out(tensors.dbias32, position, exchange.dbias.index(warpgroup))
    if has_dq:
        pending_dq = _start_dq(config, exchange, all_keys, step, warpgroup)
    pending_dk = warpgroup_mma(own_ds, q, sums.dk, is_async=True)
    if has_dq:
        dv, dq, weights = warpgroup_mma_wait(1, deps=[pending_dv, pending_dq, weights])
        _add_dq(config, tensors, exchange, dq, flatten(b, problem.batch), queries[0], step, warpgroup)
    else:
        dv, weights = warpgroup_mma_wait(1, deps=[pending_dv, weights])
    dk, own_ds = warpgroup_mma_wait(0, deps=[pending_dk, own_ds])
    release(buffers.query_pipeline, step)
    return _Sums(dk, dv, aux_sums), aux_use


@gluon.jit
def _store_gradient(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    target: gl.base_value,
    staging: Shared,
    b: gl.tuple,
    j0: gl.tensor,
    values: gl.tensor,
    part: gl.constexpr,
    pending: gl.constexpr,
) -> None:
    """Through one 16-bit `part` of the staging buffer into a tensor map, or else into a float32 sum."""
    if config.accumulates:
        add_to_sum(config, problem, schedule, target, b, j0, values, values.shape[1])
    else:
        parts = reinterpret(
            staging, config.q.dtype, [config.step_size // 64, 64, values.shape[1]], config.gradient_layout
        )
        store_tile(target, b, j0, 0, parts.index(part), values.to(config.q.dtype), pending)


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
    width: gl.constexpr = config.q.shape[1]
    last_part: gl.constexpr = config.step_size // 64 - 1
    use, key_use, step, aux_use = 0, 0, 0, 0
    tile = await_tile(buffers.mailbox, use)
    while tile >= 0:
        work = take_work(problem, buffers.mailbox, use, tile)
        j0 = tile * 128 + 64 * warpgroup
        keys = own_keys(config, j0)
        dk = gl.zeros([64, width], gl.float32, accumulator(width))
        dv = dk
        if work.count > 0:
            ready(buffers.key_pipeline, key_use)
        for head in range(num_heads(schedule)):
            b = head_of(config, schedule, work.b, head)
            bi = flatten(b, problem.batch)
            closure = config.hoist(b, (bi,) + keys, problem.aux)
            sums = _Sums(dk, dv, no_aux_sums(config, tensors))
            for n in range(work.count):
                fixed = problem, tensors, buffers, exchange, work, b, keys, closure
                sums, aux_use = _step(sums, config, *fixed, n, key_use, step, aux_use, warpgroup)
                step += 1
            store_aux_sums(problem, tensors, bi, j0, sums.aux)
            dk, dv = sums.dk, sums.dv
        if work.count > 0:
            release(buffers.key_pipeline, key_use)
            key_use += 1
        staging = exchange.staging.index(warpgroup)
        if tensors.dv is not None:
            _store_gradient(config, problem, schedule, tensors.dv, staging, work.b, j0, dv * config.keep_scale, 0, 0)
        if tensors.dk is not None:
            scaled = dk * config.score_scale
            _store_gradient(
                config,
                problem,
                schedule,
                tensors.dk,
                staging,
                work.b,
                j0,
                scaled,
                last_part,
                0 if tensors.dv is None else last_part,
            )
        use += 1
        tile = await_tile(buffers.mailbox, use)
    tma.store_wait(0)


@gluon.jit
def backward(
    config: gl.constexpr, problem: DeviceProblem, schedule: Schedule, tensors: Tensors, aux_maps: gl.tuple
) -> None:
    ds, staging = new_buffers(config.ds, 2), new_buffers(config.staging, 2)
    dbias = None if tensors.dbias32 is None else new_buffers(config.dbias32, 2)
    buffers = new_operand_buffers(config, problem, aux_maps)
    exchange = _Exchange(ds, None if tensors.dq32 is None else new_barriers(2, 2), staging, dbias)
    specialize(config, _consume, produce, (config, problem, schedule, tensors, buffers, exchange))
