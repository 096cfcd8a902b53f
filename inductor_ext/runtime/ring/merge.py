"""Merges the softmaxes over several shards of the keys.

A row's log-sum-exp is held as its maximum and its sum, as kernels save it: added up, they would lose the sum at
`finfo.min`. Kernels leave an easy row's maximum in base 2. A hard row's is in base e, with its sum negated, and a row
without keys has a maximum of +inf.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# The sink of each part. It lies just above the logits at which a row is hard, so that a row with no key in one shard
# stays on the fast path. It has no weight in float32 beside a logit above `_OUTWEIGHS_SINK`.
SINK, _OUTWEIGHS_SINK = -1000.0, -890.0
_LN2 = math.log(2)


def _decoded(row_max: Tensor, row_sum: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The maximum in base e, the sum, and whether the row is hard."""
    is_easy, top = row_sum > 0, row_max.double()
    is_dead = is_easy & (top == math.inf)
    top = torch.where(is_easy, top * _LN2, top).masked_fill(is_dead, -math.inf)
    return top, row_sum.double().abs().masked_fill(is_dead, 0), ~is_easy


class Merged:
    """The running result. It takes over the first part's tensors: its statistics if any, then the three it saves."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        *self.statistics, self.out, self._row_max, self._row_sum = results
        self._top, self._total, self.is_hard = _decoded(self._row_max, self._row_sum)

    def add(self, results: Sequence[Tensor]) -> None:
        *statistics, out, row_max, row_sum = results
        top, total, is_hard = _decoded(row_max, row_sum)
        tops, totals = torch.stack([self._top, top]), torch.stack([self._total, total])
        self._top = tops.amax(0)
        totals = totals * torch.where(tops == self._top, 1, (tops - self._top).exp())
        self._total, self.is_hard = totals.sum(0), self.is_hard | is_hard
        ours, theirs = torch.where(self._total == 0, 0, totals / self._total).float()[..., None]
        self.out.mul_(ours).addcmul_(out, theirs)
        for join, kept, new in zip((torch.logaddexp, torch.maximum), self.statistics, statistics, strict=False):
            join(kept, new, out=kept)

    @property
    def is_low(self) -> Tensor:
        """For each row, whether the sinks may count in it, as they do if it is wholly masked."""
        return ~(self._top > _OUTWEIGHS_SINK)

    def saved(self, zero_dead_rows: bool) -> list[Tensor]:
        """What one kernel over all keys would have saved. Each part's backward reads this in place of its own."""
        is_dead = self._total == 0
        self._row_max.copy_(torch.where(self.is_hard, self._top, self._top / _LN2))
        self._row_sum.copy_(torch.where(self.is_hard, -self._total, self._total))
        if zero_dead_rows:
            self._row_max.masked_fill_(is_dead, math.inf)
            self._row_sum.masked_fill_(is_dead, 1.0)
        else:
            self._row_sum.masked_fill_(is_dead, math.nan)
            self.out.masked_fill_(is_dead[..., None], math.nan)
        return [self.out, self._row_max, self._row_sum]
