"""Rewrites a product of complex numbers between `view_as_complex` and `view_as_real`, as RoPE has it, in real ones.

Only the ATen graph changes. The user's product stays unless a site takes the real form in as a mod.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from inductor_ext.patterns.trace.graph import AtenGraph, Value, first, info, is_tensor, origin, shape, time, value

aten = torch.ops.aten


def _factors(result: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The real pairs and the complex table behind a `view_as_real`, if nothing else sees the steps between."""
    product = first(result)
    if product.target is not aten.mul.Tensor or not all(map(is_tensor, product.args)):
        return None
    for own, table in (product.all_input_nodes, product.all_input_nodes[::-1]):
        nodes = (own, product)
        is_private = all(len(x.users) == 1 and not (info(x).must_materialize or info(x).in_place) for x in nodes)
        is_table = value(table).dtype == value(product).dtype and not value(table).requires_grad
        if own.target is aten.view_as_complex.default and is_private and is_table and shape(own) == shape(product):
            return first(own), table
    return None


def _spell_out(aten_graph: AtenGraph, result: fx.Node, pairs: fx.Node, table: fx.Node) -> None:
    def add(target: Any, sizes: tuple[Any, ...], *args: Any) -> fx.Node:
        flows = any(value(each).requires_grad for each in args if isinstance(each, fx.Node))
        strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
        known = Value(sizes, strides, value(result).dtype, value(result).device, flows, -aten_graph.count)
        node = aten_graph.add(target, args, {}, origin(result), known)
        info(node).time = time(result) - 1 / aten_graph.count  # in order, and just before the result
        return node

    whole, small = value(result).shape[:-1], value(table).shape
    with aten_graph.module.graph.inserting_before(result):
        turns = add(aten.view_as_real.default, (*small, 2), table)
        a, b = (add(aten.select.int, whole, pairs, -1, part) for part in (0, 1))
        c, d = (add(aten.select.int, small, turns, -1, part) for part in (0, 1))
        ac, bd, ad, bc = (add(aten.mul.Tensor, whole, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
        parts = [add(aten.sub.Tensor, whole, ac, bd), add(aten.add.Tensor, whole, ad, bc)]
    result.target, result.args = aten.stack.default, (parts, -1)


def spell_out_complex_products(aten_graph: AtenGraph) -> None:
    """The pass."""
    for node in aten_graph.module.graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        if len(first(node).all_input_nodes) == 2 and value(node).visible and (found := _factors(node)):
            _spell_out(aten_graph, node, *found)
    aten_graph.drop_unused()
