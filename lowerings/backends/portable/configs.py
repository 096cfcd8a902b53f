"""Tile shapes worth trying for each pass, best guess first, cut down to fit the card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from inductor_ext.ir import PROB, Attention
from inductor_ext.ir.expr import simplify
from inductor_ext.ir.expr.row_tables import WIDEST_TABLE, RowTable
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.analysis.segments import key_segments
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen.printer import names_in
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import Int, allows, ceil_div, hint


@dataclass(frozen=True)
class Tiling:
    outer: int  # positions that a CTA owns: queries, or keys in the backward's pass over keys
    inner: int  # positions that it takes in each step
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets more CTAs share an SM
    partial_stages: int | None = None  # of the loop over partial tiles, if a dense mask leaves room for fewer

    @property
    def scores_per_thread(self) -> int:
        return self.outer * self.inner // (32 * self.warps)

    def __str__(self) -> str:
        extras = f" r{self.registers}" if self.registers else ""
        return f"{self.outer}x{self.inner} w{self.warps} s{self.stages}{extras}"


# The score's operations times the scores that a thread holds. Past this, ptxas's time grows faster than their number.
UNROLLED_OPERATIONS = 1600
TABLE_STEP = 64  # the least with which a row table is read by products: see `device_code.row_tables`


def _table(text: str) -> list[Tiling]:
    return [Tiling(*map(int, entry.replace("x", " ").split())) for entry in text.split(",")]


# By pass, then by the widest operand that the row serves. Entries are "outer x inner, warps, stages[, registers]".
HALF = {
    "forward": {
        64: _table("64x64 4 3 128, 128x64 4 3, 128x64 8 3 128, 64x64 4 3, 128x128 4 3, 128x128 8 3"),
        128: _table("128x128 8 3, 128x64 8 3, 64x64 4 3, 128x128 8 2, 128x64 4 3"),
        256: _table("128x64 8 2, 64x32 4 3, 128x32 8 3, 64x64 4 2"),
        576: _table("32x32 8 2, 16x32 4 2"),
    },
    "queries": {
        64: _table("64x64 4 3, 128x64 8 3 128, 128x64 4 3, 64x64 4 2 128"),
        128: _table("128x64 8 3, 64x64 4 2, 128x128 8 2, 128x32 8 3"),
        256: _table("128x32 8 3, 128x64 8 1, 64x32 4 2"),
        576: _table("32x32 8 1, 16x32 4 1"),
    },
    "keys": {
        64: _table("64x64 4 3, 64x64 4 2 168, 128x64 8 3, 128x32 4 3"),
        128: _table("128x64 8 3, 64x64 4 2, 128x32 8 3, 64x32 4 3"),
        256: _table("128x32 8 3, 64x64 8 2, 64x32 8 2"),
        576: _table("16x32 8 1, 16x16 4 1"),
    },
    "pairs": {128: _table("64x64 4 3, 128x64 8 3"), 576: _table("32x32 4 2")},
    "decode": {128: _table("16x64 4 3, 16x64 4 2, 16x128 4 3, 16x64 2 4"), 576: _table("16x32 4 3, 16x64 4 2")},
}
SINGLE = {
    "forward": {
        64: _table("64x64 4 1, 128x64 8 2, 64x64 4 2"),
        128: _table("128x32 8 2, 64x32 4 1"),
        576: _table("32x16 4 1, 16x16 4 1"),
    },
    "queries": {64: _table("128x64 8 2, 64x32 4 2, 64x64 4 1"), 128: _table("64x32 4 1"), 576: _table("16x16 4 1")},
    "keys": {64: _table("128x64 8 1, 64x32 4 1, 64x64 4 1"), 128: _table("64x16 4 1"), 576: _table("16x16 8 1")},
    "pairs": {128: _table("64x64 4 1"), 576: _table("16x16 4 1")},
    "decode": {128: _table("16x32 4 2, 16x64 4 2"), 576: _table("16x16 4 1")},
}


def padded(size: int) -> int:
    """The smallest tile side that holds `size`."""
    return max(16, 1 << (size - 1).bit_length())


def chunks_of(head_dim: int) -> tuple[int, ...]:
    """Two powers of two where that spares a quarter of one or more, as 128 and 64 do for 192."""
    first = padded(head_dim) // 2
    second = max(64, padded(head_dim - first))
    return (first, second) if second < first else (2 * first,)


def head_chunks(attention: Attention) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The widths of the chunks of the keys' tiles, and of the values'.

    Below 64 columns each width has a shared-memory swizzle of its own. When two swizzles share a buffer, ptxas 12.8
    can drop half of a tensor-core descriptor, and the kernel reads out of bounds. So such widths are made equal.
    """
    key, value = chunks_of(attention.key.head_dim), chunks_of(attention.value.head_dim)
    if max(map(sum, (key, value))) > 256:  # their tiles have too few rows for the instructions that take descriptors
        return key, value
    least = min(64, max(*key, *value))
    return (max(key[0], least), *key[1:]), (max(value[0], least), *value[1:])


