"""Prints a `RowMod` for a tile of rows.

A row is cut into equal pieces of columns where its expression changes, as between RoPE's halves. In each piece the
choices are then settled and the loads contiguous, and pieces share the loads that they have in common.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from inductor_ext.ir import KEY, QUERY, Expr, RowMod
from inductor_ext.ir.attention import OUTPUT
from inductor_ext.ir.expr import COMPARISONS, columns, const, index, simplify
from inductor_ext.ir.index import COLUMN
from inductor_ext.lowerings.codegen.mods import batch_position
from inductor_ext.lowerings.codegen.module import CLOSURE, Function, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect, Printer, names_in

_NARROWEST, _MOST_PIECES = 16, 8
_LINE_BYTES = 128


@dataclass(frozen=True)
class RowTensor:
    """A kernel argument that is addressed by row. Its dimensions are those of a `ModSource`."""

    name: str
    dtype: torch.dtype
    widths: tuple[int, ...]
    computed: int = 0


@dataclass(frozen=True)
class Piece:
    start: int
    width: int  # a power of two
    real: int  # columns that are not padding

    @property
    def lanes(self) -> sympy.Symbol:
        """The column within the piece."""
        name = f"d{self.width}" + ("" if self.real == self.width else f"_of_{self.real}")
        return sympy.Symbol(name, integer=True, nonnegative=True)


def _changes(values: Sequence[object]) -> set[int]:
    return {at for at in range(1, len(values)) if values[at] != values[at - 1]}


def _truths(comparison: Expr, lanes: sympy.Symbol, count: int) -> list[bool] | None:
    """The table of a comparison that depends on the column alone."""
    if (
        comparison.op not in COMPARISONS
        or comparison.symbols != {lanes}
        or {x.op for x in comparison.args} != {"index"}
    ):
        return None
    difference = (comparison.args[0].value - comparison.args[1].value).xreplace({lanes: COLUMN})
    compare = getattr(int, f"__{comparison.op}__")
    return [compare(each, 0) for each in columns.table(difference, range(count))]


def piece_width(exprs: Iterable[Expr], size: int, padded: int) -> int:
    """The widest pieces in which expressions of `size` columns do not change. Finer changes are left to each lane."""
    cuts: set[int] = set()
    for node in (node for expr in exprs for node in columns.walk_row(expr)):
        tables = [
            columns.table(x.value - COLUMN, range(size))
            for x in node.args
            if node.op == "load" and columns.is_column(x)
        ]
        for found in map(_changes, [*tables, _truths(node, COLUMN, size) or ()]):
            cuts |= found if len(found) < _MOST_PIECES else set()
    width = math.gcd(padded, *cuts)
    return width if width >= max(_NARROWEST, padded // _MOST_PIECES) else padded


def pieces_of(size: int, start: int, padded: int, width: int) -> list[Piece]:
    return [Piece(at, width, max(0, min(width, size - at))) for at in range(start, start + padded, width)]


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass
class RowPrinter(Printer):
    """The rows are the variable `row`, a column of positions that are real where `ok` holds. See also `uniform`."""

    tensors: Sequence[RowTensor] = ()
    row: str = "i"
    sum_pieces: dict[int, int] = field(default_factory=dict)  # by a row's size: the width of its pieces
    # By slot: the chunks of a tile of these rows that the kernel gives as `source0` and so on.
    given: Mapping[int, Sequence[int]] = field(default_factory=dict)
    narrowest: int = 1  # of the pieces that a thread can cut from such a tile by itself
    _pieces: dict[sympy.Symbol, Piece] = field(default_factory=dict)
    _unwidened: dict[Expr, str] = field(default_factory=dict)

    def _lanes(self, piece: Piece) -> sympy.Symbol:
        if piece.lanes not in self._pieces:
            self._pieces[piece.lanes], ns = piece, self.dialect.ns
            layout = f", gl.SliceLayout(0, {self.row}.type.layout)" if ns == "gl" else ""
            self.lines.append(f"{piece.lanes} = {ns}.arange(0, {piece.width}{layout})[None, :]")
        return piece.lanes

    def placed(self, expr: Expr, piece: Piece) -> Expr:
        """`expr` in one piece: in terms of its lanes, and with all that is the same in them worked out."""
        lanes, real = self._lanes(piece), range(piece.start, piece.start + piece.real)

        def place(node: Expr) -> Expr:
            if columns.is_column(node):
                form = columns.simplest(node.value, real)
                if (offset := form - columns.PARTNER).is_Integer:
                    return index(columns.PARTNER.xreplace({COLUMN: lanes}) + offset + piece.start)
                return index(form.xreplace({COLUMN: lanes + piece.start}))
            if (truths := _truths(node, lanes, piece.real)) and len(set(truths)) == 1:
                return const(truths[0])
            return simplify.fold_node(node)

        return columns.rewrite_row(expr, place)

    def _is_real(self, piece: Piece) -> str:
        return f"({self._lanes(piece)} < {piece.real})"

    def _column_check(self, at: Expr, width: int) -> list[str]:
        """The conditions without which a column, in any lane, may lie outside `width`."""
        lanes = next(iter(at.symbols), None)
        count = 1 if lanes is None else self._pieces[lanes].width
        values = columns.table(at.value.xreplace({lanes: COLUMN} if lanes else {}), range(count))
        low, high = ([f"({self.emit(at)} >= 0)"], [f"({self.emit(at)} < {width})"])
        return (low if min(values) < 0 else []) + (high if max(values) >= width else [])

    def row_address(self, node: Expr) -> tuple[str, list[str]]:
        """The pointers of a load, and the conditions under which they are real."""
        tensor, rows = self.tensors[node.value], {QUERY, KEY}
        count = len(node.args) - len(tensor.widths)
        pointer, conditions = tensor.name, ["ok"] if self.row in names_in(node) else []
        for dim, at in sorted(enumerate(node.args), key=lambda pair: (pair[0] >= count, bool(rows & pair[1].symbols))):
            if at != index(0):
                position = self.emit(at)
                pointer += f" + {self._long(position) if self.dialect.int64_index else position} * {tensor.name}_s{dim}"
            if dim >= count:
                conditions += self._column_check(at, tensor.widths[dim - count])
            elif dim >= count - tensor.computed:
                position = self.emit(at)
                conditions += [f"({position} >= 0)", f"({position} < {tensor.name}_n{dim})"]
        return pointer, conditions

    def is_in_range(self, exprs: Iterable[Expr]) -> str:
        """Whether all the computed indices of these expressions' loads are, in each real row."""
        conditions = []
        for read in columns.loads_in(exprs):
            tensor = self.tensors[read.value]
            end = len(read.args) - len(tensor.widths)
            for dim in range(end - tensor.computed, end):
                at = self.emit(read.args[dim])
                conditions += [f"({at} >= 0)", f"({at} < {tensor.name}_n{dim})"]
        return self.let(f"(ok == 0) | ({' & '.join(dict.fromkeys(conditions)) or 'ok'})")

    def _from_given(self, node: Expr) -> str | None:
        """A load as a piece of a given tile, if it is one."""
        lanes = next(iter(node.args[-1].symbols), None) if node.value in self.given else None
        if lanes is None or not (start := node.args[-1].value - lanes).is_Integer:
            return None
        width = self._pieces[lanes].width
        for number, chunk in enumerate(self.given[node.value]):
            if width >= self.narrowest and start % width == 0 and 0 <= start <= chunk - width:
                piece = f"piece_of(source{node.value}[{number}], {start}, {width})"
                return f"gl.convert_layout({piece}, {self.row}.type.layout)"
            start -= chunk
        return None

    def _raw_load(self, node: Expr) -> str:
        """In the tensor's own type. The other column of each pair is loaded as a vector, and swapped in registers."""
        if node in self._unwidened:
            return self._unwidened[node]
        last = node.args[-1] if self.tensors[node.value].widths else index(0)
        lanes = next(iter(last.symbols), None)
        offset = last.value - columns.PARTNER.xreplace({COLUMN: lanes}) if lanes else sympy.S.Half
        if offset.is_Integer:
            loaded = self._raw_load(Expr("load", node.dtype, (*node.args[:-1], index(lanes + offset)), node.value))
            text = f"swap_pairs({loaded})"
            text = f"gl.convert_layout({text}, {loaded}.type.layout)" if self.dialect.ns == "gl" else text
        elif piece := self._from_given(node):
            text = piece
        else:
            pointer, conditions = self.row_address(node)
            mask = f", mask={' & '.join(conditions)}, other=0" if conditions else ""
            text = f"{self.dialect.ns}.load({pointer}{mask})"
        self._unwidened[node] = self.let(text)
        return self._unwidened[node]

    def _load(self, node: Expr) -> str:
        return self.held(self._raw_load(node), self.tensors[node.value].dtype)

    def _print(self, node: Expr) -> str:
        if node.op != "row_sum":
            return super()._print(node)
        size, padded, ns = node.value, power_of_two(node.value), self.dialect.ns
        width = self.sum_pieces.get(size) or piece_width(node.args, size, padded)
        terms = []
        for piece in (each for each in pieces_of(size, 0, padded, width) if each.real):
            term = self.placed(node.args[0], piece)
            is_whole = piece.real == piece.width and piece.lanes in term.symbols
            terms.append(self.emit(term) if is_whole else f"{ns}.where({self._is_real(piece)}, {self.emit(term)}, 0.0)")
        return self.let(f"{ns}.sum({' + '.join(terms)}, 1)[:, None]")

    def _is_copy(self, node: Expr, piece: Piece, dtype: torch.dtype) -> bool:
        """Whether whole tiles of the type are only chosen among, and are zero outside the real rows."""
        if node.op == "where":
            return all(self._is_copy(arg, piece, dtype) for arg in node.args[1:])
        is_tile = self.row in names_in(node) and piece.lanes in node.symbols and piece.real == piece.width
        return node.op == "load" and is_tile and self.tensors[node.value].dtype == dtype

    def _copied(self, node: Expr) -> str:
        if node.op == "load":
            return self._raw_load(node)
        return self.let(
            f"{self.dialect.ns}.where({self.emit(node.args[0])}, {', '.join(map(self._copied, node.args[1:]))})"
        )

    def tile(self, expr: Expr, piece: Piece, dtype: torch.dtype) -> str:
        """One piece as a whole tile of `dtype`, with zeros in its padding and past the last row."""
        node = self.placed(expr, piece) if piece.real else simplify.ZERO
        # A plain copy stays in its type, so that Triton can load it straight into shared memory.
        if self._is_copy(node, piece, dtype) and not self.dialect.interpreted:
            return self._copied(node)
        is_whole = piece.real == piece.width and piece.lanes in node.symbols
        real = "ok" if is_whole else f"ok & {self._is_real(piece)}"
        return self.let(self.dialect.narrow(f"{self.dialect.ns}.where({real}, {self.emit(node)}, 0.0)", dtype))

    def side_by_side(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        halves = names[: len(names) // 2], names[len(names) // 2 :]
        return self.let(f"side_by_side({', '.join(map(self.side_by_side, halves))})")


def sources_of(mod: RowMod, names: Sequence[str]) -> list[RowTensor]:
    return [
        RowTensor(name, source.dtype, source.widths, source.computed)
        for name, source in zip(names, mod.sources, strict=True)
    ]


def row_dialect(mod: RowMod, ns: str, interpreted: bool = False, int64_index: bool = False) -> Dialect:
    """The hardware's quick tanh and division are finer than bfloat16 alone."""
    return Dialect(ns, interpreted, int64_index, approximates=mod.dtype == torch.bfloat16 and not interpreted)


class RowCode:
    """The functions that apply one mod inside an attention kernel. Each takes the closure of `hoist(b, aux)`.

    A Gluon kernel also passes the `sources` whose tiles it holds. `given` has their chunks, by slot.
    """

    def __init__(
        self,
        mod: RowMod,
        names: Sequence[str],
        row: str,
        rank: int,
        dialect: Dialect,
        ones: Sequence[str] = (),
        given: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self.given = given or {}
        self._sources = {} if given is None else {"sources": tuple_of(f"source{slot}" for slot in given)}
        self.mod, self.row, self.dialect, self.tensors = mod, row, dialect, sources_of(mod, names)
        self.hoist = Function({"b": batch_position(rank)}, [f"{name} = 1" for name in ones], [CLOSURE])

    @property
    def aux(self) -> str:
        """The argument of `hoist`. Ask only once all functions are made."""
        return tuple_of(self.hoist.needs)

    def _printer(self, narrowest: int = 1) -> RowPrinter:
        return RowPrinter(self.dialect, (), tensors=self.tensors, row=self.row, given=self.given, narrowest=narrowest)

    def width_of_pieces(self, size: int, chunks: Sequence[int]) -> int:
        return min(piece_width([self.mod.expr], size, power_of_two(sum(chunks))), *chunks)

    def operand(self, size: int, chunks: Sequence[int]) -> Function:
        """Takes the rows, any one of each row's block, and `ok`. Returns the tile, in chunks of these widths."""
        width = self.width_of_pieces(size, chunks)
        printer, is_cut, names = self._printer(width), width < min(chunks), []
        printer.sum_pieces = {size: width} if is_cut else {}
        for number, chunk in enumerate(chunks):
            pieces = pieces_of(size, sum(chunks[:number]), chunk, width if is_cut else chunk)
            names.append(printer.side_by_side([printer.tile(self.mod.expr, each, self.mod.dtype) for each in pieces]))
        rows = {name: name for name in (self.row, f"{self.row}0", "ok")}
        return self.hoist.then(rows | self._sources, printer.take(), tuple_of(names))

    def in_range(self, *others: Expr) -> Function | None:
        """Takes the rows and `ok`. Returns whether the user's indices are, here and in `others`."""
        if not self.mod.looks_up:
            return None
        printer, rows = self._printer(), {self.row: self.row, "ok": "ok"}
        name = printer.is_in_range([self.mod.expr, *others])
        return self.hoist.then(rows, [f"{self.row}0 = {self.row}", *printer.take()], name)

    def position(self, expr: Expr) -> Function:
        """Takes the rows and `ok`. Returns this integer of each."""
        printer = self._printer()
        name = printer.emit(expr)
        return self.hoist.then({"i": "i", "ok": "ok"}, ["i0 = i", *printer.take()], name)

    def output(self, size: int, chunks: Sequence[int]) -> Function:
        """Takes the attention's own result in such chunks too. Returns the site's, in float32."""
        printer, results, names = self._printer(), [f"{OUTPUT}{number}" for number in range(len(chunks))], []
        for number, chunk in enumerate(chunks):
            expr = simplify.substitute(self.mod.expr, {simplify.variable(OUTPUT): simplify.variable(results[number])})
            (piece,) = pieces_of(size, sum(chunks[:number]), chunk, chunk)
            names.append(printer.emit(printer.placed(expr, piece)))
        parameters = {"tile": tuple_of(results), "i": "i", "ok": "ok", **self._sources}
        return self.hoist.then(parameters, ["i0 = i", *printer.take()], tuple_of(names))

    def _streamed(self, axes: frozenset[sympy.Symbol], early: Collection[int]) -> Iterator[Expr]:
        """A load of the first element of each cache line in the rows that no other batch position reads."""
        for read in {read.value: read for read in columns.loads_in([self.mod.expr])}.values():
            tensor, rows = self.tensors[read.value], read.args[:-1]
            if len(tensor.widths) == 1 and axes <= read.symbols and not (tensor.computed or read.value in early):
                starts = range(0, tensor.widths[0], _LINE_BYTES // tensor.dtype.itemsize)
                yield from (Expr("load", read.dtype, (*rows, index(start)), read.value) for start in starts)

    def cache_lines(self, axes: frozenset[sympy.Symbol], early: Collection[int]) -> Function:
        """Takes real rows. Returns pointers to the lines worth a prefetch: not those of slots that are read `early`."""
        printer = self._printer()
        pointers = [printer.let(printer.row_address(read)[0]) for read in self._streamed(axes, early)]
        return self.hoist.then({self.row: self.row}, printer.take(), tuple_of(pointers))
