"""Device functions that find things in a block mask, as `layout` describes it."""

import triton
import triton.language as tl

from inductor_ext.ir import index
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, batch_offset
from inductor_ext.lowerings.device_code.static import constant

BLOCK = constant(index.BLOCK)
# Places in a list.
NUM_PARTIAL, NUM_LIVE, BLOCKS = constant(0), constant(1), constant(2)
_OVERHEAD = constant(3)  # the two counts, and a spare entry that a loop may load ahead
ROW_WORDS = constant(index.BLOCK // 32)  # of one row of a block's bits


@triton.jit
def record_size(problem: DeviceProblem) -> tl.tensor:
    rows, columns = tl.cdiv(problem.seqlen_q, BLOCK), tl.cdiv(problem.seqlen_k, BLOCK)
    return 3 * (rows * columns + rows + columns)


@triton.jit
def record_of(problem: DeviceProblem, b: tl.tuple) -> tl.tensor:
    return problem.block_mask + batch_offset(b, problem.block_mask_strides)


@triton.jit
def row_list(problem: DeviceProblem, record: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The blocks of keys that a block of queries visits."""
    return record + row * (tl.cdiv(problem.seqlen_k, BLOCK) + _OVERHEAD)


@triton.jit
def column_list(problem: DeviceProblem, record: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The blocks of queries that visit a block of keys."""
    rows = tl.cdiv(problem.seqlen_q, BLOCK)
    return row_list(problem, record, rows) + column * (rows + _OVERHEAD)


@triton.jit
def row_states(problem: DeviceProblem, record: tl.tensor, row: tl.tensor) -> tl.tensor:
    columns = tl.cdiv(problem.seqlen_k, BLOCK)
    return column_list(problem, record, columns) + row * columns


@triton.jit
def block_bits(bits: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Of the block with this number among those of all records."""
    return bits + block * (BLOCK * ROW_WORDS)
