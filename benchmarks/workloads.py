"""Attention as people write it, at real sizes, beside the best rewrite of each.

`plain` is what the backend gets, untouched. `sdpa` and `flex` are the peers: the
same maths through those libraries, with masks and block masks built ahead of the timing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

BF16 = torch.bfloat16


@dataclass
class Workload:
    args: tuple
    plain: Callable
    sdpa: Callable | None = None
    flex: Callable | None = None
    train: bool = True
    random: bool = False  # has dropout, so outputs are not comparable
    live: float = 1.0  # share of the scores that the mask keeps
    uniform: bool = False  # every head has the same mask and no bias, so one head can be run alone
    flash: dict | None = None  # FlashAttention's keywords, where they say the same
    flops: float = field(init=False)

    def __post_init__(self):
        q, k = self.args[:2]
        self.flops = 4 * q.numel() * k.shape[-2] * self.live


def qkv(dev, b, h, s, d, hk=None, sk=None, dtype=BF16):
    shapes = [(b, h, s, d)] + [(b, hk or h, sk or s, d)] * 2
    return [torch.randn(x, device=dev, dtype=dtype, requires_grad=True) for x in shapes]


def additive(keep, dtype=BF16):
    return torch.zeros(keep.shape, device=keep.device, dtype=dtype).masked_fill(~keep, torch.finfo(dtype).min)


def grid(dev, s, sk=None):
    return torch.arange(s, device=dev)[:, None], torch.arange(sk or s, device=dev)[None, :]


def spread(x, heads):
    b, hk, s, d = x.shape
    return x[:, :, None].expand(b, hk, heads // hk, s, d).reshape(b, heads, s, d)


def scores(q, k):
    return q @ spread(k, q.shape[1]).transpose(-2, -1) / math.sqrt(q.shape[-1])


def mix(s, v, p=0.0):
    wide = torch.promote_types(s.dtype, torch.float32)
    return F.dropout(s.softmax(-1, dtype=wide).to(v.dtype), p) @ spread(v, s.shape[1])


def is_causal(b, h, i, j):
    return i >= j


def dense(dev: str, n: int = 4096) -> Workload:
    return Workload(
        tuple(qkv(dev, 4, 16, n, 128)),
        lambda q, k, v: (q @ k.transpose(-2, -1)).div(math.sqrt(128)).softmax(-1) @ v,
        F.scaled_dot_product_attention,
        flex_attention,
        uniform=True,
        flash={},
    )


def causal(dev: str, n: int = 4096) -> Workload:
    tril = torch.ones(n, n, device=dev).tril()
    blocks = create_block_mask(is_causal, None, None, n, n, dev)
    return Workload(
        tuple(qkv(dev, 4, 16, n, 128)),
        lambda q, k, v: scores(q, k).masked_fill(tril == 0, -math.inf).softmax(-1) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks),
        live=0.5,
        uniform=True,
        flash={"causal": True},
    )


def causal_dropout(dev: str, n: int = 1024) -> Workload:
    tril = torch.ones(n, n, device=dev).tril()
    return Workload(
        tuple(qkv(dev, 16, 12, n, 64)),
        lambda q, k, v: F.dropout(scores(q, k).masked_fill(tril == 0, -math.inf).softmax(-1), 0.1) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1),
        random=True,
        live=0.5,
    )


def padding_dropout(dev: str, n: int = 512) -> Workload:
    keep = (torch.arange(n, device=dev) < torch.randint(n // 4, n + 1, (64, 1), device=dev))[:, None, None]
    mask = additive(keep)
    return Workload(
        tuple(qkv(dev, 64, 12, n, 64)),
        lambda q, k, v: F.dropout((scores(q, k) + mask).softmax(-1), 0.1) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1),
        random=True,
        live=keep.float().mean().item(),
    )


def window_gqa(dev: str, n: int = 4096) -> Workload:
    def near(b, h, i, j):
        return (i >= j) & (i - j < n // 4)

    keep = near(0, 0, *grid(dev, n))
    mask = additive(keep).expand(2, 1, n, n).contiguous()
    blocks = create_block_mask(near, None, None, n, n, dev)
    return Workload(
        tuple(qkv(dev, 2, 32, n, 128, hk=8)),
        lambda q, k, v: mix(scores(q, k) + mask, v),
        lambda q, k, v: F.scaled_dot_product_attention(q, spread(k, 32), spread(v, 32), mask),
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, enable_gqa=True),
        live=keep.float().mean().item(),
    )


def softcap(dev: str, n: int = 4096) -> Workload:
    mask = additive(is_causal(0, 0, *grid(dev, n)))
    blocks = create_block_mask(is_causal, None, None, n, n, dev)
    return Workload(
        tuple(qkv(dev, 2, 16, n, 128, hk=8)),
        lambda q, k, v: mix(torch.tanh(scores(q, k) / 50) * 50 + mask, v),
        flex=lambda q, k, v: flex_attention(
            q, k, v, lambda s, b, h, i, j: torch.tanh(s / 50) * 50, blocks, enable_gqa=True
        ),
        live=0.5,
    )


def alibi(dev: str, n: int = 2048) -> Workload:
    slopes = torch.exp2(-torch.arange(1, 17, device=dev) / 2)
    blocks = create_block_mask(is_causal, None, None, n, n, dev)

    def bias():
        i, j = grid(dev, n)
        return (slopes[:, None, None] * (j - i)).masked_fill(j > i, -math.inf)

    built = bias().to(BF16)[None]
    return Workload(
        tuple(qkv(dev, 8, 16, n, 64)),
        lambda q, k, v: mix(scores(q, k) + bias(), v),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, built),
        lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks),
        live=0.5,
    )


def learned_bias(dev: str, n: int = 1024) -> Workload:
    bias = torch.randn(1, 12, n, n, device=dev, dtype=BF16, requires_grad=True)
    return Workload(
        (*qkv(dev, 16, 12, n, 64), bias),
        lambda q, k, v, bias: mix(scores(q, k) + bias, v),
        F.scaled_dot_product_attention,
        lambda q, k, v, bias: flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[0, h, i, j]),
    )


def documents(dev: str, n: int = 8192) -> Workload:
    doc = (torch.rand(2, n, device=dev) < 8 / n).cumsum(-1)
    blocks = create_block_mask(lambda b, h, i, j: (i >= j) & (doc[b, i] == doc[b, j]), 2, None, n, n, dev)

    def keep():
        return ((doc[:, :, None] == doc[:, None, :]) & is_causal(0, 0, *grid(dev, n)))[:, None]

    built = keep()
    return Workload(
        tuple(qkv(dev, 2, 8, n, 128)),
        lambda q, k, v: mix(scores(q, k).masked_fill(~keep(), -math.inf), v),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, built),
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks),
        live=built.float().mean().item(),
    )


def top_k(dev: str, n: int = 4096) -> Workload:
    """Dynamic mask attention: a learned bias per key, of which the top half stay visible."""
    bias = torch.randn(2, 32, n, device=dev, dtype=BF16, requires_grad=True)
    chosen = bias.detach().topk(n // 2, sorted=False).indices
    kept = torch.zeros(bias.shape, device=dev, dtype=torch.bool).scatter(-1, chosen, True)
    kept[..., 0] = True
    blocks = create_block_mask(lambda b, h, i, j: (i >= j) & kept[b, h, j], 2, 32, n, n, dev)

    def mask(bias):
        keep = kept[:, :, None] & is_causal(0, 0, *grid(dev, n))
        return torch.where(keep, bias[:, :, None], torch.finfo(BF16).min)

    return Workload(
        (*qkv(dev, 2, 32, n, 128), bias),
        lambda q, k, v, bias: mix(scores(q, k) + mask(bias), v),
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, mask(bias)),
        lambda q, k, v, bias: flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[b, h, j], blocks),
        live=0.25,
    )


def sinks(dev: str, n: int = 4096) -> Workload:
    sink = torch.randn(32, device=dev, dtype=BF16, requires_grad=True)
    mask = additive(is_causal(0, 0, *grid(dev, n)))
    blocks = create_block_mask(is_causal, None, None, n, n, dev)

    def plain(q, k, v, sink):
        s = torch.cat([scores(q, k) + mask, sink.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
        return (s - s.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ spread(v, 32)

    def flex(q, k, v, sink):
        out, lse = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_lse=True)
        return (out * torch.sigmoid(lse - sink.view(1, -1, 1))[..., None]).to(q.dtype)

    return Workload((*qkv(dev, 1, 32, n, 64, hk=4), sink), plain, flex=flex, live=0.5)


def pair_bias(dev: str, n: int = 384) -> Workload:
    """Evoformer row attention: a pair bias shared by all rows, and a padding bias per row."""
    pair = torch.randn(1, 8, n, n, device=dev, dtype=BF16, requires_grad=True)
    pad = (1e9 * ((torch.rand(256, 1, 1, n, device=dev) > 0.1).float() - 1)).to(BF16)
    return Workload(
        (*qkv(dev, 256, 8, n, 32), pair),
        lambda q, k, v, pair: (scores(q, k) + pad + pair).softmax(-1) @ v,
        lambda q, k, v, pair: F.scaled_dot_product_attention(q, k, v, pad + pair),
        lambda q, k, v, pair: flex_attention(q, k, v, lambda s, b, h, i, j: s + pad[b, 0, 0, j] + pair[0, h, i, j]),
    )


def vision_fp32(dev: str, n: int = 577) -> Workload:
    return Workload(
        tuple(qkv(dev, 32, 12, n, 64, dtype=torch.float32)),
        lambda q, k, v: ((q * 0.125) @ k.transpose(-2, -1)).softmax(-1) @ v,
        F.scaled_dot_product_attention,
        flex_attention,
    )


def append(dev: str, n: int = 1664) -> Workload:
    """A short query against a longer cache: nearly all blocks are full, one per row is partial."""
    s = n * 4 // 13

    def seen(b, h, i, j):
        return i >= j - (n - s)

    keep = seen(0, 0, *grid(dev, s, n))
    blocks = create_block_mask(seen, None, None, s, n, dev)
    return Workload(
        tuple(qkv(dev, 1, 32, s, 128, hk=8, sk=n, dtype=torch.float16)),
        lambda q, k, v: mix(scores(q, k).masked_fill(~seen(0, 0, *grid(dev, s, n)), -math.inf), v),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True),
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, enable_gqa=True),
        train=False,
        live=keep.float().mean().item(),
    )


def decode(dev: str, n: int = 8192) -> Workload:
    lengths = torch.randint(n // 4, n + 1, (16,), device=dev)
    keep = (torch.arange(n, device=dev) < lengths[:, None])[:, None, None]
    mask = additive(keep)
    blocks = create_block_mask(lambda b, h, i, j: j < lengths[b], 16, None, 1, n, dev)
    return Workload(
        tuple(qkv(dev, 16, 32, 1, 128, hk=8, sk=n)),
        lambda q, k, v: mix(scores(q, k) + mask, v),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, enable_gqa=True),
        train=False,
        live=keep.float().mean().item(),
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    f.__name__: f
    for f in (
        dense, causal, causal_dropout, padding_dropout, window_gqa, softcap, alibi, learned_bias,
        documents, top_k, sinks, pair_bias, vision_fp32, append, decode,
    )
}  # fmt: skip
