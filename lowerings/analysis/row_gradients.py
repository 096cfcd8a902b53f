"""The gradients of a `RowMod`. Each is an expression of its own tensor's column, so that it is stored once."""

from __future__ import annotations

from collections import defaultdict

from inductor_ext.ir import Expr, RowMod
from inductor_ext.ir.expr import apply, columns, index, simplify
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.simplify import TRUE, ZERO, both, negate
from inductor_ext.ir.index import COLUMN

# By a load, a variable or a sum, and by the condition on the row under which it is read: its gradient in each column.
_Reached = dict[tuple[Expr, Expr], Expr]


def _is_join(node: Expr) -> bool:
    return node.op == "where" and columns.is_positional(node.args[0])


def _is_leaf(node: Expr) -> bool:
    return node.op in ("load", "variable", "row_sum") or _is_join(node)


def _reach(expr: Expr, upstream: Expr, condition: Expr, found: _Reached) -> None:
    """Outside its own piece of a join an expression may be anything, so its gradient is cut off at the leaves."""
    for node, gradient in gradients(expr, upstream, _is_leaf).items():
        if _is_join(node):
            for branch, side in ((node.args[1], node.args[0]), (node.args[2], negate(node.args[0]))):
                _reach(branch, gradient, both(condition, side), found)
        elif _is_leaf(node):
            terms = _conjuncts(condition)
            key = node, both(*(term for term in terms if COLUMN not in term.symbols))
            found[key] = simplify.add(found.get(key, ZERO), simplify.where(condition, gradient, ZERO))


def _conjuncts(condition: Expr) -> list[Expr]:
    return [term for arg in condition.args for term in _conjuncts(arg)] if condition.op == "and" else [condition]


def _at_own_column(read: Expr, gradient: Expr, width: int) -> Expr:
    """From the gradient in each of `width` columns that read, that of the column which is read."""
    reader = columns.inverse(read.args[-1].value)
    assert reader is not None, "the matcher leaves a tensor with a gradient no other reads"
    exists = both(apply("ge", index(reader), index(0)), apply("lt", index(reader), index(width)))
    return simplify.where(exists, columns.at_column(gradient, reader), ZERO)


def source_gradients(mod: RowMod, width: int, upstream: Expr) -> dict[int | str, Expr]:
    """By slot, and by name for a variable. `upstream` is the gradient of the mod's result, of `width` columns."""
    totals: dict[int | str, Expr] = defaultdict(lambda: ZERO)
    of_sums: dict[Expr, dict[Expr, Expr]] = defaultdict(dict)

    def visit(expr: Expr, upstream: Expr, condition: Expr, width: int) -> None:
        found: _Reached = {}
        _reach(expr, upstream, condition, found)
        for (node, rows), gradient in found.items():
            if node.op == "row_sum":
                of_sums[node][rows] = simplify.add(of_sums[node].get(rows, ZERO), columns.row_sum(gradient, width))
            elif node.op == "variable":
                totals[node.value] = simplify.add(totals[node.value], gradient)
            elif (source := mod.sources[node.value]).needs_grad:
                own = _at_own_column(node, gradient, width) if source.widths else columns.row_sum(gradient, width)
                totals[node.value] = simplify.add(totals[node.value], own)

    visit(mod.expr, upstream, TRUE, width)
    for node in reversed([*mod.expr.walk()]):  # a sum's users come first
        for rows, gradient in of_sums.get(node, {}).items():
            visit(node.args[0], gradient, rows, node.value)
    return totals
