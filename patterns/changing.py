"""The inputs of a graph that may have changed by the time a site's backward reads them.

Eager's backward reads the masks and operands that were made from them. A site looks through those to the inputs.
"""

from __future__ import annotations

import torch
from torch import fx

from inductor_ext.ir import KEY, QUERY
from inductor_ext.patterns import layout
from inductor_ext.patterns.describe import Described
from inductor_ext.patterns.shadow import Shadow, first, packet, value

aten = torch.ops.aten


def _input_behind(shadow: Shadow, node: fx.Node) -> fx.Node | None:
    """Inductor drops copies that change nothing, so they count as views."""
    while value(node).storage not in shadow.input_storages:
        is_copy = packet(node) in (aten.detach, aten._to_copy) and value(node).dtype == value(first(node)).dtype
        if not (is_copy or layout.is_layout(node)):
            return None
        node = first(node)
    return node


def _small_leaves(site: Described) -> set[int]:
    """Those that are read for each query or for each key at most, such as lengths and padding."""
    attention, binding = site.attention, site.binding
    nodes = (node for each in (attention.score, attention.weight, attention.sink) if each for node in each.walk())
    large = {binding.captured[node.value].leaf for node in nodes if node.op == "load" and node.symbols >= {QUERY, KEY}}
    return {use.leaf for use in binding.captured} - large - {binding.query.leaf, binding.key.leaf, binding.value.leaf}


def changing_leaves(shadow: Shadow, site: Described) -> set[int]:
    """The numbers of the op's tensors that its backward needs a copy of.

    A write later in this graph would go unnoticed. One after the graph is an error of autograd's, which is worth a
    copy only where that is cheap.
    """
    if not any(leaf.needs_grad for leaf in site.binding.leaves):
        return set()
    small, found = _small_leaves(site), set()
    for number, (node, _) in enumerate(site.leaves):
        if (source := _input_behind(shadow, node)) is not None:
            is_data = not (value(source).requires_grad or value(source).is_parameter)
            if shadow.overwriter(source) is not None or (is_data and number in small):
                found.add(number)
    return found
