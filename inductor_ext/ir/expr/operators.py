"""The table of operators: all that the expression language knows about each one.

A new operator needs an entry here, and a spelling in the kernel printer or in its decompositions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from inductor_ext.ir.expr.ties import gradient_at_tie

BOOL, INT, FLOAT = torch.bool, torch.int64, torch.float32
FLOATS, NUMBERS, BITS, ANY = (FLOAT,), (FLOAT, INT), (INT, BOOL), (FLOAT, INT, BOOL)

# A score at or below this counts as masked: see `round_if_masked`.
MASKED_BELOW = -4096.0


class Result(Enum):
    """The type of an operator's result."""

    SAME = "that of the last operand"
    BOOL = "bool"
    OWN = "given when the node is made"


class Flat(Enum):
    FLAT = "no gradient reaches the operands"


FLAT = Flat.FLAT

# (upstream gradient, result, *operands) -> a gradient for each operand, or None. All are `autodiff.Term`s.
Derivative = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Infix:
    sign: str
    precedence: int  # higher binds tighter


@dataclass(frozen=True)
class Operator:
    arity: int | None  # None: any number of operands
    takes: tuple[torch.dtype, ...]  # the types that its operands may share
    function: Callable[..., Tensor] | None  # its meaning; None if the value comes from outside the expression
    derivative: Derivative | Flat | None  # None: differentiating it is an error
    _: KW_ONLY
    result: Result = Result.SAME
    infix: Infix | None = None
    on_bools: str | None = None  # the logical operator that it is on bools
    narrows: bool = False  # the node's `value` is a dtype, which `function` takes after the operand


def _round_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    fixed = x.detach()
    return fixed.to(dtype).to(x.dtype) - torch.where(fixed.isfinite(), fixed - x, 0.0)  # the gradient passes


