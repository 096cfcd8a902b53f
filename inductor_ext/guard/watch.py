"""Watches a site's largest logit and output between checks. A check holds only for calls that are near its own."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Calls from one reading to the next. They vary, so that each of the layers that share a site has its turn.
_GAPS = range(5, 9)
_GROWTH, _HARMLESS = 2.0, 4.0  # a check holds up to this multiple of each of its peaks, or of this one


class Reading(NamedTuple):
    """One call's peaks."""

    step: int
    layer: int
    is_exact: bool  # a library gives only the log-sum-exp, which is a little larger than the logit
    logit: float
    output: float


# Makes a call's reading from its two peaks, as the kernel has left them.
Reader = Callable[[float, float], Reading]


class _Mailbox:
    """Pinned memory that peaks are copied to. They hold no NaN, so a NaN shows that they are still on their way.

    Looking there takes the host far less time than an event would.
    """

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self._tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self._array = self._tensor.numpy()

    def send(self, peaks: Tensor) -> None:
        self._array.fill(math.nan)
        self._tensor.copy_(peaks, non_blocking=True)

    def receive(self) -> list[float] | None:
        if math.isnan(self._array[-1, -1]):
            return None
        values = self._array.max(1).tolist()
        return None if any(map(math.isnan, values)) else values


class Watch:
    def __init__(self) -> None:
        self._mailbox: _Mailbox | None = None
        self._pending: Reader | None = None
        self._rng, self._wait = random.Random(0), _GAPS[0]
        self._covered_logit = self._covered_output = _HARMLESS
        self._non_finite_readings = 0

    def is_due(self) -> bool:
        """Counts a call."""
        self._wait -= 1
        if self._wait > 0 or self._pending is not None:
            return False
        self._wait = self._rng.choice(_GAPS)
        return True

    def start(self, peaks: Tensor, reader: Reader) -> None:
        """`peaks` has a row of logits and a row of outputs. This does not wait for the device."""
        self._mailbox = self._mailbox or _Mailbox(peaks)
        self._mailbox.send(peaks)
        self._pending = reader

    def take(self) -> Reading | None:
        """The pending reading, once it has arrived."""
        if (reader := self._pending) is None or self._mailbox is None or (values := self._mailbox.receive()) is None:
            return None
        self._pending = None
        return reader(*values)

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
