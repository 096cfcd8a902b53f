"""Watches a site's largest logit and output between checks. A check holds only for calls that are near its own."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Calls from one reading to the next. They vary, so that each of the layers that share a site has its turn.
_GAPS = range(5, 9)
_GROWTH, _HARMLESS = 2.0, 4.0  # a check holds up to this multiple of each of its peaks, or of this one


@dataclass(frozen=True)
class Reading:
    """One call's peaks, on their way to the host, where they must have arrived before they are asked for."""

    step: int
    layer: int
    peaks: Tensor  # the largest logit and output, each for every part of the call
    as_logit: Callable[[float], float]
    is_exact: bool  # a library gives only the log-sum-exp, which is a little larger
    arrived: torch.cuda.Event | None

    @cached_property
    def _values(self) -> list[float]:
        return self.peaks.amax(1).tolist()

    @property
    def logit(self) -> float:
        return self.as_logit(self._values[0])

    @property
    def output(self) -> float:
        return self._values[1]


def start_reading(peaks: Tensor, wait: bool) -> tuple[Tensor, torch.cuda.Event | None]:
    """A copy on the host, and the event after which it is there."""
    copy = peaks.to("cpu", non_blocking=not wait, copy=True)
    return copy, torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None


class Watch:
    def __init__(self) -> None:
        self.pending: Reading | None = None
        self._rng, self._wait = random.Random(0), _GAPS[0]
        self._covered_logit = self._covered_output = _HARMLESS
        self._non_finite_readings = 0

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

    def cover(self, reading: Reading) -> None:
        """Says that a call with these peaks is checked."""
        self._covered_logit = max(self._covered_logit, reading.logit)
        if math.isfinite(reading.output):
            self._covered_output = max(self._covered_output, reading.output)

    def alarms(self, reading: Reading) -> bool:
        """Whether a check is due. Each alarm at least doubles what the next of its kind takes, so a run has few."""
        if math.isfinite(reading.output):
            is_due = reading.output > _GROWTH * self._covered_output
        else:
            self._non_finite_readings += 1
            is_due = self._non_finite_readings.bit_count() == 1
        if is_due or reading.logit > _GROWTH * self._covered_logit:
            self.cover(reading)
            return True
        return False
