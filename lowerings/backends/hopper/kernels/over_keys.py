"""What the two backward kernels share. Their work tiles are of keys, and their tiles of scores are transposed."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from inductor_ext.lowerings.backends.hopper.kernels.copies import (
    AuxTiles,
    fetch_aux,
    load_tile,
    new_aux_tiles,
    read_aux,
)
from inductor_ext.lowerings.backends.hopper.kernels.pipeline import (
    Pipeline,
    acquire,
    new_buffers,
    new_pipeline,
    put,
    stage_of,
)
from inductor_ext.lowerings.backends.hopper.kernels.primitives import (
    accumulator,
    columns_of,
    copy_in,
    pinned,
    pinned_position,
    rows_of,
)
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import (
    Mailbox,
    Schedule,
    Work,
    band_steps,
    crosses_band,
    listed_steps,
    locate_work,
    new_mailbox,
    next_work,
    post_end,
    post_work,
    posted_start,
    start_of_step,
)
from inductor_ext.lowerings.backends.portable.kernels.backward import NET_DELTA, SHIFT
from inductor_ext.lowerings.block_mask.lookup import BLOCK, column_list, record_of
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, moved


class Tensors(NamedTuple):
    """Tensor maps, unless a field says otherwise."""

    q: gl.base_value
    k: gl.base_value
    v: gl.base_value
    do: gl.base_value
    stats: gl.base_value
    # Float32 sums if `config.accumulates`. Else the kernel for wide heads takes `Rows`.
    dk: gl.base_value
    dv: gl.base_value
    aux_grads: gl.tuple  # pointers
    dq32: gl.base_value = None
    dbias32: gl.base_value = None


class Buffers(NamedTuple):
    """In shared memory."""

    k: Shared
    v: Shared
    q: Shared
    do: Shared
    shifts: Shared
    deltas: Shared
    key_pipeline: Pipeline
    query_pipeline: Pipeline
    do_pipeline: Pipeline  # the queries' own, unless `config.releases_do_apart`
    mailbox: Mailbox
    aux: AuxTiles


@gluon.jit
def new_operand_buffers(config: gl.constexpr, problem: DeviceProblem, aux_maps: gl.tuple) -> Buffers:
    keys, values = new_buffers(config.k, config.work_stages), new_buffers(config.v, config.work_stages)
    queries, upstream = new_buffers(config.q, config.step_stages), new_buffers(config.do, config.step_stages)
    shifts, deltas = new_buffers(config.stats, config.step_stages), new_buffers(config.stats, config.step_stages)
    key_pipeline, query_pipeline = new_pipeline(config.work_stages, 2), new_pipeline(config.step_stages, 2)
    mailbox, aux = new_mailbox(config, problem), new_aux_tiles(config, aux_maps)
    own = new_pipeline(config.step_stages, 2) if config.releases_do_apart else query_pipeline
    return Buffers(keys, values, queries, upstream, shifts, deltas, key_pipeline, query_pipeline, own, mailbox, aux)


@gluon.jit
def num_heads(schedule: Schedule) -> gl.tensor:
    """That a work tile runs over. They share its keys."""
    return 1 if schedule.heads is None else schedule.heads


@gluon.jit
def head_of(config: gl.constexpr, schedule: Schedule, b: gl.tuple, head: gl.tensor) -> gl.tuple:
    return b if schedule.heads is None else moved(b, config.fastest_axis, b[config.fastest_axis] + head)


@gluon.jit
def _load_step(
    config: gl.constexpr,
    problem: DeviceProblem,
    tensors: Tensors,
    buffers: Buffers,
    b: gl.tuple,
    i0: gl.tensor,
    step: gl.tensor,
) -> None:
    if config.releases_do_apart:
        filled = acquire(buffers.do_pipeline, step)
        mbarrier.expect(filled, config.do.bytes)
        load_tile(tensors.do, b, i0, filled, stage_of(buffers.do, step))
    filled, bi = acquire(buffers.query_pipeline, step), flatten(b, problem.batch)
    if problem.block_mask is not None:
        put(stage_of(buffers.mailbox.starts, step), i0)
    mbarrier.expect(
        filled, config.q.bytes + 2 * config.stats.bytes + (0 if config.releases_do_apart else config.do.bytes)
    )
    load_tile(tensors.q, b, i0, filled, stage_of(buffers.q, step))
    copy_in(tensors.stats, [SHIFT, bi, i0], filled, stage_of(buffers.shifts, step))
    copy_in(tensors.stats, [NET_DELTA, bi, i0], filled, stage_of(buffers.deltas, step))
    if not config.releases_do_apart:
        load_tile(tensors.do, b, i0, filled, stage_of(buffers.do, step))


@gluon.jit
def produce(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    tensors: Tensors,
    buffers: Buffers,
    exchange: gl.tuple,
) -> None:
    keys: gl.constexpr = config.k.shape[0]
    number, use, key_use, step, aux_use = gl.program_id(0), 0, 0, 0, 0
    while number < schedule.count:
        b, rank = locate_work(config, problem, schedule, number)
        tile = schedule.tiles - 1 - rank
        j0 = tile * keys
        listed = None if problem.block_mask is None else column_list(problem, record_of(problem, b), j0 // BLOCK)
        first, count = band_steps(config, problem, j0, keys, True) if listed is None else listed_steps(config, listed)
        if listed is not None and config.uneven_keys:
            first = gl.where(j0 > problem.seqlen_k - keys, count, first)
        work = Work(tile, first, count, b)
        post_work(buffers.mailbox, use, work)
        if count > 0:
            arrived = acquire(buffers.key_pipeline, key_use)
            mbarrier.expect(arrived, config.k.bytes + config.v.bytes)
            load_tile(tensors.k, b, j0, arrived, stage_of(buffers.k, key_use))
            load_tile(tensors.v, b, j0, arrived, stage_of(buffers.v, key_use))
            key_use += 1
        for head in range(num_heads(schedule)):
            own = head_of(config, schedule, b, head)
            for n in range(count):
                i0 = start_of_step(config, work, listed, n)
                _load_step(config, problem, tensors, buffers, own, i0, step)
                aux_use = fetch_aux(config, buffers.aux, aux_use, n < first, own, i0, j0)
                step += 1
        use += 1
        number = next_work(schedule, number)
    post_end(buffers.mailbox, use)


@gluon.jit
def own_keys(config: gl.constexpr, j0: gl.tensor) -> gl.tuple:
    """A consumer's first key, and a column of all 64."""
    return j0, (j0 + rows_of(accumulator(config.step_size)))[:, None]


