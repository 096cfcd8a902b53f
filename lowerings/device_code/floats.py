"""Conversions between float32 and the operands' types. The interpreter holds bfloat16, and cannot convert it."""

import math

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.static import INTERPRETED, constant

LOG2E = constant(math.log2(math.e))
LN2 = constant(math.log(2))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """As float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The floats of `dtype` that are nearest to float32 ones."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)
