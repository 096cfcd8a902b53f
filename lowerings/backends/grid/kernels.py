"""Tiles are boxes of the grid, such as 8 x 8 cells, where other kernels take runs of positions.

A CTA owns one box. Along each axis it finds the coordinates that are near its own, and its steps cover that region.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics, load_row_stats, tile_gradients
from inductor_ext.lowerings.backends.portable.kernels.careful import Outputs, store_output
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Operands,
    accumulate,
    dot_rows,
    load_factor,
    matrix_at,
    scaled,
    store_rows,
    zero_if_finite,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Queries
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.softmax import RowStats, shifted, store_row_stats


class _Region(NamedTuple):
    """Along each axis, the first coordinate and the number of boxes."""

    starts: tl.tuple
    counts: tl.tuple
    steps: tl.tensor


@triton.jit
def _side(axis: tl.constexpr, length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, axis.stride) if axis.side is None else length * 0 + axis.side


@triton.jit
def _positions(config: tl.constexpr, corner: tl.tuple, length: tl.tensor) -> tl.tuple:
    """Of a box's cells, and their coordinates as rows. Cells outside the grid get `length`, which fails any check."""
    lanes = tl.arange(0, config.block)
    positions, is_real, rows = lanes * 0, lanes >= 0, ()
    for n in tl.static_range(len(corner)):
        coordinates = corner[n] + lanes // config.grid[n].lane_stride % config.grid[n].box
        positions += coordinates * config.grid[n].stride
        is_real &= coordinates < _side(config.grid[n], length)
        rows += (coordinates[None, :],)
    return tl.where(is_real, tl.minimum(positions, length), length), rows


@triton.jit
def _near_range(
    axis: tl.constexpr, start: tl.tensor, length: tl.tensor, owns_keys: tl.constexpr, closure: tl.tuple
) -> tl.tuple:
    """It includes the box's own coordinates, so that every key is read, and no NaN stays hidden."""
    side, own = _side(axis, length), start + tl.arange(0, axis.box)[:, None]
    first, end = start, tl.minimum(start + axis.box, side)
    for chunk in range(0, side, 128):
        other = chunk + tl.arange(0, 128)[None, :]
        i, j = (other * axis.stride, own * axis.stride) if owns_keys else (own * axis.stride, other * axis.stride)
        is_near = (own < side) & (other < side) & axis.near((i, i, j, j), closure)
        first = tl.minimum(first, tl.min(tl.where(is_near, other, side)))
        end = tl.maximum(end, tl.max(tl.where(is_near, other + 1, 0)))
    return first, end


