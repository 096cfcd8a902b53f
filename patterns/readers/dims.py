"""Follows the keys or the queries through the matrices of a site, and redoes views on one number for each row."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

from inductor_ext.patterns.match.matmuls import is_product
from inductor_ext.patterns.normalize.division import keeps_fractions
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import product, ratio
from inductor_ext.patterns.trace.graph import arg, first, info, is_tensor, opaque, packet, rank, shape, value
from inductor_ext.patterns.trace.symints import surely

aten = torch.ops.aten

# For each tensor that still has all of an axis, the dimension that holds it. That may hold other axes too.
Dims = dict[fx.Node, int]


def _after_reshape(source: fx.Node, dim: int, node: fx.Node) -> int | None:
    start, end = product(shape(source)[:dim]), product(shape(source)[: dim + 1])
    for at in range(rank(node)):
        if ratio(start, product(shape(node)[:at])) and ratio(product(shape(node)[: at + 1]), end):
            return at
    return None


def _after(source: fx.Node, dim: int, node: fx.Node) -> int | None:
    kind = packet(node)
    if kind in views.PERMUTES:
        return views.permutation(node).index(dim)
    if kind in views.RESHAPES:
        return _after_reshape(source, dim, node)
    if kind is aten.select:
        dropped = arg(node, 1) % rank(source)
        return None if dropped == dim else dim - (dropped < dim)
    at = dim + rank(node) - rank(source)
    resizes = kind in (aten.cat, aten.slice, aten.slice_scatter)
    return at if at >= dim and (resizes or shape(node)[at] == shape(source)[dim]) else None


def follow(qk: fx.Node, dim: int) -> Dims:
    """Where a dimension of the first product goes, up to the next products."""
    found, queue = {qk: dim % rank(qk)}, [qk]
    for source in queue:
        for node in source.users:
            if node in found or not is_tensor(node) or node.target is opaque or is_product(node):
                continue
            if (at := _after(source, found[source], node)) is not None:
                found[node] = at
                queue.append(node)
    return found


def reduced_dims(node: fx.Node) -> tuple[int, ...]:
    dims = arg(node, 1, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank(first(node)))
    return tuple(sorted(dim % rank(first(node)) for dim in dims if rank(first(node))))


def is_copy(node: fx.Node) -> bool:
    """Whether it has its operand's numbers in their places, but for rounding."""
    if not is_tensor(node) or packet(node) not in (aten._to_copy, aten.detach, *views.RESHAPES):
        return False
    own, source = value(node), value(first(node))
    is_cast = packet(node) is aten._to_copy and keeps_fractions(node) and source.dtype.is_floating_point
    return shape(node) == shape(first(node)) and own.device == source.device and (is_cast or own.dtype == source.dtype)


def is_exact_copy(node: fx.Node) -> bool:
    if not is_copy(node):
        return False
    return torch.promote_types(value(node).dtype, value(first(node)).dtype) == value(node).dtype


def behind_copies(node: fx.Node, passed: list[fx.Node] | None = None) -> fx.Node:
    while is_copy(node):
        if passed is not None:
            passed.append(node)
        node = first(node)
    return node


def is_rearrangement(node: fx.Node) -> bool:
    """Whether it is a view with each element of its operand once."""
    kinds = views.RESHAPES | views.PERMUTES
    return packet(node) in kinds and is_tensor(node) and value(node).dtype == value(first(node)).dtype


def keeps_rows(node: fx.Node, keys: Dims) -> bool:
    """Whether it is a view whose rows are whole rows of its operand."""
    if node not in keys or not node.args or first(node) not in keys or info(node).in_place:
        return False
    if packet(node) in (aten.slice, aten.select):
        return arg(node, 1, "dim", 0) % rank(first(node)) != keys[first(node)]
    return is_rearrangement(node)


def by_row(node: fx.Node, keys: Dims, length: int | torch.SymInt) -> list[int | torch.SymInt]:
    """The node's shape with one number in place of each row of that length."""
    sizes, dim = list(value(node).shape), keys[node]
    sizes[dim] = sizes[dim] // length
    return sizes


def replay(rows: Tensor, nodes: Sequence[fx.Node], keys: Dims, length: int | torch.SymInt) -> Tensor:
    """Takes a number for each row through the matrix's nodes. Those that move nothing are left out."""
    for node in nodes:
        if packet(node) in views.RESHAPES:
            rows = rows.reshape(by_row(node, keys, length))
        elif views.is_layout(node):
            rows = node.target(rows, *node.args[1:], **node.kwargs)  # type: ignore[operator]
    return rows


def not_one(tensor: Tensor, dims: Collection[int]) -> list[int]:
    return [dim for dim in dims if not surely(tensor.shape[dim] == 1)]
