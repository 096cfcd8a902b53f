"""Masks, biases and scales: computed inside the kernel where that pays, and read as tensors otherwise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.ir.expr import BOOL, FLOAT, INT, Expr, const, index, load
from inductor_ext.ir.expr.row_tables import as_row_table
from inductor_ext.ir.index import KEY, QUERY, FloorDiv, Mod
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.arithmetic import call, convert, store, where
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import Index, IterationSpace, broadcast, symbols
from inductor_ext.patterns.trace.graph import arg, first, info, origin, packet, rank, shape, value
from inductor_ext.patterns.trace.symints import expression_of, size_of

aten = torch.ops.aten

_TYPES = {FLOAT, torch.float16, torch.bfloat16, BOOL, INT, torch.int32, torch.int16, torch.int8, torch.uint8}
# Too slow to redo for each head, when a tensor can hold the result.
COSTLY = {"log", "log2", "log1p", "exp", "exp2", "expm1", "pow", "sin", "cos", "erf", "tanh", "sigmoid"}
_MAX_DEPTH, _MAX_NODES, _MAX_LOADS = 64, 64, 8
_FEW_NODES = 12  # for what varies with the query or the key but not both, and so is small as a tensor
_WIDEST_LEARNED_TABLE = 16  # columns. With 64, a backward takes three times as long as over the whole bias
_LONGEST = 2**26  # no dynamic length of attention is larger


@dataclass(frozen=True)
class Load:
    """One aux tensor as the kernel reads it: through a view with one axis per dimension, or by computed indices."""

    node: fx.Node
    view: View | None
    axes: frozenset[sympy.Symbol]


class Inliner:
    """Turns the producers of a mask, bias or scale into an expression. `loads` lists the tensors that it reads."""

    def __init__(self, space: IterationSpace, stops: set[fx.Node]) -> None:
        self.space, self.stops, self.indexer = space, stops, space.indexer()
        self.loads: list[Load] = []
        self.inlined: set[fx.Node] = set()
        self.soft_masks: set[fx.Node] = set()  # those that are inlined only to show their constant
        self._known: dict[tuple[fx.Node, Index], Expr] = {}
        self._loaded: dict[tuple[fx.Node, Index], Expr] = {}
        self._data: dict[sympy.Symbol, Expr] = {}  # positions that are read from tensors
        self._depth = 0

    def at(self, node: fx.Node, position: Index) -> Expr:
        """The node's element at a position: computed if that pays, and else loaded."""
        if (node, position) not in self._known:
            self._depth += 1
            try:
                inlined = self._inline(node, position) if self._may_inline(node, position) else None
            finally:
                self._depth -= 1
            if inlined is not None and self._pays(node, position, inlined):
                self.inlined.add(node)
                self._known[node, position] = inlined
            else:
                self._known[node, position] = self._load(node, position)
        return self._known[node, position]

    def _axes(self, position: Index) -> frozenset[sympy.Symbol]:
        found = symbols(position)
        found |= {axis for symbol in found if symbol in self._data for axis in self._data[symbol].symbols}
        return frozenset(found & self.space.sizes.keys())

    def _is_square(self, position: Index) -> bool:
        """Whether the position moves with both the query and the key."""
        return {QUERY, KEY} <= self._axes(position)

    def _may_inline(self, node: fx.Node, position: Index) -> bool:
        known = value(node)
        if node in self.stops or info(node).must_materialize or self._depth > _MAX_DEPTH or known.dtype not in _TYPES:
            return known.constant is not None
        if views.is_layout(node):
            # A gradient is written through a view, which must then reach the whole tensor.
            return not known.requires_grad or known.visible is None or views.keeps_all(node)
        return self._is_square(position) or not known.requires_grad or known.visible is None

    def _needs_atomics(self, expr: Expr) -> bool:
        """Whether it gathers from a learned tensor, other than a narrow row table, whose gradient is summed on chip."""
        if expr.op != "load" or (read := self.loads[expr.value]).view or not value(read.node).requires_grad:
            return False
        if (table := as_row_table(expr)) is None or value(read.node).dtype.itemsize != 2:
            return True
        columns = shape(read.node)[table.dim]
        return not (columns.is_Integer and columns <= _WIDEST_LEARNED_TABLE)

    def _pays(self, node: fx.Node, position: Index, expr: Expr) -> bool:
        """Whether `expr` is better than reading the node, which Inductor would then have to compute in full."""
        nodes = list(expr.walk())
        loads = [self.loads[each.value] for each in nodes if each.op == "load"]
        if value(node).visible is None:
            return len(loads) <= 2 * _MAX_LOADS
        gathers = [each for each in loads if each.view is None]
        if any(map(self._needs_atomics, nodes)):
            return False
        if not self._is_square(position):
            if expr.op == "load":
                return not gathers
            if self.space.has_few_queries and KEY in expr.symbols and not any(KEY in each.axes for each in loads):
                # From a cache's lengths a kernel works out which keys to read, and needs no launch before it.
                return len(nodes) <= 2 * _FEW_NODES and not _costs(nodes)
            is_cheap = len(nodes) <= _FEW_NODES and len(loads) <= 1 and not _costs(nodes)
            if is_cheap and loads and len(nodes) > 4:
                # Once stored, such a mask could not be told from a bias, and none of its tiles would be skipped.
                is_cheap = KEY in expr.symbols and not gathers and any(map(_is_soft_fill, nodes))
                if is_cheap:
                    self.soft_masks.add(node)
            return is_cheap
        squares = [each for each in loads if {QUERY, KEY} <= each.axes]
        if len(squares) > 1 and any(each.axes == self._axes(position) for each in squares if each.view):
            return False
        is_shared = any(self.space.sizes[axis] != 1 for axis in self.space.outer if axis not in self._axes(position))
        if is_shared and {each.view is None for each in squares} == {True, False}:
            return False  # a lookup by a stored index for each pair, which every batch position would repeat
        costly = _costs([each for each in nodes if {QUERY, KEY} <= each.symbols])
        return not costly and len(nodes) <= _MAX_NODES and len(loads) <= _MAX_LOADS

    def _load(self, node: fx.Node, position: Index) -> Expr:
        known = value(node)
        if known.dtype not in _TYPES | {torch.float64}:
            raise Decline(f"a mask or bias is {known.dtype}", node, "cast it to float32 outside the compiled code")
        if origin(node).op == "placeholder" and not known.requires_grad:  # Dynamo guards an input's strides
            strides = zip(position, known.stride, strict=True)
            position = tuple(sympy.S.Zero if size_of(stride) == 0 else at for at, stride in strides)
        if (node, position) not in self._loaded:
            axes = tuple(axis for axis in self.space.axes if axis in symbols(position))
            view = views.strided(position, axes, self.indexer)
            if view is not None and known.requires_grad and not views.covers(view, shape(node), self.space.zeros):
                view = None
            indices = map(index, axes) if view else map(self._expression, position)
            self._loaded[node, position] = load(len(self.loads), known.dtype, *indices)
            self.loads.append(Load(node, view, self._axes(position)))
        return self._loaded[node, position]

    def _expression(self, position: sympy.Expr) -> Expr:
        """A position as an expression, with the parts that come from tensors filled in."""
        if not position.free_symbols & self._data.keys():
            return index(position)
        if position in self._data:
            return self._data[position]
        if isinstance(position, sympy.Pow):
            return call("mul", self._expression(position.base), self._expression(position.base ** (position.exp - 1)))
        op = {sympy.Add: "add", sympy.Mul: "mul", FloorDiv: "floor_divide", Mod: "remainder"}[position.func]
        result, *rest = map(self._expression, position.args)
        for part in rest:
            result = call(op, result, part)
        return result

    def _position(self, expr: Expr, size: sympy.Expr) -> sympy.Expr:
        """An index tensor's value as a position. Negative ones count from the end."""
        expr = convert(expr, INT)
        if expr.op == "index" and expr.value.is_negative:
            return expr.value + size
        if expr.op == "index" and expr.value.is_nonnegative:
            return expr.value
        expr = where(call("lt", expr, const(0)), call("add", expr, index(size)), expr)
        symbol = next((symbol for symbol, known in self._data.items() if known == expr), None)
        symbol = sympy.Dummy(integer=True, nonnegative=True) if symbol is None else symbol
        self._data[symbol] = expr
        return symbol

    def _operand(self, node: fx.Node, position: Index) -> Expr:
        return self.at(node, broadcast(position, shape(node)))

    def _inline(self, node: fx.Node, position: Index) -> Expr | None:
        known = value(node)
        if known.constant is not None:
            return const(known.constant)
        if known.number is not None:
            return const(float(known.number)) if expression_of(known.number).is_number else None
        if views.is_layout(node):
            source = views.pull(node, position, self.indexer)
            return None if source is None else self.at(first(node), source)
        if pointwise.is_pointwise(node):
            if any(
                value(source).dtype == torch.float64 and value(source).constant is None
                for source in node.all_input_nodes
            ):
                return None
            result = pointwise.evaluate(node, lambda source: self._operand(source, position))
            return None if result is None else self._stored(node, result)
        rule = _RULES.get(packet(node))
        return rule(self, node, position) if rule else None

    def _stored(self, node: fx.Node, expr: Expr) -> Expr:
        dtype = value(node).dtype
        if expr.op == "index" and dtype == torch.int32 and self._fits_int32(expr.value):
            return expr
        if packet(node) in pointwise.SELECTS and dtype.is_floating_point:
            return expr  # its operands are rounded already
        return store(expr, dtype)

    def _fits_int32(self, position: sympy.Expr) -> bool:
        """Whether an index cannot overflow int32. Sums of positions cannot; products, as in a hash, may."""
        reach = 0
        for part, factor in self.indexer.terms(position).items():
            if (extent := self.indexer.extent(part)) is None:
                return False
            bound = abs(factor) * extent
            reach += bound.xreplace(dict.fromkeys(bound.free_symbols, sympy.Integer(_LONGEST)))
        return bool(reach < 2**31)

    # The rules for operators that make or gather elements: see `_RULES`.

    def inline_full(self, node: fx.Node, position: Index) -> Expr | None:
        fill = arg(node, 1)
        if isinstance(fill, (torch.SymFloat, torch.SymBool)):
            return None
        return self._stored(node, index(size_of(fill)) if isinstance(fill, torch.SymInt) else const(fill))

    def inline_arange(self, node: fx.Node, position: Index) -> Expr | None:
        start, step = (0, 1) if len(node.args) == 1 else (arg(node, 0), arg(node, 2, "step", 1))
        if not all(isinstance(each, (int, torch.SymInt)) for each in (start, step)):
            return None
        return self._stored(node, self._expression(sympy.expand(size_of(start) + size_of(step) * position[0])))

    def inline_eye(self, node: fx.Node, position: Index) -> Expr:
        return store(call("eq", *map(self._expression, position)), value(node).dtype)

    def triangle(self, node: fx.Node, position: Index, source: Expr) -> Expr:
        edge = self._expression(position[-2] + size_of(arg(node, 1, "diagonal", 0)))
        kept = call("le" if packet(node) is aten.tril else "ge", self._expression(position[-1]), edge)
        return call("and", kept, source) if source.dtype == BOOL else where(kept, source, const(0))

    def inline_triangle(self, node: fx.Node, position: Index) -> Expr:
        return self.triangle(node, position, self.at(first(node), position))

    def inline_detach(self, node: fx.Node, position: Index) -> Expr | None:
        return None if value(first(node)).requires_grad else self.at(first(node), position)

    def inline_stack(self, node: fx.Node, position: Index) -> Expr | None:
        """One part of it, as of a grid's stacked coordinates."""
        dim = arg(node, 1, "dim", 0) % rank(node)
        if not position[dim].is_Integer or value(node).requires_grad:
            return None
        return self._stored(node, self.at(arg(node, 0)[position[dim]], position[:dim] + position[dim + 1 :]))

    def inline_index(self, node: fx.Node, position: Index) -> Expr | None:
        source, indices = first(node), arg(node, 1)
        given = [dim for dim, each in enumerate(indices) if each is not None]
        if any(value(indices[dim]).dtype not in (INT, torch.int32) for dim in given):
            return None
        # The index tensors' dimensions stand in their place if they are adjacent, and first if not.
        count = max(rank(indices[dim]) for dim in given)
        start = given[0] if given[-1] - given[0] == len(given) - 1 else 0
        shared, rest = position[start : start + count], iter(position[:start] + position[start + count :])
        found = tuple(
            self._position(self._operand(indices[dim], shared), size) if dim in given else next(rest)
            for dim, size in enumerate(shape(source))
        )
        return self.at(source, broadcast(found, shape(source)))

    def _lookup(self, source: fx.Node, dim: int, at: Expr, others: Index) -> Expr:
        found = (*others[:dim], self._position(at, shape(source)[dim]), *others[dim:])
        return self.at(source, broadcast(found, shape(source)))

    def inline_embedding(self, node: fx.Node, position: Index) -> Expr | None:
        if value(node).requires_grad:
            return None  # its gradient has options of its own
        return self._lookup(first(node), 0, self.at(arg(node, 1), position[:-1]), position[-1:])

    def inline_index_select(self, node: fx.Node, position: Index) -> Expr | None:
        if not position:
            return None
        dim, indices = arg(node, 1) % rank(node), arg(node, 2)
        at = self._operand(indices, position[dim : dim + 1])
        return self._lookup(first(node), dim, at, position[:dim] + position[dim + 1 :])

    def inline_gather(self, node: fx.Node, position: Index) -> Expr | None:
        if not position or rank(first(node)) != rank(node):
            return None
        dim = arg(node, 1) % rank(node)
        return self._lookup(first(node), dim, self.at(arg(node, 2), position), position[:dim] + position[dim + 1 :])


_RULES: dict[Any, Callable[[Inliner, fx.Node, Index], Expr | None]] = {
    aten.full: Inliner.inline_full,
    aten.arange: Inliner.inline_arange,
    aten.eye: Inliner.inline_eye,
    aten.tril: Inliner.inline_triangle,
    aten.triu: Inliner.inline_triangle,
    aten.detach: Inliner.inline_detach,
    aten.stack: Inliner.inline_stack,
    aten.index: Inliner.inline_index,
    aten.embedding: Inliner.inline_embedding,
    aten.index_select: Inliner.inline_index_select,
    aten.gather: Inliner.inline_gather,
}


def _is_soft_fill(node: Expr) -> bool:
    """Whether it is a constant such as -1e4 or -1e9: above any bias, and short of what masks every score."""
    size = abs(node.value) if node.op == "const" else 0
    return 8192 <= size < 1e30 and size != torch.finfo(torch.float16).max


def _costs(nodes: list[Expr]) -> bool:
    return any(each.op in COSTLY for each in nodes)