@triton.jit
def _own_box(
    config: tl.constexpr, problem: DeviceProblem, boxes: tl.tensor, owns_keys: tl.constexpr, aux: tl.tuple
) -> tl.tuple:
    """Its batch position, its positions as a column, and its region."""
    b = unflatten(origin(problem.batch), tl.program_id(0) // boxes, problem.batch, config.axes)
    number, closure = tl.program_id(0) % boxes, config.start(b, aux)
    corner, starts, counts, steps = (), (), (), number * 0 + 1
    for n in tl.static_range(config.rank):
        along = tl.cdiv(_side(config.grid[n], problem.seqlen_q), config.grid[n].box)
        start, number = number % along * config.grid[n].box, number // along
        first, end = _near_range(config.grid[n], start, problem.seqlen_q, owns_keys, closure)
        count = tl.cdiv(end - first, config.grid[n].box)
        corner, starts, counts, steps = corner + (start,), starts + (first,), counts + (count,), steps * count
    return b, _positions(config, corner, problem.seqlen_q)[0][:, None], _Region(starts, counts, steps)


@triton.jit
def _step_positions(config: tl.constexpr, region: _Region, step: tl.tensor, length: tl.tensor) -> tl.tuple:
    corner = ()
    for n in tl.static_range(config.rank - 1):
        corner += (region.starts[n] + step % region.counts[n] * config.grid[n].box,)
        step //= region.counts[n]
    last: tl.constexpr = config.rank - 1
    return _positions(config, corner + (region.starts[last] + step * config.grid[last].box,), length)


@triton.jit
def forward(
    config: tl.constexpr, problem: DeviceProblem, boxes: tl.tensor, aux: tl.tuple, operands: Operands, outputs: Outputs
) -> None:
    """A box has no first position that tells the block of all its cells, so the mods get the positions twice."""
    mods: tl.constexpr = config.mods
    b, i, region = _own_box(config, problem, boxes, False, aux)
    bi, length = flatten(b, problem.batch), problem.seqlen_q
    closure, q = config.hoist(b, (bi, i, i), problem.aux), load_factor(operands.q, config.q, b, i, length)
    acc, row_max = zeros(config.block, config.v), tl.full([config.block, 1], config.floor, tl.float32)
    row_sum, exact_sum = tl.zeros_like(row_max), tl.zeros_like(row_max)
    for step in range(0, region.steps):
        keys, cells = _step_positions(config, region, step, length)
        j, k = keys[None, :], load_factor(operands.k, config.k, b, keys[:, None], length)
        x, own = mods.score_mod(dot_rows(q, k), (j, j) + cells, closure)
        x = tl.where(j < length, x, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(x, 1, keep_dims=True) * mods.factor)
        p, alpha = tl.exp2(shifted(x, mods.factor, new_max)), tl.exp2(row_max - new_max)
        weights, counted, _ = mods.prob_mod(p, own)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(counted, 1, keep_dims=True)
        if config.has_exact_sum:
            exact_sum = exact_sum * alpha + tl.sum(p, 1, keep_dims=True)
        acc, v = scaled(acc, alpha), load_factor(operands.v, config.v, b, keys[:, None], length)
        acc = accumulate(acc, weights, v, config.v)
    queries = Queries(b, bi, bi * 0, i, length, i < length, bi.to(tl.int64) * length + i)
    stats = RowStats(row_max, row_sum + zero_if_finite(acc), exact_sum)
    store_output(config, outputs, queries, scaled(acc, config.keep_scale / stats.sum), queries.ok)
    store_row_stats(config, outputs.rows, stats, bi, i, length, queries.ok)


@triton.jit
def backward_dq(
    config: tl.constexpr,
    problem: DeviceProblem,
    boxes: tl.tensor,
    aux: tl.tuple,
    operands: Operands,
    stats: Statistics,
    dq: Matrices,
) -> None:
    b, i, region = _own_box(config, problem, boxes, False, aux)
    bi, length = flatten(b, problem.batch), problem.seqlen_q
    closure, total = config.hoist(b, (bi, i, i), problem.aux), zeros(config.block, config.q)
    q, do = load_factor(operands.q, config.q, b, i, length), load_factor(operands.do, config.v, b, i, length)
    rows = load_row_stats(config, config.mods, problem, stats, bi, tl.minimum(i, length - 1), None)
    for step in range(0, region.steps):
        keys, cells = _step_positions(config, region, step, length)
        j, k = keys[None, :], load_factor(operands.k, config.k, b, keys[:, None], length)
        s, dp = dot_rows(q, k), dot_rows(do, load_factor(operands.v, config.v, b, keys[:, None], length))
        _, _, ds, _ = tile_gradients(config, config.mods, s, dp, rows, (j, j) + cells, closure, j < length)
        total = accumulate(total, ds, k, config.q)
    store_rows(matrix_at(dq, b), config.q, i, scaled(total, config.score_scale), i < length)


@triton.jit
def backward_dkdv(
    config: tl.constexpr,
    problem: DeviceProblem,
    boxes: tl.tensor,
    aux: tl.tuple,
    operands: Operands,
    stats: Statistics,
    dk: Matrices,
    dv: Matrices,
) -> None:
    b, j, region = _own_box(config, problem, boxes, True, aux)
    bi, length = flatten(b, problem.batch), problem.seqlen_q
    closure = config.hoist(b, (bi, j, j), problem.aux)
    k, v = load_factor(operands.k, config.k, b, j, length), load_factor(operands.v, config.v, b, j, length)
    key_sums, value_sums = zeros(config.block, config.k), zeros(config.block, config.v)
    for step in range(0, region.steps):
        queries, cells = _step_positions(config, region, step, length)
        i, q = queries[None, :], load_factor(operands.q, config.q, b, queries[:, None], length)
        do = load_factor(operands.do, config.v, b, queries[:, None], length)
        rows = load_row_stats(config, config.mods, problem, stats, bi, tl.minimum(i, length - 1), None)
        s, dp = dot_rows(k, q, mirrored=True), dot_rows(v, do, mirrored=True)
        _, weights, ds, _ = tile_gradients(config, config.mods, s, dp, rows, (i, i) + cells, closure, i < length)
        if dv is not None:
            value_sums = accumulate(value_sums, weights, do, config.v)
        if dk is not None:
            key_sums = accumulate(key_sums, ds, q, config.k)
    if dk is not None:
        store_rows(matrix_at(dk, b), config.k, j, scaled(key_sums, config.score_scale), j < length)
    if dv is not None:
        store_rows(matrix_at(dv, b), config.v, j, scaled(value_sums, config.keep_scale), j < length)
