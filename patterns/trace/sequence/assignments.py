"""Traces an assignment to a slice of sharded scores as a `where` over all of them, by position in the whole tensor.

A slice lies across the shards, and has another size on each rank. DTensor cuts it from a gathered copy, to which a
write is lost. Here a slice is as large as the shard, and holds its numbers in their places, so all ranks trace alike.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import opaque, value
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.sequence.by_hand import ScoreCalls
from inductor_ext.patterns.trace.sequence.calls import calls_on_scores
from inductor_ext.patterns.trace.sequence.moves import Rehearsal, communicates, invoke
from inductor_ext.patterns.trace.sequence.slices import (
    RESHAPES,
    Cut,
    assigning_calls,
    cuts_of,
    is_in_place,
    returns_its_operand,
)
from inductor_ext.patterns.trace.symints import surely, typical

# Pointwise operators whose gradients do not depend on their operands, and those that lack the tag.
_LINEAR = {"add", "sub", "masked_fill", "where", "copy", "fill", "zero", "clone", "to_copy", "scalar_tensor", "device"}
_ADVICE = "select the entries by their positions, with `torch.where`"


@dataclass(frozen=True)
class _Slice:
    """A slice of `whole`, or what is made from it entry by entry."""

    whole: Any
    cuts: tuple[Cut, ...]
    shape: tuple[Any, ...] = ()  # as it was cut
    reshaped_at: int | None = None  # the count of writes then, as it may or may not have been copied


class Assignments:
    """Those on DTensors. With the `shard_length` of `context_parallel`, also those on plain tensors."""

    def __init__(self, graph: fx.Graph, score_calls: ScoreCalls, shard_length: int | None) -> None:
        self.score_calls, self.mover, self.env = score_calls, score_calls.mover, score_calls.env
        self.recorder, self.aten_graph, self.shard_length = self.mover.recorder, self.mover.aten_graph, shard_length
        scores = score_calls.inner if shard_length is None else calls_on_scores(graph, on_plain_tensors=True)[0]
        self._assigning = assigning_calls(graph, scores)
        self._slices: dict[fx.Node, _Slice] = {}

    def takes(self, call: fx.Node) -> bool:
        if not self._slices.keys().isdisjoint(call.all_input_nodes):
            return True
        if call not in self._assigning:
            return False
        source = call.all_input_nodes[0]
        if not isinstance(whole := self.env[source], Tensor):
            return False
        cuts = self._cuts(call)
        if not dtensor.is_dtensor(whole):
            return self.shard_length is not None and bool(cuts)
        if cuts is None:
            return communicates(call, self.env)
        sharded = {getattr(each, "dim", None) for each in dtensor.placements(whole)}
        is_moved = dtensor.placements(whole) != dtensor.placements(source.meta["example_value"])
        return is_moved or any(cut.dim in sharded for cut in cuts)

    def call(self, call: fx.Node) -> Any:
        """Raises a `Decline` if the call cannot be traced so. A site on these scores is then declined for it."""
        slices = [self._slices[each] for each in call.all_input_nodes if each in self._slices]
        try:
            result = self._call(call, slices)
        except Decline as problem:
            for whole in [each.whole for each in slices] or [self.env[call.all_input_nodes[0]]]:
                self._object(whole, problem)
            raise
        self.score_calls.replaced.add(call)
        self.aten_graph.superseded.add(call)
        return result

    def _object(self, whole: Tensor, problem: Decline) -> None:
        scores, risk = dtensor.local(whole), "; DTensor itself may lose that write" if dtensor.is_dtensor(whole) else ""
        write = self.aten_graph.add(opaque, [self.recorder.read(scores)], {}, self.recorder.origin, None)
        self.aten_graph.objections[write] = Decline(problem.reason + risk, write, problem.advice)
        self.recorder.note_write(scores, write)

    def _cuts(self, call: fx.Node) -> tuple[Cut, ...] | None:
        if call_name(call) not in ("getitem", "setitem"):
            return None
        return cuts_of(fx.node.map_arg(call.args[1], self.env.__getitem__), self.env[call.all_input_nodes[0]].dim())

    def _call(self, call: fx.Node, slices: list[_Slice]) -> Any:
        name, source = call_name(call), call.all_input_nodes[0]
        if any(self._is_stale(each) for each in call.all_input_nodes if each in self._slices):
            raise _unsupported(call)
        if source in self._slices and name in RESHAPES and call.meta["example_value"].dtype == self.env[source].dtype:
            self._slices[call] = replace(self._slices[source], reshaped_at=self._writes(source))
            return self.env[source]
        if source in self._slices and returns_its_operand(call) and not is_in_place(call):
            self._slices[call] = self._slices[source]
            return self.env[source]
        if source in self._slices or call not in self._assigning:
            return self._pointwise(call, slices)
        if (cuts := self._cuts(call)) is None:
            raise _unsupported(call)
        part = _Slice(self.env[source], cuts)
        if dtensor.is_dtensor(part.whole):
            dtensor.require_consecutive(part.whole)
        if name == "getitem":
            self._slices[call] = replace(part, shape=tuple(call.meta["example_value"].shape))
            return part.whole
        assigned = call.args[2]
        if slices and not (_is_same(slices[0], part) and _fits(assigned, slices[0].shape)):
            raise _unsupported(call)
        self._write(part.whole, part, self._operand(assigned, part) if isinstance(assigned, fx.Node) else assigned)
        return None

    def _writes(self, source: fx.Node) -> int:
        storage = value(self.recorder.read(dtensor.local(self.env[source]))).storage
        return len(self.aten_graph.writes.get(storage, ()))

    def _is_stale(self, source: fx.Node) -> bool:
        return self._slices[source].reshaped_at not in (None, self._writes(source))

    def _pointwise(self, call: fx.Node, slices: list[_Slice]) -> Any:
        part, example, target = slices[0], call.meta.get("example_value"), call.all_input_nodes[0]
        own = [each for each in call.all_input_nodes if each in self._slices]
        if not isinstance(example, Tensor) or not all(_fits(each, example.shape) for each in own):
            raise _unsupported(call)
        writes = is_in_place(call)
        if not all(_is_same(each, part) for each in slices) or (writes and not self._is_writable(target)):
            raise _unsupported(call)
        inputs = {each: self._operand(each, part, example.shape) for each in call.all_input_nodes}
        operators = _operators(call, inputs)
        others = [op for op in operators if op.overloadpacket.__name__.strip("_") not in _LINEAR]
        if any(torch.Tag.pointwise not in op.tags or (op._schema.is_mutable and not writes) for op in others):
            raise _unsupported(call)
        with self.recorder:
            for each in own:
                # An infinity beside the slice would make a NaN of a factor's gradient.
                inputs[each] = torch.where(self._inside(part), inputs[each], 1) if others else inputs[each].clone()
            result = invoke(call, inputs)
        if writes:
            self._write(self.env[target], part, result)
            self._slices[call] = part
            return self.env[target]
        self._slices[call] = replace(part, reshaped_at=None)
        return dtensor.placed_like(part.whole, result)

    def _is_writable(self, target: fx.Node) -> bool:
        return target in self._slices and self._slices[target].reshaped_at is None

    def _write(self, target: Any, part: _Slice, new: Any) -> None:
        old = dtensor.local(target)
        with self.recorder:
            if isinstance(new, Tensor):
                old.copy_(torch.where(self._inside(part), new.to(old.device, old.dtype), old))
            else:
                old.masked_fill_(self._inside(part), new)

    def _positions(self, part: _Slice, dim: int, bound: Any = None) -> Tensor:
        """Those of this rank's entries. They count from the end if the bound does."""
        shard, start = dtensor.local(part.whole), dtensor.first_position(part.whole, dim)
        start = start - part.whole.shape[dim] if bound is not None and surely(bound < 0) else start
        return torch.arange(start, start + shard.shape[dim], device=shard.device)

    def _inside(self, part: _Slice) -> Tensor:
        inside = torch.ones((), dtype=torch.bool, device=part.whole.device)
        for cut in part.cuts:
            for bound, compare in ((cut.start, torch.ge), (cut.end, torch.lt)):
                if bound is not None:
                    holds = compare(self._positions(part, cut.dim, bound), bound)
                    inside = inside & holds.view(*holds.shape, *[1] * (part.whole.dim() - cut.dim - 1))
        return inside

    def _operand(self, source: fx.Node, part: _Slice, shape: Any = None) -> Any:
        """For a call whose result has this shape: a slice, or a bias with its entries in the places of the slice's."""
        if source in self._slices or not isinstance(self.env[source], Tensor):
            return dtensor.local(self.env[source])
        axes = range(len(dtensor.placements(self.env[source])))
        bias, rank = dtensor.local(self.mover.gathered(source, axes)), part.whole.dim()
        if not bias.dim():
            return bias
        cuts = {cut.dim: cut for cut in part.cuts}
        kept = [dim for dim in range(rank) if not (dim in cuts and cuts[dim].drops)]
        with self.recorder:
            if shape is not None and not _is_equal(shape, part.shape):
                bias = bias.expand(shape).reshape(part.shape)
            sizes = dict(zip(reversed(kept), reversed(bias.shape), strict=False))
            bias = bias.reshape([sizes.get(dim, 1) for dim in range(rank)])
            for dim in (dim for dim in range(rank) if not surely(bias.shape[dim] == 1)):
                if dim in cuts:
                    bias = bias.index_select(dim, self._places(part, cuts[dim], bias.shape[dim]))
                elif not surely(dtensor.local(part.whole).shape[dim] == part.whole.shape[dim]):
                    bias = bias.index_select(dim, self._positions(part, dim))
        return bias

    def _places(self, part: _Slice, cut: Cut, length: Any) -> Tensor:
        """Where this rank's entries lie in the slice. For those beside it, any place will do."""
        size = part.whole.shape[cut.dim]
        if not dtensor.is_dtensor(part.whole) and typical(size) == self.shard_length:
            raise Decline("the bias that is assigned to a slice of its scores has entries for one shard's slice")
        if surely(length == 0):
            raise Decline("an empty slice of its scores is assigned to", advice=_ADVICE)
        start = 0 if cut.start is None else cut.start
        start = torch.sym_max(start + size, 0) if surely(start < 0) else start
        return (self._positions(part, cut.dim) - start).clamp(0, length - 1)


def _operators(call: fx.Node, inputs: dict[fx.Node, Any]) -> set[Any]:
    try:
        with Rehearsal() as rehearsal:
            invoke(call, inputs)
    except Exception as error:
        raise _unsupported(call) from error
    return rehearsal.operators


def _is_equal(sizes: Any, others: Any) -> bool:
    return len(sizes) == len(others) and all(surely(a == b) for a, b in zip(sizes, others, strict=True))


def _fits(source: Any, shape: Any) -> bool:
    return _is_equal(source.meta["example_value"].shape, shape)


def _is_same(one: _Slice, other: _Slice) -> bool:
    return one.whole is other.whole and [cut.key for cut in one.cuts] == [cut.key for cut in other.cuts]


def _unsupported(call: fx.Node) -> Decline:
    reason = f"`{call_name(call)}` is part of an assignment across the shards of its scores, and has no rule there"
    return Decline(reason, advice=_ADVICE)
