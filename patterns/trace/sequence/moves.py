"""Moves DTensors between ranks in the trace. Each move is one node, which a site reads as a tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_ext.compat import collectives
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import info, opaque, value
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.recorder import Recorder
from inductor_ext.patterns.trace.symints import typical

# Calls that cost little and can be made again on gathered inputs, unless they write in place.
_CHEAP = {
    *("getattr", "getitem", "transpose", "permute", "movedim", "view", "reshape", "flatten", "unflatten", "contiguous"),
    *("unsqueeze", "squeeze", "expand", "repeat", "repeat_interleave", "to", "float", "bool"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert", "logical_and", "logical_or", "logical_not"),
    *("add", "sub", "mul", "truediv", "neg", "abs", "where", "masked_fill"),
}
_MAX_DEPTH = 10


class Rehearsal(TorchDispatchMode):
    """Notes the operators that calls on DTensors run, outside the trace."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(op)
        return NotImplemented if any(map(dtensor.is_dtensor_type, types)) else op(*args, **kwargs or {})

    @property
    def has_collectives(self) -> bool:
        return any(op.namespace in dtensor.COLLECTIVES for op in self.operators)


def invoke(call: fx.Node, inputs: dict[fx.Node, Any]) -> Any:
    args: Any = fx.node.map_arg(call.args, inputs.__getitem__)
    kwargs: Any = fx.node.map_arg(call.kwargs, inputs.__getitem__)
    if call.op != "call_method":
        return call.target(*args, **kwargs)  # type: ignore[operator]
    # A gathered tensor has other strides than the one that the model views.
    is_view = call.target == "view" and not isinstance(args[-1], torch.dtype) and not kwargs
    return getattr(args[0], "reshape" if is_view else str(call.target))(*args[1:], **kwargs)


def rehearse(call: fx.Node, inputs: dict[fx.Node, Any]) -> Any:
    """The call's result, or None if ranks would communicate or DTensor cannot make the call."""
    try:
        with Rehearsal() as rehearsal:
            result = invoke(call, inputs)
    except Exception:
        return None
    return None if rehearsal.has_collectives else result


def communicates(call: fx.Node, inputs: dict[fx.Node, Any]) -> bool:
    with Rehearsal() as rehearsal, contextlib.suppress(Exception):
        invoke(call, inputs)
    return rehearsal.has_collectives


def _sharded_along(tensor: Any, axes: Collection[int]) -> list[int]:
    return [axis for axis, each in enumerate(dtensor.placements(tensor)) if axis in axes and not each.is_replicate()]


