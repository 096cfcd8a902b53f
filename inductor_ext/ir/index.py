"""Symbols and functions of index arithmetic, which is written in sympy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch


def _position(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


BLOCK = 128  # the side of the blocks of positions that kernels skip; no tile crosses one
INT32_POSITIONS = 2**22  # kernels index in 32 bits only while positions and parameters are below this
QUERY = _position("i")
KEY = _position("j")
COLUMN = _position("d")  # along a head
FEW_QUERIES = 32  # up to which they fit one tile, and a call's time goes into reading its keys and values
TINY_WORK = 2**30  # multiply-adds of the scores, below which a call is over in microseconds whichever kernel runs it


def batch_axis(number: int) -> sympy.Symbol:
    """The position along one batch axis. Heads and head groups are batch axes too."""
    return _position(f"b{number}")


def param(number: int) -> sympy.Symbol:
    """An integer that is only known at run time, such as a dynamic length."""
    return sympy.Symbol(f"p{number}", integer=True)


def is_param(symbol: sympy.Symbol) -> bool:
    """Of the symbols in a description's expressions, only these may be negative. The others are positions."""
    return not symbol.is_nonnegative


class FloorDiv(sympy.Function):
    """Python's `//` on integers. Torch's functions of these two names may assume that nothing is negative."""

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


Evaluator = Callable[[Sequence[Any]], Any]

FOLDS: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    sympy.Max: torch.sym_max,
    sympy.Min: torch.sym_min,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
}


def dynamic_size(number: int) -> sympy.Symbol:
    """One of the integers that a site's op takes, from which all of its sizes follow."""
    return sympy.Symbol(f"n{number}", integer=True)


def symbol_named(name: str) -> sympy.Symbol:
    """The position, `param` or `dynamic_size` of this name."""
    return sympy.Symbol(name, integer=True) if name.startswith(("p", "n")) else _position(name)


@functools.lru_cache(maxsize=4096)
def evaluator(size: sympy.Expr) -> Evaluator:
    """`size` as a function of the `dynamic_size` values: ints or SymInts. Far quicker than sympy's `subs`."""
    if size.is_Integer:
        constant = int(size)
        return lambda values: constant
    if size.is_Symbol:
        return operator.itemgetter(int(size.name[1:]))
    fold, parts = FOLDS[size.func], [evaluator(arg) for arg in size.args]
    return lambda values: functools.reduce(fold, [part(values) for part in parts])
