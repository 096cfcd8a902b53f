"""Rewrites `(e @ v) / e.sum()` as `(e / e.sum()) @ v`, so that the rules for a written-out softmax apply.

Only the ATen graph changes. If the site is fused, the user's division becomes one by 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import Index, Indexer, broadcast
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    arg,
    first,
    info,
    is_tensor,
    origin,
    packet,
    rank,
    shape,
    time,
    value,
)
from inductor_ext.patterns.trace.provenance import call_name

aten = torch.ops.aten


def keeps_fractions(node: fx.Node) -> bool:
    """Whether a part of a softmax can have this type: not integers or float8."""
    return value(node).dtype.is_floating_point and value(node).dtype.itemsize > 1


def _back(node: fx.Node, at: Index, indexer: Indexer, *also: Any) -> tuple[fx.Node, Index, list[fx.Node]]:
    """The tensor behind views and casts, the position in it, and the nodes on the way."""
    passed = []
    while keeps_fractions(node):
        moved = at if packet(node) in (aten._to_copy, *also) else views.pull(node, at, indexer)
        if moved is None:
            break
        passed.append(node)
        node, at = first(node), moved
    return node, at, passed


def _source(node: fx.Node) -> fx.Node:
    while views.is_layout(node) or packet(node) is aten._to_copy:
        node = first(node)
    return node


def _powers(division: fx.Node) -> tuple[fx.Node, int, fx.Node] | None:
    """The exponentials of a softmax that `division` normalises late, or None if it does something else.

    With them come the dimension of their sum, and the node by which they reach the matmul.
    """
    numerator, divisor = first(division), arg(division, 1)
    product, total = _source(numerator), _source(divisor)
    if packet(product) not in (aten.bmm, aten.mm) or packet(total) is not aten.sum or not keeps_fractions(total):
        return None
    dims, powers = arg(total, 1, "dim") or [], _source(first(total))
    if packet(powers) is not aten.exp or len(dims) != 1 or shape(numerator) != shape(division):
        return None
    sizes = (*shape(division), shape(first(product))[-1])
    axes = [sympy.Dummy(integer=True, nonnegative=True) for _ in sizes]
    indexer = Indexer(tuple(zip(axes, sizes, strict=True)), frozenset())
    *position, key = broadcast(tuple(axes), sizes)
    reached, (*batch, row, column), after = _back(numerator, tuple(position), indexer)
    summed, at, _ = _back(divisor, broadcast(tuple(position), shape(divisor)), indexer)
    dim = dims[0] % rank(first(total))
    at = (*at[:dim], key, *at[dim + len(at) - rank(first(total)) + 1 :])
    if (reached, summed) != (product, total) or shape(first(total)) != shape(powers):
        return None
    wanted = _back(first(total), at, indexer)[:2]
    for side, place in enumerate([(row, key), (key, column)]):
        found, read, before = _back(arg(product, side), (*batch, *place), indexer, reference.dropout)
        private = all(len(node.users) == 1 for node in (*before, product, *after))
        if private and found is powers and (found, read) == wanted and read[dim] == key:
            return powers, dim, (before or [product])[-1]
    return None


def _move(aten_graph: AtenGraph, division: fx.Node, powers: fx.Node, dim: int, user: fx.Node) -> None:
    """Divides the exponentials before `user` reads them, and leaves `division` dividing by 1."""
    known = replace(value(powers), visible=None, storage=-aten_graph.count)
    row = (*known.shape[:dim], 1, *known.shape[dim + 1 :])
    with aten_graph.module.graph.inserting_before(powers.next):
        total = aten_graph.add(
            aten.sum.dim_IntList, (powers, [dim], True), {}, origin(powers), replace(known, shape=row)
        )
        probs = aten_graph.add(aten.div.Tensor, (powers, total), {}, origin(powers), known)
    info(total).time, info(probs).time = time(powers) + 0.25, time(powers) + 0.5
    info(probs).late_division = origin(division)
    user.replace_input_with(powers, probs)
    # Whether it still divides depends on whether the site is fused, so later sites must take it as it comes.
    division.args = (first(division), 1)
    info(division).must_materialize = True


def divide_before_products(aten_graph: AtenGraph) -> None:
    """The pass: moves each late normalisation of a softmax in front of its matmul."""
    for node in aten_graph.module.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        call = origin(node)
        is_plain = "div" in call_name(call) and len(call.args) == 2 and all(map(is_tensor, node.args))
        if is_plain and aten_graph.held.get(arg(call, 1)) is node.args[1]:
            try:
                found = _powers(node)
            except Decline:  # a size that cannot be read: the site is declined as it stands
                continue
            if found is not None:
                _move(aten_graph, node, *found)
    aten_graph.drop_unused()
