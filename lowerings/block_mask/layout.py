"""How a block mask lies in memory, as one int32 tensor.

It has one record for each batch position along which the mask varies: row lists, then column lists, then states. A
list is `[partial count, live count, partial blocks, full blocks, spare]`. After the records of a bit-packed mask come
its bits, as `[records, row blocks, key blocks, 128 rows, 4 words]`. Those of empty blocks may be unwritten.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.sizes import Int, ceil_div, product

EMPTY, PARTIAL, FULL = 0, 1, 2
FILLED = -2  # empty, and wholly at one known value: see `Mask.filled`
_BLOCK_WORDS = BLOCK * BLOCK // 32


def records(mask: Mask, batch: Sequence[Int]) -> Int:
    return product(batch[axis] for axis in mask.axes)


def record_size(seqlen_q: Int, seqlen_k: Int) -> Int:
    rows, columns = ceil_div(seqlen_q, BLOCK), ceil_div(seqlen_k, BLOCK)
    return 3 * (rows * columns + rows + columns)


def record_strides(mask: Mask, batch: Sequence[Int], seqlen_q: Int, seqlen_k: Int) -> list[Int]:
    """Along each batch axis."""
    size = record_size(seqlen_q, seqlen_k)
    return [
        size * product(batch[later] for later in mask.axes if later > axis) if axis in mask.axes else 0
        for axis in range(len(batch))
    ]


def block_mask_size(mask: Mask, batch: Sequence[Int], seqlen_q: Int, seqlen_k: Int) -> Int:
    bits = ceil_div(seqlen_q, BLOCK) * ceil_div(seqlen_k, BLOCK) * _BLOCK_WORDS if mask.has_bits else 0
    return records(mask, batch) * (record_size(seqlen_q, seqlen_k) + bits)


@dataclass(frozen=True)
class Parts:
    """Views of a block mask. The first three have a first dimension of records."""

    row_lists: Tensor
    column_lists: Tensor
    states: Tensor
    bits: Tensor  # [all blocks, 128 rows, 4 words]; none unless the mask is bit-packed


def parts_of(block_mask: Tensor, mask: Mask, seqlen_q: int, seqlen_k: int) -> Parts:
    rows, columns, size = ceil_div(seqlen_q, BLOCK), ceil_div(seqlen_k, BLOCK), record_size(seqlen_q, seqlen_k)
    count = len(block_mask) // (size + (rows * columns * _BLOCK_WORDS if mask.has_bits else 0))
    shapes = [(rows, columns + 3), (columns, rows + 3), (rows, columns)]
    pieces = block_mask[: count * size].view(count, size).split([a * b for a, b in shapes], 1)
    row_lists, column_lists, states = (piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True))
    return Parts(row_lists, column_lists, states, block_mask[count * size :].view(-1, BLOCK, BLOCK // 32))
