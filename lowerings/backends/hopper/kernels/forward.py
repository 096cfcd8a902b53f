"""The forward. A work tile is 64 queries for each consumer warpgroup."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from inductor_ext.lowerings.backends.hopper.kernels.copies import (
    AuxTiles,
    fetch_aux,
    load_chunks,
    load_tile,
    new_aux_tiles,
    read_aux,
    release_aux,
    store_rows,
    store_tile,
)
from inductor_ext.lowerings.backends.hopper.kernels.mods import (
    KeyValueStages,
    ModInputs,
    make_queries,
    modded_output,
    prefetch_sources,
    stage_sources,
)
from inductor_ext.lowerings.backends.hopper.kernels.pipeline import (
    Pipeline,
    acquire,
    new_buffers,
    new_pipeline,
    put,
    ready,
    release,
    stage_of,
)
from inductor_ext.lowerings.backends.hopper.kernels.primitives import (
    accumulator,
    columns_of,
    left_factor,
    pinned,
    pinned_position,
    reinterpret,
    rows_of,
    specialize,
    start_row_products,
    to_half,
)
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import (
    Mailbox,
    Schedule,
    Work,
    await_tile,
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
    take_work,
)
from inductor_ext.lowerings.block_mask.lookup import BLOCK, ROW_WORDS, block_bits, record_of, row_list
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten
from inductor_ext.lowerings.device_code.softmax import RowOutputs, RowStats, store_row_stats, with_sink

# For each row, one number in each of the four lanes that hold it.
_LANES = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


class Tensors(NamedTuple):
    """Tensor maps, but for outputs that the config has no tile for."""

    q: gl.tuple  # one for each chunk of the head. With a mod, none or those of one source
    k: gl.tuple
    v: gl.base_value
    out: gl.base_value
    out32: gl.base_value
    rows: RowOutputs
    bits: gl.tensor = None  # of a bit-packed block mask
    query_mod: ModInputs = None
    output_mod: ModInputs = None


class _Shared(NamedTuple):
    q: gl.tuple  # for each chunk
    k: gl.tuple
    v: Shared
    staging: gl.tuple  # for the outputs that have a buffer
    mailbox: Mailbox
    aux: AuxTiles
    query_pipeline: gl.tuple  # a `Pipeline`, or empty if TMA brings nothing into their buffers
    key_pipeline: Pipeline
    value_pipeline: Pipeline  # for narrow heads, the keys' own


class _Queries(NamedTuple):
    """A consumer's part of a work tile."""

    work: Work
    use: gl.tensor  # of the queries' pipeline
    q: gl.tuple
    i0: gl.tensor
    first: gl.tensor  # the steps that it needs, of those of the work tile
    count: gl.tensor
    closure: gl.tuple


class _Softmax(NamedTuple):
    max: gl.tensor
    # Each lane's part. The four lanes of a row are added up once, at the end.
    sums: gl.tensor
    exact_sums: gl.tensor


class _Logits(NamedTuple):
    x: gl.tensor
    factor: gl.tensor
    max: gl.tensor  # of each row so far
    keys: gl.tuple  # the first, and a row of all


@gluon.jit
def _own_queries(config: gl.constexpr, shared: _Shared, use: gl.tensor, warpgroup: gl.constexpr) -> gl.tuple:
    return [chunk.index(use % config.work_stages * config.warpgroups + warpgroup) for chunk in shared.q]


@gluon.jit
def _keys_of(shared: _Shared, step: gl.tensor) -> gl.tuple:
    return [stage_of(chunk, step) for chunk in shared.k]


@gluon.jit
def _release_queries(shared: _Shared, use: gl.tensor) -> None:
    if len(shared.query_pipeline) > 0:
        release(shared.query_pipeline, use)


@gluon.jit
def _stages(config: gl.constexpr, shared: _Shared) -> KeyValueStages:
    pipelines = (shared.key_pipeline,) if config.is_narrow else (shared.key_pipeline, shared.value_pipeline)
    return KeyValueStages((shared.k[0], shared.v), pipelines)


