"""Speech encoders and codecs."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import heads, merged, rand
from benchmarks.layers.spellings import flex, sdpa
from benchmarks.unseen.shared import banded, projections, real_keys, uneven
from benchmarks.workloads import mix, scores


def whisper(device: str, n: int = 1500, batch: int = 8) -> Layer:
    """Whisper large's encoder on 30 seconds: 20 heads of 64, whose queries are scaled first."""

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return merged(attend(heads(q * 64**-0.5, 64), heads(k, 64), heads(v, 64)))

    by_hand = lambda q, k, v: (q @ k.mT).softmax(-1) @ v
    rewrites = {"sdpa": sdpa(scale=1.0), "flex": flex(device, None, None, n, n, scale=1.0)}
    args = projections(device, batch, n, 1280)
    return Layer(args, around, by_hand, rewrites, scores=batch * 20 * n * n, flash={"softmax_scale": 1.0})


def parakeet(device: str, n: int = 375, batch: int = 32) -> Layer:
    """Parakeet's FastConformer on up to 30 seconds: 8 heads of 128, with Transformer-XL's relative positions."""
    lengths = uneven(n // 3, n, batch)
    real, ends = real_keys(device, lengths, n), torch.tensor(lengths, device=device)
    scored = flex(device, lambda b, h, i, j: j < ends[b], batch, n, n)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, u: Tensor, w: Tensor) -> Tensor:
        q, k, v, offsets = (heads(t, 128) for t in (q, k, v, offsets))
        return merged(attend(q + u, k, v, (q + w) @ offsets.mT))

    def bias(by_offset: Tensor) -> Tensor:
        shifted = F.pad(by_offset, (1, 0)).view(batch, 8, -1, n)[:, :, 1:].view(batch, 8, n, -1)[..., :n]
        return (shifted * 128**-0.5).masked_fill(~real, -math.inf)

    def with_flex(q: Tensor, k: Tensor, v: Tensor, by_offset: Tensor) -> Tensor:
        return scored(q, k, v, lambda s, b, h, i, j: s + by_offset[b, h, i, n - 1 - i + j] * 128**-0.5)

    by_hand = lambda q, k, v, by_offset: mix(scores(q, k) + bias(by_offset), v)
    with_sdpa = lambda q, k, v, by_offset: F.scaled_dot_product_attention(q, k, v, bias(by_offset))
    positions = (rand(device, 1, 2 * n - 1, 1024), *projections(device, 8, 1, 128, count=2))
    args = (*projections(device, batch, n, 1024), *positions)
    rewrites: dict[str, Attend] = {"sdpa": with_sdpa, "flex": with_flex}
    return Layer(args, around, by_hand, rewrites, scores=batch * 8 * n * n, uniform=False)


def mimi(device: str, n: int = 1500, window: int = 250, batch: int = 16) -> Layer:
    """The Mimi codec on a minute: 8 heads of 64, causal in a window."""
    return banded(device, projections(device, batch, n, 512), 8, 64, before=window - 1, after=0)
