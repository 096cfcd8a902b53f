"""Pointwise rules for activations and other functions that are composed of several of the kernels' operators.

Where a rule chooses between branches, the one not taken gets a harmless value, since its slope may not be finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from inductor_ext.ir.expr import FLOAT, Expr, const
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.patterns.arithmetic import call, convert, where
from inductor_ext.patterns.pointwise import Rule, rule

aten = torch.ops.aten

_ONE, _ZERO, _HALF = const(1.0), const(0.0), const(0.5)


@rule(aten.hardtanh)
def _hardtanh(x: Expr, min_val: Expr | None = None, max_val: Expr = _ONE) -> Expr:
    low = min_val or const(-1.0)
    # Unlike clamp, it passes no gradient at its limits.
    result = where(call("le", x, low), call("minimum", low, max_val), where(call("ge", x, max_val), max_val, x))
    has_nan_limit = any(math.isnan(constant_value(limit) or 0) for limit in (low, max_val))
    return call("add", result, const(math.nan)) if has_nan_limit else result


@rule(aten.relu)
def _relu(x: Expr) -> Expr:
    return where(call("le", x, const(0)), const(0), x)


@rule(aten.leaky_relu)
def _leaky_relu(x: Expr, negative_slope: Expr | None = None) -> Expr:
    return where(call("gt", x, _ZERO), x, call("mul", x, negative_slope or const(0.01)))


@rule(aten.silu)
def _silu(x: Expr) -> Expr:
    return call("mul", x, call("sigmoid", x))


@rule(aten.gelu)
def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        cubic = call("add", x, call("mul", call("mul", x, call("mul", x, x)), const(0.044715)))
        gate = call("tanh", call("mul", cubic, const(math.sqrt(2 / math.pi))))
    else:
        gate = call("erf", call("mul", x, const(math.sqrt(0.5))))
    return call("mul", call("mul", x, const(0.5)), call("add", gate, _ONE))


@rule(aten.softplus)
def _softplus(x: Expr, beta: Expr = _ONE, threshold: Expr | None = None) -> Expr:
    scaled, limit = call("mul", x, beta), threshold or const(20.0)
    # Clamped, so that the branch not taken gives no infinity to the gradient.
    smooth = call("log1p", call("exp", call("clamp_max", scaled, limit)))
    return where(call("gt", scaled, limit), x, call("div", smooth, beta))


@rule(aten.elu)
def _elu(x: Expr, alpha: Expr = _ONE, scale: Expr = _ONE, input_scale: Expr = _ONE) -> Expr:
    below = call("expm1", call("mul", where(call("gt", x, _ZERO), _ZERO, x), input_scale))
    return call("mul", where(call("gt", x, _ZERO), x, call("mul", below, alpha)), scale)


@rule(aten.celu)
def _celu(x: Expr, alpha: Expr = _ONE) -> Expr:
    return _elu(x, alpha, _ONE, call("div", _ONE, alpha))


@rule(aten.mish)
def _mish(x: Expr) -> Expr:
    return call("mul", x, call("tanh", _softplus(x)))


@rule(aten._prelu_kernel)
def _prelu(x: Expr, weight: Expr) -> Expr:
    return call("mul", x, where(call("gt", x, _ZERO), _ONE, weight))


@rule(aten.hardsigmoid)
def _hardsigmoid(x: Expr) -> Expr:
    return call("div", call("add", _hardtanh(x, const(-3.0), const(3.0)), const(3.0)), const(6.0))


@rule(aten.hardswish)
def _hardswish(x: Expr) -> Expr:
    return call("mul", x, _hardsigmoid(x))


@rule(aten.threshold)
def _threshold(x: Expr, threshold: Expr, value: Expr) -> Expr:
    return where(call("le", x, threshold), value, x)


@rule(aten.hardshrink)
def _hardshrink(x: Expr, lambd: Expr = _HALF) -> Expr:
    return where(call("le", call("abs", x), lambd), _ZERO, x)


@rule(aten.softshrink)
def _softshrink(x: Expr, lambd: Expr = _HALF) -> Expr:
    return where(call("le", call("abs", x), lambd), _ZERO, call("sub", x, call("mul", call("sign", x), lambd)))


def _log_of_sum(x: Expr, y: Expr, log_of_base: float) -> Expr:
    x, y, unit = convert(x, FLOAT), convert(y, FLOAT), const(log_of_base)
    ordered = call("ge", x, y)
    high, low = where(ordered, x, y), where(ordered, y, x)
    same_infinity = call("and", call("eq", x, y), call("eq", call("abs", x), const(math.inf)))
    gap = where(same_infinity, _ZERO, call("sub", low, high))
    return call("add", high, call("div", call("log1p", call("exp", call("mul", gap, unit))), unit))


@rule(aten.logaddexp)
def _logaddexp(x: Expr, y: Expr) -> Expr:
    return _log_of_sum(x, y, 1.0)


@rule(aten.logaddexp2)
def _logaddexp2(x: Expr, y: Expr) -> Expr:
    return _log_of_sum(x, y, math.log(2))


@rule(aten.logit)
def _logit(x: Expr, eps: Expr | None = None) -> Expr | None:
    x = convert(x, FLOAT)
    if eps is not None:
        if constant_value(eps) is None or not 0 <= constant_value(eps) < 0.5:
            return None
        high = call("sub", _ONE, eps)
        x = where(call("lt", x, eps), eps, where(call("gt", x, high), high, x))
    return call("log", call("div", x, call("sub", _ONE, x)))


def _of_floats(*kinds: Any) -> Callable[[Callable[[Expr], Expr]], Rule]:
    return lambda function: rule(*kinds)(lambda x: function(convert(x, FLOAT)))


def _half(op: str, a: Expr, b: Expr) -> Expr:
    return call("mul", call(op, a, b), _HALF)


def _odd(x: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """An odd function, from its values at and above zero. `abs` and `sign` would pass no gradient at zero."""
    negative = call("lt", x, _ZERO)
    size = function(where(negative, call("neg", x), x))
    return where(negative, call("neg", size), size)


def _one_plus_hypotenuse(x: Expr) -> Expr:
    return call("add", call("sqrt", call("add", call("mul", x, x), _ONE)), _ONE)


@_of_floats(aten.log10)
def _log10(x: Expr) -> Expr:
    return call("mul", call("log2", x), const(math.log10(2)))


@_of_floats(aten.tan)
def _tan(x: Expr) -> Expr:
    return call("div", call("sin", x), call("cos", x))


@_of_floats(aten.sinh)
def _sinh(x: Expr) -> Expr:
    return _half("sub", call("expm1", x), call("expm1", call("neg", x)))


@_of_floats(aten.cosh)
def _cosh(x: Expr) -> Expr:
    return _half("add", call("exp", x), call("exp", call("neg", x)))


@_of_floats(aten.atanh)
def _atanh(x: Expr) -> Expr:
    return _half("sub", call("log1p", x), call("log1p", call("neg", x)))


@_of_floats(aten.asinh)
def _asinh(x: Expr) -> Expr:
    def positive(x: Expr) -> Expr:
        huge = call("gt", x, const(1e9))
        small, large = where(huge, _ZERO, x), where(huge, x, _ONE)
        near = call("log1p", call("add", small, call("div", call("mul", small, small), _one_plus_hypotenuse(small))))
        return where(huge, call("add", call("log", large), const(math.log(2))), near)

    return _odd(x, positive)


def _arctangent(x: Expr) -> Expr:
    """`atan`, for `x` from -1 to 1."""
    for _ in range(2):  # halves the angle, so that five terms of the series are exact in float32
        x = call("div", x, _one_plus_hypotenuse(x))
    square, series = call("mul", x, x), const(4 / 9)
    for coefficient in (-4 / 7, 4 / 5, -4 / 3, 4.0):
        series = call("add", call("mul", series, square), const(coefficient))
    return call("mul", series, x)


@_of_floats(aten.atan)
def _atan(x: Expr) -> Expr:
    def positive(x: Expr) -> Expr:
        steep = call("gt", x, _ONE)
        angle = _arctangent(where(steep, call("div", _ONE, where(steep, x, _ONE)), x))
        return where(steep, call("sub", const(math.pi / 2), angle), angle)

    return _odd(x, positive)


def _leg(x: Expr) -> Expr:
    """`sqrt(1 - x**2)`, without the cancellation near 1."""
    return call("sqrt", call("mul", call("sub", _ONE, x), call("add", _ONE, x)))


@_of_floats(aten.asin)
def _asin(x: Expr) -> Expr:
    return call("mul", _arctangent(call("div", x, call("add", _ONE, _leg(x)))), const(2.0))


@_of_floats(aten.acos)
def _acos(x: Expr) -> Expr:
    # From the nearer end, so that small angles keep their digits.
    negative = call("lt", x, _ZERO)
    tangent = call("div", _leg(x), call("add", _ONE, where(negative, call("neg", x), x)))
    angle = call("mul", _arctangent(tangent), const(2.0))
    return where(negative, call("sub", const(math.pi), angle), angle)


@_of_floats(aten.acosh)
def _acosh(x: Expr) -> Expr:
    above = call("sub", x, _ONE)
    return call("log1p", call("add", above, call("mul", call("sqrt", above), call("sqrt", call("add", x, _ONE)))))
