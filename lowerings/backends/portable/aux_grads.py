"""Gradients of aux tensors: from values for each row, key or pair to the tensor's own shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from inductor_ext.ir import KEY, Expr, batch_axis
from inductor_ext.ir.expr import index
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.expr.row_tables import RowTable
from inductor_ext.lowerings.analysis.score import direct_axes
from inductor_ext.lowerings.backends.base import Choice
from inductor_ext.lowerings.backends.portable import calls
from inductor_ext.lowerings.backends.portable.configs import Tiling, fallback_tilings, fixup_tiling, tilings
from inductor_ext.lowerings.backends.portable.context import BiasTarget
from inductor_ext.lowerings.backends.portable.launches import context_for, launch_kernel
from inductor_ext.lowerings.backends.portable.reduction import summed
from inductor_ext.lowerings.call import aux_grad_name, aux_name
from inductor_ext.lowerings.codegen.launches import zeroing
from inductor_ext.lowerings.plan import AtenCall, Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta, aux_strides, long_stride
from inductor_ext.lowerings.sizes import Int, ceil_div, fixed, hint, product

CHUNK_ELEMENTS = 2**24  # values for pairs that the reproducible path holds at once
COPY_ELEMENTS = 2**20  # small tables are summed in many copies, so that atomics rarely meet


class Reading:
    """How a load reads its tensor, along positions that have these `extents`."""

    def __init__(self, problem: Problem, load: Expr, extents: Mapping[str, Int] | None = None) -> None:
        self.problem, self.load, self.extents = problem, load, extents or problem.extents
        self.name, self.gradient = aux_grad_name(load.value), problem.tensors[aux_grad_name(load.value)]

    @property
    def covers(self) -> bool:
        """Whether it reads each element at exactly one place along its axes."""
        axes, shape = direct_axes(self.load), self.gradient.shape
        return axes is not None and shape == tuple(self.extents[axis] if axis else 1 for axis in axes)

    @property
    def shape(self) -> tuple[Int, ...]:
        """`[*batch, queries, keys]`, with 1 along the positions that it ignores."""
        read = {symbol.name for symbol in self.load.symbols}
        return tuple(size if name in read else 1 for name, size in self.extents.items())

    def placed(self, buffer: Buffer, values: TensorMeta) -> LaunchPlan:
        """Sums the buffer into the gradient, which the load covers."""
        stride = dict(zip(direct_axes(self.load) or (), self.gradient.strides, strict=True))
        target = TensorMeta(self.gradient.dtype, self.shape, tuple(stride.get(axis, 0) for axis in self.extents))
        return summed(self.problem, buffer, values, self.name, target)


def scatter_add(
    total: Tensor,
    values: Tensor,
    aux: Sequence[Tensor],
    shape: Sequence[int],
    read_shape: Sequence[int],
    batch: Sequence[int],
    params: Sequence[int],
    first_row: int,
    load: Expr,
    deterministic: bool,
) -> None:
    """Adds values of `shape`, cut and summed to `read_shape`, to a contiguous total where the load reads them."""
    device, (*_, rows, keys) = values.device, read_shape
    values = values.view(shape)
    values = (values[..., :rows, :keys] if rows > 1 or keys > 1 else values).sum_to_size(read_shape)
    names = positions(batch, torch.arange(rows, device=device) + first_row, torch.arange(keys, device=device), params)
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for at, size, stride in zip(load.args, total.shape, total.stride(), strict=True):
        offsets = offsets + evaluate(at, names, aux, device).clamp(0, size - 1) * stride
    offsets, values = offsets.expand(read_shape).reshape(-1), values.reshape(-1)
    if deterministic:  # this one sorts the offsets, whatever torch's own switch says
        total.view(-1).index_put_((offsets,), values, accumulate=True)
    else:
        total.view(-1).index_add_(0, offsets, values)


def zero(tensor: Tensor) -> None:
    tensor.zero_()


def copy(target: Tensor, values: Tensor) -> None:
    target.copy_(values)


class _Gathered:
    """The gradient of a tensor that the load does not cover, by torch's own scatter."""

    def __init__(self, reading: Reading) -> None:
        self.problem, self.reading = reading.problem, reading
        self.total = Buffer(f"TOTAL{reading.load.value}", reading.gradient.shape)

    def add(self, values: Buffer, shape: Sequence[Int], read_shape: Sequence[Int], first_row: int = 0) -> LaunchPlan:
        problem = self.problem
        tensors = {"total": self.total.name, "values": values.name, "aux": problem.aux_names}
        sizes = {
            "shape": tuple(shape),
            "read_shape": tuple(read_shape),
            "batch": problem.batch,
            "params": problem.params,
        }
        constants = {"first_row": first_row, "load": self.reading.load, "deterministic": problem.options.deterministic}
        return LaunchPlan((AtenCall(scatter_add, tensors, sizes, constants),), (values,))  # type: ignore[arg-type]

    def around(self, additions: LaunchPlan) -> LaunchPlan:
        start = LaunchPlan((AtenCall(zero, {"tensor": self.total.name}),), (self.total,))
        end = LaunchPlan((AtenCall(copy, {"target": self.reading.name, "values": self.total.name}),))
        return start + additions + end


