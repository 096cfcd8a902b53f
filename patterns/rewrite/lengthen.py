"""Writes a site on one rank's shard again, as that rank's rows of the same attention over the whole sequence.

The model's own operations are repeated with more keys. What holds a value for each key is gathered, and what counts
along the queries or the keys counts through the whole sequence. The result is an ordinary Dynamo graph, to be matched.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.compat import collectives
from inductor_ext.ir import reference
from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.matmuls import describe_call, factors
from inductor_ext.patterns.match.score import as_operand
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.rewrite.replace import Replacer
from inductor_ext.patterns.rewrite.row_reductions import RowReductions
from inductor_ext.patterns.rewrite.shard_length import ShardLength, require_shard, unclear
from inductor_ext.patterns.rewrite.shards import PRODUCTS
from inductor_ext.patterns.trace import private, views
from inductor_ext.patterns.trace.axes import ZERO, Index, Indexer, broadcast, symbols
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    arg,
    first,
    in_order,
    info,
    opaque,
    origin,
    packet,
    rank,
    shape,
    value,
)
from inductor_ext.patterns.trace.sequence.sdpa import balanced_positions
from inductor_ext.patterns.trace.symints import size_of, typical_size

aten = torch.ops.aten

_ALONG_KEYS = (aten.sum, aten.amax, aten.max, aten.logsumexp)
_KEEPING_PLACES = (aten._softmax, aten._safe_softmax, aten._log_softmax, aten.detach, operator.getitem)
_SCANS = (aten.cumsum, aten.cumprod, aten.logcumsumexp)


class Lengthener(Replacer):
    """An index says only where the query and the key lie in a tensor: all other axes are at 0."""

    def __init__(self, aten_graph: AtenGraph, context: collectives.ContextShards) -> None:
        super().__init__(aten_graph)
        self.ranks = context

    def lengthen(self, sites: list[MatchedSite]) -> None:
        """Raises a `Decline` if the group has no one meaning over the whole sequence, and then changes nothing."""
        site = sites[0]
        self.site, self.length = site, site.space.keys
        self._indexer = Indexer(((QUERY, self.length), (KEY, self.length)), frozenset(), site.space.zeros)
        self._shard = ShardLength(self.length, site.attention.query.head_dim)
        self._longer: dict[Any, fx.Node] = {}
        self._without_gradients: set[fx.Node] = set()  # of those, the ones that are made where gradients are off
        # A site that serves readers is not written again. The model's own operations for those readers are.
        written, self._reductions = [site, *(each for each in sites[1:] if not each.purpose)], RowReductions(sites)
        self._path = self._reductions.path.union(*(each.chain for each in written))
        self._bypassed = {node for each in written for node in each.bypassed}
        with self.edit():
            for before, write in sorted(self._writers_of(written), key=operator.itemgetter(0)):
                self._before = before
                # Autocast has had its say in the operations, and may have been set otherwise for each.
                entered = self.call(private.enter_autocast, value(site.result).device.type, None, False, None)
                write()
                self.call(private.exit_autocast, entered)
            # Now, so that an operation which does not fit its longer operands undoes the edit.
            private.add_example_values(self.graph, self.aten_graph.grad_enabled)
            self.replace([replace(site, stand_ins=tuple(self._reductions.stand_ins)), *sites[1:]])
            self._needless.update(map(origin, self._reductions.matrices))

    @property
    def sums_over_ranks(self) -> bool:
        """Whether a reader of the latest group does, which takes a collective of its own."""
        return bool(self._reductions.by_key)

    def _writers_of(self, sites: list[MatchedSite]) -> Iterator[tuple[fx.Node, Callable[[], object]]]:
        """Each with the Dynamo node that it goes before. Gradients may be off for a reader and on for its matrices."""
        for site in sites:
            yield site.before, partial(self._write_site, site)
        for node in in_order(self._reductions.path):
            if node in self._reductions.readers:
                yield origin(node), partial(self._write_reader, node)
            elif (index := self._reductions.index(node)) is not None:
                yield origin(node).next, partial(self._at, node, index)

    def _write_site(self, site: MatchedSite) -> None:
        self.results[site.result] = self._result(site, site.result)
        if (statistics := site.statistics) is not None:
            scores = self.call(aten._to_copy.default, self._longer[statistics.scores], dtype=torch.float32)
            self.results[statistics.lse] = self.call(aten.logsumexp.default, scores, [statistics.dim], True)
            self.results[statistics.top] = self.call(aten.amax.default, scores, [statistics.dim], True)

    def _write_reader(self, reader: fx.Node) -> None:
        def longer(node: fx.Node) -> fx.Node:
            if (index := self._reductions.index(node)) is not None:
                return self._at(node, index)
            return self._repeat(node, longer) if node in self._path else self._tensor(node)

        if (dim := self._reductions.by_key.get(reader)) is None:
            self.results[reader] = longer(reader)
            return
        # The ranks' parts are added before they are rounded.
        dtype, ranks = value(reader).dtype, self.ranks
        wide = torch.promote_types(dtype, torch.float32)
        own = self.call(reader.target, longer(first(reader)), *reader.args[1:], **{**reader.kwargs, "dtype": wide})
        total = self.call(collectives.sum_to_shard, own, dim, ranks.size, ranks.group)
        total = self.call(torch.div, total, ranks.size) if packet(reader) is aten.mean else total
        self.results[reader] = self.call(aten._to_copy.default, total, dtype=dtype)

    def finish(self) -> None:
        older = self.aten_graph.grad_enabled
        if added := [node for node in self.graph.nodes if node not in older]:
            self._needless.update(node for node in added if node.target not in private.SWITCHES)
            super().finish()
            private.add_example_values(self.graph, older)

    def _result(self, site: MatchedSite, node: fx.Node) -> fx.Node:
        if node is not site.chain[-1]:
            return self._repeat(node, partial(self._result, site))
        left, right = factors(node)
        is_plain = left in site.chain
        weights, values = (left, right) if is_plain else (right, left)
        row = site.space.position[1].xreplace(dict.fromkeys(site.space.outer, ZERO))
        found = {
            weights: self._at(weights, as_operand(weights, ZERO, row, KEY, is_plain)),
            values: self._operand(values, as_operand(values, ZERO, KEY, ZERO, is_plain)),
        }
        return self._repeat(node, found.__getitem__)

    def _at(self, node: fx.Node, index: Index) -> fx.Node:
        """The longer form of scores, weights, a mask or a bias."""
        is_on_path, has_gradients = node in self._path, self.aten_graph.grad_enabled[self._before]
        if not (is_on_path or {QUERY, KEY} & symbols(index)):
            return self._shared(node)
        if (key := node if is_on_path else (node, index, self.context)) not in self._longer:
            made = self._longer[key] = self._on_path(node, index) if is_on_path else self._beside(node, index)
            if is_on_path:  # reports name the user's line
                made.meta.update({name: each for name, each in origin(node).meta.items() if "stack" in name})
            self._without_gradients.update(() if has_gradients else [made])
        if has_gradients and value(node).requires_grad and self._longer[key] in self._without_gradients:
            raise Decline("a part of its scores is read without gradients first, and then with them", node)
        return self._longer[key]

    def _shared(self, node: fx.Node) -> fx.Node:
        self._shard.require_same_for_all_shards(node)
        return self._tensor(node)

    def _on_path(self, node: fx.Node, index: Index) -> fx.Node:
        kind = packet(node)
        if kind in PRODUCTS:
            (left, right), (batch, row, column) = factors(node), (ZERO, *index)[-3:]
            places = {left: as_operand(left, batch, row, ZERO), right: as_operand(right, batch, ZERO, column)}
            self._shard.require_other(node, node.kwargs.values(), may_scale=True)
            found = {each: self._operand(each, at) for each, at in places.items()}
            return self._repeat(node, lambda each: found.get(each) or self._at(each, broadcast(index, shape(each))))
        if kind is reference.dropout:
            return self.call(torch.dropout, self._at(first(node), index), arg(node, 1), True)
        if kind in _KEEPING_PLACES:
            return self._repeat(node, lambda each: self._at(each, index))
        if kind in _ALONG_KEYS and not pointwise.is_pointwise(node):
            dims = arg(node, 1, "dim")
            dim = (dims if isinstance(dims, int) else dims[0]) % rank(first(node))
            after = index[dim + 1 :] if arg(node, 2, "keepdim", False) else index[dim:]
            return self._repeat(node, lambda each: self._at(each, (*index[:dim], KEY, *after)))
        if kind is aten.cat and index[dim := arg(node, 1, "dim", 0) % rank(node)].has(KEY):  # with a sink's column
            places = {x: (*index[:dim], ZERO if shape(x)[dim] == 1 else KEY, *index[dim + 1 :]) for x in arg(node, 0)}
            return self._repeat(node, lambda each: self._at(each, places[each]))
        if kind is aten.slice and index[dim := arg(node, 1, "dim", 0) % rank(node)].has(KEY):  # and without it
            source = self._pulled(node, index)
            start, end = source[dim] - index[dim], source[dim] - index[dim] + self._sizes(node, index)[dim]
            return self.call(aten.slice.Tensor, self._at(first(node), source), dim, self.size(start), self.size(end))
        if not views.is_layout(node):
            self._shard.require_unread(node, may_scale=kind not in (aten.tril, aten.triu))
        return self._elementwise(node, index, self._at)

    def _operand(self, node: fx.Node, index: Index) -> fx.Node:
        """The queries as they are, or all keys or values. Grouped ones are gathered before they are repeated."""
        if KEY not in symbols(index):
            return self._tensor(node)
        if node in self._bypassed and views.keeps_all(node) and not info(node).must_materialize:
            with contextlib.suppress(Decline):  # as behind a linear layer, whose rows are the batch times the keys
                return self._elementwise(node, index, self._operand)
        return self._gathered(node, index)

    def _gathered(self, node: fx.Node, index: Index) -> fx.Node:
        if KEY not in index or shape(node)[index.index(KEY)] != self.length:
            raise Decline("its keys do not lie along one dimension of their tensor", node)
        ranks = self.ranks
        arguments = self._tensor(node), index.index(KEY), ranks.rank, ranks.size, ranks.group
        # Each site has its own, since it can merge shards only if nothing else reads their gather.
        key = *arguments, self.site.result, self.context
        return self.once(key, lambda: self.call(collectives.all_gather, *arguments))

    def _beside(self, node: fx.Node, index: Index) -> fx.Node:
        kind, roles = packet(node), {QUERY, KEY} & symbols(index)
        # A hook must see the gradient of its tensor.
        if node.target is opaque or _is_product(node) or (info(node).must_materialize and value(node).requires_grad):
            if len(roles) == 2:
                raise unclear(node, "read a tensor that has entries only for this rank's pairs of queries and keys")
            require_shard(node, self.aten_graph)
            return self._gathered(node, index) if KEY in roles else self._tensor(node)
        if kind is aten.full:
            self._shard.require_unread(node)
            return self.call(torch.full, self._shape(node, index), self._number(arg(node, 1)), **node.kwargs)
        if kind is aten.arange:
            return self._counted(node, index[0])
        if kind is aten.eye:
            return self.call(
                aten._to_copy.default, self.call(torch.eq, *self._grid(node, index)), dtype=value(node).dtype
            )
        if kind is aten.slice and index[dim := arg(node, 1, "dim", 0) % rank(node)] != ZERO:
            return self._sliced(node, index, dim)
        if (lookups := _lookups(node)) is not None:
            return self._looked_up(node, index, lookups)
        if kind in _SCANS and len(roles) == 1 and index[dim := arg(node, 1, "dim") % rank(node)] in roles:
            whole = self._in_order(node, dim - rank(node))
            return self.call(torch.index_select, whole, dim, self._positions(node, index[dim]))
        self._shard.require_unread(node)
        return self._elementwise(node, index, self._at)

    def _elementwise(self, node: fx.Node, index: Index, longer: Callable[[fx.Node, Index], fx.Node]) -> fx.Node:
        """Views, pointwise operations and triangles. `longer` gives their operands."""
        kind = packet(node)
        if views.is_layout(node):
            source = longer(first(node), pulled := self._pulled(node, index))
            if kind is aten.repeat:
                sources = (*[ZERO] * (len(index) - len(pulled)), *pulled)
                counts = [
                    size_of(count) * (self.ranks.size if at.has(KEY) and not before.has(KEY) else 1)
                    for count, at, before in zip(arg(node, 1), index, sources, strict=True)
                ]
                return self.call(aten.repeat.default, source, list(map(self.size, counts)))
            if kind in views.RESHAPES or kind is aten.expand:
                return self.call(kind if kind is aten.expand else torch.reshape, source, self._shape(node, index))
            return self._repeat(node, lambda _: source)
        if kind in (aten.tril, aten.triu):
            source, (rows, columns) = longer(first(node), index), self._grid(node, index)
            edge = self.call(torch.add, rows, self._number(arg(node, 1, "diagonal", 0)))
            is_kept = self.call(torch.le if kind is aten.tril else torch.ge, columns, edge)
            if value(node).dtype == torch.bool:
                return self.call(torch.logical_and, is_kept, source)
            return self.call(torch.where, is_kept, source, 0)
        if _is_pointwise(node):
            return self._repeat(node, lambda each: longer(each, broadcast(index, shape(each))))
        raise unclear(node, f"use `{describe_call(node)}`, which may act along this rank's part of the sequence")

    def _pulled(self, node: fx.Node, index: Index) -> Index:
        found = views.pull(node, index, self._indexer)
        places = [] if found is None else [self._indexer.terms(at) for at in found]
        parts = [(part, stride) for terms in places for part, stride in terms.items() if part != 1]
        if found is None or any(part not in (QUERY, KEY) or not stride.is_positive for part, stride in parts):
            raise unclear(node, f"use `{describe_call(node)}`, which rearranges this rank's part of the sequence")
        return found if node in self._path else tuple(at - at.xreplace({QUERY: 0, KEY: 0}) for at in found)

    def _sizes(self, node: fx.Node, index: Index) -> list[sympy.Expr]:
        """A sink's column stays one, and a dimension that holds more than the keys grows as they do."""
        more = self.length * (self.ranks.size - 1)
        return [
            size if not at.has(KEY) else size + more if size == self.length + 1 else size * self.ranks.size
            for at, size in zip(index, shape(node), strict=True)
        ]

    def _shape(self, node: fx.Node, index: Index) -> list[Any]:
        return list(map(self.size, self._sizes(node, index)))

    def _number(self, number: Any) -> Any:
        return self.size(size_of(number)) if isinstance(number, torch.SymInt) else number

    def _positions(self, node: fx.Node, axis: sympy.Expr) -> fx.Node:
        """In the whole sequence: those of this rank's queries, or of the gathered keys."""
        if axis not in (QUERY, KEY):
            raise unclear(node, "count along a dimension that holds more than the queries or the keys")
        ranks, device = self.ranks, value(node).device

        def make() -> fx.Node:
            length, tracer = self.size(self.length), fx.proxy.GraphAppendingTracer(self.graph)
            ends = (ranks.rank, ranks.rank + 1) if axis == QUERY else (0, ranks.size)
            places = self.call(torch.arange, *(self.size(end * self.length) for end in ends), device=device)
            if not ranks.is_balanced:
                return places
            length = fx.Proxy(length, tracer) if isinstance(length, fx.Node) else length
            with self.graph.inserting_before(self._before):
                found: fx.Node = balanced_positions(fx.Proxy(places, tracer), length, ranks.size).node
            self._added += [each for each in self.graph.nodes if places < each <= found]
            return found

        return self.once((axis, self.length, device), make)

    def _grid(self, node: fx.Node, index: Index) -> tuple[fx.Node, fx.Node]:
        if shape(node)[-2:] != (self.length, self.length):
            raise unclear(node, "take a triangle of a matrix that is not the queries by the keys")
        return self.call(torch.unsqueeze, self._positions(node, index[-2]), 1), self._positions(node, index[-1])

    def _counted(self, node: fx.Node, axis: sympy.Expr) -> fx.Node:
        start, step = (0, 1) if len(node.args) == 1 else (arg(node, 0), arg(node, 2, "step", 1))
        is_whole = step == 1 and shape(node) == (self.length,)
        if is_whole and isinstance(start, int | torch.SymInt) and size_of(start) == -self.length:  # from the end
            start = self.size(-self.length * self.ranks.size)
        elif is_whole and isinstance(start, int | float) and start >= 0:
            self._shard.require_other(node, [start])
        else:
            raise unclear(node, "use an `arange` whose start or step may depend on the length of the sequence")
        counted = self.call(torch.add, self._positions(node, axis), start)
        return self.call(aten._to_copy.default, counted, dtype=value(node).dtype)

    def _looked_up(self, node: fx.Node, index: Index, lookups: dict[int, fx.Node]) -> fx.Node:
        """A table is read at global positions. A shard's values for each token are gathered, and read in place."""
        source, start, count = first(node), min(lookups), max(map(rank, lookups.values()))
        places = [*index[:start], *[ZERO] * len(lookups), *index[start + count :]]
        longer = {}
        for dim, indices in lookups.items():
            own, size = broadcast(index[start : start + count], shape(indices)), shape(source)[dim]
            if not symbols(own) & {QUERY, KEY} or not self._shard.decides(size):
                longer[indices] = self._at(indices, own)
            elif size == self.length and _is_arange(indices) and sum(at != ZERO for at in own) == 1:
                places[dim], sizes = sum(own), self._sizes(indices, own)
                counted = self.call(torch.arange, self.size(sympy.prod(sizes)), device=value(indices).device)
                longer[indices] = self.call(torch.reshape, counted, list(map(self.size, sizes)))
            else:
                raise unclear(node, f"look entries up in a table of {size}, which may be made for one shard")
        longer[source] = self._at(source, tuple(places))
        return self._repeat(node, longer.__getitem__)

    def _sliced(self, node: fx.Node, index: Index, dim: int) -> fx.Node:
        """The first entries of a table are those of the positions."""
        size, whole = shape(first(node))[dim], self.length * self.ranks.size
        if size == shape(node)[dim]:
            return self._at(first(node), index)
        is_prefix = size_of(arg(node, 2, "start") or 0) == 0 and arg(node, 4, "step", 1) == 1
        if not is_prefix or typical_size(size) < typical_size(whole):
            raise unclear(node, "read a slice that is not the start of a table for the whole sequence")
        table = self._at(first(node), (*index[:dim], ZERO, *index[dim + 1 :]))
        return self.call(torch.index_select, table, dim, self._positions(node, index[dim]))

    def _in_order(self, node: fx.Node, dim: int) -> fx.Node:
        """A scan along the tokens, or what leads to one, as one process has it. `dim` counts from the end.

        Neighbours may be compared on the way, as by `diff`, so `dim` may also hold a token more or less, or just one.
        """
        if (key := (node, dim, self.context)) not in self._longer:
            self._longer[key] = self._ordered(node, dim) if rank(node) >= -dim else self._shared(node)
        return self._longer[key]

    def _ordered(self, node: fx.Node, dim: int) -> fx.Node:
        kind, size = packet(node), shape(node)[dim]
        if kind is aten.slice and _is_along(node, dim) and self._is_long(shape(first(node))[dim]):
            return self._shifted(node, dim)
        if not (size == 1 or self._is_long(size)):
            raise unclear(node, f"scan {size} entries, which are not the tokens of a shard")
        is_scan = kind in _SCANS and _is_along(node, dim)
        parts = arg(node, 0) if kind is aten.cat and _is_along(node, dim) else ()
        is_joined = any(self._is_long(shape(part)[dim]) for part in parts)
        if is_scan or is_joined or (_is_pointwise(node) and not info(node).must_materialize):
            if not is_joined:
                self._shard.require_unread(node)
            return self._repeat(node, lambda each: self._in_order(each, dim))
        if size == 1:
            return self._shared(node)
        if size != self.length:
            raise unclear(node, f"scan {size} entries, which are not the tokens of a shard")
        gathered = self._at(node, tuple(KEY if each == dim else ZERO for each in range(-rank(node), 0)))
        if not self.ranks.is_balanced:
            return gathered
        return self.call(torch.index_select, gathered, dim, self.call(torch.argsort, self._positions(node, KEY)))

    def _is_long(self, size: sympy.Expr) -> bool:
        return size != 1 and size - self.length in (-1, 0, 1)

    def _shifted(self, node: fx.Node, dim: int) -> fx.Node:
        """The first token, the last, or all but those."""
        whole, size, more = shape(first(node))[dim], shape(node)[dim], self.length * (self.ranks.size - 1)
        start = views.from_start(arg(node, 2, "start") or 0, whole)
        if arg(node, 4, "step", 1) != 1 or not (self._is_long(size) or (size == 1 and start in (0, whole - 1))):
            raise unclear(node, "read a slice of this rank's part of the sequence")
        start, size = (start, size + more) if size != 1 else (ZERO if start == 0 else whole - 1 + more, size)
        return self.call(torch.narrow, self._in_order(first(node), dim), dim, self.size(start), self.size(size))


