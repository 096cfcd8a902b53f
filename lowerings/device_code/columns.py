"""Rearrangements of a tile's columns that stay in each thread's registers."""

import triton
import triton.language as tl


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def piece_of(tile: tl.tensor, start: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """So many columns, from a multiple of their number."""
    half: tl.constexpr = tile.shape[1] // 2
    if half < width:
        return tile
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, half]), (0, 2, 1)))
        return piece_of(left if start < half else right, start % half, width)


@triton.jit
def swap_pairs(tile: tl.tensor) -> tl.tensor:
    """Column `d ^ 1` in each column `d`."""
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 2, 2]))
    return tl.reshape(tl.join(odd, even), [tile.shape[0], tile.shape[1]])
