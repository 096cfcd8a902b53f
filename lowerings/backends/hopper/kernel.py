"""What the forward and the backward share: the order of work, shared memory, and the template's context."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from inductor_ext.lowerings.analysis.score import LOG2E
from inductor_ext.lowerings.backends.hopper.fetch import Fetch, fetch_of
from inductor_ext.lowerings.backends.hopper.tiles import Tiles
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.launches import zeroing
from inductor_ext.lowerings.codegen.mods import Tile, TileCode
from inductor_ext.lowerings.plan import Buffer, Kernel, Launch, LaunchPlan, Pointer
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer
from inductor_ext.lowerings.sizes import Int, ceil_div, smallest

# Shared memory for barriers, tickets and the compiler's own scratch.
RESERVED_BYTES = 1024
DEEPEST = 4


@dataclass(frozen=True)
class Stages:
    """The depth of each ring."""

    item: int = 1  # operands that stay for a whole work item
    step: int = 2  # operands that change with each step
    fetch: int = 1  # aux tensors


def render(template: str, **context: object) -> str:
    return source.render(Path(__file__).parent / "templates" / f"{template}.jinja", **context)


class HopperKernel:
    """One configuration for one call. Templates know it as `k`.

    A work item is a tile of the `outer` position, of which each consumer group owns 64. It advances along the
    other position in steps of `step`.
    """

    template: str
    outer: str
    registers: tuple[int, int]  # per thread, of a consumer and of the loader
    log2e = LOG2E
    edge = "partial"  # the kind of logits in partial steps
    shares = False  # whether an item runs over several positions of the fastest batch axis

    def __init__(self, problem: Problem, groups: int, step: int, readers: int | None = None) -> None:
        self.problem, self.analysis, self.groups, self.step = problem, problem.analysis, groups, step
        self.inner = "j" if self.outer == "i" else "i"
        self.listed = self.analysis.mask is not None
        self.tiles: dict[str, Tiles] = {}
        self.pointers: dict[str, Pointer] = {}
        self.buffers: list[Buffer] = []
        self.unit_strides: list[str] = []  # of aux tensors: they are compiled in, so that loads along them can be wide
        self.scalars = {name: problem.integers[name].value for name in ("NQ", "NK", "LOW", "HIGH")}
        self.scalars.update({f"B{axis}": size for axis, size in enumerate(problem.batch)})
        self.ticket = ["tile", "first", "count", *(f"b{axis}" for axis in range(len(problem.batch)))]
        self.readers = readers or groups  # the groups that read aux tensors
        found = (fetch_of(problem, slot, self.inner, step, self.readers) for slot in self.analysis.slots(self.edge))
        self._fetches = [fetch for fetch in found if fetch]
        self.stages = Stages()

    def point_at(self, name: str, buffer: Buffer | None = None, dtype: torch.dtype = torch.float32) -> None:
        """Pass a pointer to one of the call's tensors, to its workspace, or to `buffer`."""
        if tensor := self.problem.tensors.get(name):
            self.pointers[name] = Pointer(name, name, tensor.dtype, tensor.aligned)
        else:
            self.buffers.append(buffer or self.problem.workspace[name])
            self.pointers[name] = Pointer(name, self.buffers[-1].name, dtype)

    def read_arguments(self, outer_ok: str | None, inner_ok: str | None) -> None:
        """Pass what the score reads, given the conditions under which each position is real."""
        self._outer_ok, self._inner_ok = outer_ok, inner_ok
        for name in TileCode(self.analysis).arguments:
            if name in self.problem.tensors:
                self.point_at(name)
            elif (integer := self.problem.integers[name]).unit and integer.value == 1:
                self.unit_strides.append(name)
            else:
                self.scalars[name] = integer.value

    def store_directly(self, name: str) -> None:
        """Pass what the templates' `store_rows` needs."""
        self.point_at(name)
        strides = self.problem.tensors[name].strides[:-1]
        self.scalars.update({f"{name}_s{dim}": step // 8 for dim, step in enumerate(strides)})

    def schedule(self, tiles: Int, positions: Int, waves: float = 2) -> None:
        """Items that differ in length are handed out by a counter, in sections of `waves` for each program."""
        self.balanced = self.listed or self.analysis.band is not None
        together = math.ceil(waves * self.problem.device.num_sms)
        section = smallest(positions, ceil_div(together, tiles)) if self.balanced else 1
        self.items = tiles * positions
        self.scalars.update(ITEMS=self.items, TILES=tiles, POSITIONS=positions, SECTION=section)
        if self.balanced:
            self.point_at("NEXT", dtype=torch.int32)

    def shared_bytes(self, stages: Stages) -> int:
        """Of all buffers but the fetches."""
        raise NotImplementedError

    def fit(self, wishes: Iterable[str]) -> None:
        """Add a stage to each of the named rings in turn, where shared memory allows.

        If even the shallowest rings do not fit, the largest fetches are left to the consumers.
        """

        def fits(stages: Stages) -> bool:
            fetched = stages.fetch * sum(fetch.bytes for fetch in self._fetches)
            return self.shared_bytes(stages) + fetched + RESERVED_BYTES <= self.problem.device.shared_memory

        self.lacks_room = not fits(self.stages)
        while self._fetches and not fits(self.stages):
            self._fetches.remove(max(self._fetches, key=lambda fetch: fetch.bytes))
        for ring in wishes:
            depth = min(getattr(self.stages, ring) + 1, DEEPEST)
            if fits(deeper := replace(self.stages, **{ring: depth})):
                self.stages = deeper
        self.tiles.update({fetch.tiles.name: fetch.tiles for fetch in self._fetches})

    def plan_counter(self) -> LaunchPlan:
        """Zeroes NEXT. It is not read where each program has at most one item."""
        is_read = self.balanced and self.items > self.problem.device.num_sms
        return zeroing(self.problem, [self.problem.workspace["NEXT"]]) if is_read else LaunchPlan()

    @property
    def axis_order(self) -> list[int]:
        """Batch axes, fastest first: neighbours in time share their keys, or else a tile of bias."""
        biases = [fetch.tiles for fetch in self.fetches("full") if fetch.copies > 1]

        def slowness(axis: int) -> tuple[bool, ...]:
            in_bias = any(dict(zip(bias.axes, bias.shape)).get(f"b{axis}", 1) > 1 for bias in biases)
            return self.analysis.attention.key.spans[axis], in_bias

        return sorted(reversed(range(len(self.problem.batch))), key=slowness)

    @property
    def flat_position(self) -> str:
        return flat_position(range(len(self.problem.batch)))

    @property
    def parameters(self) -> list[str]:
        return [*self.tiles, *self.pointers, *self.scalars]

    @property
    def shared_names(self) -> list[str]:
        return ["tickets", "ticket_ring", "starts", "fetch_ring", *(f"fetch{fetch.slot}" for fetch in self._fetches)]

    def fetches(self, kind: str) -> list[Fetch]:
        """Without a block mask the loader does not know a step's kind, so it brings everything."""
        slots = self.analysis.slots("full" if self.listed and kind == "full" else self.edge)
        return [fetch for fetch in self._fetches if fetch.slot in slots]

    def fetch_bytes(self, kind: str) -> int:
        return sum(fetch.bytes for fetch in self.fetches(kind))

    def fetch_position(self, fetch: Fetch, group: int) -> str:
        if len(fetch.tiles.block) == 1:
            return fetch.tiles.position(f"{self.inner}0")
        return fetch.tiles.position(*(f"{axis}0 + {64 * group * (axis == self.outer)}" for axis in "ij"))

    def tile(self, kind: str, fetched: bool = True) -> Tile:
        """A fresh scope for one place in the source. Only partial steps cross an edge."""
        tile = self.code.tile(self.edge, self._inner_ok) if kind == "partial" else self.code.tile(kind)
        tile.printer.sizes["bit"] = 2**25
        for fetch in self.fetches(kind) if fetched else ():
            held = tile.printer.held(f"raw{fetch.slot}", fetch.tiles.dtype)
            tile.printer.names[self.analysis.loads[fetch.slot]] = held
        return tile

    def crosses_band(self, rows: int, columns: int) -> list[str]:
        """Conditions under which the tile at (i0, j0) is not wholly inside the band."""
        if self.analysis.band is None:
            return []
        return [f"j0 - i0 < LOW + {rows - 1}", f"j0 - i0 > HIGH - {columns - 1}"]

    def partial_conditions(self, n: object) -> list[str]:
        raise NotImplementedError

    @property
    def has_partial(self) -> bool:
        return bool(self.partial_conditions(0))

    def is_partial(self, n: object) -> str:
        """Whether step `n` needs the mask or crosses an edge."""
        return " | ".join(f"({condition})" for condition in self.partial_conditions(n))

    def source(self) -> str:
        self.code = TileCode(self.analysis, "gl", outer=self.outer, ok=self._outer_ok)
        return render(self.template, k=self)

    def plan(self) -> LaunchPlan:
        # The block starts with an even share of the 64K registers, which the partitions then trade.
        registers = 512 // (self.groups + 1) // 8 * 8
        kernel = Kernel(f"hopper_{self.template}", self.source(), "gluon", max_registers=registers)
        maps = (tiles.tensor_map for tiles in self.tiles.values())
        scalars = (Integer(value).scalar(name) for name, value in self.scalars.items())
        grid = smallest(self.items, self.problem.device.num_sms)
        return LaunchPlan((Launch(kernel, grid, (*maps, *self.pointers.values(), *scalars)),), tuple(self.buffers))


def flat_position(axes: Iterable[int]) -> str:
    """The row-major position along some batch axes."""
    text = "gl.to_tensor(0)"
    for number, axis in enumerate(axes):
        text = f"({text}) * B{axis} + b{axis}" if number else f"b{axis}"
    return text
