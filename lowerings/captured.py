"""Gradients of captured tensors: from per-row, per-key or per-pair values to the tensor's own shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inductor_ext.ir import batch_axis
from inductor_ext.lowerings import launch
from inductor_ext.lowerings.backward import plane_size
from inductor_ext.lowerings.evaluate import evaluate, positions
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, ceil_div, strides
from inductor_ext.lowerings.tilings import Tiling, repair_tiling, spares, tilings
from inductor_ext.lowerings.variant import bind, variant_for

CHUNK_ELEMENTS = 2**24  # per-pair values held at once by the reproducible path
COPY_ELEMENTS = 2**20  # small tables are summed in many copies, so that atomics rarely meet


def _extents(call: Call) -> dict[str, int]:
    return {**{f"b{axis}": size for axis, size in enumerate(call.batch)}, "i": call.queries, "j": call.keys}


def _covering_axes(call: Call, slot: int) -> tuple[str | None, ...] | None:
    """The load's axes, if it reads each element of its tensor at exactly one place along them."""
    axes, extents = call.recipe.direct_axes(slot), _extents(call)
    shape = call.tensors[f"T{slot}"].shape
    return axes if axes is not None and shape == tuple(extents[axis] if axis else 1 for axis in axes) else None


def _read_shape(call: Call, slot: int) -> list[int]:
    """`[*batch, queries, keys]`, with 1 along the positions that the load ignores."""
    read = {symbol.name for symbol in call.recipe.loads[slot].symbols}
    return [size if name in read else 1 for name, size in _extents(call).items()]


def _scatterer(call: Call, slot: int) -> Callable[[Tensors, Tensor, Tensor, int], None]:
    """Adds values at `[*batch, rows from first, keys]` to a contiguous total, where the load reads them."""
    load, batch, keys, device = call.recipe.loads[slot], call.batch, call.keys, call.device
    params = [call.scalars[f"p{n}"] for n in range(call.recipe.attention.params)]
    count = len(call.recipe.attention.captured)

    def scatter(tensors: Tensors, total: Tensor, values: Tensor, first: int) -> None:
        rows = torch.arange(first, first + values.shape[-2], device=device)
        names = positions(batch, rows, torch.arange(keys, device=device), params)
        captured = [tensors[f"T{n}"] for n in range(count)]
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        for arg, size, stride in zip(load.args, total.shape, total.stride(), strict=True):
            offsets = offsets + evaluate(arg, names, captured, device).clamp(0, size - 1) * stride
        total.view(-1).index_add_(0, offsets.expand(values.shape).reshape(-1), values.reshape(-1))

    return scatter


def _placer(call: Call, slot: int) -> Callable[[Tensors, Tensor], None]:
    """Writes the gradient, given values that reduce to the load's positions."""
    shape, axes, names = _read_shape(call, slot), _covering_axes(call, slot), list(_extents(call))
    if axes is None:
        scatter = _scatterer(call, slot)

        def gathered(tensors: Tensors, values: Tensor) -> None:
            total = values.new_zeros(tensors[f"DT{slot}"].shape)
            scatter(tensors, total, values.sum_to_size(shape), 0)
            tensors[f"DT{slot}"].copy_(total)

        return gathered
    order = [names.index(axis) for axis in axes if axis]
    order += [dim for dim in range(len(names)) if dim not in order]

    def direct(tensors: Tensors, values: Tensor) -> None:
        gradient = tensors[f"DT{slot}"]
        gradient.copy_(values.sum_to_size(shape).permute(order).reshape(gradient.shape))

    return direct


def build_lines(call: Call) -> Run:
    """Finishes the gradients that the two passes left per row or per key, and zeroes those that nothing reaches."""
    recipe = call.recipe
    wanted = [slot for slot in range(len(recipe.attention.captured)) if f"DT{slot}" in call.tensors]
    placers = {slot: _placer(call, slot) for slot in wanted if f"G{slot}" in call.tensors}
    unreached = [slot for slot in wanted if slot not in placers and slot not in recipe.tile_slots]

    def run(tensors: Tensors) -> None:
        for slot, place in placers.items():
            place(tensors, tensors[f"G{slot}"].unsqueeze(-2 if slot in recipe.key_slots else -1))
        for slot in unreached:
            tensors[f"DT{slot}"].zero_()

    return run if placers or unreached else launch.chain([])


