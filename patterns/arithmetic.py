"""Builders of expressions that follow torch's rules of type promotion, and fold constants."""

from __future__ import annotations

import torch

from inductor_ext.ir.expr import BOOL, COMPARISONS, FLOAT, INT, Expr, apply, const, value_type
from inductor_ext.ir.expr.constants import constant_value, fold_constants
from inductor_ext.ir.expr.operators import DIVISIONS, OPERATORS

NARROW = (torch.float16, torch.bfloat16)


def convert(expr: Expr, dtype: torch.dtype) -> Expr:
    """`expr` as a bool, an int64 or a float32."""
    if expr.dtype == dtype:
        return expr
    if dtype == BOOL and _as_choice(expr) is not None:
        return call("ne", expr, const(0))
    return fold_constants(Expr("cast", dtype, (expr,)))


def store(expr: Expr, dtype: torch.dtype) -> Expr:
    """The value that a tensor of `dtype` would hold."""
    is_lossless = expr.dtype == BOOL
    expr = convert(expr, value_type(dtype))
    if is_lossless or dtype in (FLOAT, INT, BOOL):
        return expr
    if expr.op == "where" and any(constant_value(branch) is not None for branch in expr.args[1:]):
        return where(expr.args[0], store(expr.args[1], dtype), store(expr.args[2], dtype))
    op = "round_to" if dtype in NARROW else "wrap"
    return expr if (expr.op, expr.value) == (op, dtype) else fold_constants(Expr(op, expr.dtype, (expr,), dtype))


def round_if_masked(expr: Expr, dtype: torch.dtype) -> Expr:
    """A score as a tensor of `dtype` would hold it where a mask has made it hugely negative."""
    if dtype not in NARROW or (expr.op, expr.value) == ("round_if_masked", dtype):
        return expr
    return Expr("round_if_masked", FLOAT, (expr,), dtype)


def common_type(*args: Expr) -> torch.dtype:
    types = {arg.dtype for arg in args}
    return FLOAT if FLOAT in types else INT if INT in types else BOOL


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    dtype = common_type(yes, no)
    return fold_constants(apply("where", convert(condition, BOOL), convert(yes, dtype), convert(no, dtype)))


def call(op: str, *args: Expr) -> Expr:
    """An operator of `ir.expr.operators`, on operands of any types."""
    dtype = common_type(*args)
    if dtype == BOOL and op in COMPARISONS - {"eq", "ne"}:
        dtype = INT
    if dtype == BOOL:
        op = OPERATORS[op].on_bools or op
    node = apply(op, *(convert(arg, dtype) for arg in args))
    folded = fold_constants(node)
    return (_through_flag(node) or node) if folded is node else folded


def _through_flag(node: Expr) -> Expr | None:
    """A mask kept as numbers, as in `(1 - keep.float()) * -1e9` or `tril == 0`, as a choice between constants."""
    moving = [arg for arg in node.args if constant_value(arg) is None]
    if len(moving) != 1 or node.op in DIVISIONS or (choice := _as_choice(moving[0])) is None:
        return None
    condition, *branches = choice
    yes, no = (call(node.op, *(branch if arg is moving[0] else arg for arg in node.args)) for branch in branches)
    if yes.dtype == BOOL and {constant_value(yes), constant_value(no)} == {True, False}:
        return condition if constant_value(yes) else call("not", condition)
    return where(condition, yes, no)


def _as_choice(expr: Expr) -> tuple[Expr, ...] | None:
    """The condition and the two constants, if `expr` chooses between constants."""
    if expr.op == "cast" and expr.args[0].dtype == BOOL:
        return expr.args[0], convert(const(True), expr.dtype), convert(const(False), expr.dtype)
    if expr.op == "where" and None not in map(constant_value, expr.args[1:]):
        return expr.args
    return None
