"""Searches of the operands: for the huge scores, NaNs and infinities that a skipped tile would hide, and for peaks."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Operands,
    load_rows,
    load_tile,
    matrix_at,
    operand_at,
    row_products,
    zero_if_finite,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Queries, own_queries
from inductor_ext.lowerings.block_mask.lookup import BLOCK, NUM_LIVE, column_list, record_of
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, strided_offset, unflatten
from inductor_ext.lowerings.device_code.floats import widen
from inductor_ext.lowerings.device_code.peaks import QUERY, largest_size, raise_peaks
from inductor_ext.lowerings.device_code.softmax import RowOutputs, taint_of
from inductor_ext.lowerings.device_code.static import constant

SAMPLED_ROWS = constant(32)  # so few that a sample takes no longer than a fix-up's look at its rows


class Flags(NamedTuple):
    """What each CTA of a search has found."""

    base: tl.tensor
    count: tl.tensor


@triton.jit
def _largest_square(
    config: tl.constexpr,
    problem: DeviceProblem,
    operand: Matrices,
    head: tl.constexpr,
    axes: tl.constexpr,
    length: tl.tensor,
) -> tl.tensor:
    """Among the squared norms of the rows in this CTA's tiles."""
    tiles = tl.cdiv(length, config.block)
    count = tiles
    for n in tl.static_range(len(axes)):
        count *= problem.batch[axes[n]]
    largest = tl.zeros([config.block, 1], tl.float32)
    for number in range(tl.program_id(0), count, tl.num_programs(0)):
        matrix = operand_at(operand, head, unflatten(origin(problem.batch), number // tiles, problem.batch, axes))
        tile = load_tile(matrix, head, number % tiles * config.block, config.block, length)
        square = row_products(tile, tile)
        largest = tl.maximum(largest, tl.where(square == square, square, float("inf")))
    return tl.max(largest)


@triton.jit
def score_bound(config: tl.constexpr, problem: DeviceProblem, q: Matrices, k: Matrices, norms: tl.tensor) -> None:
    """Each CTA leaves the largest squared norm among its queries, and after all of those, that among its keys."""
    own = norms + tl.program_id(0)
    tl.store(own, _largest_square(config, problem, q, config.q, config.query_axes, problem.seqlen_q))
    tl.store(own + tl.num_programs(0), _largest_square(config, problem, k, config.k, config.key_axes, problem.seqlen_k))


@triton.jit
def is_bounded(config: tl.constexpr, norms: Flags) -> tl.tensor:
    """Whether no score can outweigh the mask, by what `score_bound` has found."""
    if norms is None:
        return True
    else:
        lanes = tl.arange(0, 512)
        squares = tl.max(tl.load(norms.base + lanes, mask=lanes < norms.count, other=0.0))
        squares *= tl.max(tl.load(norms.base + norms.count + lanes, mask=lanes < norms.count, other=0.0))
        return tl.sqrt(squares) <= config.score_limit


@triton.jit
def unread_keys(
    config: tl.constexpr, problem: DeviceProblem, k: Matrices, v: Matrices, rows: RowOutputs, counter: tl.tensor
) -> None:
    """Taints a batch position if keys or values that no tile reads are not finite. Also zeroes a kernel's counter."""
    tl.store(counter, 0.0, mask=tl.program_id(0) == 0)
    bi, probe = tl.program_id(0) // rows.probes, tl.program_id(0) % rows.probes
    b = unflatten(origin(problem.batch), bi, problem.batch, config.axes)
    keys, values = operand_at(k, config.k, b), operand_at(v, config.v, b)
    found = 0.0
    for block in range(probe, tl.cdiv(problem.seqlen_k, BLOCK), rows.probes):
        end = tl.minimum(block * BLOCK + BLOCK, problem.seqlen_k)
        if problem.block_mask is not None:
            is_unread = tl.load(column_list(problem, record_of(problem, b), block) + NUM_LIVE) == 0
        else:
            is_unread = (problem.band[0] > block * BLOCK) | (end > problem.seqlen_q + problem.band[1])
        if is_unread:
            for start in range(block * BLOCK, end, config.block):
                key = load_tile(keys, config.k, start, config.block, problem.seqlen_k)
                value = load_tile(values, config.v, start, config.block, problem.seqlen_k)
                found += tl.sum(zero_if_finite(key) + zero_if_finite(value))
    tl.store(taint_of(rows, bi, problem.seqlen_q) + problem.seqlen_q + probe, found)


@triton.jit
def _flagged(config: tl.constexpr, values: tl.tensor) -> tl.tensor:
    return tl.where(widen(values) * config.sign < config.limit, 0.0, float("nan"))


@triton.jit
def bias_scan(
    config: tl.constexpr, bias: tl.tensor, count: tl.tensor, sizes: tl.tuple, strides: tl.tuple, flags: tl.tensor
) -> None:
    """Leaves NaN in its flag if its part of a bias holds a NaN, or a number that could outweigh the mask."""
    # Whole chunks have no mask, and so get vector loads whatever the count.
    whole, offsets = count // config.chunk, tl.arange(0, config.chunk)
    rest = tl.cast(whole, config.index_type) * config.chunk + offsets
    is_own = (rest < count) & (tl.program_id(0) == tl.num_programs(0) - 1)
    found = _flagged(config, tl.load(bias + strided_offset(rest, sizes, strides), mask=is_own, other=0.0))
    for number in range(tl.program_id(0), whole, tl.num_programs(0)):
        elements = tl.cast(number, config.index_type) * config.chunk + offsets
        found += _flagged(config, tl.load(bias + strided_offset(elements, sizes, strides)))
    tl.store(flags + tl.program_id(0), tl.sum(found))


@triton.jit
def sum_flags(flags: Flags) -> tl.tensor:
    """NaN if `bias_scan` has found something, and else 0."""
    if flags is None:
        return 0.0
    else:
        return tl.sum(tl.load(flags.base + tl.arange(0, 1024), mask=tl.arange(0, 1024) < flags.count, other=0.0))


@triton.jit
def _survey(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    peaks: tl.tensor,
    queries: Queries,
    i: tl.tensor,
    keys: tl.tuple,
    size: tl.constexpr,
) -> None:
    """Raises the peaks of the operands and biases, by the queries `i` of a tile and a range of keys."""
    ok = queries.ok if i.shape[0] == config.block else i < problem.seqlen_q
    closure = config.hoist(queries.b, (queries.bi, queries.i0, i), problem.aux)
    q = load_rows(operand_at(operands.q, config.q, queries.b), config.q, i, ok)
    key, value, bias = 0.0, 0.0, 0.0
    for start in tl.range(keys[0], keys[1], size, num_stages=1):
        j0 = tl.multiple_of(start, size)
        k = load_tile(operand_at(operands.k, config.k, queries.b), config.k, j0, size, problem.seqlen_k)
        v = load_tile(operand_at(operands.v, config.v, queries.b), config.v, j0, size, problem.seqlen_k)
        if config.has_bias:
            j = j0 + tl.arange(0, size)[None, :]
            x, _ = config.careful.score_mod(tl.zeros([i.shape[0], size], tl.float32), (j0, j), closure)
            bias = tl.maximum(bias, largest_size((x,), ok & (j < problem.seqlen_k) & ((x <= config.floor) == 0)))
        key, value = tl.maximum(key, largest_size(k, True)), tl.maximum(value, largest_size(v, True))
    raise_peaks(peaks, QUERY, (largest_size(q, True), key, value, bias))


@triton.jit
def take_sample(
    config: tl.constexpr, problem: DeviceProblem, operands: Operands, peaks: tl.tensor, queries: Queries
) -> None:
    """Surveys the first queries of a tile, and the keys beside them."""
    is_cut: tl.constexpr = config.block > SAMPLED_ROWS and config.gqa_axis is None
    i = queries.i0 + tl.arange(0, SAMPLED_ROWS)[:, None] if is_cut else queries.i
    beside = tl.maximum(queries.i0 + problem.seqlen_k - problem.seqlen_q, 0) // SAMPLED_ROWS * SAMPLED_ROWS
    _survey(config, problem, operands, peaks, queries, i, (beside, beside + 1), SAMPLED_ROWS)


@triton.jit
def find_cause(
    config: tl.constexpr, problem: DeviceProblem, operands: Operands, peaks: tl.tensor, queries: Queries
) -> None:
    """Surveys all that a tile reads, if one of its outputs is not finite."""
    _survey(config, problem, operands, peaks, queries, queries.i, (0, problem.seqlen_k), config.careful.size)


@triton.jit
def library_rows(config: tl.constexpr, problem: DeviceProblem, out: Matrices, rows: RowOutputs) -> None:
    """Gives the rows of a library's output the sums that the fix-up expects: 1, or NaN where it is not finite."""
    queries = own_queries(config, problem, tl.program_id(0), None)
    tile = load_rows(matrix_at(out, queries.b), config.v, queries.i, queries.ok)
    row_sum = 1.0 + zero_if_finite(tile)
    tl.store(rows.sum + queries.row, row_sum, mask=queries.ok)
    if rows.taint is not None:
        tl.store(taint_of(rows, queries.bi, problem.seqlen_q) + queries.i, row_sum, mask=queries.ok)
