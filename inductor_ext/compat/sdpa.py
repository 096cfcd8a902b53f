"""The ATen operators behind SDPA's cuDNN and FlashAttention backends, on `[batch, heads, length, head size]`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    """The output and the log-sum-exp."""
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def _laid_out_like(query: Tensor, tensor: Tensor) -> Tensor:
    """PyTorch caches cuDNN's plans by the operands' strides alone, and takes the output to follow the query's order."""
    order = sorted(range(4), key=query.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else torch.empty_like(query).copy_(tensor)


def cudnn_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Sequence[Tensor]:
    """The gradients of the query, the key and the value."""
    seed, lengths = q.new_empty((), dtype=torch.int64), (q.shape[2], k.shape[2])
    do, out = _laid_out_like(q, do), _laid_out_like(q, out)
    return aten._scaled_dot_product_cudnn_attention_backward(
        do, q, k, v, out, lse[..., None], seed, seed, None, None, None, *lengths, 0.0, causal, scale=scale
    )


def flash_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Sequence[Tensor]:
    seed, lengths = q.new_empty(2, dtype=torch.uint64), (q.shape[2], k.shape[2])
    return aten._scaled_dot_product_flash_attention_backward(
        do, q, k, v, out, lse, None, None, *lengths, 0.0, causal, seed, seed, scale=scale
    )
