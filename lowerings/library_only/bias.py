"""A score in the one form that PyTorch's kernels take: `q.k * scale + bias`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from inductor_ext.ir import SCORE, Expr
from inductor_ext.ir.expr import const, simplify
from inductor_ext.ir.expr.simplify import ONE, ZERO, number
from inductor_ext.lowerings.analysis import masks
from inductor_ext.lowerings.analysis.score import ScoreAnalysis


@dataclass(frozen=True)
class Additive:
    """It gives the site's own weights in each row that is not hard. There, a huge fill is as good as -inf."""

    scale: float
    bias: Expr
    factor: Expr = ONE  # of the scale, which tensors give: one number for a whole call


def additive(analysis: ScoreAnalysis, kind: str = "partial") -> Additive | None:
    """The logits of one `kind` in that form, if they have it."""
    overwhelming, product = masks.overwhelming(analysis.attention), simplify.product_with_score(analysis.logits[kind])

    def split(node: Expr, limit: float) -> Additive | None:
        """A constant at or below `limit` rules its key out, whatever is done to `node` afterwards."""
        if node == SCORE:
            return Additive(1.0, ZERO)
        if node == product and not node.symbols and any(each.op == "load" for each in node.walk()):
            return Additive(1.0, ZERO, simplify.substitute(node, {SCORE: ONE}))
        varying = [arg for arg in node.args if arg.varies]
        if len(varying) != 1:
            return None
        inner, other = varying[0], next((arg for arg in reversed(node.args) if not arg.varies), ZERO)
        value, is_first = number(other), node.args[0] == inner
        if node.op == "add" or (node.op == "sub" and is_first):
            join, found = getattr(simplify, node.op), split(inner, min(limit, overwhelming))
            return found and replace(found, bias=join(found.bias, other))
        if node.op == "mul" and value is not None and value > 0 and simplify.tame(value):
            found = split(inner, limit / value)
            return found and replace(found, scale=found.scale * value, bias=simplify.mul(found.bias, other))
        if node.op in ("maximum", "clamp_min") and value is not None and value <= limit:
            return split(inner, limit)
        if node.op == "where" and not node.args[0].varies:
            keeps = node.args[1] == inner
            fill = number(node.args[2 if keeps else 1])
            if fill is not None and fill <= limit and (found := split(inner, limit)):
                kept = node.args[0] if keeps else simplify.negate(node.args[0])
                return replace(found, bias=simplify.where(kept, found.bias, const(-math.inf)))
        return None

    return split(analysis.logits[kind], masks.NEGLIGIBLE)


def is_only_banded(analysis: ScoreAnalysis) -> bool:
    """Whether the bias does no more than rule out the keys outside `analysis.band`."""
    inside = additive(analysis, "full")
    return analysis.band is not None and analysis.score_limit is None and inside is not None and inside.bias == ZERO
