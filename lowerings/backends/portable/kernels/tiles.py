"""Which tile a CTA owns, and its loops over the tiles of the other position."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.block_mask.lookup import (
    BLOCK,
    BLOCKS,
    NUM_LIVE,
    NUM_PARTIAL,
    column_list,
    record_of,
    row_list,
)
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.scheduling import Order, band_tiles, tile_order
from inductor_ext.lowerings.device_code.static import constant

SCAN = constant(4096)  # numbers that a fix-up looks through at once


class Runs(NamedTuple):
    """A fix-up has few CTAs, each with a run of tiles."""

    tiles: tl.tensor
    each: tl.tensor


class Queries(NamedTuple):
    """A CTA's tile of queries, as columns."""

    b: tl.tuple
    bi: tl.tensor
    i0: tl.tensor
    i: tl.tensor
    end: tl.tensor  # of the real ones
    ok: tl.tensor
    row: tl.tensor  # the place in a tensor with a number for each row


class LiveTiles(NamedTuple):
    """The tiles that can count, numbered from 0: the partial ones, and then the full ones."""

    num_partial: tl.tensor
    num_live: tl.tensor
    # With a block mask, its list's blocks. With a band, its first tile and the range of its full ones.
    places: tl.tuple


@triton.jit
def own_run(runs: Runs) -> tl.tuple:
    first = tl.program_id(0) * runs.each
    return first, tl.minimum(first + runs.each, runs.tiles)


@triton.jit
def sampled_tile(runs: Runs) -> tl.tensor:
    """For a CTA past the last run. Steps of the golden ratio spread any number of them over all tiles."""
    share = (tl.program_id(0).to(tl.int64) * 40503) & 0xFFFF
    return (share * runs.tiles >> 16).to(runs.tiles.dtype)


@triton.jit
def own_tile(number: tl.tensor, tiles: tl.tensor, order: Order, last_first: tl.constexpr) -> tl.tuple:
    """A matrix and one of its tiles. With an order, those that a causal mask makes longest come first."""
    if order is None:
        return number // tiles, number % tiles
    else:
        matrix, turn = tile_order(number, tiles, order)
        return matrix, tiles - 1 - turn if last_first else turn


@triton.jit
def own_queries(config: tl.constexpr, problem: DeviceProblem, number: tl.tensor, order: Order) -> Queries:
    matrix, tile = own_tile(number, tl.cdiv(problem.seqlen_q, config.block), order, True)
    b = unflatten(origin(problem.batch), matrix, problem.batch, config.axes)
    bi, i0 = flatten(b, problem.batch), tile * config.block
    i = i0 + tl.arange(0, config.block)[:, None]
    end = tl.minimum(i0 + config.block, problem.seqlen_q)
    return Queries(b, bi, i0, i, end, i < problem.seqlen_q, bi.to(tl.int64) * problem.seqlen_q + i)


@triton.jit
def live_tiles(
    problem: DeviceProblem, b: tl.tuple, first: tl.tensor, end: tl.tensor, size: tl.constexpr, owns_keys: tl.constexpr
) -> LiveTiles:
    """The tiles of `size` that a CTA needs for its own positions in `[first, end)`."""
    length = problem.seqlen_q if owns_keys else problem.seqlen_k
    if problem.block_mask is not None:
        record, line = record_of(problem, b), first // BLOCK
        listed = column_list(problem, record, line) if owns_keys else row_list(problem, record, line)
        num_partial, num_live = tl.load(listed + NUM_PARTIAL), tl.load(listed + NUM_LIVE)
        return LiveTiles(num_partial * (BLOCK // size), num_live * (BLOCK // size), (listed + BLOCKS,))
    elif problem.band is not None:
        low, high = (-problem.band[1], -problem.band[0]) if owns_keys else problem.band
        start, stop = band_tiles(first, end, low, high, length, size)
        full_start = tl.minimum(tl.cdiv(tl.maximum(end - 1 + low, 0), size), stop)
        full_stop = tl.maximum(tl.minimum(tl.maximum(first + high + 1, 0), length) // size, full_start)
        return LiveTiles(stop - start - (full_stop - full_start), stop - start, (start, full_start, full_stop))
    else:  # the length is a whole number of tiles
        return LiveTiles(length * 0, length // size, ())


@triton.jit
def _loop(
    body: tl.constexpr,
    state: tl.tuple,
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    live: LiveTiles,
    begin: tl.tensor,
    end: tl.tensor,
    fixed: tl.tuple,
) -> tl.tuple:
    per_block: tl.constexpr = BLOCK // mods.size
    if problem.block_mask is not None:
        block = tl.load(live.places[0] + begin // per_block)
    for n in tl.range(begin, end, num_stages=mods.stages):
        if problem.block_mask is not None:
            start = block * BLOCK + n % per_block * mods.size
            block = tl.load(live.places[0] + (n + 1) // per_block)
        elif problem.band is not None:
            first, full_start, full_stop = live.places
            if mods.kind == "partial":
                start = (first + n + tl.where(first + n < full_start, 0, full_stop - full_start)) * mods.size
            else:
                start = (full_start + n - live.num_partial) * mods.size
        else:
            start = n * mods.size
        state = body(state, config, mods, problem, start, *fixed)
    return state


@triton.jit
def tiles_in_range(
    config: tl.constexpr, problem: DeviceProblem, queries: Queries, closure: tl.tuple, size: tl.constexpr
) -> tl.tuple:
    """The range of tiles that holds the key ranges of all these queries."""
    first, last = config.key_range(closure)
    first = tl.min(tl.where(queries.ok, tl.minimum(first, problem.seqlen_k), problem.seqlen_k)).to(tl.int32)
    end = tl.max(tl.where(queries.ok, tl.minimum(tl.maximum(last + 1, 0), problem.seqlen_k), 0)).to(tl.int32)
    return first // size, tl.maximum(tl.cdiv(end, size), first // size)


@triton.jit
def over_live_tiles(
    body: tl.constexpr,
    state: tl.tuple,
    config: tl.constexpr,
    problem: DeviceProblem,
    live: LiveTiles,
    begin: tl.tensor,
    end: tl.tensor,
    fixed: tl.tuple,
) -> tl.tuple:
    """`state = body(state, config, mods, problem, start, *fixed)` for the tiles numbered from `begin` up to `end`."""
    # In the other order, ptxas serialises all matrix products when the partial loop is not pipelined.
    state = _loop(body, state, config, config.full, problem, live, tl.maximum(begin, live.num_partial), end, fixed)
    if config.partial is not None:
        state = _loop(
            body, state, config, config.partial, problem, live, begin, tl.minimum(end, live.num_partial), fixed
        )
    return state
