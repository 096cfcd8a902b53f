"""Rewrites assignments to parts of a tensor as a new tensor: `s[..., 1:, 1:] += bias`, or a head filled in pieces.

The trace only knows that such a tensor was written to. Only the ATen graph changes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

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
    rank,
    shape,
    time,
    value,
)
from inductor_ext.patterns.trace.provenance import call_name

aten = torch.ops.aten

# Each write, with the views that lead from the whole tensor to the part that it went to.
Writes = list[tuple[fx.Node, list[fx.Node]]]


def _copy(extension: Extension, node: fx.Node) -> Tensor:
    known = value(node)
    return extension.tensor(arg(node, 1)).to(known.device, known.dtype).expand(known.shape)


def _select_scatter(extension: Extension, node: fx.Node) -> Tensor:
    return _with_entry(extension.tensor(first(node)), extension.tensor(arg(node, 1)), arg(node, 2), arg(node, 3))


def _index_put(extension: Extension, node: fx.Node) -> Tensor:
    """One number at some indices, as a mask over the dimensions that they are for."""
    whole, indices = extension.tensor(first(node)), [each and extension.tensor(each) for each in arg(node, 1)]
    sizes = [size if dim < len(indices) and indices[dim] is not None else 1 for dim, size in enumerate(whole.shape)]
    mask = aten.index_put(whole.new_zeros(sizes, dtype=torch.bool), indices, whole.new_ones((), dtype=torch.bool))
    return whole.masked_fill(mask, extension.tensor(arg(node, 2)))


# How the operators that put new contents into their first operand are written in those that have rules.
_SPELLINGS: dict[Any, Callable[[Extension, fx.Node], Tensor]] = {
    aten.copy: _copy,
    aten.fill: _copy,
    aten.select_scatter: _select_scatter,
    aten.index_put: _index_put,
}


def _has_spelling(node: fx.Node) -> bool:
    if packet(node) is not aten.index_put:
        return packet(node) in _SPELLINGS
    filling, accumulates = arg(node, 2), arg(node, 3, "accumulate", False)
    by_position = all(each is None or value(each).dtype in (torch.int32, torch.int64) for each in arg(node, 1))
    # A learned number gets a gradient for each index, also for one that is repeated.
    return by_position and not (accumulates or rank(filling) or value(filling).requires_grad)


def _is_reread(node: fx.Node) -> bool:
    """Whether it is its first input, after the others were written into the same storage."""
    is_later = node.target is opaque and len(node.all_input_nodes) > 1 and not info(node).in_place
    return is_later and is_tensor(node) and is_tensor(first(node))


def _after_products(aten_graph: AtenGraph) -> list[fx.Node]:
    """What may be scores or weights, in order."""
    found: dict[fx.Node, None] = {}
    for node in aten_graph.module.graph.nodes:
        kind, sources = packet(node), []
        if kind in (aten.bmm, aten.baddbmm, aten.mm) and call_name(origin(node)) != "linear":
            found[node] = None
        elif kind in (aten.slice_scatter, aten._softmax, aten.tril) or kind in pointwise.RULES:
            sources = node.all_input_nodes
        elif kind in _SPELLINGS or views.is_layout(node) or _is_reread(node):
            sources = [first(node)]
        if any(each in found for each in sources):
            found[node] = None
    return list(found)


def _is_known_write(node: fx.Node) -> bool:
    return is_tensor(node) and info(node).in_place and (_has_spelling(node) or pointwise.is_pointwise(node))


def _before_writes(node: fx.Node) -> fx.Node:
    while _is_reread(node) or _is_known_write(node):
        node = first(node)
    return node


def _can_be_undone(view: fx.Node) -> bool:
    if packet(view) is aten.diagonal:
        dims = {arg(view, 2, "dim1", 0) % rank(first(view)), arg(view, 3, "dim2", 1) % rank(first(view))}
        is_main = arg(view, 1, "offset", 0) == 0 and len(set(shape(first(view))[-2:])) == 1
        return is_main and dims == {rank(view) - 1, rank(view)}
    if packet(view) in (aten.slice, aten.select):
        return bool(arg(view, 4, "step", 1) == 1)
    is_known = packet(view) in views.RESHAPES | views.PERMUTES and not info(view).in_place
    return is_known and value(view).dtype == value(first(view)).dtype


def _writes(reread: fx.Node) -> Writes | None:
    """None unless each went through views of this very tensor."""
    whole, *writes = reread.all_input_nodes
    found: Writes = []
    for write in writes:
        if not _is_known_write(write):
            return None
        node, chain = _before_writes(write), list[fx.Node]()
        while node is not _before_writes(whole):
            if not _can_be_undone(node):
                return None
            chain.insert(0, node)
            node = _before_writes(first(node))
        if found and first(write) is found[-1][0]:
            found.pop()  # it is written over in full
        found.append((write, chain))
    return found


def _with_entry(whole: Tensor, entry: Tensor, dim: int, at: Any) -> Tensor:
    at = at + whole.shape[dim] if at < 0 else at
    return torch.slice_scatter(whole, entry.unsqueeze(dim), dim, at, at + 1)


def _with_part(whole: Tensor, chain: list[fx.Node], part: Tensor) -> Tensor:
    """`whole`, with `part` where the views lead."""
    if not chain:
        return part
    view, *rest = chain
    if packet(view) in views.RESHAPES:
        return _with_part(whole.reshape(value(view).shape), rest, part).reshape(whole.shape)
    part = _with_part(view.target(whole, *view.args[1:], **view.kwargs), rest, part)  # type: ignore[operator]
    if packet(view) in views.PERMUTES:
        return part.permute([views.permutation(view).index(dim) for dim in range(part.dim())])
    if packet(view) is aten.diagonal:
        positions = torch.arange(whole.shape[-1], device=whole.device)
        return torch.where(positions[:, None] == positions, part.unsqueeze(-1), whole)
    if packet(view) is aten.select:
        return _with_entry(whole, part, arg(view, 1), arg(view, 2))
    dim, start, end = arg(view, 1, "dim", 0), arg(view, 2, "start"), arg(view, 3, "end")
    return part if views.keeps_all(view) else torch.slice_scatter(whole, part, dim, start, end)


def _after(writes: Writes, extension: Extension, reread: fx.Node) -> Tensor:
    whole = extension.tensor(first(reread))
    for write, chain in writes:
        part = _SPELLINGS[packet(write)](extension, write) if _has_spelling(write) else extension.tensor(write)
        whole = _with_part(whole, chain, part)
    return whole


def _pieces(reread: fx.Node) -> list[fx.Node]:
    """If an empty tensor was filled by one copy into each run of its last dimension, those copies in order."""
    whole, writes = reread, Writes()
    while _is_reread(whole) and (own := _writes(whole)):
        whole, writes = first(whole), own + writes
    if packet(whole) is not aten.empty or not rank(whole) or not shape(whole)[-1].is_Integer:
        return []
    columns, runs = range(int(shape(reread)[-1])), {}
    for write, chain in writes:
        cuts = [link for link in chain if not (packet(link) is aten.slice and views.keeps_all(link))]
        if packet(write) is not aten.copy or [packet(cut) for cut in cuts] != [aten.slice]:
            return []
        dim, start, end = arg(cuts[0], 1, "dim", 0), arg(cuts[0], 2, "start"), arg(cuts[0], 3, "end")
        if dim % rank(reread) != rank(reread) - 1 or not all(isinstance(x, int | None) for x in (start, end)):
            return []
        runs[write] = columns[start:end]
    ordered = sorted(runs, key=lambda write: runs[write].start)
    is_tiled = len(ordered) > 1 and [column for write in ordered for column in runs[write]] == [*columns]
    return ordered if is_tiled else []


def _joined(pieces: list[fx.Node], extension: Extension, reread: fx.Node) -> Tensor:
    return torch.cat([_copy(extension, piece) for piece in pieces], -1)


def _respell(
    aten_graph: AtenGraph,
    node: fx.Node,
    call: fx.Node,
    spell: Callable[[Extension, fx.Node], Tensor],
    must_materialize: bool = True,
) -> None:
    before = node.prev
    # With sizes that cannot be read, or that the data decides, the write stays as it is.
    with contextlib.suppress(Decline, RuntimeError):
        with aten_graph.module.graph.inserting_before(node), extending(aten_graph, call) as extension:
            # The view stands for the user's write even if that covers the whole tensor.
            result = extension.read(aten.alias(spell(extension, node)))
        while (before := before.next) is not node:
            info(before).time = time(node) - 1 / time(before)  # in order, and just before the result
        node.target, node.args, node.kwargs = aten.alias.default, (result,), {}
        info(node).must_materialize |= must_materialize  # as an operand or a bias, it is there to be read


def spell_out_assignments(aten_graph: AtenGraph) -> None:
    """The pass."""
    for node in [*filter(_is_reread, aten_graph.module.graph.nodes)]:
        if pieces := _pieces(node):
            _respell(aten_graph, node, origin(max(pieces, key=time)), partial(_joined, pieces), must_materialize=False)
    aten_graph.drop_unused()
    nodes = _after_products(aten_graph)
    rereads = {node: writes for node in filter(_is_reread, nodes) if (writes := _writes(node))}
    for node, writes in rereads.items():
        _respell(aten_graph, node, origin(writes[-1][0]), partial(_after, writes))
    aten_graph.drop_unused()
    for node in nodes:
        if node.users and _has_spelling(node):
            _respell(aten_graph, node, origin(node), _SPELLINGS[packet(node)])
    aten_graph.drop_unused()
