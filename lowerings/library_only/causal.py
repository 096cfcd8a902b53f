"""Finds a causal mask among the values of a bias, so that the library can skip the tiles above the diagonal."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inductor_ext.lowerings.analysis.masks import NEGLIGIBLE
from inductor_ext.lowerings.library_only.peaks import largest_size

_ROWS = 128  # that are searched at once. Only their square on the diagonal is copied


def rules_out_later_keys(bias: Tensor, query: Tensor, key: Tensor, scale: float) -> bool:
    """Whether no key after a query's own place has any weight in a row that is not hard, whatever its score."""
    length = query.shape[-2]
    if bias.shape[-2:] != (length, length) or not bias[..., 0, 1:].amax() <= NEGLIGIBLE:
        return False
    # Eager may scale after the product, which must not overflow either. A NaN fails every comparison.
    limit = NEGLIGIBLE - max(scale, 1) * query.shape[-1] * largest_size(query) * largest_size(key)
    if not limit > torch.finfo(torch.float32).min:
        return False
    is_earlier = torch.ones(_ROWS, _ROWS, dtype=torch.bool, device=bias.device).tril()
    for start in range(0, length, _ROWS):
        rows = bias[..., start : start + _ROWS, start:]
        count = rows.shape[-2]
        parts = rows[..., :count].masked_fill(is_earlier[:count, :count], -math.inf), rows[..., count:]
        if not all(float(part.amax()) <= limit for part in parts if part.numel()):
            return False
    return True
