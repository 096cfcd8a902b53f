"""A part of one call's scores, and the values of a site's expressions there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from inductor_ext.ir import Expr
from inductor_ext.ir.expr import simplify
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.lowerings.analysis.score import direct_axes


@lru_cache(maxsize=1024)
def _with_views(expr: Expr) -> tuple[Expr, dict[int, Sequence[str | None]]]:
    """With a variable for each load that a view can serve, and their axes by slot. A gather would take far longer."""
    views: dict[int, Sequence[str | None]] = {}

    def as_view(node: Expr) -> Expr:
        if node.op != "load" or (axes := direct_axes(node)) is None:
            return node
        views[node.value] = axes
        return simplify.variable(f"t{node.value}", node.dtype)

    return expr.rewrite(as_view), views


@dataclass(frozen=True)
class Region:
    """Some batch positions, and some rows or all of them, with all keys."""

    shape: tuple[int, ...]  # of the whole call: `[*batch, queries, keys]`
    aux: Sequence[Tensor]
    params: Sequence[int]
    device: torch.device
    cuts: tuple[slice, ...] = ()  # along each batch axis, unless all are whole
    rows: Tensor | None = None

    def split(self, axes: Collection[int], room: int) -> Iterator[Region]:
        """Parts that each have at most `room` positions of these batch axes."""
        if math.prod(self.shape[axis] for axis in axes) <= room:
            return iter([self])
        cuts = []
        for axis, size in reversed(list(enumerate(self.shape[:-2]))):
            length = min(size, room) if axis in axes else size
            room //= length if axis in axes else 1
            cuts.append([slice(start, start + length) for start in range(0, size, length)])
        return (replace(self, cuts=each) for each in itertools.product(*reversed(cuts)))

    @property
    def batch(self) -> tuple[int, ...]:
        whole = self.shape[:-2]
        return tuple(len(range(size)[cut]) for size, cut in zip(whole, self.cuts)) if self.cuts else whole

    def of(self, tensor: Tensor) -> Tensor:
        """The view of a tensor that has the batch axes first, each whole or with size 1."""
        if not self.cuts:
            return tensor
        return tensor[tuple(cut if size > 1 else slice(None) for cut, size in zip(self.cuts, tensor.shape))]

    def _at_rows(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None or tensor.shape[-2] == 1 else tensor[..., self.rows, :]

    def _spread(self, tensor: Tensor, axes: Sequence[str | None]) -> Tensor:
        """An aux tensor with `axes` for its dimensions, along `[*batch, queries, keys]`."""
        names = [*(f"b{axis}" for axis in range(len(self.shape) - 2)), "i", "j"]
        strides = {
            axis: stride for axis, size, stride in zip(axes, tensor.shape, tensor.stride()) if size > 1 and stride
        }
        for axis, size in zip(axes, tensor.shape):
            if axis and 1 < size < (extent := self.shape[names.index(axis)]):
                raise IndexError(f"index {extent - 1} is out of bounds for a dimension with size {size}")
        shape = [size if name in strides else 1 for name, size in zip(names, self.shape)]
        return self._at_rows(self.of(tensor.as_strided(shape, [strides.get(name, 0) for name in names])))

    def evaluate(self, expr: Expr, **given: Tensor) -> Tensor:
        """The values, with size 1 along the axes that they do not depend on."""
        expr, views = _with_views(expr)
        names = self._positions() if expr.symbols else {}
        names |= {f"t{slot}": self._spread(self.aux[slot], axes) for slot, axes in views.items()}
        found = evaluate(expr, names | given, self.aux, self.device)
        return found if found.dim() == len(self.shape) else found[(None,) * (len(self.shape) - found.dim())]

    def _positions(self) -> dict[str, Tensor | int]:
        *batch, queries, keys = self.shape
        rows = torch.arange(queries, device=self.device) if self.rows is None else self.rows
        names = positions(batch, rows, torch.arange(keys, device=self.device), self.params)
        for axis, cut in enumerate(self.cuts):
            names[f"b{axis}"] = names[f"b{axis}"][cut]  # type: ignore[index]
        return names
