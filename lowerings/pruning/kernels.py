"""The kernels that fill a pruned block mask."""

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrix,
    Operands,
    load_tile,
    operand_at,
    row_products,
    zero_if_finite,
)
from inductor_ext.lowerings.block_mask.classify import EMPTY, FULL, PARTIAL
from inductor_ext.lowerings.block_mask.lookup import BLOCK, record_of, record_size, row_states
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, unflatten
from inductor_ext.lowerings.device_code.static import constant

# Below exp(-104), a float32 number rounds to 0. The rest, and the share of the logits' size, are for roundings.
_GAP, _SLACK = constant(105.0), constant(2.0**-10)
_LEAST_SQUARE = constant(1e-30)  # above whatever a sum of squares loses by underflow


@triton.jit
def _largest_square(
    config: tl.constexpr, matrix: Matrix, head: tl.constexpr, start: tl.tensor, length: tl.tensor, values: Matrix
) -> tl.tensor:
    """Among the norms of a block's rows. It is infinite if they or the `values` are not finite."""
    largest = tl.zeros([config.block, 1], tl.float32)
    for first in range(start, tl.minimum(start + BLOCK, length), config.block):
        tile = load_tile(matrix, head, first, config.block, length)
        square = row_products(tile, tile)
        if values is not None:
            square += zero_if_finite(load_tile(values, config.v, first, config.block, length))
        largest = tl.maximum(largest, tl.where(square == square, square, float("inf")))
    return tl.max(largest)


@triton.jit
def block_norms(config: tl.constexpr, problem: DeviceProblem, operands: Operands, norms: tl.tensor) -> None:
    """For each batch position, the largest norm in each block of queries, and then in each block of keys."""
    rows, columns = tl.cdiv(problem.seqlen_q, BLOCK), tl.cdiv(problem.seqlen_k, BLOCK)
    line = tl.program_id(0) % (rows + columns)
    b = unflatten(origin(problem.batch), tl.program_id(0) // (rows + columns), problem.batch, config.axes)
    if line < rows:
        queries = operand_at(operands.q, config.q, b)
        square = _largest_square(config, queries, config.q, line * BLOCK, problem.seqlen_q, None)
    else:
        keys = operand_at(operands.k, config.k, b)
        values = operand_at(operands.v, config.v, b) if config.reads_values else None
        square = _largest_square(config, keys, config.k, (line - rows) * BLOCK, problem.seqlen_k, values)
    tl.store(norms + tl.program_id(0), tl.sqrt(square + _LEAST_SQUARE))


@triton.jit
def _states(problem: DeviceProblem, b: tl.tuple, row: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Under the site's own mask."""
    if problem.block_mask is not None:
        return tl.load(row_states(problem, record_of(problem, b), row) + blocks)
    elif problem.band is not None:
        least = blocks * BLOCK - (tl.minimum(row * BLOCK + BLOCK, problem.seqlen_q) - 1)  # of `j - i`
        greatest = tl.minimum(blocks * BLOCK + BLOCK, problem.seqlen_k) - 1 - row * BLOCK
        is_full = (least >= problem.band[0]) & (greatest <= problem.band[1])
        is_empty = (greatest < problem.band[0]) | (least > problem.band[1])
        return tl.where(is_empty, EMPTY, tl.where(is_full, FULL, PARTIAL))
    else:
        return blocks * 0 + FULL


@triton.jit
def _logits(
    config: tl.constexpr, problem: DeviceProblem, norms: tl.tensor, closure: tl.tuple, row: tl.tensor, blocks: tl.tensor
) -> tl.tuple:
    """Each block's least and greatest, where the mask has no effect."""
    lanes, i0, j0 = tl.arange(0, BLOCK)[None, :], row * BLOCK, blocks * BLOCK
    i, j = tl.minimum(i0 + lanes, problem.seqlen_q - 1), tl.minimum(j0 + lanes, problem.seqlen_k - 1)
    bound = tl.load(norms + row) * tl.load(norms + tl.cdiv(problem.seqlen_q, BLOCK) + blocks)
    low, high = config.ranges((i0, i, j0, j), bound * (1 + _SLACK), closure)
    # A cap on the scores hides a norm that is not finite, and a logarithm's NaN shows at only one end.
    poison = tl.where((low == low) & (high == high), bound * 0.0, float("nan"))
    return low - tl.abs(low) * _SLACK + poison, high + tl.abs(high) * _SLACK + poison


@triton.jit
def prune_blocks(config: tl.constexpr, problem: DeviceProblem, norms: tl.tensor, pruned: tl.tensor) -> None:
    """Gives one row of blocks its states in `pruned`, which has a record for each batch position."""
    rows, columns = tl.cdiv(problem.seqlen_q, BLOCK), tl.cdiv(problem.seqlen_k, BLOCK)
    bi, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    b = unflatten(origin(problem.batch), bi, problem.batch, config.axes)
    closure, norms = config.start(b, problem.aux), norms + bi * (rows + columns)
    group = tl.arange(0, config.group)[:, None]
    least_max = tl.full([config.group, 1], float("-inf"), tl.float32)  # no query's largest logit is lower
    for first in range(0, columns, config.group):
        blocks = tl.minimum(first + group, columns - 1)
        low, _ = _logits(config, problem, norms, closure, row, blocks)
        counts = (_states(problem, b, row, blocks) == FULL) & (low == low)
        least_max = tl.maximum(least_max, tl.where(counts, low, float("-inf")))
    limit, own = tl.max(least_max) - _GAP, row_states(problem, pruned + bi.to(tl.int64) * record_size(problem), row)
    for first in range(0, columns, config.group):
        blocks = tl.minimum(first + group, columns - 1)
        _, high = _logits(config, problem, norms, closure, row, blocks)
        states = _states(problem, b, row, blocks)
        tl.store(own + blocks, tl.where((states == FULL) & (high < limit), EMPTY, states), mask=first + group < columns)
