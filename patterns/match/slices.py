"""Operand slices: queries or keys of which a site reads a part, as in differential attention from one softmax.

The kernel writes a gradient for every element of its tensors, so the slice becomes a tensor of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import ONE, Index, Indexer, product, ratio
from inductor_ext.patterns.trace.graph import AtenGraph, info, origin, shape, time, value

aten = torch.ops.aten


@dataclass(frozen=True)
class OperandSlice:
    """The part of `whole` that a site reads, as the tensor `node`."""

    node: fx.Node
    view: View
    whole: fx.Node
    # From `node` to a stand-in for `whole`, for the reference graph. It drops what the other slices give.
    stand_in: tuple[fx.Node, ...]


def find_slice(
    aten_graph: AtenGraph, whole: fx.Node, position: Index, axes: tuple[sympy.Symbol, ...], indexer: Indexer
) -> OperandSlice | None:
    """The slice of `whole` that `position` reads, or None if it is not one.

    One dimension is cut into `[outer, count, inner]`, such that the site reads one entry of the middle.
    """
    sizes, indexer = shape(whole), replace(indexer, splittable=frozenset())
    view = views.strided(position, axes, indexer)
    count = view and ratio(product(sizes), product(view.sizes))
    if not view or not count or not count.is_Integer:
        return None
    moves = [(dim, stride * size) for along, size in zip(view.moves, view.sizes, strict=True) for dim, stride in along]
    for dim, inner in [(dim, ONE) for dim in range(len(sizes))] + moves:
        if not inner.is_Integer or (outer := ratio(sizes[dim], count * inner)) is None:
            continue
        at = indexer.reshape(position, sizes, (*sizes[:dim], outer, count, inner, *sizes[dim + 1 :]))
        rest = views.strided((*at[: dim + 1], *at[dim + 2 :]), axes, indexer)
        if at[dim + 1].is_Integer and rest and views.covers(rest, (*sizes[:dim], outer, inner, *sizes[dim + 1 :])):
            node, *stand_in = _cut(aten_graph, whole, dim, int(count), int(inner), int(at[dim + 1]))
            return OperandSlice(node, rest, whole, tuple(stand_in))
    return None


def _cut(aten_graph: AtenGraph, whole: fx.Node, dim: int, count: int, inner: int, which: int) -> list[fx.Node]:
    """Adds the nodes that take entry `which` out of `whole` and expand it again. Returns them from the slice on."""
    known, nodes = replace(value(whole), visible=None), [whole]

    def add(target: Any, args: Any, sizes: list[Any], strides: list[Any]) -> None:
        part = replace(
            known,
            shape=(*known.shape[:dim], *sizes, *known.shape[dim + 1 :]),
            stride=(*known.stride[:dim], *strides, *known.stride[dim + 1 :]),
        )
        nodes.append(aten_graph.add(target, (nodes[-1], *(args or [list(part.shape)])), {}, origin(whole), part))
        info(nodes[-1]).time = time(whole) + len(nodes) / 10

    size, stride = known.shape[dim], known.stride[dim]
    outer, strides = size // (count * inner), [stride * count * inner, stride * inner, stride]
    add(aten.view.default, None, [outer, count, inner], strides)
    add(aten.select.int, (dim + 1, which), [outer, inner], strides[::2])
    add(aten.unsqueeze.default, (dim + 1,), [outer, 1, inner], strides)
    add(aten.expand.default, None, [outer, count, inner], strides)
    add(aten.view.default, None, [size], [stride])
    return nodes[2:]
