"""Protein language and structure models."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, heads, merged, rand, rope
from benchmarks.layers.spellings import flex
from benchmarks.unseen.shared import padding_rewrites, projections, real_keys, uneven
from benchmarks.workloads import BF16, additive, mix


def esm2(device: str, n: int = 1024, batch: int = 16) -> Layer:
    """ESM-2 650M on a padded batch: 20 heads of 64, whose queries are scaled before RoPE."""
    lengths = uneven(n // 8, n, batch)
    padding = ~real_keys(device, lengths, n)
    cos, sin = angles(device, n, 64)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return merged(attend(rope(heads(q * 64**-0.5, 64), cos, sin), rope(heads(k, 64), cos, sin), heads(v, 64)))

    by_hand = lambda q, k, v: mix((q @ k.mT).masked_fill(padding, -math.inf), v)
    rewrites = padding_rewrites(device, lengths, n, n, scale=1.0)
    return Layer(projections(device, batch, n, 1280), around, by_hand, rewrites, scores=batch * 20 * n * n)


def msa_column(device: str, n: int = 512, residues: int = 384) -> Layer:
    """AlphaFold 2's column attention in fine-tuning: 8 gated heads of 32, over an alignment that is 3/4 full."""
    lengths = [n * 3 // 4] * residues
    real = real_keys(device, lengths, n).to(BF16)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return merged(attend(heads(q, 32), heads(k, 32), heads(v, 32))) * gate.sigmoid()

    by_hand = lambda q, k, v: ((q / math.sqrt(32)) @ k.mT + 1e9 * (real - 1)).softmax(-1) @ v
    args = projections(device, residues, n, 256, count=4)
    return Layer(args, around, by_hand, padding_rewrites(device, lengths, n, n), scores=residues * 8 * n * n)


def atoms(device: str, n: int = 3072, queries: int = 32, keys: int = 128, samples: int = 48) -> Layer:
    """AlphaFold 3's atom attention: 4 gated heads of 32. Each 32 atoms see the 128 around them, with a pair bias."""
    margin = (keys - queries) // 2
    seen = torch.arange(-margin, n + margin, device=device).unfold(0, keys, queries)[:, None]
    outside = additive((seen >= 0) & (seen < n))
    column = lambda i, j: j - i // queries * queries + margin
    scored = flex(device, lambda b, h, i, j: (column(i, j) >= 0) & (column(i, j) < keys), None, n, n)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, pair: Tensor) -> Tensor:
        return merged(attend(heads(q, 32), heads(k, 32), heads(v, 32), pair.permute(3, 0, 1, 2))) * gate.sigmoid()

    def blocks(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        k, v = (F.pad(t, (0, 0, margin, margin)).unfold(2, keys, queries).mT for t in (k, v))
        return q.unflatten(2, (-1, queries)), k, v

    def by_hand(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        q, k, v = blocks(q, k, v)
        return ((q @ k.mT / math.sqrt(32) + bias + outside).softmax(-1) @ v).flatten(2, 3)

    def with_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        q, k, v, bias = (t.flatten(1, 2).contiguous() for t in (*blocks(q, k, v), (bias + outside)[None]))
        return F.scaled_dot_product_attention(q, k, v, bias).reshape(samples, 4, n, 32)

    def with_flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        rows = bias.flatten(1, 2).contiguous()
        return scored(q, k, v, lambda s, b, h, i, j: s + rows[h, i, column(i, j).clamp(0, keys - 1)])

    args = (*projections(device, samples, n, 128, count=4), rand(device, n // queries, queries, keys, 4))
    rewrites: dict[str, Attend] = {"sdpa": with_sdpa, "flex": with_flex}
    return Layer(args, around, by_hand, rewrites, scores=samples * 4 * n * keys, uniform=False)
