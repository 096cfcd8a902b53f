"""Look-ups in a small table that each query has, as products with one-hot matrices. A gather costs ten times as much.

A product with the entries themselves would turn an infinity into NaNs. So each entry is multiplied as its two bytes,
which lie in neighbouring `lanes`, and the sum is its bits.
"""

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.static import INTERPRETED


@triton.jit
def entry_bytes(entries: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    bits = entries.to(tl.uint16, bitcast=True).to(tl.int32)
    return tl.where(lanes % 2 == 0, bits & 255, bits >> 8).to(tl.float16)


@triton.jit
def one_hot(column: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.where(column == lanes // 2, tl.where(lanes % 2 == 0, 1.0, 256.0), 0.0).to(tl.float16)


@triton.jit
def looked_up(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From the two factors above, in either order. Added to 2 ** 23, an integer is the last bits of a float."""
    return (tl.dot(left, right) + 2.0**23).to(tl.int32, bitcast=True).to(tl.uint16).to(dtype, bitcast=True)


@triton.jit
def sums_by_column(tile: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """For each row, the sums over the keys that look up each column. They have 16 bits, from two bfloat16 parts."""
    chosen = tl.where(tl.trans(column) == tl.arange(0, width)[None, :], 1.0, 0.0)
    if INTERPRETED:
        return tl.dot(tile, chosen, input_precision="ieee")
    else:
        high = (tile.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        chosen, low = chosen.to(tl.bfloat16), tile - high
        return tl.dot(high.to(tl.bfloat16), chosen, tl.dot(low.to(tl.bfloat16), chosen))
