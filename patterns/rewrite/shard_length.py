"""Tells where a mask or bias may hold for one rank's shard alone, so that it has no one meaning over the sequence.

Dynamo has put in the shard's length wherever the model read it, and it cannot be told from a window's or a table's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from inductor_ext.patterns import pointwise
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.matmuls import describe_call
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.graph import AtenGraph, is_tensor, opaque, origin, packet, shape, time, value
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.symints import expression_of, typical_size

aten = torch.ops.aten

_FROM_PYTHON = ("tensor", "as_tensor", "asarray", "new_tensor", "Tensor", "FloatTensor", "LongTensor", "BoolTensor")


def unclear(node: fx.Node, what: str) -> Decline:
    return Decline(f"its masks or biases {what}", node)


@dataclass(frozen=True)
class ShardLength:
    """Each `require` raises a `Decline`."""

    length: sympy.Expr
    head_dim: int

    def decides(self, size: sympy.Expr) -> bool:
        """Whether a table of this size may be made for one shard."""
        length = typical_size(self.length)
        is_usual = typical_size(size) in (length, length + 1, 2 * length - 1)
        return is_usual or bool(size.free_symbols & self.length.free_symbols)

    def require_other(self, node: fx.Node, numbers: Iterable[object], may_scale: bool = False) -> None:
        """With `may_scale`, the root of the head size is taken for the usual scale."""
        lengths = {int(self.length) - 1, int(self.length)} if self.length.is_Integer else set()
        lengths = {x for x in lengths if x > 1 and not (may_scale and x * x == self.head_dim)}
        suspects = [*lengths, *(1 / x for x in lengths)]
        for number in numbers:
            if isinstance(number, torch.SymInt | torch.SymFloat):
                is_length = bool(expression_of(number).free_symbols & self.length.free_symbols)
            else:
                is_length = isinstance(number, int | float) and any(math.isclose(abs(number), x) for x in suspects)
            if is_length:
                raise unclear(node, f"use the number {number}, which may stand for the length of the sequence")

    def require_unread(self, node: fx.Node, may_scale: bool = False) -> None:
        """Of one operation: neither its numbers are the length, nor does it pick or add up the shard's tokens."""
        if views.is_layout(node) and views.keeps_all(node):
            return
        if pointwise.is_pointwise(node) or packet(node) in (aten.full, aten.arange, aten.tril, aten.triu):
            # What is filled in is a mask's -10,000 or the like.
            is_fill = packet(node) is aten.masked_fill
            self.require_other(node, () if is_fill else (*node.args, *node.kwargs.values()), may_scale)
        left = shape(node).count(self.length) if is_tensor(node) else 0
        for source in filter(is_tensor, node.all_input_nodes):
            if shape(source).count(self.length) > left and not value(source).is_parameter:
                raise unclear(node, f"use `{describe_call(node)}`, which sees only this rank's part of the sequence")

    def require_same_for_all_shards(self, node: fx.Node) -> None:
        """Of what goes by neither the query nor the key, such as slopes or each sequence's length."""
        queue = [node]
        for each in queue:
            if each.target is not opaque:
                self.require_unread(each, may_scale=True)
                queue.extend(source for source in each.all_input_nodes if source not in queue)
            elif is_tensor(each):
                self.require_other(each, [value(each).constant], may_scale=True)


def require_shard(node: fx.Node, aten_graph: AtenGraph) -> None:
    """Of a tensor that is to be taken for this rank's part of one with a value for each token."""
    writes = [write.node for write in aten_graph.writes.get(value(node).storage, ()) if time(write.node) <= time(node)]
    if writes:
        raise unclear(writes[-1], "are assigned to at places that count within this rank's part of the sequence")
    if value(node).is_parameter or origin(node).op == "get_attr" or call_name(origin(node)) in _FROM_PYTHON:
        raise unclear(node, "read a parameter or a constant that has entries only for one shard")
