"""The query, the key, the value and the output, followed through their views to the tensors behind them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.patterns.arithmetic import NARROW
from inductor_ext.patterns.match.slices import OperandSlice, find_slice
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import Index, Indexer
from inductor_ext.patterns.trace.graph import AtenGraph, first, info, is_tensor, origin, packet, shape, value
from inductor_ext.patterns.trace.symints import expression_of, surely

aten = torch.ops.aten


@dataclass(frozen=True)
class OperandSource:
    """The tensor behind an operand or the output.

    The kernel reads `node`, cast to `dtype`, through `view`. That stands for the operand divided by `scale`.
    """

    node: fx.Node
    dtype: torch.dtype
    view: View
    scale: float = 1.0
    passed: tuple[fx.Node, ...] = ()  # the operations that the kernel makes needless
    operand_slice: OperandSlice | None = None  # if `node` is cut out of a larger tensor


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
    steps = source.view.moves[-1]
    return not steps or (steps[0][1] == 1 and surely(value(source.node).stride[steps[0][0]] == 1))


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
    partly_read: list[tuple[OperandSource, Index]] = []
    passed: list[fx.Node] = []
    scale = 1.0
    while True:
        view = views.strided(position, axes, indexer)
        exact = value(node).dtype == dtype or not (narrowed or scale != 1)
        # Kernels broadcast over batch axes only. Behind an `expand` of the last two, elements are missing.
        if view is not None and exact and view.sizes[-2:] == tuple(indexer.size[axis] for axis in axes[-2:]):
            source = OperandSource(node, dtype, view, scale, tuple(passed))
            if views.covers(view, shape(node), indexer.zeros):
                found.append(source)
            else:
                partly_read.append((source, position))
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
        for source, position in reversed(partly_read):
            if (part := find_slice(slices_in, source.node, position, axes, indexer)) is not None:
                return replace(source, node=part.node, view=part.view, operand_slice=part)
    # A copy that the model makes to get a contiguous last axis is worth keeping.
    fast = [each for each in found if _unit_stride(each) and (value(each.node).visible or each is found[-1])]
    return (fast or found)[-1] if found else None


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
            found.append(OperandSource(node, dtype, view, passed=tuple(passed)))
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
