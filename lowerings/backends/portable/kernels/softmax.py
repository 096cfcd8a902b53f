"""Exponentials that the forward and the backward must round alike."""

import triton
import triton.language as tl


@triton.jit
def shifted(x: tl.tensor, factor: tl.constexpr, shift: tl.tensor) -> tl.tensor:
    """The fast path's logits in base 2, less a shift, in one operation."""
    return tl.fma(x, tl.full(x.shape, factor, tl.float32), tl.broadcast_to(shift * -1.0, x.shape))


@triton.jit
def relative(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The careful path's `exp(x - top)`. The comparison keeps the difference at 0 where it is fused with a product."""
    return tl.exp(tl.where(x >= top, 0.0, x - top))
