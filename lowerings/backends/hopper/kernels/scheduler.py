"""Work tiles: the producer picks them, and posts each to the consumers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from inductor_ext.lowerings.backends.hopper.kernels.pipeline import (
    Pipeline,
    acquire,
    get,
    new_pipeline,
    new_words,
    put,
    ready,
    release,
    stage_of,
)
from inductor_ext.lowerings.block_mask.lookup import BLOCK, BLOCKS, NUM_LIVE, NUM_PARTIAL
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, moved, origin, unflatten
from inductor_ext.lowerings.device_code.scheduling import Order, band_tiles, tile_order


class Schedule(NamedTuple):
    count: gl.tensor  # of all work tiles
    tiles: gl.tensor  # of each matrix
    order: Order
    counter: gl.tensor = None  # hands out work tiles that differ in length
    heads: gl.tensor = None  # positions of the fastest batch axis that a work tile runs over, if more than one


class Work(NamedTuple):
    """A tile of one position, and the steps that it takes along the other."""

    tile: gl.tensor
    first: gl.tensor  # the first step; with a block mask, the number of partial steps, which precede the full ones
    count: gl.tensor
    b: gl.tuple


class Mailbox(NamedTuple):
    words: Shared  # two `Work`s
    pipeline: Pipeline
    starts: Shared  # with a block mask, the first position of each stage's step


@gluon.jit
def new_mailbox(config: gl.constexpr, problem: DeviceProblem) -> Mailbox:
    return Mailbox(
        new_words(2 * (3 + len(problem.batch))), new_pipeline(2, config.warpgroups), new_words(config.step_stages)
    )


@gluon.jit
def locate_work(config: gl.constexpr, problem: DeviceProblem, schedule: Schedule, number: gl.tensor) -> gl.tuple:
    """Its batch position, and a rank that falls to 0 within each section of the order."""
    order = Order(schedule.order.matrices.to(gl.uint32), schedule.order.section.to(gl.uint32))
    matrix, rank = tile_order((schedule.count - 1 - number).to(gl.uint32), schedule.tiles.to(gl.uint32), order)
    batch = [size.to(gl.uint32) for size in problem.batch]
    if schedule.heads is not None:
        batch = moved(batch, config.fastest_axis, batch[config.fastest_axis] // schedule.heads.to(gl.uint32))
    b = [position.to(gl.int32) for position in unflatten(origin(batch), matrix, batch, config.axes)]
    if schedule.heads is not None:
        b = moved(b, config.fastest_axis, b[config.fastest_axis] * schedule.heads)
    return b, rank.to(gl.int32)


@gluon.jit
def next_work(schedule: Schedule, number: gl.tensor) -> gl.tensor:
    if schedule.counter is not None:
        if schedule.count > gl.num_programs(0):
            number = gl.atomic_add(schedule.counter.to(gl.pointer_type(gl.int32)), 1, sem="relaxed")
    return number + gl.num_programs(0)


@gluon.jit
def listed_steps(config: gl.constexpr, listed: gl.tensor) -> gl.tuple:
    """`first` and `count`, from a list of the block mask."""
    per_block: gl.constexpr = BLOCK // config.step_size
    return gl.load(listed + NUM_PARTIAL) * per_block, gl.load(listed + NUM_LIVE) * per_block


@gluon.jit
def band_steps(
    config: gl.constexpr, problem: DeviceProblem, start: gl.tensor, size: gl.constexpr, owns_keys: gl.constexpr
) -> gl.tuple:
    """`first` and `count` for `size` positions from `start`, without a block mask."""
    own, other = (problem.seqlen_k, problem.seqlen_q) if owns_keys else (problem.seqlen_q, problem.seqlen_k)
    if problem.band is None:
        return start * 0, gl.cdiv(other, config.step_size)
    else:
        low, high = (-problem.band[1], -problem.band[0]) if owns_keys else problem.band
        first, stop = band_tiles(start, gl.minimum(start + size, own), low, high, other, config.step_size)
        return first, stop - first


@gluon.jit
def start_of_step(config: gl.constexpr, work: Work, listed: gl.tensor, n: gl.tensor) -> gl.tensor:
    """For the producer, which has the list of a block mask or None."""
    per_block: gl.constexpr = BLOCK // config.step_size
    if listed is None:
        return (work.first + n) * config.step_size
    else:
        return gl.load(listed + BLOCKS + n // per_block) * BLOCK + n % per_block * config.step_size


@gluon.jit
def posted_start(
    config: gl.constexpr, problem: DeviceProblem, mailbox: Mailbox, number: gl.tensor, step: gl.tensor
) -> gl.tensor:
    """The same for a consumer, of the step with this `number` along the position, once that step's stage is ready."""
    return number * config.step_size if problem.block_mask is None else get(stage_of(mailbox.starts, step))


@gluon.jit
def crosses_band(
    problem: DeviceProblem, i0: gl.tensor, j0: gl.tensor, rows: gl.constexpr, keys: gl.constexpr
) -> gl.tensor:
    """Whether a tile is not wholly inside it."""
    if problem.band is None:
        return False
    else:
        return (j0 - i0 < problem.band[0] + (rows - 1)) | (j0 - i0 > problem.band[1] - (keys - 1))


@gluon.jit
def _word(mailbox: Mailbox, use: gl.tensor, place: gl.constexpr) -> Shared:
    return mailbox.words.index((use & 1) * (mailbox.words.shape[0] // 2) + place)


@gluon.jit
def _post(mailbox: Mailbox, use: gl.tensor, words: gl.tuple) -> None:
    posted = acquire(mailbox.pipeline, use)
    for place in gl.static_range(len(words)):
        put(_word(mailbox, use, place), words[place])
    mbarrier.arrive(posted)


@gluon.jit
def post_work(mailbox: Mailbox, use: gl.tensor, work: Work) -> None:
    _post(mailbox, use, (work.tile, work.first, work.count) + work.b)


@gluon.jit
def post_end(mailbox: Mailbox, use: gl.tensor) -> None:
    _post(mailbox, use, (-1,))


@gluon.jit
def await_tile(mailbox: Mailbox, use: gl.tensor) -> gl.tensor:
    """Negative once there is no more work."""
    ready(mailbox.pipeline, use)
    return get(_word(mailbox, use, 0))


@gluon.jit
def take_work(problem: DeviceProblem, mailbox: Mailbox, use: gl.tensor, tile: gl.tensor) -> Work:
    first, count, b = get(_word(mailbox, use, 1)), get(_word(mailbox, use, 2)), ()
    for axis in gl.static_range(len(problem.batch)):
        b += (get(_word(mailbox, use, 3 + axis)),)
    release(mailbox.pipeline, use)
    return Work(tile, first, count, b)
