"""The generated functions that classify blocks of a mask: by value ranges, and exactly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import torch

from inductor_ext.ir import Expr
from inductor_ext.ir.expr import BOOL, COMPARISONS, INT, apply, const, index, simplify
from inductor_ext.ir.expr.simplify import FALSE, TRUE, both, either, negate, variable
from inductor_ext.ir.index import BLOCK, INT32_POSITIONS
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.score import direct_axes, plain_axis
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen.mods import IS_REAL, batch_position
from inductor_ext.lowerings.codegen.module import CLOSURE, Function, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect, Printer, names_in

# The least and the greatest value over a block; for bools, whether all hold and whether any may.
Span = tuple[Expr, Expr]
MIRRORED = {"gt": "lt", "ge": "le"}
POSITIONS = {"positions": "i0, i, j0, j"}
HUGE = 2**62  # sums of smaller numbers do not wrap around, as those of a sentinel such as `iinfo.min` do


def _loads(mask: Mask) -> Iterator[Expr]:
    return (node for expr in (mask.masked, mask.clear) for node in expr.walk() if node.op == "load")


@cache
def loads_of(mask: Mask) -> dict[int, Expr]:
    return {node.value: node for node in _loads(mask)}


@cache
def is_dense(mask: Mask) -> bool:
    """Whether the mask reads a tensor with an element for each pair of positions."""
    return any({"i", "j"} <= names_in(node) for node in _loads(mask))


def _stored_parts(node: Expr) -> set[Expr | None]:
    """The plainly indexed loads through which it depends on the query and the key, and None for any other way."""
    if not names_in(node) & {"i", "j", "i0", "j0"}:
        return set()
    if node.op in ("load", "index"):
        return {node if node.op == "load" and direct_axes(node) else None}
    return set().union(*map(_stored_parts, node.args))


@cache
def stored_loads(mask: Mask) -> tuple[Expr, ...]:
    """Those of a dense mask that is the same throughout a block wherever they are. Other masks have none.

    Nor has a mask for each head: that is mostly a bias, whose blocks a sample settles with far fewer registers.
    """
    if mask.per_head or not is_dense(mask):
        return ()
    parts = set().union(*(_stored_parts(expr) for expr in (mask.masked, mask.clear, mask.filled or FALSE)))
    return () if None in parts else tuple(sorted(filter(None, parts), key=repr))


class Ranges:
    """The spans of expressions over blocks. Functions take positions, and what `start` makes of a batch position."""

    def __init__(self, dtypes: Sequence[torch.dtype], rank: int, dialect: Dialect) -> None:
        self.start = Function({"b": batch_position(rank)}, [], [CLOSURE])
        self.root = Printer(dialect, dtypes)
        self.printer = self.root.fork()
        self.spans: dict[Expr, Span | None] = {}
        self.no_wrap: list[Expr] = []  # conditions without which the spans say nothing

    def of_floats(self, node: Expr) -> Span | None:
        """A mask must be exact, which they are not."""
        return None

    def _truth(self, node: Expr) -> Span:
        return self.span(node) or (FALSE, TRUE)

    def span(self, node: Expr) -> Span | None:
        if node not in self.spans:
            axes = names_in(node) & {"i", "j"}
            if node.dtype not in (BOOL, INT):
                self.spans[node] = self.of_floats(node)
            elif node.varies:
                self.spans[node] = None
            else:
                self.spans[node] = (
                    self._combine(node) if len(axes) == 2 else self._reduce(node) if axes else (node, node)
                )
        return self.spans[node]

    def _reduce(self, node: Expr) -> Span:
        if (axis := plain_axis(node)) and not self.printer.dialect.int64_index:
            last = f"tl.minimum({axis}0 + {BLOCK - 1}, {'NQ' if axis == 'i' else 'NK'} - 1)"
            first, end = (self.printer.let(text, INT32_POSITIONS) for text in (f"{axis}0", last))
            return variable(first, INT), variable(end, INT)
        printer, name = self.printer, self.printer.emit(node)

        def extreme(function: str) -> Expr:
            if node.dtype == BOOL:
                return variable(printer.let(f"tl.{function}({name}.to(tl.int32), 1, keep_dims=True) != 0"), BOOL)
            return variable(printer.let(f"tl.{function}({name}, 1, keep_dims=True)", printer.sizes[name]), INT)

        return extreme("min"), extreme("max")

    def _combine(self, node: Expr) -> Span | None:
        if node.op == "index":
            terms = simplify.split_terms(node.value)
            return self.span(apply("add", *map(index, terms))) if terms else None
        if node.dtype == BOOL and node.op in ("and", "or"):
            join = both if node.op == "and" else either
            (a, b), (c, d) = map(self._truth, node.args)
            return join(a, c), join(b, d)
        spans = [self.span(arg) for arg in node.args] if node.op != "load" else [None]
        known = [span for span in spans if span]
        if len(known) < len(spans):
            return None
        if node.dtype == BOOL and node.op == "not":
            return negate(known[0][1]), negate(known[0][0])
        if not all(arg.dtype == INT for arg in node.args):
            return None
        for arg, (low, high) in zip(node.args, known, strict=True):
            if node.op in ("add", "sub", "abs", "neg") and self._reads_int64(arg):
                self.no_wrap += [apply("gt", low, index(-HUGE)), apply("lt", high, index(HUGE))]
        return _of_integers(node.op, *known)

    def _reads_int64(self, node: Expr) -> bool:
        return any(part.op == "load" and self.root.dtypes[part.value].itemsize == 8 for part in node.walk())


class ClassifierCode(Ranges):
    def __init__(self, mask: Mask, rank: int, dialect: Dialect) -> None:
        super().__init__(mask.dtypes, rank, dialect)
        self.mask = mask

    def ranges(self) -> Function:
        """Returns whether each block is certain to be all masked, and all clear.

        It expects `i` and `j` to run along the last axis, so that terms of one position reduce over it.
        """
        names = []
        for expr in (self.mask.masked, self.mask.clear):
            holds = self._truth(expr)[0]
            names.append(self.printer.emit(both(holds, *self.no_wrap)))
        return self.start.then(POSITIONS, self.printer.take(), *names)

    def elements(self, checks_bounds: bool) -> Function:
        """Returns whether each element is masked, and whether it is clear, and whether it is filled."""
        scope = self.root.fork(**IS_REAL) if checks_bounds else self.root.fork()
        masked, clear = scope.emit(self.mask.masked), scope.emit(self.mask.clear)
        filled = scope.emit(self.mask.filled) if self.mask.filled else "False"
        return self.start.then(POSITIONS, scope.take(), masked, clear, filled)

    def stored(self) -> Function:
        """Returns the elements of each of `stored_loads`, as integers with their bits. It checks no bounds."""
        scope, tiles = self.root.fork(), []
        for node in stored_loads(self.mask):
            dtype, (pointer, _) = self.mask.dtypes[node.value], scope.address(node, aux_name(node.value))
            as_bits = f".to(tl.int{8 * dtype.itemsize}, bitcast=True)" if dtype.is_floating_point else ""
            tiles.append(scope.let(f'tl.load({pointer}, eviction_policy="evict_first"){as_bits}'))
        return self.start.then(POSITIONS, scope.take(), tuple_of(tiles))


def of_sums(op: str, x: Span, y: Span | None = None) -> Span | None:
    """For sums, differences, sizes and extremes, of integers and floats alike."""
    low, high = x
    if op == "neg":
        return apply("neg", high), apply("neg", low)
    if op == "abs":
        least = apply("maximum", apply("maximum", low, apply("neg", high)), const(0 if low.dtype == INT else 0.0))
        return least, apply("maximum", high, apply("neg", low))
    if y is not None and op in ("add", "maximum", "minimum", "clamp_min", "clamp_max"):
        return apply(op, low, y[0]), apply(op, high, y[1])
    return (apply(op, low, y[1]), apply(op, high, y[0])) if y is not None and op == "sub" else None


def _of_integers(op: str, x: Span, y: Span | None = None) -> Span | None:
    low, high = x
    if y is None or op not in COMPARISONS:
        return of_sums(op, x, y)
    if op in MIRRORED:
        return _of_integers(MIRRORED[op], y, x)
    if op in ("lt", "le"):
        return apply(op, high, y[0]), apply(op, low, y[1])
    always = both(apply("ge", low, y[1]), apply("ge", y[0], high))
    ever = both(apply("le", low, y[1]), apply("le", y[0], high))
    return (always, ever) if op == "eq" else (negate(ever), negate(always))
