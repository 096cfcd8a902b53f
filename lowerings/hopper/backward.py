"""The one-pass backward kernel's configurations and launch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from inductor_ext.lowerings import launch
from inductor_ext.lowerings.hopper.fetch import captured_tiles
from inductor_ext.lowerings.hopper.kernel import Kernel, Stages, flat_position, render, scratch
from inductor_ext.lowerings.hopper.tiles import Block, Tiles, make_tiles, operand_tiles, padded_width, strides_of
from inductor_ext.lowerings.problem import Call, Run, ceil_div, sum_stride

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


def first_columns(call: Call) -> int:
    """The columns of dQ's float32 sum that lie in DQ32. The others fit into the memory of dQ's own rows."""
    return min(backward_width(call) // 2, call.recipe.attention.query.width)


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
        tensors, width = self.call.tensors, backward_width(self.call)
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
        self.staging = Block(torch.float32, (64, dq_width), width // 2)
        if "DQ" in tensors:
            self._describe_sums(Block(torch.float32, (64, width // 2), width // 2))

    def _describe_sums(self, half: Block) -> None:
        call, gradient, columns = self.call, self.call.tensors["DQ"], first_columns(self.call)
        shape, stride = (call.positions, call.queries, columns), sum_stride(call, columns)
        self.tiles["DQ32"] = make_tiles("DQ32", "DQ32", half, shape, (call.queries * stride, stride, 1))
        if rest := gradient.shape[-1] - columns:
            strides = [step // 2 for step in strides_of(gradient)[:-1]]
            axes = self.tiles["Q"].axes
            self.tiles["DQ"] = make_tiles("DQ", "DQ", half, (*gradient.shape[:-1], rest), (*strides, 1), axes)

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


def _narrowing(call: Call, name: str, first: int, stride: int, length: int, scale: float) -> Run:
    """Rounds a gradient from its float32 sum, of which `first` columns lie apart, in `length` rows for each matrix."""
    *batch, _, width = shape = call.tensors[name].shape
    columns = 1 << (first - 1).bit_length()
    rows = min(128, 2048 // columns)
    sizes = {"rows": rows, "columns": columns, "first": first, "width": width, "stride": stride}
    kernel = launch.Kernel("hopper_narrow", render("narrow", name=name, rank=len(batch), scale=scale, **sizes))
    scalars = {**call.scalars, **{f"{name}_n{dim}": size for dim, size in enumerate(shape)}, "LENGTH": length}
    programs = math.prod(batch) * ceil_div(shape[-2], rows)
    return launch.bind(kernel, programs, call.tensors, scalars, launch.Target(call.device, call.card, call.wide))


def build_backward(call: Call, config: BackwardConfig) -> Run:
    kernel, width, length = BackwardKernel(call, config), backward_width(call), ceil_div(call.keys, KEYS) * KEYS
    runs: list[Run] = [kernel.launcher()]
    if "DQ" in call.tensors:
        first = first_columns(call)
        runs.append(_narrowing(call, "DQ", first, sum_stride(call, first), call.queries, call.recipe.score_scale))
    if summed := [name for name in ("DK", "DV") if f"{name}32" in kernel.pointers]:
        shapes = {f"{name}32": (*call.tensors["K"].shape[:-2], length, width) for name in summed}
        runs.insert(0, launch.zeroed(shapes, launch.Target(call.device, call.card, call.wide)))
        runs += [_narrowing(call, name, call.tensors[name].shape[-1], width, length, 1.0) for name in summed]
    return launch.chain(runs)
