"""What layers do before and after attention."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.layers.layer import Attend
from benchmarks.workloads import BF16


def rand(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=BF16, requires_grad=True)


def heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def merged(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def angles(device: str, n: int, width: int) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines."""
    turn = torch.arange(n, device=device)[:, None] * 1e4 ** -torch.linspace(0, 1, width // 2, device=device)
    return turn.repeat(1, 2).cos().to(BF16), turn.repeat(1, 2).sin().to(BF16)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def unpacking(width: int) -> Callable[..., Tensor]:
    """The surroundings of a layer whose queries, keys and values come from one projection."""
    return lambda attend, qkv, *rest: merged(attend(*heads(qkv, width).chunk(3, 1), *rest))


def attention_alone(attend: Attend, *args: Tensor) -> Tensor:
    return attend(*args)
