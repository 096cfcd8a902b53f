"""Builders of expressions that follow torch's type rules and fold what they can."""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch

from inductor_ext.ir.expr import BOOL, COMPARISONS, FLOAT, INT, Expr, apply, const, index, value_type
from inductor_ext.ir.index import FloorDiv, Mod

NARROW = (torch.float16, torch.bfloat16)

_INDEX_FOLDS: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_INDEX_DIVISIONS = {"floor_divide": FloorDiv, "remainder": Mod}
_ON_BOOLS = {"add": "or", "maximum": "or", "clamp_min": "or", "mul": "and", "minimum": "and", "clamp_max": "and"}
_TORCH_NAMES = {"not": "bitwise_not", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}


def number(expr: Expr) -> Any:
    """The Python value of a constant, else None."""
    if expr.op == "index":
        return int(expr.value) if expr.value.is_Integer else None
    return expr.value if expr.op == "const" else None


def _evaluate(function: Any, *args: Expr) -> Expr:
    with torch.utils._python_dispatch._disable_current_modes():
        return const(function(*(torch.tensor(number(arg), dtype=arg.dtype, device="cpu") for arg in args)).item())


def convert(expr: Expr, dtype: torch.dtype) -> Expr:
    """To bool, int64 or float32."""
    if expr.dtype == dtype:
        return expr
    if number(expr) is not None:
        return _evaluate(lambda x: x.to(dtype), expr)
    if dtype == BOOL and _as_choice(expr) is not None:
        return call("ne", expr, const(0))
    return Expr("cast", dtype, (expr,))


def store(expr: Expr, dtype: torch.dtype) -> Expr:
    """The value that a tensor of `dtype` would hold."""
    exact = expr.dtype == BOOL
    expr = convert(expr, value_type(dtype))
    if exact or dtype in (FLOAT, INT, BOOL):
        return expr
    if number(expr) is not None:
        return _evaluate(lambda x: x.to(dtype), expr)
    if expr.op == "where" and any(number(branch) is not None for branch in expr.args[1:]):
        return where(expr.args[0], store(expr.args[1], dtype), store(expr.args[2], dtype))
    kind = "round_to" if dtype in NARROW else "wrap"
    return expr if (expr.op, expr.value) == (kind, dtype) else Expr(kind, expr.dtype, (expr,), dtype)


def round_if_masked(expr: Expr, dtype: torch.dtype) -> Expr:
    return (
        expr
        if dtype not in NARROW or (expr.op, expr.value) == ("round_if_masked", dtype)
        else Expr("round_if_masked", FLOAT, (expr,), dtype)
    )


def common_type(*args: Expr) -> torch.dtype:
    types = {arg.dtype for arg in args}
    return FLOAT if FLOAT in types else INT if INT in types else BOOL


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    dtype = common_type(yes, no)
    condition, yes, no = convert(condition, BOOL), convert(yes, dtype), convert(no, dtype)
    # A constant condition stays where it would cut a tensor off from its gradient of zeros.
    if (fixed := number(condition)) is not None and number(no if fixed else yes) is not None:
        return yes if fixed else no
    return yes if yes == no else Expr("where", dtype, (condition, yes, no))


def call(op: str, *args: Expr) -> Expr:
    dtype = common_type(*args)
    if dtype == BOOL and op in COMPARISONS - {"eq", "ne"}:
        dtype = INT
    op = _ON_BOOLS.get(op, op) if dtype == BOOL else op
    args = tuple(convert(arg, dtype) for arg in args)
    numbers = [number(arg) for arg in args]
    if all(arg.op == "index" for arg in args) and (folded := _fold_indices(op, [arg.value for arg in args])):
        return folded
    divides = dtype == INT and op in ("floor_divide", "trunc_divide", "remainder", "fmod")
    if None not in numbers and not divides and hasattr(torch, name := _TORCH_NAMES.get(op, op)):
        return _evaluate(getattr(torch, name), *args)
    if op in _NEUTRAL and (dtype == BOOL) == (op in ("and", "or")):
        if numbers[1] == _NEUTRAL[op]:
            return args[0]
        if numbers[0] == _NEUTRAL[op] and op not in ("sub", "div"):
            return args[1]
    if op == "not" and args[0].op == "not":
        return args[0].args[0]
    return _through_flag(op, args) or apply(op, *args)


def _fold_indices(op: str, values: list[sympy.Expr]) -> Expr | None:
    if op in _INDEX_FOLDS:
        return index(sympy.expand(_INDEX_FOLDS[op](*values)))
    if op in _INDEX_DIVISIONS and values[1].is_positive:
        return index(_INDEX_DIVISIONS[op](*values))
    if op in ("lt", "ge") and (values[0] - values[1]).is_nonnegative:
        return const(op == "ge")
    return None


def _through_flag(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """A mask kept as numbers, as in `(1 - keep.float()) * -1e9` or `tril == 0`, as a choice between constants."""
    moving = [arg for arg in args if number(arg) is None]
    if (
        len(moving) != 1
        or (choice := _as_choice(moving[0])) is None
        or op in ("floor_divide", "trunc_divide", "remainder", "fmod")
    ):
        return None
    condition, *branches = choice
    yes, no = (call(op, *(branch if arg is moving[0] else arg for arg in args)) for branch in branches)
    if yes.dtype == BOOL and {number(yes), number(no)} == {True, False}:
        return condition if number(yes) else call("not", condition)
    return where(condition, yes, no)


def _as_choice(expr: Expr) -> tuple[Expr, ...] | None:
    if expr.op == "cast" and expr.args[0].dtype == BOOL:
        return expr.args[0], convert(const(True), expr.dtype), convert(const(False), expr.dtype)
    if expr.op == "where" and None not in map(number, expr.args[1:]):
        return expr.args
    return None
