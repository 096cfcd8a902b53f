"""Tensors as TMA sees them: a shape, strides, and the block that one copy moves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from inductor_ext.lowerings.analysis.segments import Segment
from inductor_ext.lowerings.backends.portable.configs import chunks_of
from inductor_ext.lowerings.call import ALIGNMENT, source_names
from inductor_ext.lowerings.codegen.module import Code
from inductor_ext.lowerings.plan import TensorMap
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta
from inductor_ext.lowerings.sizes import Int, is_multiple


@dataclass(frozen=True)
class SharedBuffer:
    """A buffer of shared memory."""

    dtype: torch.dtype
    block: tuple[int, ...]
    # The buffer can be sliced at multiples of this many columns.
    columns: int

    @property
    def bytes(self) -> int:
        return math.prod(self.block) * self.dtype.itemsize

    @property
    def swizzle(self) -> int:
        return min(128, self.columns * self.dtype.itemsize) if len(self.block) > 1 else 0

    @property
    def layout(self) -> Code:
        return Code(f"gl.NVMMASharedLayout({self.swizzle}, {8 * self.dtype.itemsize}, {len(self.block)})")

    @property
    def config(self) -> dict[str, object]:
        """As a kernel knows it."""
        return {"dtype": self.dtype, "shape": self.block, "bytes": self.bytes, "layout": self.layout}


@dataclass(frozen=True)
class Tiles(SharedBuffer):
    """The blocks of a tensor. Reads past its edges give zeros, and writes there are dropped."""

    name: str  # in the kernel
    tensor: str  # among the call's tensors and buffers
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    axes: tuple[int, ...]  # the batch axis that indexes each leading dimension
    column: int = 0  # at which a chunk of a head starts

    @property
    def tensor_map(self) -> TensorMap:
        return TensorMap(self.name, self.tensor, self.dtype, self.shape, self.strides, self.block, self.swizzle)

    @property
    def config(self) -> dict[str, object]:
        return {**super().config, "axes": self.axes}


def is_addressable(tensor: TensorMeta, strides: Sequence[Int]) -> bool:
    """Whether TMA takes these strides, with 0 for the dimensions that are shared."""
    size = tensor.dtype.itemsize
    aligned = all(is_multiple(stride * size, ALIGNMENT) for stride in strides[:-1])
    return aligned and strides[-1] == 1 and len(strides) <= 5 and tensor.aligned


def make_tiles(
    name: str, tensor: str, buffer: SharedBuffer, shape: Sequence[Int], strides: Sequence[Int], axes: Sequence[int] = ()
) -> Tiles:
    shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    strides = [stride or ALIGNMENT for stride in strides]
    return Tiles(buffer.dtype, buffer.block, buffer.columns, name, tensor, tuple(shape), tuple(strides), tuple(axes))


def operand_tiles(name: str, tensor: TensorMeta, rows: int, width: int, columns: int | None = None) -> Tiles:
    """A tensor of shape `[*batch, length, width]`."""
    axes = range(len(tensor.shape) - 2)
    buffer = SharedBuffer(tensor.dtype, (rows, width), columns or width)
    return make_tiles(name, name, buffer, tensor.shape, tensor.strides, axes)


def padded_width(width: int) -> int:
    return max(32, 1 << (width - 1).bit_length())


def key_chunks(head_dim: int) -> tuple[int, ...]:
    """The widths of the runs of columns whose products add up to the scores."""
    return chunks_of(head_dim) if head_dim > 128 else (padded_width(head_dim),)


def segment_tiles(problem: Problem, segment: Segment, name: str, rows: int, width: int) -> Tiles | None:
    """None if TMA cannot read it."""
    source = source_names(problem.attention, "key")[segment.slot]
    tensor = problem.tensors[source]
    is_aligned = segment.column * tensor.dtype.itemsize % ALIGNMENT == 0
    if not (is_aligned and is_addressable(tensor, tensor.strides) and tensor.strides[-2] != 0):
        return None
    shape = (*(problem.batch[axis] for axis in segment.axes), problem.seqlen_k, segment.column + segment.width)
    tiles = make_tiles(
        name, source, SharedBuffer(tensor.dtype, (rows, width), width), shape, tensor.strides, segment.axes
    )
    return replace(tiles, column=segment.column)
