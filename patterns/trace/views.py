"""Operators that only move elements: which element of the operand each element of the result is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.patterns.trace.axes import ONE, ZERO, Index, Indexer, broadcast, product, same_size
from inductor_ext.patterns.trace.graph import arg, first, is_tensor, packet, rank, shape, value
from inductor_ext.patterns.trace.symints import size_of, surely

aten = torch.ops.aten

Rule = Callable[[fx.Node, Index, Indexer], "Index | None"]

RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.clone, aten.alias}
PERMUTES = {aten.permute, aten.transpose, aten.t}
_RULES: dict[Any, Rule] = {}


def _rule(*kinds: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def permutation(node: fx.Node) -> list[int]:
    """For each dimension of the result, the operand's."""
    dims = list(range(rank(node)))
    if packet(node) is aten.permute:
        return [dims[dim] for dim in arg(node, 1)]
    if packet(node) is aten.t or not dims:
        return dims[::-1]
    a, b = arg(node, 1), arg(node, 2)
    dims[a], dims[b] = dims[b], dims[a]
    return dims


@_rule(*RESHAPES)
def _reshape(node: fx.Node, index: Index, indexer: Indexer) -> Index | None:
    reinterprets = value(node).dtype != value(first(node)).dtype
    return None if reinterprets else indexer.reshape(index, shape(node), shape(first(node)))


@_rule(*PERMUTES)
def _permute(node: fx.Node, index: Index, indexer: Indexer) -> Index:
    dims = permutation(node)
    return tuple(index[dims.index(dim)] for dim in range(len(dims)))


@_rule(aten.expand)
def _expand(node: fx.Node, index: Index, indexer: Indexer) -> Index:
    return broadcast(index, shape(first(node)))


@_rule(aten.repeat)
def _repeat(node: fx.Node, index: Index, indexer: Indexer) -> Index:
    sizes, counts = shape(first(node)), arg(node, 1)
    skip = len(index) - len(sizes)
    return tuple(
        at if size_of(count) == 1 else indexer.divmod(at, size)[1]
        for at, size, count in zip(index[skip:], sizes, counts[skip:], strict=True)
    )


def from_start(position: Any, size: sympy.Expr) -> sympy.Expr | None:
    """A Python index as an offset, if its sign is known."""
    offset = size_of(position)
    if offset.is_nonnegative or surely(position >= 0):
        return offset
    return sympy.expand(size + offset) if offset.is_negative or surely(position < 0) else None


@_rule(aten.slice)
def _slice(node: fx.Node, index: Index, indexer: Indexer) -> Index | None:
    dim = arg(node, 1, "dim", 0) % rank(node)
    whole, step = shape(first(node))[dim], size_of(arg(node, 4, "step", 1))
    if shape(node)[dim] == whole:
        return index
    given = arg(node, 2, "start")
    start = from_start(0 if given is None else given, whole)  # `or` would guard on a symbolic start
    if start is None:
        return None
    at = sympy.expand(sympy.Max(start, 0) + index[dim] * step)
    return (*index[:dim], at, *index[dim + 1 :])


@_rule(aten.select)
def _select(node: fx.Node, index: Index, indexer: Indexer) -> Index | None:
    dim = arg(node, 1) % rank(first(node))
    at = from_start(arg(node, 2), shape(first(node))[dim])
    return None if at is None else (*index[:dim], at, *index[dim:])


@_rule(aten.flip)
def _flip(node: fx.Node, index: Index, indexer: Indexer) -> Index:
    dims = {dim % max(rank(node), 1) for dim in arg(node, 1)}
    return tuple(
        size - 1 - at if dim in dims else at for dim, (at, size) in enumerate(zip(index, shape(node), strict=True))
    )


def is_layout(node: fx.Node) -> bool:
    return packet(node) in _RULES and is_tensor(node)


def keeps_all(node: fx.Node) -> bool:
    """Whether every element of the operand is in the result."""
    return packet(node) not in (aten.slice, aten.select) or product(shape(node)) == product(shape(first(node)))


def pull(node: fx.Node, index: Index, indexer: Indexer) -> Index | None:
    """The position in the operand, or None if this is not such an operator."""
    return _RULES[packet(node)](node, index, indexer) if is_layout(node) else None


def push(node: fx.Node, index: Index, indexer: Indexer) -> Index | None:
    """The reverse of `pull`, for operators that keep each element once."""
    if packet(node) in PERMUTES:
        return tuple(index[dim] for dim in permutation(node))
    if packet(node) in RESHAPES and value(node).dtype == value(first(node)).dtype:
        return indexer.reshape(index, shape(first(node)), shape(node))
    return None


def strided(index: Index, axes: tuple[sympy.Symbol, ...], indexer: Indexer) -> View | None:
    """The view with one dimension per axis, if the position is linear in them. An unused axis has size 1."""
    moves: dict[sympy.Symbol, list[tuple[int, sympy.Expr]]] = {axis: [] for axis in axes}
    start: list[tuple[int, sympy.Expr]] = []
    for dim, position in enumerate(index):
        for part, coefficient in indexer.terms(position).items():
            if not coefficient.is_nonnegative or (part != 1 and part not in moves):
                return None
            (start if part == 1 else moves[part]).append((dim, coefficient))
    sizes = tuple(indexer.size[axis] if moves[axis] else ONE for axis in axes)
    return View(sizes, tuple(map(tuple, moves.values())), tuple(start))


def covers(view: View, sizes: Index, zeros: frozenset[sympy.Expr] = frozenset()) -> bool:
    """Whether the view has each element of a tensor exactly once, so that it can be written through."""
    if any(offset != ZERO for _, offset in view.start) or any(len(moves) > 1 for moves in view.moves):
        return False
    for dim, size in enumerate(sizes):
        digits = {
            moves[0][1]: n for moves, n in zip(view.moves, view.sizes, strict=True) if moves and moves[0][0] == dim
        }
        if len(digits) != sum(bool(moves) and moves[0][0] == dim for moves in view.moves):
            return False
        reached = ONE
        while reached in digits:
            reached = sympy.expand(reached * digits.pop(reached))
        if digits or not same_size(reached, size, zeros):
            return False
    return True
