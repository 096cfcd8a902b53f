"""What the two backward kernels share."""

from __future__ import annotations

import torch

from inductor_ext.lowerings.backends.hopper.kernel import HopperKernel, Stages, flat_position, render
from inductor_ext.lowerings.backends.hopper.tiles import Block, make_tiles, operand_tiles
from inductor_ext.lowerings.codegen.launches import Body, launch, zeroing
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import dense_strides
from inductor_ext.lowerings.sizes import ceil_div, fixed, hint, product

# Fewer work items than this for each multiprocessor leave the card unevenly loaded.
ENOUGH_WAVES = 3
OPERAND_OF = {"DK": "K", "DV": "V"}


class OverKeys(HopperKernel):
    """A kernel whose items are tiles of `keys` keys. It sums dK and dV in registers."""

    outer, registers = "j", (240, 24)
    operand_of = OPERAND_OF
    keys: int

    def describe(self, key_width: int, value_width: int, key_columns: int | None = None) -> None:
        problem, tensors = self.problem, self.problem.tensors
        self.sums: dict[str, Buffer] = {}  # in float32, of the gradients that several items add to
        self.ragged_keys = problem.seqlen_k % self.keys != 0
        self.ragged_queries = problem.seqlen_q % (128 if self.listed else self.step) != 0
        self.tiles["Q"] = operand_tiles("Q", tensors["Q"], self.step, key_width)
        self.tiles["DO"] = operand_tiles("DO", tensors["DO"], self.step, value_width)
        self.tiles["K"] = operand_tiles("K", tensors["K"], self.keys, key_width, key_columns)
        self.tiles["V"] = operand_tiles("V", tensors["V"], self.keys, value_width)
        rows, vector = problem.workspace["ROWS"], Block(torch.float32, (self.step,), self.step)
        self.tiles["ROWS"] = make_tiles("ROWS", "ROWS", vector, rows.shape, dense_strides(rows.shape))
        self.buffers.append(rows)
        for slot in self.analysis.key_slots:
            self.point_at(f"G{slot}")
        self.read_arguments("j < NK" if self.ragged_keys else None, "i < NQ" if self.ragged_queries else None)

    def divide_work(self, waves: float = 2) -> list[str]:
        """Returns the gradients that one item completes. The others are summed in float32 scratch."""
        problem, spans = self.problem, self.analysis.attention.key.spans
        self.key_position = flat_position([axis for axis, spanned in enumerate(spans) if spanned])
        share = self._choose_share()
        self.shares = share > 1
        self.scalars["SHARE"] = share
        self.accumulates = share < product(size for size, spanned in zip(problem.batch, spans) if not spanned)
        self.schedule(ceil_div(problem.seqlen_k, self.keys), problem.batch_heads // share, waves)
        wanted: list[str] = [name for name in ("DK", "DV") if name in problem.tensors]
        if not self.accumulates:
            return wanted
        rows = (*problem.tensors["K"].shape[:-2], ceil_div(problem.seqlen_k, self.keys) * self.keys)
        for name in wanted:
            self.sums[name] = Buffer(f"{name}32", (*rows, self.tiles[OPERAND_OF[name]].block[1]))
            self.point_at(f"{name}32", self.sums[name])
        return []

    def operand_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        return (stages.item * (size["K"] + size["V"])) + stages.step * (size["Q"] + size["DO"] + 2 * size["ROWS"])

    def _choose_share(self) -> int:
        """How many of the heads that share their keys one item takes: as many as leaves enough items."""
        problem, mask = self.problem, self.analysis.mask
        axis = self.axis_order[0] if problem.batch else None
        if axis is None or self.analysis.attention.key.spans[axis] or (mask and axis in mask.axes):
            return 1
        most = hint(problem.batch_heads * ceil_div(problem.seqlen_k, self.keys)) // (
            ENOUGH_WAVES * problem.device.num_sms
        )
        heads = fixed(problem.batch[axis])
        return max((n for n in range(1, min(most, heads) + 1) if heads % n == 0), default=1)

    def partial_conditions(self, n: object) -> list[str]:
        if self.listed:
            return [f"{n} < first"]
        edges = ["j0 > NK - 64"] * self.ragged_keys + [f"i0 > NQ - {self.step}"] * self.ragged_queries
        return self.crosses_band(self.step, 64) + edges

    def plan(self) -> LaunchPlan:
        """The launch, and any that zero and round the float32 sums of dK and dV."""
        if not self.sums:
            return super().plan()
        rounding = joined(plan_postprocess(self.problem, name, sums, 1.0) for name, sums in self.sums.items())
        return zeroing(self.problem, self.sums.values()) + super().plan() + rounding


def plan_postprocess(problem: Problem, name: str, sums: Buffer, scale: float) -> LaunchPlan:
    """Scales a gradient's float32 sum, whose rows and columns may be padded, and rounds it into the gradient."""
    *batch, length, width = shape = problem.tensors[name].shape
    columns = 1 << (width - 1).bit_length()
    rows = min(128, 4096 // columns)
    sizes = {"rows": rows, "columns": columns, "width": width, "stride": sums.shape[-1]}
    body = Body("hopper_postprocess", render("postprocess", name=name, rank=len(batch), scale=scale, **sizes))
    integers = {**{f"{name}_n{dim}": size for dim, size in enumerate(shape)}, "LENGTH": sums.shape[-2]}
    return launch(problem, body, product(batch) * ceil_div(length, rows), integers, {f"{name}32": sums})
