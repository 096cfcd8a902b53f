"""Which captured tensors the loader brings into shared memory. The consumers load the others themselves."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from inductor_ext.lowerings.backends.hopper.tiles import Block, Tiles, is_addressable, make_tiles, strides_of
from inductor_ext.lowerings.problem import Call

BUFFER_ALIGNMENT = 128  # bytes


@dataclass(frozen=True)
class Fetch:
    slot: int
    tiles: Tiles
    copies: int  # per step: a tile for each consumer group, or one vector for them all

    @property
    def bytes(self) -> int:
        return self.copies * self.tiles.bytes


def fetch_of(call: Call, slot: int, inner: str, step: int, groups: int) -> Fetch | None:
    tiles = captured_tiles(call, slot, call.tensors[f"T{slot}"], inner, step)
    return Fetch(slot, tiles, groups if len(tiles.block) > 1 else 1) if tiles else None


def captured_tiles(call: Call, slot: int, tensor: Tensor, inner: str, step: int) -> Tiles | None:
    """How to copy a tensor that is indexed plainly and varies along `inner`, the position that steps advance."""
    axes = call.analysis.direct_axes(slot)
    if axes is None or inner not in axes:
        return None
    batch_axes = [axis for axis in axes if axis and axis not in ("i", "j")]
    tile_axes = [axis for axis in ("i", "j") if axis in axes]
    is_vector = len(tile_axes) == 1
    block = tuple(step if axis == inner else 64 for axis in tile_axes)
    buffer = Block(tensor.dtype, block, block[-1])

    stride = dict(zip(axes, strides_of(tensor), strict=True))
    strides = [stride[axis] for axis in batch_axes + tile_axes]
    if not is_addressable(tensor, strides) or not all(stride[axis] for axis in tile_axes):
        return None
    if buffer.bytes % BUFFER_ALIGNMENT or (not is_vector and tensor.element_size() > 4):
        return None
    shape = [call.batch[int(axis[1:])] for axis in batch_axes]
    shape += [call.queries if axis == "i" else call.keys for axis in tile_axes]
    return make_tiles(f"F{slot}", f"T{slot}", buffer, shape, strides, batch_axes)
