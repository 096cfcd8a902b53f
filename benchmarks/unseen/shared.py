"""What several of these layers have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, heads, merged, rand, rope
from benchmarks.layers.spellings import flex, sdpa, varlen
from benchmarks.workloads import additive, grid, mix, scores


def projections(device: str, *shape: int, count: int = 3) -> tuple[Tensor, ...]:
    return tuple(rand(device, *shape) for _ in range(count))


def splitting(width: int) -> Callable[..., Tensor]:
    """The surroundings of a layer with three projections and nothing else."""
    return lambda attend, *qkv: merged(attend(*(heads(t, width) for t in qkv)))


def rotating(device: str, n: int, width: int) -> Callable[..., Tensor]:
    """The surroundings of a layer with RoPE, and either one projection or three."""
    cos, sin = angles(device, n, width)

    def around(attend: Attend, *qkv: Tensor) -> Tensor:
        q, k, v = (heads(t, width) for t in (qkv[0].chunk(3, -1) if len(qkv) == 1 else qkv))
        return merged(attend(rope(q, cos, sin), rope(k, cos, sin), v))

    return around


def paired_rope(device: str, n: int, width: int) -> Callable[[Tensor], Tensor]:
    """RoPE that turns neighbouring columns together, in float32."""
    cos, sin = (t[:, : width // 2].repeat_interleave(2, -1).float() for t in angles(device, n, width))

    def turn(x: Tensor) -> Tensor:
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
        return (x * cos + torch.stack([-b, a], -1).flatten(-2) * sin).to(x.dtype)

    return turn


def on_first(columns: int, turn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.cat([turn(x[..., :columns]), x[..., columns:]], -1)


def uneven(shortest: int, longest: int, count: int) -> list[int]:
    return [shortest + (longest - shortest) * place // (count - 1) for place in range(count)]


def real_keys(device: str, lengths: Sequence[int], n: int) -> Tensor:
    """[batch, 1, 1, keys]: false on the padding at each sequence's end."""
    return torch.arange(n, device=device) < torch.tensor(lengths, device=device).view(-1, 1, 1, 1)


def adding(mask: Tensor) -> Attend:
    """Attention as transformers writes it, with an additive mask that the model builds for all its layers."""
    return lambda q, k, v: mix(scores(q, k) + mask, v)


def mask_of(device: str, rule: Callable[..., Tensor], n: int) -> Tensor:
    return additive(rule(0, 0, *grid(device, n)))[None, None]


def rule_rewrites(device: str, rule: Callable[..., Tensor], n: int, scale: float | None = None) -> dict[str, Attend]:
    """For a mask that all sequences and heads share."""
    with_sdpa = sdpa(attn_mask=mask_of(device, rule, n), scale=scale)
    return {"sdpa": with_sdpa, "flex": flex(device, rule, None, n, n, scale=scale)}


def padding_rewrites(
    device: str, lengths: Sequence[int], queries: int, keys: int, scale: float | None = None
) -> dict[str, Attend]:
    """For a mask on keys alone. Every query is answered."""
    ends = torch.tensor(lengths, device=device)
    real = torch.cat([torch.arange(length) + place * keys for place, length in enumerate(lengths)]).to(device)
    return {
        "sdpa": sdpa(attn_mask=additive(real_keys(device, lengths, keys)), scale=scale),
        "flex": flex(device, lambda b, h, i, j: j < ends[b], len(lengths), queries, keys, scale=scale),
        "varlen": varlen(device, [queries] * len(lengths), lengths, real, scale=scale),
    }


def banded(device: str, args: tuple[Tensor, ...], head_count: int, width: int, before: int, after: int) -> Layer:
    """A layer with RoPE, in which a token sees so many tokens before and after itself."""
    batch, n, _ = args[0].shape
    rule = lambda b, h, i, j: (i - j <= before) & (j - i <= after)
    windowed = varlen(device, [n] * batch, [n] * batch, window_size=(before, after))
    rewrites = rule_rewrites(device, rule, n) | {"varlen": windowed}
    by_hand = adding(mask_of(device, rule, n))
    return Layer(args, rotating(device, n, width), by_hand, rewrites, scores=batch * head_count * n * n)