@gluon.jit
def step_queries(
    config: gl.constexpr, problem: DeviceProblem, buffers: Buffers, work: Work, n: gl.tensor, step: gl.tensor
) -> gl.tuple:
    """A step's first query, and a row of all."""
    i0 = posted_start(config, problem, buffers.mailbox, work.first + n, step)
    return i0, (i0 + columns_of(accumulator(config.step_size), config.step_size))[None, :]


@gluon.jit
def is_partial(
    config: gl.constexpr, problem: DeviceProblem, work: Work, n: gl.tensor, i0: gl.tensor, j0: gl.tensor
) -> gl.tensor:
    """Whether a step needs the mask or crosses an edge."""
    if problem.block_mask is not None:
        return n < work.first
    else:
        found = crosses_band(problem, i0, j0, config.step_size, 64)
        if config.uneven_keys:
            found |= j0 > problem.seqlen_k - 64
        if config.partial.checks_bounds:
            found |= i0 > problem.seqlen_q - config.step_size
        return found


@gluon.jit
def for_each_query(array: Shared, step: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A step's shifts or deltas, as a row in the layout of a tile."""
    return stage_of(array, step).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def probabilities(
    config: gl.constexpr,
    mods: gl.constexpr,
    problem: DeviceProblem,
    buffers: Buffers,
    s: gl.tensor,
    queries: gl.tuple,
    j: gl.tensor,
    closure: gl.tuple,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """And the closure of the `score_mod`."""
    if config.computes_bias:  # a whole tile of it, made before the scores arrive, would spill
        i0 = pinned_position(queries[0], mods.kind)
        queries = i0, (i0 + columns_of(s.type.layout, config.step_size))[None, :]
    x, closure = mods.score_mod(s, queries, read_aux(config, mods, buffers.aux, aux_use, warpgroup), None, closure)
    if mods.kind == "partial" and config.uneven_keys:
        x = gl.where(j < problem.seqlen_k, x, float("-inf"))
    if mods.checks_bounds:
        x = gl.where(queries[1] < problem.seqlen_q, x, float("-inf"))  # padding times an infinite key is NaN
    return pinned(gl.exp2(gl.fma(x, mods.factor, for_each_query(buffers.shifts, step, s) * -1.0))), closure


@gluon.jit
def no_aux_sums(config: gl.constexpr, tensors: Tensors) -> gl.tuple:
    """For the gradients of the aux tensors that vary with the key alone."""
    return (gl.zeros([64], gl.float32, gl.SliceLayout(1, accumulator(config.step_size))),) * len(tensors.aux_grads)


@gluon.jit
def add_aux_sums(sums: gl.tuple, tiles: gl.tuple) -> gl.tuple:
    added = ()
    for n in gl.static_range(len(sums)):
        added += (sums[n] + gl.sum(tiles[n], 1),)
    return added


@gluon.jit
def store_aux_sums(problem: DeviceProblem, tensors: Tensors, bi: gl.tensor, j0: gl.tensor, sums: gl.tuple) -> None:
    for n in gl.static_range(len(sums)):
        j = j0 + gl.arange(0, 64, sums[n].type.layout)
        gl.store(tensors.aux_grads[n] + bi.to(gl.int64) * problem.seqlen_k + j, sums[n], mask=j < problem.seqlen_k)


@gluon.jit
def add_to_sum(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    total: gl.tensor,
    b: gl.tuple,
    j0: gl.tensor,
    values: gl.tensor,
    width: gl.constexpr,
) -> None:
    """For a gradient that several work tiles have a part of. Its float32 sum is padded to whole tiles of `width`."""
    first = flatten(b, problem.batch, config.key_axes).to(gl.int64) * (schedule.tiles * config.k.shape[0]) + j0
    offsets = rows_of(values.type.layout)[:, None] * width + columns_of(values.type.layout, values.shape[1])[None, :]
    gl.atomic_add(total + first * width + offsets, values, sem="relaxed")
