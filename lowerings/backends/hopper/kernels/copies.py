"""Tiles on their way into and out of shared memory, those of aux tensors included."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from inductor_ext.lowerings.backends.hopper.kernels.pipeline import acquire, new_buffers, new_pipeline, ready, release
from inductor_ext.lowerings.backends.hopper.kernels.primitives import (
    accumulator,
    columns_of,
    copy_in,
    copy_out,
    rows_of,
    stage_out,
    with_whole_vectors,
)
from inductor_ext.lowerings.device_code.addressing import batch_offset


class Rows(NamedTuple):
    """A tensor `[*batch, length, head size]` that is stored without TMA. Strides are in units of 8 elements."""

    base: gl.tensor
    batch_strides: gl.tuple
    row_stride: gl.tensor


class AuxTiles(NamedTuple):
    """Those of `config.fetches`, which have a pipeline of their own. The ones that full steps read come first."""

    maps: gl.tuple
    buffers: gl.tuple
    pipeline: gl.tuple  # empty without any: a barrier that nothing uses is a hazard


@gluon.jit
def coordinates(tensor_map: tma.tensor_descriptor, b: gl.tuple, inner: gl.tuple, axes: gl.constexpr = None) -> gl.tuple:
    """Of a block, if the first dimensions go by these batch axes or by all. One of size 1 is shared."""
    found = ()
    for dim in gl.static_range(len(b) if axes is None else len(axes)):
        found += (gl.minimum(b[dim if axes is None else axes[dim]], tensor_map.shape[dim] - 1),)
    for dim in gl.static_range(len(inner)):
        found += (gl.to_tensor(inner[dim]),)  # Triton 3.9 cannot return a constant in a tuple
    return found


@gluon.jit
def load_tile(
    tensor_map: tma.tensor_descriptor, b: gl.tuple, start: gl.tensor, arrived: Shared, buffer: Shared
) -> None:
    copy_in(tensor_map, coordinates(tensor_map, b, (start, 0)), arrived, buffer)


@gluon.jit
def load_chunks(
    chunks: gl.constexpr, maps: gl.tuple, b: gl.tuple, start: gl.tensor, arrived: Shared, buffers: gl.tuple
) -> None:
    """A tile whose chunks of columns each have a buffer, and perhaps a tensor, of their own."""
    for n in gl.static_range(len(maps)):
        copy_in(maps[n], coordinates(maps[n], b, (start, chunks[n].column), chunks[n].axes), arrived, buffers[n])


@gluon.jit
def store_tile(
    tensor_map: tma.tensor_descriptor,
    b: gl.tuple,
    start: gl.tensor,
    column: gl.constexpr,
    buffer: Shared,
    values: gl.tensor,
    pending: gl.constexpr = 0,
) -> None:
    """Through a buffer, which is free once at most `pending` of the warpgroup's copies are left."""
    stage_out(buffer, values, pending)
    copy_out(tensor_map, coordinates(tensor_map, b, (start, column)), buffer)


@gluon.jit
def store_rows(
    rows: Rows,
    head_dim: gl.constexpr,
    b: gl.tuple,
    start: gl.tensor,
    length: gl.tensor,
    values: gl.tensor,
    column: gl.constexpr = 0,
) -> None:
    """64 rows straight from the registers, for want of room to stage them."""
    stored = with_whole_vectors(values.to(rows.base.dtype.element_ty))
    positions = start + rows_of(stored.type.layout)[:, None]
    columns = column + columns_of(stored.type.layout, stored.shape[1])[None, :]
    is_real = positions < length
    if head_dim < column + stored.shape[1]:
        is_real &= columns < head_dim
    matrix = rows.base + batch_offset(b, rows.batch_strides) * 8
    gl.store(matrix + (positions * rows.row_stride * 8 + columns), stored, mask=is_real)


@gluon.jit
def new_aux_tiles(config: gl.constexpr, maps: gl.tuple) -> AuxTiles:
    buffers = ()
    for n in gl.static_range(len(maps)):
        buffers += (new_buffers(config.fetches[n], config.aux_stages * config.fetches[n].copies),)
    return AuxTiles(maps, buffers, new_pipeline(config.aux_stages, config.aux_readers) if len(maps) > 0 else ())


@gluon.jit
def _buffer(config: gl.constexpr, aux: AuxTiles, n: gl.constexpr, use: gl.tensor, copy: gl.constexpr) -> Shared:
    return aux.buffers[n].index(use % config.aux_stages * config.fetches[n].copies + copy)


@gluon.jit
def _fetch(
    config: gl.constexpr, aux: AuxTiles, mods: gl.constexpr, use: gl.tensor, b: gl.tuple, i0: gl.tensor, j0: gl.tensor
) -> gl.tensor:
    if mods.fetches > 0:
        arrived = acquire(aux.pipeline, use)
        # A consumer's read may still be queued behind slow loads when it releases the stage.
        fence_async_shared()
        mbarrier.expect(arrived, mods.fetched_bytes)
        for n in gl.static_range(mods.fetches):
            for copy in gl.static_range(config.fetches[n].copies):
                if len(config.fetches[n].shape) == 1:
                    inner = (i0 if config.owns_keys else j0,)
                else:
                    inner = (i0, j0 + 64 * copy) if config.owns_keys else (i0 + 64 * copy, j0)
                position = coordinates(aux.maps[n], b, inner, config.fetches[n].axes)
                copy_in(aux.maps[n], position, arrived, _buffer(config, aux, n, use, copy))
        use += 1
    return use


@gluon.jit
def fetch_aux(
    config: gl.constexpr,
    aux: AuxTiles,
    use: gl.tensor,
    is_partial: gl.tensor,
    b: gl.tuple,
    i0: gl.tensor,
    j0: gl.tensor,
) -> gl.tensor:
    """Loads a step's tiles, and returns the pipeline's next use."""
    if config.full.fetches == len(aux.maps):
        use = _fetch(config, aux, config.full, use, b, i0, j0)
    elif is_partial:
        use = _fetch(config, aux, config.partial, use, b, i0, j0)
    else:
        use = _fetch(config, aux, config.full, use, b, i0, j0)
    return use


@gluon.jit
def read_aux(
    config: gl.constexpr, mods: gl.constexpr, aux: AuxTiles, use: gl.tensor, warpgroup: gl.constexpr
) -> gl.tuple:
    """The tiles that these mods take, in the scores' layout."""
    layout: gl.constexpr = accumulator(config.step_size)
    tiles = ()
    if mods.fetches > 0:
        ready(aux.pipeline, use)
    # Last first. LLVM would lift a start that full and partial steps share out of both, where nothing overlaps it.
    for n in gl.static_range(mods.fetches - 1, -1, -1):
        if len(config.fetches[n].shape) == 1:
            tiles = (_buffer(config, aux, n, use, 0).load(gl.SliceLayout(0, layout))[None, :],) + tiles
        else:
            buffer = _buffer(config, aux, n, use, warpgroup)
            tiles = ((buffer.permute((1, 0)) if config.owns_keys else buffer).load(layout),) + tiles
    return tiles


@gluon.jit
def release_aux(mods: gl.constexpr, aux: AuxTiles, use: gl.tensor) -> gl.tensor:
    """Returns the pipeline's next use."""
    if mods.fetches > 0:
        release(aux.pipeline, use)
        use += 1
    return use
