"""Watches a site's largest logit between checks. Rounding errors grow with it, so a check holds only near its own."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Calls from one reading to the next. They vary, so that each of the layers that share a site has its turn.
_GAPS = range(5, 9)
_GROWTH, _HARMLESS = 2.0, 4.0  # a check holds up to this multiple of its largest logit, or of this one


@dataclass(frozen=True)
class Reading:
    """One call's largest logit, on its way to the host."""

    step: int
    layer: int
    value: Tensor
    as_logit: Callable[[float], float]
    is_exact: bool  # a library gives only the log-sum-exp, which is a little larger
    arrived: torch.cuda.Event | None

    @property
    def logit(self) -> float:
        """Only once it has arrived."""
        return self.as_logit(float(self.value))


def peak_of(row_max: Tensor, out: Tensor | None = None) -> Tensor:
    """The largest finite element."""
    return torch.amax(row_max.nan_to_num(-math.inf, -math.inf, -math.inf), (), out=out)


def start_reading(peak: Tensor, wait: bool) -> tuple[Tensor, torch.cuda.Event | None]:
    """A copy on the host, and the event after which it is there."""
    value = peak.to("cpu", non_blocking=not wait, copy=True)
    return value, torch.cuda.current_stream(peak.device).record_event() if peak.is_cuda else None


class Watch:
    def __init__(self) -> None:
        self.pending: Reading | None = None
        self._rng, self._wait, self._covered = random.Random(0), _GAPS[0], _HARMLESS

    def is_due(self) -> bool:
        """Counts a call."""
        self._wait -= 1
        if self._wait > 0 or self.pending is not None:
            return False
        self._wait = self._rng.choice(_GAPS)
        return True

    def take(self) -> Reading | None:
        """The pending reading, once it has arrived."""
        reading = self.pending
        if reading is None or not (reading.arrived is None or reading.arrived.query()):
            return None
        self.pending = None
        return reading

    def cover(self, logit: float) -> None:
        """Says that a call with this largest logit is checked."""
        self._covered = max(self._covered, logit)

    def alarms(self, logit: float) -> bool:
        """Whether a check is due. Each alarm at least doubles the level of the next, so there are few in a run."""
        if logit <= _GROWTH * self._covered:
            return False
        self.cover(logit)
        return True
