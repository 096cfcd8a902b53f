"""Image encoders."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import rand, unpacking
from benchmarks.layers.spellings import flex, sdpa, varlen
from benchmarks.unseen.shared import adding, mask_of, projections, rotating, rule_rewrites, splitting
from benchmarks.workloads import grid, mix, scores


def siglip(device: str, n: int = 27 * 27, images: int = 32) -> Layer:
    """SigLIP So400m at 384 pixels: 16 heads of 72."""
    by_hand = lambda q, k, v: mix(scores(q, k), v)
    rewrites = {"sdpa": sdpa(), "flex": flex(device, None, None, n, n)}
    args = projections(device, images, n, 1152)
    return Layer(args, splitting(72), by_hand, rewrites, scores=images * 16 * n * n, flash={})


def qwen_vl(device: str, rows: int = 68, columns: int = 92, window: int = 8) -> Layer:
    """Qwen2.5-VL's encoder: 16 heads of 80. An image's patches are sorted by window, and those at its edges are cut."""
    n = rows * columns
    heights, widths = ([min(window, side - at) for at in range(0, side, window)] for side in (rows, columns))
    sizes = [height * width for height in heights for width in widths]
    owner = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device)
    rule = lambda b, h, i, j: owner[i] == owner[j]
    rewrites = rule_rewrites(device, rule, n) | {"varlen": varlen(device, sizes, sizes)}
    by_hand = adding(mask_of(device, rule, n))
    return Layer((rand(device, 1, n, 3 * 1280),), rotating(device, n, 80), by_hand, rewrites, scores=16 * n * n)


def sam(device: str, side: int = 14, windows: int = 4 * 25) -> Layer:
    """SAM ViT-H: 16 heads of 80, in windows of 14 by 14. Each query makes a bias for each row and each column."""
    n = side * side
    offset = torch.sub(*grid(device, side)) + side - 1
    scored = flex(device, None, None, n, n)

    def biases(q: Tensor, row_table: Tensor, column_table: Tensor) -> tuple[Tensor, Tensor]:
        q = q.unflatten(2, (side, side))
        by_row = torch.einsum("bhyxc,ykc->bhyxk", q, row_table[offset])
        by_column = torch.einsum("bhyxc,xkc->bhyxk", q, column_table[offset])
        return by_row.flatten(2, 3), by_column.flatten(2, 3)

    def by_hand(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        by_row, by_column = biases(q, *tables)
        s = ((q * 80**-0.5) @ k.mT).unflatten(-1, (side, side)) + by_row[..., None] + by_column[..., None, :]
        return s.flatten(-2).softmax(-1) @ v

    def with_sdpa(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        by_row, by_column = biases(q, *tables)
        return F.scaled_dot_product_attention(q, k, v, (by_row[..., None] + by_column[..., None, :]).flatten(-2))

    def with_flex(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        by_row, by_column = biases(q, *tables)
        return scored(q, k, v, lambda s, b, h, i, j: s + by_row[b, h, i, j // side] + by_column[b, h, i, j % side])

    args = (rand(device, windows, n, 3 * 1280), *(_table(device, 2 * side - 1) for _ in range(2)))
    rewrites: dict[str, Attend] = {"sdpa": with_sdpa, "flex": with_flex}
    return Layer(args, unpacking(80), by_hand, rewrites, scores=windows * 16 * n * n, uniform=False)


def _table(device: str, offsets: int) -> Tensor:
    """Scaled so that its biases are of the scores' size."""
    return (rand(device, offsets, 80) * 80**-0.5).detach().requires_grad_()


def hiera(device: str, windows: int = 8 * 1024) -> Layer:
    """The second stage of SAM 2's Hiera-T: 2 heads of 96, in windows of 4 by 4."""
    args = (rand(device, windows, 16, 3 * 192),)
    rewrites = {"sdpa": sdpa(), "flex": flex(device, None, None, 16, 16)}
    return Layer(args, unpacking(96), sdpa(), rewrites, scores=windows * 2 * 16 * 16, flash={})
