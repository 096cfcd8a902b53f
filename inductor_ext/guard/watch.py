"""Watches a site's logits and outputs between checks. A check holds only for calls that are near its own."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inductor_ext.ir.shapes import Layout

# Calls from one reading to the next. They vary, so that each of the layers that share a site has its turn.
_GAPS = range(5, 9)
_GROWTH, _HARMLESS = 2.0, 4.0  # a check holds up to this multiple of each of its peaks, or of this one


class Reading(NamedTuple):
    """One call's peaks."""

    step: int
    layer: int
    is_exact: bool  # a library gives only the log-sum-exp, which is a little larger than the logit
    logit: float
    depth: float  # how far below zero the largest logit of a row lies at most, in the rows that are not masked
    output: float

    @property
    def logit_size(self) -> float:
        return max(self.logit, self.depth)


# Makes a call's reading from its peaks, as the kernel has left them.
Reader = Callable[[float, float, float], Reading]


class _Mailbox:
    """Pinned memory that the device writes peaks to. They hold no NaN, so a NaN shows that they are on their way.

    Looking there takes the host far less time than a copy and an event would.
    """

    def __init__(self, layout: Layout, is_pinned: bool) -> None:
        shape, _, dtype = layout
        with torch.inference_mode(False):
            self.tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
        self._array = self.tensor.numpy()

    def empty(self) -> None:
        self._array.fill(math.nan)

    def receive(self) -> list[float] | None:
        if math.isnan(self._array.item(-1)):
            return None
        values = np.maximum.reduce(self._array, 1).tolist()
        return None if any(map(math.isnan, values)) else values


# Torch does not know of a kernel's writes, and would hand out the memory of a mailbox that is dropped before them.
_awaited: set[_Mailbox] = set()


class Watch:
    """`peaks` is the layout of a call's peaks: a row for each."""

    def __init__(self, peaks: Layout, on_cuda: bool) -> None:
        self._peaks, self._on_cuda = peaks, on_cuda
        self._pending: Reader | None = None
        self._lock = threading.Lock()
        self._rng, self._wait = random.Random(0), _GAPS[0]
        self._covered_logit = self._covered_output = _HARMLESS
        self._non_finite_readings = 0

    @cached_property
    def _mailbox(self) -> _Mailbox:
        return _Mailbox(self._peaks, is_pinned=self._on_cuda)

    def is_due(self) -> bool:
        """Counts a call."""
        self._wait -= 1
        if self._wait > 0 or self._pending is not None:
            return False
        self._wait = self._rng.choice(_GAPS)
        return True

    def start(self, send: Callable[[Tensor], Tensor | None], reader: Reader) -> None:
        """`send` has the device write the peaks to a tensor, without a wait. It returns None if the call has none."""
        with self._lock:
            if self._pending is None:  # another thread may have been first
                self._mailbox.empty()
                if send(self._mailbox.tensor) is not None:
                    _awaited.add(self._mailbox)
                    self._pending = reader

    def take(self) -> Reading | None:
        """The pending reading, once it has arrived."""
        if (reader := self._pending) is None or (values := self._mailbox.receive()) is None:
            return None
        _awaited.discard(self._mailbox)
        self._pending = None
        return reader(*values)

    def cover(self, reading: Reading) -> None:
        """Says that a call with these peaks is checked."""
        self._covered_logit = max(self._covered_logit, reading.logit_size)
        if math.isfinite(reading.output):
            self._covered_output = max(self._covered_output, reading.output)

    def alarms(self, reading: Reading) -> bool:
        """Whether a check is due. Each alarm at least doubles what the next of its kind takes, so a run has few."""
        if math.isfinite(reading.output):
            is_due = reading.output > _GROWTH * self._covered_output
        else:
            self._non_finite_readings += 1
            is_due = self._non_finite_readings.bit_count() == 1
        if is_due or reading.logit_size > _GROWTH * self._covered_logit:
            self.cover(reading)
            return True
        return False
