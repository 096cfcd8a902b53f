"""The one-pass backward kernel's configurations and launch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from inductor_ext.lowerings import launch
from inductor_ext.lowerings.hopper.fetch import captured_tiles
from inductor_ext.lowerings.hopper.kernel import Kernel, Stages, flat_position, render, scratch
from inductor_ext.lowerings.hopper.tiles import Block, Tiles, make_tiles, operand_tiles, padded_width
from inductor_ext.lowerings.problem import Call, Run, Tensors, ceil_div

KEYS = 128  # of a work item
# Fewer work items than this for each multiprocessor leave the card unevenly loaded.
ENOUGH_WAVES = 3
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
    attention = call.recipe.attention
    return padded_width(max(attention.query.width, attention.value.width))


def _pair_tiles(call: Call, slot: int) -> Tiles | None:
    """The float32 sum of a bias's gradient."""
    total = torch.empty(call.tensors[f"T{slot}"].shape, dtype=torch.float32, device="meta")
    tiles = captured_tiles(call, slot, total, "i", 64)
    return tiles and replace(tiles, name="PAIRS32", tensor="PAIRS32")


def _with_bias(call: Call) -> BackwardConfig | None:
    """Summing a learned bias's gradient here spares the portable kernel that works out every score again."""
    for slot in call.recipe.tile_slots:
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
    steps = (64, 128) if call.recipe.attention.dropout else (128, 64)  # dropout spills registers at 128
    configs = sorted(map(BackwardConfig, steps), key=lambda config: BackwardKernel(call, config).lacks_room)
    # A bias in every tile may spill too, so then both are timed.
    in_doubt = call.recipe.slots("full") and not call.recipe.attention.dropout
    return configs if call.thorough or in_doubt else configs[:1]


