"""The ATen operators behind SDPA's fused backends, on `[batch, heads, length, head size]`."""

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


def _along_keys(bias: Tensor | None, k: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(-1, -1, -1, k.shape[2]).contiguous()


def flash_cpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Sequence[Tensor]:
    """The bias is in float32."""
    bias = _along_keys(bias, k)
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def flash_cpu_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        do, q, k, v, out, lse, 0.0, causal, attn_mask=_along_keys(bias, k), scale=scale
    )


def _aligned(tensor: Tensor) -> Tensor:
    """The efficient kernels load 16 bytes at a time."""
    fits = tensor.storage_offset() % 8 == 0 and all(stride % 8 == 0 for stride in tensor.stride()[:-1])
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _aligned_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if bias is None:
        return None
    keys = k.shape[2]
    return q.new_empty(*bias.shape[:-1], keys + -keys % 16)[..., :keys].copy_(bias).expand(*q.shape[:-1], keys)


def efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Sequence[Tensor]:
    operands = *map(_aligned, (q, k, v)), _aligned_bias(bias, q, k)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(*operands, True, 0.0, causal, scale=scale)
    return out, lse[..., : q.shape[2]]


def efficient_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    # The results of its own forward: the heads lie inside the rows, and CUDA's sums are padded to 32 rows.
    do, out = (_aligned(each.transpose(1, 2).contiguous().transpose(1, 2)) for each in (do, out))
    lse = torch.nn.functional.pad(lse, (0, 0 if torch.version.hip else -lse.shape[-1] % 32), value=torch.inf)
    operands, seed = (*map(_aligned, (q, k, v)), _aligned_bias(bias, q, k)), q.new_empty((), dtype=torch.int64)
    wanted = [True, True, True, False]
    return aten._scaled_dot_product_efficient_attention_backward(
        do, *operands, out, lse, seed, seed, 0.0, wanted, causal, scale=scale
    )[:3]