def _finished(reading: Reading, buffer: Buffer, shape: Sequence[Int], columns: Int) -> LaunchPlan:
    """From the first `columns` of a buffer with this shape to the gradient."""
    if reading.covers:
        return reading.placed(buffer, replace(TensorMeta.contiguous(shape), shape=(*shape[:-1], columns)))
    gathered = _Gathered(reading)
    return gathered.around(gathered.add(buffer, shape, reading.shape))


def _plan_line(problem: Problem, slot: int) -> LaunchPlan:
    """Finishes a gradient that a pass has left for each row or for each key."""
    buffer, along_keys = problem.workspace[f"G{slot}"], slot in problem.analysis.key_slots
    shape = (*problem.batch, *((1, problem.seqlen_k) if along_keys else (problem.seqlen_q, 1)))
    return _finished(Reading(problem, problem.analysis.loads[slot]), buffer, shape, shape[-1])


def plan_table(problem: Problem, table: RowTable, by_row: Buffer) -> LaunchPlan:
    """Finishes the gradient of a row table, which a pass has left for each row and each of its padded columns."""
    columns = problem.tensors[aux_name(table.slot)].shape[table.dim]
    reading = Reading(problem, table.at(index(KEY)), {**problem.extents, KEY.name: columns})
    return _finished(reading, by_row, by_row.shape, columns)


def plan_lines(problem: Problem) -> LaunchPlan:
    """All the gradients that do not vary with both the query and the key. Those that nothing reaches are zero."""
    plan = LaunchPlan()
    for slot in range(len(problem.attention.aux)):
        if aux_grad_name(slot) in problem.tensors and f"G{slot}" in problem.workspace:
            plan += _plan_line(problem, slot)
        elif aux_grad_name(slot) in problem.tensors and slot not in problem.analysis.tile_slots:
            plan += LaunchPlan((AtenCall(zero, {"tensor": aux_grad_name(slot)}),))
    return plan


def dbias_tables(problem: Problem, slot: int, copies: int = 1) -> Buffer:
    """Copies of a gradient in float32, which kernels add to."""
    return Buffer(f"TABLES{slot}", (copies, *problem.tensors[aux_grad_name(slot)].shape))


