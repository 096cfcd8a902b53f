"""What the forward keeps for the backward.

The backward's delta sums the output times its gradient, and a rounded output spoils it. So the forward keeps the
output apart, in KEPT: as float32, or beside a bfloat16 output as 16-bit multiples of one power of two for each row,
its UNIT. That takes no more room than the output, and has seven bits more in the row's largest element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.ir import Attention

NAMES = ("KEPT", "MAX", "SUM", "UNIT")


def saved_shapes(
    attention: Attention, batch: Sequence[int], queries: int, keys: int, compact: bool = False
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The output, each row's maximum and its sum. With `compact` a bfloat16 site has its units too."""
    rows = (*batch, queries)
    if compact and attention.value.dtype == torch.bfloat16:
        return [((*rows, attention.value.width), torch.int16), *[(rows, torch.float32)] * 3]
    return [((*rows, attention.value.width), torch.float32), *[(rows, torch.float32)] * 2]


def is_compact(saved: Sequence[Tensor]) -> bool:
    return len(saved) == len(NAMES)


def row_sizes(saved: Sequence[Tensor]) -> Tensor:
    """For each row a number that grows with its output, and is finite only if that is."""
    return saved[-1] if is_compact(saved) else torch.linalg.vector_norm(saved[0], math.inf, dim=-1)


def print_compaction(ns: str) -> str:
    """Reads the tile `out`. Defines `multiples`, and the vector `unit`, which is infinite if a row is not finite."""
    return "\n".join(
        [
            f"peak = {ns}.max(out.to({ns}.int32, bitcast=True) & 0x7fffffff, 1)",
            # A peak that would round up to 32,768 units takes the next power of two.
            f"peak = ({ns}.minimum({ns}.maximum(peak, 0x08000000), 0x7f800000) + 0x100) & 0x7f800000",
            f"unit = peak.to({ns}.float32, bitcast=True) * {2.0**-14}",
            # Adding this leaves the nearest integer in the low bits.
            f"multiples = out * (1.0 / unit)[:, None] + {1.5 * 2**23}",
            f"multiples = multiples.to({ns}.int32, bitcast=True).to({ns}.int16)",
        ]
    )
