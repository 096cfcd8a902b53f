"""Keeps the scheduled checks of a process to a small share of its time, however short its steps are."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.005  # the watch, and the steps that leave their CUDA graphs, take the rest of 1%


def _clocks() -> tuple[float, float]:
    return time.monotonic(), time.process_time()


class Pace:
    """Checks come in rounds, which each site joins once. One begins when all earlier checks are paid for."""

    def __init__(self) -> None:
        self._round, self._began, self._spent = 0, _clocks(), 0.0
        self.turns = 0  # that sites have taken in all rounds

    def restart_clocks(self) -> None:
        """A forked process has used no processor time yet."""
        self._began = _clocks()

    def round_after(self, joined: int) -> int | None:
        """The round for a site that has last joined this one, unless it is too early for the next."""
        if joined == self._round:
            # The processor's clock leaves out idle time, as between a server's requests. It adds up all threads.
            if self._spent > SHARE * min(map(operator.sub, now := _clocks(), self._began)):
                return None
            self._round, self._began, self._spent = self._round + 1, now, 0.0
        self.turns += 1
        return self._round

    @contextmanager
    def charging(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - start


PACE = Pace()
os.register_at_fork(after_in_child=PACE.restart_clocks)
