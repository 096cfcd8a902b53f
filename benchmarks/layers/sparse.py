"""Layers in which most scores do not matter."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from benchmarks.layers.layer import Layer
from benchmarks.layers.parts import rand, unpacking
from benchmarks.layers.spellings import flex, masked, sdpa
from benchmarks.workloads import additive, grid, is_causal, mix, scores


def left_padded(device: str, n: int = 2048) -> Layer:
    """A batch of prompts. Padding rows attend to everything in eager; the rewrites may give them anything."""
    start = torch.linspace(0, 0.75 * n, 8, device=device).long()
    rule = lambda b, h, i, j: (i >= j) & (j >= start[b])
    mask = additive(rule(torch.arange(8, device=device).view(-1, 1, 1, 1), 0, *grid(device, n)))
    return Layer(
        (rand(device, 8, n, 3 * 2048),),
        unpacking(128),
        lambda q, k, v: mix(scores(q, k) + mask, v),
        {"sdpa": sdpa(attn_mask=mask), "flex": flex(device, rule, 8, n, n)},
        scores=8 * 16 * n * n,
        real_rows=(torch.arange(n, device=device) >= start[:, None])[..., None],
    )


def packed(device: str, n: int = 16384) -> Layer:
    """Short examples laid end to end, as in fine-tuning."""
    starts = torch.rand(n, device=device) < 1 / 300
    starts[0] = True
    example = starts.cumsum(0)
    rule = lambda b, h, i, j: (i >= j) & (example[i] == example[j])
    edges = F.pad(starts.nonzero()[:, 0], (0, 1), value=n).int()
    longest = int(edges.diff().max())

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
        out = varlen_attn(q, k, v, edges, edges, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out.transpose(0, 1)[None]

    by_hand = masked(lambda: (example[:, None] == example) & is_causal(0, 0, *grid(device, n)))
    rewrites = {"flex": flex(device, rule, None, n, n), "varlen": varlen}
    return Layer((rand(device, 1, n, 3 * 1024),), unpacking(128), by_hand, rewrites, scores=8 * n * n)


def neighbourhood(device: str, n: int = 96 * 96) -> Layer:
    """Each token of a square grid sees the 13 by 13 around it."""
    side = math.isqrt(n)
    rule = lambda b, h, i, j: ((i // side - j // side).abs() <= 6) & ((i % side - j % side).abs() <= 6)
    by_hand = masked(lambda: rule(0, 0, *grid(device, n)))
    rewrites = {"flex": flex(device, rule, None, n, n)}
    return Layer((rand(device, 2, n, 3 * 512),), unpacking(64), by_hand, rewrites, scores=2 * 8 * n * n)


def long_alibi(device: str, n: int = 8192) -> Layer:
    """At this length, the steeper heads' weights underflow on most keys."""
    slopes = torch.exp2(-torch.arange(1, 17, device=device) / 2)

    def by_hand(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        i, j = grid(device, n)
        return mix(scores(q, k) + (slopes[:, None, None] * (j - i)).masked_fill(j > i, -math.inf), v)

    rewrites = {"flex": flex(device, is_causal, None, n, n, lambda s, b, h, i, j: s + slopes[h] * (j - i))}
    return Layer((rand(device, 1, n, 3 * 2048),), unpacking(128), by_hand, rewrites, scores=16 * n * n, uniform=False)
