"""PyTorch's fused kernels that take a mask, one for each kind of device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_ext.compat import sdpa


@dataclass(frozen=True)
class DeviceLibrary:
    """Its tensors are `[batch, heads, length, head size]`, with one head size, and the bias broadcasts."""

    name: str
    sdpa_backend: str  # as `sdpa_kernel` names it
    # (query, key, value, bias, causal, scale) -> the output and the log-sum-exp
    forward: Callable[..., Sequence[Tensor]]
    # (the output's gradient, query, key, value, bias, output, log-sum-exp, causal, scale) -> the operands' gradients
    backward: Callable[..., Sequence[Tensor]]
    alignment: int  # of the head size
    bias_elements: int  # so many keep the device busy, and a larger bias is built in parts
    skips_from: float = math.inf  # keys from which it pays to search a bias for a causal mask


LIBRARIES = {
    "cpu": DeviceLibrary("flash_cpu", "FLASH_ATTENTION", sdpa.flash_cpu, sdpa.flash_cpu_backward, 1, 2**22, 768),
    "cuda": DeviceLibrary("efficient", "EFFICIENT_ATTENTION", sdpa.efficient, sdpa.efficient_backward, 8, 2**26),
}


def runs(device: torch.device, dtype: torch.dtype, width: int, needs_grad: bool) -> bool:
    """Whether the device's library has a kernel for these operands."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type == "cpu"
    example = torch.empty((1, 1, 16, width), dtype=dtype, device=device, requires_grad=needs_grad)
    bias = torch.empty((1, 1, 16, 16), dtype=dtype, device=device)
    with torch.enable_grad():  # some head sizes have a forward but no backward
        params = torch.backends.cuda.SDPAParams(example, example, example, bias, 0.0, False, False)
        return bool(torch.backends.cuda.can_use_efficient_attention(params))
