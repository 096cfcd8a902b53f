"""Algebraic rewrites for kernels. Unlike `constants`, they may regroup factors and drop branches."""

from __future__ import annotations

import math
from functools import lru_cache, reduce

import sympy
import torch

from inductor_ext.ir import KEY, QUERY, SCORE, Expr
from inductor_ext.ir.expr import BOOL, FLOAT, apply, const
from inductor_ext.ir.expr.constants import constant_value, fold_constants

TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0.0), const(1.0)
ROUNDINGS = ("round_to", "round_if_masked")


def variable(name: str, dtype: torch.dtype = FLOAT) -> Expr:
    """A tile that the kernel's own code defines under `name`."""
    return Expr("variable", dtype, value=name)


def number(node: Expr) -> float | None:
    """The value of a float constant."""
    return constant_value(node) if node.dtype == FLOAT else None


def rounded(value: float, dtype: torch.dtype = torch.float32) -> float:
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def on_both_axes(node: Expr) -> bool:
    return {QUERY, KEY} <= node.symbols


def negate(x: Expr) -> Expr:
    return fold_constants(apply("not", x))


def _join(op: str, terms: tuple[Expr, ...], neutral: Expr, decisive: Expr) -> Expr:
    kept = list(dict.fromkeys(term for term in terms if term != neutral))
    if decisive in kept:
        return decisive
    return reduce(lambda a, b: apply(op, a, b), kept) if kept else neutral


def both(*terms: Expr) -> Expr:
    return _join("and", terms, neutral=TRUE, decisive=FALSE)


def either(*terms: Expr) -> Expr:
    return _join("or", terms, neutral=FALSE, decisive=TRUE)


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition.op == "const":
        return a if condition.value else b
    return fold_constants(apply("where", condition, a, b))


def add(a: Expr, b: Expr) -> Expr:
    return b if a == ZERO else a if b == ZERO else apply("add", a, b)


def sub(a: Expr, b: Expr) -> Expr:
    """A difference. Subtracting a mask that is spelled with constants becomes adding one."""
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


@lru_cache(maxsize=4096)
def _given(node: Expr, condition: Expr, holds: bool) -> Expr:
    """Nested choices, without those that the condition settles. An assignment to a slice leaves many."""
    if node.op != "where":
        return node
    own, a, b = node.args[0], *(_given(arg, condition, holds) for arg in node.args[1:])
    return (a if holds else b) if own == condition or a == b else apply("where", own, a, b)


def fold_node(node: Expr) -> Expr:
    if node.op in ("add", "sub", "mul", "div") and node.dtype == FLOAT:
        return {"add": add, "sub": sub, "mul": mul, "div": div}[node.op](*node.args)
    if node.op in ("and", "or", "not") and node.dtype == BOOL:
        return negate(*node.args) if node.op == "not" else (both if node.op == "and" else either)(*node.args)
    if node.op == "where":
        condition, a, b = node.args
        return where(condition, _given(a, condition, True), _given(b, condition, False))
    return fold_constants(node) if node.op in ("cast", "round_to") else node


def fold(expr: Expr) -> Expr:
    return expr.rewrite(fold_node)


def substitute(expr: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return expr.rewrite(lambda node: fold_node(replacements.get(node, node)))


def split_terms(value: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """`value` as a part without the key plus a part without the query, if it is such a sum."""
    terms = sympy.Add.make_args(sympy.expand(value))
    of_key = sympy.Add(*(term for term in terms if term.has(KEY)))
    return None if of_key.has(QUERY) else (sympy.Add(*terms) - of_key, of_key)


@lru_cache(maxsize=4096)
def without_rounding(node: Expr) -> Expr:
    """Drop the roundings that only touch logits far below the maximum of any row that the fast path keeps."""
    if node.op == "round_if_masked":
        return without_rounding(node.args[0])
    if node.varies and node.op in ("add", "where", "maximum", "clamp_min", "minimum", "clamp_max"):
        args = tuple(without_rounding(arg) if arg.varies and arg.dtype == FLOAT else arg for arg in node.args)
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


def product_with_score(expr: Expr) -> Expr:
    """The raw score times all the factors, constant or not, without which `expr` never reads it."""
    product = SCORE
    while len(users := [node for node in expr.walk() if product in node.args]) == 1:
        varying = [arg.varies for arg in users[0].args]
        if (users[0].op, varying) not in (("mul", [True, False]), ("mul", [False, True]), ("div", [True, False])):
            break
        product = users[0]
    return product


def scaled_score(expr: Expr) -> tuple[Expr, float]:
    """The one multiple of the raw score through which `expr` reads it, and its factor. It may be the score itself."""
    users = [node for node in expr.walk() if SCORE in node.args]
    if len(users) == 1 and users[0].op == "mul" and tame(factor := number(users[0].args[1]) or 0.0):
        return users[0], factor
    return SCORE, 1.0
