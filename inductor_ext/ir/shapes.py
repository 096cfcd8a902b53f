"""A binding at given sizes: shapes, strides and views. It works on fake tensors and SymInts as well."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from inductor_ext.ir.binding import Binding, InputView, View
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

    def placed(self, strides: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """The view's strides and offset in a tensor with these strides."""
        own = tuple([sum([strides[dim] * amount for dim, amount in move]) for move in self.moves])
        return own, sum([strides[dim] * amount for dim, amount in self.start])

    def __call__(self, tensor: Tensor) -> Tensor:
        strides, offset = self.placed(tensor.stride())
        if strides == tensor.stride() and not offset and tensor.shape == self.shape:
            return tensor
        return tensor.as_strided(self.shape, strides, tensor.storage_offset() + offset)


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
        self.binding = binding

    def view(self, use: InputView) -> StridedView | None:
        return StridedView(use.view, self.values) if use.view else None

    def read(self, use: InputView, tensor: Tensor) -> Tensor:
        view = self.view(use)
        return view(tensor) if view else tensor
