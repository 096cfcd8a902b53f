"""Rewrites `s.exp() / s.exp().sum()` with one exponential, so that the rules for a written-out softmax apply.

Only the ATen graph changes. If the site is fused, nothing reads the user's second exponential.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx

from inductor_ext.patterns import pointwise
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.graph import AtenGraph, in_order, info, is_tensor, packet, shape, value
from inductor_ext.patterns.trace.symints import expression_of

aten = torch.ops.aten

# With the pointwise and layout operators, these give the same values each time.
_PURE = {aten.bmm, aten.mm, aten.amax, aten.max, aten.detach, aten.full, aten.arange, aten.tril, aten.triu}
_BETWEEN = (aten._to_copy, aten.expand, aten.unsqueeze, aten.view, aten.sum, aten.reciprocal)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MAX_PAIRS = 64


def _is_pure(node: fx.Node) -> bool:
    known = packet(node) in _PURE or packet(node) in pointwise.RULES or node.target is operator.getitem
    # A hook on one of two equal tensors sees only its own gradient.
    return (known or views.is_layout(node)) and not info(node).must_materialize and not info(node).in_place


def _literal(node: fx.Node) -> Any:
    known = value(node) if is_tensor(node) else None
    return known and known.constant is not None and (repr(known.constant), known.dtype, shape(node))


def _same(a: Any, b: Any, equal: set[tuple[fx.Node, fx.Node]]) -> bool:
    """Whether two arguments are computed alike. `equal` has the pairs that are, or are being compared."""
    if isinstance(a, fx.Node) and isinstance(b, fx.Node):
        if a is b or (a, b) in equal or (_literal(a) and _literal(a) == _literal(b)):
            return True
        equal.add((a, b))
        alike = a.target is b.target and _is_pure(a) and _is_pure(b) and len(equal) <= _MAX_PAIRS
        return alike and _same((a.args, [*a.kwargs.items()]), (b.args, [*b.kwargs.items()]), equal)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(_same(x, y, equal) for x, y in zip(a, b, strict=True))
    if type(a) is not type(b):
        return False
    if isinstance(a, float):
        return repr(a) == repr(b)  # 0.0 == -0.0, but a division tells them apart
    return bool(expression_of(a) == expression_of(b) if isinstance(a, _SYMBOLIC) else a == b)


def _exponentials(node: fx.Node, depth: int = 8) -> list[fx.Node]:
    """The `exp` nodes behind an operand of a normalisation, through its sum or its matmul with the values."""
    if packet(node) is aten.exp:
        return [node]
    passable = packet(node) in (*_BETWEEN, aten._unsafe_view, aten.bmm, aten.mm) or (
        packet(node) is aten.mul and len(node.all_input_nodes) == 1
    )
    return [x for each in node.all_input_nodes for x in _exponentials(each, depth - 1)] if passable and depth else []


def merge_repeated_exponentials(aten_graph: AtenGraph) -> None:
    """The pass: where both sides of a normalisation compute the same `exp`, keeps the first."""
    graph = aten_graph.module.graph
    if len(graph.find_nodes(op="call_function", target=aten.exp.default)) < 2:
        return
    for node in graph.nodes:
        if packet(node) in (aten.div, aten.mul) and len(node.all_input_nodes) == 2:
            for pair in itertools.product(*map(_exponentials, node.all_input_nodes)):
                earlier, later = in_order(pair)
                if earlier is not later and len(later.users) == 1 and _same(earlier, later, set()):
                    later.replace_all_uses_with(earlier)
    aten_graph.drop_unused()
