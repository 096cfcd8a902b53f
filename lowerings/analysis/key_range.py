"""A mask that keeps one run of keys for each query, as the filled part of a cache is. Its ends may be data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import sympy

from inductor_ext.ir import KEY, Expr
from inductor_ext.ir.expr import COMPARISONS, INT, apply, index

_FAR = 2**40  # past any position, and safe to add up

# An integer as positions and parameters, and the terms that are read from tensors, each with its sign.
_Sum = tuple[sympy.Expr, list[tuple[int, Expr]]]


@dataclass(frozen=True)
class KeyRange:
    """No key counts before `first` or after `last`. Neither depends on the key."""

    first: Expr
    last: Expr


def _as_sum(node: Expr, sign: int) -> _Sum | None:
    if node.op == "index":
        return sign * node.value, []
    if KEY not in node.symbols:
        return sympy.S.Zero, [(sign, node)]
    signs = {"add": (sign, sign), "sub": (sign, -sign), "neg": (-sign,)}.get(node.op)
    return None if signs is None else _added([_as_sum(*pair) for pair in zip(node.args, signs, strict=True)])


def _added(sums: list[_Sum | None]) -> _Sum | None:
    known = [each for each in sums if each is not None]
    if len(known) < len(sums):
        return None
    return sympy.Add(*(part for part, _ in known)), [term for _, terms in known for term in terms]


def _limits(node: Expr, holds: bool) -> list[tuple[int, Expr]] | None:
    """Where `node == holds`, the key is at least (+1) or at most (-1) each of these. None if it has holes."""
    if KEY not in node.symbols:
        return []
    if node.op == "not":
        return _limits(node.args[0], not holds)
    if node.op == ("and" if holds else "or"):
        a, b = (_limits(arg, holds) for arg in node.args)
        return None if a is None or b is None else a + b
    if node.op not in COMPARISONS - {"eq", "ne"} or node.args[0].dtype != INT:
        return None
    sign, is_strict = 1 if (node.op in ("gt", "ge")) == holds else -1, (node.op in ("gt", "lt")) == holds
    if (found := _added([_as_sum(node.args[0], sign), _as_sum(node.args[1], -sign)])) is None:
        return None
    positions, terms = sympy.expand(found[0] - int(is_strict)), found[1]  # their sum is not negative
    slope = positions.coeff(KEY)
    if slope not in (1, -1) or (rest := sympy.expand(positions - slope * KEY)).has(KEY):
        return None
    limit = index(-slope * rest)
    for own, term in terms:
        near = apply("minimum", apply("maximum", term, index(-_FAR)), index(_FAR))
        limit = apply("sub" if own == slope else "add", limit, near)
    return [(int(slope), limit)]


def key_range_of(masked: Expr) -> KeyRange | None:
    if not (limits := _limits(masked, False)):
        return None

    def tightest(op: str, side: int, default: int) -> Expr:
        return reduce(lambda a, b: apply(op, a, b), (x for slope, x in limits if slope == side), index(default))

    return KeyRange(tightest("maximum", 1, 0), tightest("minimum", -1, _FAR))
