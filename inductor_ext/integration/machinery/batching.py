"""The backward under `is_grads_batched`, whose incoming gradients hide a dimension and have no address."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def one_at_a_time(backward: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    """The last argument holds the incoming gradients."""
    *rest, grads = arguments
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        batched = next(filter(torch._C._functorch.is_legacy_batchedtensor, grads))
        count = len(torch._remove_batch_dim(batched, level, 1, 0))
        unbatched = [torch._remove_batch_dim(grad, level, count, 0) for grad in grads]
        found = [backward(*rest, list(each)) for each in zip(*unbatched, strict=True)]
        return [torch._add_batch_dim(_stacked(parts), 0, level) for parts in zip(*found, strict=True)]
    finally:
        torch._C._vmapmode_increment_nesting()


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """Each part keeps its strides, on which generated code relies."""
    first = parts[0]
    whole = first.new_empty_strided((len(parts), *first.shape), (first.numel(), *first.stride()))
    for place, part in zip(whole, parts, strict=True):
        place.copy_(part)
    return whole