def loads_segments(attention: Attention) -> bool:
    """Whether the keys are joined from segments that are their tile's chunks, so that the join costs nothing."""
    segments, chunks = key_segments(attention.key), chunks_of(attention.key.head_dim)
    return len(segments) == len(chunks) and segments[0].width == chunks[0]


def padded_widths(attention: Attention) -> tuple[int, int]:
    key, value = head_chunks(attention)
    return sum(key), sum(value)


def multiplied_tables(problem: Problem) -> tuple[tuple[RowTable, int], ...]:
    """The row tables that are read by products, each with its padded width."""
    found, analysis = [], problem.analysis
    if not analysis.row_tables or analysis.precise or min(padded_widths(problem.attention)) < TABLE_STEP:
        return ()
    for table in () if problem.has_few_queries else analysis.row_tables:
        columns = problem.tensors[aux_name(table.slot)].shape[table.dim]
        width, is_tile = padded(hint(columns)), {"i", "j"} <= names_in(table.load)
        if is_tile and width <= WIDEST_TABLE and allows(columns, partial(_lies_within, 2, width)):
            found.append((table, width))
    return tuple(found)


def _lies_within(least: int, most: int, size: Int) -> bool:
    return bool(least <= size <= most)


def why_not_simple(analysis: ScoreAnalysis) -> str | None:
    """For backends whose kernels have only narrow 16-bit heads and a plain softmax."""
    attention = analysis.attention
    if analysis.precise or attention.query.dtype != attention.value.dtype or max(padded_widths(attention)) > 128:
        return "the heads are not of one 16-bit type, with at most 128 columns"
    if attention.mods or analysis.sink or analysis.weight != PROB:
        return "it has mods or a sink, or changes the weights after the softmax"
    return None


def reads_key_as_value(attention: Attention) -> bool:
    """Whether the forward finds a tile of values among the chunks of its tile of keys."""
    key, value = head_chunks(attention)
    is_whole = attention.value.head_dim in (sum(value), attention.key.head_dim)
    return attention.value_in_key and is_whole and key[: len(value)] == value


