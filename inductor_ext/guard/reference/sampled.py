"""A site's original operations, run for a sample of its rows alone, so that memory stays linear.

Each step is asked for the elements at a position, and asks its operands for theirs. The arithmetic is
done by the original operators with their original arguments: in eager's types, or in float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original, fill, references, run_step
from inductor_ext.guard.reference.indexing import Position, along, constant_along
from inductor_ext.guard.reference.rounding import absorbed, rounded_product, with_value
from inductor_ext.ir import reference
from inductor_ext.ir.reference import Ref, Step
from inductor_ext.ir.shapes import resolve

aten = torch.ops.aten

_PRODUCTS = {aten.bmm, aten.mm, aten.baddbmm, aten.addmm}
_SOFTMAXES = {aten._softmax, aten._safe_softmax, aten._log_softmax}
_REDUCTIONS = {aten.sum, aten.amax, aten.logsumexp, aten.max}
# Masks and biases up to this size are computed whole, by the plain operator.
WHOLE_ELEMENTS = 2**16
SCALED_LOGITS = 1100


@dataclass(frozen=True)
class Read:
    """Elements of a leaf that needs a gradient, as a tensor to differentiate by."""

    leaf: int
    position: Position
    values: Tensor


def _is_elementwise(step: Step) -> bool:
    kind = getattr(step.target, "overloadpacket", None)
    named = (aten._to_copy, aten.masked_fill, aten.rsub, aten.floor_divide, aten.hardtanh, aten.softplus, aten.gelu)
    slopes = (aten.leaky_relu, aten._prelu_kernel, aten.hardswish)
    bitwise = (aten.__and__, aten.__or__, aten.__xor__, aten.__lshift__, aten.__rshift__)
    return torch.Tag.pointwise in getattr(step.target, "tags", ()) or kind in named + slopes + bitwise


class Reference:
    """`exact` computes in float64. `wanted` are the leaves to differentiate by. `cleaned` reads zeros for the NaNs and
    infinities among the keys and values."""

    def __init__(
        self,
        original: Original,
        kept: Tensor | None,
        exact: bool,
        wanted: frozenset[int] = frozenset(),
        cleaned: bool = False,
    ) -> None:
        self.original, self.kept, self.exact, self.wanted = original, kept, exact, wanted
        self._cleaned = {leaf for leaf, _ in original.geometry.uses[1:3]} if cleaned else set()
        self.steps, self.sizes = original.program.steps, original.geometry.values
        self.device = original.leaves[0].device
        self.zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=self.device)
        self.reads: list[Read] = []
        self.logits: list[Tensor] = []
        self.weights: Tensor | None = None
        self._known: dict[Any, tuple[Any, Any]] = {}
        self._uses = torch.Size((1, 1, 1))
        self._flows: list[bool] = []
        for step in self.steps:
            own = step.target is reference.leaf and step.args[0] in wanted
            self._flows.append(own or any(self._flows[ref.step] for ref in references(step)))

    def shape(self, ref: Ref) -> tuple[int, ...]:
        return resolve(self.steps[ref.step].shape, self.sizes)

    def at(self, ref: Ref, position: Position) -> Tensor:
        """Three dimensions, which broadcast to the position's."""
        key = (ref, self._uses, *map(id, position))
        if key not in self._known:
            self._known[key] = self._evaluate(ref, self.steps[ref.step], position), position
            if ref == self.original.program.logits:
                self.logits.append(self._known[key][0])
        found: Tensor = self._known[key][0]
        return found

    def largest_logit(self) -> float:
        """The size of the rows' maxima, but for huge ones, which kernels subtract before they scale."""
        sizes = self.logits[0].detach().amax(2).abs()
        return float(torch.where(sizes < SCALED_LOGITS, sizes, 0).max())

    def forget(self) -> None:
        """Free what only later calls of `at` would use."""
        self._known.clear()

    def whole(self, ref: Ref) -> Any:
        if ref not in self._known:
            step = self.steps[ref.step]
            if step.target is reference.leaf and step.args[0] in self.wanted:
                shape = self.shape(ref)
                everywhere = indexing.unravel(along(math.prod(shape), 2, self.device), shape)
                result = self._leaf(step, tuple(everywhere), spread=False).view(shape)
            else:
                result = (
                    self.original.leaves[step.args[0]]
                    if step.target is reference.leaf
                    else self._apply(step, self.whole)
                )
            self._known[ref] = result, None
        return self._known[ref][0]

    def _evaluate(self, ref: Ref, step: Step, position: Position) -> Tensor:
        if step.target is reference.leaf:
            return self._leaf(step, position)
        rule = self._rule(step)
        if rule is None or not (step.on_path or self._flows[ref.step] or math.prod(self.shape(ref)) > WHOLE_ELEMENTS):
            return self._gather(self.whole(ref), position)
        return rule(ref, step, position)

    def _rule(self, step: Step) -> Callable[[Ref, Step, Position], Tensor] | None:
        kind = getattr(step.target, "overloadpacket", step.target)
        if kind in indexing.MOVES:
            return self._move if step.dtype == self.steps[step.args[0].step].dtype or step.on_path else None
        if _is_elementwise(step):
            return self._elementwise
        if step.on_path and kind in _PRODUCTS:
            return self._product
        if step.on_path and (kind in _SOFTMAXES | _REDUCTIONS or kind is operator.getitem):
            return self._along_keys
        others: dict[Any, Callable[[Ref, Step, Position], Tensor]] = {
            **{aten.tril: self._triangle, aten.triu: self._triangle, aten.full: self._full, aten.eye: self._eye},
            **{aten.cat: self._cat, aten.index: self._index, reference.dropout: self._dropout},
        }
        return others.get(kind)

    def _gather(self, tensor: Tensor, position: Position) -> Tensor:
        return tensor[position] if position else tensor.to(self.device).view(1, 1, 1)

    def _leaf(self, step: Step, position: Position, spread: bool = True) -> Tensor:
        values = self._gather(self.original.leaves[step.args[0]].detach(), position)
        if step.args[0] in self._cleaned:
            values = values.nan_to_num(0.0, 0.0, 0.0)
        if step.args[0] in self.wanted:
            values = values.double() if self.exact else values
            values = (
                values.expand(torch.broadcast_shapes(values.shape, self._uses)) if spread else values
            ).requires_grad_()
            self.reads.append(Read(step.args[0], position, values))
        return values

    def _arguments(self, step: Step) -> tuple[list[Any], dict[str, Any]]:
        def same(ref: Ref) -> Ref:
            return ref

        return fill(step.args, self.sizes, same), {key: fill(arg, self.sizes, same) for key, arg in step.kwargs}

    def _operand(self, ref: Ref, position: Position) -> Tensor:
        own = indexing.broadcast(position, self.shape(ref), self.zero)
        if self._flows[ref.step] and not self.steps[ref.step].on_path:
            return self._spread(ref, own, torch.broadcast_shapes((1, 1, 1), *(at.shape for at in position)))
        return self.at(ref, own)

    def _spread(self, ref: Ref, position: Position, shape: torch.Size) -> Tensor:
        """Reads a learned bias or scale once per use, so that the terms of its gradient can be seen apart."""
        before, self._uses = self._uses, torch.broadcast_shapes(self._uses, shape)
        try:
            return self.at(ref, position)
        finally:
            self._uses = before

    def _apply(self, step: Step, operand: Callable[[Ref], Any]) -> Any:
        """The step's own operator. In float64, masks and biases keep eager's values; their gradients are exact."""

        def run(wide: bool) -> Any:
            if wide and step.target is aten._to_copy.default and step.dtype.is_floating_point:
                return operand(step.args[0]).double()
            if step.target is aten.masked_fill.Tensor:  # it wants a 0-d fill, and a learned one is spread out
                tensor, mask, filling = (self._typed(step, ref, operand(ref), wide) for ref in step.args)
                return torch.where(mask, filling.to(tensor.dtype), tensor)
            return run_step(self.steps, step, self.sizes, lambda ref: self._typed(step, ref, operand(ref), wide))

        if self.exact and step.on_path:
            return absorbed(run(True), step.dtype) if step.absorbs else run(True)
        result = run(False)
        return with_value(run(True), result) if self.exact and getattr(result, "requires_grad", False) else result

    def _typed(self, step: Step, ref: Ref, tensor: Any, wide: bool) -> Any:
        """An operand in float64, or such that eager's type rules give eager's type."""
        source = self.steps[ref.step]
        if not isinstance(tensor, Tensor):
            return tensor
        if tensor.is_floating_point() and self.exact:
            tensor = tensor.to(torch.float64 if wide else source.dtype)
        if source.shape:
            return tensor
        # A 0-d tensor does not widen the result as one with dimensions would.
        if tensor.numel() == 1:
            return tensor.view(())
        return tensor if wide or not step.dtype.is_floating_point else tensor.to(step.dtype)

    def _elementwise(self, ref: Ref, step: Step, position: Position) -> Tensor:
        operands = {source: self._operand(source, position) for source in references(step)}
        result: Tensor = self._apply(step, operands.__getitem__)
        return result if result.dim() else result.view(1, 1, 1)

    def _move(self, ref: Ref, step: Step, position: Position) -> Tensor:
        (source, *args), kwargs = self._arguments(step)
        values = self.at(
            source, indexing.moved(step.target, args, kwargs, position, self.shape(ref), self.shape(source), self.zero)
        )
        return values.detach() if step.target is aten.detach.default else values

    def _product(self, ref: Ref, step: Step, position: Position) -> Tensor:
        left, right = step.args[-2:]
        batch = tuple(constant_along(at, 1, 2) for at in position[:-2])
        row, column = position[-2:]
        plain = indexing.is_constant(row, 2) and indexing.is_constant(column, 1)
        down, across = (row, column) if plain else (column, row)
        down, across = constant_along(down, 2), constant_along(across, 1).transpose(1, 2)
        inner = along(self.shape(left)[-1], 2, self.device)

        def factor(which: Ref, outer: Tensor) -> Tensor:
            values = self.at(which, (*batch, *((outer, inner) if which is left else (inner, outer))))
            values = values.double() if self.exact else values
            return values.expand(torch.broadcast_shapes(values.shape, outer.shape, inner.shape))

        a, b = (factor(left, down), factor(right, across)) if plain else (factor(right, down), factor(left, across))
        if ref == self.original.program.product:
            self.weights = a if plain == self.original.program.weights_first else b
        narrow = None if self.exact else self.original.program.operand_dtype
        count = max(a.shape[0], b.shape[0])
        a, b = a.expand(count, -1, -1), b.expand(count, -1, -1).mT
        if len(step.args) == 2:
            return rounded_product(a, b, narrow)
        addend, options = self._operand(step.args[0], position).to(a.dtype), self._arguments(step)[1]
        result = torch.baddbmm(addend, a, b, **options)
        return absorbed(result, step.dtype) if self.exact and step.absorbs else result

    def _along_keys(self, ref: Ref, step: Step, position: Position) -> Tensor:
        """A softmax or a reduction. Its dimension is taken whole, as the sample's columns."""
        step = self.steps[step.args[0].step] if step.target is operator.getitem else step
        (source, dims, *rest), options = self._arguments(step)
        shape, kind = self.shape(source), step.target.overloadpacket
        dim = (dims[0] if isinstance(dims, list) else dims) % len(shape)
        others = position[:dim] + position[dim + (len(position) == len(shape)) :]
        others = tuple(constant_along(at, 2) for at in others)
        columns = along(shape[dim], 2, self.device)
        values = self.at(source, (*others[:dim], columns, *others[dim:]))
        values = (values.double() if self.exact else values).expand(-1, -1, shape[dim])
        if kind in _SOFTMAXES:
            result = (
                step.target(values, 2, *(() if kind is aten._safe_softmax else (False,)))
                if self.exact
                else step.target(values, 2, *rest)
            )
            return torch.take_along_dim(result, position[dim], 2)
        result = step.target(
            values, 2 if kind is aten.max else [2], True, **({} if self.exact else _without(options, "keepdim"))
        )
        found: Tensor = result[0] if kind is aten.max else result
        return found

    def _triangle(self, ref: Ref, step: Step, position: Position) -> Tensor:
        (source, *rest), options = self._arguments(step)
        above = position[-1] - position[-2] - (rest[0] if rest else options.get("diagonal", 0))
        values = self.at(source, position)
        return torch.where(above <= 0 if step.target is aten.tril.default else above >= 0, values, values.new_zeros(()))

    def _full(self, ref: Ref, step: Step, position: Position) -> Tensor:
        return torch.full((1, 1, 1), self._arguments(step)[0][1], dtype=step.dtype, device=self.device)

    def _eye(self, ref: Ref, step: Step, position: Position) -> Tensor:
        return (position[0] == position[1]).to(step.dtype)

    def _cat(self, ref: Ref, step: Step, position: Position) -> Tensor:
        (pieces, *rest), options = self._arguments(step)
        dim, start, result = (rest[0] if rest else options.get("dim", 0)) % len(position), 0, None
        for piece in pieces:
            if len(shape := self.shape(piece)) == len(position) and shape[dim]:
                inside = (position[dim] - start).clamp(0, shape[dim] - 1)
                values = self.at(piece, (*position[:dim], inside, *position[dim + 1 :]))
                result = values if result is None else torch.where(position[dim] >= start, values, result)
                start += shape[dim]
        assert result is not None
        return result

    def _index(self, ref: Ref, step: Step, position: Position) -> Tensor:
        source, indices = step.args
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

    def _dropout(self, ref: Ref, step: Step, position: Position) -> Tensor:
        assert self.kept is not None
        return self.original.drop(self.at(step.args[0], position), self.kept)


def _without(options: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != key}
