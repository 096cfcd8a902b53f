"""Pointwise expressions over a score, its position and captured tensors.

A value is a bool, an int64 or a float32. What eager does in narrower types is spelled out with
`round_to`, `round_if_masked` and `wrap`. Operators mean what the torch function of the same name means, NaNs
and gradients included. Their operands share one type, except for the condition of `where`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch

BOOL, INT, FLOAT = torch.bool, torch.int64, torch.float32

# A masked score at or below this is rounded as eager rounds it: see `round_if_masked`.
MASKED_BELOW = -4096.0

LEAVES = {
    "score",  # the raw product q . k, not scaled
    "prob",  # the softmax's result
    "const",  # `value` is a bool or a float
    "index",  # `value` is a sympy polynomial, with FloorDiv and Mod, in the symbols of `ir.index`
    "load",  # `value` is a slot of `Attention.aux`; one int argument per dimension, none negative
}
CONVERSIONS = {
    "cast",  # to `dtype`, as `Tensor.to`
    "round_to",  # to the nearest number of the 16-bit type in `value`; the gradient passes
    "round_if_masked",  # `round_to` at or below MASKED_BELOW: in eager a large mask swallows the score added to it
    "wrap",  # into the range of the integer type in `value`
    "detach",
}
UNARY = {
    *("neg", "abs", "sign", "floor", "ceil", "trunc", "round", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"),
    "not",  # logical on bools, bitwise on ints, like "and", "or" and "xor"
}
BINARY = {
    *("add", "sub", "mul", "div", "pow", "floor_divide", "trunc_divide", "remainder", "fmod"),
    *("maximum", "minimum"),  # a tie halves the gradient
    *("clamp_min", "clamp_max"),  # a tie is treated as this torch's `clamp` treats it
    *("and", "or", "xor", "shift_left", "shift_right"),
}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
OPERATORS = LEAVES | CONVERSIONS | UNARY | BINARY | COMPARISONS | {"where"}


@dataclass(frozen=True, eq=False)
class Expr:
    """One node. Equal trees compare and hash equal, in time linear in their distinct nodes."""

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...] = ()
    value: Any = None
    digest: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        assert self.op in OPERATORS and self.dtype in (BOOL, INT, FLOAT), (self.op, self.dtype)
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
        return frozenset(own).union(*(arg.symbols for arg in self.args))

    @cached_property
    def varies(self) -> bool:
        """Whether the value depends on the score or the probability."""
        return self.op in ("score", "prob") or any(arg.varies for arg in self.args)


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
    """An element of the captured tensor in `slot`, whose own type is `dtype`."""
    return Expr("load", value_type(dtype), indices, slot)


def apply(op: str, *args: Expr) -> Expr:
    """An operator on operands that already share a type."""
    return Expr(op, BOOL if op in COMPARISONS else args[-1].dtype, args)


def value_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which an expression holds a tensor's elements."""
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT
