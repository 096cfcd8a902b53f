"""What the two backward kernels share."""

from __future__ import annotations

import math

import torch

from inductor_ext.lowerings.backends.hopper.kernel import Kernel, Stages, flat_position, render, scratch
from inductor_ext.lowerings.backends.hopper.tiles import Block, make_tiles, operand_tiles
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Run, ceil_div

# Fewer work items than this for each multiprocessor leave the card unevenly loaded.
ENOUGH_WAVES = 3


class OverKeys(Kernel):
    """A kernel whose items are tiles of `keys` keys. It sums dK and dV in registers."""

    outer, registers = "j", (240, 24)
    keys: int

    def describe(self, key_width: int, value_width: int, key_columns: int | None = None) -> None:
        call, tensors = self.call, self.call.tensors
        self.ragged_keys = call.keys % self.keys != 0
        self.ragged_queries = call.queries % (128 if self.listed else self.step) != 0
        self.tiles["Q"] = operand_tiles("Q", tensors["Q"], self.step, key_width)
        self.tiles["DO"] = operand_tiles("DO", tensors["DO"], self.step, value_width)
        self.tiles["K"] = operand_tiles("K", tensors["K"], self.keys, key_width, key_columns)
        self.tiles["V"] = operand_tiles("V", tensors["V"], self.keys, value_width)
        rows, vector = tensors["ROWS"], Block(torch.float32, (self.step,), self.step)
        self.tiles["ROWS"] = make_tiles("ROWS", "ROWS", vector, rows.shape, rows.stride())
        self.pointers.update({f"G{slot}": tensors[f"G{slot}"] for slot in self.analysis.key_slots})
        self.read_arguments("j < NK" if self.ragged_keys else None, "i < NQ" if self.ragged_queries else None)

    def divide_work(self, waves: float = 2) -> list[str]:
        """Returns the gradients that one item completes. The others are summed in float32 scratch."""
        call, spans = self.call, self.analysis.attention.key.spans
        self.key_position = flat_position([axis for axis, spanned in enumerate(spans) if spanned])
        share = self._choose_share()
        self.shares = share > 1
        self.scalars["SHARE"] = share
        self.accumulates = share < math.prod(size for size, spanned in zip(call.batch, spans) if not spanned)
        self.schedule(ceil_div(call.keys, self.keys), call.positions // share, waves)
        wanted: list[str] = [name for name in ("DK", "DV") if name in call.tensors]
        self.pointers.update({f"{name}32": scratch(torch.float32) for name in wanted if self.accumulates})
        return [] if self.accumulates else wanted

    def operand_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        return (stages.item * (size["K"] + size["V"])) + stages.step * (size["Q"] + size["DO"] + 2 * size["ROWS"])

    def _choose_share(self) -> int:
        """How many of the heads that share their keys one item takes: as many as leaves enough items."""
        call, mask = self.call, self.analysis.mask
        axis = self.axis_order[0] if call.batch else None
        if axis is None or self.analysis.attention.key.spans[axis] or (mask and axis in mask.axes):
            return 1
        most = call.positions * ceil_div(call.keys, self.keys) // (ENOUGH_WAVES * call.processors)
        return max((n for n in range(1, min(most, call.batch[axis]) + 1) if call.batch[axis] % n == 0), default=1)

    def partial_conditions(self, n: object) -> list[str]:
        if self.listed:
            return [f"{n} < first"]
        edges = ["j0 > NK - 64"] * self.ragged_keys + [f"i0 > NQ - {self.step}"] * self.ragged_queries
        return self.crosses_band(self.step, 64) + edges

    def steps(self) -> list[Run]:
        """The launch, and any that zero and round the float32 sums of dK and dV."""
        call, length = self.call, ceil_div(self.call.keys, self.keys) * self.keys
        widths = {name: self.tiles[name[1]].block[1] for name in ("DK", "DV") if f"{name}32" in self.pointers}
        if not widths:
            return [self.launcher()]
        shapes = {f"{name}32": (*call.tensors["K"].shape[:-2], length, width) for name, width in widths.items()}
        rounding = [narrowing(call, x, width, length, 1.0) for x, width in widths.items()]
        return [compiler.zeroed(shapes, compiler.Target(call.device, call.card, call.wide)), self.launcher(), *rounding]


def narrowing(call: Call, name: str, stride: int, length: int, scale: float) -> Run:
    """Rounds a gradient from its float32 sum, which has `length` rows of this stride for each matrix."""
    *batch, _, width = shape = call.tensors[name].shape
    columns = 1 << (width - 1).bit_length()
    rows = min(128, 4096 // columns)
    sizes = {"rows": rows, "columns": columns, "width": width, "stride": stride}
    kernel = compiler.Kernel("hopper_narrow", render("narrow", name=name, rank=len(batch), scale=scale, **sizes))
    scalars = {**call.scalars, **{f"{name}_n{dim}": size for dim, size in enumerate(shape)}, "LENGTH": length}
    programs = math.prod(batch) * ceil_div(shape[-2], rows)
    return compiler.bind(kernel, programs, call.tensors, scalars, compiler.Target(call.device, call.card, call.wide))
