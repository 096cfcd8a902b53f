"""Finds the grid that a mask's index arithmetic lays the positions out on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import sympy

from inductor_ext.ir import KEY, QUERY, Expr
from inductor_ext.ir.expr.simplify import both, negate
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings.analysis.masks import Mask, conjuncts

MAX_AXES = 3
# What a term knows of a position `p`, as `(low, high)`: at most `p % high // low`. `high` may be infinite.
_Digits = tuple[int, float]


@dataclass(frozen=True)
class Grid:
    """Its axes come innermost first. The last is as long as the sequence makes it."""

    strides: tuple[int, ...]
    near: tuple[Expr, ...]  # for each axis, a condition on its two coordinates alone that holds where a key counts

    @property
    def sides(self) -> tuple[int | None, ...]:
        return *(outer // inner for inner, outer in pairwise(self.strides)), None

    def axis_of(self, value: sympy.Expr) -> int | None:
        """That whose coordinate the value is, if it is one."""
        spans = enumerate(pairwise((*self.strides, math.inf)))
        return next((axis for axis, span in spans if span == _digits(value)), None)


def _digits(value: sympy.Expr) -> _Digits | None:
    """Of a position under any number of `//` and `%` by constants."""
    if value in (QUERY, KEY):
        return 1, math.inf
    if not (isinstance(value, (FloorDiv, Mod)) and value.args[1].is_Integer and (inner := _digits(value.args[0]))):
        return None
    (low, high), cut = inner, inner[0] * int(value.args[1])
    if cut <= 0 or (high < math.inf and high % cut):
        return None
    return (cut, high) if isinstance(value, FloorDiv) else (low, cut)


def _all_digits(value: sympy.Expr) -> Iterator[_Digits]:
    if found := _digits(value):
        yield found
    else:
        for arg in value.args:
            yield from _all_digits(arg)


def _conditions(keep: Expr) -> Iterator[Expr]:
    """That all hold where `keep` does. A bound on the largest of several distances is one on each."""
    for term in conjuncts(keep):
        is_negated = term.op == "not"
        bound = term.args[0] if is_negated else term
        is_upper = bound.op in (("gt", "ge") if is_negated else ("le", "lt"))
        if is_upper and bound.args[0].op == "maximum" and not bound.args[0].dtype.is_floating_point:  # no NaN
            for distance in bound.args[0].args:
                each = Expr(bound.op, bound.dtype, (distance, bound.args[1]))
                yield from _conditions(negate(each) if is_negated else each)
        else:
            yield term


@lru_cache(maxsize=1024)
def grid_of(mask: Mask) -> Grid | None:
    """If at least two of its axes limit the keys."""
    terms: dict[Expr, list[_Digits]] = {}
    for term in _conditions(negate(mask.masked)):
        if term.symbols >= {QUERY, KEY} and not any(node.op == "load" for node in term.walk()):
            terms[term] = [each for node in term.walk() if node.op == "index" for each in _all_digits(node.value)]
    highs = {max(high for _, high in digits) for digits in terms.values()}
    strides = (1, *sorted(int(high) for high in highs if high < math.inf))[:MAX_AXES]
    if any(outer % inner for inner, outer in pairwise(strides)):
        return None

    def lies_on(digits: list[_Digits], stride: float, end: float) -> bool:
        return all(low % stride == 0 and (end == math.inf or end % high == 0) for low, high in digits)

    axes = [[x for x in terms if lies_on(terms[x], *ends)] for ends in pairwise((*strides, math.inf))]
    return Grid(strides, tuple(both(*each) for each in axes)) if sum(map(bool, axes)) > 1 else None
