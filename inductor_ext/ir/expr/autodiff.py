"""Reverse-mode differentiation of expressions, with autograd's conventions at ties and kinks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from inductor_ext.ir import Expr
from inductor_ext.ir.expr import FLOAT, apply, const
from inductor_ext.ir.expr.simplify import ONE, ZERO, add, both, div, mul, number, sub, where
from inductor_ext.ir.expr.ties import gradient_at_tie

# (upstream gradient, result, *operands) -> one gradient per operand; None where nothing flows.
Rule = Callable[..., Sequence[Expr | None]]


def _neg(x: Expr) -> Expr:
    return apply("neg", x)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr | None]:
    exponent = number(b)
    if exponent is not None:
        return (mul(g, mul(apply("pow", a, const(exponent - 1.0)), b)) if exponent else None, None)
    of_base = where(apply("eq", b, ZERO), ZERO, mul(g, mul(b, apply("pow", a, sub(b, ONE)))))
    flat = both(apply("eq", a, ZERO), apply("ge", b, ZERO))
    return of_base, mul(g, where(flat, ZERO, mul(y, apply("log", a))))


def _extreme(loses: str) -> Rule:
    def rule(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        share = where(apply("eq", a, b), mul(g, const(0.5)), g)
        return where(apply(loses, a, b), ZERO, share), where(apply(loses, b, a), ZERO, share)

    return rule


def _clamp(op: str, passes: str) -> Rule:
    def rule(g: Expr, y: Expr, a: Expr, b: Expr) -> Sequence[Expr]:
        share, tie = gradient_at_tie(op, b.op == "const"), apply("eq", a, b)
        first, second = (where(tie, mul(g, const(part)), ZERO) if part else ZERO for part in (share, 1 - share))
        return where(apply(passes, a, b), g, first), where(apply(passes, b, a), g, second)

    return rule


RULES: dict[str, Rule] = {
    **dict.fromkeys(("cast", "round_to", "round_if_masked"), lambda g, y, x: (g,)),
    "neg": lambda g, y, x: (_neg(g),),
    "abs": lambda g, y, x: (mul(g, apply("sign", x)),),
    "sqrt": lambda g, y, x: (div(g, mul(y, const(2.0))),),
    "rsqrt": lambda g, y, x: (mul(mul(g, const(-0.5)), mul(y, mul(y, y))),),
    "exp": lambda g, y, x: (mul(g, y),),
    "exp2": lambda g, y, x: (mul(mul(g, y), const(math.log(2))),),
    "expm1": lambda g, y, x: (mul(g, add(y, ONE)),),
    "log": lambda g, y, x: (div(g, x),),
    "log2": lambda g, y, x: (div(g, mul(x, const(math.log(2)))),),
    "log1p": lambda g, y, x: (div(g, add(x, ONE)),),
    "tanh": lambda g, y, x: (mul(g, sub(ONE, mul(y, y))),),
    "sigmoid": lambda g, y, x: (mul(g, mul(y, sub(ONE, y))),),
    "sin": lambda g, y, x: (mul(g, apply("cos", x)),),
    "cos": lambda g, y, x: (_neg(mul(g, apply("sin", x))),),
    "erf": lambda g, y, x: (mul(g, mul(apply("exp", _neg(mul(x, x))), const(2 / math.sqrt(math.pi)))),),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, _neg(g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (div(g, b), _neg(mul(g, div(y, b)))),
    "pow": _power,
    "remainder": lambda g, y, a, b: (g, _neg(mul(g, apply("floor_divide", a, b)))),
    "fmod": lambda g, y, a, b: (g, _neg(mul(g, apply("trunc_divide", a, b)))),
    "maximum": _extreme("lt"),
    "minimum": _extreme("gt"),
    "clamp_min": _clamp("clamp_min", "gt"),
    "clamp_max": _clamp("clamp_max", "lt"),
    "where": lambda g, y, c, a, b: (None, where(c, g, ZERO), where(c, ZERO, g)),
}


def gradients(expr: Expr, upstream: Expr) -> dict[Expr, Expr]:
    """The gradient at each float node of `expr` that one reaches. Operators without a rule are flat."""
    found = {expr: upstream}
    for node in reversed(list(expr.walk())):
        if node not in found or node.op not in RULES:
            continue
        for arg, gradient in zip(node.args, RULES[node.op](found[node], node, *node.args), strict=True):
            if gradient is not None and arg.dtype == FLOAT:
                found[arg] = add(found.get(arg, ZERO), gradient)
    return found
