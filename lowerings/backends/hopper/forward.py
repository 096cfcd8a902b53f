"""The forward kernel's configurations and launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.segments import key_segments
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.hopper.kernel import HopperKernel, Stages
from inductor_ext.lowerings.backends.hopper.mods import ForwardMod
from inductor_ext.lowerings.backends.hopper.tiles import Tiles, key_chunks, operand_tiles, padded_width, segment_tiles
from inductor_ext.lowerings.backends.portable.calls import TAINT
from inductor_ext.lowerings.backends.portable.configs import multiplied_tables
from inductor_ext.lowerings.backends.portable.forward import with_fixup
from inductor_ext.lowerings.block_mask.layout import record_size, records
from inductor_ext.lowerings.call import output_name
from inductor_ext.lowerings.codegen.mods import LoopCode
from inductor_ext.lowerings.codegen.module import Code, Config, call, tuple_of
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer, aux_strides
from inductor_ext.lowerings.sizes import ceil_div, hint, is_multiple

SHORT = 1024  # positions


@dataclass(frozen=True)
class ForwardConfig:
    warpgroups: int  # consumers, of 64 queries each
    step_size: int  # keys

    @property
    def name(self) -> str:
        return f"hopper {64 * self.warpgroups}x{self.step_size}"


def forward_configs(problem: Problem) -> list[ForwardConfig]:
    """Best guess first."""
    attention = problem.attention
    key_width, value_width = sum(key_chunks(attention.key.head_dim)), padded_width(attention.value.head_dim)
    width, has_long_step = max(key_width, value_width), key_width <= 192 and value_width <= 128
    configs, count = [ForwardConfig(2, step) for step in ((128, 64) if has_long_step else (64,))], 1
    if width <= 64 and problem.analysis.mask is None:  # the block mask has no rows of 192
        # A third warpgroup hides more of the softmax, but its copy of a long score overflows the instruction cache.
        if attention.dropout or problem.analysis.loads:
            configs += [ForwardConfig(3, 128), ForwardConfig(3, 64)]
        else:
            configs, count = [ForwardConfig(3, 128), *configs], 2
    if width > 128 and has_long_step:
        count = 2  # the long step leaves no room to stage the output
    if 64 < width <= 128 and not problem.analysis.slots("full") and ForwardKernel(problem, configs[0]).lacks_room:
        count = 2  # if few tiles are partial, loads by the consumers cost less than a shorter step
    has_short_rows = hint(problem.seqlen_k if problem.analysis.band is None else problem.seqlen_q) <= SHORT
    if 64 < width <= 128 and has_short_rows:
        count = 2  # a shorter step wastes less at an edge, and leaves room to load the next queries ahead
    configs.sort(key=lambda config: ForwardKernel(problem, config).lacks_room)
    return configs if problem.options.max_autotune else configs[:count]


class ForwardKernel(HopperKernel):
    function = tensors_module = "forward"
    outer = "i"

    def __init__(self, problem: Problem, config: ForwardConfig) -> None:
        mask, tensors = problem.analysis.mask, problem.tensors
        self.edge = "bits" if mask and mask.has_bits else "partial"
        super().__init__(problem, config.warpgroups, config.step_size)
        self.out = output_name(problem.attention)
        self.registers = {2: (232, 40), 3: (160, 32)}[config.warpgroups]
        self.is_uneven = not is_multiple(problem.seqlen_k, BLOCK if mask else self.step_size)
        self.chunks, value_width = key_chunks(tensors["Q"].shape[-1]), padded_width(tensors["V"].shape[-1])
        width = sum(self.chunks)
        self.is_narrow = max(width, value_width) <= 64
        if self.is_narrow:  # a stage holds a step's keys and values, and is in use for two steps
            self.stages = Stages(step=3)
        self._map_chunks()
        self.tiles["V"] = operand_tiles("V", tensors["V"], self.step_size, value_width)
        self._map_mods({"query": self.chunks, "output": (value_width,)})
        stages_output = value_width <= 128 and (width <= 128 or self.step_size < 128)
        if stages_output:
            self.tiles["OUT"] = operand_tiles(self.out, tensors[self.out], 64, value_width)
        # A narrow float32 output has a buffer of its own, and a wider one goes through OUT's in two halves.
        self.stages_out32 = "OUT32" in tensors and stages_output and value_width <= 64
        if "OUT32" in tensors and stages_output:
            self.tiles["OUT32"] = operand_tiles("OUT32", tensors["OUT32"], 64, min(value_width, 64))
        # Longer sections even out better, but wide heads then overflow L2, which short work tiles feel most.
        waves = 2 if self.is_narrow else 0.5 if width > 128 and hint(problem.seqlen_q) <= SHORT else 1
        self.schedule(ceil_div(problem.seqlen_q, 64 * self.warpgroups), problem.batch_heads, waves)
        self.fit(("aux", "step", *(("work",) if self.loads_queries else ()), "step", "aux"))

    def _map_chunks(self) -> None:
        """Q0, K0 and so on. Joined keys are read from their segments."""
        problem, segments = self.problem, key_segments(self.problem.attention.key)
        for number, width in enumerate(self.chunks):
            for name, rows in (("Q", 64), ("K", self.step_size)):
                own, whole = f"{name}{number}", operand_tiles(name, problem.tensors[name], rows, width)
                joined = (
                    segment_tiles(problem, segments[number], own, rows, width) if segments and name == "K" else None
                )
                self.tiles[own] = joined or replace(whole, name=own, column=sum(self.chunks[:number]))

    def _map_mods(self, chunks: Mapping[str, tuple[int, ...]]) -> None:
        rooms = self.tiles["K0"].bytes, self.tiles["V"].bytes
        roles = (role for role in chunks if role in self.problem.attention.mods)
        self.mods = {role: ForwardMod(self.problem, role, chunks[role], self.warpgroups, rooms) for role in roles}
        self.loads_queries = "query" not in self.mods
        for mod in self.mods.values():
            self.sources += mod.staged.values()
            for source in mod.in_place.values():
                tensor = {name: getattr(source, name) for name in ("tensor", "shape", "strides", "axes")}
                self.tiles |= {chunk.name: replace(chunk, **tensor) for chunk in self._chunks_of("Q")}
                self.loads_queries = True

    def _describe_mod(self, mod: ForwardMod) -> tuple[Config, str]:
        # Its loads are vectors only if their strides are known to be aligned.
        strides = (pair for name in mod.names for pair in aux_strides(name, self.problem.tensors[name]).items())
        self.integers |= {name: replace(stride, unit=False) for name, stride in strides}
        return mod.describe(self.unit_strides(mod.names), 1 if self.is_narrow else 2, self.stages.work)

    def _chunks_of(self, name: str) -> list[Tiles]:
        return [self.tiles[f"{name}{number}"] for number in range(len(self.chunks))]

    def shared_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        size |= {name: sum(chunk.bytes for chunk in self._chunks_of(name)) for name in "QK"}
        staged = size.get("OUT", 0) + (size["OUT32"] if self.stages_out32 else 0)
        return self.warpgroups * (stages.work * size["Q"] + staged) + stages.step * (size["K"] + size["V"])

    def describe(self) -> tuple[LoopCode, Config, Mapping[str, object]]:
        problem, analysis, code = self.problem, self.analysis, self.loop_code(checks_outer=True)
        kinds = ("full", "partial") if self.is_masked or self.is_uneven else ("full",)
        config: dict[str, object] = {
            "is_narrow": self.is_narrow,
            "stages_out32": self.stages_out32,
            "head_dim": analysis.attention.value.head_dim,
            **{name: getattr(analysis, name) for name in ("floor", "ceiling", "keep_scale", "has_exact_sum")},
            **dict.fromkeys(("out", "out32", "partial", "query_mod", "output_mod")),
            **{name.lower(): tiles.config for name, tiles in self.tiles.items()},
            **{kind: self.score_mods(code, kind, self.is_uneven)[1] for kind in kinds},
            # One copy serves both kinds of step.
            "prob_mod": code.tile("partial", self.is_uneven).prob_mod(rounds=analysis.rounds_weights),
            "sink": code.sink(),
        }
        for name in "QK":
            chunks = self._chunks_of(name)
            config |= {chunk.name.lower(): {**chunk.config, "column": chunk.column} for chunk in chunks}
            config[name.lower()] = Code(tuple_of(chunk.name.lower() for chunk in chunks))
            config[f"{name.lower()}_bytes"] = sum(chunk.bytes for chunk in chunks)
        rows = {name.lower(): name for name in ("LSE", "TOP") if name in problem.tensors}
        tensors = {
            **{name.lower(): tuple_of(chunk.name for chunk in self._chunks_of(name)) for name in "QK"},
            "v": "V",
            "out": self.out if "OUT" in self.tiles else self.stored_rows(self.out),
            "out32": "OUT32" if "OUT32" in problem.tensors else None,
            "rows": call("RowOutputs", "MAX", "SUM", **rows, **(TAINT if problem.spreads else {})),
        }
        if not self.loads_queries:
            tensors["q"] = "()"
        for role, mod in self.mods.items():
            config[f"{role}_mod"], tensors[f"{role}_mod"] = self._describe_mod(mod)
        if analysis.mask and analysis.mask.has_bits:
            self.integers["BITS"] = Integer(records(analysis.mask, problem.batch) * record_size(*problem.lengths))
            config["mask_axes"], tensors["bits"] = tuple(analysis.mask.axes), "BLOCK_MASK + BITS"
        return code, config, tensors


def plan_forward(problem: Problem, config: ForwardConfig) -> LaunchPlan:
    kernel = ForwardKernel(problem, config)
    # The search of unread keys zeroes the counter too.
    return kernel.plan() if problem.probes else kernel.plan_counter() + kernel.plan()


def choices(problem: Problem) -> list[Choice]:
    contested = problem.attention.query.head_dim <= 64 or bool(multiplied_tables(problem))
    return [
        with_fixup(problem, Choice(each.name, partial(plan_forward, problem, each), Kind.NATIVE, contested=contested))
        for each in forward_configs(problem)
    ]
