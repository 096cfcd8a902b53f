"""Gradients of captured tensors: from per-row, per-key or per-pair values to the tensor's own shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inductor_ext.ir import batch_axis
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.lowerings.backends.portable.backward import plane_size
from inductor_ext.lowerings.backends.portable.configs import Tiling, repair_tiling, spares, tilings
from inductor_ext.lowerings.backends.portable.context import bind, variant_for
from inductor_ext.lowerings.backends.portable.reduction import layout, summed
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, ceil_div, strides
from inductor_ext.lowerings.steps import Scratch

CHUNK_ELEMENTS = 2**24  # per-pair values held at once by the reproducible path
COPY_ELEMENTS = 2**20  # small tables are summed in many copies, so that atomics rarely meet


def _extents(call: Call) -> dict[str, int]:
    return {**{f"b{axis}": size for axis, size in enumerate(call.batch)}, "i": call.queries, "j": call.keys}


def _covering_axes(call: Call, slot: int) -> tuple[str | None, ...] | None:
    """The load's axes, if it reads each element of its tensor at exactly one place along them."""
    axes, extents = call.analysis.direct_axes(slot), _extents(call)
    shape = call.tensors[f"T{slot}"].shape
    return axes if axes is not None and shape == tuple(extents[axis] if axis else 1 for axis in axes) else None


def _read_shape(call: Call, slot: int) -> list[int]:
    """`[*batch, queries, keys]`, with 1 along the positions that the load ignores."""
    read = {symbol.name for symbol in call.analysis.loads[slot].symbols}
    return [size if name in read else 1 for name, size in _extents(call).items()]


def _scatterer(call: Call, slot: int) -> Callable[[Tensors, Tensor, Tensor, int], None]:
    """Adds values at `[*batch, rows from first, keys]` to a contiguous total, where the load reads them."""
    load, batch, keys, device = call.analysis.loads[slot], call.batch, call.keys, call.device
    params = [call.scalars[f"p{n}"] for n in range(call.analysis.attention.params)]
    count, deterministic = len(call.analysis.attention.aux), call.deterministic

    def scatter(tensors: Tensors, total: Tensor, values: Tensor, first: int) -> None:
        rows = torch.arange(first, first + values.shape[-2], device=device)
        names = positions(batch, rows, torch.arange(keys, device=device), params)
        captured = [tensors[f"T{n}"] for n in range(count)]
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        for arg, size, stride in zip(load.args, total.shape, total.stride(), strict=True):
            offsets = offsets + evaluate(arg, names, captured, device).clamp(0, size - 1) * stride
        offsets, values = offsets.expand(values.shape).reshape(-1), values.reshape(-1)
        if deterministic:  # this one sorts the offsets, whatever torch's own switch says
            total.view(-1).index_put_((offsets,), values, accumulate=True)
        else:
            total.view(-1).index_add_(0, offsets, values)

    return scatter


def _placed(call: Call, slot: int, name: str, values: Tensor) -> Run:
    """Sums the scratch called `name` into the gradient of a tensor that the load covers."""
    axes, gradient = _covering_axes(call, slot), call.tensors[f"DT{slot}"]
    assert axes is not None
    stride = dict(zip(axes, gradient.stride(), strict=True))
    view = torch.empty_strided(_read_shape(call, slot), [stride.get(axis, 0) for axis in _extents(call)], device="meta")
    return summed(call, name, values, f"DT{slot}", view)


def _line(call: Call, slot: int) -> Run:
    """Finishes a gradient that a pass has left for each row or for each key."""
    name, along_keys = f"G{slot}", slot in call.analysis.key_slots
    values = layout(*call.batch, *((1, call.keys) if along_keys else (call.queries, 1)))
    if _covering_axes(call, slot) is not None:
        return _placed(call, slot, name, values)
    scatter, shape = _scatterer(call, slot), _read_shape(call, slot)

    def gathered(tensors: Tensors) -> None:
        total = tensors[name].new_zeros(tensors[f"DT{slot}"].shape)
        scatter(tensors, total, tensors[name].view(values.shape).sum_to_size(shape), 0)
        tensors[f"DT{slot}"].copy_(total)

    return gathered


def _zero(name: str, tensors: Tensors) -> None:
    tensors[name].zero_()


def build_lines(call: Call) -> Run:
    """All the gradients that do not vary with both the query and the key. Those that nothing reaches are zero."""
    slots = [slot for slot in range(len(call.analysis.attention.aux)) if f"DT{slot}" in call.tensors]
    lines = [_line(call, slot) for slot in slots if f"G{slot}" in call.tensors]
    unreached = [slot for slot in slots if f"G{slot}" not in call.tensors and slot not in call.analysis.tile_slots]
    return compiler.chain([*lines, *(partial(_zero, f"DT{slot}") for slot in unreached)])