class Mover:
    """`env` has the tracer's value of each Dynamo node. An axis is a dimension of the mesh."""

    def __init__(self, recorder: Recorder, env: dict[fx.Node, Any]) -> None:
        self.recorder, self.aten_graph, self.env = recorder, recorder.aten_graph, env
        self._made: dict[Any, Tensor] = {}  # so that layers share a gathered mask

    def _record(self, target: Callable[..., Tensor], shard: Tensor, *args: Any) -> Tensor:
        key = target, self.recorder.operand(shard), args
        if key not in self._made:
            self._made[key] = target(shard, *args)
            known = info(self.recorder.bind(self._made[key], target, (key[1], *args)))
            known.must_materialize = known.crosses_ranks = True
        return self._made[key]

    def moved(self, tensor: Any, wanted: Sequence[Any], axes: Collection[int]) -> Any:
        """The DTensor, placed as `wanted` along those of the axes where it is sharded."""
        for axis in reversed(_sharded_along(tensor, axes)):
            mesh, before, after = tensor.device_mesh, tensor.placements[axis], wanted[axis]
            if before == after:
                continue
            placed = (*tensor.placements[:axis], after, *tensor.placements[axis + 1 :])
            inner = {getattr(each, "dim", None) for each in placed[axis + 1 :]} - {None}
            if (dim := dtensor.shard_dim(before)) is None or inner & {dim, dtensor.shard_dim(after)}:
                raise Decline(f"one of its DTensors is placed as {tensor.placements}", advice=dtensor.ADVICE)
            for each in (tensor.placements, placed):
                dtensor.require_even(tensor.shape, mesh, each)
            shard, group = dtensor.local(tensor), (mesh.size(axis), mesh.get_group(axis).group_name)
            if after.is_replicate():
                shard = self._record(collectives.all_gather, shard, dim, mesh.get_local_rank(axis), *group)
            else:
                shard = self._record(collectives.all_to_all, shard, dim, after.dim, *group)
            tensor = dtensor.placed_as(tensor, placed, shard)
        return tensor

    def gathered(self, source: fx.Node, axes: Collection[int], depth: int = _MAX_DEPTH) -> Any:
        """A Dynamo node's value, replicated along the axes. Grouped keys and masks are made from gathered inputs."""
        tensor = self.env[source]
        if not (_sharded_along(tensor, axes) or self.is_made_by_exchange(source, depth)):
            return tensor
        wanted = tuple(dtensor.replicate() if axis in axes else each for axis, each in enumerate(tensor.placements))
        if self._bytes_of_inputs(source, axes, depth) <= _bytes(tensor):
            inputs = {each: self.gathered(each, axes, depth - 1) for each in source.all_input_nodes}
            again = rehearse(source, inputs)
            if dtensor.placements(again) == wanted and again.dtype == tensor.dtype:
                self.aten_graph.superseded.add(source)
                with self.recorder:
                    return invoke(source, inputs)
        return self.moved(tensor, wanted, axes)

    def _bytes_of_inputs(self, source: fx.Node, axes: Collection[int], depth: int) -> float:
        """The least that would be gathered to make the value again."""
        if not (depth and self._can_repeat(source)):
            return torch.inf
        sharded = (each for each in source.all_input_nodes if _sharded_along(self.env[each], axes))
        return sum(min(_bytes(self.env[each]), self._bytes_of_inputs(each, axes, depth - 1)) for each in sharded)

    def _can_repeat(self, source: fx.Node) -> bool:
        graph, inputs = self.aten_graph, source.all_input_nodes
        is_item = any(isinstance(self.env[each], (tuple, list)) for each in inputs)
        if is_item or call_name(source).strip("_") not in _CHEAP:
            return False
        held = [graph.held[each] for each in (source, *inputs) if each in graph.held]
        is_written = any(graph.writes.get(value(each).storage) for each in held)
        is_hooked = any(call_name(user) in ("register_hook", "retain_grad") for user in source.users)
        return not (is_written or is_hooked) and graph.grad_enabled[source] == self.recorder.grad_enabled

    def is_made_by_exchange(self, source: fx.Node, depth: int = _MAX_DEPTH) -> bool:
        """Whether ranks communicate to build it, as they do to compare sharded document ids with each other."""
        if not (depth and dtensor.is_dtensor(self.env[source]) and self._can_repeat(source)):
            return False
        earlier = (self.is_made_by_exchange(each, depth - 1) for each in source.all_input_nodes)
        return source in self.aten_graph.exchanging or any(earlier)

    def as_in_eager(self, result: Any) -> Any:
        """The present call's result, placed and laid out as the rest of the program expects it."""
        call = self.recorder.origin
        example = call.meta["example_value"]
        if (move := dtensor.redistribution(result, example)) is None:
            return result
        try:
            shard = self._record(dtensor.redistributed, dtensor.local(result), *move)
        except Exception:
            self.aten_graph.exchanging.add(call)  # which declines the site
            shard = dtensor.empty_shard(example)
            self.recorder.bind(shard, opaque, (self.recorder.operand(dtensor.local(result)),))
        return dtensor.placed_like(example, shard)


def _bytes(tensor: Tensor) -> int:
    return typical(tensor.numel()) * tensor.dtype.itemsize
