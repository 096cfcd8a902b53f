"""Three masks over sequence lengths and head sizes, at a model width of 2048 and at least 16,384 tokens a batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads import Workload, grid, is_causal, qkv, scores

LENGTHS = (512, 1024, 2048, 4096, 8192, 16384, 32768)
HEAD_SIZES = (64, 128, 256)


def _case(mask: str, length: int, head_size: int, dev: str, n: int | None = None) -> Workload:
    """`n` replaces the length, and makes the batch as small as it can be."""
    batch, heads, n = (1, 2, n) if n else (max(1, 16384 // length), 2048 // head_size, length)
    args = tuple(qkv(dev, batch, heads, n, head_size))
    sdpa = F.scaled_dot_product_attention
    if mask == "dense":
        plain = lambda q, k, v: scores(q, k).softmax(-1) @ v
        return Workload(args, plain, sdpa, flex_attention, uniform=True, flash={})
    keep = is_causal if mask == "causal" else lambda b, h, i, j: (i >= j) & (i - j < n // 4)
    blocks = create_block_mask(keep, None, None, n, n, dev)
    return Workload(
        args,
        lambda q, k, v: scores(q, k).masked_fill(~keep(0, 0, *grid(dev, n)), -math.inf).softmax(-1) @ v,
        partial(sdpa, is_causal=True) if mask == "causal" else None,
        lambda q, k, v: flex_attention(q, k, v, block_mask=blocks),
        live=1 / 2 if mask == "causal" else 7 / 32,
        uniform=True,
        flash={"causal": True} if mask == "causal" else None,
    )


SWEEP: dict[str, Callable[..., Workload]] = {
    f"{mask}-{length}x{head_size}": partial(_case, mask, length, head_size)
    for mask in ("dense", "causal", "window")
    for head_size in HEAD_SIZES
    for length in LENGTHS
}
