"""Analyses and rewrites of the score mod and the prob mod that a `ScoreBuilder` makes."""

from __future__ import annotations

import math

from torch import fx

from inductor_ext.ir.expr import FLOAT, PROB, Expr, const
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.patterns.arithmetic import call, where
from inductor_ext.patterns.decline import Decline


def is_row_max(expr: Expr) -> bool:
    return expr.op == "row_max"


def has_row_max(expr: Expr) -> bool:
    return any(map(is_row_max, expr.walk()))


def differentiated(*roots: Expr) -> set[Expr]:
    """The nodes that a gradient reaches: not those behind a boolean or an integer."""
    queue, seen = list(roots), set(roots)
    for node in queue:
        queue.extend(fresh := {arg for arg in node.args if arg.dtype == FLOAT} - seen)
        seen |= fresh
    return seen


def is_biased(score: Expr) -> bool:
    """Whether a mask may have made the score hugely negative."""

    def brings_mask(node: Expr) -> bool:
        fixed = [arg for arg in node.args if not arg.varies and arg.dtype == FLOAT and not is_row_max(arg)]
        return (
            node.varies
            and node.op in ("add", "sub", "where")
            and any(abs(constant_value(arg) or 1e9) > 1e3 for arg in fixed)
        )

    return any(map(brings_mask, score.walk()))


def has_one_term(score: Expr) -> bool:
    """Whether `score` is the scaled product plus or minus one term."""
    while score.op == "round_if_masked":
        score = score.args[0]
    moving = [arg for arg in score.args if arg.varies]
    is_sum = score.op in ("add", "sub") and len(moving) == 1
    return is_sum and all(node.op in ("score", "const", "mul", "div") for node in moving[0].walk())


def _before_division(expr: Expr, factor: Expr) -> Expr | None:
    """`x`, if `expr` is `x / factor`. Scaling any other masked score up again could overflow."""
    expr = expr.args[0] if expr.op == "round_if_masked" else expr
    return expr.args[0] if expr.op == "div" and expr.args[1] == factor and constant_value(factor) else None


def _strip(expr: Expr) -> Expr | None:
    """`expr` without its row maximum, or None if that does more than shift the row."""
    if not has_row_max(expr):
        return expr
    if expr.op == "sub" and is_row_max(expr.args[1]) and expr.args[1].args[0] == expr.args[0]:
        return _strip(expr.args[0])
    shifted = [arg for arg in expr.args if has_row_max(arg)]
    if len(shifted) != 1 or (inner := _strip(shifted[0])) is None:
        return None
    if expr.op == "round_if_masked":
        return inner  # it would round other numbers without the shift
    others = [arg for arg in expr.args if arg is not shifted[0]]
    if expr.op == "mul" and (original := _before_division(inner, others[0])) is not None:
        return original
    by_key = any(other.varies or KEY in other.symbols for other in others)
    scales = expr.op == "mul" or (expr.op == "div" and expr.args[0] is shifted[0])
    fills = expr.op == "where" and expr.args[0] is not shifted[0] and (constant_value(others[1]) or 0) < -1e30
    if not (expr.op in ("add", "sub", "neg") or (scales and not by_key) or fills):
        return None
    # The shift brings a wholly masked row back to zero, where what comes next is no longer rounded away.
    if is_biased(inner) and (scales or (by_key and not (fills and constant_value(others[1]) == -math.inf))):
        reason = "the row maximum is subtracted after a mask or bias, and before another or a scale"
        raise Decline(reason, advice="subtract it right before the softmax, or leave it out")
    return Expr(expr.op, expr.dtype, tuple(inner if arg is shifted[0] else arg for arg in expr.args))


def without_row_max(score: Expr, node: fx.Node) -> Expr:
    """`score` without the subtraction of its row maximum. Declines any other use of that maximum.

    A softmax is blind to a shift of its whole row, as long as it reaches the softmax as a shift.
    """
    stripped = _strip(score)
    if stripped is None:
        advice = "subtract the maximum of the scores themselves, right before the softmax"
        raise Decline("the row maximum is used for more than shifting the softmax", node, advice)
    return stripped


def without_inner_mask(score: Expr) -> Expr:
    """`where(c, f(where(c, x, 0)), fill)` as `where(c, f(x), fill)`, if the slope of `f` is finite wherever `x` is."""
    if score.op != "where" or constant_value(score.args[2]) != -math.inf:
        return score
    condition, inner, fill = score.args

    def unmasked(node: Expr) -> Expr:
        hides = node.op == "where" and node.args[0] == condition and constant_value(node.args[2]) == 0
        return node.args[1] if hides else node

    def is_tame(node: Expr) -> bool:
        if node.op in ("mul", "tanh") or (node.op == "div" and not node.args[1].varies):
            return not node.symbols & {QUERY, KEY}
        return node.op in ("score", "add", "sub", "neg", "where", "round_if_masked", "clamp_min", "clamp_max")

    bare = inner.rewrite(unmasked)
    is_needless = all(is_tame(node) for node in bare.walk() if node.varies)
    return Expr("where", FLOAT, (condition, bare, fill)) if is_needless else score


def _is_probability(expr: Expr) -> bool:
    """Whether it is the probability, or in places a zero."""
    if expr.op == "where":
        return all(constant_value(arg) == 0 or _is_probability(arg) for arg in expr.args[1:])
    return expr == PROB


def _tests_for_number(test: Expr, weight: Expr) -> bool:
    """Whether it is `weight == weight`, `~weight.isnan()` or `weight.isfinite()`."""
    if test.op == "and":
        return test.args[1] == call("ne", call("abs", weight), const(math.inf)) and _tests_for_number(
            test.args[0], weight
        )
    return test in (call("eq", weight, weight), call("not", call("ne", weight, weight)))


def without_infinite_weights(prob_mod: Expr) -> Expr:
    """Without what `nan_to_num` and `isfinite` do about infinities: a probability is never one."""

    def finite(node: Expr) -> Expr:
        if node.op == "where" and _is_probability(weight := node.args[1]) and _tests_for_number(node.args[0], weight):
            return where(call("ne", weight, weight), node.args[2], weight)
        if node.op != "where" or node.args[0].op != "eq":
            return node
        tested, bound = node.args[0].args
        return node.args[2] if _is_probability(tested) and abs(constant_value(bound) or 0) == math.inf else node

    return prob_mod.rewrite(finite)


def zeroes_nans(expr: Expr) -> bool:
    """Whether it is `where(isnan(p), 0, p)`. A softmax gives NaNs in whole rows, which kernels redo apart anyway."""
    if expr.op != "where":
        return False
    test, fill, kept = expr.args
    return test.op == "ne" and test.args == (kept, kept) and constant_value(fill) == 0 and _is_probability(kept)


def is_linear(prob_mod: Expr) -> bool:
    """Whether `prob_mod` is the probability times something that does not depend on it, unless it is NaN."""
    if zeroes_nans(prob_mod):
        return is_linear(prob_mod.args[2])
    moving = [arg for arg in prob_mod.args if arg.varies]
    if prob_mod.op == "prob":
        return True
    if not moving or not all(map(is_linear, moving)):
        return False
    if prob_mod.op in ("add", "sub", "where"):
        return all(arg.varies or constant_value(arg) == 0 for arg in prob_mod.args[-2:])
    return prob_mod.op == "neg" or (
        len(moving) == 1 and (prob_mod.op == "mul" or (prob_mod.op == "div" and prob_mod.args[0].varies))
    )
