"""A binding at given sizes: shapes, strides and views. It works on fake tensors and SymInts as well."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from inductor_ext.ir.binding import Binding, View
from inductor_ext.ir.index import evaluator

Layout = tuple[tuple[Any, ...], tuple[Any, ...], torch.dtype]  # shape, strides, type


def resolve(sizes: Sequence[sympy.Expr], values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([evaluator(size)(values) for size in sizes])


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    strides: list[Any] = [1] * len(shape)
    stride: Any = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * torch.sym_max(shape[dim], 1)
    return tuple(strides)


def contiguous(shape: Sequence[Any], dtype: torch.dtype) -> Layout:
    return tuple(shape), dense_strides(shape, range(len(shape))), dtype


def allocate(layouts: Iterable[Layout], device: torch.device) -> list[Tensor]:
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]


class StridedView:
    """A `View` at given sizes."""

    def __init__(self, view: View, values: Sequence[int]) -> None:
        self.shape = resolve(view.sizes, values)
        self.moves = [[(dim, evaluator(amount)(values)) for dim, amount in move] for move in view.moves]
        self.start = [(dim, evaluator(amount)(values)) for dim, amount in view.start]
        self._strides: dict[tuple[int, ...], tuple[tuple[int, ...], int]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        own = tensor.stride()
        if (known := self._strides.get(own)) is None:
            if len(self._strides) >= 16:
                self._strides.clear()
            strides = tuple([sum([own[dim] * amount for dim, amount in move]) for move in self.moves])
            known = self._strides[own] = strides, sum([own[dim] * amount for dim, amount in self.start])
        if known[0] == own and not known[1] and tensor.shape == self.shape:
            return tensor
        if known[1]:
            return tensor.as_strided(self.shape, known[0], tensor.storage_offset() + known[1])
        return tensor.as_strided(self.shape, known[0])


class Geometry:
    """A `Binding` at given sizes."""

    def __init__(self, binding: Binding, values: Sequence[int]) -> None:
        self.values = tuple(values)
        self.batch: tuple[int, ...] = resolve(binding.batch, values)
        self.queries, self.keys = resolve((binding.queries, binding.keys), values)
        self.params = resolve(binding.params, values)
        self.out = StridedView(binding.out, values)
        self.out_shape = resolve(binding.out_shape, values)
        self.lse_shape = resolve(binding.lse_shape, values)
        # The query, the key, the value, then the aux tensors.
        self.uses = [
            (use.input, StridedView(use.view, values) if use.view else None)
            for use in (binding.query, binding.key, binding.value, *binding.aux)
        ]

    def views(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [view(inputs[number]) if view else inputs[number] for number, view in self.uses]
