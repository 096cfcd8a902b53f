"""The one-pass backward kernel's configurations and launch."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from inductor_ext.lowerings.backends.hopper.fetch import captured_tiles
from inductor_ext.lowerings.backends.hopper.kernel import Stages
from inductor_ext.lowerings.backends.hopper.over_keys import OverKeys, narrowing
from inductor_ext.lowerings.backends.hopper.tiles import Block, Tiles, make_tiles, operand_tiles, padded_width
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Run, sum_stride

KEYS = 128  # of a work item
# A bias that fewer batch positions share is too large to have a float32 copy.
ENOUGH_SHARERS = 4


@dataclass(frozen=True)
class BackwardConfig:
    step: int  # queries
    pair_slot: int | None = None  # of a bias whose gradient is summed too

    @property
    def name(self) -> str:
        return f"hopper {self.step}x{KEYS}{'' if self.pair_slot is None else ' with bias'}"


def backward_width(call: Call) -> int:
    attention = call.analysis.attention
    return padded_width(max(attention.query.head_dim, attention.value.head_dim))


def _pair_tiles(call: Call, slot: int) -> Tiles | None:
    """The float32 sum of a bias's gradient."""
    total = torch.empty(call.tensors[f"T{slot}"].shape, dtype=torch.float32, device="meta")
    tiles = captured_tiles(call, slot, total, "i", 64)
    return tiles and replace(tiles, name="PAIRS32", tensor="TABLES")


def _with_bias(call: Call) -> BackwardConfig | None:
    """Summing a learned bias's gradient here spares the portable kernel that works out every score again."""
    for slot in call.analysis.tile_slots:
        sharers = call.positions * call.queries * call.keys // call.tensors[f"T{slot}"].numel()
        if f"DT{slot}" in call.tensors and sharers >= ENOUGH_SHARERS and _pair_tiles(call, slot):
            config = BackwardConfig(64, slot)
            return None if BackwardKernel(call, config).lacks_room else config
    return None


def backward_configs(call: Call) -> list[BackwardConfig]:
    """Best guess first."""
    if backward_width(call) > 64:
        return [BackwardConfig(64)]
    if config := _with_bias(call):
        return [config]
    steps = (64, 128) if call.analysis.attention.dropout else (128, 64)  # dropout spills registers at 128
    configs = sorted(map(BackwardConfig, steps), key=lambda config: BackwardKernel(call, config).lacks_room)
    # A bias in every tile may spill too, so then both are timed.
    in_doubt = call.analysis.slots("full") and not call.analysis.attention.dropout
    return configs if call.thorough or in_doubt else configs[:1]


class BackwardKernel(OverKeys):
    direction, keys = "backward", KEYS

    def __init__(self, call: Call, config: BackwardConfig) -> None:
        super().__init__(call, 2, config.step)
        width = backward_width(call)
        # The groups split a step's dQ by rows if it has 128, else by columns.
        dq_width = width if self.step == 128 else width // 2
        self.describe(width, width, dq_width)
        self.exchange = Block(call.tensors["Q"].dtype, (KEYS, self.step), 64)
        self.staging = Block(torch.float32, (64, dq_width), width // 2)
        if "DQ" in call.tensors:
            half, stride = Block(torch.float32, (64, width // 2), width // 2), sum_stride(call)
            shape = (call.positions, call.queries, call.analysis.attention.query.head_dim)
            self.tiles["DQ32"] = make_tiles("DQ32", "DQ32", half, shape, (call.queries * stride, stride, 1))
        self.pair_slot = config.pair_slot
        if self.pair_slot is not None and (pairs := _pair_tiles(call, self.pair_slot)):
            self.tiles["PAIRS32"] = pairs
        self.fit(("item", "fetch", "step", "step", "fetch") if width <= 64 else ("step", "fetch"))
        for name in self.divide_work():
            self.tiles[name] = operand_tiles(name, call.tensors[name], 64, width)

    def shared_bytes(self, stages: Stages) -> int:
        pairs = self.tiles["PAIRS32"].bytes if "PAIRS32" in self.tiles else 0
        return self.operand_bytes(stages) + 2 * (self.exchange.bytes + self.staging.bytes + pairs)


def build_backward(call: Call, config: BackwardConfig) -> Run:
    steps = BackwardKernel(call, config).steps()
    if "DQ" in call.tensors:
        steps.append(narrowing(call, "DQ", sum_stride(call), call.queries, call.analysis.score_scale))
    return compiler.chain(steps)
