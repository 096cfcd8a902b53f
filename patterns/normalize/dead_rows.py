"""Rewrites a softmax whose rows at -inf are then filled with zeros as `_safe_softmax`, which `torch.export` spells so.

Only the ATen graph changes.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from inductor_ext.patterns.trace.graph import AtenGraph, arg, first, info, is_tensor, packet, rank, value

aten = torch.ops.aten


def is_zero(fill: object) -> bool:
    if not isinstance(fill, fx.Node):
        return fill == 0
    return arg(fill, 1) == 0 if packet(fill) is aten.full else is_tensor(fill) and value(fill).constant == 0


def _unnegated(condition: fx.Node, holds: bool) -> tuple[fx.Node, bool]:
    while packet(condition) in (aten.logical_not, aten.bitwise_not) and value(first(condition)).dtype == torch.bool:
        condition, holds = first(condition), not holds
    return condition, holds


def _marks_dead_rows(condition: fx.Node, holds: bool, softmax: fx.Node) -> bool:
    """Whether the condition is `holds` in just the rows of the softmax that lie wholly at -inf."""
    rows, holds = _unnegated(condition, holds)
    if packet(rows) is not (aten.all if holds else aten.any) or not arg(rows, 2, "keepdim", False):
        return False
    if not isinstance(dim := arg(rows, 1, "dim"), int) or (dim - arg(softmax, 1)) % rank(softmax):
        return False
    test, holds = _unnegated(first(rows), holds)
    compares = packet(test) is (aten.eq if holds else aten.ne) and arg(test, 1) == -math.inf
    return (compares or (holds and packet(test) is aten.isneginf)) and first(test) is first(softmax)


def _fills_dead_rows(node: fx.Node, softmax: fx.Node) -> bool:
    if packet(node) is aten.masked_fill:
        return first(node) is softmax and is_zero(arg(node, 2)) and _marks_dead_rows(arg(node, 1), True, softmax)
    if packet(node) is not aten.where:
        return False
    holds = arg(node, 2) is softmax
    return is_zero(arg(node, 1 if holds else 2)) and _marks_dead_rows(first(node), holds, softmax)


def join_safe_softmaxes(aten_graph: AtenGraph) -> None:
    """The pass."""
    for softmax in aten_graph.module.graph.find_nodes(op="call_function", target=aten._softmax.default):
        node, *others = softmax.users
        if not others and _fills_dead_rows(node, softmax) and not info(node).in_place:
            logits, own = value(first(softmax)), value(node)
            if own.dtype == logits.dtype and rank(node) == rank(softmax):
                node.target, node.args = aten._safe_softmax.default, softmax.args[:2]
    aten_graph.drop_unused()
