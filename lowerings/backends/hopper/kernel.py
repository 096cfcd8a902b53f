"""What the forward and the backward share on the host: the order of work, shared memory, and their configs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from inductor_ext.lowerings.backends.hopper.fetch import Fetch, fetch_of
from inductor_ext.lowerings.backends.hopper.tiles import Tiles
from inductor_ext.lowerings.codegen.launches import launch, zeroing
from inductor_ext.lowerings.codegen.mods import (
    LoopCode,
    Position,
    TileCode,
    dialect_for,
    mask_arguments,
    problem_argument,
)
from inductor_ext.lowerings.codegen.module import Body, Code, Config, KernelCall, call, calling, tuple_of
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer, aux_strides
from inductor_ext.lowerings.sizes import Int, allows, ceil_div, smallest

KERNELS = f"{__package__}.kernels"
# Shared memory for barriers, the mailbox and the compiler's own scratch.
RESERVED_BYTES = 1024
DEEPEST = 4


@dataclass(frozen=True)
class Stages:
    """The depth of each pipeline."""

    work: int = 1  # operands that stay for a whole work tile
    step: int = 2  # operands that change with each step
    aux: int = 1


class HopperKernel:
    """One configuration for one call.

    A work tile runs along the position `outer`, of which each consumer warpgroup owns 64. It advances along the other
    position in steps of `step_size`.
    """

    function: str  # in the module of `kernels/` with the same name
    tensors_module: str  # the one that has its `Tensors`
    outer: Position
    registers: tuple[int, int]  # per thread, of a consumer and of the producer
    edge = "partial"  # the kind of logits in partial steps
    heads = 1  # positions of the fastest batch axis that a work tile runs over

    def __init__(self, problem: Problem, warpgroups: int, step_size: int, aux_readers: int | None = None) -> None:
        self.problem, self.analysis, self.warpgroups, self.step_size = problem, problem.analysis, warpgroups, step_size
        self.is_masked = bool(self.analysis.mask or self.analysis.band)
        self.tiles: dict[str, Tiles] = {}
        self.sources: list[Tiles] = []  # of mods. They take no shared memory of their own
        self.buffers: dict[str, Buffer] = {}
        self.integers = {name: Integer(each.value) for name, each in problem.integers.items()}  # none is specialised on
        self.aux_readers = aux_readers or warpgroups
        inner, in_full = "j" if self.outer == "i" else "i", self.analysis.slots("full")
        found = (fetch_of(problem, slot, inner, step_size, self.aux_readers) for slot in self.analysis.slots(self.edge))
        self.fetches = sorted(filter(None, found), key=lambda fetch: fetch.slot not in in_full)
        self.stages = Stages()

    def stored_rows(self, name: str) -> str:
        """The `Rows` of a tensor that is stored without TMA."""
        strides = {f"{name}_s{dim}": stride for dim, stride in enumerate(self.problem.tensors[name].strides[:-1])}
        self.integers |= {key: Integer(stride // 8) for key, stride in strides.items()}
        *batch, row = strides
        return call("Rows", name, tuple_of(batch), row)

    def schedule(self, tiles: Int, matrices: Int, waves: float = 2) -> None:
        """Work tiles that differ in length are handed out by a counter, in sections of `waves` for each CTA."""
        together = math.ceil(waves * self.problem.device.num_sms)
        section = smallest(matrices, ceil_div(together, tiles)) if self.is_masked else 1
        self.work_tiles = tiles * matrices
        counts = {"WORK_TILES": self.work_tiles, "TILES": tiles, "MATRICES": matrices, "SECTION": section}
        self.integers |= {name: Integer(count) for name, count in {**counts, "HEADS": self.heads}.items()}

    def shared_bytes(self, stages: Stages) -> int:
        """Of all buffers but the fetches."""
        raise NotImplementedError

    def fit(self, wishes: Iterable[str]) -> None:
        """Add a stage to each of the named pipelines in turn, where shared memory allows.

        If even the shallowest do not fit, the largest fetches are left to the consumers.
        """

        def fits(stages: Stages) -> bool:
            fetched = stages.aux * sum(fetch.bytes for fetch in self.fetches)
            return self.shared_bytes(stages) + fetched + RESERVED_BYTES <= self.problem.device.shared_memory

        self.lacks_room = not fits(self.stages)
        while self.fetches and not fits(self.stages):
            self.fetches.remove(max(self.fetches, key=lambda fetch: fetch.bytes))
        for pipeline in wishes:
            depth = min(getattr(self.stages, pipeline) + 1, DEEPEST)
            if fits(deeper := replace(self.stages, **{pipeline: depth})):
                self.stages = deeper

    def plan_counter(self) -> LaunchPlan:
        """Zeroes COUNTER. It is not read where each CTA has at most one work tile."""
        is_read = self.is_masked and not allows(self.work_tiles, lambda tiles: tiles <= self.problem.device.num_sms)
        return zeroing(self.problem, [self.problem.workspace["COUNTER"]]) if is_read else LaunchPlan()

    def fetched(self, kind: str) -> list[Fetch]:
        """Without a block mask the producer does not know a step's kind, so it brings everything."""
        slots = self.analysis.slots("full" if self.analysis.mask and kind == "full" else self.edge)
        return [fetch for fetch in self.fetches if fetch.slot in slots]

    @property
    def axis_order(self) -> tuple[int, ...]:
        """Batch axes, the fastest last: neighbours in time share their keys, or else a tile of bias."""
        biases = [fetch.tiles for fetch in self.fetched("full") if fetch.copies > 1]

        def slowness(axis: int) -> tuple[bool, ...]:
            in_bias = any(dict(zip(bias.axes, bias.shape)).get(axis, 1) > 1 for bias in biases)
            return self.analysis.attention.key.spans[axis], in_bias

        return tuple(sorted(range(len(self.problem.batch)), key=slowness, reverse=True))

    def unit_strides(self, tensors: Iterable[str]) -> list[str]:
        """They are compiled in, so that loads along them can be wide."""
        strides = (pair for name in tensors for pair in aux_strides(name, self.problem.tensors[name]).items())
        return [name for name, stride in strides if stride.value == 1]

    def loop_code(self, checks_outer: bool) -> LoopCode:
        checked, ones = [self.outer] if checks_outer else [], self.unit_strides(self.problem.aux_names)
        return LoopCode(self.analysis, dialect_for(self.analysis, "gl"), self.outer, checked, ones=ones)

    def score_mods(
        self, code: LoopCode, kind: str, is_uneven: bool, clamps: bool = False
    ) -> tuple[TileCode, dict[str, object]]:
        """The start of the mods for "full" or "partial" steps. Only partial ones cross an edge."""
        tile = code.tile(self.edge, is_uneven) if kind == "partial" else code.tile(kind)
        slots = [fetch.slot for fetch in self.fetched(kind)]
        facts = {"kind": tile.kind, "checks_bounds": tile.is_real is not None, "fetches": len(slots)}
        facts |= {"fetched_bytes": sum(fetch.bytes for fetch in self.fetched(kind))} if slots else {}
        return tile, {**facts, **tile.constants, "score_mod": tile.score_mod(slots, clamps)}

    def describe(self) -> tuple[LoopCode, Config, Mapping[str, object]]:
        """Its functions, its own part of the config, and the fields of its `Tensors`."""
        raise NotImplementedError

    def body(self) -> Body:
        code, own, tensors = self.describe()
        fetches = {f"fetch{fetch.slot}": {**fetch.tiles.config, "copies": fetch.copies} for fetch in self.fetches}
        config = {
            "owns_keys": self.outer == "j",
            "warpgroups": self.warpgroups,
            "step_size": self.step_size,
            "axes": self.axis_order,
            "consumer_registers": self.registers[0],
            "producer_registers": self.registers[1],
            "work_stages": self.stages.work,
            "step_stages": self.stages.step,
            "computes_bias": self.analysis.computes_bias,
            "hoist": code.hoist,
            **own,
        }
        if fetches:
            config |= {"aux_stages": self.stages.aux, "aux_readers": self.aux_readers}
            config |= {**fetches, "fetches": Code(tuple_of(fetches))}
        if self.heads > 1:
            config["fastest_axis"] = self.axis_order[-1]
        optional = "COUNTER" if self.is_masked else None, "HEADS" if self.heads > 1 else None
        rank, mask = len(self.problem.batch), mask_arguments(self.analysis)
        arguments = {
            "problem": problem_argument(rank, seqlen_k="NK", **mask, aux=code.aux),
            "schedule": call("Schedule", "WORK_TILES", "TILES", "Order(MATRICES, SECTION)", *optional),
            "tensors": call("Tensors", **tensors),
            "aux_maps": tuple_of(fetch.tiles.name for fetch in self.fetches),
        }
        types = {
            f"{KERNELS}.copies": ["Rows"],
            f"{KERNELS}.mods": ["ModInputs"],
            f"{KERNELS}.scheduler": ["Schedule"],
            f"{KERNELS}.{self.tensors_module}": ["Tensors"],
        }
        kernel_call = KernelCall(f"{KERNELS}.{self.function}", self.function, config, arguments)
        body = calling(f"hopper_{self.function}", [kernel_call], types, "gluon")
        # The CTA starts with an even share of the 64K registers, which the partitions then trade.
        return replace(body, max_registers=512 // (self.warpgroups + 1) // 8 * 8)

    def plan(self) -> LaunchPlan:
        maps = [
            tiles.tensor_map
            for tiles in (*self.tiles.values(), *self.sources, *(fetch.tiles for fetch in self.fetches))
        ]
        grid = smallest(self.work_tiles, self.problem.device.num_sms)
        return launch(self.problem, self.body(), grid, self.integers, self.buffers, maps)
