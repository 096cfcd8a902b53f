"""Video encoders, predictors and generators."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import heads, merged, rand, unpacking
from benchmarks.layers.spellings import flex, masked, sdpa
from benchmarks.unseen.shared import on_first, paired_rope, projections, rule_rewrites, splitting
from benchmarks.workloads import BF16, grid, mix, scores

Box = tuple[int, int, int]  # frames, rows, columns


def video_swin(device: str, window: Box = (8, 7, 7), windows: Box = (2, 8, 8), clips: int = 2) -> Layer:
    """The first stage of Video Swin-T: 3 heads of 32, in shifted windows, with a bias for each offset."""
    n, count = math.prod(window), math.prod(windows)
    places, corners = (torch.cartesian_prod(*map(torch.arange, box)).T.to(device) for box in (window, windows))
    offset, region = (torch.zeros(rows, n, dtype=torch.long, device=device) for rows in (n, count))
    for size, across, place, corner in zip(window, windows, places, corners):
        offset = offset * (2 * size - 1) + place[:, None] - place + size - 1
        region = region * 2 + ((corner[:, None] == across - 1) & (place >= size - size // 2))
    shift = torch.where(region[:, :, None] == region[:, None], 0, -100).to(BF16)
    # A weight of exp(-100) is below any rounding, so flex may skip it.
    scored = flex(device, lambda b, h, i, j: region[b % count, i] == region[b % count, j], clips * count, n, n)

    def by_hand(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        s = (q * 32**-0.5) @ k.mT + table[offset].permute(2, 0, 1)
        return (s.view(clips, count, 3, n, n) + shift[:, None]).view(-1, 3, n, n).softmax(-1) @ v

    def with_sdpa(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        bias = (table[offset].permute(2, 0, 1) + shift[:, None]).repeat(clips, 1, 1, 1)
        return F.scaled_dot_product_attention(q, k, v, bias)

    def with_flex(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        bias = table[offset].permute(2, 0, 1).contiguous()
        return scored(q, k, v, lambda s, b, h, i, j: s + bias[h, i, j])

    args = (rand(device, clips * count, n, 3 * 96), rand(device, math.prod(2 * size - 1 for size in window), 3))
    rewrites: dict[str, Attend] = {"sdpa": with_sdpa, "flex": with_flex}
    return Layer(args, unpacking(32), by_hand, rewrites, scores=clips * count * 3 * n * n, uniform=False)


def videoprism(device: str, places: int = 8 * 256) -> Layer:
    """VideoPrism-B's temporal encoder: 12 heads of 64 over the 16 frames of each place, with scores capped at 50."""
    cap = lambda s, *place: (s / 50).tanh() * 50
    by_hand = lambda q, k, v: mix(cap(scores(q, k)), v)
    rewrites = {"flex": flex(device, None, None, 16, 16, cap)}
    return Layer(projections(device, places, 16, 768), splitting(64), by_hand, rewrites, scores=places * 12 * 16 * 16)


def vjepa_ac(device: str, frames: int = 8, frame: int = 2 + 16 * 16, clips: int = 8) -> Layer:
    """V-JEPA 2-AC's predictor: 16 heads of 64, causal by frame. A frame has an action, a state and its patches."""
    n = frames * frame
    turn = on_first(60, paired_rope(device, n, 60))
    rule = lambda b, h, i, j: i // frame >= j // frame

    def around(attend: Attend, qkv: Tensor) -> Tensor:
        q, k, v = heads(qkv, 64).chunk(3, 1)
        return merged(attend(turn(q), turn(k), v))

    plain = sdpa(attn_mask=rule(0, 0, *grid(device, n)))
    args = (rand(device, clips, n, 3 * 1024),)
    return Layer(args, around, plain, rule_rewrites(device, rule, n), scores=clips * 16 * n * n)


def nuwa(device: str, frames: int = 10, side: int = 21, clips: int = 2) -> Layer:
    """NUWA's decoder: 20 heads of 64. Each token sees the earlier ones of the 3 by 3 by 3 around it."""
    n = frames * side * side

    def rule(b: object, h: object, i: Tensor, j: Tensor) -> Tensor:
        t, y, x = i // side**2 - j // side**2, i // side % side - j // side % side, i % side - j % side
        return (i >= j) & (t.abs() <= 1) & (y.abs() <= 1) & (x.abs() <= 1)

    by_hand = masked(lambda: rule(0, 0, *grid(device, n)))
    args = projections(device, clips, n, 1280)
    return Layer(args, splitting(64), by_hand, rule_rewrites(device, rule, n), scores=clips * 20 * n * n)
