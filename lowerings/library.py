"""PyTorch's own fused kernels as candidates, where a site means exactly what they compute.

Only for sites that need no gradient: they return a rounded output, and the backward needs the bits that it lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inductor_ext.ir import PROB
from inductor_ext.lowerings import algebra
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors
from inductor_ext.lowerings.recipe import LOG2E

# (query, key, value, causal, scale) -> output and log-sum-exp
Fused = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def _as_heads(tensor: Tensor, rank: int) -> Tensor:
    """`[batch, heads, length, width]`; raises if that takes a copy."""
    return tensor.view(tensor.shape[0] if rank > 1 else 1, -1, *tensor.shape[-2:])


def _meaning(call: Call) -> tuple[bool, float] | None:
    """Whether the site is causal, and its scale, if it is plain or causal attention and no more."""
    recipe, attention = call.recipe, call.recipe.attention
    extras = attention.needs_grad or attention.dropout or attention.returns_lse or recipe.sink or recipe.mask
    unscaled, scale = algebra.peel_factor(recipe.logits["full"])
    if extras or recipe.precise or recipe.weight != PROB or unscaled.op != "score":
        return None
    low, high = call.scalars["LOW"], call.scalars["HIGH"]
    causal = high == 0 and call.queries == call.keys
    return (causal, scale) if low <= 1 - call.queries and (causal or high >= call.keys - 1) else None


def _build(fused: Fused, rank: int, causal: bool, scale: float) -> Run:
    def run(tensors: Tensors) -> None:
        q, k, v = (_as_heads(tensors[name], rank) for name in "QKV")
        out, lse = fused(q, k, v, causal, scale)
        tensors["OUT"].copy_(out.view(tensors["OUT"].shape))
        # The log-sum-exp is near enough to the maximum to tell the repair which rows are hard.
        torch.mul(lse.view(tensors["MAX"].shape), LOG2E, out=tensors["MAX"])
        tensors["SUM"].fill_(1.0)

    return run


def candidates(call: Call) -> list[Candidate]:
    attention, meaning, rank = call.recipe.attention, _meaning(call), len(call.batch)
    if meaning is None or call.device.type != "cuda" or call.capability == 0 or call.wide or call.queries < 128:
        return []
    operands = [call.tensors[name] for name in "QKV"]
    grouped = attention.key.spans == attention.value.spans and all(attention.key.spans[: max(rank - 1, 1)])
    aligned = all(x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in x.stride()[:-1]) for x in operands)
    if not (grouped and aligned and operands[0].shape[:-2] == call.batch and math.prod(call.batch) < 2**16):
        return []
    try:
        q, k, v = (_as_heads(operand, rank).detach() for operand in operands)
    except RuntimeError:
        return []
    backends = torch.backends.cuda
    params = backends.SDPAParams(q, k, v, None, 0.0, meaning[0], k.shape[1] != q.shape[1])
    usable = {
        "cudnn": (_cudnn, backends.can_use_cudnn_attention(params)),
        "flash": (_flash, backends.can_use_flash_attention(params) and attention.query.width % 8 == 0),
    }
    return [Candidate(name, partial(_build, fused, rank, *meaning)) for name, (fused, ok) in usable.items() if ok]
