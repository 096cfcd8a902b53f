"""Reverse-mode differentiation of expressions, by the derivatives in the table of operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from inductor_ext.ir.expr import FLOAT, Expr, apply, const, simplify
from inductor_ext.ir.expr.operators import FLAT, OPERATORS


@dataclass(frozen=True)
class Term:
    """An expression with Python's signs and a method for each operator, in which derivatives are written."""

    expr: Expr

    @property
    def number(self) -> float | None:
        return simplify.number(self.expr)

    def apply(self, op: str, *others: Term | float) -> Term:
        return Term(apply(op, self.expr, *map(_expr, others)))

    def __getattr__(self, op: str) -> Callable[..., Term]:
        if op not in OPERATORS:
            raise AttributeError(op)
        return partial(self.apply, op)

    def where(self, yes: Term | float, no: Term | float) -> Term:
        return Term(simplify.where(self.expr, _expr(yes), _expr(no)))

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __and__(self, other: Term) -> Term:
        return Term(simplify.both(self.expr, other.expr))

    def __add__(self, other: Term | float) -> Term:
        return Term(simplify.add(self.expr, _expr(other)))

    def __sub__(self, other: Term | float) -> Term:
        return Term(simplify.sub(self.expr, _expr(other)))

    def __rsub__(self, other: float) -> Term:
        return Term(simplify.sub(const(other), self.expr))

    def __mul__(self, other: Term | float) -> Term:
        return Term(simplify.mul(self.expr, _expr(other)))

    def __truediv__(self, other: Term | float) -> Term:
        return Term(simplify.div(self.expr, _expr(other)))


def _expr(value: Term | float) -> Expr:
    return value.expr if isinstance(value, Term) else const(value)


def gradients(expr: Expr, upstream: Expr, is_leaf: Callable[[Expr], bool] | None = None) -> dict[Expr, Expr]:
    """The gradient at each float node of `expr` that one reaches. It does not pass a node that `is_leaf`."""
    found = {expr: upstream}
    for node in reversed(list(expr.walk())):
        derivative = OPERATORS[node.op].derivative
        if node not in found or derivative is FLAT or (is_leaf and is_leaf(node)):
            continue
        if derivative is None:
            raise NotImplementedError(f"the operator `{node.op}` has no derivative")
        parts = derivative(Term(found[node]), Term(node), *map(Term, node.args))
        for arg, part in zip(node.args, parts, strict=True):
            if part is not None and arg.dtype == FLOAT:
                found[arg] = simplify.add(found.get(arg, simplify.ZERO), part.expr)
    return found