def rows_in(elements: int, width: int) -> int:
    """The power of two of rows, up to 128, whose tile has about so many elements."""
    return min(128, elements // padded(width))


def product_type(analysis: ScoreAnalysis, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if analysis.fp32_matmul else dtype


def _product_types(analysis: ScoreAnalysis) -> set[torch.dtype]:
    return {product_type(analysis, part.dtype) for part in (analysis.attention.query, analysis.attention.value)}


def _pair_bytes(analysis: ScoreAnalysis, kind: str) -> int:
    """Bytes that the code of a tile loads for each of its elements."""
    slots = (slot for slot in analysis.slots(kind) if simplify.on_both_axes(analysis.loads[slot]))
    return sum(analysis.attention.aux[slot].dtype.itemsize for slot in slots)


def _shared_memory(analysis: ScoreAnalysis, name: str, tiling: Tiling, kind: str = "full") -> int:
    """An estimate; the compiler has the last word."""
    attention = analysis.attention
    parts = zip(padded_widths(attention), (attention.key, attention.value), strict=True)
    key, value = (width * product_type(analysis, part.dtype).itemsize for width, part in parts)
    if name in ("forward", "decode") and reads_key_as_value(attention):
        value = 0
    streamed = tiling.inner + (tiling.outer if name == "pairs" else 0)
    resident = 0 if name == "pairs" else tiling.outer * (key if name in ("forward", "decode") else key + value)
    pairs = tiling.outer * tiling.inner * _pair_bytes(analysis, kind)
    if torch.float32 in _product_types(analysis):  # tiles are cut into three halves of their size
        return (resident + streamed * (key + value)) * 3 // 2 + (tiling.stages - 1) * (streamed * (key + value) + pairs)
    return resident + tiling.stages * streamed * (key + value) + (tiling.stages - 1) * pairs


def _smaller(tiling: Tiling) -> Iterator[Tiling]:
    while tiling != (least := replace(tiling, outer=16, inner=16, stages=1)):
        if tiling.stages > 2:
            tiling = replace(tiling, stages=2)
        elif tiling.inner > 16 and 2 * tiling.inner > tiling.outer:
            tiling = replace(tiling, inner=tiling.inner // 2)
        else:
            tiling = replace(tiling, outer=tiling.outer // 2) if tiling.outer > 16 else least
        yield tiling


def _fitted(problem: Problem, name: str, tiling: Tiling) -> Tiling:
    analysis, room = problem.analysis, problem.device.shared_memory - 2048
    if multiplied_tables(problem):  # their tiles lie in registers beside the scores'
        tiling = replace(tiling, inner=min(tiling.inner, TABLE_STEP))
    while tiling.inner > 16 and tiling.scores_per_thread * analysis.operations > UNROLLED_OPERATIONS:
        tiling = replace(tiling, inner=tiling.inner // 2)
    for option in (tiling, *_smaller(tiling)):
        if _shared_memory(analysis, name, option) <= room:
            break
    if _pair_bytes(analysis, "partial") > _pair_bytes(analysis, "full") and name != "pairs":
        # Deep buffers for a dense mask would crowd out other CTAs for the sake of a few tiles. A bias is in all.
        deepest = option.stages if analysis.mask is not None and analysis.mask.per_head else min(option.stages, 2)
        depths = (
            n
            for n in range(deepest, 1, -1)
            if _shared_memory(analysis, name, replace(option, stages=n), "partial") <= room
        )
        return replace(option, partial_stages=next(depths, 1))
    return option


def tilings(problem: Problem, name: str, length: Int) -> list[Tiling]:
    """For the pass `name`, whose CTAs divide `length` positions among them. Each tiling is right for any length."""
    outer_length = hint(length)
    if problem.device.interpreted:
        inner_length = hint(problem.seqlen_q if name == "keys" else problem.seqlen_k)
        return [Tiling(min(padded(outer_length), 128), min(padded(inner_length), 128), 4, 1)]
    attention = problem.analysis.attention
    table = (SINGLE if torch.float32 in _product_types(problem.analysis) else HALF)[name]
    widest = max(attention.query.head_dim, attention.value.head_dim)
    options = next(row for width, row in table.items() if widest <= width)
    if name == "decode":
        options = [replace(option, outer=padded(min(outer_length, 32))) for option in options]
    elif outer_length <= 64:
        options = [replace(option, outer=64, warps=4) if option.outer > 64 else option for option in options]
    elif (
        name == "forward"
        and widest <= 128
        and hint(problem.batch_heads) * ceil_div(outer_length, 128) <= problem.device.num_sms
    ):
        options = sorted(options, key=lambda option: option.outer > 64)  # large tiles would not fill the card once
    return list(dict.fromkeys(_fitted(problem, name, option) for option in options))


def least_shared_memory(analysis: ScoreAnalysis) -> int:
    """Bytes without which some pass of the site has no tiling."""
    passes = ("forward", "queries", "keys") if analysis.attention.needs_grad else ("forward",)
    return max(_shared_memory(analysis, name, Tiling(16, 16, 4, 1)) for name in passes)


def fixup_tiling(problem: Problem, name: str, length: Int) -> Tiling:
    first = tilings(problem, name, length)[0]
    fitted = _fitted(problem, name, replace(first, inner=min(first.inner, 64), stages=min(first.stages, 2)))
    return replace(fitted, registers=None)


def fallback_tilings(tiling: Tiling) -> list[Tiling]:
    """Three ever smaller tilings to fall back on, if one turns out not to fit."""
    ladder = [replace(option, partial_stages=1) for option in (tiling, *_smaller(tiling))]
    return [ladder[min(rung, len(ladder) - 1)] for rung in (1, 3, len(ladder))]
