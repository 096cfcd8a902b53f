"""Records the ATen operations that run on fake tensors into an `AtenGraph`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.compat.torch import tensors_in
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    StorageWrite,
    Value,
    info,
    is_tensor,
    opaque,
    python_number,
    time,
    value,
)
from inductor_ext.patterns.trace.symints import surely

aten = torch.ops.aten

# These read only their argument's shape and type, so they are no use of it. Each gives the value filled in.
_FILLS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_, aten.zero), lambda args: 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda args: 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.fill_, aten.fill), operator.itemgetter(1)),
    aten.new_full: operator.itemgetter(2),
    aten.scalar_tensor: operator.itemgetter(0),
}
_UNFILLED = (aten.empty_like, aten.new_empty)
_RANDOM = (aten.rand_like, aten.randn_like)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
_ADDING_PRODUCTS = (aten.baddbmm, aten.addmm)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _pure_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, if there is one with the same arguments."""
    own = op.overloadpacket.__name__
    twin = getattr(aten, own.replace("__i", "__", 1) if own.startswith("__i") else own.removesuffix("_"), None)
    found = getattr(twin, op._overloadname or "default", None)
    if found is None or found._schema.is_mutable:
        return None
    return found if [a.name for a in found._schema.arguments] == [a.name for a in op._schema.arguments] else None


