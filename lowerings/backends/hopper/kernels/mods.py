"""The forward's mods of the query and of the output, and how their sources reach the consumers.

Shared memory has no room of its own for those. So a mod's `staged` sources take one step of the keys' and the values'
pipelines, before or after a work tile's own steps, and one source of the queries may come in their buffer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from inductor_ext.lowerings.backends.hopper.kernels.copies import coordinates
from inductor_ext.lowerings.backends.hopper.kernels.pipeline import acquire, ready, release, stage_of
from inductor_ext.lowerings.backends.hopper.kernels.primitives import (
    copy_in,
    prefetch,
    reinterpret,
    rows_of,
    warpgroup_barrier,
)
from inductor_ext.lowerings.device_code.addressing import DeviceProblem


class ModInputs(NamedTuple):
    aux: gl.tuple  # the argument of its `hoist`
    maps: gl.tuple  # of the staged sources


class KeyValueStages(NamedTuple):
    buffers: gl.tuple
    pipelines: gl.tuple  # for narrow heads, one for both


@gluon.jit
def _place(
    mod: gl.constexpr, stages: KeyValueStages, n: gl.constexpr, step: gl.tensor, warpgroup: gl.constexpr
) -> Shared:
    tile: gl.constexpr = mod.staged[n]
    stage = stage_of(stages.buffers[n], step)
    return reinterpret(stage, tile.dtype, (tile.per_stage,) + tile.shape, tile.layout).index(warpgroup)


@gluon.jit
def prefetch_sources(
    config: gl.constexpr, mod: gl.constexpr, problem: DeviceProblem, inputs: ModInputs, b: gl.tuple, i0: gl.tensor
) -> None:
    """Those that TMA does not fetch early. The producer is ahead, so they will be found in the L2 cache."""
    closure = mod.hoist(b, inputs.aux)
    for first in range(0, 64 * config.warpgroups, 32):
        i = i0 + first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        lines = mod.cache_lines(gl.minimum(i, problem.seqlen_q - 1), closure)
        for n in gl.static_range(len(lines)):
            prefetch(lines[n])


@gluon.jit
def stage_sources(
    config: gl.constexpr,
    mod: gl.constexpr,
    inputs: ModInputs,
    stages: KeyValueStages,
    b: gl.tuple,
    i0: gl.tensor,
    step: gl.tensor,
) -> gl.tensor:
    """Returns the next step."""
    if len(inputs.maps) > 0:
        for n in gl.static_range(2):
            if n < len(stages.pipelines):
                filled = acquire(stages.pipelines[n], step)
                mbarrier.expect(filled, mod.staged_bytes[n])
            if n < len(inputs.maps):
                for warpgroup in gl.static_range(config.warpgroups):
                    position = coordinates(inputs.maps[n], b, (i0 + 64 * warpgroup, 0), mod.staged[n].axes)
                    copy_in(inputs.maps[n], position, filled, _place(mod, stages, n, step, warpgroup))
        step += 1
    return step


@gluon.jit
def _read_sources(
    mod: gl.constexpr,
    inputs: ModInputs,
    stages: KeyValueStages,
    layout: gl.constexpr,
    step: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    for n in gl.static_range(len(stages.pipelines) if len(inputs.maps) > 0 else 0):
        ready(stages.pipelines[n], step)
    tiles = ()
    for n in gl.static_range(len(inputs.maps)):
        tiles += ((_place(mod, stages, n, step, warpgroup).load(layout),),)
    return tiles


@gluon.jit
def _release_sources(inputs: ModInputs, stages: KeyValueStages, step: gl.tensor) -> gl.tensor:
    """Returns the next step."""
    if len(inputs.maps) > 0:
        fence_async_shared()
        for n in gl.static_range(len(stages.pipelines)):
            release(stages.pipelines[n], step)
        step += 1
    return step


@gluon.jit
def _own_rows(problem: DeviceProblem, i0: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """And that all are real: those past the end repeat the last, which spares a mask on each load and each result."""
    i = gl.minimum(i0 + rows_of(layout)[:, None], problem.seqlen_q - 1)
    return i, gl.full([64, 1], True, gl.int1, layout)


@gluon.jit
def make_queries(
    mod: gl.constexpr,
    problem: DeviceProblem,
    inputs: ModInputs,
    stages: KeyValueStages,
    b: gl.tuple,
    i0: gl.tensor,
    buffers: gl.tuple,
    step: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tensor:
    """A consumer applies the mod to its own 64 queries. Returns the next step."""
    i, ok = _own_rows(problem, i0, mod.layout)
    in_place = ([buffer.load(mod.layout) for buffer in buffers],) if mod.is_in_place else ()
    sources = in_place + _read_sources(mod, inputs, stages, mod.layout, step, warpgroup)
    tile = mod.mod(i, i, ok, sources, mod.hoist(b, inputs.aux))
    warpgroup_barrier()  # another warp may still read the buffers
    for n in gl.static_range(len(tile)):
        buffers[n].store(tile[n])
    fence_async_shared()
    warpgroup_barrier()
    return _release_sources(inputs, stages, step)


@gluon.jit
def modded_output(
    mod: gl.constexpr,
    problem: DeviceProblem,
    inputs: ModInputs,
    stages: KeyValueStages,
    b: gl.tuple,
    i0: gl.tensor,
    out: gl.tensor,
    step: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tuple:
    """And the next step."""
    layout: gl.constexpr = out.type.layout
    i, ok = _own_rows(problem, i0, layout)
    sources = _read_sources(mod, inputs, stages, layout, step, warpgroup)
    return mod.mod((out,), i, ok, sources, mod.hoist(b, inputs.aux))[0], _release_sources(inputs, stages, step)
