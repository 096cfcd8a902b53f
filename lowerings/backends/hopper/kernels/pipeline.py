"""Pipelines of shared-memory buffers, from the producer to the consumers.

A pipeline's uses are numbered from 0 over the whole life of a CTA. The producer does `acquire` and then fills the
stage; each consumer does `ready`, reads, and does `release`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from inductor_ext.lowerings.backends.hopper.kernels.primitives import uniform


class Pipeline(NamedTuple):
    """A barrier of each kind for each stage."""

    full: Shared
    empty: Shared


@gluon.jit
def new_barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> Shared:
    array = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(array.index(stage), count=arrivals)
    return array


@gluon.jit
def new_pipeline(stages: gl.constexpr, consumers: gl.constexpr) -> Pipeline:
    return Pipeline(new_barriers(stages, 1), new_barriers(stages, consumers))


@gluon.jit
def new_buffers(tile: gl.constexpr, count: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(tile.dtype, (count,) + tile.shape, tile.layout)


@gluon.jit
def stage_of(array: Shared, use: gl.tensor) -> Shared:
    """The entry of a per-stage array that belongs to one use."""
    return array.index((use.to(gl.uint32) % array.shape[0]).to(gl.int32))


@gluon.jit
def await_use(array: Shared, use: gl.tensor) -> None:
    """Wait for the barrier of one use. A fresh barrier counts as having completed the use before its first."""
    mbarrier.wait(stage_of(array, use), ((use.to(gl.uint32) // array.shape[0]) & 1).to(gl.int32))


@gluon.jit
def acquire(pipeline: Pipeline, use: gl.tensor) -> Shared:
    """Wait until a stage is free, and return the barrier that will announce its contents."""
    await_use(pipeline.empty, use + pipeline.empty.shape[0])
    return stage_of(pipeline.full, use)


@gluon.jit
def ready(pipeline: Pipeline, use: gl.tensor) -> None:
    await_use(pipeline.full, use)


@gluon.jit
def release(pipeline: Pipeline, use: gl.tensor) -> None:
    mbarrier.arrive(stage_of(pipeline.empty, use))


@gluon.jit
def new_words(count: gl.constexpr) -> Shared:
    """Integers that the producer passes to the consumers."""
    return gl.allocate_shared_memory(gl.int32, [count, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def put(word: Shared, value: gl.tensor) -> None:
    word.store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def get(word: Shared) -> gl.tensor:
    return uniform(gl.max(word.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0))
