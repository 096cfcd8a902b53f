"""A layer: the work around attention, and the spellings of attention that fit into it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Attend = Callable[..., Tensor]


@dataclass
class Layer:
    """`plain` is what the backend gets. `rewrites` use attention libraries, with masks built ahead of the timing."""

    args: tuple[Tensor, ...]
    around: Callable[..., Tensor]  # around(attend, *args), where attend works on [batch, heads, tokens, width]
    by_hand: Attend
    rewrites: dict[str, Attend]
    scores: int  # how many `by_hand` builds
    train: bool = True
    flash: dict[str, Any] | None = None  # FlashAttention's keywords, where they say the same
    uniform: bool = True  # `by_hand` treats all heads alike, so it can be run on a few at a time
    real_rows: Tensor | None = None  # where a rewrite must give the plain output, if not everywhere

    def using(self, attend: Attend) -> Callable[..., Tensor]:
        return lambda *args: self.around(attend, *args)

    @property
    def plain(self) -> Callable[..., Tensor]:
        return self.using(self.by_hand)
