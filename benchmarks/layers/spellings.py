"""The usual ways to write attention itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.layers.layer import Attend
from benchmarks.workloads import mix, scores


def masked(keep: Callable[[], Tensor]) -> Attend:
    """Attention by hand, with a mask that `keep()` builds in the graph."""
    return lambda q, k, v: mix(scores(q, k).masked_fill(~keep(), -math.inf), v)


def sdpa(**keywords: Any) -> Attend:
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **keywords)


def flex(
    device: str,
    rule: Callable[..., Tensor],
    batch: int | None,
    queries: int,
    keys: int,
    score_mod: Callable[..., Tensor] | None = None,
) -> Callable[..., Any]:
    blocks = create_block_mask(rule, batch, None, queries, keys, device)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, blocks, enable_gqa=q.shape[1] != k.shape[1])
