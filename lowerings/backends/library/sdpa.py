"""Calls cuDNN's and FlashAttention's kernels, through the ATen operators that SDPA itself chooses from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inductor_ext.compat import sdpa
from inductor_ext.lowerings.analysis.score import LOG2E


@dataclass(frozen=True)
class Library:
    name: str
    sdpa_backend: str = field(repr=False)  # as `sdpa_kernel` names it
    can_use: Callable[[Any], bool] = field(repr=False)  # of `SDPAParams`
    # (query, key, value, causal, scale) -> the output and the log-sum-exp
    forward: Callable[..., Sequence[Tensor]] = field(repr=False)
    # (the output's gradient, query, key, value, output, log-sum-exp, causal, scale) -> the operands' gradients
    backward: Callable[..., Sequence[Tensor]] = field(repr=False)


def _flash_takes(params: Any) -> bool:
    """SDPA itself pads other head sizes first."""
    return torch.backends.cuda.can_use_flash_attention(params) and params.query.shape[-1] % 8 == 0


LIBRARIES = (
    Library("cudnn", "CUDNN_ATTENTION", torch.backends.cuda.can_use_cudnn_attention, sdpa.cudnn, sdpa.cudnn_backward),
    Library("flash", "FLASH_ATTENTION", _flash_takes, sdpa.flash, sdpa.flash_backward),
)


def _as_heads(tensor: Tensor) -> Tensor:
    """As `[batch, heads, length, head size]`."""
    return tensor.view(tensor.shape[0] if tensor.dim() > 3 else 1, -1, *tensor.shape[-2:])


def library_forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, row_max: Tensor, library: Library, causal: bool, scale: float
) -> None:
    result, lse = library.forward(*map(_as_heads, (q, k, v)), causal, scale)
    out.copy_(result.view(out.shape))
    # The log-sum-exp is near enough to the maximum to tell the fix-up which rows are hard.
    torch.mul(lse.view(row_max.shape), LOG2E, out=row_max)


def library_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lse: Tensor,
    library: Library,
    causal: bool,
    scale: float,
    early_scale: float,
    dq: Tensor,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> None:
    """`dq` comes holding what stands for the output. `lse` makes the probabilities `early_scale` times their size."""
    operands = [_as_heads(tensor) for tensor in (do, q, k, v, dq)]
    found = library.backward(*operands, lse.view(operands[0].shape[:-1]), causal, scale)
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        if target is not None:
            torch.div(gradient.reshape(target.shape), early_scale, out=target)
