"""Sums of the weights. The weights themselves are a sum along no dimension, and one row is a sum of one term."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from inductor_ext.patterns.readers.dims import reduced_dims
from inductor_ext.patterns.trace.graph import arg, first, packet, rank, shape, value
from inductor_ext.patterns.trace.symints import surely

aten = torch.ops.aten


@dataclass(frozen=True)
class Window:
    """The part of one dimension that counts."""

    dim: int
    start: Any  # this and the length are ints or SymInts
    length: Any


@dataclass(frozen=True)
class WeightSums:
    """`node` sums or averages along `dims` what lies inside the `windows` of `weights`."""

    node: fx.Node
    weights: fx.Node
    dims: tuple[int, ...]
    windows: tuple[Window, ...] = ()


def is_sum(node: fx.Node) -> bool:
    return packet(node) in (aten.sum, aten.mean) and value(node).dtype.is_floating_point


def _window(cut: fx.Node, own: int, dim: int) -> Window | None:
    size, start = value(first(cut)).shape[own], arg(cut, 2, "start")
    length = 1 if packet(cut) is aten.select else value(cut).shape[own]
    if arg(cut, 4, "step", 1) != 1 or surely(length == 0):
        return None
    if start is None or surely(start >= 0):
        return Window(dim, 0 if start is None else start, length)
    return Window(dim, torch.sym_max(size + start, 0), length) if surely(start < 0) else None


def summed(node: fx.Node, weights: fx.Node, cuts: Sequence[fx.Node]) -> WeightSums | None:
    """`node` as sums, if it is the last of the `cuts` from the weights or a sum of it. Cuts may be copies too."""
    left, dropped, windows = list(range(rank(weights))), [], list[Window]()
    for cut in cuts:
        if packet(cut) not in (aten.slice, aten.select) or shape(cut) == shape(first(cut)):
            continue
        own = arg(cut, 1, "dim", 0) % len(left)
        window = _window(cut, own, left[own])
        if window is None or any(each.dim == window.dim for each in windows):
            return None
        windows.append(window)
        if packet(cut) is aten.select:
            dropped.append(left.pop(own))
    if is_sum(node):
        if not left:
            return None
        dropped += [left[dim] for dim in reduced_dims(node)]
    return WeightSums(node, weights, tuple(sorted(dropped)), tuple(windows))
