"""The one-pass backward kernel's configurations and launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from inductor_ext.lowerings.backends.base import Choice, Kind, UnscaledSum
from inductor_ext.lowerings.backends.hopper.fetch import aux_tiles
from inductor_ext.lowerings.backends.hopper.kernel import Stages
from inductor_ext.lowerings.backends.hopper.over_keys import OverKeys, plan_postprocess
from inductor_ext.lowerings.backends.hopper.tiles import SharedBuffer, Tiles, make_tiles, operand_tiles, padded_width
from inductor_ext.lowerings.backends.portable import aux_grads
from inductor_ext.lowerings.backends.portable import backward as portable
from inductor_ext.lowerings.call import aux_grad_name, aux_name
from inductor_ext.lowerings.codegen.launches import zeroing
from inductor_ext.lowerings.codegen.mods import LoopCode
from inductor_ext.lowerings.codegen.module import Config
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta
from inductor_ext.lowerings.sizes import hint

KEYS = 128  # of a work tile
# A bias that fewer batch positions share is too large to have a float32 copy.
ENOUGH_SHARERS = 4


@dataclass(frozen=True)
class BackwardConfig:
    step_size: int  # queries
    dbias_slot: int | None = None  # of a bias whose gradient is summed too

    @property
    def dbias_slots(self) -> tuple[int, ...]:
        return () if self.dbias_slot is None else (self.dbias_slot,)

    @property
    def name(self) -> str:
        return f"hopper {self.step_size}x{KEYS}{'' if self.dbias_slot is None else ' with bias'}"


def backward_width(problem: Problem) -> int:
    attention = problem.attention
    return padded_width(max(attention.query.head_dim, attention.value.head_dim))


def _dbias_tiles(problem: Problem, slot: int) -> Tiles | None:
    """The float32 sum of a bias's gradient."""
    total = TensorMeta.contiguous(problem.tensors[aux_name(slot)].shape)
    tiles = aux_tiles(problem, slot, total, "i", 64)
    return tiles and replace(tiles, name="DBIAS32", tensor=aux_grads.dbias_tables(problem, slot).name)


def _with_bias(problem: Problem) -> BackwardConfig | None:
    """Summing a learned bias's gradient here spares the portable kernel that works out every score again."""
    for slot in problem.analysis.tile_slots:
        sharers = hint(problem.batch_heads * problem.seqlen_q * problem.seqlen_k) // hint(
            problem.tensors[aux_name(slot)].numel
        )
        if aux_grad_name(slot) in problem.tensors and sharers >= ENOUGH_SHARERS and _dbias_tiles(problem, slot):
            config = BackwardConfig(64, slot)
            return None if BackwardKernel(problem, config).lacks_room else config
    return None


def backward_configs(problem: Problem) -> list[BackwardConfig]:
    """Best guess first."""
    if backward_width(problem) > 64:
        return [BackwardConfig(64)]
    if config := _with_bias(problem):
        return [config]
    steps = (64, 128) if problem.attention.dropout else (128, 64)  # dropout spills registers at 128
    configs = sorted(map(BackwardConfig, steps), key=lambda config: BackwardKernel(problem, config).lacks_room)
    # A bias in every tile may spill too, so then both are timed.
    in_doubt = problem.analysis.slots("full") and not problem.attention.dropout
    return configs if problem.options.max_autotune or in_doubt else configs[:1]


class BackwardKernel(OverKeys):
    function, keys = "backward", KEYS

    def __init__(self, problem: Problem, config: BackwardConfig) -> None:
        super().__init__(problem, 2, config.step_size)
        width = backward_width(problem)
        # The warpgroups split a step's dQ by rows if it has 128, else by columns.
        dq_width = width if self.step_size == 128 else width // 2
        self.map_operands(width, width, dq_width)
        self.ds = SharedBuffer(problem.tensors["Q"].dtype, (KEYS, self.step_size), 64)
        self.staging = SharedBuffer(torch.float32, (64, dq_width), width // 2)
        if "DQ" in problem.tensors:
            half, stride = (
                SharedBuffer(torch.float32, (64, width // 2), width // 2),
                portable.dq_accumulator(problem).shape[-1],
            )
            shape = (problem.batch_heads, problem.seqlen_q, problem.attention.query.head_dim)
            self.tiles["DQ32"] = make_tiles("DQ32", "DQ32", half, shape, (problem.seqlen_q * stride, stride, 1))
        self.dbias_slot, self.dbias_slots = config.dbias_slot, config.dbias_slots
        if self.dbias_slot is not None and (dbias := _dbias_tiles(problem, self.dbias_slot)):
            self.tiles["DBIAS32"] = dbias
        self.fit(("work", "aux", "step", "step", "aux") if width <= 64 else ("step", "aux"))
        self.divide_work()
        for name in () if self.accumulates else self.wanted:
            self.tiles[name] = operand_tiles(name, problem.tensors[name], 64, width)

    def shared_bytes(self, stages: Stages) -> int:
        dbias = self.tiles["DBIAS32"].bytes if "DBIAS32" in self.tiles else 0
        return self.operand_bytes(stages) + 2 * (self.ds.bytes + self.staging.bytes + dbias)

    def describe(self) -> tuple[LoopCode, Config, Mapping[str, object]]:
        code, config, tensors = self.describe_shared(self.dbias_slots)
        config |= {"releases_do_apart": False, "ds": self.ds.config, "staging": self.staging.config}
        config["gradient_layout"] = self.tiles["Q"].layout
        if self.dbias_slot is not None:
            config["dbias32"] = self.tiles["DBIAS32"].config
        tensors |= {name.lower(): name for name in ("DK", "DV", "DQ32", "DBIAS32") if name in self.tiles}
        return code, config, tensors


def _left_as_sum(problem: Problem) -> UnscaledSum | None:
    return portable.dq_sum(problem) if problem.has_dq_pass and "DQ" in problem.tensors else None


def plan_backward(problem: Problem, config: BackwardConfig) -> LaunchPlan:
    accumulator = portable.dq_accumulator(problem) if "DQ" in problem.tensors else None
    kernel = BackwardKernel(problem, config)
    plan = portable.plan_preprocess(problem, accumulator) + kernel.plan()
    if accumulator is not None and not problem.has_dq_pass:
        plan += plan_postprocess(problem, "DQ", accumulator, problem.analysis.score_scale)
    plan += portable.plan_fixup(problem, dq=_left_as_sum(problem), clamps=kernel.clamps)
    if config.dbias_slot is None:
        return plan
    tables = aux_grads.dbias_tables(problem, config.dbias_slot)
    return zeroing(problem, [tables]) + plan + aux_grads.plan_dbias_fixup(problem, config.dbias_slot)


def choices(problem: Problem) -> list[Choice]:
    dq = _left_as_sum(problem)
    return [
        Choice(each.name, partial(plan_backward, problem, each), Kind.NATIVE, dbias_slots=each.dbias_slots, dq=dq)
        for each in backward_configs(problem)
    ]