def _is_along(node: fx.Node, dim: int) -> bool:
    return bool(arg(node, 1, "dim", 0) % rank(node) == dim % rank(node))


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or pointwise.is_pointwise(node) or packet(node) in (aten.detach, aten._to_copy)


def _is_product(node: fx.Node) -> bool:
    """Also the view that parts the batch from the tokens after a linear layer."""
    is_its_view = packet(node) in views.RESHAPES and origin(first(node)) is origin(node)
    return packet(node) in PRODUCTS or (is_its_view and packet(first(node)) in PRODUCTS)


def _lookups(node: fx.Node) -> dict[int, fx.Node] | None:
    """If it reads its first operand by integers along adjacent dimensions: the tensors of those, by dimension."""
    if packet(node) is aten.embedding:
        return {0: arg(node, 1)}
    if packet(node) is aten.index_select:
        return {arg(node, 1) % rank(node): arg(node, 2)}
    if packet(node) is not aten.index:
        return None
    given = {dim: each for dim, each in enumerate(arg(node, 1)) if each is not None}
    are_plain = all(value(each).dtype in (torch.int32, torch.int64) for each in given.values())
    return given if are_plain and len(set(given.values())) == max(given) - min(given) + 1 else None


def _is_arange(node: fx.Node) -> bool:
    """Whether it counts from 0 in ones, in any shape."""
    keeping = (*views.RESHAPES, aten.slice, aten.detach, aten._to_copy)
    while (packet(node) in keeping and views.keeps_all(node)) or (packet(node) is aten.add and arg(node, 1) == 0):
        node = first(node)
    return packet(node) is aten.arange and (len(node.args) == 1 or (arg(node, 0), arg(node, 2, "step", 1)) == (0, 1))
