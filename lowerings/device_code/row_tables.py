"""Look-ups in a small table that each query has, as products with one-hot matrices. A gather costs several times more.

A product with the entries themselves would turn an infinity into NaNs. So each entry is multiplied as its two bytes,
and the sum is its bits.

A second factor passes through shared memory, where its rows must have 64 numbers like all other tiles. Beside a
narrower one, ptxas drops halves of the products' descriptors.
"""

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.static import INTERPRETED


@triton.jit
def table_columns(width: tl.constexpr) -> tl.tensor:
    """Backwards, so that Triton sees no run of addresses. It would take that for the rows in shared memory."""
    return (width - 1) - tl.arange(0, width)


@triton.jit
def entry_bytes(pointers: tl.tensor, is_real: tl.tensor, is_second: tl.constexpr) -> tl.tuple:
    """Each with its place value. A second factor is loaded flat: Tritons differ in the axis they lay along rows."""
    if is_second:
        is_loaded = tl.ravel(tl.broadcast_to(is_real, pointers.shape))
        entries = tl.reshape(tl.load(tl.ravel(pointers), mask=is_loaded, other=0), pointers.shape)
    else:
        entries = tl.load(pointers, mask=is_real, other=0)
    bits = entries.to(tl.uint16, bitcast=True).to(tl.int32)
    return (bits & 0xFF).to(tl.float16), (bits & 0xFF00).to(tl.float16)


@triton.jit
def one_hot(column: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """With halves for ones, and once for each byte."""
    return (tl.where(column == columns, 0.5, 0.0).to(tl.float16),) * 2


@triton.jit
def looked_up(left: tl.tuple, right: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """From the two factors above, in either order. Added to 2 ** 23, an integer is the last bits of a float.

    The halves keep Triton from starting the products' sum at that number, with which a card gives wrong bits.
    """
    halves = tl.dot(left[1], right[1], tl.dot(left[0], right[0]))
    return tl.fma(halves, 2.0, 2.0**23).to(tl.int32, bitcast=True).to(tl.uint16).to(dtype, bitcast=True)


@triton.jit
def sums_by_column(tile: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """For each row, the sums over the keys that look up each column. On tensor cores, of two bfloat16 parts."""
    chosen = tl.where(column == tl.arange(0, width)[:, None], 1.0, 0.0)
    if INTERPRETED or tile.shape[1] < 64:
        return tl.dot(tile, tl.trans(chosen), input_precision="ieee")
    else:
        high = (tile.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        chosen, low = tl.trans(chosen.to(tl.bfloat16)), tile - high
        return tl.dot(high.to(tl.bfloat16), chosen, tl.dot(low.to(tl.bfloat16), chosen))
