"""Rewrites an assignment to a slice of the scores, as in `s[..., 1:, 1:] += bias`, as a new tensor.

The trace only knows that such a tensor was written to. Only the ATen graph changes.
"""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, fx

from inductor_ext.patterns import pointwise
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.extension import Extension, extending
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    arg,
    first,
    info,
    is_tensor,
    opaque,
    origin,
    packet,
    time,
    value,
)
from inductor_ext.patterns.trace.provenance import call_name

aten = torch.ops.aten

_REACH = 32


def _follows_product(node: fx.Node) -> bool:
    queue = [node]
    for each in queue:
        if packet(each) in (aten.bmm, aten.baddbmm, aten.mm) and call_name(origin(each)) != "linear":
            return True
        goes_on = packet(each) in (aten.slice_scatter, aten._softmax, aten.tril) or packet(each) in pointwise.RULES
        if (goes_on or views.is_layout(each)) and len(queue) < _REACH:
            queue += [source for source in each.all_input_nodes if source not in queue]
    return False


def _cuts(whole: fx.Node, writes: list[fx.Node]) -> list[fx.Node] | None:
    """The slices from a tensor to the one part that all the writes went to, if they reached it by slices alone."""
    node = writes[-1]
    for write in reversed(writes):
        is_known = is_tensor(write) and (packet(write) in (aten.copy, aten.fill) or pointwise.is_pointwise(write))
        if node is not write or not (is_known and info(write).in_place):
            return None
        node = first(write)
    cuts: list[fx.Node] = []
    while node is not whole:
        if packet(node) not in (aten.slice, aten.select, aten.alias) or arg(node, 4, "step", 1) != 1:
            return None
        cuts.insert(0, node)
        node = first(node)
    return cuts


def _assigned(extension: Extension, cuts: list[fx.Node], write: fx.Node) -> Tensor:
    if packet(write) in (aten.copy, aten.fill):
        known = value(write)
        part = extension.tensor(arg(write, 1)).to(known.device, known.dtype).expand(known.shape)
    else:
        part = extension.tensor(write)
    for cut in reversed(cuts):
        whole, dim, start = extension.tensor(first(cut)), arg(cut, 1, "dim", 0), arg(cut, 2, "start")
        if packet(cut) is aten.select:
            start = start + whole.shape[dim] if start < 0 else start
            part = aten.slice_scatter(whole, part.unsqueeze(dim), dim, start, start + 1)
        elif not views.keeps_all(cut):
            part = aten.slice_scatter(whole, part, dim, start, arg(cut, 3, "end"))
    return part


def _spell_out(aten_graph: AtenGraph, node: fx.Node, cuts: list[fx.Node], write: fx.Node) -> None:
    before = node.prev
    with aten_graph.module.graph.inserting_before(node), extending(aten_graph, origin(write)) as extension:
        # The view stands for the user's write even if that covers the whole tensor.
        result = extension.read(aten.alias(_assigned(extension, cuts, write)))
    while (before := before.next) is not node:
        info(before).time = time(node) - 1 / time(before)  # in order, and just before the result
    node.target, node.args = aten.alias.default, (result,)
    info(node).must_materialize = True  # as an operand or a bias, it is there to be read


def spell_out_assignments(aten_graph: AtenGraph) -> None:
    """The pass."""
    for node in aten_graph.module.graph.find_nodes(op="call_function", target=opaque):
        if not (is_tensor(node) and len(node.all_input_nodes) > 1 and is_tensor(first(node))) or info(node).in_place:
            continue
        whole, *writes = node.all_input_nodes
        if (cuts := _cuts(whole, writes)) and _follows_product(whole):
            # With sizes that cannot be read, or that the data decides, the write stays as it is.
            with contextlib.suppress(Decline, RuntimeError):
                _spell_out(aten_graph, node, cuts, writes[-1])
    aten_graph.drop_unused()