def _round_if_masked(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(x <= MASKED_BELOW, _round_to(x, dtype), x)


def _trunc_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc")


def _passes(g: Any, y: Any, x: Any) -> Sequence[Any]:
    return (g,)


def _pow_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    if b.number == 0:
        return None, None
    if b.number is not None:
        return g * (a.pow(b.number - 1.0) * b), None
    of_base = b.eq(0.0).where(0.0, g * (b * a.pow(b - 1.0)))
    is_flat = a.eq(0.0) & b.ge(0.0)
    return of_base, g * is_flat.where(0.0, y * a.log())


def _extreme_derivative(loses: str) -> Derivative:
    """Of `maximum` or `minimum`. A tie halves the gradient."""

    def derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
        part = a.eq(b).where(g * 0.5, g)
        return a.apply(loses, b).where(0.0, part), b.apply(loses, a).where(0.0, part)

    return derivative


def _clamp_derivative(name: str, wins: str) -> Derivative:
    """Of `clamp_min` or `clamp_max`. A tie is treated as the installed torch treats it."""

    def derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
        def at_tie(weight: float) -> Any:
            return a.eq(b).where(g * weight, 0.0) if weight else 0.0

        weight = gradient_at_tie(name, constant_bound=b.number is not None)
        return a.apply(wins, b).where(g, at_tie(weight)), b.apply(wins, a).where(g, at_tie(1 - weight))

    return derivative


_LEAF = Operator(0, (), None, FLAT, result=Result.OWN)
_LN2 = math.log(2)

OPERATORS: dict[str, Operator] = {
    "score": _LEAF,  # the raw product q . k, not scaled
    "prob": _LEAF,  # the softmax's result
    "variable": _LEAF,  # what the kernel's own code defines under the name in `value`
    "const": _LEAF,  # `value` is a bool or a float
    "index": _LEAF,  # `value` is a sympy polynomial, with FloorDiv and Mod, in the symbols of `ir.index`
    # `value` is a slot of `Attention.aux`, or of a mod's sources. One operand per dimension, none negative.
    "load": Operator(None, (INT,), None, FLAT, result=Result.OWN),
    # The operand's maximum over the keys. Only the matcher makes it, and removes it before a site is described.
    "row_max": Operator(1, FLOATS, None, None),
    # The operand's sum over the first `value` columns `d`. Only a `RowMod` has it, and differentiates it as a whole.
    "row_sum": Operator(1, FLOATS, None, None),
    # Conversions
    "cast": Operator(1, ANY, lambda x: x, _passes, result=Result.OWN),  # as `Tensor.to` the node's type
    "round_to": Operator(1, FLOATS, _round_to, _passes, narrows=True),  # to the nearest number of a 16-bit type
    # In eager's 16 bits, a large mask swallows the score that is added to it.
    "round_if_masked": Operator(1, FLOATS, _round_if_masked, _passes, narrows=True),
    "wrap": Operator(1, (INT,), Tensor.to, FLAT, narrows=True),  # into the range of an integer type
    "detach": Operator(1, ANY, torch.detach, FLAT),
    # Functions of one operand
    "neg": Operator(1, NUMBERS, torch.neg, lambda g, y, x: (-g,)),
    "abs": Operator(1, NUMBERS, torch.abs, lambda g, y, x: (g * x.sign(),)),
    "sign": Operator(1, NUMBERS, torch.sign, FLAT),
    "floor": Operator(1, NUMBERS, torch.floor, FLAT),
    "ceil": Operator(1, NUMBERS, torch.ceil, FLAT),
    "trunc": Operator(1, NUMBERS, torch.trunc, FLAT),
    "round": Operator(1, NUMBERS, torch.round, FLAT),
    "sqrt": Operator(1, FLOATS, torch.sqrt, lambda g, y, x: (g / (y * 2.0),)),
    "rsqrt": Operator(1, FLOATS, torch.rsqrt, lambda g, y, x: (g * -0.5 * (y * (y * y)),)),
    "exp": Operator(1, FLOATS, torch.exp, lambda g, y, x: (g * y,)),
    "exp2": Operator(1, FLOATS, torch.exp2, lambda g, y, x: (g * y * _LN2,)),
    "expm1": Operator(1, FLOATS, torch.expm1, lambda g, y, x: (g * (y + 1.0),)),
    "log": Operator(1, FLOATS, torch.log, lambda g, y, x: (g / x,)),
    "log2": Operator(1, FLOATS, torch.log2, lambda g, y, x: (g / (x * _LN2),)),
    "log1p": Operator(1, FLOATS, torch.log1p, lambda g, y, x: (g / (x + 1.0),)),
    "tanh": Operator(1, FLOATS, torch.tanh, lambda g, y, x: (g * (1.0 - y * y),)),
    "sigmoid": Operator(1, FLOATS, torch.sigmoid, lambda g, y, x: (g * (y * (1.0 - y)),)),
    "sin": Operator(1, FLOATS, torch.sin, lambda g, y, x: (g * x.cos(),)),
    "cos": Operator(1, FLOATS, torch.cos, lambda g, y, x: (-(g * x.sin()),)),
    "erf": Operator(1, FLOATS, torch.erf, lambda g, y, x: (g * ((-(x * x)).exp() * (2 / math.sqrt(math.pi))),)),
    # Arithmetic
    "add": Operator(2, ANY, torch.add, lambda g, y, a, b: (g, g), infix=Infix("+", 2), on_bools="or"),
    "sub": Operator(2, NUMBERS, torch.sub, lambda g, y, a, b: (g, -g), infix=Infix("-", 2)),
    "mul": Operator(2, ANY, torch.mul, lambda g, y, a, b: (g * b, g * a), infix=Infix("*", 3), on_bools="and"),
    "div": Operator(2, FLOATS, torch.div, lambda g, y, a, b: (g / b, -(g * (y / b))), infix=Infix("/", 3)),
    "pow": Operator(2, NUMBERS, torch.pow, _pow_derivative),
    "floor_divide": Operator(2, NUMBERS, torch.floor_divide, FLAT, infix=Infix("//", 3)),
    "trunc_divide": Operator(2, NUMBERS, _trunc_divide, FLAT),
    "remainder": Operator(
        2, NUMBERS, torch.remainder, lambda g, y, a, b: (g, -(g * a.floor_divide(b))), infix=Infix("%", 3)
    ),
    "fmod": Operator(2, NUMBERS, torch.fmod, lambda g, y, a, b: (g, -(g * a.trunc_divide(b)))),
    "maximum": Operator(2, ANY, torch.maximum, _extreme_derivative("lt"), on_bools="or"),
    "minimum": Operator(2, ANY, torch.minimum, _extreme_derivative("gt"), on_bools="and"),
    "clamp_min": Operator(2, ANY, torch.clamp_min, _clamp_derivative("clamp_min", "gt"), on_bools="or"),
    "clamp_max": Operator(2, ANY, torch.clamp_max, _clamp_derivative("clamp_max", "lt"), on_bools="and"),
    # Logical on bools, bitwise on integers
    "not": Operator(1, BITS, torch.bitwise_not, FLAT),
    "and": Operator(2, BITS, torch.bitwise_and, FLAT, infix=Infix("&", 1)),
    "or": Operator(2, BITS, torch.bitwise_or, FLAT, infix=Infix("|", 1)),
    "xor": Operator(2, BITS, torch.bitwise_xor, FLAT, infix=Infix("^", 1)),
    "shift_left": Operator(2, (INT,), torch.bitwise_left_shift, FLAT),
    "shift_right": Operator(2, (INT,), torch.bitwise_right_shift, FLAT),
    # Comparisons and the choice
    "eq": Operator(2, ANY, torch.eq, FLAT, result=Result.BOOL, infix=Infix("==", 0)),
    "ne": Operator(2, ANY, torch.ne, FLAT, result=Result.BOOL, infix=Infix("!=", 0)),
    "lt": Operator(2, ANY, torch.lt, FLAT, result=Result.BOOL, infix=Infix("<", 0)),
    "le": Operator(2, ANY, torch.le, FLAT, result=Result.BOOL, infix=Infix("<=", 0)),
    "gt": Operator(2, ANY, torch.gt, FLAT, result=Result.BOOL, infix=Infix(">", 0)),
    "ge": Operator(2, ANY, torch.ge, FLAT, result=Result.BOOL, infix=Infix(">=", 0)),
    # The first operand is a bool, whatever the others are.
    "where": Operator(3, ANY, torch.where, lambda g, y, c, a, b: (None, c.where(g, 0.0), c.where(0.0, g))),
}

COMPARISONS = frozenset(name for name, operator in OPERATORS.items() if operator.result is Result.BOOL)
DIVISIONS = frozenset({"floor_divide", "trunc_divide", "remainder", "fmod"})
