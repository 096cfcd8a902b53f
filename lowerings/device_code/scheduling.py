"""Which tile a CTA takes, and which tiles of the other position it needs."""

from typing import NamedTuple

import triton
import triton.language as tl


class Order(NamedTuple):
    """Matrices, one for each batch position, are taken in sections whose operands stay in the L2 cache."""

    matrices: tl.tensor
    section: tl.tensor  # matrices


@triton.jit
def tile_order(number: tl.tensor, tiles: tl.tensor, order: Order) -> tl.tuple:
    """A tile's matrix and its turn, below `tiles`. The matrices of a section take their turns together."""
    first = number // (order.section * tiles) * order.section
    members = tl.minimum(order.section, order.matrices - first)
    number -= first * tiles
    return first + number % members, number // members


@triton.jit
def band_tiles(
    first: tl.tensor, end: tl.tensor, low: tl.tensor, high: tl.tensor, length: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The range of tiles of `size`, among `length` positions, that lie `low` to `high` after one in `[first, end)`."""
    start = tl.maximum(first + low, 0) // size
    stop = tl.cdiv(tl.minimum(tl.maximum(end + high, 0), length), size)
    return start, tl.maximum(stop, start)
