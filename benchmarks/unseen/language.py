"""Language models."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, heads, merged, rand, rope
from benchmarks.layers.spellings import flex, sdpa
from benchmarks.unseen.shared import adding, banded, uneven
from benchmarks.workloads import additive, grid


def phi3(device: str, n: int = 4096, window: int = 2047) -> Layer:
    """Phi-3-mini-4k: 32 heads of 96, causal in a window."""
    return banded(device, (rand(device, 1, n, 3 * 3072),), 32, 96, before=window - 1, after=0)


def modernbert(device: str, n: int = 4096, reach: int = 64, batch: int = 4) -> Layer:
    """A local layer of ModernBERT-base: 12 heads of 64, which see 64 tokens to each side."""
    return banded(device, (rand(device, batch, n, 3 * 768),), 12, 64, before=reach, after=reach)


def speculative(device: str, n: int = 16384, batch: int = 8) -> Layer:
    """Qwen2.5-7B checks 5 drafted tokens against static caches of uneven fill: 28 heads of 128, on 4 key heads."""
    drafted, group = 5, 7
    cos, sin = angles(device, n, 128)
    start = torch.tensor(uneven(n // 4, n - drafted, batch), device=device)
    at = start[:, None] + torch.arange(drafted, device=device)
    sequence = torch.arange(batch, device=device)[:, None]

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        turn = lambda x: rope(heads(x, 128), cos[at][:, None], sin[at][:, None])
        keys[sequence, :, at] = turn(k).transpose(1, 2)
        values[sequence, :, at] = v.unflatten(-1, (4, 128))
        return merged(attend(turn(q), keys, values))

    def folded(attend: Attend) -> Attend:
        """A group's queries are the rows of one head, so that its cache is read once."""
        return lambda q, k, v: attend(q.reshape(batch, 4, -1, 128), k, v).reshape(q.shape)

    rule = lambda b, h, i, j: j <= start[b] + i % drafted
    mask = lambda rows: additive(rule(sequence[..., None, None], 0, *grid(device, rows, n)))
    rows = group * drafted
    rewrites = {"sdpa": folded(sdpa(attn_mask=mask(rows))), "flex": folded(flex(device, rule, batch, rows, n))}
    shapes = [(batch, drafted, width) for width in (3584, 512, 512)] + [(batch, 4, n, 128)] * 2
    args = tuple(rand(device, *shape).detach() for shape in shapes)
    return Layer(args, around, adding(mask(drafted)), rewrites, scores=batch * 28 * drafted * n, train=False)
