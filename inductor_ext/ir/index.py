"""Symbols and functions of index arithmetic, which is written in sympy."""

from __future__ import annotations

import sympy


def _position(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


QUERY = _position("i")
KEY = _position("j")


def batch_axis(number: int) -> sympy.Symbol:
    """The position along one batch axis. Heads and head groups are batch axes too."""
    return _position(f"b{number}")


def param(number: int) -> sympy.Symbol:
    """An integer that is only known at run time, such as a dynamic length."""
    return sympy.Symbol(f"p{number}", integer=True)


class FloorDiv(sympy.Function):
    """Python's `//` on integers."""

    is_integer = True

    @classmethod
    def eval(cls, x: sympy.Expr, y: sympy.Expr) -> sympy.Expr | None:
        if y == 1 or x == 0:
            return x
        return x // y if x.is_Integer and y.is_Integer and y != 0 else None

    def _eval_is_nonnegative(self) -> bool | None:
        return all(arg.is_nonnegative for arg in self.args) or None


class Mod(sympy.Function):
    """Python's `%` on integers."""

    is_integer = True

    @classmethod
    def eval(cls, x: sympy.Expr, y: sympy.Expr) -> sympy.Expr | None:
        if y == 1 or x == 0:
            return sympy.S.Zero
        return x % y if x.is_Integer and y.is_Integer and y != 0 else None

    def _eval_is_nonnegative(self) -> bool | None:
        return self.args[1].is_nonnegative or None
