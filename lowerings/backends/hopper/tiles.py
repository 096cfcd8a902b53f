"""Tensors as TMA sees them: a shape, strides, and the block that one copy moves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from inductor_ext.lowerings.call import ALIGNMENT
from inductor_ext.lowerings.codegen.module import Code
from inductor_ext.lowerings.plan import TensorMap
from inductor_ext.lowerings.shapes import TensorMeta
from inductor_ext.lowerings.sizes import Int


@dataclass(frozen=True)
class Block:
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
class Tiles(Block):
    """The blocks of a tensor. Reads past its edges give zeros, and writes there are dropped."""

    name: str  # in the kernel
    tensor: str  # among the call's tensors and buffers
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    axes: tuple[int, ...]  # the batch axis that indexes each leading dimension

    @property
    def tensor_map(self) -> TensorMap:
        return TensorMap(self.name, self.tensor, self.dtype, self.shape, self.strides, self.block, self.swizzle)

    @property
    def config(self) -> dict[str, object]:
        return {**super().config, "axes": self.axes}


def is_addressable(tensor: TensorMeta, strides: Sequence[Int]) -> bool:
    """Whether TMA takes these strides, with 0 for the dimensions that are shared."""
    size = tensor.dtype.itemsize
    aligned = all(stride * size % ALIGNMENT == 0 for stride in strides[:-1])
    return aligned and strides[-1] == 1 and len(strides) <= 5 and tensor.aligned


def make_tiles(
    name: str, tensor: str, buffer: Block, shape: Sequence[Int], strides: Sequence[Int], axes: Sequence[int] = ()
) -> Tiles:
    shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    strides = [stride or ALIGNMENT for stride in strides]
    return Tiles(buffer.dtype, buffer.block, buffer.columns, name, tensor, tuple(shape), tuple(strides), tuple(axes))


def operand_tiles(name: str, tensor: TensorMeta, rows: int, width: int, columns: int | None = None) -> Tiles:
    """A tensor of shape `[*batch, length, width]`."""
    axes = range(len(tensor.shape) - 2)
    buffer = Block(tensor.dtype, (rows, width), columns or width)
    return make_tiles(name, name, buffer, tensor.shape, tensor.strides, axes)


def padded_width(width: int) -> int:
    return max(32, 1 << (width - 1).bit_length())
