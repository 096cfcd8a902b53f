"""Rows in which a finite mask leaves every key the same logit, as it does in the padding of a left-padded batch.

Such a row's output is the mean of the values, and its gradients follow from a few sums for each head.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from inductor_ext.ir import PROB, SCORE, Attention, Expr
from inductor_ext.ir.expr import apply, const, simplify
from inductor_ext.ir.expr.simplify import ONE, ZERO, number
from inductor_ext.lowerings.analysis.masks import NEGLIGIBLE, OVERWHELMING, Split

WIDEST = 128  # head size of a backward, whose sums are matrices that one CTA holds


@dataclass(frozen=True)
class FlatRows:
    logit: float
    slope: Expr  # of that logit, by the score: one number for the whole call. Under a fill it is 0
    filled: Expr | None = None  # where the mask has that value, if it may also have others that rule a key out


def _by_fill(score: Expr) -> FlatRows | None:
    fills = set()
    while (
        score.op == "where" and not score.args[0].varies and len(rest := [x for x in score.args[1:] if x.varies]) == 1
    ):
        fills |= {number(arg) for arg in score.args[1:] if not arg.varies}
        score = rest[0]
    fill = fills.pop() if len(fills) == 1 else None
    return FlatRows(simplify.rounded(fill), ZERO) if fill is not None and -math.inf < fill <= NEGLIGIBLE else None


def _values(mask: Expr) -> set[float | None]:
    """A number in a tensor counts as 0, since no block is skipped for it. On a card `torch.tensor(0.0)` is one."""
    if mask.op == "where":
        return _values(mask.args[1]) | _values(mask.args[2])
    return {0.0 if mask.op == "load" and not mask.symbols else number(mask)}


def _by_sum(attention: Attention, score: Expr) -> FlatRows | None:
    """The mask must swallow the score. A stored one is taken to be at its type's `finfo.min`."""
    dtype = score.value if score.op == "round_if_masked" else torch.float32
    total = simplify.without_rounding(score)
    scaled = simplify.product_with_score(total)
    if total.op != "add" or scaled not in total.args or (mask := total.args[total.args[0] == scaled]).varies:
        return None
    values = _values(mask)
    if mask.op == "load":
        logit = torch.finfo(attention.aux[mask.value].dtype).min
    else:
        logit = min((number(node) or 0.0 for node in mask.walk()), default=0.0)
    if not -math.inf < simplify.rounded(logit) == simplify.rounded(logit, dtype) <= OVERWHELMING:
        return None
    is_all, slope = values <= {logit, 0.0}, simplify.substitute(scaled, {SCORE: ONE})
    return FlatRows(simplify.rounded(logit), slope, None if is_all else apply("eq", mask, const(logit)))


def _has_plain_backward(attention: Attention, fp32_matmul: bool) -> bool:
    """Whether one CTA can add a head's part to the gradients in place."""
    query, key, value = attention.query, attention.key, attention.value
    is_half = query.dtype == value.dtype != torch.float32 and not fp32_matmul
    is_own = all(query.spans) and key.spans == value.spans and not any(each.needs_grad for each in attention.aux)
    return is_half and is_own and max(key.head_dim, value.head_dim) <= WIDEST


def flat_rows_of(attention: Attention, score: Expr, split: Split, fp32_matmul: bool) -> FlatRows | None:
    """What such rows of this site are, if kernels can take the short way through them."""
    if attention.dropout or attention.sink or attention.returns_lse or simplify.fold(attention.prob_mod) != PROB:
        return None
    if attention.needs_grad and not _has_plain_backward(attention, fp32_matmul):
        return None
    if split.plain.symbols:  # it has a bias
        return None
    return _by_fill(simplify.without_rounding(score)) or _by_sum(attention, score)