class _DBias:
    """The kernel for the gradient of one tensor that varies with both the query and the key."""

    def __init__(self, problem: Problem, slot: int, tiling: Tiling, is_fixup: bool = False) -> None:
        self.problem, self.slot, self.tiling, self.name = problem, slot, tiling, aux_grad_name(slot)
        self.reading = Reading(problem, problem.analysis.loads[slot])
        self.gradient, symbols = self.reading.gradient, self.reading.load.symbols
        self.shared = tuple(axis for axis in range(len(problem.batch)) if batch_axis(axis) not in symbols)
        self.context = context_for(problem, tiling, shared=self.shared, slot=slot, is_fixup=is_fixup)
        self.members = product(problem.batch[axis] for axis in self.shared)
        self.matrices = product(size for axis, size in enumerate(problem.batch) if axis not in self.shared)
        self.rows = ceil_div(problem.seqlen_q, tiling.outer) * tiling.outer
        self.num_splits = max(
            1, min(hint(self.members) // 8, 8 * problem.device.num_sms // hint(self._tiles(self.rows)))
        )

    def _tiles(self, rows: Int) -> Int:
        return self.matrices * (rows // self.tiling.outer) * ceil_div(self.problem.seqlen_k, self.tiling.inner)

    def _launch(
        self, target: BiasTarget, rows: Int, num_splits: int, integers: Mapping[str, Int], buffers: Mapping[str, Buffer]
    ) -> LaunchPlan:
        own = {
            "MATRICES": self.matrices,
            "MEMBERS": self.members,
            "SPLITS": num_splits,
            "FIRST_ROW": 0,
            "NUM_ROWS": rows,
        }
        context, grid = replace(self.context, bias_target=target), self._tiles(rows) * num_splits
        return launch_kernel(self.problem, calls.backward_dbias, context, grid, {**own, **integers}, buffers)

    def direct(self) -> LaunchPlan:
        return self._launch(BiasTarget.GRADIENT, self.rows, 1, aux_strides(self.name, self.gradient), {})

    def _dense(self, rows: Int, num_splits: int) -> Buffer:
        return Buffer(f"DBIAS{self.slot}", (num_splits, *self.reading.shape[:-2], rows, self.problem.seqlen_k))

    def in_splits(self) -> LaunchPlan:
        dense = self._dense(self.rows, self.num_splits)
        values = replace(TensorMeta.contiguous(dense.shape), shape=(*dense.shape[:-2], *self.problem.lengths))
        fill = self._launch(BiasTarget.DENSE, self.rows, self.num_splits, {}, {"DBIAS": dense})
        return fill + self.reading.placed(dense, values)

    def in_chunks(self) -> LaunchPlan:
        """Reproducible, in memory linear in the length: torch sorts the indices of each chunk of rows."""
        problem, outer, gathered = self.problem, self.tiling.outer, _Gathered(self.reading)
        tiles = max(1, CHUNK_ELEMENTS // (hint(self.matrices * problem.seqlen_k) * outer))
        rows = min(hint(self.rows), tiles * outer)
        dense, chunks = self._dense(rows, 1), fixed(ceil_div(problem.seqlen_q, rows))

        def chunk(number: int) -> LaunchPlan:
            first, (_, *batch, _, keys) = number * rows, dense.shape
            real_rows = rows if number < chunks - 1 else problem.seqlen_q - first
            fill = self._launch(BiasTarget.DENSE, rows, 1, {"FIRST_ROW": first}, {"DBIAS": dense})
            return fill + gathered.add(dense, dense.shape[1:], (*batch, real_rows, keys), first)

        return gathered.around(joined(map(chunk, range(chunks))))

    def through_tables(self, num_splits: int, copies: int) -> LaunchPlan:
        """Adds to the tables, which are zeroed before, and sums them into the gradient."""
        tables, each = dbias_tables(self.problem, self.slot, copies), TensorMeta.contiguous(self.gradient.shape)
        integers = {**aux_strides("TABLES", each), "COPIES": copies, "COPY_STRIDE": long_stride(each.numel)}
        add = self._launch(BiasTarget.ATOMIC, self.rows, num_splits, integers, {"TABLES": tables})
        return add + summed(self.problem, tables, TensorMeta.contiguous(tables.shape), self.name, self.gradient)

    def by_atomics(self) -> LaunchPlan:
        copies = max(1, min(COPY_ELEMENTS // max(hint(self.gradient.numel), 1), hint(self._tiles(self.rows)), 509))
        return zeroing(self.problem, [dbias_tables(self.problem, self.slot, copies)]) + self.through_tables(
            self.num_splits, copies
        )


def plan_dbias(problem: Problem, slot: int, tiling: Tiling) -> LaunchPlan:
    dbias = _DBias(problem, slot, tiling)
    if dbias.reading.covers:
        return dbias.direct() if dbias.num_splits == 1 else dbias.in_splits()
    return dbias.in_chunks() if problem.options.deterministic else dbias.by_atomics()


def dbias_choices(problem: Problem, slot: int, fallbacks: bool = False) -> list[Choice]:
    options = tilings(problem, "pairs", problem.seqlen_q)
    options = fallback_tilings(options[0]) if fallbacks else options
    return [Choice(f"triton {tiling}", partial(plan_dbias, problem, slot, tiling)) for tiling in options]


def plan_dbias_fixup(problem: Problem, slot: int) -> LaunchPlan:
    """Completes a bias's gradient that a fast path has summed in one of `dbias_tables`."""
    return _DBias(problem, slot, fixup_tiling(problem, "queries", problem.seqlen_q), is_fixup=True).through_tables(1, 1)
