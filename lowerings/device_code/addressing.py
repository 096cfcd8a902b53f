"""Positions along the batch axes, and where they lie in memory."""

from typing import NamedTuple

import triton
import triton.language as tl


class DeviceProblem(NamedTuple):
    """The sizes of a call, and what its mask and mods read."""

    batch: tl.tuple
    seqlen_q: tl.tensor
    seqlen_k: tl.tensor = None
    aux: tl.tuple = None  # the arguments of the generated functions
    band: tl.tuple = None  # the least and the greatest `j - i` at which a key counts
    block_mask: tl.tensor = None
    block_mask_strides: tl.tuple = None  # along the batch axes


@triton.jit
def origin(batch: tl.tuple) -> tl.tuple:
    """The first batch position."""
    return (tl.program_id(0) * 0,) * len(batch)


@triton.jit
def moved(b: tl.tuple, axis: tl.constexpr, position: tl.tensor) -> tl.tuple:
    """`b`, with another position along one axis."""
    return b[:axis] + (position,) + b[axis + 1 :]


@triton.jit
def unflatten(b: tl.tuple, number: tl.tensor, batch: tl.tuple, axes: tl.constexpr) -> tl.tuple:
    """`b`, moved along `axes` to the position with this number. The last of them runs fastest."""
    for n in tl.static_range(len(axes) - 1, -1, -1):
        b = moved(b, axes[n], number if n == 0 else number % batch[axes[n]])
        if n > 0:
            number //= batch[axes[n]]
    return b


@triton.jit
def flatten(b: tl.tuple, batch: tl.tuple, axes: tl.constexpr = None) -> tl.tensor:
    """The number of a position along these axes, or along all."""
    number = tl.program_id(0) * 0
    for n in tl.static_range(len(b) if axes is None else len(axes)):
        number = number * batch[n if axes is None else axes[n]] + b[n if axes is None else axes[n]]
    return number


@triton.jit
def batch_offset(b: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """In 64 bits. A stride of None stands for an axis that the tensor does not span."""
    offset = 0
    for axis in tl.static_range(len(b)):
        if strides[axis] is not None:
            offset += b[axis].to(tl.int64) * strides[axis]
    return offset


@triton.jit
def strided_offset(number: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Of a tensor's element with this number in row-major order."""
    offset = 0
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        offset += number % sizes[dim] * strides[dim]
        number //= sizes[dim]
    return offset + number * strides[0]