class BackwardKernel(Kernel):
    direction, outer = "backward", "j"
    registers = (240, 24)

    def __init__(self, call: Call, config: BackwardConfig) -> None:
        super().__init__(call, 2, config.step)
        self.ragged_keys = call.keys % KEYS != 0
        self.ragged_queries = call.queries % (128 if self.listed else self.step) != 0
        self._describe_operands()
        self.pair_slot = config.pair_slot
        if self.pair_slot is not None and (pairs := _pair_tiles(call, self.pair_slot)):
            self.tiles["PAIRS32"] = pairs
        self.pointers.update({f"G{slot}": call.tensors[f"G{slot}"] for slot in self.recipe.key_slots})
        self.read_arguments("j < NK" if self.ragged_keys else None, "i < NQ" if self.ragged_queries else None)
        self.fit(("item", "fetch", "step", "step", "fetch") if backward_width(call) <= 64 else ("step", "fetch"))

        spans = self.recipe.attention.key.spans
        self.key_position = flat_position([axis for axis, spanned in enumerate(spans) if spanned])
        share = self._choose_share()
        self.shares = share > 1
        self.scalars["SHARE"] = share
        self.accumulates = share < math.prod(size for size, spanned in zip(call.batch, spans) if not spanned)
        for name in ("DK", "DV"):
            if name in call.tensors and self.accumulates:
                self.pointers[f"{name}32"] = scratch(torch.float32)
            elif name in call.tensors:
                self.tiles[name] = operand_tiles(name, call.tensors[name], 64, backward_width(call))
        self.schedule(ceil_div(call.keys, KEYS), call.positions // share)

    def _describe_operands(self) -> None:
        call, tensors, width = self.call, self.call.tensors, backward_width(self.call)
        # The groups split a step's dQ by rows if it has 128, else by columns.
        dq_width = width if self.step == 128 else width // 2
        self.tiles["Q"] = operand_tiles("Q", tensors["Q"], self.step, width)
        self.tiles["DO"] = operand_tiles("DO", tensors["DO"], self.step, width)
        self.tiles["K"] = operand_tiles("K", tensors["K"], KEYS, width, dq_width)
        self.tiles["V"] = operand_tiles("V", tensors["V"], KEYS, width)
        rows = tensors["ROWS"]
        vector = Block(torch.float32, (self.step,), self.step)
        self.tiles["ROWS"] = make_tiles("ROWS", "ROWS", vector, rows.shape, rows.stride())
        self.exchange = Block(tensors["Q"].dtype, (KEYS, self.step), 64)
        self.staging = Block(torch.float32, (64, dq_width), dq_width)
        if "DQ" in tensors:
            shape = (call.positions, rows.shape[-1], tensors["Q"].shape[-1])
            self.tiles["DQ32"] = make_tiles("DQ32", "DQ32", self.staging, shape, (shape[1] * shape[2], shape[2], 1))

    def shared_bytes(self, stages: Stages) -> int:
        size = {name: tiles.bytes for name, tiles in self.tiles.items()}
        fixed = self.exchange.bytes + self.staging.bytes + size.get("PAIRS32", 0)
        return 2 * (fixed + stages.item * size["K"] + stages.step * (size["Q"] + size["ROWS"]))

    def _choose_share(self) -> int:
        """How many of the heads that share their keys one item takes: as many as leaves enough items."""
        call, mask = self.call, self.recipe.mask
        axis = self.axis_order[0] if call.batch else None
        if axis is None or self.recipe.attention.key.spans[axis] or (mask and axis in mask.axes):
            return 1
        most = call.positions * ceil_div(call.keys, KEYS) // (ENOUGH_WAVES * call.processors)
        return max((n for n in range(1, min(most, call.batch[axis]) + 1) if call.batch[axis] % n == 0), default=1)

    def partial_conditions(self, n: object) -> list[str]:
        if self.listed:
            return [f"{n} < first"]
        edges = ["j0 > NK - 64"] * self.ragged_keys + [f"i0 > NQ - {self.step}"] * self.ragged_queries
        return self.crosses_band(self.step, 64) + edges


def _narrowing(call: Call, name: str, source_width: int, scale: float) -> Run:
    """The kernel that turns the float32 sum of a gradient into the gradient."""
    *batch, length, width = shape = call.tensors[name].shape
    columns = padded_width(width)
    rows = min(128, 4096 // columns)
    sizes = {"rows": rows, "columns": columns, "width": width, "source_width": source_width}
    kernel = launch.Kernel("hopper_narrow", render("narrow", name=name, rank=len(batch), scale=scale, **sizes))
    programs = math.prod(batch) * ceil_div(length, 128) * (128 // rows)
    scalars = {**call.scalars, **{f"{name}_n{dim}": size for dim, size in enumerate(shape)}}
    return launch.bind(kernel, programs, call.tensors, scalars, launch.Target(call.device, call.card, call.wide))


def build_backward(call: Call, config: BackwardConfig) -> Run:
    kernel, width = BackwardKernel(call, config), backward_width(call)
    runs: list[Run] = [kernel.launcher()]
    if "DQ" in call.tensors:
        runs.append(_narrowing(call, "DQ", call.tensors["Q"].shape[-1], call.recipe.score_scale))
    summed = [name for name in ("DK", "DV") if f"{name}32" in kernel.pointers]
    runs += [_narrowing(call, name, width, 1.0) for name in summed]
    # One zeroed allocation holds those sums and the counter.
    size = math.prod(call.tensors["K"].shape[:-2]) * ceil_div(call.keys, KEYS) * KEYS * width
    parts = {f"{name}32": size for name in summed} | ({"NEXT": 1} if kernel.needs_counter else {})
    total, sizes, run_all = sum(parts.values()), list(parts.values()), launch.chain(runs)

    def run(tensors: Tensors) -> None:
        if parts:
            zeros = tensors["ROWS"].new_zeros(total)
            tensors = tensors | dict(zip(parts, zeros.split_with_sizes(sizes) if len(sizes) > 1 else [zeros]))
        run_all(tensors)

    return run
