"""Layers that take one new token of each sequence against a cache."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, attention_alone, heads, merged, rand, rope
from benchmarks.layers.spellings import flex, masked, sdpa


def decode_step(device: str, n: int = 4096) -> Layer:
    """One token of one sequence, written into a static cache."""
    cos, sin = angles(device, n, 128)
    at = torch.tensor([n * 3 // 8], device=device)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys.index_copy_(2, at, rope(heads(k, 128), cos[at], sin[at]))
        values.index_copy_(2, at, heads(v, 128))
        return merged(attend(rope(heads(q, 128), cos[at], sin[at]), keys, values))

    keep = lambda: (torch.arange(n, device=device) <= at)[None, None, None]
    shapes = [(1, 1, 4096), (1, 1, 1024), (1, 1, 1024), (1, 8, n, 128), (1, 8, n, 128)]
    args = tuple(rand(device, *shape).detach() for shape in shapes)
    rewrites = {"sdpa": sdpa(attn_mask=keep()), "flex": flex(device, lambda b, h, i, j: j <= at[0], None, 1, n)}
    return Layer(args, around, masked(keep), rewrites, scores=32 * n, train=False)


def paged(device: str, n: int = 4096, batch: int = 32) -> Layer:
    """Each sequence's keys lie in scattered pages of 128. The rewrite reads them in place."""
    pages = batch * n // 128
    table = torch.randperm(pages, device=device).view(batch, -1)
    lengths = torch.randint(n // 4, n + 1, (batch,), device=device)
    entry = table.flatten().argsort()
    owner, place = entry // (n // 128), entry % (n // 128)
    rule = lambda b, h, i, j: (owner[j // 128] == b) & (place[j // 128] * 128 + j % 128 < lengths[b])
    in_place = flex(device, rule, batch, 1, pages * 128)

    def by_hand(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        k, v = (t[table].flatten(1, 2).transpose(1, 2) for t in (keys, values))
        return masked(lambda: (torch.arange(n, device=device) < lengths[:, None])[:, None, None])(q, k, v)

    def with_flex(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return in_place(q, *(t.flatten(0, 1).transpose(0, 1)[None] for t in (keys, values)))

    args = (rand(device, batch, 32, 1, 128), rand(device, pages, 128, 8, 128), rand(device, pages, 128, 8, 128))
    return Layer(args, attention_alone, by_hand, {"flex": with_flex}, scores=batch * 32 * n, train=False, uniform=False)


def latent_decode(device: str, n: int = 4096) -> Layer:
    """All heads read one cache of width 576, whose first 512 columns are also the values."""
    lengths = torch.randint(n // 4, n + 1, (64, 1, 1), device=device)

    def by_hand(q: Tensor, cache: Tensor) -> Tensor:
        s = (q @ cache.mT / math.sqrt(192)).masked_fill(torch.arange(n, device=device) >= lengths, -math.inf)
        return s.softmax(-1, dtype=torch.promote_types(s.dtype, torch.float32)).to(q.dtype) @ cache[..., :512]

    args = (rand(device, 64, 16, 576), rand(device, 64, n, 576))
    return Layer(args, attention_alone, by_hand, {"stock": by_hand}, scores=64 * 16 * n, train=False, uniform=False)