class Recorder(TorchDispatchMode):
    """The dispatch mode that adds a node for each operation.

    Its tensors never require gradients: which values would is worked out here.
    """

    def __init__(self, aten_graph: AtenGraph) -> None:
        super().__init__()
        self.aten_graph = aten_graph
        self.origin: Any = None  # the Dynamo node being run
        self.grad_enabled = True  # at that node: a library call may turn gradients off inside, and supply its own
        self.numbers: dict[Any, fx.Node] = {}  # Dynamo nodes of symbolic floats, by expression
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._storages: dict[int, int] = {}
        self._detached: set[int] = set()  # storages with an alias that is outside their autograd graph
        self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def bind(self, tensor: Tensor, target: Any, args: Any, kwargs: Any = None, storage: int | None = None) -> fx.Node:
        """Make `tensor` stand for the result of a new node."""
        own = storage_id(tensor)
        storage = self._storages.setdefault(own, own if storage is None else storage)
        known = Value(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device, False, storage)
        node = self.aten_graph.add(target, args, kwargs or {}, self.origin, known)
        if target is aten.detach.default:
            self._detached.add(storage)
        flows = (tensor.is_floating_point() or tensor.is_complex()) and target is not aten.detach.default
        known.requires_grad = flows and any(map(_requires_grad, node.all_input_nodes))
        self._nodes[id(tensor)] = (tensor, node)
        return node

    def read(self, tensor: Tensor) -> fx.Node:
        """The node for the tensor's present contents."""
        if id(tensor) not in self._nodes:
            return self._bind_literal(tensor)
        node = self._nodes[id(tensor)][1]
        writes = self.aten_graph.writes.get(value(node).storage)
        if not writes or time(writes[-1].node) <= time(node):
            return node
        written = writes[-1].node
        # Inputs that share a buffer have one `Value.storage`, and a fake storage each.
        same_elements = info(written).filled_storage == storage_id(tensor) and _fills_storage(tensor)
        other_graph = value(node).storage in self._detached and (_requires_grad(node) or _requires_grad(written))
        if same_elements and not other_graph:
            fresh = self.bind(tensor, aten.view.default, (written, list(tensor.shape)))
        else:
            fresh = self.bind(tensor, opaque, (node, *(w.node for w in writes if time(w.node) > time(node))))
        value(fresh).visible = value(node).visible
        return fresh

    def operand(self, tensor: Tensor) -> fx.Node:
        """As `read`, for an operation that may be running without gradients."""
        node = self.read(tensor)
        if self.grad_enabled or not value(node).requires_grad:
            return node
        detached = info(node).detached
        if detached is None:
            self._detached.add(value(node).storage)
            known = replace(value(node), requires_grad=False, visible=None)
            detached = info(node).detached = self.aten_graph.add(aten.detach.default, (node,), {}, self.origin, known)
        return detached

    def note_write(self, tensor: Tensor, node: fx.Node, reshapes: bool = False) -> None:
        storage = value(self._nodes[id(tensor)][1]).storage
        self.aten_graph.writes[storage].append(StorageWrite(node, self.origin, self.grad_enabled, reshapes))

    def _bind_literal(self, tensor: Tensor) -> fx.Node:
        """A tensor made from Python numbers, as by `torch.tensor(-1e9)`."""
        data = getattr(tensor, "constant", tensor)
        node = self.bind(tensor, opaque, ())
        if data is not None and data.numel() == 1 and data.device.type == "cpu":
            with torch.utils._python_dispatch._disable_current_modes():
                value(node).constant = data.item()
        return node

    def _lift(self, literal: Tensor) -> Tensor:
        constant, result = value(self.read(literal)).constant, aten.lift_fresh.default(literal)
        if constant is None and type(literal) is Tensor and literal.dtype == torch.int64:
            # Indices that are given as a list are in no Dynamo node, so a site that needs them makes them again.
            with torch.utils._python_dispatch._disable_current_modes():
                numbers = literal.tolist()
            self.bind(result, torch.tensor, (numbers,), {"dtype": result.dtype, "device": result.device})
        else:
            value(self.bind(result, opaque, ())).constant = constant
        return result  # type: ignore[no-any-return]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dtensor.is_dtensor_type, types)):
            return NotImplemented  # DTensor comes back with the operations on this rank's shards
        if self._paused or op.namespace == "prim":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return self._lift(args[0])
        if op in _RESPELLED:
            with self:
                if (respelled := _RESPELLED[op](*args, **kwargs)) is not None:
                    return respelled
        nodes, keywords = tree_map_only(Tensor, self.operand, (args, kwargs))
        result = op(*args, **kwargs)
        if op.namespace in dtensor.COLLECTIVES:
            self.aten_graph.exchanging.add(self.origin)
            for part in tree_leaves(result):
                if isinstance(part, Tensor):
                    self.bind(part, opaque, tree_leaves((nodes, keywords)))
        elif op._schema.is_mutable:
            self._record_write(op, args, kwargs, nodes, keywords, result)
        elif isinstance(result, Tensor):
            self._record(op, nodes, keywords, result)
        elif op.overloadpacket in (aten.split, aten.split_with_sizes, aten.chunk, aten.unbind):
            self._record_parts(op, nodes, keywords, result)
        elif isinstance(result, (tuple, list)):
            whole = self.aten_graph.add(op, nodes, keywords, self.origin, None)
            for position, part in enumerate(result):
                if isinstance(part, Tensor):
                    self.bind(part, operator.getitem, (whole, position))
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Tensor) -> fx.Node:
        kind, where = op.overloadpacket, {"dtype": result.dtype, "device": result.device}
        if kind in _FILLS and not is_tensor(fill := _FILLS[kind](args)):
            return self.bind(result, aten.full.default, (list(result.shape), fill), where)
        if kind in _UNFILLED:
            return self.bind(result, aten.empty.memory_format, (list(result.shape),), where)
        if kind is aten.nan_to_num and result.is_floating_point():
            limit, given = torch.finfo(result.dtype).max, (*args[1:], None, None, None)
            args = (
                args[0],
                *(usual if x is None else x for x, usual in zip(given, (0.0, limit, -limit), strict=False)),
            )
        if kind in _RANDOM:
            return self.bind(result, opaque, ())
        if kind in _ARITHMETIC and isinstance(args[1], torch.SymFloat) and args[1].node.expr in self.numbers:
            args = (args[0], self._number(args[1], result.device), *args[2:])
        if kind in _ADDING_PRODUCTS and kwargs.get("beta", 1) == 0 and not value(args[0]).requires_grad:
            # The addend is ignored, NaNs and all, and is often uninitialised memory.
            zero = Value((), (), result.dtype, result.device, False, -self.aten_graph.count)
            args = (self.aten_graph.add(aten.full.default, ([], 0), where, self.origin, zero), *args[1:])
        return self.bind(result, op, args, kwargs)

    def _record_parts(self, op: Any, args: Any, kwargs: Any, parts: list[Tensor]) -> None:
        """Records a `split` or `unbind` as one slice for each part, so that the rules for slices apply."""
        unbinds, start = op.overloadpacket is aten.unbind, 0
        position = 1 if unbinds else 2
        dim = args[position] if position < len(args) else kwargs.get("dim", 0)
        for number, part in enumerate(parts):
            if unbinds:
                self.bind(part, aten.select.int, (args[0], dim, number))
            else:
                self.bind(part, aten.slice.Tensor, (args[0], dim, start, start := start + part.shape[dim]))

    def _number(self, number: torch.SymFloat, device: torch.device) -> fx.Node:
        known = Value((), (), torch.float32, device, False, -self.aten_graph.count, number=number)
        node = self.aten_graph.add(python_number, (), {}, self.origin, known)
        info(node).dynamo_number = self.numbers[number.node.expr]
        return node

    def _record_write(self, op: Any, args: Any, kwargs: Any, nodes: Any, keywords: Any, result: Any) -> None:
        given = {**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs}
        targets = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        written = tensors_in(targets)
        twin = _pure_twin(op) if len(written) == 1 and written[0] is result else None
        reshapes = torch.Tag.inplace_view in op.tags
        for tensor in written:
            before = self._nodes[id(tensor)][1]
            # Without gradients, a write changes the contents but leaves the tensor's place in the autograd graph.
            hidden = value(before).requires_grad and not self.grad_enabled
            if twin is None or hidden:
                node = self.bind(tensor, opaque, (before, *tree_leaves((nodes, keywords))))
            else:
                node = self._record(twin, nodes, keywords, tensor)
            value(node).visible = value(before).visible
            info(node).filled_storage = storage_id(tensor) if not reshapes and _fills_storage(tensor) else None
            info(node).in_place = True
            self.note_write(tensor, node, reshapes)


