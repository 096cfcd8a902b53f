"""Functions of the column `d` alone. A head's size is known, so each is a table, whatever its spelling."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import sympy

from inductor_ext.ir.expr import FLOAT, Expr, index
from inductor_ext.ir.expr.interpret import index_value
from inductor_ext.ir.index import COLUMN, Mod

# The other column of a pair: `d ^ 1`.
PARTNER = COLUMN + 1 - 2 * Mod(COLUMN, 2)


@lru_cache(maxsize=4096)
def table(position: sympy.Expr, columns: tuple[int, ...] | range) -> tuple[int, ...]:
    return tuple(int(index_value(position, {COLUMN.name: column})) for column in columns)


def simplest(position: sympy.Expr, columns: tuple[int, ...] | range) -> sympy.Expr:
    """On these columns the same function as a constant, as `d + c`, or as `(d ^ 1) + c`, if it is one of those."""
    for form in (COLUMN, PARTNER, sympy.S.Zero):
        offsets = set(table(position - form, columns))
        is_odd = any(offset % 2 for offset in offsets)
        is_paired = len({column % 2 for column in columns}) == 1 and len(columns) > 1
        if len(offsets) == 1 and not (is_odd and (form is PARTNER or (form is COLUMN and is_paired))):
            return form + offsets.pop()
    return position


def inverse(position: sympy.Expr) -> sympy.Expr | None:
    """The column that reads column `d`, for the last two forms of `simplest`."""
    if (offset := position - COLUMN).is_Integer:
        return COLUMN - offset
    return PARTNER - offset if (offset := position - PARTNER).is_Integer else None


def row_sum(terms: Expr, width: int) -> Expr:
    """The sum of `terms` over the first `width` columns. It binds their `d`."""
    return Expr("row_sum", FLOAT, (terms,), width)


def walk_row(expr: Expr) -> Iterator[Expr]:
    """As `Expr.walk`, but not into sums, where `d` is another column."""
    seen: set[Expr] = set()

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            for arg in () if node.op == "row_sum" else node.args:
                yield from visit(arg)
            yield node

    return visit(expr)


def rewrite_row(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """As `Expr.rewrite`, likewise."""
    done: dict[Expr, Expr] = {}
    for node in walk_row(expr):
        args = node.args if node.op == "row_sum" else tuple(done[arg] for arg in node.args)
        done[node] = rule(node if args == node.args else Expr(node.op, node.dtype, args, node.value))
    return done[expr]


def is_column(node: Expr) -> bool:
    return node.op == "index" and COLUMN in node.symbols


def at_column(expr: Expr, column: sympy.Expr) -> Expr:
    """`expr`, with `column` for `d`."""
    return rewrite_row(expr, lambda node: index(node.value.xreplace({COLUMN: column})) if is_column(node) else node)


def is_positional(condition: Expr) -> bool:
    """Whether a choice is between the pieces of a tensor, and not by its values."""
    return all(node.op != "load" and node.dtype != FLOAT for node in condition.walk())


def loads_in(exprs: Iterable[Expr]) -> list[Expr]:
    return list(dict.fromkeys(node for expr in exprs for node in expr.walk() if node.op == "load"))
