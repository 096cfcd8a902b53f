"""Chooses which inputs of each call of hand-written attention to gather, so that the scores stay on their rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch import fx

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.recorder import storage_id
from inductor_ext.patterns.trace.sequence.calls import calls_on_scores
from inductor_ext.patterns.trace.sequence.moves import Mover, rehearse

Gathers = dict[fx.Node, tuple[int, ...]]  # for each input to gather, the dimensions of the mesh


class ScoreCalls:
    """The calls on the scores in one Dynamo graph."""

    def __init__(self, graph: fx.Graph, mover: Mover) -> None:
        self.mover, self.env = mover, mover.env
        self.inner, self.last = calls_on_scores(graph)
        self.replaced: set[fx.Node] = set()  # inner calls whose shards in the trace need not be the program's

    def inputs(self, call: fx.Node) -> dict[fx.Node, Any] | None:
        """The values to make the call on. None if it is to run as the program has it."""
        if call not in self.inner and call not in self.last:
            return None
        given = {each: self.env[each] for each in call.all_input_nodes}
        follows = bool(self.replaced.intersection(given))
        for gathers in self._ways_to_gather(call):
            try:
                inputs = given | {each: self.mover.gathered(each, axes) for each, axes in gathers.items()}
            except Decline:
                continue
            if self._serves(call, inputs, gathers):
                return inputs if gathers or follows else None
        return given if follows else None

    def pass_on(self, item: fx.Node) -> None:
        """For a node that takes one of a call's several results."""
        if self.replaced.intersection(item.all_input_nodes):
            self.replaced.add(item)

    def _ways_to_gather(self, call: fx.Node) -> Iterator[Gathers]:
        """Those that gather least come first, and of two factors the second is taken for the keys."""
        sides = [each for each in reversed(call.all_input_nodes) if each not in self.inner]
        cuts = [(each, axis) for each in sides for axis in dtensor.shard_axes(self.env[each])]
        scores = [self.env[each] for each in self.replaced.intersection(call.all_input_nodes)]
        rows = {axis for each in scores for axis in dtensor.row_axes(each)}
        # Such a mask would be stored in full, where it can be inlined from its gathered inputs.
        if rows and (built := list(filter(self.mover.is_made_by_exchange, sides))):
            yield dict.fromkeys(built, tuple(sorted(rows)))
        if not cuts:
            return
        for subset in (each for count in range(len(cuts) + 1) for each in itertools.combinations(cuts, count)):
            yield {side: tuple(axis for each, axis in subset if each is side) for side, _ in subset}

    def _serves(self, call: fx.Node, inputs: dict[fx.Node, Any], gathers: Gathers) -> bool:
        result = rehearse(call, inputs)
        if not (gathers and dtensor.is_dtensor(result)):
            return result is not None and not gathers
        # A write into a gathered copy would be lost on the tensor itself.
        if storage_id(dtensor.local(result)) in {storage_id(dtensor.local(inputs[each])) for each in gathers}:
            return False
        dims = {dtensor.shard_dim(result.placements[axis]) for axes in gathers.values() for axis in axes}
        cuts_keys = call in self.inner and result.dim() - 1 in dims
        return None not in dims and not cuts_keys and not any(each.is_partial() for each in result.placements)
