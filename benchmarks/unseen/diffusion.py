"""Diffusion transformers for images."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, heads, merged, rand, rms_norm, rope
from benchmarks.layers.spellings import flex, sdpa
from benchmarks.unseen import shared
from benchmarks.workloads import BF16, grid, mix


def flux(device: str, n: int = 4096, text: int = 512) -> Layer:
    """FLUX.1's double block at 1,024 pixels: 24 heads of 128. Text and image are normalised, then joined."""
    total = text + n
    turn = shared.paired_rope(device, total, 128)

    def stream(qkv: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        q, k, v = heads(qkv, 128).chunk(3, 1)
        return rms_norm(q, weights[0]), rms_norm(k, weights[1]), v

    def around(attend: Attend, words: Tensor, image: Tensor, word_weights: Tensor, image_weights: Tensor) -> Tensor:
        q, k, v = (torch.cat(pair, 2) for pair in zip(stream(words, word_weights), stream(image, image_weights)))
        return merged(attend(turn(q), turn(k), v))

    weights = shared.projections(device, 2, 128, count=2)
    args = (rand(device, 1, text, 3 * 3072), rand(device, 1, n, 3 * 3072), *weights)
    rewrites = {"sdpa": sdpa(), "flex": flex(device, None, None, total, total)}
    return Layer(args, around, sdpa(), rewrites, scores=24 * total * total, flash={})


def pixart(device: str, n: int = 4096, text: int = 300, images: int = 8) -> Layer:
    """PixArt-Sigma's cross-attention at 1,024 pixels: 16 heads of 72, on captions that are padded to 300 tokens."""
    lengths = shared.uneven(text // 10, text * 4 // 5, images)
    bias = (1 - shared.real_keys(device, lengths, text).to(BF16)) * -10000
    plain = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype).repeat(1, q.shape[1], 1, 1))
    args = tuple(rand(device, images, tokens, 1152) for tokens in (n, text, text))
    rewrites = shared.padding_rewrites(device, lengths, n, text)
    return Layer(args, shared.splitting(72), plain, rewrites, scores=images * 16 * n * text)


def hdit(device: str, side: int = 64, window: int = 7, images: int = 16) -> Layer:
    """The first level of Hourglass DiT: 2 heads of 64, cosine scores, and a 7 by 7 window that stops at the edges."""
    n, reach = side * side, window // 2
    cos, sin = angles(device, n, 32)
    turn = shared.on_first(32, lambda x: rope(x, cos, sin))
    near = lambda a, b: (a.clamp(reach, side - 1 - reach) - b).abs() <= reach
    rule = lambda b, h, i, j: near(i // side, j // side) & near(i % side, j % side)

    def scaled(x: Tensor, scale: Tensor) -> Tensor:
        squares = x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(-1, keepdim=True)
        return x * (scale.sqrt() * torch.rsqrt(squares + 1e-6)).to(x.dtype)

    def around(attend: Attend, qkv: Tensor, scale: Tensor) -> Tensor:
        q, k, v = heads(qkv, 64).chunk(3, 1)
        return merged(attend(turn(scaled(q, scale)), turn(scaled(k, scale)), v))

    by_hand = lambda q, k, v: mix((q @ k.mT).masked_fill(~rule(0, 0, *grid(device, n)), -math.inf), v)
    args = (rand(device, images, n, 3 * 128), torch.full((2, 1, 1), 10.0, device=device, requires_grad=True))
    return Layer(args, around, by_hand, shared.rule_rewrites(device, rule, n, scale=1.0), scores=images * 2 * n * n)
