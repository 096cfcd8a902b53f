"""The forward's mods on the host: which of their sources TMA brings, and their configs. See `kernels/mods.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from inductor_ext.ir import QUERY, batch_axis
from inductor_ext.ir.expr import columns
from inductor_ext.lowerings.analysis.score import plain_axis
from inductor_ext.lowerings.backends.hopper.tiles import SharedBuffer, Tiles, is_addressable, make_tiles
from inductor_ext.lowerings.call import source_names
from inductor_ext.lowerings.codegen.module import Code, Config, Function, call, tuple_of
from inductor_ext.lowerings.codegen.rows import RowCode, power_of_two, row_dialect
from inductor_ext.lowerings.problem import Problem

_NARROWEST_ROW = 32  # bytes, of a swizzled tile


def _source_tiles(problem: Problem, role: str, slot: int) -> Tiles | None:
    """Of 64 rows, if a source has one row for each query and TMA can read it."""
    mod, name = problem.attention.mods[role], source_names(problem.attention, role)[slot]
    source, tensor = mod.sources[slot], problem.tensors[name]
    places = {tuple(map(plain_axis, read.args[:-1])) for read in columns.loads_in([mod.expr]) if read.value == slot}
    if source.computed or len(source.widths) != 1 or len(places) != 1 or not source.dtype.is_floating_point:
        return None
    stride, width = dict(zip(places.pop(), tensor.strides, strict=False)), power_of_two(source.widths[0])
    axes = [axis for axis in range(len(problem.batch)) if batch_axis(axis).name in stride]
    strides = [*(stride[batch_axis(axis).name] for axis in axes), stride.get(QUERY.name, 0), tensor.strides[-1]]
    if source.dtype.itemsize > 4 or width * source.dtype.itemsize < _NARROWEST_ROW:
        return None
    if strides[-2] == 0 or not is_addressable(tensor, strides):
        return None
    shape = (*(problem.batch[axis] for axis in axes), problem.seqlen_q, source.widths[0])
    return make_tiles(f"{name}_TILES", name, SharedBuffer(source.dtype, (64, width), width), shape, strides, axes)


class ForwardMod:
    """The mod of one role, whose result has these `chunks`. `rooms` are the bytes of a stage of keys and of values."""

    def __init__(
        self, problem: Problem, role: str, chunks: Sequence[int], warpgroups: int, rooms: tuple[int, int]
    ) -> None:
        self.problem, self.role, self.chunks, self.warpgroups, self.rooms = problem, role, chunks, warpgroups, rooms
        attention = problem.attention
        self.mod, self.names = attention.mods[role], source_names(attention, role)
        self.size = (attention.query if role == "query" else attention.value).head_dim
        self.in_place: dict[int, Tiles] = {}  # by slot, the source that comes in the queries' own buffers
        self.staged: dict[int, Tiles] = {}
        found = {slot: _source_tiles(problem, role, slot) for slot in range(len(self.names))}
        readable = {slot: tiles for slot, tiles in found.items() if tiles}
        used = self._function(self._code({slot: tiles.block[1:] for slot, tiles in readable.items()})).reads
        # Those with most batch axes first: the others are in the L2 cache anyway.
        for slot in sorted((x for x in readable if f"source{x}" in used), key=lambda x: -len(readable[x].axes)):
            self._place(slot, readable[slot])

    def _place(self, slot: int, tiles: Tiles) -> None:
        is_like_queries = self.role == "query" and (tiles.dtype, tiles.shape[-1]) == (self.mod.dtype, self.size)
        if is_like_queries and not self.in_place:
            self.in_place[slot] = tiles
        elif len(self.staged) < 2 and self.warpgroups * tiles.bytes <= self.rooms[len(self.staged)]:
            self.staged[slot] = tiles

    def _code(self, given: Mapping[int, Sequence[int]], ones: Sequence[str] = ()) -> RowCode:
        return RowCode(self.mod, self.names, "i", len(self.problem.batch), row_dialect(self.mod, "gl"), ones, given)

    def _function(self, code: RowCode) -> Function:
        return (code.operand if self.role == "query" else code.output)(self.size, self.chunks)

    def describe(self, ones: Sequence[str], pipelines: int, work_stages: int) -> tuple[Config, str]:
        """Its config, and its `ModInputs`. The strides in `ones` are compiled in."""
        given = dict.fromkeys(self.in_place, self.chunks) | {slot: x.block[1:] for slot, x in self.staged.items()}
        code, staged = self._code(given, ones), [*self.staged.values()]
        early = given if work_stages > 1 else self.staged
        axes = frozenset({QUERY, *map(batch_axis, range(len(self.problem.batch)))})
        sizes = [self.warpgroups * tiles.bytes for tiles in staged] + [0] * (2 - len(staged))
        config: dict[str, object] = {"hoist": code.hoist, "cache_lines": code.cache_lines(axes, early)}
        config |= {"mod": self._function(code), "staged_bytes": tuple(sizes) if pipelines == 2 else (sum(sizes),)}
        for number, (tiles, room) in enumerate(zip(staged, self.rooms, strict=False)):
            config[f"staged{number}"] = {**tiles.config, "per_stage": room // tiles.bytes}
        config["staged"] = Code(tuple_of(f"staged{number}" for number in range(len(staged))))
        if self.role == "query":
            lanes = min(code.width_of_pieces(self.size, self.chunks) // 8, 16)  # each holds 16 bytes of a row
            config["layout"] = Code(f"gl.BlockedLayout([1, 8], [{32 // lanes}, {lanes}], [4, 1], [1, 0])")
            config["is_in_place"] = bool(self.in_place)
        return config, call("ModInputs", code.aux, tuple_of(tiles.name for tiles in staged))