class _Pairs:
    """The kernel for the gradient of one tensor that varies with both the query and the key."""

    def __init__(self, call: Call, slot: int, tiling: Tiling) -> None:
        self.call, self.slot, self.tiling = call, slot, tiling
        symbols = call.analysis.loads[slot].symbols
        self.shared = tuple(axis for axis in range(len(call.batch)) if batch_axis(axis) not in symbols)
        self.members = math.prod(call.batch[axis] for axis in self.shared)
        self.positions = call.positions // self.members
        self.rows = ceil_div(call.queries, tiling.outer) * tiling.outer
        self.splits = max(1, min(self.members // 8, 8 * call.processors // self._programs(self.rows)))

    def _programs(self, rows: int) -> int:
        return self.positions * (rows // self.tiling.outer) * ceil_div(self.call.keys, self.tiling.inner)

    def _bind(self, stage: str, first: int, rows: int, splits: int, extra: dict[str, int]) -> Run:
        variant = variant_for(self.call, "backward_pairs", stage, self.tiling, shared=self.shared, slot=self.slot)
        scalars = {"POSITIONS": self.positions, "SHARED": self.members, "SPLITS": splits, "FIRST": first, "CHUNK": rows}
        scalars.update({**plane_size(self.call), **extra})
        return bind(self.call, variant, self._programs(rows) * splits, scalars)

    def direct(self) -> Run:
        name = f"DT{self.slot}"
        return self._bind("direct", 0, self.rows, 1, strides(name, self.call.tensors[name]))

    def _dense(self, first: int, rows: int, splits: int) -> tuple[Run, Tensor]:
        """The steps that fill PAIRS, and its layout without the rows past the last query."""
        pairs = layout(splits, *_read_shape(self.call, self.slot)[:-2], rows, self.call.keys)
        scratch, kernel = (
            Scratch(self.call.device, {"PAIRS": pairs.shape}),
            self._bind("dense", first, rows, splits, {}),
        )
        return compiler.chain([scratch, kernel]), pairs[..., : self.call.queries - first, :]

    def in_shares(self) -> Run:
        fill, values = self._dense(0, self.rows, self.splits)
        return compiler.chain([fill, _placed(self.call, self.slot, "PAIRS", values)])

    def in_chunks(self) -> Run:
        """Reproducible, in memory linear in the length: torch sorts the indices of each chunk of rows."""
        outer, name, scatter = self.tiling.outer, f"DT{self.slot}", _scatterer(self.call, self.slot)
        rows = min(self.rows, max(1, CHUNK_ELEMENTS // (self.positions * self.call.keys * outer)) * outer)
        chunks = {first: self._dense(first, rows, 1) for first in range(0, self.call.queries, rows)}

        def run(tensors: Tensors) -> None:
            total = tensors["MAX"].new_zeros(tensors[name].shape)
            for first, (fill, values) in chunks.items():
                fill(tensors)
                scatter(tensors, total, tensors.pop("PAIRS")[0, ..., : values.shape[-2], :], first)
            tensors[name].copy_(total)

        return run

    def zero_tables(self, copies: int) -> Run:
        call = self.call
        shape = (copies, *call.tensors[f"DT{self.slot}"].shape)
        return compiler.zeroed({"TABLES": shape}, compiler.Target(call.device, call.card, call.wide))

    def through_tables(self, stage: str, splits: int, copies: int) -> Run:
        """Adds to TABLES, and sums them into the gradient."""
        name = f"DT{self.slot}"
        gradient = self.call.tensors[name]
        tables = layout(copies, *gradient.shape)
        extra = {**strides("TABLES", tables[0]), "COPIES": copies, "COPY_STRIDE": gradient.numel()}
        kernel = self._bind(stage, 0, self.rows, splits, extra)
        return compiler.chain([kernel, summed(self.call, "TABLES", tables, name, gradient)])

    def by_atomics(self) -> Run:
        size = self.call.tensors[f"DT{self.slot}"].numel()
        copies = max(1, min(COPY_ELEMENTS // max(size, 1), self._programs(self.rows), 509))
        return compiler.chain([self.zero_tables(copies), self.through_tables("scatter", self.splits, copies)])


def build_pairs(call: Call, slot: int, tiling: Tiling) -> Run:
    pairs = _Pairs(call, slot, tiling)
    if _covering_axes(call, slot) is not None:
        return pairs.direct() if pairs.splits == 1 else pairs.in_shares()
    return pairs.in_chunks() if call.deterministic else pairs.by_atomics()


def around_pairs(call: Call, slot: int | None, fast: Candidate) -> Candidate:
    """Completes a backward whose fast path also sums the gradient of the bias in `slot`, if there is one."""
    if slot is None:
        return fast
    pairs = _Pairs(call, slot, repair_tiling(call, "queries", call.queries))
    repair = partial(pairs.through_tables, "repair", 1, 1)
    builders: list[Callable[[], Run]] = [partial(pairs.zero_tables, 1), fast.build, repair]
    return Candidate(fast.name, lambda: compiler.chain(compiler.build_all(builders, call.device)), pair_slot=slot)


def pair_candidates(call: Call, slot: int) -> tuple[list[Candidate], list[Candidate]]:
    def candidate(tiling: Tiling) -> Candidate:
        return Candidate(f"triton {tiling}", partial(build_pairs, call, slot, tiling))

    options = tilings(call, "pairs", call.queries)
    return [*map(candidate, options)], [*map(candidate, spares(options[0]))]
