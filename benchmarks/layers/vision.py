"""Image models' layers: many short problems, at lengths that fill no tile."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import heads, merged, rand, unpacking
from benchmarks.layers.spellings import sdpa
from benchmarks.workloads import BF16, scores


def vit(device: str, n: int = 197, images: int = 256) -> Layer:
    args = (rand(device, images, n, 3 * 768),)
    return Layer(args, unpacking(64), sdpa(), {"sdpa": sdpa()}, scores=images * 12 * n * n, flash={})


def swin(device: str, n: int = 49, images: int = 64) -> Layer:
    """An image has 8 by 8 shifted windows of `n` tokens, and a table holds a bias for each offset in a window."""
    side = math.isqrt(n)
    y, x = torch.arange(n, device=device) // side, torch.arange(n, device=device) % side
    offset = (y[:, None] - y + side - 1) * (2 * side - 1) + x[:, None] - x + side - 1
    window = torch.arange(64, device=device)[:, None]
    region = (y > 3) * (window >= 56) + 2 * (x > 3) * (window % 8 == 7)
    shift = torch.where(region[:, :, None] == region[:, None], 0, -100).to(BF16)

    def by_hand(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        s = scores(q, k) + table[offset].permute(2, 0, 1)
        return (s.view(-1, 64, 4, n, n) + shift[:, None]).view(-1, 4, n, n).softmax(-1) @ v

    def with_sdpa(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        bias = (table[offset].permute(2, 0, 1) + shift[:, None]).repeat(images, 1, 1, 1)
        return F.scaled_dot_product_attention(q, k, v, bias)

    args = (rand(device, images * 64, n, 3 * 128), rand(device, (2 * side - 1) ** 2, 4))
    rewrites: dict[str, Attend] = {"sdpa": with_sdpa, "stock": by_hand}
    return Layer(args, unpacking(32), by_hand, rewrites, scores=images * 64 * 4 * n * n, uniform=False)


def cross(device: str, n: int = 4096, images: int = 16) -> Layer:
    """An image's tokens attend to the 77 of a prompt."""

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return merged(attend(heads(q, 64), heads(k, 64), heads(v, 64)))

    args = tuple(rand(device, images, tokens, 640) for tokens in (n, 77, 77))
    return Layer(args, around, sdpa(), {"sdpa": sdpa()}, scores=images * 10 * n * 77, flash={})
