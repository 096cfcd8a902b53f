"""The readers of a family that keep their meaning and their shape when its rows get the keys of all ranks."""

from __future__ import annotations

import torch
from torch import fx

from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.matmuls import between
from inductor_ext.patterns.readers.dims import reduced_dims
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace.axes import ZERO, Index
from inductor_ext.patterns.trace.graph import packet, rank, shape

aten = torch.ops.aten

_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.max, aten.logsumexp)


def _is_served_by(site: MatchedSite, stand_in: fx.Node) -> bool:
    results = (site.statistics.lse, site.statistics.top) if site.statistics else ()
    return any(between(each, stand_in) for each in (*results, *([site.probe.sums] if site.probe else ())))


class RowReductions:
    """The readers that a group's first site does not serve alone. Raises a `Decline` if one is of another kind."""

    def __init__(self, sites: list[MatchedSite]) -> None:
        self._site, *others = sites
        if self._site.probe is not None:
            raise Decline("its weights are read, and meet no values", self._site.chain[0])
        pairs = self._site.stand_ins
        self.readers = [reader for reader, stand_in in pairs if any(_is_served_by(each, stand_in) for each in others)]
        self.path = {node for reader in self.readers for node in between(self._site.chain[0], reader)}
        self._keys, self._queries = self._site.directions
        for reader in self.readers:
            self._require_whole_rows(reader)

    def index(self, node: fx.Node) -> Index | None:
        """Where the query and the key lie in it, if each has a dimension to itself."""
        dims = self._queries.get(node), self._keys.get(node)
        if any(dim is None or shape(node)[dim] != self._site.space.keys for dim in dims):
            return None
        places = dict(zip(dims, (QUERY, KEY), strict=True))
        return tuple(places.get(dim, ZERO) for dim in range(rank(node)))

    def _require_whole_rows(self, node: fx.Node) -> None:
        for terms in self.path.intersection(node.all_input_nodes):
            if terms not in self._keys:
                self._require_whole_rows(terms)
            elif packet(node) not in _REDUCTIONS or self._keys[terms] not in reduced_dims(node):
                raise Decline("what is read of its weights has entries for single keys", node)
            elif self.index(terms) is None:
                raise Decline("its scores or weights are cut or rearranged before they are reduced", node)
