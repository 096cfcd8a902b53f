"""Hard rows, a few at a time, in float32 and with the score as it is described."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inductor_ext.ir import SCORE
from inductor_ext.ir.expr import autodiff, simplify
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.library_only.region import Region

SCORES_AT_ONCE = 2**22


def _parts(whole: Region, hard: Tensor | None) -> Iterator[tuple[Region, Tensor]]:
    """Regions that cover the `hard` rows, or all rows, each with its rows. All heads have the same hard rows."""
    *batch, queries, keys = whole.shape
    rows_at_once = max(1, SCORES_AT_ONCE // (math.prod(batch[1:]) * keys))
    for region in whole.split([0] if batch else [], room=max(1, rows_at_once // queries) if hard is None else 1):
        if hard is None:
            rows = torch.arange(queries, device=whole.device)
        else:
            rows = region.of(hard)[(0,) * len(batch)].nonzero()[:, 0]
        for some in rows.split(rows_at_once) if len(rows) else ():
            yield replace(region, rows=some), some


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


def _weights(analysis: ScoreAnalysis, region: Region, scores: Tensor) -> Tensor:
    logits = region.evaluate(analysis.from_shrunk(analysis.logits["careful"]), score=scores)
    return torch.ops.aten._safe_softmax(logits, -1) if analysis.attention.zero_dead_rows else logits.softmax(-1)


def _scores(region: Region, queries: Tensor, keys: Tensor) -> Tensor:
    """Over all of the region's batch positions, since a mask may vary where the query and the key do not."""
    return _product(queries, keys.mT).expand(*region.batch, -1, -1)


def forward(
    analysis: ScoreAnalysis, whole: Region, hard: Tensor | None, operands: Sequence[Tensor], out: Tensor
) -> None:
    """Writes the rows of `out`."""
    for region, rows in _parts(whole, hard):
        q, k, v = map(region.of, operands)
        weights = _weights(analysis, region, _scores(region, q[..., rows, :].float() * analysis.shrink, k))
        region.of(out)[..., rows, :] = _product(weights, v).to(out.dtype)


def backward(
    analysis: ScoreAnalysis,
    whole: Region,
    hard: Tensor | None,
    operands: Sequence[Tensor],
    incoming: Tensor,
    totals: Sequence[Tensor],
) -> None:
    """Adds the rows' terms to `totals`, the float32 gradients of the operands."""
    logit = analysis.from_shrunk(analysis.logits["careful"])
    of_scores = autodiff.gradients(logit, simplify.variable("upstream"))[SCORE]
    for region, rows in _parts(whole, hard):
        (q, k, v), (dq, dk, dv) = map(region.of, operands), map(region.of, totals)
        q, do = q[..., rows, :], region.of(incoming)[..., rows, :]
        scores = _scores(region, q.float() * analysis.shrink, k)
        weights, of_weights = _weights(analysis, region, scores), _product(do, v.mT)
        upstream = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        ds = region.evaluate(of_scores, score=scores, upstream=upstream) * analysis.shrink
        dq[..., rows, :] += _product(ds, k).sum_to_size(q.shape)
        dk += _product(ds.mT, q).sum_to_size(dk.shape)
        dv += _product(weights.mT, do).sum_to_size(dv.shape)
