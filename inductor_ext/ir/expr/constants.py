"""Constant folding, for the matcher and the kernels alike. It keeps each value and each gradient as torch has it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from inductor_ext.compat.torch import without_dispatch_modes
from inductor_ext.ir.expr import BOOL, INT, Expr, const, index
from inductor_ext.ir.expr.operators import DIVISIONS, OPERATORS
from inductor_ext.ir.index import FloorDiv, Mod

_POLYNOMIAL: dict[str, Callable[..., sympy.Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_INDEX_DIVISIONS = {"floor_divide": FloorDiv, "remainder": Mod}
_NEUTRAL_NUMBER = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_NEUTRAL_BOOL = {"and": True, "or": False}


def constant_value(expr: Expr) -> Any:
    """The bool, int or float that `expr` is, or None if it is no constant."""
    if expr.op == "index":
        return int(expr.value) if expr.value.is_Integer else None
    return expr.value if expr.op == "const" else None


def fold_constants(node: Expr) -> Expr:
    """A simpler form of one node whose operands are folded already, or the node itself."""
    if node.op == "where":
        return _fold_choice(node)
    return _fold_indices(node) or _evaluate(node) or _drop_identity(node) or node


def _fold_choice(node: Expr) -> Expr:
    condition, yes, no = node.args
    if condition.op == "const":
        taken, dropped = (yes, no) if condition.value else (no, yes)
        if constant_value(dropped) is not None:  # a tensor would be cut off from its gradient of zeros
            return taken
    return yes if yes == no else node


def _fold_indices(node: Expr) -> Expr | None:
    if any(arg.op != "index" for arg in node.args):
        return None
    values = [arg.value for arg in node.args]
    if node.op in _POLYNOMIAL:
        return index(sympy.expand(_POLYNOMIAL[node.op](*values)))
    if node.op in _INDEX_DIVISIONS and values[1].is_positive:
        return index(_INDEX_DIVISIONS[node.op](*values))
    if node.op in ("lt", "ge") and (values[0] - values[1]).is_nonnegative:
        return const(node.op == "ge")
    return None


def _evaluate(node: Expr) -> Expr | None:
    entry, values = OPERATORS[node.op], [constant_value(arg) for arg in node.args]
    may_divide_by_zero = node.dtype == INT and node.op in DIVISIONS
    if entry.function is None or None in values or may_divide_by_zero:
        return None
    with without_dispatch_modes():
        tensors = [torch.tensor(value, dtype=arg.dtype, device="cpu") for value, arg in zip(values, node.args)]
        result = entry.function(*tensors, node.value) if entry.narrows else entry.function(*tensors)
        return const((result.to(node.dtype) if node.op == "cast" else result).item())


def _drop_identity(node: Expr) -> Expr | None:
    """`x + 0`, `1 * x`, `~~x` and a cast to the same type, as `x`."""
    if node.op == "not" and node.args[0].op == "not":
        return node.args[0].args[0]
    if node.op == "cast" and node.args[0].dtype == node.dtype:
        return node.args[0]
    neutral = (_NEUTRAL_BOOL if node.dtype == BOOL else _NEUTRAL_NUMBER).get(node.op)
    if neutral is None:
        return None
    left, right = node.args
    if constant_value(right) == neutral:
        return left
    return right if constant_value(left) == neutral and node.op not in ("sub", "div") else None
