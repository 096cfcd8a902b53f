"""A plan's sizes and conditions, which are Python expressions, in C++."""

from __future__ import annotations

import ast

from inductor_ext.lowerings.sizes import Int

_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.And: "&&", ast.Or: "||"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}
_ROUNDING_DOWN: dict[type, str] = {ast.FloorDiv: "floor_div", ast.Mod: "floor_mod"}


def variable(name: str) -> str:
    """System headers have macros such as `B0` and `MAX`."""
    return f"v_{name}"


def _printed(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return variable(name)
        case ast.Constant(int(value)):
            return f"{value}L"
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_printed(operand)})"
        case ast.BinOp(left, op, right) if type(op) in _ROUNDING_DOWN:
            return f"{_ROUNDING_DOWN[type(op)]}({_printed(left)}, {_printed(right)})"
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return f"({_printed(left)} {_SIGNS[type(sign)]} {_printed(right)})"
        case ast.BoolOp(op, operands):
            return f"({f' {_SIGNS[type(op)]} '.join(map(_printed, operands))})"
        case ast.Call(ast.Name("abs"), [operand]):
            return f"std::abs({_printed(operand)})"
        case ast.Call(ast.Name("min" | "max" as name), operands):
            return f"std::{name}({{{', '.join(map(_printed, operands))}}})"
    raise NotImplementedError(f"`{ast.unparse(node)}` has no C++")


def printed(expression: Int | str) -> str:
    """All of its integers are `int64_t`."""
    return _printed(ast.parse(str(expression), mode="eval").body)