def _as_masked_fill(target: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    """`target[:, mask] = number` as a `masked_fill_`."""
    *skipped, mask = indices
    only_mask = all(each is None for each in skipped) and mask is not None and mask.dtype == torch.bool
    if not only_mask or mask.device != target.device or values.dim() or accumulate:
        return None
    trailing = target.dim() - len(skipped) - mask.dim()
    return aten.masked_fill_.Tensor(target, aten.view.default(mask, [*mask.shape, *[1] * trailing]), values)


def _as_assignment(target: Tensor, value: Any = 0) -> Any:
    """Filling a part of a tensor with a number, in the way of `part[...] = value`, which shows where the part lies."""
    if not target._is_view() or _fills_storage(target) or not isinstance(value, (int, float)):
        return None
    return aten.fill_.Tensor(target, aten.full.default([], value, dtype=target.dtype, device=target.device))


def _as_join(source: Tensor, pad: list[Any], value: Any = 0) -> Any:
    """Padding by one column, as for a sink, as a `cat`."""
    if not all(isinstance(each, int) for each in pad) or list(pad) not in ([0, 1], [1, 0]):
        return None
    column = aten.full.default([*source.shape[:-1], 1], value, dtype=source.dtype, device=source.device)
    return aten.cat.default([column, source] if pad[0] else [source, column], -1)


# Special cases that are recorded as operators with rules. None leaves the call as it is.
_RESPELLED: dict[Any, Callable[..., Any]] = {
    aten.index_put_.default: _as_masked_fill,
    **dict.fromkeys((aten.fill_.Scalar, aten.zero_.default), _as_assignment),
    aten.constant_pad_nd.default: _as_join,
    aten.log_sigmoid_forward.default: lambda x: (aten.neg(aten.softplus(aten.neg(x))), aten.new_empty(x, [0])),
}


def _requires_grad(node: fx.Node) -> bool:
    return value(node).requires_grad if is_tensor(node) else any(map(_requires_grad, node.all_input_nodes))


def _fills_storage(tensor: Tensor) -> bool:
    """Whether the tensor is its whole storage, in order. Two such tensors are reshapes of each other."""
    expected: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (surely(size == 1) or surely(stride == expected)):
            return False
        expected = expected * size
    return surely(expected * tensor.element_size() == tensor.untyped_storage().nbytes())
