"""A decode step's write into its cache of keys or values, which the site's own launch can make."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from inductor_ext.ir.index import COLUMN, KEY, QUERY
from inductor_ext.patterns.match.around.surroundings import Surroundings
from inductor_ext.patterns.match.operands import OperandSource, WriteSource
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import ZERO, symbols
from inductor_ext.patterns.trace.graph import AtenGraph, arg, first, info, origin, packet, rank, shape, value
from inductor_ext.patterns.trace.provenance import call_name

aten = torch.ops.aten

_CALLS = ("index_copy_", "index_put_", "setitem")  # these do nothing else, so they can be left out


def _parts(write: fx.Node) -> tuple[int, fx.Node, fx.Node] | None:
    """The dimension, the positions along it, and the new rows."""
    if write.target is aten.index_copy.default:
        return arg(write, 1) % rank(write), arg(write, 2), arg(write, 3)
    if packet(write) is aten.index_put and not arg(write, 3, "accumulate", False):
        *skipped, positions = arg(write, 1)
        if positions is not None and all(each is None for each in skipped):
            return len(skipped), positions, arg(write, 2)
    return None


def _may_wait(aten_graph: AtenGraph, source: OperandSource, result: fx.Node) -> bool:
    """Whether it is the one write to a graph's input, and nothing but this operand reads that before the site."""
    write, known = source.node, value(source.node)
    if known.storage not in aten_graph.input_storages or [w.node for w in aten_graph.writes[known.storage]] != [write]:
        return False
    is_plain = call_name(origin(write)).endswith(_CALLS) and not info(write).must_materialize
    if not is_plain or known.visible is None or known.visible is not origin(write).args[0]:
        return False
    is_private = all(len(node.users) == 1 for node in source.passed)  # a copy would be made before the write
    return is_private and sum(origin(user) <= origin(result) for user in write.users) == 1


def with_write(around: Surroundings, source: OperandSource, result: fx.Node) -> OperandSource:
    """The keys or the values, with the write before the site if that gives them a new row for each query."""
    write, space = source.node, around.space
    if source.mod or not info(write).in_place or (parts := _parts(write)) is None:
        return source
    (dim, positions, rows), count = parts, space.sizes[QUERY]
    is_along_keys = source.position[dim] == KEY and KEY not in symbols(
        source.position[:dim] + source.position[dim + 1 :]
    )
    has_shapes = shape(positions) == (count,) and shape(rows) == (*shape(write)[:dim], count, *shape(write)[dim + 1 :])
    is_typed = value(rows).dtype == value(write).dtype == source.dtype and value(positions).dtype != torch.bool
    is_here = value(positions).device == value(rows).device == value(write).device
    if not (is_along_keys and has_shapes and is_typed and is_here and _may_wait(around.aten_graph, source, result)):
        return source
    row = QUERY if count != 1 else ZERO
    position = (*source.position[:dim], row, *source.position[dim + 1 :])
    view = views.strided(position, (*space.outer, QUERY, COLUMN), space.indexer(source.view.sizes[-1]))
    mod = view and around.of_new_rows(OperandSource(rows, source.dtype, view, position), positions, row)
    if not mod or any(value(each.node).storage == value(first(write)).storage for each in mod.sources):
        return source
    return replace(source, write=WriteSource(mod, dim, positions, rows))
