"""The work on a row of an operand or of the output, as an expression: pointwise, shuffles, joins, gathers and norms."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir.binding import View
from inductor_ext.ir.expr import FLOAT, Expr, columns, const, index, load
from inductor_ext.ir.index import COLUMN
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.arithmetic import NARROW, call, convert, where
from inductor_ext.patterns.match.inline import COSTLY, Inliner
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import ONE, ZERO, Index, IterationSpace, symbols
from inductor_ext.patterns.trace.graph import arg, first, is_tensor, packet, rank, shape, value

aten = torch.ops.aten

LOOKUPS = {aten.index, aten.embedding, aten.index_select}
_NORMS = {aten.native_layer_norm, aten._fused_rms_norm}
_MAX_SHUFFLES = 4  # distinct ways in which the columns of one tensor with a gradient move
_MAX_WIDTH = 1024  # of a row that is summed


@dataclass(frozen=True)
class RowSource:
    """A tensor that a mod reads. Its view has the dimensions of a `ModSource`."""

    node: fx.Node
    view: View
    computed: int
    widths: tuple[int, ...]


class Unreadable(Exception):
    """The mod cannot read this tensor in the way that its users do."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


def is_alias(node: fx.Node) -> bool:
    """Whether it is a view, or the tensor itself as operations see it that run without gradients."""
    return views.is_layout(node) or packet(node) is aten.detach


def _is_given(node: fx.Node) -> bool:
    is_free = packet(node) in (aten.detach, aten.view_as_real)
    return value(node).visible is not None or (is_free and value(first(node)).visible is not None)


def has_rule(node: fx.Node) -> bool:
    if not is_tensor(node):
        return packet(node) in _NORMS
    kind = packet(node)
    return views.is_layout(node) or pointwise.is_pointwise(node) or kind in _RULES or kind in LOOKUPS


