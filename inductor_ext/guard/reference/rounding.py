"""The few places where the references round on purpose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inductor_ext.ir.expr import MASKED_BELOW

# float32 swallows a score only from here on; above it, rounding the truth would just add noise.
_MASKED_BELOW_FLOAT32 = -1e8


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, smooth: Tensor, value: Tensor) -> Tensor:
        return value.to(smooth.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def with_value(smooth: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `smooth`."""
    if not smooth.requires_grad:
        return value.to(smooth.dtype)
    result: Tensor = _WithValue.apply(smooth, value.detach())
    return result


def round_if_masked(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """A row wholly at a large mask is uniform in eager. That is its meaning, not an error of eager's."""
    limit, plain = _MASKED_BELOW_FLOAT32 if dtype == torch.float32 else MASKED_BELOW, scores.detach()
    return with_value(scores, torch.where(plain <= limit, plain.to(dtype).to(plain.dtype), plain))


class _RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = dtype
        left, right = left.to(dtype).float(), right.to(dtype).float()
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right = ctx.saved_tensors
        grad = grad.to(ctx.dtype).float()
        return torch.bmm(grad, right.mT), torch.bmm(left.mT, grad), None


def rounded_product(left: Tensor, right: Tensor, dtype: torch.dtype | None) -> Tensor:
    """With a `dtype`, as a fused kernel multiplies: operands in that type, sums in float32."""
    if dtype in (None, torch.float32):
        return torch.bmm(left, right)
    result: Tensor = _RoundedProduct.apply(left, right, dtype)
    return result
