"""Where the elements of a sample come from, for operators that only move elements.

A position is one integer tensor per dimension; they broadcast to `[batch positions, rows, columns]`.
This works on plain numbers and shares nothing with the matcher, so that it does not share its mistakes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

aten = torch.ops.aten

Position = tuple[Tensor, ...]
Index = TypeVar("Index", bound=Any)  # a tensor or an array

_RESHAPES = {
    aten.view,
    aten._unsafe_view,
    aten._reshape_alias,
    aten.squeeze,
    aten.unsqueeze,
    aten.clone,
    aten.alias,
    aten.detach,
}
_STRIDED = {aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.expand}
MOVES = _RESHAPES | _STRIDED | {aten.repeat, aten.flip, aten.roll}


class NotAttention(Exception):
    """The original operations do not have the structure that the match claims."""


def along(size: int, axis: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device).view([-1 if dim == axis else 1 for dim in range(3)])


def _constant_part(index: Tensor, *axes: int) -> Tensor | None:
    """Its first elements along these axes, if all others are the same."""
    first = index
    for axis in axes:
        first = first.narrow(axis, 0, 1)
    return first if first.shape == index.shape or torch.equal(index, first.expand_as(index)) else None


def _all_found(*indices: Tensor | None) -> Position:
    found = tuple(index for index in indices if index is not None)
    if len(found) < len(indices):
        raise NotAttention("the original operations mix the rows or heads that the match keeps apart")
    return found


def in_product(position: Position) -> tuple[Position, Tensor, Tensor, bool]:
    """A product's batch, and its indices down and across the sample, both on axis 1. False if rows run across."""
    batch, (row, column) = _all_found(*(_constant_part(at, 1, 2) for at in position[:-2])), position[-2:]
    down, across = _constant_part(row, 2), _constant_part(column, 1)
    if not (plain := down is not None and across is not None):
        down, across = _constant_part(column, 2), _constant_part(row, 1)
    down, across = _all_found(down, across)
    return batch, down, across.mT, plain


def free_axis(position: Position) -> tuple[int, Position]:
    """An axis of the sample along which it is constant, the last if it can be, and the position without that."""
    parts = [_constant_part(at, 2) for at in position]
    if all(part is not None for part in parts):
        return 2, _all_found(*parts)
    return 1, _all_found(*(_constant_part(at, 1) for at in position))


@lru_cache(maxsize=1024)  # torch works it out in Python
def joint_shape(*shapes: torch.Size) -> torch.Size:
    return torch.Size(torch.broadcast_shapes((1, 1, 1), *shapes))


def broadcast(position: Position, shape: Sequence[int], zero: Tensor) -> Position:
    return tuple(
        zero if size == 1 else at for at, size in zip(position[len(position) - len(shape) :], shape, strict=True)
    )


def ravel(position: Sequence[Tensor], shape: Sequence[int], zero: Tensor) -> Tensor:
    flat = zero
    for at, size in zip(position, shape, strict=True):
        if size != 1:
            flat = at if flat is zero else at.add(flat, alpha=size)
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    digits = []
    for size in reversed(shape[1:]):
        digits.append(flat % size)
        flat = flat // size
    return [flat, *reversed(digits)][: len(shape)]


def gather(tensor: Tensor, position: Position, zero: Tensor) -> Tensor:
    if not position:
        return tensor.to(zero.device).view(1, 1, 1)
    # On a card, several indices are each copied out to their joint shape first.
    return tensor.view(-1)[ravel(position, tensor.shape, zero)] if tensor.is_contiguous() else tensor[position]


@lru_cache(maxsize=1024)
def _groups(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """Dimensions that hold the same elements in both shapes. Groups are small, which keeps the index tensors so."""
    groups = []
    sources, targets = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while (have := math.prod(old[d] for d in left)) != (want := math.prod(new[d] for d in right)):
            left.append(sources.pop(0)) if have < want else right.append(targets.pop(0))
        groups.append((left, right))
    return groups


def _reshaped(position: Position, old: tuple[int, ...], new: tuple[int, ...], zero: Tensor) -> Position:
    result = [zero] * len(new)
    for left, right in _groups(old, new):
        flat = position[left[0]]
        for dim in left[1:]:
            flat = position[dim].add(flat, alpha=old[dim])
        for dim in right[:0:-1]:
            flat, result[dim] = flat // new[dim], flat % new[dim]
        result[right[0]] = flat
    return tuple(result)


@lru_cache(maxsize=1024)
def _addresses(target: Any, args: Any, kwargs: Any, source: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """For each dimension of the operand: the result's dimension that its index follows, its stride, and its start.

    Asks the operator itself, once per dimension, on a tensor whose address is that dimension's index.
    """
    found = []
    for dim, size in enumerate(source):
        probe = torch.empty_strided(source, [int(each == dim) for each in range(len(source))], device="meta")
        view = target(probe, *args, **dict(kwargs))
        moving = ((n, stride) for n, stride in enumerate(view.stride()) if stride and 1 not in (view.shape[n], size))
        found.append((*next(moving, (0, 0)), view.storage_offset()))
    return found


def _strided(addresses: list[tuple[int, int, int]], position: Position, zero: Tensor) -> Position:
    found = []
    for dim, stride, start in addresses:
        at = zero if not stride else position[dim] if stride == 1 else position[dim] * stride
        found.append(at + start if start else at)
    return tuple(found)


def _rolled(
    position: Position, shape: Sequence[int], zero: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()
) -> Position:
    if not dims:
        return tuple(unravel((ravel(position, shape, zero) - shifts[0]) % math.prod(shape), shape))
    found = list(position)
    for shift, dim in zip(shifts, dims, strict=True):
        found[dim] = (found[dim] - shift) % shape[dim]
    return tuple(found)


class Move(NamedTuple):
    """An operator of `MOVES`. `args` are its other arguments, and `source` is the shape of its operand."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]
    source: tuple[int, ...]


def moved(moves: Sequence[Move], position: Position, zero: Tensor) -> Position:
    """The position in the last one's operand. Each reads the result of the next."""
    for target, args, kwargs, shape, source in moves:
        kind = target.overloadpacket
        if kind in _RESHAPES:
            position = _reshaped(position, shape, source, zero)
        elif kind is aten.repeat:
            position = tuple(at % size for at, size in zip(position[len(shape) - len(source) :], source, strict=True))
        elif kind is aten.flip:
            dims = {dim % max(len(shape), 1) for dim in args[0]}
            position = tuple(shape[dim] - 1 - at if dim in dims else at for dim, at in enumerate(position))
        elif kind is aten.roll:
            position = _rolled(position, shape, zero, *args, **dict(kwargs))
        else:
            position = _strided(_addresses(target, args, kwargs, source), position, zero)
    return position
