"""The readers of a family that keep their meaning and their shape when its rows get the keys of all ranks.

A reduction of whole rows has a number for each of this rank's queries. A sum over the queries has one for each key,
which the key's rank gets once all have added their part.
"""

from __future__ import annotations

import torch
from torch import fx

from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.matmuls import between
from inductor_ext.patterns.readers.dims import is_copy, reduced_dims
from inductor_ext.patterns.readers.sums import is_sum
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace.axes import ZERO, Index
from inductor_ext.patterns.trace.graph import first, packet, rank, shape

aten = torch.ops.aten

_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.max, aten.logsumexp)
_COPIES = (aten._to_copy, aten.detach, aten.clone, aten.alias)  # which name no sizes


def _is_served_by(site: MatchedSite, stand_in: fx.Node) -> bool:
    results = (site.statistics.lse, site.statistics.top) if site.statistics else ()
    return any(between(each, stand_in) for each in (*results, *([site.probe.sums] if site.probe else ())))


def _after(node: fx.Node, dim: int | None) -> int | None:
    """Where a dimension of its operand lies in a sum or a copy, if it is left."""
    dims = reduced_dims(node) if is_sum(node) else ()
    if dim is None or dim in dims:
        return None
    return dim if rank(node) == rank(first(node)) else dim - sum(each < dim for each in dims)


def _kept(node: fx.Node) -> Decline:
    return Decline("its weights are kept or read for single pairs, and have room only for this rank's keys", node)


class RowReductions:
    """The readers that a group's first site does not serve alone. Raises a `Decline` if one is of another kind."""

    def __init__(self, sites: list[MatchedSite]) -> None:
        self._site, *others = sites
        if self._site.probe is not None:
            raise Decline("its weights are read, and meet no values", self._site.chain[0])
        self._keys, self._queries = self._site.directions
        self.readers: list[fx.Node] = []
        self.by_key: dict[fx.Node, int] = {}  # those that sum over the queries, with the dimension of their keys
        self.matrices: set[fx.Node] = set()  # sums over heads or the batch, on the way to a reader
        self.stand_ins: list[tuple[fx.Node, fx.Node]] = []  # the site's, for the readers as they are taken here
        for reader, stand_in in self._site.stand_ins:
            is_served = any(_is_served_by(each, stand_in) for each in others)
            ends = self._ends(reader) if is_served else [reader]
            self.readers += ends if is_served else ()
            self.stand_ins += [(each, stand_in) for each in ends]
        self.path = {node for reader in self.readers for node in between(self._site.chain[0], reader)}

    def index(self, node: fx.Node) -> Index | None:
        """Where the query and the key lie in it, if each has a dimension to itself."""
        dims = self._queries.get(node), self._keys.get(node)
        if node in self.matrices or any(dim is None or shape(node)[dim] != self._site.space.keys for dim in dims):
            return None
        places = dict(zip(dims, (QUERY, KEY), strict=True))
        return tuple(places.get(dim, ZERO) for dim in range(rank(node)))

    def _ends(self, reader: fx.Node) -> list[fx.Node]:
        if not (is_sum(reader) and first(reader) in self._keys):
            self._require_whole_rows(reader, between(self._site.chain[0], reader))
            return [reader]
        self._require_matrix(first(reader), reader)
        return self._sums_from(reader, self._queries[first(reader)], self._keys[first(reader)])

    def _sums_from(self, node: fx.Node, *dims: int) -> list[fx.Node]:
        """The sums at which the queries or the keys are gone, as in `weights.mean(1).sum(-2)`."""
        queries, keys = (_after(node, dim) for dim in dims)
        if queries is None or keys is None:
            self.by_key |= {} if keys is None else {node: keys}
            return [node]
        if not all(is_sum(user) or (packet(user) in _COPIES and is_copy(user)) for user in node.users):
            raise _kept(node)
        self.matrices.add(node)
        return [end for user in node.users for end in self._sums_from(user, queries, keys)]

    def _require_matrix(self, terms: fx.Node, reduction: fx.Node) -> None:
        if self.index(terms) is None:
            raise Decline("its scores or weights are cut or rearranged before they are reduced", reduction)

    def _require_whole_rows(self, node: fx.Node, path: set[fx.Node]) -> None:
        for terms in path.intersection(node.all_input_nodes):
            if terms not in self._keys:
                self._require_whole_rows(terms, path)
            elif packet(node) not in _REDUCTIONS or self._keys[terms] not in reduced_dims(node):
                raise _kept(node)
            else:
                self._require_matrix(terms, node)
