"""Which rows a check looks at: the likeliest places for a fault, and a spread of the rest."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.indexing import Position, along, unravel
from inductor_ext.ir.shapes import Geometry

MAX_POSITIONS = 8
SCORES = 2**21  # in one sample
KEY_ELEMENTS = 2**21
MIN_ROWS = 16


@dataclass(frozen=True)
class Sample:
    """Some query rows at some batch positions."""

    positions: Tensor  # [positions, 1, 1]: batch positions, counted in row-major order
    rows: Tensor  # [positions, rows, 1]: distinct within each position

    def in_output(self, geometry: Geometry) -> Position:
        device = self.rows.device
        axes = [*unravel(self.positions, geometry.batch), self.rows, along(geometry.out.shape[-1], 2, device)]
        position = [torch.zeros_like(self.positions[:1])] * len(geometry.out_shape)
        for at, move in zip(axes, geometry.out.moves, strict=True):
            for dim, amount in move:
                position[dim] = position[dim] + at * amount
        return tuple(position)

    def in_statistics(self, geometry: Geometry) -> Position:
        return tuple(unravel(self.positions * geometry.queries + self.rows, geometry.lse_shape))

    def places(self, geometry: Geometry, count: int) -> list[Position]:
        """In each of a site's first `count` outputs."""
        return [self.in_output(geometry)] + [self.in_statistics(geometry) for _ in range(count - 1)]

    def keep_mask(self, original: Original) -> Tensor | None:
        return original.keep_mask(self.positions, self.rows) if original.dropout else None


def draw(geometry: Geometry, head_dim: int, signals: Sequence[Tensor], rng: random.Random) -> Sample:
    """A sample with the rows where each signal, a number per row, is largest or NaN. Earlier signals come first."""
    total, queries, keys = math.prod(geometry.batch), geometry.queries, geometry.keys
    count = min(total, MAX_POSITIONS, max(3, KEY_ELEMENTS // (keys * head_dim)))
    length = min(queries, max(MIN_ROWS, SCORES // (count * keys)))
    flat = [signal.float().expand(*geometry.batch, queries).reshape(total, queries) for signal in signals]
    peaks = [signal.nan_to_num(math.inf, math.inf, -math.inf).max(1) for signal in flat]
    heights, places = torch.stack([peak.values for peak in peaks]), torch.stack([peak.indices for peak in peaks])
    # At least one position is left to chance, so that every head is reached in time.
    chosen = list(dict.fromkeys([*heights.argmax(1).tolist(), total - 1, 0]))[: count - 1]
    chosen += [each for each in rng.sample(range(total), min(total, 2 * count)) if each not in chosen][
        : count - len(chosen)
    ]
    rows = [_rows(queries, length, suspects, rng) for suspects in places[:, chosen].T.tolist()]
    device = signals[0].device
    return Sample(torch.tensor(chosen, device=device).view(-1, 1, 1), torch.tensor(rows, device=device).unsqueeze(2))


def _rows(queries: int, length: int, suspects: list[int], rng: random.Random) -> list[int]:
    if length == queries:
        return list(range(queries))
    chosen = {0, queries - 1, *suspects}
    strata = length - len(chosen)
    chosen.update(rng.randrange(n * queries // strata, (n + 1) * queries // strata) for n in range(strata))
    while len(chosen) < length:
        chosen.add(rng.randrange(queries))
    return sorted(chosen)
