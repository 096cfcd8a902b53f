"""One small rule per pointwise operator: from its operands' expressions to its own.

The same rules serve the scores, the weights, and the masks and biases beside them. Those for activations and other
composed functions are in `activations`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx

from inductor_ext.ir.expr import BOOL, FLOAT, INT, Expr, apply, const, index, value_type
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.ir.expr.ties import gradient_at_tie
from inductor_ext.patterns.arithmetic import NARROW, call, convert, store, where
from inductor_ext.patterns.trace.graph import is_tensor, packet, value
from inductor_ext.patterns.trace.symints import size_of

aten = torch.ops.aten

Rule = Callable[..., "Expr | None"]
R = TypeVar("R", bound=Rule)
RULES: dict[Any, Rule] = {}
# These compare or choose, so eager first brings their operands to one type.
SELECTS = {aten.where, aten.masked_fill, aten.maximum, aten.minimum, aten.clamp, aten.clamp_min, aten.clamp_max}
SELECTS |= {aten.fmax, aten.fmin}
_COMPARES = {aten.eq: "eq", aten.ne: "ne", aten.lt: "lt", aten.le: "le", aten.gt: "gt", aten.ge: "ge"}
_ONE = const(1.0)


def rule(*kinds: Any) -> Callable[[R], R]:
    """Registers a function as the rule for these ATen operators.

    It gets the operator's arguments, with tensors and numbers as expressions, and may return None to decline.
    Arguments that equal the schema's defaults are left out, so the rule needs the same defaults.
    """

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def _plain(op: str, dtype: torch.dtype | None = None) -> Rule:
    return lambda *args: call(op, *(arg if dtype is None else convert(arg, dtype) for arg in args))


for _name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "sin", "cos", "erf"):
    RULES[getattr(aten, _name)] = _plain(_name, FLOAT)
for _name in ("neg", "abs", "sign", "mul", "maximum", "minimum", "clamp_min", "clamp_max"):
    RULES[getattr(aten, _name)] = _plain(_name)
for _name in ("remainder", "fmod", "floor_divide"):
    RULES[getattr(aten, _name)] = _plain(_name)
for _name in ("and", "or", "xor", "not"):
    RULES[getattr(aten, f"bitwise_{_name}")] = _plain(_name)
    RULES[getattr(aten, f"logical_{_name}")] = _plain(_name, BOOL)
for _name in ("floor", "ceil", "trunc"):
    RULES[getattr(aten, _name)] = lambda x, op=_name: call(op, x) if x.dtype == FLOAT else x
RULES[aten.sgn] = RULES[aten.sign]
RULES.update({kind: _plain(op) for kind, op in _COMPARES.items()})
RULES.update({aten.__and__: _plain("and"), aten.__or__: _plain("or"), aten.__xor__: _plain("xor")})
RULES.update(dict.fromkeys((aten.__lshift__, aten.bitwise_left_shift), _plain("shift_left")))
RULES.update(dict.fromkeys((aten.__rshift__, aten.bitwise_right_shift), _plain("shift_right")))


def _times(x: Expr, factor: Expr | None) -> Expr:
    return x if factor is None or constant_value(factor) == 1 else call("mul", x, factor)


@rule(aten.add)
def _add(x: Expr, y: Expr, alpha: Expr | None = None) -> Expr:
    return call("add", x, _times(y, alpha))


@rule(aten.sub)
def _sub(x: Expr, y: Expr, alpha: Expr | None = None) -> Expr:
    return call("sub", x, _times(y, alpha))


@rule(aten.rsub)
def _rsub(x: Expr, y: Expr, alpha: Expr | None = None) -> Expr:
    return call("sub", y, _times(x, alpha))


@rule(aten.div)
def _div(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return call("div", convert(x, FLOAT), y)
    return call(f"{rounding_mode}_divide", x, y)


@rule(aten.reciprocal)
def _reciprocal(x: Expr) -> Expr:
    return call("div", _ONE, x)


@rule(aten.round)
def _round(x: Expr, decimals: Expr | None = None) -> Expr | None:
    return None if decimals is not None else call("round", x) if x.dtype == FLOAT else x


@rule(aten.pow)
def _pow(x: Expr, y: Expr) -> Expr | None:
    power = constant_value(y)
    if power in (1, 2, 3):
        x = convert(x, FLOAT) if y.dtype == FLOAT else x
        return x if power == 1 else call("mul", x, x if power == 2 else call("mul", x, x))
    if power in (0.5, -0.5):
        return call("sqrt" if power > 0 else "rsqrt", convert(x, FLOAT))
    return call("pow", x, y) if FLOAT in (x.dtype, y.dtype) else None


@rule(aten.where)
def _where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return where(condition, yes, no)


@rule(aten.masked_fill)
def _masked_fill(x: Expr, mask: Expr, fill: Expr) -> Expr:
    return where(mask, convert(fill, x.dtype), x)


@rule(aten.clamp)
def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else call("clamp_min", x, min)
    return x if max is None else call("clamp_max", x, max)


def _clamp_by_numbers(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """A clamp whose bounds are numbers.

    A dynamic size is a number to torch, while the derivative takes all but constants for tensors.
    """
    for op, inside, bound in (("clamp_min", "gt", min), ("clamp_max", "lt", max)):
        if bound is not None:
            is_mistaken = constant_value(bound) is None and gradient_at_tie(op, True) == 0
            x = call(op, _gated(x, call(inside, x, bound)) if is_mistaken else x, bound)
    return x


def _gated(x: Expr, passes: Expr) -> Expr:
    """`x`, with a gradient only where `passes`."""
    return x if constant_value(x) is not None else where(passes, x, apply("detach", x))


def _clamp_by_tensors(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """A clamp whose bounds are tensors.

    Torch has a formula of its own for two bounds. It is not that of two clamps where they meet, or at a NaN.
    """
    x, splits_ties = convert(x, FLOAT), gradient_at_tie("clamp_min", False) == 0.5
    if min is None or max is None:
        if not splits_ties:
            return _clamp(x, min, max)
        x = x if min is None else call("maximum", x, min)
        return x if max is None else call("minimum", x, max)
    low, high = convert(min, FLOAT), convert(max, FLOAT)
    below, above, crossed = call("lt", x, low), call("gt", x, high), call("gt", low, high)
    if not splits_ties:
        raised = call("clamp_min", x, _gated(low, call("lt", low, high)))
        capped = call("minimum", apply("detach", raised), high)  # unlike a clamp, it passes a gradient at a NaN
        return where(call("or", above, crossed), capped, call("clamp_max", raised, high))
    ordered = call("and", call("le", low, high), call("eq", x, x))
    floor = where(call("ne", high, high), high, low)  # beside a NaN, a tie is not split
    raised = call("maximum", _gated(x, call("not", call("or", below, above))), _gated(floor, ordered))
    apart = call("minimum", raised, _gated(high, call("or", ordered, crossed)))
    return where(call("and", call("eq", low, high), call("le", x, low)), where(below, low, x), apart)


# By overload, for results that need a gradient: it depends on whether the bounds are numbers or tensors.
GRADIENT_RULES: dict[Any, Rule] = {
    aten.clamp.default: _clamp_by_numbers,
    aten.clamp_min.default: _clamp_by_numbers,
    aten.clamp_max.default: lambda x, max: _clamp_by_numbers(x, None, max),
    aten.clamp.Tensor: _clamp_by_tensors,
    aten.clamp_min.Tensor: _clamp_by_tensors,
    aten.clamp_max.Tensor: lambda x, max: _clamp_by_tensors(x, None, max),
}


def _ignoring_nan(name: str, extreme: str, wins: str, x: Expr, y: Expr) -> Expr:
    """`fmax` or `fmin`: the extreme of two values, or the one that is no NaN."""
    either = where(call(wins, x, y), x, y) if gradient_at_tie(name, False) == 1 else call(extreme, x, y)
    return where(call("ne", y, y), x, where(call("ne", x, x), y, either))


RULES[aten.fmax] = functools.partial(_ignoring_nan, "fmax", "maximum", "ge")
RULES[aten.fmin] = functools.partial(_ignoring_nan, "fmin", "minimum", "le")


@rule(aten.frac)
def _frac(x: Expr) -> Expr:
    return call("sub", x, call("trunc", x))


@rule(aten.addcmul)
def _addcmul(x: Expr, y: Expr, z: Expr, value: Expr | None = None) -> Expr:
    return call("add", x, call("mul", _times(y, value), z))


@rule(aten.addcdiv)
def _addcdiv(x: Expr, y: Expr, z: Expr, value: Expr | None = None) -> Expr:
    return call("add", x, call("div", _times(y, value), z))


@rule(aten.lerp)
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    span = call("sub", end, start)
    low, high = (
        call("add", start, call("mul", weight, span)),
        call("sub", end, call("mul", span, call("sub", _ONE, weight))),
    )
    return where(call("lt", call("abs", weight), const(0.5)), low, high)


@rule(aten.isnan)
def _isnan(x: Expr) -> Expr:
    return call("ne", x, x)


@rule(aten.isinf)
def _isinf(x: Expr) -> Expr:
    return call("eq", call("abs", convert(x, FLOAT)), const(math.inf))


@rule(aten.isneginf)
def _isneginf(x: Expr) -> Expr:
    return call("eq", x, const(-math.inf))


@rule(aten.nan_to_num)
def _nan_to_num(x: Expr, *fills: Expr) -> Expr:
    """`nan_to_num` with all three fills: the recorder adds the defaults, which depend on the type."""
    if x.dtype != FLOAT:
        return x
    nan, high, low = fills
    return where(
        call("ne", x, x),
        nan,
        where(call("eq", x, const(math.inf)), high, where(call("eq", x, const(-math.inf)), low, x)),
    )


@rule(aten._to_copy)
def _cast(x: Expr, **options: Any) -> Expr:
    return x  # the caller stores it in the result's type


def expression(arg: Any) -> Any:
    """A Python or symbolic number as an expression. Other arguments pass."""
    if isinstance(arg, torch.SymInt):
        return index(size_of(arg))
    if isinstance(arg, (torch.SymFloat, torch.SymBool)):
        return const(float(arg) if isinstance(arg, torch.SymFloat) else bool(arg))
    return const(arg) if isinstance(arg, (bool, int, float)) else arg


def is_pointwise(node: fx.Node) -> bool:
    """Whether a rule applies to the node."""
    if packet(node) not in RULES or not is_tensor(node):
        return False
    return all(value(source).device == value(node).device or not value(source).shape for source in node.all_input_nodes)


def _operand_type(node: fx.Node) -> torch.dtype | None:
    """The narrow type to which eager brings the operands of a choice or a comparison."""
    if packet(node) in SELECTS:
        return value(node).dtype
    if packet(node) not in _COMPARES:
        return None
    tensors = sorted(map(value, node.all_input_nodes), key=lambda each: not each.shape)
    floats = {
        each.dtype for each in tensors if each.dtype.is_floating_point and bool(each.shape) == bool(tensors[0].shape)
    }
    return floats.pop() if len(floats) == 1 else None


def _small_integer_type(node: fx.Node) -> torch.dtype | None:
    """The integer type below int64 in which eager computes, and so wraps a scalar operand: -1 is 255 in uint8."""
    dtype = value(node).dtype
    if packet(node) in _COMPARES:
        types = [value(arg).dtype for arg in node.all_input_nodes if value(arg).shape]
        types = types or [value(arg).dtype for arg in node.all_input_nodes]
        dtype = functools.reduce(torch.promote_types, types)
        if any(value(arg).dtype.is_floating_point for arg in node.all_input_nodes) or any(
            isinstance(arg, (float, torch.SymFloat)) for arg in node.args
        ):
            return None
    return dtype if dtype in (torch.uint8, torch.int8, torch.int16, torch.int32) else None


def evaluate(node: fx.Node, operand: Callable[[fx.Node], Expr]) -> Expr | None:
    """The node's value before it is rounded to its type."""
    narrow, small, own = _operand_type(node), _small_integer_type(node), value(node).dtype
    is_narrow_bias = own in NARROW and not any(operand(source).varies for source in node.all_input_nodes)

    def prepared(arg: Any) -> Any:
        expr = operand(arg) if isinstance(arg, fx.Node) else expression(arg)
        if is_narrow_bias and isinstance(arg, fx.Node) and value(arg).shape and expr.dtype == INT:
            return store(expr, own)  # in a 16-bit bias, eager rounds the positions before it uses them
        if small and isinstance(expr, Expr) and expr.dtype == INT:
            # Sizes and positions fit int32, and must stay plain indices for the block mask.
            is_wider = not isinstance(arg, fx.Node) or value(arg).dtype.itemsize > small.itemsize
            is_position = small == torch.int32 and expr.op == "index" and constant_value(expr) is None
            return store(expr, small) if is_wider and not is_position and packet(node) is not aten._to_copy else expr
        if narrow not in NARROW or not isinstance(expr, Expr) or expr.varies or expr.dtype == BOOL:
            return expr
        return expr if isinstance(arg, fx.Node) and value(arg).dtype == narrow else store(expr, narrow)

    function = (GRADIENT_RULES.get(node.target) if value(node).requires_grad else None) or RULES[packet(node)]
    result = function(*map(prepared, node.args), **{k: prepared(v) for k, v in node.kwargs.items()})
    if result is None or packet(node) is aten._to_copy:
        return result
    return convert(result, value_type(value(node).dtype))
