"""The query, the key, the value and the output, followed through their views to the tensors behind them."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.ir.expr import Expr
from inductor_ext.ir.index import COLUMN, KEY, QUERY
from inductor_ext.patterns.arithmetic import NARROW
from inductor_ext.patterns.match.around.rows import LOOKUPS, RowSource
from inductor_ext.patterns.match.slices import OperandSlice, find_slice
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import Index, Indexer, IterationSpace
from inductor_ext.patterns.trace.graph import AtenGraph, arg, first, info, is_tensor, origin, packet, rank, shape, value
from inductor_ext.patterns.trace.symints import expression_of, surely

aten = torch.ops.aten


@dataclass(frozen=True)
class MatchedMod:
    """Work around the attention: see `surroundings`."""

    expr: Expr
    sources: tuple[RowSource, ...]
    absorbed: frozenset[fx.Node]  # the work on each row
    inlined: frozenset[fx.Node]  # that, and what it looks through on the way to small tensors
    position: Expr | None = None  # of a new row in its cache

    @property
    def looks_up(self) -> bool:
        return any(packet(node) in LOOKUPS for node in self.inlined)


@dataclass(frozen=True)
class WriteSource:
    """The write that makes an operand, as the kernel does it and as the user's call has it."""

    mod: MatchedMod
    dim: int
    positions: fx.Node
    rows: fx.Node


@dataclass(frozen=True)
class OperandSource:
    """The tensor behind an operand or the output.

    The kernel reads `node`, cast to `dtype`, through `view`. That stands for the operand divided by `scale`.
    """

    node: fx.Node
    dtype: torch.dtype
    view: View
    position: Index  # in `node`
    scale: float = 1.0
    passed: tuple[fx.Node, ...] = ()  # the operations that the kernel makes needless
    operand_slice: OperandSlice | None = None  # if `node` is cut out of a larger tensor
    mod: MatchedMod | None = None  # which gives the elements of `node`
    is_packed: bool = False  # other operands have the rest of `node`
    write: WriteSource | None = None

    @property
    def mods(self) -> list[MatchedMod]:
        return [mod for mod in (self.mod, self.write and self.write.mod) if mod]


def _constant_factor(node: fx.Node) -> float | None:
    if packet(node) not in (aten.mul, aten.div) or node.kwargs.get("rounding_mode"):
        return None
    factor = node.args[1]
    if isinstance(factor, fx.Node):
        known = value(factor)
        settled = known.number is not None and expression_of(known.number).is_number
        factor = float(known.number) if settled and known.number is not None else known.constant
    if not isinstance(factor, (int, float)) or not 0 < abs(factor) < math.inf or shape(first(node)) != shape(node):
        return None
    if value(first(node)).dtype != value(node).dtype:
        return None
    return float(factor) if packet(node) is aten.mul else 1 / factor


