"""What the forward and the backward share: the order of work, shared memory, and the template's context."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from inductor_ext.lowerings.analysis.score import LOG2E
from inductor_ext.lowerings.backends.hopper.fetch import Fetch, fetch_of
from inductor_ext.lowerings.backends.hopper.launch import Launcher
from inductor_ext.lowerings.backends.hopper.tiles import Tiles, strides_of
from inductor_ext.lowerings.codegen.mods import Tile, TileCode
from inductor_ext.lowerings.codegen.source import render_file
from inductor_ext.lowerings.problem import Call

# Shared memory for barriers, tickets and the compiler's own scratch.
RESERVED_BYTES = 1024
DEEPEST = 4


@dataclass(frozen=True)
class Stages:
    """The depth of each ring."""

    item: int = 1  # operands that stay for a whole work item
    step: int = 2  # operands that change with each step
    fetch: int = 1  # captured tensors


def render(template: str, **context: object) -> str:
    return render_file(Path(__file__).parent / "templates" / f"{template}.jinja", context)


def scratch(dtype: torch.dtype) -> Tensor:
    """Stands for a tensor that is allocated at each launch."""
    return torch.empty(0, dtype=dtype, device="meta")


class Kernel:
    """One configuration for one call. Templates know it as `k`.

    A work item is a tile of the `outer` position, of which each consumer group owns 64. It advances along the
    other position in steps of `step`.
    """

    direction: str
    outer: str
    registers: tuple[int, int]  # per thread, of a consumer and of the loader
    log2e = LOG2E
    edge = "partial"  # the kind of logits in partial steps
    shares = False  # whether an item runs over several positions of the fastest batch axis

    def __init__(self, call: Call, groups: int, step: int, readers: int | None = None) -> None:
        self.call, self.analysis, self.groups, self.step = call, call.analysis, groups, step
        self.inner = "j" if self.outer == "i" else "i"
        self.listed = self.analysis.mask is not None
        self.tiles: dict[str, Tiles] = {}
        self.pointers: dict[str, Tensor] = {}
        self.scalars = {name: call.scalars[name] for name in ("NQ", "NK", "LOW", "HIGH")}
        self.scalars.update({f"B{axis}": size for axis, size in enumerate(call.batch)})
        self.ticket = ["tile", "first", "count", *(f"b{axis}" for axis in range(len(call.batch)))]
        self.readers = readers or groups  # the groups that read captured tensors
        found = (fetch_of(call, slot, self.inner, step, self.readers) for slot in self.analysis.slots(self.edge))
        self._fetches = [fetch for fetch in found if fetch]
        self.stages = Stages()

    def read_arguments(self, outer_ok: str | None, inner_ok: str | None) -> None:
        """Pass what the score reads, given the conditions under which each position is real."""
        self._outer_ok, self._inner_ok = outer_ok, inner_ok
        for name in TileCode(self.analysis).arguments:
            if name in self.call.tensors:
                self.pointers[name] = self.call.tensors[name]
            else:
                self.scalars[name] = self.call.scalars[name]

    def store_directly(self, name: str) -> None:
        """Pass what the templates' `store_rows` needs."""
        self.pointers[name] = tensor = self.call.tensors[name]
        self.scalars.update({f"{name}_s{dim}": step // 8 for dim, step in enumerate(strides_of(tensor)[:-1])})

    def schedule(self, tiles: int, positions: int, waves: float = 2) -> None:
        """Items that differ in length are handed out by a counter, in sections of `waves` for each program."""
        self.balanced = self.listed or self.analysis.band is not None
        section = min(positions, math.ceil(waves * self.call.processors / tiles)) if self.balanced else 1
        self.items = tiles * positions
        self.scalars.update(ITEMS=self.items, TILES=tiles, POSITIONS=positions, SECTION=section)
        if self.balanced:
            self.pointers["NEXT"] = scratch(torch.int32)

    def shared_bytes(self, stages: Stages) -> int:
        """Of all buffers but the fetches."""
        raise NotImplementedError

    def fit(self, wishes: Iterable[str]) -> None:
        """Add a stage to each of the named rings in turn, where shared memory allows.

        If even the shallowest rings do not fit, the largest fetches are left to the consumers.
        """

        def fits(stages: Stages) -> bool:
            fetched = stages.fetch * sum(fetch.bytes for fetch in self._fetches)
            return self.shared_bytes(stages) + fetched + RESERVED_BYTES <= self.call.card.shared_memory

        self.lacks_room = not fits(self.stages)
        while self._fetches and not fits(self.stages):
            self._fetches.remove(max(self._fetches, key=lambda fetch: fetch.bytes))
        for ring in wishes:
            depth = min(getattr(self.stages, ring) + 1, DEEPEST)
            if fits(deeper := replace(self.stages, **{ring: depth})):
                self.stages = deeper
        self.tiles.update({fetch.tiles.name: fetch.tiles for fetch in self._fetches})

    @property
    def needs_counter(self) -> bool:
        """Whether a launch reads NEXT, which must then be zero."""
        return self.balanced and self.items > self.call.processors

    @property
    def axis_order(self) -> list[int]:
        """Batch axes, fastest first: neighbours in time share their keys, or else a tile of bias."""
        biases = [fetch.tiles for fetch in self.fetches("full") if fetch.copies > 1]

        def slowness(axis: int) -> tuple[bool, ...]:
            in_bias = any(dict(zip(bias.axes, bias.shape)).get(f"b{axis}", 1) > 1 for bias in biases)
            return self.analysis.attention.key.spans[axis], in_bias

        return sorted(reversed(range(len(self.call.batch))), key=slowness)

    @property
    def flat_position(self) -> str:
        return flat_position(range(len(self.call.batch)))

    @property
    def unit_strides(self) -> list[str]:
        """They are compiled in, so that loads along them can be wide."""
        return [name for name, value in self.scalars.items() if name[0] == "T" and "_s" in name and value == 1]

    @property
    def parameters(self) -> list[str]:
        return [*self.tiles, *self.pointers, *(name for name in self.scalars if name not in self.unit_strides)]

    @property
    def shared_names(self) -> list[str]:
        return ["tickets", "ticket_ring", "starts", "fetch_ring", *(f"fetch{fetch.slot}" for fetch in self._fetches)]

    def fetches(self, kind: str) -> list[Fetch]:
        """Without a block map the loader does not know a step's kind, so it brings everything."""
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
        return render(self.direction, k=self)

    def launcher(self) -> Launcher:
        scalars = {name: value for name, value in self.scalars.items() if name not in self.unit_strides}
        # The block starts with an even share of the 64K registers, which the partitions then trade.
        options = {"num_warps": 4, "maxnreg": 512 // (self.groups + 1) // 8 * 8}
        grid = min(self.items, self.call.processors)
        entry = f"hopper_{self.direction}"
        return Launcher(self.source(), entry, self.tiles, self.pointers, scalars, options, grid, self.call.device)


def flat_position(axes: Iterable[int]) -> str:
    """The row-major position along some batch axes."""
    text = "gl.to_tensor(0)"
    for number, axis in enumerate(axes):
        text = f"({text}) * B{axis} + b{axis}" if number else f"b{axis}"
    return text
