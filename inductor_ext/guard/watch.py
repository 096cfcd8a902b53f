"""Watches a layer's running peaks between checks. A check holds only for calls that are near its own."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_ext.ir.peaks import HALF, PLACES, Peaks

GAP = 8  # calls from one reading to the next, which leaves two for it to arrive and a check to follow within ten
_GROWTH, _HARMLESS = 2.0, 4.0  # a check holds up to this multiple of each of its peaks, or of this one
_MISSED = 4.0  # a check has missed a spike if that is over this multiple of its peaks, and not just another batch


class Reading(NamedTuple):
    """What the kernels have met in some steps."""

    first_step: int
    step: int
    peaks: Peaks
    spoilt: list[str]  # the peaks that were not finite

    @classmethod
    def of(cls, first_step: int, step: int, values: Sequence[float]) -> Reading:
        spoilt = [name for name, place in PLACES.items() if values[HALF + place] > 0] if math.inf in values else []
        return cls(first_step, step, Peaks._make(values[: len(PLACES)]), spoilt)


def _exceeds(peaks: Peaks, known: Iterable[float], factor: float = _GROWTH) -> bool:
    return any(peak > factor * each for peak, each in zip(peaks, known, strict=True))


class _Mailbox:
    """Pinned memory that the device writes peaks to. They hold no NaN, so a NaN shows that they are on their way.

    Looking there takes the host far less time than a copy and an event would.
    """

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self.values = self.tensor.numpy()


# Torch does not know of a kernel's writes, and would hand out the memory of a mailbox that is dropped before them.
_awaited: set[_Mailbox] = set()


class Watch:
    """`send(peaks, mailbox)` has the device move the one into the other, without a wait.

    Watches with different `turn`s are read in different steps, so that their checks seldom hold up the same one.
    """

    def __init__(self, layer: int, peaks: Tensor, send: Callable[[Tensor, Tensor], object], turn: int = 0) -> None:
        self.layer, self.peaks, self._send = layer, peaks, send
        self._lock, self._wait = threading.Lock(), GAP + 1 - turn % GAP  # the first call is its check's to read
        self._step = 0  # the last that was read or sent
        self._sent: tuple[int, int] | None = None  # the steps that are on their way
        self._covered = [_HARMLESS] * len(PLACES)  # by the calls that were checked
        self._alarmed = self._covered  # by the readings that have set off a check
        self._grown_readings = self._spoilt_readings = 0

    @cached_property
    def _mailbox(self) -> _Mailbox:
        return _Mailbox(self.peaks)

    def count_call(self) -> bool:
        """Returns whether `attend` has something to do."""
        self._wait -= 1
        return self._wait <= 0 and not (self._sent and math.isnan(self._mailbox.values.item(-1)))

    def end_turns(self) -> None:
        """For the sites of a CUDA graph. They share a checked step, and readings in a row take half the host time."""
        if self._sent is None:
            self._wait = 1

    def _steps_until(self, step: int) -> tuple[int, int]:
        first, self._step = min(self._step + 1, step), step
        return first, step

    def attend(self, step: int) -> Reading | None:
        """Sends for a reading, or takes it once it has arrived."""
        with self._lock:
            mailbox = self._mailbox
            if self._sent is None:
                mailbox.values.fill(math.nan)
                self._send(self.peaks, mailbox.tensor)
                _awaited.add(mailbox)
                self._sent = self._steps_until(step)
            if any(map(math.isnan, values := mailbox.values.tolist())):
                return None
            _awaited.discard(mailbox)
            steps, self._sent, self._wait = self._sent, None, self._wait + GAP
        return Reading.of(*steps, values)

    def peek(self, step: int) -> Reading:
        """Of the steps that no reading has brought yet, which stay for the next. Waits for the device."""
        with self._lock:
            values, first_step = self.peaks.tolist(), min(self._step + 1, step)
            if self._sent is not None:  # `max` passes over its second argument if that is a NaN
                values, first_step = [*map(max, values, self._mailbox.values.tolist())], self._sent[0]
        return Reading.of(first_step, step, values)

    def read_now(self, step: int) -> Reading:
        """Waits for the device."""
        values = self.peaks.tolist()
        self.peaks.fill_(-math.inf)
        return Reading.of(*self._steps_until(step), values)

    def needs_own_reading(self, reading: Reading) -> bool:
        """Whether a checked call may cover more, while this reading of it has other calls too, or has missed it."""
        if reading.peaks.logit == -math.inf:  # its peaks were sent before the check
            return True
        return reading.first_step < reading.step and any(map(operator.gt, reading.peaks, self._covered))

    def cover(self, reading: Reading) -> None:
        """Says that a call with these peaks has passed a check."""
        if _exceeds(reading.peaks, self._covered):
            self._grown_readings = 0
        self._covered = [*map(max, self._covered, reading.peaks)]

    def alarms(self, reading: Reading) -> bool:
        """Whether a check is due. Each alarm at least doubles what the next of its kind takes, so a run has few.

        The check comes after a spike and does not cover it. So it takes twice the size, or twice as many readings.
        """
        is_due = False
        if _exceeds(reading.peaks, self._covered):
            is_due = _exceeds(reading.peaks, map(max, self._covered, self._alarmed))
            if _exceeds(reading.peaks, self._covered, _MISSED):
                self._grown_readings += 1
                is_due |= self._grown_readings.bit_count() == 1
        if "output" in reading.spoilt:
            self._spoilt_readings += 1
            is_due |= self._spoilt_readings.bit_count() == 1
        if is_due:
            self._alarmed = [*map(max, self._alarmed, reading.peaks)]
        return is_due
