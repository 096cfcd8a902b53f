"""Which aux tensors the producer brings into shared memory. The consumers load the others themselves."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.ir import batch_axis
from inductor_ext.lowerings.backends.hopper.tiles import SharedBuffer, Tiles, is_addressable, make_tiles
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta

BUFFER_ALIGNMENT = 128  # bytes


@dataclass(frozen=True)
class Fetch:
    slot: int
    tiles: Tiles
    copies: int  # per step: a tile for each consumer warpgroup, or one vector for them all

    @property
    def bytes(self) -> int:
        return self.copies * self.tiles.bytes


def fetch_of(problem: Problem, slot: int, inner: str, step_size: int, warpgroups: int) -> Fetch | None:
    tiles = aux_tiles(problem, slot, problem.tensors[aux_name(slot)], inner, step_size)
    return Fetch(slot, tiles, warpgroups if len(tiles.block) > 1 else 1) if tiles else None


def aux_tiles(problem: Problem, slot: int, tensor: TensorMeta, inner: str, step_size: int) -> Tiles | None:
    """How to copy a tensor that is indexed plainly and varies along `inner`, the position that steps advance."""
    axes = problem.analysis.direct_axes(slot)
    if axes is None or inner not in axes:
        return None
    numbers = {batch_axis(number).name: number for number in range(len(problem.batch))}
    batch_axes = [axis for axis in axes if axis and axis in numbers]
    tile_axes = [axis for axis in ("i", "j") if axis in axes]
    is_vector = len(tile_axes) == 1
    block = tuple(step_size if axis == inner else 64 for axis in tile_axes)
    buffer = SharedBuffer(tensor.dtype, block, block[-1])

    stride = dict(zip(axes, tensor.strides, strict=True))
    strides = [stride[axis] for axis in batch_axes + tile_axes]
    if not is_addressable(tensor, strides) or not all(stride[axis] for axis in tile_axes):
        return None
    if buffer.bytes % BUFFER_ALIGNMENT or (not is_vector and tensor.dtype.itemsize > 4):
        return None
    shape = [problem.extents[axis] for axis in batch_axes + tile_axes]
    return make_tiles(f"F{slot}", aux_name(slot), buffer, shape, strides, [numbers[axis] for axis in batch_axes])