class RowInliner(Inliner):
    """Inlines the nodes of a `region` at the positions of one operand. `sources` lists what the result reads.

    It computes in float32 without the roundings between, as Inductor does.
    """

    def __init__(
        self,
        space: IterationSpace,
        stops: set[fx.Node],
        region: Collection[fx.Node],
        axes: frozenset[sympy.Symbol],
        width: int,
        may_inline: Callable[[fx.Node], bool],
    ) -> None:
        super().__init__(space, stops)
        self._is_wanted = may_inline
        self.region, self.axes, self.indexer = region, axes, space.indexer(sympy.Integer(width))
        self.sources: list[RowSource] = []
        self.absorbed: set[fx.Node] = set()
        self.given: dict[fx.Node, Expr] = {}  # nodes that the kernel has, at the position where they are asked for
        self._columns = tuple(range(width))  # for which the expression at hand counts

    @contextlib.contextmanager
    def _on_columns(self, own: tuple[int, ...], width: int | None = None) -> Iterator[None]:
        """With a `width`, `d` runs along another row."""
        before = self._columns, self._known, self.indexer
        self._columns, self._known = own, {}
        self.indexer = self.indexer if width is None else self.space.indexer(sympy.Integer(width))
        try:
            yield
        finally:
            self._columns, self._known, self.indexer = before

    def at(self, node: fx.Node, position: Index) -> Expr:
        return self.given[node] if node in self.given else super().at(node, position)

    def looked_up(self, indices: fx.Node, position: Index, size: sympy.Expr) -> Expr:
        """An index tensor's element, as a position in a dimension of this size."""
        return self._expression(self._position(self.at(indices, position), size))

    def _is_own(self, node: fx.Node, position: Index) -> bool:
        """Whether the node is worked out for each row anyway. A smaller one would be redone for each head."""
        return node in self.region and self.axes <= self._axes(position)

    def _may_inline(self, node: fx.Node, position: Index) -> bool:
        known = value(node)
        if self._is_own(node, position) or known.constant is not None or known.number is not None:
            return True
        # Cheap work on a table, such as the lookup of this step's angles, is not worth a launch.
        is_cheap = views.is_layout(node) or packet(node) in (*LOOKUPS, aten.arange) or pointwise.is_pointwise(node)
        is_small = not self.axes <= self._axes(position) and not known.requires_grad and not self.given
        return is_cheap and is_small and self._is_wanted(node) and super()._may_inline(node, position)

    def _pays(self, node: fx.Node, position: Index, expr: Expr) -> bool:
        if self._is_own(node, position):
            self.absorbed.add(node)
            return True
        nodes = list(expr.walk())
        return len(nodes) <= 16 and not any(each.op in COSTLY for each in nodes)

    def _stored(self, node: fx.Node, expr: Expr) -> Expr:
        return convert(expr, FLOAT) if node in self.region else super()._stored(node, expr)

    def _inline(self, node: fx.Node, position: Index) -> Expr | None:
        rule = _RULES.get(packet(node)) if node in self.region else None
        return rule(self, node, position) if rule else super()._inline(node, position)

    def _split(self, node: fx.Node, position: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        """A position's part that does not move with the column, and the part that does, with any constant."""
        terms = sympy.Add.make_args(sympy.expand(position))
        moving = [term for term in terms if term.has(COLUMN)]
        if any(term.free_symbols != {COLUMN} for term in moving):
            raise Unreadable(node)
        column = sympy.Add(*moving, *(term for term in terms if term.is_Integer))
        if not moving or (len(values := set(columns.table(column, self._columns))) == 1 and column != COLUMN):
            return sympy.expand(position - column + (values.pop() if moving else column)), ZERO
        return sympy.expand(position - column), column

    def _load(self, node: fx.Node, position: Index) -> Expr:
        known = value(node)
        if not _is_given(node) or known.dtype not in (*NARROW, FLOAT, torch.int32, torch.int64, torch.bool):
            raise Unreadable(node)
        parts = [self._split(node, at) for at in position]
        widths, moving, rows = [], [], []
        for dim, (row, column) in enumerate(parts):
            if column != 0:
                width, start = self._row_within(node, dim, row, column)
                widths.append(width)
                moving.append((dim, column - start))
                row += start
            rows.append(row)
        view, indices, computed = self._row_view(node, tuple(rows), {dim for dim, _ in moving})
        view = View(
            (*view.sizes, *map(sympy.Integer, widths)), (*view.moves, *(((dim, ONE),) for dim, _ in moving)), view.start
        )
        source = RowSource(node, view, computed, tuple(widths))
        if source not in self.sources:
            self.sources.append(source)

        def element(*own: sympy.Expr) -> Expr:
            moved = (index(columns.simplest(column, self._columns)) for column in own)
            return load(self.sources.index(source), known.dtype, *indices, *moved)

        if not known.requires_grad or not moving:
            return element(*(column for _, column in moving))
        if len(moving) > 1:
            raise Unreadable(node)
        return self._by_offset(node, moving[0][1], element)

    def _row_within(self, node: fx.Node, dim: int, row: sympy.Expr, column: sympy.Expr) -> tuple[int, int]:
        """The width and the start of the run of one dimension that the columns read. It may hold all heads in turn."""
        values, strides = columns.table(column, self._columns), self.indexer.terms(row).values()
        if row == 0:
            size = shape(node)[dim]
            if not size.is_Integer and value(node).requires_grad:
                raise Unreadable(node)
            return int(size) if size.is_Integer else max(values) + 1, 0
        width = min((int(stride) for stride in strides if stride.is_Integer), default=0)
        if width <= 0 or max(values) // width != min(values) // width:
            raise Unreadable(node)
        return width, min(values) // width * width

    def _row_view(self, node: fx.Node, rows: Index, has_column: set[int]) -> tuple[View, list[Expr], int]:
        """A dimension for each axis that moves linearly, and for each computed index. Also the indices."""
        computed = [
            dim
            for dim, at in enumerate(rows)
            if at != 0 and not (self._is_linear(at) and self.indexer.within(at, shape(node)[dim]))
        ]
        if has_column.intersection(computed):
            raise Unreadable(node)
        linear = tuple(ZERO if dim in computed else at for dim, at in enumerate(rows))
        axes = tuple(axis for axis in self.space.axes if axis in symbols(linear))
        view = views.strided(linear, axes, self.indexer)
        assert view is not None
        sizes, moves = (shape(node)[dim] for dim in computed), (((dim, ONE),) for dim in computed)
        indices = [*map(index, axes), *(self._expression(rows[dim]) for dim in computed)]
        return View((*view.sizes, *sizes), (*view.moves, *moves), view.start), indices, len(computed)

    def _is_linear(self, position: sympy.Expr) -> bool:
        return views.strided((position,), self.space.axes, self.indexer) is not None

    def _by_offset(self, node: fx.Node, column: sympy.Expr, element: Callable[[sympy.Expr], Expr]) -> Expr:
        """A load as a choice among loads whose columns can be traced back, as its gradient needs."""
        if columns.inverse(columns.simplest(column, self._columns)) is not None:
            return element(column)
        offsets = columns.table(column - COLUMN, self._columns)
        if len(distinct := sorted(set(offsets))) > _MAX_SHUFFLES:
            raise Unreadable(node)
        result = None
        for offset in distinct:
            with self._on_columns(tuple(at for at, own in zip(self._columns, offsets, strict=True) if own == offset)):
                found = element(COLUMN + offset)
            result = (
                found if result is None else where(call("eq", index(column - COLUMN), const(offset)), found, result)
            )
        assert result is not None
        return result

    # The rules for the operators that only a row has: see `_RULES`.

    def _choose(self, node: fx.Node, at: sympy.Expr, pieces: list[tuple[sympy.Expr, Callable[[], Expr]]]) -> Expr:
        """The first piece that ends after `at`."""
        (end, element), *rest = pieces
        if not rest:
            return element()
        if at.free_symbols & self._data.keys():
            raise Unreadable(node)  # kernels would check the looked-up index against each piece
        row, column = self._split(node, at)
        if column == 0:
            if self.indexer.within(row, end) or (row - end).is_nonnegative:
                return element() if self.indexer.within(row, end) else self._choose(node, at, rest)
            condition = call("lt", self._expression(row), index(end))
            return where(condition, element(), self._choose(node, at, rest))
        if row != 0 or not end.is_Integer:
            raise Unreadable(node)
        is_inside = dict(zip(self._columns, (x < end for x in columns.table(column, self._columns)), strict=True))
        found = []
        for side, build in ((True, element), (False, lambda: self._choose(node, at, rest))):
            if own := tuple(each for each in self._columns if is_inside[each] == side):
                with self._on_columns(own):
                    found.append(build())
        return found[0] if len(found) == 1 else where(call("lt", index(column), index(end)), *found)

    def inline_cat(self, node: fx.Node, position: Index) -> Expr | None:
        dim, start, pieces = arg(node, 1, "dim", 0) % rank(node), ZERO, []

        def element(piece: fx.Node, at: sympy.Expr) -> Callable[[], Expr]:
            return lambda: convert(self.at(piece, (*position[:dim], sympy.expand(at), *position[dim + 1 :])), FLOAT)

        for piece in arg(node, 0):
            if rank(piece) == rank(node) and shape(piece)[dim] != 0:
                pieces.append((start + shape(piece)[dim], element(piece, position[dim] - start)))
                start += shape(piece)[dim]
        return self._choose(node, position[dim], pieces)

    def inline_stack(self, node: fx.Node, position: Index) -> Expr | None:
        dim = arg(node, 1, "dim", 0) % rank(node)

        def element(piece: fx.Node) -> Callable[[], Expr]:
            return lambda: convert(self.at(piece, position[:dim] + position[dim + 1 :]), FLOAT)

        pieces = [(sympy.Integer(number + 1), element(piece)) for number, piece in enumerate(arg(node, 0))]
        return self._choose(node, position[dim], pieces)

    def inline_roll(self, node: fx.Node, position: Index) -> Expr | None:
        shifts, dims = arg(node, 1), arg(node, 2, "dims", ())
        if len(dims) != 1 or not isinstance(shifts[0], int) or not (size := shape(node)[dims[0]]).is_Integer:
            return None
        dim, shift = dims[0] % rank(node), shifts[0] % size

        def element(at: sympy.Expr) -> Callable[[], Expr]:
            return lambda: convert(self.at(first(node), (*position[:dim], at, *position[dim + 1 :])), FLOAT)

        pieces = [(shift, element(position[dim] - shift + size)), (size, element(position[dim] - shift))]
        return self._choose(node, position[dim], pieces)

    def _row(self, source: fx.Node, dim: int, others: Index) -> tuple[Expr, int] | None:
        """The elements of a whole row along one dimension, and their number."""
        width, parts = shape(source)[dim], [self._split(source, at) for at in others]
        if not width.is_Integer or not 1 < width <= _MAX_WIDTH or any(column != 0 for _, column in parts):
            return None
        rows = tuple(row for row, _ in parts)
        with self._on_columns(tuple(range(width)), int(width)):
            return convert(self.at(source, (*rows[:dim], COLUMN, *rows[dim:])), FLOAT), int(width)

    def _reduced(self, node: fx.Node, position: Index, dims: Any) -> tuple[Expr, int] | None:
        dims, source = [dims] if isinstance(dims, int) else dims or (), first(node)
        if len(dims) != 1:
            return None
        dim = dims[0] % rank(source)
        return self._row(source, dim, position[:dim] + position[dim + (rank(node) == rank(source)) :])

    def inline_sum(self, node: fx.Node, position: Index) -> Expr | None:
        row = self._reduced(node, position, arg(node, 1, "dim"))
        return row and columns.row_sum(*row)

    def inline_mean(self, node: fx.Node, position: Index) -> Expr | None:
        row = self._reduced(node, position, arg(node, 1, "dim"))
        return row and _mean(*row)

    def inline_variance(self, node: fx.Node, position: Index) -> Expr | None:
        is_known = node.target is aten.var.correction
        if not is_known or (row := self._reduced(node, position, arg(node, 1, "dim"))) is None:
            return None
        correction: Any = node.kwargs.get("correction")
        count = row[1] - (1 if correction is None else correction)
        return _mean_square(call("sub", row[0], _mean(*row)), row[1], count) if count > 0 else None

    def inline_length(self, node: fx.Node, position: Index) -> Expr | None:
        if arg(node, 1, "ord", 2) != 2 or (row := self._reduced(node, position, arg(node, 2, "dim"))) is None:
            return None
        square = _mean_square(*row, count=1)
        is_zero = call("eq", square, const(0.0))  # there torch gives no gradient, and `sqrt` an infinite one
        return where(is_zero, const(0.0), call("sqrt", where(is_zero, const(1.0), square)))

    def inline_norm(self, node: fx.Node, position: Index) -> Expr | None:
        """The first result of a layer norm or of an RMS norm."""
        norm = first(node)
        if node.args[1] != 0 or norm not in self.region or len(norm.users) != 1 or len(arg(norm, 1)) != 1:
            return None
        if (row := self._row(first(norm), rank(node) - 1, position[:-1])) is None:
            return None
        (elements, width), own, is_centred = row, self.at(first(norm), position), packet(norm) is aten.native_layer_norm
        weight, bias, eps = norm.args[2:] if is_centred else (arg(norm, 2), None, arg(norm, 3))
        if not isinstance(eps, float):
            return None
        if is_centred:
            elements, own = (call("sub", each, _mean(elements, width)) for each in (elements, own))
        result = call("mul", own, call("rsqrt", call("add", _mean_square(elements, width, width), const(eps))))
        for op, factor in (("mul", weight), ("add", bias)):
            if isinstance(factor, fx.Node):
                result = call(op, result, self.at(factor, position[-1:]))
        self.absorbed.add(norm)
        return result


def _mean(elements: Expr, width: int) -> Expr:
    return call("mul", columns.row_sum(elements, width), const(1 / width))


def _mean_square(elements: Expr, width: int, count: float) -> Expr:
    total = columns.row_sum(call("mul", elements, elements), width)
    return total if count == 1 else call("mul", total, const(1 / count))


_RULES: dict[Any, Callable[[RowInliner, fx.Node, Index], Expr | None]] = {
    aten.cat: RowInliner.inline_cat,
    aten.stack: RowInliner.inline_stack,
    aten.roll: RowInliner.inline_roll,
    aten.sum: RowInliner.inline_sum,
    aten.mean: RowInliner.inline_mean,
    aten.var: RowInliner.inline_variance,
    aten.linalg_vector_norm: RowInliner.inline_length,
    operator.getitem: RowInliner.inline_norm,
}
