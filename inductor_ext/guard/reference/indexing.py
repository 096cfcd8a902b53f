"""Where the elements of a sample come from, for operators that only move elements.

A position is one integer tensor per dimension; they broadcast to `[batch positions, rows, columns]`.
This works on plain numbers and shares nothing with the matcher, so that it does not share its mistakes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

Position = tuple[Tensor, ...]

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


def is_constant(index: Tensor, axis: int) -> bool:
    return index.shape[axis] == 1 or bool((index == index.narrow(axis, 0, 1)).all())


def constant_along(index: Tensor, *axes: int) -> Tensor:
    for axis in axes:
        if not is_constant(index, axis):
            raise NotAttention("the original operations mix the rows or heads that the match keeps apart")
        index = index.narrow(axis, 0, 1)
    return index


def broadcast(position: Position, shape: Sequence[int], zero: Tensor) -> Position:
    return tuple(
        zero if size == 1 else at for at, size in zip(position[len(position) - len(shape) :], shape, strict=True)
    )


def ravel(position: Sequence[Tensor], shape: Sequence[int], zero: Tensor) -> Tensor:
    flat = zero
    for at, size in zip(position, shape, strict=True):
        if size != 1:
            flat = at if flat is zero else flat * size + at
    return flat


def unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    digits = []
    for size in reversed(shape[1:]):
        digits.append(flat % size)
        flat = flat // size
    return [flat, *reversed(digits)][: len(shape)]


def reshape(position: Position, old: Sequence[int], new: Sequence[int], zero: Tensor) -> Position:
    """Dimensions are merged only where they must be, which keeps the index tensors small."""
    result = [zero] * len(new)
    sources, targets = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while (have := math.prod(old[d] for d in left)) != (want := math.prod(new[d] for d in right)):
            left.append(sources.pop(0)) if have < want else right.append(targets.pop(0))
        flat = ravel([position[d] for d in left], [old[d] for d in left], zero)
        for dim, at in zip(right, unravel(flat, [new[d] for d in right]), strict=True):
            result[dim] = at
    return tuple(result)


@lru_cache(maxsize=1024)
def _addresses(target: Any, args: Any, kwargs: Any, source: tuple[int, ...]) -> list[tuple[list[int], int]]:
    """For each dimension of the operand: its index's strides along those of the result, and where it starts.

    Asks the operator itself, once per dimension, on a tensor whose address is that dimension's index.
    """
    found = []
    for dim, size in enumerate(source):
        probe = torch.empty_strided(source, [int(each == dim) for each in range(len(source))], device="meta")
        view = target(probe, *args, **dict(kwargs))
        strides = [0 if 1 in (n, size) else stride for stride, n in zip(view.stride(), view.shape, strict=True)]
        found.append((strides, view.storage_offset()))
    return found


def _frozen(arg: Any) -> Any:
    return tuple(map(_frozen, arg)) if isinstance(arg, list | tuple) else arg


def _strided(
    target: Any, args: list[Any], kwargs: dict[str, Any], position: Position, source: Sequence[int], zero: Tensor
) -> Position:
    found = []
    for strides, start in _addresses(target, _frozen(args), _frozen([*kwargs.items()]), tuple(source)):
        at = next(
            (at if stride == 1 else at * stride for at, stride in zip(position, strides, strict=True) if stride), zero
        )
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


def moved(
    target: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    position: Position,
    shape: Sequence[int],
    source: Sequence[int],
    zero: Tensor,
) -> Position:
    """The position in the operand, of shape `source`. `args` are the operator's other arguments."""
    kind = target.overloadpacket
    if kind in _RESHAPES:
        return reshape(position, shape, source, zero)
    if kind is aten.repeat:
        return tuple(at % size for at, size in zip(position[len(shape) - len(source) :], source, strict=True))
    if kind is aten.flip:
        dims = {dim % max(len(shape), 1) for dim in args[0]}
        return tuple(shape[dim] - 1 - at if dim in dims else at for dim, at in enumerate(position))
    if kind is aten.roll:
        return _rolled(position, shape, zero, *args, **kwargs)
    return _strided(target, args, kwargs, position, source, zero)
