"""Descriptions as text for people."""

from __future__ import annotations

import re

import torch

from inductor_ext.ir.attention import Attention
from inductor_ext.ir.expr import PROB, Expr
from inductor_ext.ir.expr.operators import OPERATORS

_ATOM = 9


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _text(node: Expr, parts: list[tuple[str, int]], tensors: str) -> tuple[str, int]:
    """The node's text and how tightly it binds, from its operands'."""
    texts = [text for text, _ in parts]
    if (infix := OPERATORS[node.op].infix) is not None:
        sign, level = infix.sign, infix.precedence
        (left, left_level), (right, right_level) = parts
        left = f"({left})" if left_level < level or left_level == level <= 1 else left
        return f"{left} {sign} {f'({right})' if right_level <= level else right}", level
    match node.op:
        case "score":
            return "q.k", _ATOM
        case "prob":
            return "p", _ATOM
        case "variable":
            return node.value, _ATOM
        case "const":
            return (f"{node.value:.6g}" if isinstance(node.value, float) else str(node.value)), _ATOM
        case "index":
            return str(node.value), 2 if re.search(r"[ *]", str(node.value)) else _ATOM
        case "load":
            return f"{tensors}{node.value}" + (f"[{', '.join(texts)}]" if texts else ""), _ATOM
        case "round_if_masked" | "cast" | "wrap":
            return parts[0]
        case "round_to":
            return f"{type_name(node.value)}({texts[0]})", _ATOM
    return f"{node.op}({', '.join(texts)})", _ATOM


def formula(expr: Expr, tensors: str = "t") -> str:
    """`expr` as one line of text.

    `i` is the query, `j` the key, `b0`.. are batch axes, `d` is the column of a head, `p0`.. are run-time
    integers, and the names of the tensors start with `tensors`.
    """
    done: dict[Expr, tuple[str, int]] = {}
    for node in expr.walk():
        text, level = _text(node, [done[arg] for arg in node.args], tensors)
        done[node] = (text if len(text) < 2000 else "...", level)  # shared subtrees double the text at each level
    return done[expr][0]


def formulas(attention: Attention) -> dict[str, str]:
    found = {"score": formula(attention.score_mod)}
    if attention.prob_mod != PROB:
        found["weight"] = formula(attention.prob_mod)
    if attention.sink is not None:
        found["sink"] = formula(attention.sink)
    if attention.dropout:
        found["dropout"] = f"{attention.dropout:g}"
    found |= {f"{role} mod": formula(mod.expr, role) for role, mod in attention.mods.items()}
    return found | {f"{role} at": formula(write.position, role) for role, write in attention.writes.items()}
