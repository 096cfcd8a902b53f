"""What the forward saves for the backward: its output in float32, and each row's maximum and sum.

The backward's delta sums the output times its gradient, and is then subtracted from numbers of about its own size. No
16-bit copy is fine enough for that. A rounded one fails where values share an offset, and one that is scaled by rows
fails where one channel dwarfs the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from inductor_ext.ir import Attention

SAVED = ("OUT32", "MAX", "SUM")


def saved_shapes(attention: Attention, batch: Sequence[int], queries: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    rows = (*batch, queries)
    return [((*rows, attention.value.head_dim), torch.float32), (rows, torch.float32), (rows, torch.float32)]
