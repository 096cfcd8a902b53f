"""Spells compound operators with the few that Triton, Gluon and the interpreter all have."""

from __future__ import annotations

import math
from collections.abc import Callable

from inductor_ext.ir import Expr
from inductor_ext.ir.expr import BOOL, FLOAT, INT, apply, const, index
from inductor_ext.ir.expr.operators import OPERATORS
from inductor_ext.ir.expr.simplify import ONE, ZERO, add, both, either, mul, number, sub, where

INF, NAN = const(math.inf), const(math.nan)
# Minimax coefficients of (tanh(x) / x - 1) / x^2 in x^2 for |x| < 0.625, highest first.
TANH_SERIES = (-5.70498872745e-3, 2.06390887954e-2, -5.37397155531e-2, 1.33314422036e-1, -3.33332819422e-1)


def _like(x: Expr, value: int) -> Expr:
    return const(float(value)) if x.dtype == FLOAT else index(value)


def _negative(x: Expr) -> Expr:
    return apply("lt", x, _like(x, 0))


def _sign(x: Expr) -> Expr:
    return where(apply("gt", x, _like(x, 0)), _like(x, 1), where(_negative(x), _like(x, -1), _like(x, 0)))


def _trunc(x: Expr) -> Expr:
    return where(_negative(x), apply("ceil", x), apply("floor", x))


def _odd(x: Expr) -> Expr:
    return apply("ne", mul(apply("floor", mul(x, const(0.5))), const(2.0)), x)


def _round(x: Expr) -> Expr:
    low = apply("floor", x)
    rest, half = sub(x, low), const(0.5)
    return where(either(apply("gt", rest, half), both(apply("eq", rest, half), _odd(low))), add(low, ONE), low)


def _series(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    total = const(coefficients[0])
    for coefficient in coefficients[1:]:
        total = add(mul(total, x), const(coefficient))
    return total


def _tanh(x: Expr) -> Expr:
    square = mul(x, x)
    near = add(mul(mul(_series(square, TANH_SERIES), square), x), x)
    far = sub(ONE, apply("div", const(2.0), add(apply("exp", mul(x, const(2.0))), ONE)))
    return where(apply("lt", apply("abs", x), const(0.625)), near, far)


def _expm1(x: Expr) -> Expr:
    near = mul(_series(x, tuple(1 / math.factorial(n) for n in range(8, 0, -1))), x)
    return where(apply("lt", apply("abs", x), const(0.5)), near, sub(apply("exp", x), ONE))


def _log1p(x: Expr) -> Expr:
    total = add(x, ONE)
    corrected = mul(apply("log", total), apply("div", x, sub(total, ONE)))
    return where(either(apply("eq", total, ONE), apply("eq", x, INF)), x, corrected)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else _like(x, 1)
    half = _whole_power(x, exponent // 2)
    square = apply("mul", half, half)
    return apply("mul", square, x) if exponent % 2 else square


def _integer_power(a: Expr, b: Expr) -> Expr:
    if b.op == "index" and b.value.is_Integer and b.value >= 0:
        return _whole_power(a, int(b.value))
    total, square = index(1), a
    for bit in range(6):  # larger exponents overflow unless the base is 0 or ±1
        total = where(apply("ne", apply("and", b, index(1 << bit)), index(0)), apply("mul", total, square), total)
        square = apply("mul", square, square)
    vanishes = both(_negative(b), apply("ne", apply("abs", a), index(1)))
    return where(either(vanishes, both(apply("eq", a, index(0)), apply("gt", b, index(0)))), index(0), total)


def _power(a: Expr, b: Expr) -> Expr:
    if a.dtype == INT:
        return _integer_power(a, b)
    exponent = number(b)
    if exponent is not None and abs(exponent) <= 16 and exponent == int(exponent):
        whole = _whole_power(a, int(abs(exponent)))
        return whole if exponent >= 0 else apply("div", ONE, whole)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent == 0.5 else "rsqrt", a)
    size = apply("exp2", mul(apply("log2", apply("abs", a)), b))
    signed = where(apply("eq", apply("floor", b), b), where(_odd(b), apply("neg", size), size), NAN)
    return where(either(apply("eq", b, ZERO), apply("eq", a, ONE)), ONE, where(_negative(a), signed, size))


def _overshoots(a: Expr, b: Expr) -> Expr:
    """Whether a division that rounds towards zero lands above the floor."""
    rest = apply("fmod", a, b)
    return both(apply("ne", rest, _like(a, 0)), apply("xor", _negative(rest), _negative(b)))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return where(_overshoots(a, b), apply("add", rest, b), rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype == INT:
        quotient = apply("trunc_divide", a, b)
        return where(_overshoots(a, b), apply("sub", quotient, index(1)), quotient)
    quotient = _round(apply("div", sub(a, apply("fmod", a, b)), b))
    return where(apply("eq", b, ZERO), apply("div", a, b), where(_overshoots(a, b), sub(quotient, ONE), quotient))


ANY_TYPE: dict[str, Callable[..., Expr]] = {
    "detach": lambda x: x,
    "sign": _sign,
    "pow": _power,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}
FLOATS: dict[str, Callable[..., Expr]] = {
    "trunc": _trunc,
    "round": _round,
    "tanh": _tanh,
    "expm1": _expm1,
    "log1p": _log1p,
    "sigmoid": lambda x: apply("div", ONE, add(apply("exp", apply("neg", x)), ONE)),
    "trunc_divide": lambda a, b: _trunc(apply("div", a, b)),
}


def spelled_out(node: Expr) -> Expr | None:
    """`node` in terms of simpler operators, or None if it is primitive."""
    if node.dtype != FLOAT and node.op in ("floor", "ceil", "trunc", "round"):
        return node.args[0]
    if node.dtype == BOOL and (logical := OPERATORS[node.op].on_bools):
        return apply(logical, *node.args)
    if node.dtype == BOOL and node.op in ("abs", "sign"):
        return node.args[0]
    if node.op in ("lt", "le", "gt", "ge") and node.args[0].dtype == BOOL:
        return apply(node.op, *(Expr("cast", INT, (arg,)) for arg in node.args))
    rule = ANY_TYPE.get(node.op) or (FLOATS.get(node.op) if node.dtype == FLOAT else None)
    return rule(*node.args) if rule else None