def _is_cast(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether the node is a cast that loses nothing that a direct cast to `dtype` would keep."""
    if packet(node) is not aten._to_copy or value(node).device != value(first(node)).device:
        return False
    return value(node).dtype in (dtype, torch.float32) and value(first(node)).dtype in (*NARROW, torch.float32)


def _unit_stride(source: OperandSource) -> bool:
    """Whether the last axis is contiguous, as fast loads need."""
    moves = source.view.moves[-1]
    return not moves or (moves[0][1] == 1 and surely(value(source.node).stride[moves[0][0]] == 1))


def find_source(
    node: fx.Node,
    position: Index,
    axes: tuple[sympy.Symbol, ...],
    indexer: Indexer,
    dtype: torch.dtype,
    stops: set[fx.Node],
    *,
    fold_scale: bool,
    slices_in: AtenGraph | None = None,
) -> OperandSource | None:
    """The furthest tensor that gives the operand as a view, which skips copies such as that of grouped keys.

    It may be an operand slice, if `slices_in` is a graph to add one to.
    """
    narrowed = value(node).dtype != dtype  # then the tensor itself must have the narrow type
    found: list[OperandSource] = []
    partly_read: list[OperandSource] = []
    passed: list[fx.Node] = []
    scale = 1.0
    while True:
        view = views.strided(position, axes, indexer)
        is_lossless = value(node).dtype == dtype or not (narrowed or scale != 1)
        # Kernels broadcast over batch axes only. Behind an `expand` of the last two, elements are missing.
        if view is not None and is_lossless and view.sizes[-2:] == tuple(indexer.size[axis] for axis in axes[-2:]):
            source = OperandSource(node, dtype, view, position, scale, tuple(passed))
            if views.covers(view, shape(node), indexer.zeros):
                found.append(source)
            else:
                partly_read.append(source)
        if node in stops or info(node).must_materialize:
            break
        if views.keeps_all(node) and (moved := views.pull(node, position, indexer)) is not None:
            position = moved
        elif fold_scale and (factor := _constant_factor(node)) is not None:
            scale *= factor
        elif not _is_cast(node, dtype):
            break
        passed.append(node)
        node = first(node)
    if not found and slices_in is not None:
        for source in reversed(partly_read):
            if (part := find_slice(slices_in, source.node, source.position, axes, indexer)) is not None:
                return replace(source, node=part.node, view=part.view, operand_slice=part)
    # A copy that the model makes to get a contiguous last axis is worth keeping.
    fast = [each for each in found if _unit_stride(each) and (value(each.node).visible or each is found[-1])]
    return (fast or found)[-1] if found else None


def _in_whole(source: OperandSource, axes: tuple[sympy.Symbol, ...], indexer: Indexer) -> OperandSource | None:
    """The same operand as a view of the tensor that its own is cut from."""
    node = source.node
    if source.mod or source.operand_slice or views.keeps_all(node) or info(node).must_materialize:
        return None
    position = views.pull(node, source.position, indexer)
    view = position and views.strided(position, axes, indexer)
    if not position or not view or value(node).dtype != source.dtype:
        return None
    return replace(source, node=first(node), view=view, position=position, passed=(*source.passed, node))


def _tile_a_dimension(parts: list[fx.Node]) -> bool:
    """Whether these slices of one tensor have each of its elements once."""
    whole, spans = first(parts[0]), []
    dims = {arg(part, 1, "dim", 0) % rank(whole) for part in parts}
    size = shape(whole)[dim := min(dims)]
    for part in parts:
        start = views.from_start(arg(part, 2) or 0, size)
        length = 1 if packet(part) is aten.select else shape(part)[dim]
        if start is None or not start.is_Integer or arg(part, 4, "step", 1) != 1:
            return False
        spans.append((start, start + length))
    starts, ends = zip(*sorted(spans, key=lambda span: span[0]), strict=True)
    return len(dims) == 1 and (0, *ends) == (*starts, size)


def join_sources(sources: list[OperandSource], space: IterationSpace, stops: set[fx.Node]) -> list[OperandSource]:
    """The query, the key and the value, where they are parts of one tensor.

    The gradients of a packed projection are then written side by side, with no copy to join them.
    """
    joined, by_whole = [*sources], defaultdict(list)
    for number, (source, row) in enumerate(zip(sources, (QUERY, KEY, KEY), strict=True)):
        indexer = replace(space.indexer(source.view.sizes[-1]), splittable=frozenset())
        if source.node not in stops and (wider := _in_whole(source, (*space.outer, row, COLUMN), indexer)):
            by_whole[wider.node].append((number, wider))
    for whole, parts in by_whole.items():
        is_given = value(whole).visible is not None and value(whole).requires_grad
        if is_given and _tile_a_dimension([sources[number].node for number, _ in parts]):
            for number, wider in parts:
                joined[number] = replace(wider, is_packed=True)
    return joined


def value_in_key(key: OperandSource, values: OperandSource, space: IterationSpace) -> bool:
    """Whether the values are the first columns of the keys, by way of views alone."""
    if key.mod or values.mod or key.dtype != values.dtype or values.view.sizes[-1] > key.view.sizes[-1]:
        return False
    node, position = values.node, values.position
    indexer = replace(space.indexer(values.view.sizes[-1]), splittable=frozenset())
    while node is not key.node:
        if info(node).must_materialize or (moved := views.pull(node, position, indexer)) is None:
            return False
        node, position = first(node), moved
    return position == key.position


def find_result(
    aten_graph: AtenGraph,
    node: fx.Node,
    position: Index,
    axes: tuple[sympy.Symbol, ...],
    indexer: Indexer,
    dtype: torch.dtype,
) -> OperandSource | None:
    """The last rearrangement of the product that the kernel can write directly, which saves a copy."""
    found: list[OperandSource] = []
    passed: list[fx.Node] = []
    call = origin(node)
    while True:
        view = views.strided(position, axes, indexer)
        # A view made inside a later call is of no use: that call has work of its own to do.
        replaceable = origin(node) is call or value(node).visible is origin(node)
        if view and replaceable and value(node).dtype == dtype and views.covers(view, shape(node), indexer.zeros):
            found.append(OperandSource(node, dtype, view, position, passed=tuple(passed)))
        user = next(iter(node.users), None)
        if len(node.users) != 1 or user is None or not is_tensor(user):
            break
        if info(user).in_place or (value(node).visible is not None and aten_graph.overwriter(node) is not None):
            break  # a write must reach both this tensor and its views
        if (target := views.push(user, position, indexer)) is not None:
            position = target
        elif value(node).dtype == dtype or not _is_cast(user, dtype):
            break
        passed.append(node)
        node = user
    return found[-1] if found else None
