"""What the two backward kernels share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.backends.hopper.kernel import KERNELS, HopperKernel, Stages
from inductor_ext.lowerings.backends.hopper.tiles import SharedBuffer, make_tiles, operand_tiles
from inductor_ext.lowerings.codegen.launches import launch, zeroing
from inductor_ext.lowerings.codegen.mods import LoopCode
from inductor_ext.lowerings.codegen.module import KernelCall, calling, tuple_of
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import contiguous_strides
from inductor_ext.lowerings.sizes import ceil_div, fixed, hint, is_multiple, product

# Fewer work tiles than this for each SM leave the card unevenly loaded.
ENOUGH_WAVES = 3
OPERAND_OF = {"DK": "K", "DV": "V"}
_OPERANDS = ("Q", "K", "V", "DO", "STATS")


class OverKeys(HopperKernel):
    """A kernel whose work tiles are `keys` keys. It sums dK and dV in registers."""

    tensors_module, outer, registers = "over_keys", "j", (240, 24)
    keys: int

    @property
    def clamps(self) -> bool:
        """The fix-up mends an overflowed score at no cost to the loop, but not in the gradients of aux tensors."""
        return self.analysis.has_learned_tensors

    def map_operands(self, key_width: int, value_width: int, key_columns: int | None = None) -> None:
        problem, tensors = self.problem, self.problem.tensors
        self.uneven_keys = not is_multiple(problem.seqlen_k, self.keys)
        self.uneven_queries = not is_multiple(problem.seqlen_q, BLOCK if self.analysis.mask else self.step_size)
        self.tiles["Q"] = operand_tiles("Q", tensors["Q"], self.step_size, key_width)
        self.tiles["DO"] = operand_tiles("DO", tensors["DO"], self.step_size, value_width)
        self.tiles["K"] = operand_tiles("K", tensors["K"], self.keys, key_width, key_columns)
        self.tiles["V"] = operand_tiles("V", tensors["V"], self.keys, value_width)
        stats, vector = problem.workspace["STATS"], SharedBuffer(torch.float32, (self.step_size,), self.step_size)
        self.tiles["STATS"] = make_tiles("STATS", "STATS", vector, stats.shape, contiguous_strides(stats.shape))

    def divide_work(self, waves: float = 2) -> None:
        """Where several work tiles have a part of dK and dV, those are summed in float32 `buffers`."""
        problem, spans = self.problem, self.analysis.attention.key.spans
        self.heads = self._choose_heads()
        self.accumulates = self.heads < product(size for size, spanned in zip(problem.batch, spans) if not spanned)
        self.schedule(ceil_div(problem.seqlen_k, self.keys), problem.batch_heads // self.heads, waves)
        self.wanted = [name for name in OPERAND_OF if name in problem.tensors]
        rows = (*problem.tensors["K"].shape[:-2], ceil_div(problem.seqlen_k, self.keys) * self.keys)
        for name in self.wanted if self.accumulates else ():
            self.buffers[f"{name}32"] = Buffer(f"{name}32", (*rows, self.tiles[OPERAND_OF[name]].block[1]))

    def operand_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        return (stages.work * (size["K"] + size["V"])) + stages.step * (size["Q"] + size["DO"] + 2 * size["STATS"])

    def _choose_heads(self) -> int:
        """How many of the heads that share their keys one work tile takes: as many as leaves enough work tiles."""
        problem, mask = self.problem, self.analysis.mask
        axis = self.axis_order[-1] if problem.batch else None
        if axis is None or self.analysis.attention.key.spans[axis] or (mask and axis in mask.axes):
            return 1
        tiles = hint(problem.batch_heads * ceil_div(problem.seqlen_k, self.keys))
        most, heads = tiles // (ENOUGH_WAVES * problem.device.num_sms), fixed(problem.batch[axis])
        return max((n for n in range(1, min(most, heads) + 1) if heads % n == 0), default=1)

    def describe_shared(self, dbias_slots: Sequence[int] = ()) -> tuple[LoopCode, dict[str, object], dict[str, object]]:
        """What both kernels `describe`. dK and dV are None, unless they are summed."""
        analysis, code = self.analysis, self.loop_code(checks_outer=self.uneven_keys)
        config: dict[str, object] = {
            "uneven_keys": self.uneven_keys,
            "accumulates": self.accumulates,
            "key_axes": tuple(axis for axis, spanned in enumerate(analysis.attention.key.spans) if spanned),
            "keep_scale": analysis.keep_scale,
            "score_scale": analysis.score_scale,
            **{name.lower(): self.tiles[name].config for name in _OPERANDS},
            "partial": None,
        }
        for kind in ("full", "partial") if self.is_masked or self.uneven_keys or self.uneven_queries else ("full",):
            tile, mods = self.score_mods(code, kind, self.uneven_queries, self.clamps)
            slots = (*analysis.key_slots, *dbias_slots)
            config[kind] = {**mods, "prob_mod": tile.prob_mod(), "score_grad": tile.score_grad(slots)}
        tensors: dict[str, object] = {name.lower(): name for name in _OPERANDS}
        tensors |= {name.lower(): f"{name}32" if f"{name}32" in self.buffers else None for name in OPERAND_OF}
        return code, config, {**tensors, "aux_grads": tuple_of(f"G{slot}" for slot in analysis.key_slots)}

    def plan(self) -> LaunchPlan:
        """The launch, and any that zero and round the float32 sums of dK and dV."""
        own = LaunchPlan(buffers=(self.problem.workspace["STATS"],)) + super().plan()
        if not self.buffers:
            return own
        rounding = joined(plan_postprocess(self.problem, name, self.buffers[f"{name}32"], 1.0) for name in self.wanted)
        return zeroing(self.problem, self.buffers.values()) + own + rounding


def plan_postprocess(problem: Problem, name: str, sums: Buffer, scale: float) -> LaunchPlan:
    """Scales a gradient's float32 sum, whose rows and columns may be padded, and rounds it into the gradient."""
    *shape, head_dim = problem.tensors[name].shape
    columns = 1 << (head_dim - 1).bit_length()
    rows = min(128, 4096 // columns)
    config = {"rows": rows, "columns": columns, "head_dim": head_dim, "row_stride": sums.shape[-1], "scale": scale}
    sizes, strides = ([f"{name}_{kind}{dim}" for dim in range(len(shape))] for kind in "ns")
    arguments = {"sums": sums.name, "padded_length": "LENGTH", "gradient": name}
    arguments |= {"shape": tuple_of(sizes), "strides": tuple_of(strides)}
    body = calling("hopper_postprocess", [KernelCall(f"{KERNELS}.postprocess", "postprocess", config, arguments)])
    integers = {**dict(zip(sizes, shape, strict=True)), "LENGTH": sums.shape[-2]}
    return launch(problem, body, product(shape[:-1]) * ceil_div(shape[-1], rows), integers, {sums.name: sums})