class _Pairs:
    """The kernel for the gradient of one tensor that varies with both the query and the key."""

    def __init__(self, call: Call, slot: int, tiling: Tiling) -> None:
        self.call, self.slot, self.tiling = call, slot, tiling
        symbols = call.recipe.loads[slot].symbols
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

    def _dense(self, first: int, rows: int, splits: int) -> Callable[[Tensors], Tensor]:
        kernel, real = self._bind("dense", first, rows, splits, {}), min(rows, self.call.queries - first)
        shape = (splits, *_read_shape(self.call, self.slot)[:-2], rows, self.call.keys)

        def values(tensors: Tensors) -> Tensor:
            pairs = tensors["MAX"].new_empty(shape)
            kernel({**tensors, "PAIRS": pairs})
            return pairs[..., :real, :]

        return values

    def in_shares(self) -> Run:
        values, place = self._dense(0, self.rows, self.splits), _placer(self.call, self.slot)
        return lambda tensors: place(tensors, values(tensors))

    def in_chunks(self) -> Run:
        """Reproducible, in memory linear in the length: torch sorts the indices of each chunk of rows."""
        outer, name, scatter = self.tiling.outer, f"DT{self.slot}", _scatterer(self.call, self.slot)
        rows = min(self.rows, max(1, CHUNK_ELEMENTS // (self.positions * self.call.keys * outer)) * outer)
        chunks = {first: self._dense(first, rows, 1) for first in range(0, self.call.queries, rows)}

        def run(tensors: Tensors) -> None:
            total = tensors["MAX"].new_zeros(tensors[name].shape)
            for first, values in chunks.items():
                scatter(tensors, total, values(tensors)[0], first)
            tensors[name].copy_(total)

        return run

    def repair(self) -> Run:
        """Adds the hard rows' share to PAIRS32 and rounds that into the gradient."""
        name = f"DT{self.slot}"
        table = torch.empty(self.call.tensors[name].shape, device="meta")
        kernel = self._bind("repair", 0, self.rows, 1, {**strides("TABLES", table), "COPIES": 1, "COPY_STRIDE": 0})

        def run(tensors: Tensors) -> None:
            kernel({**tensors, "TABLES": tensors["PAIRS32"]})
            tensors[name].copy_(tensors.pop("PAIRS32"))

        return run

    def by_atomics(self) -> Run:
        name = f"DT{self.slot}"
        table = torch.empty(self.call.tensors[name].shape, device="meta")
        copies = max(1, min(COPY_ELEMENTS // max(table.numel(), 1), self._programs(self.rows), 509))
        extra = {**strides("TABLES", table), "COPIES": copies, "COPY_STRIDE": table.numel()}
        kernel = self._bind("scatter", 0, self.rows, self.splits, extra)

        def run(tensors: Tensors) -> None:
            tables = tensors["MAX"].new_zeros((copies, *table.shape))
            kernel({**tensors, "TABLES": tables})
            tensors[name].copy_(tables.sum(0) if copies > 1 else tables[0])

        return run


def build_pairs(call: Call, slot: int, tiling: Tiling) -> Run:
    pairs = _Pairs(call, slot, tiling)
    if _covering_axes(call, slot) is not None:
        return pairs.direct() if pairs.splits == 1 else pairs.in_shares()
    return pairs.in_chunks() if call.deterministic else pairs.by_atomics()


def around_pairs(call: Call, slot: int | None, fast: Candidate) -> Candidate:
    """Completes a backward whose fast path also sums the gradient of the bias in `slot`, if there is one."""
    if slot is None:
        return fast
    shape = call.tensors[f"T{slot}"].shape

    def allocate(tensors: Tensors) -> None:
        tensors["PAIRS32"] = tensors["MAX"].new_zeros(shape)

    def build() -> Run:
        repair = _Pairs(call, slot, repair_tiling(call, "queries", call.queries)).repair
        return launch.chain([allocate, *launch.build_all([fast.build, repair], call.device)])

    return Candidate(fast.name, build, pair_slot=slot)


def pair_candidates(call: Call, slot: int) -> tuple[list[Candidate], list[Candidate]]:
    def candidate(tiling: Tiling) -> Candidate:
        return Candidate(f"triton {tiling}", partial(build_pairs, call, slot, tiling))

    options = tilings(call, "pairs", call.queries)
    return [*map(candidate, options)], [*map(candidate, spares(options[0]))]
