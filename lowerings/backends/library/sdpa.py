"""PyTorch's own fused kernels as candidates, where a site means exactly what they compute.

Their forward serves only sites that need no gradient: it returns a rounded output, and a backward needs the lost bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from inductor_ext.ir import PROB
from inductor_ext.ir.expr import simplify
from inductor_ext.lowerings.analysis.score import LOG2E
from inductor_ext.lowerings.backends.portable.backward import plane_size
from inductor_ext.lowerings.backends.portable.configs import Tiling
from inductor_ext.lowerings.backends.portable.context import bind, variant_for
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, ceil_div
from inductor_ext.lowerings.steps import Scratch

# (query, key, value, causal, scale) -> output and log-sum-exp
Fused = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]
# (the output's gradient, query, key, value, output, log-sum-exp, causal, scale) -> the operands' gradients
FusedBackward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool, float], Sequence[Tensor]]
BACKENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}  # as `sdpa_kernel` names them


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def _laid_out_like(query: Tensor, tensor: Tensor) -> Tensor:
    """PyTorch caches cuDNN's plans by the operands' strides alone, and takes the output to follow the query's order."""
    order = sorted(range(4), key=query.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else torch.empty_like(query).copy_(tensor)


def _cudnn_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Sequence[Tensor]:
    seed, lengths = q.new_empty((), dtype=torch.int64), (q.shape[2], k.shape[2])
    do, out = _laid_out_like(q, do), _laid_out_like(q, out)
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        do, q, k, v, out, lse[..., None], seed, seed, None, None, None, *lengths, 0.0, causal, scale=scale
    )


def _flash_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Sequence[Tensor]:
    seed, lengths = q.new_empty(2, dtype=torch.uint64), (q.shape[2], k.shape[2])
    return torch.ops.aten._scaled_dot_product_flash_attention_backward(
        do, q, k, v, out, lse, None, None, *lengths, 0.0, causal, seed, seed, scale=scale
    )


def _as_heads(tensor: Tensor, rank: int) -> Tensor:
    """`[batch, heads, length, width]`; raises if that takes a copy."""
    return tensor.view(tensor.shape[0] if rank > 1 else 1, -1, *tensor.shape[-2:])


def _meaning(call: Call) -> tuple[bool, float] | None:
    """Whether the site is causal, and its scale, if it is plain or causal attention and no more."""
    analysis, attention = call.analysis, call.analysis.attention
    extras = attention.dropout or attention.returns_lse or analysis.sink or analysis.mask
    unscaled, scale = simplify.peel_factor(analysis.logits["full"])
    if extras or analysis.precise or analysis.weight != PROB or unscaled.op != "score":
        return None
    low, high = call.scalars["LOW"], call.scalars["HIGH"]
    causal = high == 0 and call.queries == call.keys
    return (causal, scale) if low <= 1 - call.queries and (causal or high >= call.keys - 1) else None


def _build(call: Call, fused: Fused, causal: bool, scale: float) -> Run:
    rank, rows = len(call.batch), 32
    variant = variant_for(call, "library_rows", "whole", Tiling(rows, 16, 4, 1))
    sums = bind(call, variant, call.positions * ceil_div(call.queries, rows), {"PROBES": call.probes})

    def run(tensors: Tensors) -> None:
        q, k, v = (_as_heads(tensors[name], rank) for name in "QKV")
        out, lse = fused(q, k, v, causal, scale)
        tensors["OUT"].copy_(out.view(tensors["OUT"].shape))
        # The log-sum-exp is near enough to the maximum to tell the repair which rows are hard.
        torch.mul(lse.view(tensors["MAX"].shape), LOG2E, out=tensors["MAX"])

    return compiler.chain([run, sums])


def build_backward(call: Call, fused: FusedBackward, causal: bool, scale: float) -> Run:
    rank, rows = len(call.batch), 32
    variant = variant_for(call, "stand_in", "whole", Tiling(rows, 16, 4, 1))
    stand_in = bind(call, variant, call.positions * ceil_div(call.queries, rows), plane_size(call))

    def run(tensors: Tensors) -> None:
        do, q, k, v, out = (_as_heads(tensors[name], rank) for name in ("DO", "Q", "K", "V", "DQ"))
        found = fused(do, q, k, v, out, tensors["LSE"].view(q.shape[:-1]), causal, scale)
        for name, gradient in zip(("DQ", "DK", "DV"), found, strict=True):
            if name in tensors:
                tensors[name].copy_(gradient.reshape(tensors[name].shape))

    return compiler.chain([Scratch(call.device, {"LSE": (call.positions, call.queries)}), stand_in, run])


def _usable(call: Call, causal: bool, others: Sequence[str] = ()) -> list[str]:
    """The libraries that take the operands, and `others` of the call's tensors."""
    attention, rank = call.analysis.attention, len(call.batch)
    if call.device.type != "cuda" or call.capability == 0 or call.wide or call.queries < 128:
        return []
    operands = [call.tensors[name] for name in ("Q", "K", "V", *others)]
    grouped = attention.key.spans == attention.value.spans and all(attention.key.spans[: max(rank - 1, 1)])
    aligned = all(
        x.data_ptr() % 16 == 0 and x.stride(-1) == 1 and all(step and step % 8 == 0 for step in x.stride()[:-1])
        for x in operands
    )
    if not (grouped and aligned and operands[0].shape[:-2] == call.batch and math.prod(call.batch) < 2**16):
        return []
    try:
        q, k, v, *_ = (_as_heads(x, rank).detach().requires_grad_(attention.needs_grad) for x in operands)
    except RuntimeError:
        return []
    backends = torch.backends.cuda
    with torch.enable_grad():  # some sizes have a forward but no backward
        params = backends.SDPAParams(q, k, v, None, 0.0, causal, k.shape[1] != q.shape[1])
        usable = {
            "cudnn": backends.can_use_cudnn_attention(params),
            "flash": backends.can_use_flash_attention(params) and attention.query.head_dim % 8 == 0,
        }
    return [name for name, ok in usable.items() if ok and BACKENDS[name] in attention.backends]


def candidates(call: Call) -> list[Candidate]:
    meaning, kernels = _meaning(call), {"cudnn": _cudnn, "flash": _flash}
    if meaning is None or call.analysis.attention.needs_grad:
        return []
    return [Candidate(name, partial(_build, call, kernels[name], *meaning)) for name in _usable(call, meaning[0])]


def backward_candidates(call: Call) -> list[Candidate]:
    attention, meaning = call.analysis.attention, _meaning(call)
    if meaning is None or "DQ" not in call.tensors or attention.query.head_dim != attention.value.head_dim:
        return []
    kernels, names = {"cudnn": _cudnn_backward, "flash": _flash_backward}, _usable(call, meaning[0], ("DO", "DQ"))
    return [Candidate(name, partial(build_backward, call, kernels[name], *meaning)) for name in names]
