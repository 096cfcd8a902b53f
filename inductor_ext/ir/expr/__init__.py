"""Pointwise expressions over a score, its position and aux tensors.

A value is a bool, an int64 or a float32. What eager does in narrower types is spelled out with
`round_to`, `round_if_masked` and `wrap`. Each operator means what its torch function in `operators` means, NaNs
and gradients included. Its operands share one type, except for the condition of `where`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch

from inductor_ext.ir.expr.operators import BOOL, COMPARISONS, FLOAT, INT, MASKED_BELOW, OPERATORS, Result
from inductor_ext.ir.index import COLUMN

__all__ = ["BOOL", "COMPARISONS", "FLOAT", "INT", "MASKED_BELOW", "PROB", "SCORE", "Expr"]
__all__ += ["apply", "const", "index", "load", "value_type"]


@dataclass(frozen=True, eq=False)
class Expr:
    """One node of an expression. Equal trees compare and hash equal, in time linear in their distinct nodes."""

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    value: Any = None
    digest: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        assert self.dtype in (BOOL, INT, FLOAT), (self.op, self.dtype)
        assert OPERATORS[self.op].arity in (None, len(self.args)), (self.op, len(self.args))
        assert self.op not in ("score", "prob") or self.value is None, "a named value is a `variable`"
        text = f"{self.op} {self.dtype} {self.value!r} {[arg.digest for arg in self.args]}"
        object.__setattr__(self, "digest", hashlib.blake2b(text.encode(), digest_size=12).hexdigest())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Expr({self.digest})"

    def walk(self) -> Iterator[Expr]:
        """Each distinct node once, operands before their users."""
        seen: set[Expr] = set()

        def visit(node: Expr) -> Iterator[Expr]:
            if node not in seen:
                seen.add(node)
                for arg in node.args:
                    yield from visit(arg)
                yield node

        return visit(self)

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Expr:
        """Rebuild from the leaves up, passing each node through `rule`."""
        done: dict[Expr, Expr] = {}
        for node in self.walk():
            args = tuple(done[arg] for arg in node.args)
            done[node] = rule(node if args == node.args else Expr(node.op, node.dtype, args, node.value))
        return done[self]

    @cached_property
    def symbols(self) -> frozenset[sympy.Symbol]:
        """The positions and parameters that are read by name. `score` and `prob` add none."""
        own = self.value.free_symbols if self.op == "index" else ()
        found = frozenset(own).union(*(arg.symbols for arg in self.args))
        return found - {COLUMN} if self.op == "row_sum" else found

    @cached_property
    def varies(self) -> bool:
        """Whether the value depends on the score, the probability or a variable of the kernel."""
        return self.op in ("score", "prob", "variable") or any(arg.varies for arg in self.args)


SCORE = Expr("score", FLOAT)
PROB = Expr("prob", FLOAT)


def const(value: float) -> Expr:
    """A constant. Integers are `index` nodes, so that sympy can fold them."""
    if isinstance(value, bool):
        return Expr("const", BOOL, value=value)
    return index(value) if isinstance(value, int) else Expr("const", FLOAT, value=value)


def index(value: sympy.Expr | int) -> Expr:
    return Expr("index", INT, value=sympy.sympify(value))


def load(slot: int, dtype: torch.dtype, *indices: Expr) -> Expr:
    """An element of the aux tensor in `slot`, whose own type is `dtype`."""
    return Expr("load", value_type(dtype), indices, slot)


def apply(op: str, *args: Expr) -> Expr:
    """An operator on operands that already share a type."""
    entry = OPERATORS[op]
    assert entry.result is not Result.OWN and not entry.narrows, f"`{op}` needs a type too"
    return Expr(op, BOOL if entry.result is Result.BOOL else args[-1].dtype, args)


def value_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which an expression holds a tensor's elements."""
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT
