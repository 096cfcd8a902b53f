"""Mods as passes of their own: for kernels that cannot apply them, and for the backward."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache

import sympy

from inductor_ext.ir import KEY, QUERY, Expr, batch_axis
from inductor_ext.ir.attention import OUTPUT
from inductor_ext.ir.expr import FLOAT, columns, const, index, load, simplify
from inductor_ext.ir.index import COLUMN
from inductor_ext.lowerings.analysis.row_gradients import source_gradients
from inductor_ext.lowerings.backends.base import UnscaledSum
from inductor_ext.lowerings.backends.portable import calls
from inductor_ext.lowerings.backends.portable.configs import Tiling, rows_in
from inductor_ext.lowerings.backends.portable.context import KERNELS
from inductor_ext.lowerings.backends.portable.launches import body_of, context_for, launch_kernel
from inductor_ext.lowerings.backends.portable.reduction import summed
from inductor_ext.lowerings.call import OPERAND_NAMES, source_names
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.mods import batch_position, problem_argument
from inductor_ext.lowerings.codegen.module import Body, Function, KernelCall, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.codegen.rows import (
    RowPrinter,
    RowTensor,
    piece_width,
    pieces_of,
    power_of_two,
    row_dialect,
    sources_of,
)
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer, TensorMeta, aux_strides
from inductor_ext.lowerings.sizes import ceil_div, hint

TILE_ELEMENTS = 4096
_TILE = sympy.Symbol("tile", integer=True, nonnegative=True)


@dataclass(frozen=True)
class _Store:
    place: Expr  # as a load of the element that is written
    value: Expr
    sums_rows: bool = False  # each tile writes one row: the sum of its own


@dataclass(frozen=True)
class _Pass:
    """All that the text of one such kernel depends on."""

    name: str
    tensors: tuple[RowTensor, ...]
    stores: tuple[_Store, ...]
    row: str
    rank: int
    axes: tuple[int, ...]
    block: int
    dialect: Dialect


def _print_store(printer: RowPrinter, store: _Store, width: int) -> list[str]:
    tensor, found = printer.tensors[store.place.value], []
    size = tensor.widths[0] if tensor.widths else 1
    for piece in (each for each in pieces_of(size, 0, power_of_two(size), min(width, power_of_two(size))) if each.real):
        values = printer.tile(store.value, piece, tensor.dtype)
        pointers, conditions = printer.row_address(printer.placed(store.place, piece))
        if store.sums_rows:
            values = printer.let(f"tl.sum({values}, 0)[None, :]")
        # A piece of one column has no lanes to give its pointers the tile's shape.
        pointers += f" + {piece.lanes} * 0" if piece.real == 1 else ""
        conditions += [f"({piece.lanes} < 1)"] if piece.real == 1 else []
        found.append(tuple_of([pointers, values, " & ".join(conditions) or "True"]))
    return found


@lru_cache(maxsize=1024)
def _body(own: _Pass) -> Body:
    printer = RowPrinter(own.dialect, (), tensors=own.tensors, row=own.row)
    sizes = [(own.tensors[store.place.value].widths or (1,))[0] for store in own.stores]
    for size in sizes:
        values = (store.value for store, each in zip(own.stores, sizes, strict=True) if each == size)
        printer.sum_pieces[size] = piece_width(values, size, power_of_two(size))
    stores = (
        _print_store(printer, store, printer.sum_pieces[size]) for store, size in zip(own.stores, sizes, strict=True)
    )
    results = tuple_of(text for each in stores for text in each)
    parameters = {"b": batch_position(own.rank), "tile": "tile", own.row: own.row, "ok": "ok"}
    function = Function(parameters, [f"{own.row}0 = {own.row}", *printer.take()], [results])
    config = {"block": own.block, "axes": own.axes, "stores": function}
    problem = problem_argument(own.rank, aux=tuple_of(function.needs))
    arguments = {"problem": problem, "length": "NQ" if own.row == "i" else "NK"}
    return body_of([KernelCall(f"{KERNELS}.rows", "row_pass", config, arguments)], own.name)


class _Rows:
    """Builds one pass over the rows of a role. Its slots are the mod's sources, and then the tensors added here."""

    def __init__(self, problem: Problem, role: str) -> None:
        attention = problem.attention
        self.problem, self.role, self.mod = problem, role, attention.mods[role]
        operand = attention.value if role == "output" else getattr(attention, role)
        self.width, self.row = operand.head_dim, KEY if role in ("key", "value") else QUERY
        self.axes = tuple(axis for axis, spans in enumerate(operand.spans) if spans or role == "output")
        self.length = problem.extents[self.row.name]
        self.tensors = sources_of(self.mod, source_names(attention, role))
        self.block = max(1, rows_in(TILE_ELEMENTS, max(self.width, *(w for x in self.tensors for w in x.widths), 1)))
        if problem.device.interpreted:
            self.block = min(128, power_of_two(hint(self.length)))
        self.stores: list[_Store] = []
        self.integers: dict[str, Integer] = {}
        self.buffers: dict[str, Buffer] = {}
        self.after = LaunchPlan()

    def matrix(self, name: str, meta: TensorMeta | None = None, row: sympy.Symbol | None = None) -> Expr:
        """An element of a tensor `[*batch, length, columns]`, which is the problem's own unless it has a `meta`."""
        meta = meta or self.problem.tensors[name]
        self.integers |= aux_strides(name, meta)
        self.tensors.append(RowTensor(name, meta.dtype, (hint(meta.shape[-1]),)))
        batch = (batch_axis(axis) if axis in self.axes else 0 for axis in range(len(self.problem.batch)))
        return load(len(self.tensors) - 1, meta.dtype, *map(index, (*batch, row or self.row, COLUMN)))

    def with_output(self, expr: Expr, name: str) -> Expr:
        """`expr`, with the attention's own result read from this tensor."""
        return simplify.substitute(expr, {simplify.variable(OUTPUT): self.matrix(name)})

    def store_gradient(self, slot: int, gradient: Expr) -> None:
        """Where several rows read one element, through float32 partials that are summed afterwards."""
        source, name = self.tensors[slot], f"D{self.tensors[slot].name}"
        read = next(each for each in columns.loads_in([self.mod.expr]) if each.value == slot)
        rows, target = read.args[: len(read.args) - len(source.widths)], self.problem.tensors[name]
        if {self.row, *map(batch_axis, self.axes)} <= read.symbols:
            self.tensors.append(replace(source, name=name))
            own = (index(COLUMN),) if source.widths else ()
            self.stores.append(_Store(Expr("load", FLOAT, (*rows, *own), len(self.tensors) - 1), gradient))
            return
        has_rows, problem = self.row in read.symbols, self.problem
        batch = (size if axis in self.axes else 1 for axis, size in enumerate(problem.batch))
        width = source.widths[0] if source.widths else 1
        partials = Buffer(
            f"P{source.name}", (*batch, self.length if has_rows else ceil_div(self.length, self.block), width)
        )
        meta = TensorMeta.contiguous(partials.shape)
        self.buffers[partials.name] = partials
        self.stores.append(
            _Store(self.matrix(partials.name, meta, None if has_rows else _TILE), gradient, not has_rows)
        )
        stride = {at.value: each for at, each in zip(rows, target.strides, strict=False)}
        positions = (*map(batch_axis, range(len(problem.batch))), self.row)
        strides = (*(stride.get(position, 0) for position in positions), target.strides[-1] if source.widths else 0)
        self.after += summed(problem, partials, meta, name, TensorMeta(target.dtype, partials.shape, strides))

    def plan(self, name: str) -> LaunchPlan:
        problem, device = self.problem, self.problem.device
        dialect = row_dialect(self.mod, "tl", device.interpreted, problem.int64_index)
        parts = (tuple(self.tensors), tuple(self.stores), self.row.name, len(problem.batch), self.axes, self.block)
        grid = ceil_div(self.length, self.block)
        for axis in self.axes:
            grid *= problem.batch[axis]
        return launch(problem, _body(_Pass(name, *parts, dialect)), grid, self.integers, self.buffers) + self.after


