"""Constructors of expressions that fold constants, and the rewrites that prepare a score for a kernel."""

from __future__ import annotations

import math
from functools import lru_cache, reduce

import sympy
import torch

from inductor_ext.ir import KEY, QUERY, SCORE, Expr
from inductor_ext.ir.expr import BOOL, FLOAT, apply, const

TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0.0), const(1.0)
ROUNDINGS = ("round_to", "round_if_masked")


def variable(name: str) -> Expr:
    """A float tile that the kernel's own code defines under `name`."""
    return Expr("score", FLOAT, value=name)


def number(node: Expr) -> float | None:
    """The value of a float constant."""
    return node.value if node.op == "const" and node.dtype == FLOAT else None


def rounded(value: float, dtype: torch.dtype = torch.float32) -> float:
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def on_both_axes(node: Expr) -> bool:
    return {QUERY, KEY} <= node.symbols


def negate(x: Expr) -> Expr:
    if x.op == "const":
        return const(not x.value)
    return x.args[0] if x.op == "not" else apply("not", x)


def both(*terms: Expr) -> Expr:
    kept = list(dict.fromkeys(term for term in terms if term != TRUE))
    return FALSE if FALSE in kept else reduce(lambda a, b: apply("and", a, b), kept) if kept else TRUE


def either(*terms: Expr) -> Expr:
    kept = list(dict.fromkeys(term for term in terms if term != FALSE))
    return TRUE if TRUE in kept else reduce(lambda a, b: apply("or", a, b), kept) if kept else FALSE


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition.op == "const":
        return a if condition.value else b
    return a if a == b else apply("where", condition, a, b)


def add(a: Expr, b: Expr) -> Expr:
    return b if a == ZERO else a if b == ZERO else apply("add", a, b)


def sub(a: Expr, b: Expr) -> Expr:
    """Subtracting a mask that is spelled with constants becomes adding one."""
    if b.op == "mul" and (factor := number(b.args[1])) is not None:
        return add(a, mul(b.args[0], const(-factor)))
    if b.op == "round_to" and (product := b.args[0]).op == "mul" and (factor := number(product.args[1])) is not None:
        return add(a, Expr(b.op, FLOAT, (mul(product.args[0], const(-factor)),), b.value))
    if b.op == "where" and None not in (values := [number(arg) for arg in b.args[1:]]):
        return add(a, where(b.args[0], *(const(0.0 - (value or 0.0)) for value in values)))
    return a if b == ZERO else apply("sub", a, b)


def mul(a: Expr, b: Expr) -> Expr:
    """A product with its constant, if any, second. Constants in a row merge unless that would leave float32."""
    if number(a) is not None:
        a, b = b, a
    factor = number(b)
    if factor == 1:
        return a
    if factor is not None and (value := number(a)) is not None:
        return const(value * factor)
    if factor is not None and a.op == "mul" and (inner := number(a.args[1])) is not None and tame(inner * factor):
        return mul(a.args[0], const(inner * factor))
    return apply("mul", a, b)


def div(a: Expr, b: Expr) -> Expr:
    divisor = number(b)
    return mul(a, const(1 / divisor)) if divisor is not None and tame(divisor) else apply("div", a, b)


def tame(value: float) -> bool:
    return math.isfinite(value) and 1e-12 < abs(value) < 1e12


def _fold(node: Expr) -> Expr:
    if node.op in ("add", "sub", "mul", "div") and node.dtype == FLOAT:
        return {"add": add, "sub": sub, "mul": mul, "div": div}[node.op](*node.args)
    if node.op in ("and", "or", "not") and node.dtype == BOOL:
        return negate(*node.args) if node.op == "not" else (both if node.op == "and" else either)(*node.args)
    if node.op == "where":
        return where(*node.args)
    if node.op == "cast" and node.args[0].dtype == node.dtype:
        return node.args[0]
    if node.op == "cast" and node.dtype == FLOAT and not node.symbols and node.args[0].op in ("const", "index"):
        return const(float(node.args[0].value))
    if node.op == "round_to" and (value := number(node.args[0])) is not None:
        return const(rounded(value, node.value))
    return node


def fold(expr: Expr) -> Expr:
    return expr.rewrite(_fold)


def substitute(expr: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return expr.rewrite(lambda node: _fold(replacements.get(node, node)))


def split_terms(value: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """`value` as a part without the key plus a part without the query, if it is such a sum."""
    terms = sympy.Add.make_args(sympy.expand(value))
    of_key = sympy.Add(*(term for term in terms if term.has(KEY)))
    return None if of_key.has(QUERY) else (sympy.Add(*terms) - of_key, of_key)


@lru_cache(maxsize=4096)
def without_absorb(node: Expr) -> Expr:
    """Drop the roundings that only touch logits far below the maximum of any row that the fast path keeps."""
    if node.op == "round_if_masked":
        return without_absorb(node.args[0])
    if node.varies and node.op in ("add", "where", "maximum", "clamp_min", "minimum", "clamp_max"):
        first = node.op == "where"
        args = (*node.args[:first], *(without_absorb(arg) if arg.varies else arg for arg in node.args[first:]))
        return Expr(node.op, node.dtype, args)
    return node


def peel_factor(node: Expr) -> tuple[Expr, float]:
    """`node` as an expression times a positive constant, which the kernel merges into its exponential."""
    if node.op == "mul" and (factor := number(node.args[1])) is not None and factor > 0 and tame(factor):
        return node.args[0], factor
    if node.op == "where":
        condition, a, b = node.args
        if number(a) == -math.inf:
            b, factor = peel_factor(b)
            return where(condition, a, b), factor
        if number(b) == -math.inf:
            a, factor = peel_factor(a)
            return where(condition, a, b), factor
    return node, 1.0


def scaled_score(expr: Expr) -> tuple[Expr, float]:
    """The one multiple of the raw score through which `expr` reads it, and its factor. It may be the score itself."""
    users = [node for node in expr.walk() if SCORE in node.args]
    if len(users) == 1 and users[0].op == "mul" and tame(factor := number(users[0].args[1]) or 0.0):
        return users[0], factor
    return SCORE, 1.0