@gluon.jit
def _load_queries(config: gl.constexpr, tensors: Tensors, shared: _Shared, work: Work, use: gl.tensor) -> None:
    arrived = acquire(shared.query_pipeline, use)
    if work.count > 0:
        mbarrier.expect(arrived, config.warpgroups * config.q_bytes)
        for warpgroup in gl.static_range(config.warpgroups):
            i0, buffers = (work.tile * config.warpgroups + warpgroup) * 64, _own_queries(config, shared, use, warpgroup)
            load_chunks(config.q, tensors.q, work.b, i0, arrived, buffers)
    else:
        mbarrier.arrive(arrived)


@gluon.jit
def _produce(
    config: gl.constexpr, problem: DeviceProblem, schedule: Schedule, tensors: Tensors, shared: _Shared
) -> None:
    rows: gl.constexpr = 64 * config.warpgroups
    number, use, step, aux_use, stages = gl.program_id(0), 0, 0, 0, _stages(config, shared)
    while number < schedule.count:
        b, tile = locate_work(config, problem, schedule, number)
        listed = None if problem.block_mask is None else row_list(problem, record_of(problem, b), tile)
        first, count = (
            band_steps(config, problem, tile * rows, rows, False) if listed is None else listed_steps(config, listed)
        )
        work = Work(tile, first, count, b)
        post_work(shared.mailbox, use, work)
        if config.query_mod is not None:
            prefetch_sources(config, config.query_mod, problem, tensors.query_mod, b, tile * rows)
        if len(tensors.q) > 0:
            _load_queries(config, tensors, shared, work, use)
        if config.query_mod is not None:
            step = stage_sources(config, config.query_mod, tensors.query_mod, stages, b, tile * rows, step)
        if config.output_mod is not None:
            prefetch_sources(config, config.output_mod, problem, tensors.output_mod, b, tile * rows)
        for n in range(count):
            j0 = start_of_step(config, work, listed, n)
            filled = acquire(shared.key_pipeline, step)
            if listed is not None:
                put(stage_of(shared.mailbox.starts, step), j0)
            mbarrier.expect(filled, config.k_bytes + (config.v.bytes if config.is_narrow else 0))
            load_chunks(config.k, tensors.k, b, j0, filled, _keys_of(shared, step))
            if config.is_narrow:
                load_tile(tensors.v, b, j0, filled, stage_of(shared.v, step))
            aux_use = fetch_aux(config, shared.aux, aux_use, n < first, b, tile * rows, j0)
            if not config.is_narrow:
                filled = acquire(shared.value_pipeline, step)
                mbarrier.expect(filled, config.v.bytes)
                load_tile(tensors.v, b, j0, filled, stage_of(shared.v, step))
            step += 1
        use += 1
        number = next_work(schedule, number)
        if config.output_mod is not None:
            step = stage_sources(config, config.output_mod, tensors.output_mod, stages, b, tile * rows, step)
    post_end(shared.mailbox, use)


@gluon.jit
def _mask_bits(
    config: gl.constexpr, problem: DeviceProblem, bits: gl.tensor, queries: _Queries, j0: gl.tensor
) -> gl.tensor:
    """Nonzero where the mask is clear. One part of the shift is the same for a whole thread, the other a constant."""
    layout: gl.constexpr = accumulator(config.step_size)
    row = (
        flatten(queries.work.b, problem.batch, config.mask_axes) * gl.cdiv(problem.seqlen_q, BLOCK) + queries.work.tile
    )
    words = block_bits(bits, row * gl.cdiv(problem.seqlen_k, BLOCK) + j0 // BLOCK) + j0 % BLOCK // 32
    words += (queries.i0 - queries.work.tile * BLOCK + rows_of(layout)) * ROW_WORDS
    column = columns_of(layout, config.step_size)[None, :]
    word = gl.load(words)[:, None] + column * 0
    for n in gl.static_range(1, config.step_size // 32):
        word = gl.where(column >> 5 == n, gl.load(words + n)[:, None], word)
    return (word >> (column & 6)) & (1 << (column & 25))


@gluon.jit
def _apply_mods(
    config: gl.constexpr,
    mods: gl.constexpr,
    problem: DeviceProblem,
    bits: gl.tensor,
    shared: _Shared,
    queries: _Queries,
    s: gl.tensor,
    row_max: gl.tensor,
    keys: gl.tuple,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    if config.computes_bias:  # a whole tile of it, made before the scores arrive, would spill
        j0 = pinned_position(keys[0], mods.kind)
        keys = j0, (j0 + columns_of(s.type.layout, config.step_size))[None, :]
    tiles = read_aux(config, mods, shared.aux, aux_use, warpgroup)
    bit = _mask_bits(config, problem, bits, queries, keys[0]) if mods.kind == "bits" else None
    x, _ = mods.score_mod(s, keys, tiles, bit, queries.closure)
    if mods.checks_bounds:
        x = gl.where(keys[1] < problem.seqlen_k, x, float("-inf"))
    maxima = gl.max(
        gl.max(x.reshape([64, config.step_size // 8, 8]), 1), 1
    )  # in four independent chains for each thread
    maxima = gl.convert_layout(maxima, row_max.type.layout, assert_trivial=True)
    factor = gl.to_tensor(mods.factor).to(gl.float32)
    return x, factor, gl.maximum(row_max, maxima * factor), release_aux(mods, shared.aux, aux_use)


@gluon.jit
def _logits(
    config: gl.constexpr,
    problem: DeviceProblem,
    bits: gl.tensor,
    shared: _Shared,
    queries: _Queries,
    s: gl.tensor,
    row_max: gl.tensor,
    n: gl.tensor,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """From the scores of a consumer's step `n`. Also returns the next use of the aux tensors' pipeline."""
    j0 = posted_start(config, problem, shared.mailbox, queries.first + n, step)
    if not config.is_narrow:
        release(shared.key_pipeline, step)
    keys = j0, (j0 + columns_of(s.type.layout, config.step_size))[None, :]
    arguments = problem, bits, shared, queries, s, row_max, keys, aux_use
    if config.partial is None:
        x, factor, new_max, aux_use = _apply_mods(config, config.full, *arguments, warpgroup)
    else:
        if problem.block_mask is not None:
            is_partial = n < queries.work.first
        else:
            is_partial = crosses_band(problem, queries.i0, j0, 64, config.step_size)
            if config.partial.checks_bounds:
                is_partial |= j0 > problem.seqlen_k - config.step_size
        if is_partial:
            x, factor, new_max, aux_use = _apply_mods(config, config.partial, *arguments, warpgroup)
        else:
            x, factor, new_max, aux_use = _apply_mods(config, config.full, *arguments, warpgroup)
    return _Logits(x, factor, new_max, keys), aux_use


@gluon.jit
def _add_lane_sums(sums: gl.tensor, alpha: gl.tensor, p: gl.tensor) -> gl.tensor:
    earlier = sums * gl.convert_layout(alpha, gl.SliceLayout(1, _LANES))[:, None]
    own = gl.sum(gl.sum(p.reshape([64, p.shape[1] // 8, 4, 2]), 1), 2)
    return earlier + gl.convert_layout(own, _LANES, assert_trivial=True)


@gluon.jit
def _exponentiate(config: gl.constexpr, softmax: _Softmax, logits: _Logits, closure: gl.tuple) -> gl.tuple:
    """The new state, the weights, and the factor by which earlier sums fall."""
    p = gl.exp2(gl.fma(logits.x, logits.factor, logits.max[:, None] * -1.0))
    weights, counted, _ = config.prob_mod(p, logits.keys, closure)
    alpha = gl.exp2(softmax.max - logits.max)
    sums = _add_lane_sums(softmax.sums, alpha, counted)
    exact_sums = _add_lane_sums(softmax.exact_sums, alpha, p) if config.has_exact_sum else softmax.exact_sums
    return _Softmax(logits.max, sums, exact_sums), weights, alpha


@gluon.jit
def _as_factor(config: gl.constexpr, weights: gl.tensor) -> gl.tensor:
    return gl.convert_layout(to_half(weights, config.v.dtype), left_factor(config.v.shape[1]))


@gluon.jit
def _scaled(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _start_scores(shared: _Shared, q: gl.tuple, step: gl.tensor) -> gl.base_value:
    ready(shared.key_pipeline, step)
    return start_row_products(q, _keys_of(shared, step))


@gluon.jit
def _start_values(
    shared: _Shared, acc: gl.tensor, alpha: gl.tensor, weights: gl.tensor, step: gl.tensor
) -> gl.base_value:
    acc = _scaled(acc, pinned(alpha))
    ready(shared.value_pipeline, step)
    return warpgroup_mma(weights, stage_of(shared.v, step), acc, is_async=True)


@gluon.jit
def _wide_steps(
    config: gl.constexpr,
    problem: DeviceProblem,
    bits: gl.tensor,
    shared: _Shared,
    queries: _Queries,
    softmax: _Softmax,
    acc: gl.tensor,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """Wide heads are bound by the tensor cores: a step's whole softmax runs during the last step's product with V."""
    s = warpgroup_mma_wait(0, deps=[_start_scores(shared, queries.q, step)])
    logits, aux_use = _logits(config, problem, bits, shared, queries, s, softmax.max, 0, step, aux_use, warpgroup)
    softmax, p, alpha = _exponentiate(config, softmax, logits, queries.closure)
    weights = _as_factor(config, p)
    step += 1
    for n in range(1, queries.count):
        scores = _start_scores(shared, queries.q, step)
        product = _start_values(shared, acc, alpha, weights, step - 1)
        s = warpgroup_mma_wait(1, deps=[scores])
        logits, aux_use = _logits(config, problem, bits, shared, queries, s, softmax.max, n, step, aux_use, warpgroup)
        softmax, p, alpha = _exponentiate(config, softmax, logits, queries.closure)
        ready(shared.value_pipeline, step - 1)  # long true, but ptxas cannot lift the next wait over it and the softmax
        acc, weights = warpgroup_mma_wait(0, deps=[product, weights])
        release(shared.value_pipeline, step - 1)
        weights = _as_factor(config, p)
        step += 1
    last = _start_values(shared, acc, alpha, weights, step - 1)
    _release_queries(shared, queries.use)
    acc, weights = warpgroup_mma_wait(0, deps=[last, weights])
    release(shared.value_pipeline, step - 1)
    return softmax, acc, step, aux_use


@gluon.jit
def _narrow_steps(
    config: gl.constexpr,
    problem: DeviceProblem,
    bits: gl.tensor,
    shared: _Shared,
    queries: _Queries,
    softmax: _Softmax,
    acc: gl.tensor,
    step: gl.tensor,
    aux_use: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """Narrow heads are bound by the softmax.

    The product with V ends with the search for the maxima, so that all other work can fill the gaps between
    exponentials. The first step multiplies zeros, which spares a second copy of the code.
    """
    weights = gl.zeros([64, config.step_size], config.v.dtype, left_factor(config.v.shape[1]))
    for n in range(queries.count):
        scores = _start_scores(shared, queries.q, step)
        product = warpgroup_mma(weights, stage_of(shared.v, step - gl.minimum(n, 1)), acc, is_async=True)
        s = warpgroup_mma_wait(1, deps=[scores])
        logits, aux_use = _logits(config, problem, bits, shared, queries, s, softmax.max, n, step, aux_use, warpgroup)
        if config.partial is None:
            ready(shared.key_pipeline, step)  # long true, but ptxas cannot lift the next wait over it
        acc, weights = warpgroup_mma_wait(0, deps=[product, weights])
        mbarrier.arrive(stage_of(shared.key_pipeline.empty, step - 1), pred=n > 0)
        softmax, p, alpha = _exponentiate(config, softmax, logits, queries.closure)
        weights = _as_factor(config, p)
        acc = _scaled(acc, alpha)
        step += 1
    last = warpgroup_mma(weights, stage_of(shared.v, step - 1), acc, is_async=True)
    _release_queries(shared, queries.use)
    acc, weights = warpgroup_mma_wait(0, deps=[last, weights])
    release(shared.key_pipeline, step - 1)
    return softmax, acc, step, aux_use


@gluon.jit
def _skip(
    config: gl.constexpr,
    shared: _Shared,
    work: Work,
    begin: gl.tensor,
    end: gl.tensor,
    step: gl.tensor,
    aux_use: gl.tensor,
) -> gl.tuple:
    """Steps that only the other warpgroups need."""
    for n in range(begin, end):
        ready(shared.key_pipeline, step)
        release(shared.key_pipeline, step)
        if len(shared.aux.maps) > 0:
            if config.full.fetches > 0 or n < work.first:
                ready(shared.aux.pipeline, aux_use)
                release(shared.aux.pipeline, aux_use)
                aux_use += 1
        if not config.is_narrow:
            ready(shared.value_pipeline, step)
            release(shared.value_pipeline, step)
        step += 1
    return step, aux_use


@gluon.jit
def _store_output(
    config: gl.constexpr,
    problem: DeviceProblem,
    tensors: Tensors,
    shared: _Shared,
    queries: _Queries,
    result: gl.tensor,
    out: gl.tensor,
    warpgroup: gl.constexpr,
) -> None:
    """The site's result, and for a backward the attention's own in float32."""
    padded: gl.constexpr = config.v.shape[1]
    has_two_buffers: gl.constexpr = len(shared.staging) == 2
    b, i0 = queries.work.b, queries.i0
    if config.out is None:
        store_rows(tensors.out, config.head_dim, b, i0, problem.seqlen_q, result)
    else:
        buffer = shared.staging[0].index(warpgroup)
        store_tile(tensors.out, b, i0, 0, buffer, result.to(config.v.dtype), 1 if has_two_buffers else 0)
    if has_two_buffers:
        store_tile(tensors.out32, b, i0, 0, shared.staging[1].index(warpgroup), out, 1)
    elif config.out32 is not None:  # it goes through the output's buffer, in two halves
        staged = reinterpret(buffer, gl.float32, config.out32.shape, config.out32.layout)
        left, right = gl.split(out.reshape([64, 2, padded // 2]).permute((0, 2, 1)))
        store_tile(tensors.out32, b, i0, 0, staged, left)
        store_tile(tensors.out32, b, i0, padded // 2, staged, right)
    elif tensors.out32 is not None:
        rows, columns = rows_of(out.type.layout)[:, None], columns_of(out.type.layout, padded)[None, :]
        is_real = rows < problem.seqlen_q - i0
        if config.head_dim < padded:
            is_real = is_real & (columns < config.head_dim)
        first = flatten(b, problem.batch).to(gl.int64) * problem.seqlen_q + i0
        gl.store(tensors.out32 + (first + rows) * config.head_dim + columns, out, is_real)


@gluon.jit
def _store_results(
    config: gl.constexpr,
    problem: DeviceProblem,
    tensors: Tensors,
    shared: _Shared,
    queries: _Queries,
    softmax: _Softmax,
    acc: gl.tensor,
    step: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tensor:
    """Returns the next step."""
    by_row: gl.constexpr = softmax.max.type.layout
    b, i = queries.work.b, queries.i0 + rows_of(by_row.parent)
    row_sum = gl.convert_layout(gl.sum(softmax.sums, 1), by_row)
    row_sum += gl.convert_layout(gl.sum(acc * 0.0, 1), by_row)  # a NaN makes the row hard
    stats = RowStats(softmax.max, row_sum, gl.convert_layout(gl.sum(softmax.exact_sums, 1), by_row))
    scale = config.keep_scale
    if config.sink is not None:
        sink = gl.sum(config.sink(queries.closure) + gl.full([64, 1], 0.0, gl.float32, by_row.parent), 1)
        stats, alpha = with_sink(stats, sink)
        scale = alpha * config.keep_scale
    store_row_stats(config, tensors.rows, stats, flatten(b, problem.batch), i, problem.seqlen_q, i < problem.seqlen_q)
    out = _scaled(acc, scale / stats.sum)
    result = out
    if config.output_mod is not None:
        arguments = problem, tensors.output_mod, _stages(config, shared), b, queries.i0, out, step
        result, step = modded_output(config.output_mod, *arguments, warpgroup)
    if config.sink is not None or queries.count > 0:  # else the rows are hard, and the fix-up writes them
        _store_output(config, problem, tensors, shared, queries, result, out, warpgroup)
    return step


@gluon.jit
def _consume(
    config: gl.constexpr,
    problem: DeviceProblem,
    schedule: Schedule,
    tensors: Tensors,
    shared: _Shared,
    warpgroup: gl.constexpr,
) -> None:
    layout: gl.constexpr = accumulator(config.step_size)
    steps: gl.constexpr = _narrow_steps if config.is_narrow else _wide_steps
    use, step, aux_use = 0, 0, 0
    tile = await_tile(shared.mailbox, use)
    while tile >= 0:
        work = take_work(problem, shared.mailbox, use, tile)
        i0 = (tile * config.warpgroups + warpgroup) * 64
        q = _own_queries(config, shared, use, warpgroup)
        if config.query_mod is not None:
            if len(tensors.q) > 0:
                ready(shared.query_pipeline, use)
            stages = _stages(config, shared)
            step = make_queries(config.query_mod, problem, tensors.query_mod, stages, work.b, i0, q, step, warpgroup)
        fixed = flatten(work.b, problem.batch), i0, (i0 + rows_of(layout))[:, None]
        closure = config.hoist(work.b, fixed, problem.aux)
        first, count = (0, work.count) if problem.band is None else band_steps(config, problem, i0, 64, False)
        count, lead = gl.where(i0 < problem.seqlen_q, count, 0), 0
        if problem.band is not None:
            lead = gl.where(count > 0, first - work.first, 0)
            step, aux_use = _skip(config, shared, work, 0, lead, step, aux_use)
        queries = _Queries(work, use, q, i0, first, count, closure)
        sums = gl.zeros([64, 4], gl.float32, _LANES)
        softmax = _Softmax(gl.full([64], config.floor, gl.float32, gl.SliceLayout(1, layout)), sums, sums)
        acc = gl.zeros([64, config.v.shape[1]], gl.float32, accumulator(config.v.shape[1]))
        if config.query_mod is None:
            ready(shared.query_pipeline, use)
        if count > 0:
            softmax, acc, step, aux_use = steps(
                config, problem, tensors.bits, shared, queries, softmax, acc, step, aux_use, warpgroup
            )
        else:
            _release_queries(shared, use)
        step, aux_use = _skip(config, shared, work, lead + count, work.count, step, aux_use)
        step = _store_results(config, problem, tensors, shared, queries, softmax, acc, step, warpgroup)
        use += 1
        tile = await_tile(shared.mailbox, use)
    tma.store_wait(0)


@gluon.jit
def forward(
    config: gl.constexpr, problem: DeviceProblem, schedule: Schedule, tensors: Tensors, aux_maps: gl.tuple
) -> None:
    queries, keys = (), ()
    for n in gl.static_range(len(tensors.k)):
        queries += (new_buffers(config.q[n], config.work_stages * config.warpgroups),)
        keys += (new_buffers(config.k[n], config.step_stages),)
    values = new_buffers(config.v, config.step_stages)
    staging = () if config.out is None else (new_buffers(config.out, config.warpgroups),)
    if config.stages_out32:
        staging += (new_buffers(config.out32, config.warpgroups),)
    mailbox, aux = new_mailbox(config, problem), new_aux_tiles(config, aux_maps)
    query_pipeline = new_pipeline(config.work_stages, config.warpgroups) if len(tensors.q) > 0 else ()
    key_pipeline = new_pipeline(config.step_stages, config.warpgroups)
    value_pipeline = key_pipeline if config.is_narrow else new_pipeline(config.step_stages, config.warpgroups)
    shared = _Shared(queries, keys, values, staging, mailbox, aux, query_pipeline, key_pipeline, value_pipeline)
    specialize(config, _consume, _produce, (config, problem, schedule, tensors, shared))
