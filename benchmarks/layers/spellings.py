"""The usual ways to write attention itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from benchmarks.layers.layer import Attend
from benchmarks.workloads import mix, scores


def masked(keep: Callable[[], Tensor]) -> Attend:
    """Attention by hand, with a mask that `keep()` builds in the graph."""
    return lambda q, k, v: mix(scores(q, k).masked_fill(~keep(), -math.inf), v)


def sdpa(**keywords: Any) -> Attend:
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **keywords)


def flex(
    device: str,
    rule: Callable[..., Tensor] | None,
    batch: int | None,
    queries: int,
    keys: int,
    score_mod: Callable[..., Tensor] | None = None,
    scale: float | None = None,
) -> Callable[..., Any]:
    """A `score_mod` that reads the layer's inputs is given with each call, after the values."""
    blocks = create_block_mask(rule, batch, None, queries, keys, device) if rule else None
    return lambda q, k, v, mod=score_mod: flex_attention(
        q, k, v, mod, blocks, scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def varlen(
    device: str, queries: Sequence[int], keys: Sequence[int], real: Tensor | None = None, **keywords: Any
) -> Attend:
    """The batch laid end to end, as sequences of these lengths. `real` lists the keys that are not padding."""
    edges, key_edges = (torch.tensor([0, *accumulate(each)], device=device).int() for each in (queries, keys))
    longest, longest_key = max(queries), max(keys)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
        if real is not None:
            k, v = k[real], v[real]
        out = varlen_attn(rows, k, v, edges, key_edges, longest, longest_key, **keywords)
        assert isinstance(out, Tensor)
        return out.unflatten(0, (len(q), -1)).transpose(1, 2)

    return attend
