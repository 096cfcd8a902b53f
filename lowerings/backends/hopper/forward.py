"""The forward kernel's configurations and launch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from inductor_ext.ir import PROB
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.hopper.kernel import HopperKernel, Stages
from inductor_ext.lowerings.backends.hopper.tiles import operand_tiles, padded_width
from inductor_ext.lowerings.backends.portable.context import ROUND_PAIR
from inductor_ext.lowerings.backends.portable.forward import with_fixup
from inductor_ext.lowerings.block_mask.layout import record_size, records
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import ceil_div, hint

SHORT = 1024  # queries


@dataclass(frozen=True)
class ForwardConfig:
    groups: int  # consumer groups, of 64 queries each
    step: int  # keys

    @property
    def name(self) -> str:
        return f"hopper {64 * self.groups}x{self.step}"


def forward_configs(problem: Problem) -> list[ForwardConfig]:
    """Best guess first."""
    attention = problem.attention
    width = padded_width(max(attention.query.head_dim, attention.value.head_dim))
    configs, count = [ForwardConfig(2, 128)] * (width <= 128) + [ForwardConfig(2, 64)], 1
    if width <= 64 and problem.analysis.mask is None:  # the block mask has no rows of 192
        # A third group hides more of the softmax, but its copy of a long score overflows the instruction cache.
        if attention.dropout or problem.analysis.loads:
            configs += [ForwardConfig(3, 128), ForwardConfig(3, 64)]
        else:
            configs, count = [ForwardConfig(3, 128), *configs], 2
    if 64 < width <= 128 and not problem.analysis.slots("full") and ForwardKernel(problem, configs[0]).lacks_room:
        count = 2  # if few tiles are partial, loads by the consumers cost less than a shorter step
    if 64 < width <= 128 and problem.analysis.band is not None and hint(problem.seqlen_q) <= SHORT:
        count = 2  # a shorter step wastes less along the diagonal
    configs.sort(key=lambda config: ForwardKernel(problem, config).lacks_room)
    return configs if problem.options.max_autotune else configs[:count]


class ForwardKernel(HopperKernel):
    template, outer = "forward", "i"

    def __init__(self, problem: Problem, config: ForwardConfig) -> None:
        mask = problem.analysis.mask
        self.edge = "packed" if mask and mask.packed else "partial"
        super().__init__(problem, config.groups, config.step)
        if mask and mask.packed:
            self.scalars["BITS"] = records(mask, problem.batch) * record_size(problem.seqlen_q, problem.seqlen_k)
        self.registers = {2: (232, 40), 3: (160, 32)}[config.groups]
        self.ragged = problem.seqlen_k % (128 if self.listed else self.step) != 0
        tensors = problem.tensors
        width, value_width = (padded_width(tensors[name].shape[-1]) for name in "QV")
        self.narrow = max(width, value_width) <= 64
        if self.narrow:  # a stage holds a step's keys and values, and is in use for two steps
            self.stages = Stages(step=3)
        self.tiles["Q"] = operand_tiles("Q", tensors["Q"], 64, width)
        self.tiles["K"] = operand_tiles("K", tensors["K"], self.step, width)
        self.tiles["V"] = operand_tiles("V", tensors["V"], self.step, value_width)
        if value_width <= 128:
            self.tiles["OUT"] = operand_tiles("OUT", tensors["OUT"], 64, value_width)
        else:
            self.store_directly("OUT")
        # A narrow float32 output has a buffer of its own, and a wider one goes through OUT's in two halves.
        self.kept_apart = "KEPT" in tensors and value_width <= 64
        if "KEPT" in tensors and value_width <= 128:
            self.tiles["KEPT"] = operand_tiles("KEPT", tensors["KEPT"], 64, min(value_width, 64))
        if problem.spreads:
            self.point_at("TAINT")
            self.scalars["PROBES"] = problem.probes
        for name in ("KEPT", "MAX", "SUM", "LSE", "TOP"):
            if (name in tensors or name in problem.workspace) and name not in self.tiles:
                self.point_at(name)
        self.read_arguments("i < NQ", "j < NK" if self.ragged else None)
        # Longer sections even out better, but wide heads then overflow L2, which short items feel most.
        waves = 2 if self.narrow else 0.5 if width > 128 and hint(problem.seqlen_q) <= SHORT else 1
        self.schedule(ceil_div(problem.seqlen_q, 64 * self.groups), problem.batch_heads, waves)
        self.fit(("fetch", "step", "item", "step", "fetch"))

    @property
    def rounding(self) -> str | None:
        """PTX that rounds probabilities for both their sum and their product, where they are the weights."""
        attention = self.analysis.attention
        is_plain = self.analysis.weight == PROB and not attention.dropout
        return ROUND_PAIR[attention.value.dtype] if is_plain and self.analysis.rounds_weights else None

    def shared_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        staged = size.get("OUT", 0) + (size["KEPT"] if self.kept_apart else 0)
        return self.groups * (stages.item * size["Q"] + staged) + stages.step * (size["K"] + size["V"])

    def partial_conditions(self, n: object) -> list[str]:
        if self.listed:
            return [f"{n} < first"]
        return self.crosses_band(64, self.step) + [f"j0 > NK - {self.step}"] * self.ragged


def plan_forward(problem: Problem, config: ForwardConfig) -> LaunchPlan:
    kernel = ForwardKernel(problem, config)
    # The search of unread keys zeroes the counter too.
    return kernel.plan() if problem.probes else kernel.plan_counter() + kernel.plan()


def choices(problem: Problem) -> list[Choice]:
    contested = problem.attention.query.head_dim <= 64
    return [
        with_fixup(problem, Choice(each.name, partial(plan_forward, problem, each), Kind.NATIVE, contested=contested))
        for each in forward_configs(problem)
    ]
