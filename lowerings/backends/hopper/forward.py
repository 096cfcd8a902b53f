"""The forward kernel's configurations and launch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from inductor_ext.ir import PROB
from inductor_ext.lowerings.analysis import saved_tensors
from inductor_ext.lowerings.backends.hopper.kernel import Kernel, Stages, scratch
from inductor_ext.lowerings.backends.hopper.tiles import operand_tiles, padded_width
from inductor_ext.lowerings.backends.portable.context import ROUND_PAIR
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Run, ceil_div, record_size, records
from inductor_ext.lowerings.steps import Scratch

SHORT = 1024  # queries


@dataclass(frozen=True)
class ForwardConfig:
    groups: int  # consumer groups, of 64 queries each
    step: int  # keys

    @property
    def name(self) -> str:
        return f"hopper {64 * self.groups}x{self.step}"


def forward_configs(call: Call) -> list[ForwardConfig]:
    """Best guess first."""
    attention = call.analysis.attention
    width = padded_width(max(attention.query.head_dim, attention.value.head_dim))
    configs, count = [ForwardConfig(2, 128)] * (width <= 128) + [ForwardConfig(2, 64)], 1
    if width <= 64 and call.analysis.mask is None:  # the block map has no rows of 192
        # A third group hides more of the softmax, but its copy of a long score overflows the instruction cache.
        if attention.dropout or call.analysis.loads:
            configs += [ForwardConfig(3, 128), ForwardConfig(3, 64)]
        else:
            configs, count = [ForwardConfig(3, 128), *configs], 2
    if 64 < width <= 128 and not call.analysis.slots("full") and ForwardKernel(call, configs[0]).lacks_room:
        count = 2  # if few tiles are partial, loads by the consumers cost less than a shorter step
    if 64 < width <= 128 and call.analysis.band is not None and call.queries <= SHORT:
        count = 2  # a shorter step wastes less along the diagonal
    configs.sort(key=lambda config: ForwardKernel(call, config).lacks_room)
    return configs if call.thorough else configs[:count]


class ForwardKernel(Kernel):
    direction, outer = "forward", "i"

    def __init__(self, call: Call, config: ForwardConfig) -> None:
        mask = call.analysis.mask
        self.edge = "packed" if mask and mask.packed else "partial"
        super().__init__(call, config.groups, config.step)
        if mask and mask.packed:
            self.scalars["BITS"] = records(mask, call.batch) * record_size(call.queries, call.keys)
        self.registers = {2: (232, 40), 3: (160, 32)}[config.groups]
        self.ragged = call.keys % (128 if self.listed else self.step) != 0
        tensors = call.tensors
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
        if call.spreads:
            self.pointers["TAINT"], self.scalars["PROBES"] = scratch(torch.float32), call.probes
        by_row = (name for name in (*saved_tensors.NAMES, "LSE", "TOP") if name in tensors and name not in self.tiles)
        self.pointers.update({name: tensors[name] for name in by_row})
        self.read_arguments("i < NQ", "j < NK" if self.ragged else None)
        # Longer sections even out better, but wide heads then overflow L2, which short items feel most.
        waves = 2 if self.narrow else 0.5 if width > 128 and call.queries <= SHORT else 1
        self.schedule(ceil_div(call.queries, 64 * self.groups), call.positions, waves)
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


def build_forward(call: Call, config: ForwardConfig) -> Run:
    kernel = ForwardKernel(call, config)
    if not kernel.balanced or call.probes:  # the search of unread keys zeroes the counter
        return kernel.launcher()
    counter, target = {"NEXT": [1]}, compiler.Target(call.device, call.card, call.wide)
    # It is not read where each program has at most one item.
    first = compiler.zeroed(counter, target) if kernel.needs_counter else Scratch(call.device, counter)
    return compiler.chain([first, kernel.launcher()])