def plan_operands(problem: Problem, roles: Collection[str]) -> LaunchPlan:
    """Fills Q, K and V, where they are among `roles` and have a mod."""

    def plan(role: str) -> LaunchPlan:
        rows = _Rows(problem, role)
        rows.stores.append(_Store(rows.matrix(OPERAND_NAMES[role]), rows.mod.expr))
        return rows.plan(f"{role}_mod")

    mods = {role: mod for role, mod in problem.attention.mods.items() if role in roles and role in OPERAND_NAMES}
    if not any(mod.looks_up for mod in mods.values()):
        return joined(map(plan, mods))
    check = launch_kernel(problem, calls.check_keys, context_for(problem, Tiling(16, 16, 4, 1)), problem.batch_heads)
    return check + joined(map(plan, mods))


def plan_output(problem: Problem) -> LaunchPlan:
    """From OUT to Y."""
    if problem.attention.output_mod is None:
        return LaunchPlan()
    rows = _Rows(problem, "output")
    rows.stores.append(_Store(rows.matrix("Y"), rows.with_output(rows.mod.expr, "OUT")))
    return rows.plan("output_mod")


def plan_output_gradients(problem: Problem) -> LaunchPlan:
    """From DY to DO and each row's delta, and to the gradients of the mod's sources."""
    if problem.attention.output_mod is None:
        return LaunchPlan()
    rows = _Rows(problem, "output")
    found, saved = source_gradients(rows.mod, rows.width, rows.matrix("DY")), rows.matrix("OUT32")
    found = {key: simplify.substitute(expr, {simplify.variable(OUTPUT): saved}) for key, expr in found.items()}
    rows.stores.append(_Store(rows.matrix("DO"), found[OUTPUT]))
    rounded = Expr("round_to", FLOAT, (found[OUTPUT],), problem.tensors["DO"].dtype)
    deltas = rows.matrix("DELTAS", TensorMeta.contiguous(problem.workspace["DELTAS"].shape))
    rows.stores.append(_Store(deltas, columns.row_sum(simplify.mul(simplify.fold_node(rounded), saved), rows.width)))
    for slot in _learned(rows):
        rows.store_gradient(slot, found.get(slot, simplify.ZERO))
    return rows.plan("output_mod_backward")


def plan_query_gradients(problem: Problem, dq: UnscaledSum | None) -> LaunchPlan:
    """From DQ, or from the sum that a kernel has left in its place, to the gradients of the mod's sources."""
    if problem.attention.query.mod is None or not problem.attention.query.needs_grad:
        return LaunchPlan()
    rows = _Rows(problem, "query")
    if dq is None:
        upstream = rows.matrix("DQ")
    else:
        rows.buffers[dq.buffer.name] = dq.buffer
        upstream = simplify.mul(rows.matrix(dq.buffer.name, dq.meta), const(dq.scale))
    found = source_gradients(rows.mod, rows.width, upstream)
    for slot in _learned(rows):
        rows.store_gradient(slot, found[slot])
    return rows.plan("query_mod_backward")


def _learned(rows: _Rows) -> list[int]:
    return [slot for slot, source in enumerate(rows.mod.sources) if source.needs_grad]
