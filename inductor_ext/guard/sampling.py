"""Which rows a check looks at: the likeliest places for a fault, and a spread of the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.indexing import Position, unravel
from inductor_ext.ir import dropout
from inductor_ext.ir.shapes import Geometry

MAX_POSITIONS = 8
SCORES = 2**21  # in one sample
KEY_ELEMENTS = 2**21
MIN_ROWS = 16

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    """Some query rows at some batch positions. They are so few that the host's arithmetic is quicker than a launch."""

    positions: Indices  # [positions, 1, 1]: batch positions, counted in row-major order
    rows: Indices  # [positions, rows, 1]: distinct within each position
    device: torch.device

    def _sent(self, *arrays: Any) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(array).to(self.device, non_blocking=True) for array in arrays)

    def in_output(self, geometry: Geometry) -> Position:
        axes = [*unravel(self.positions, geometry.batch), self.rows, np.arange(geometry.out.shape[-1])]
        position = [np.zeros_like(self.positions[:1])] * len(geometry.out_shape)
        for at, move in zip(axes, geometry.out.moves, strict=True):
            for dim, amount in move:
                position[dim] = position[dim] + at * amount
        return self._sent(*position)

    def in_statistics(self, geometry: Geometry) -> Position:
        return self._sent(*unravel(self.positions * geometry.queries + self.rows, geometry.lse_shape))

    def places(self, geometry: Geometry, count: int) -> list[Position]:
        """In each of a site's first `count` outputs."""
        return [self.in_output(geometry)] + [self.in_statistics(geometry) for _ in range(count - 1)]

    def keep_mask(self, original: Original) -> Tensor | None:
        """The kernel's dropout mask for these rows, along a last dimension of keys."""
        if not original.dropout:
            return None
        assert original.seed is not None
        numbers: list[Any] = [np.int64(original.seed.item()), self.positions, self.rows]
        keys: Any = np.arange(original.geometry.keys)
        of_rows, of_keys = self._sent(dropout.row_words(*numbers), dropout.key_words(numbers[0], keys))
        return of_rows * of_keys & dropout.BITS >= dropout.threshold(original.dropout)


def draw(geometry: Geometry, head_dim: int, signals: Sequence[Tensor], rng: np.random.Generator) -> Sample:
    """A sample with the rows where each signal, a number per row, is largest or NaN.

    Signals that are not finite come first, and then the earlier ones.
    """
    total, queries, keys = math.prod(geometry.batch), geometry.queries, geometry.keys
    count = min(total, MAX_POSITIONS, max(3, KEY_ELEMENTS // (keys * head_dim)))
    length = min(queries, max(MIN_ROWS, SCORES // (count * keys)))
    stacked = torch.stack([signal.float().expand(*geometry.batch, queries) for signal in signals])
    largest = stacked.reshape(-1, total, queries).max(2)
    # What is left to chance is drawn while the device is still busy.
    others, edges = rng.choice(total, min(total, 2 * count), replace=False), np.arange(length + 1) * queries // length
    # Each position takes another row of each stretch, so that a fault in one row of all heads is soon met.
    within = (rng.integers(widths := np.diff(edges)) + np.arange(count)[:, None]) % widths
    spreads = rng.permuted(edges[:-1] + within, axis=1)
    heights, places = (each.cpu().numpy() for each in largest)
    peaks = sorted(zip(heights.max(1).tolist(), heights.argmax(1).tolist()), key=lambda peak: math.isfinite(peak[0]))
    # At least one position is left to chance, so that every head is reached in time.
    chosen = _distinct([*(position for _, position in peaks), total - 1, 0], count - 1)
    chosen = _distinct([*chosen, *others.tolist()], count)
    rows = np.hstack([np.tile((0, queries - 1), (count, 1)), places.T[chosen], spreads])
    # A spread has no row twice, so only the rows before it can be repeated.
    first = np.arange(rows.shape[1] - length)
    is_repeat = ((rows[:, None] == rows[:, first, None]) & (first[:, None] < np.arange(rows.shape[1]))).any(1)
    rows = np.take_along_axis(rows, is_repeat.argsort(1, kind="stable")[:, :length], 1)
    return Sample(np.array(chosen)[:, None, None], rows[..., None], signals[0].device)


def _distinct(numbers: list[int], count: int) -> list[int]:
    return [*dict.fromkeys(numbers)][:count]
