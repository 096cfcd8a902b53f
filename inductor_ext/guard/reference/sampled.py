"""A site's original operations, run for a sample of its rows alone, so that memory stays linear.

Each node is asked for the elements at a position, and asks its operands for theirs. The arithmetic is
done by the original operators with their original arguments: in eager's types, or in float64.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original, run_node
from inductor_ext.guard.reference.indexing import Position, joint_shape
from inductor_ext.guard.reference.rounding import round_if_masked, rounded_product, with_value
from inductor_ext.guard.reference.sized import sized_graph
from inductor_ext.ir import reference
from inductor_ext.ir.reference import Node, Ref

aten = torch.ops.aten
T = TypeVar("T")

_PRODUCTS = {aten.bmm, aten.mm, aten.baddbmm, aten.addmm}
_SOFTMAXES = {aten._softmax, aten._safe_softmax, aten._log_softmax}
_REDUCTIONS = {aten.sum, aten.amax, aten.logsumexp, aten.max, aten.mean, aten.var, aten.linalg_vector_norm}
_NORMS = {aten.native_layer_norm, aten._fused_rms_norm}
# Masks and biases up to this size are computed whole, by the plain operator.
WHOLE_ELEMENTS = 2**16
SCALED_LOGITS = 1100


@dataclass(frozen=True)
class Read:
    """Elements of an input that needs a gradient, as a tensor to differentiate by."""

    input: int
    position: Position
    values: Tensor


@cache
def _is_elementwise(target: Any) -> bool:
    kind = getattr(target, "overloadpacket", None)
    named = (aten._to_copy, aten.masked_fill, aten.rsub, aten.floor_divide, aten.hardtanh, aten.softplus, aten.gelu)
    slopes = (aten.leaky_relu, aten._prelu_kernel, aten.hardswish)
    bitwise = (aten.__and__, aten.__or__, aten.__xor__, aten.__lshift__, aten.__rshift__)
    return torch.Tag.pointwise in getattr(target, "tags", ()) or kind in named + slopes + bitwise


class Reference:
    """One lazy run of the reference graph in eager's types, at the positions that are asked for.

    `wanted` are the inputs to differentiate by. `cleaned` reads zeros for the NaNs and infinities among the keys and
    values.
    """

    def __init__(
        self, original: Original, keep_mask: Tensor | None, wanted: frozenset[int] = frozenset(), cleaned: bool = False
    ) -> None:
        self.original, self.keep_mask, self.wanted = original, keep_mask, wanted
        self._cleaned = set(original.geometry.binding.inputs_of("key", "value")) if cleaned else set()
        self._sized = sized_graph(original.graph, original.geometry.values)
        self.nodes, self.device = self._sized.nodes, original.inputs[0].device
        self.zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=self.device)
        self._flows = [not wanted.isdisjoint(inputs) for inputs in self._sized.inputs]
        self._uses = joint_shape()
        self._shared: dict[Any, Any] = {}
        self._ranges: set[Tensor] = set()  # indices that count through a whole dimension
        self.start(is_float64=False)

    def start(self, is_float64: bool) -> None:
        """Makes what is this run's own."""
        self.is_float64 = is_float64
        self.reads: list[Read] = []
        self.logits: list[Tensor] = []
        self.weights: Tensor | None = None
        self._own: dict[Any, Any] = {}

    def in_float64(self) -> Reference:
        """A second run. What is the same in both is worked out once: indices, masks, and the inputs' elements."""
        wide = copy.copy(self)
        wide.start(is_float64=True)
        return wide

    def forget(self) -> None:
        """Free what only later calls of `at` would use."""
        self._own, self._shared = {}, {}

    def _once(self, ref: Ref, position: Position, function: Callable[..., T], *args: Any) -> T:
        """For both runs. The arguments must follow from the node and the position."""
        if (key := (function, ref.node, *map(id, position))) not in self._shared:
            self._shared[key] = function(*args), position
        found: T = self._shared[key][0]
        return found

    def _known(self, ref: Ref) -> dict[Any, Any]:
        return self._own if self._sized.has_error[ref.node] or self._flows[ref.node] else self._shared

    def shape(self, ref: Ref) -> tuple[int, ...]:
        return self._sized.shapes[ref.node]

    def at(self, ref: Ref, position: Position) -> Tensor:
        """A node's elements at a position, in three dimensions that broadcast to the position's."""
        known, key = self._known(ref), (ref.node, self._uses, *map(id, position))
        if key not in known:
            node = self.nodes[ref.node]
            known[key] = self._rule(ref, node)(ref, node, position), position
            if ref.node == self.original.graph.logits.node:
                self.logits.append(known[key][0])
        found: Tensor = known[key][0]
        return found

    def survey(self, tensors: Sequence[Tensor]) -> Tensor:
        """For `surveyed`. It leaves out the rows with huge maxima, which kernels subtract before they scale."""
        sizes = self.logits[0].detach().amax(2).abs().double()
        peaks = [torch.linalg.vector_norm(each, math.inf, dtype=torch.float64) for each in tensors]
        return torch.stack([torch.where(sizes < SCALED_LOGITS, sizes, 0).max(), *peaks])

    def whole(self, ref: Ref) -> Any:
        known, node = self._known(ref), self.nodes[ref.node]
        if ref.node not in known:
            if node.target is not reference.site_input:
                known[ref.node] = self._apply(node, self.whole)
            elif node.args[0] in self.wanted:
                everywhere = indexing.unravel(self._along(ref, (), math.prod(self.shape(ref)), 2), self.shape(ref))
                known[ref.node] = self._input(ref, node, tuple(everywhere), spread=False).view(self.shape(ref))
            else:
                known[ref.node] = self.original.inputs[node.args[0]]
        return known[ref.node]

    def _rule(self, ref: Ref, node: Node) -> Callable[[Ref, Node, Position], Tensor]:
        if node.target is reference.site_input:
            return self._input
        if not (node.on_path or self._flows[ref.node] or math.prod(self.shape(ref)) > WHOLE_ELEMENTS):
            return self._from_whole
        if ref.node in self._sized.moves:
            return self._move
        kind = getattr(node.target, "overloadpacket", node.target)
        if _is_elementwise(node.target):
            return self._elementwise
        if node.on_path and kind in _PRODUCTS:
            return self._product
        if node.on_path and kind is operator.getitem and self.nodes[node.args[0].node].target.overloadpacket in _NORMS:
            return self._norm
        if node.on_path and (kind in _SOFTMAXES | _REDUCTIONS or kind is operator.getitem):
            return self._along_row
        others: dict[Any, Callable[[Ref, Node, Position], Tensor]] = {
            aten.tril: self._triangle,
            aten.triu: self._triangle,
            aten.full: self._full,
            aten.eye: self._eye,
            aten.cat: self._cat,
            aten.stack: self._stack,
            aten.slice_scatter: self._slice_scatter,
            aten.index: self._index,
            aten.index_select: self._index_select,
            reference.dropout: self._dropout,
        }
        return others.get(kind, self._from_whole)

    def _from_whole(self, ref: Ref, node: Node, position: Position) -> Tensor:
        return indexing.gather(self.whole(ref), position, self.zero)

    def _along(self, ref: Ref, position: Position, size: int, axis: int) -> Tensor:
        index = self._once(ref, position, indexing.along, size, axis, self.device)
        self._ranges.add(index)
        return index

    def _input(self, ref: Ref, node: Node, position: Position, spread: bool = True) -> Tensor:
        values = self._once(ref, position, _elements, self.original.inputs[node.args[0]], position, self.zero)
        if node.args[0] in self._cleaned:
            values = values.nan_to_num(0.0, 0.0, 0.0)
        if node.args[0] in self.wanted:
            shape = joint_shape(*(at.shape for at in position), *[self._uses] * spread)
            values = (values.double() if self.is_float64 else values).expand(shape).requires_grad_()
            self.reads.append(Read(node.args[0], position, values))
        return values

    def _operand(self, ref: Ref, position: Position) -> Tensor:
        own = indexing.broadcast(position, self.shape(ref), self.zero)
        if self._flows[ref.node] and not self.nodes[ref.node].on_path:
            return self._spread(ref, own, joint_shape(*(at.shape for at in position)))
        return self.at(ref, own)

    def _spread(self, ref: Ref, position: Position, shape: torch.Size) -> Tensor:
        """Reads a learned bias or scale once per use, so that the terms of its gradient can be seen apart."""
        before, self._uses = self._uses, joint_shape(self._uses, shape)
        try:
            return self.at(ref, position)
        finally:
            self._uses = before

    def _apply(self, node: Node, operand: Callable[[Ref], Any]) -> Any:
        """The node's own operator. In float64, masks and biases keep eager's values; their gradients are exact."""

        def run(fp64: bool) -> Any:
            if fp64 and node.target is aten._to_copy.default and node.dtype.is_floating_point:
                return operand(node.args[0]).double()
            if node.target is aten.masked_fill.Tensor:  # it wants a 0-d fill, and a learned one is spread out
                tensor, mask, filling = (self._typed(node, ref, operand(ref), fp64) for ref in node.args)
                return torch.where(mask, filling.to(tensor.dtype), tensor)
            return run_node(self.nodes, node, (), lambda ref: self._typed(node, ref, operand(ref), fp64))

        if self.is_float64 and node.on_path:
            return round_if_masked(run(True), node.dtype) if node.rounds_if_masked else run(True)
        result = run(False)
        return with_value(run(True), result) if self.is_float64 and getattr(result, "requires_grad", False) else result

    def _typed(self, node: Node, ref: Ref, tensor: Any, fp64: bool) -> Any:
        """An operand in float64, or such that eager's type rules give eager's type."""
        source = self.nodes[ref.node]
        if not isinstance(tensor, Tensor):
            return tensor
        if self.is_float64 and tensor.is_floating_point():
            tensor = tensor.to(torch.float64 if fp64 else source.dtype)
        if source.shape:
            return tensor
        # A 0-d tensor does not widen the result as one with dimensions would.
        if tensor.numel() == 1:
            return tensor.view(())
        return tensor if fp64 or not node.dtype.is_floating_point else tensor.to(node.dtype)

    def _elementwise(self, ref: Ref, node: Node, position: Position) -> Tensor:
        operands = {source: self._operand(source, position) for source in self._sized.sources[ref.node]}
        result: Tensor = self._apply(node, operands.__getitem__)
        return result if result.dim() else result.view(1, 1, 1)

    def _move(self, ref: Ref, node: Node, position: Position) -> Tensor:
        moves, source = self._sized.moves[ref.node]
        values = self.at(source, self._once(ref, position, indexing.moved, moves, position, self.zero))
        return values.detach() if node.target is aten.detach.default else values

    def _product(self, ref: Ref, node: Node, position: Position) -> Tensor:
        left, right = node.args[-2:]
        batch, down, across, plain = self._once(ref, position, indexing.in_product, position)
        inner = self._along(ref, position, self.shape(left)[-1], 2)

        def factor(which: Ref, outer: Tensor) -> Tensor:
            values = self.at(which, (*batch, *((outer, inner) if which is left else (inner, outer))))
            values = values.double() if self.is_float64 else values
            return _expanded(values, joint_shape(values.shape, outer.shape, inner.shape))

        a, b = (factor(left, down), factor(right, across)) if plain else (factor(right, down), factor(left, across))
        weights_first = plain == self.original.graph.weights_first
        if ref == self.original.graph.product:
            self.weights = a if weights_first else b
        count = max(a.shape[0], b.shape[0])
        a, b = _expanded(a, (count, *a.shape[1:])), _expanded(b, (count, *b.shape[1:])).mT
        if len(node.args) == 2:
            return self._multiply(ref, a, b, weights_first)
        addend, options = self._operand(node.args[0], position).to(a.dtype), dict(node.kwargs)
        result = torch.baddbmm(addend, a, b, **options)
        return round_if_masked(result, node.dtype) if self.is_float64 and node.rounds_if_masked else result

    def _multiply(self, ref: Ref, left: Tensor, right: Tensor, weights_first: bool) -> Tensor:
        return rounded_product(left, right, None if self.is_float64 else self.original.graph.operand_dtype)

    def _whole_rows(self, ref: Ref, source: Ref, dim: int, position: Position) -> tuple[Tensor, int]:
        """The elements along all of one dimension, and the sample's axis that they lie on: the last, if it is free."""
        shape = self.shape(source)
        after = dim + 1 if len(position) == len(shape) else dim  # a reduction may have dropped its dimension
        axis, others = self._once(ref, position, indexing.free_axis, position[:dim] + position[after:])
        values = self.at(source, (*others[:dim], self._along(ref, position, shape[dim], axis), *others[dim:]))
        sizes = (*values.shape[:axis], shape[dim], *values.shape[axis + 1 :])
        return _expanded(values.double() if self.is_float64 else values, sizes), axis

    def _taken(self, rows: Tensor, index: Tensor, axis: int) -> Tensor:
        is_all = index in self._ranges and index.shape[axis] == rows.shape[axis]
        return rows if is_all else torch.take_along_dim(rows, index, axis)

    def _along_row(self, ref: Ref, node: Node, position: Position) -> Tensor:
        """A softmax or a reduction."""
        node = self.nodes[node.args[0].node] if node.target is operator.getitem else node
        (source, *rest), options = node.args, dict(node.kwargs)
        shape, kind = self.shape(source), node.target.overloadpacket
        order = [rest.pop(0)] if kind is aten.linalg_vector_norm else []
        dim = (rest[0][0] if isinstance(rest[0], tuple) else rest[0]) % len(shape)
        values, axis = self._whole_rows(ref, source, dim, position)
        if kind in _SOFTMAXES:
            flags = (() if kind is aten._safe_softmax else (False,)) if self.is_float64 else rest[1:]
            return self._taken(node.target(values, axis, *flags), position[dim], axis)
        options = {**(_without(options, "dtype") if self.is_float64 else options), "keepdim": True}
        result = node.target(values, *order, axis if kind is aten.max else [axis], **options)
        found: Tensor = result[0] if kind is aten.max else result
        return found

    def _norm(self, ref: Ref, node: Node, position: Position) -> Tensor:
        """A layer norm or an RMS norm. Like the operator, it applies the weight and the bias before it rounds."""
        norm = self.nodes[node.args[0].node]
        source, sizes, *factors, eps = norm.args
        values, axis = self._whole_rows(ref, source, len(position) - 1, position)
        rows = (values if self.is_float64 else values.float()).movedim(axis, 2)
        result = norm.target(rows, sizes, *(None for _ in factors), eps)[0].movedim(2, axis)
        result = self._taken(result, position[-1], axis)
        for apply, factor in zip((operator.mul, operator.add), factors, strict=False):
            result = result if factor is None else apply(result, self._operand(factor, position))
        return result if self.is_float64 else result.to(node.dtype)

    def _triangle(self, ref: Ref, node: Node, position: Position) -> Tensor:
        (source, *rest), options = node.args, dict(node.kwargs)
        above = position[-1] - position[-2] - (rest[0] if rest else options.get("diagonal", 0))
        values = self.at(source, position)
        return torch.where(above <= 0 if node.target is aten.tril.default else above >= 0, values, values.new_zeros(()))

    def _full(self, ref: Ref, node: Node, position: Position) -> Tensor:
        return torch.full((1, 1, 1), node.args[1], dtype=node.dtype, device=self.device)

    def _eye(self, ref: Ref, node: Node, position: Position) -> Tensor:
        return (position[0] == position[1]).to(node.dtype)

    def _cat(self, ref: Ref, node: Node, position: Position) -> Tensor:
        (pieces, *rest), options = node.args, dict(node.kwargs)
        dim, start, result = (rest[0] if rest else options.get("dim", 0)) % len(position), 0, None
        for piece in pieces:
            if len(shape := self.shape(piece)) == len(position) and shape[dim]:
                inside = (position[dim] - start).clamp(0, shape[dim] - 1)
                values = self.at(piece, (*position[:dim], inside, *position[dim + 1 :]))
                result = values if result is None else torch.where(position[dim] >= start, values, result)
                start += shape[dim]
        assert result is not None
        return result

    def _stack(self, ref: Ref, node: Node, position: Position) -> Tensor:
        (pieces, *rest), options = node.args, dict(node.kwargs)
        dim = (rest[0] if rest else options.get("dim", 0)) % len(position)
        result, *others = (self.at(piece, position[:dim] + position[dim + 1 :]) for piece in pieces)
        for number, values in enumerate(others, 1):
            result = torch.where(position[dim] == number, values, result)
        return result

    def _slice_scatter(self, ref: Ref, node: Node, position: Position) -> Tensor:
        whole, part, *rest = node.args
        dim, start = (rest[0] if rest else 0) % len(position), rest[1] if len(rest) > 1 else None
        start, length = slice(start, None).indices(self.shape(whole)[dim])[0], self.shape(part)[dim]
        at, old = position[dim] - start, self.at(whole, position)
        if not length:
            return old
        new = self.at(part, (*position[:dim], at.clamp(0, length - 1), *position[dim + 1 :]))
        return torch.where((at >= 0) & (at < length), new, old)

    def _index_select(self, ref: Ref, node: Node, position: Position) -> Tensor:
        source, dim, indices = node.args
        dim %= len(position)
        chosen = self._operand(indices, position[dim : dim + 1]).long()
        return self.at(source, (*position[:dim], chosen, *position[dim + 1 :]))

    def _index(self, ref: Ref, node: Node, position: Position) -> Tensor:
        source, indices = node.args
        shape = self.shape(source)
        given = [dim for dim, each in enumerate(indices) if each is not None]
        count = len(position) - len(shape) + len(given)
        start = given[0] if given == list(range(given[0], given[-1] + 1)) else 0
        shared, rest = position[start : start + count], list(position[:start] + position[start + count :])
        found = (
            self._operand(indices[dim], shared).long() % size if dim in given else rest.pop(0)
            for dim, size in enumerate(shape)
        )
        return self.at(source, tuple(found))

    def _dropout(self, ref: Ref, node: Node, position: Position) -> Tensor:
        assert self.keep_mask is not None
        return self.original.drop(self.at(node.args[0], position), self.keep_mask)


def surveyed(survey: Tensor) -> tuple[bool, float]:
    """Whether its tensors are finite, and the size of the largest logit."""
    logit, *peaks = survey.tolist()
    return all(map(math.isfinite, peaks)), logit


def _elements(tensor: Tensor, position: Position, zero: Tensor) -> Tensor:
    return indexing.gather(tensor.detach(), position, zero)


def _expanded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _without(options: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != key}
