"""One card shared by many compiling processes: they tune in turn, and take turns with its memory.

The locks are files, so a worker that dies leaves none held.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

SLOTS = 28
SHARE = 0.7  # of the card's memory; the rest holds each worker's context and inputs
POLL_S = 0.005


class Card:
    def __init__(self, folder: Path) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.bytes = torch.cuda.get_device_properties(0).total_memory if self.device == "cuda" else 2**34
        self.waited_s = 0.0
        self._tuning = FileLock(folder / "tuning.lock")
        self._door = FileLock(folder / "door.lock")
        self._slots = [FileLock(folder / f"slot{n}.lock") for n in range(SLOTS)]

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited_s += time.perf_counter() - start

    def tune_in_turn(self) -> None:
        """Keep Inductor's timings and ours from overlapping those of other workers."""
        from torch._inductor.runtime.benchmarking import benchmarker

        from inductor_ext.lowerings.autotune import tuner

        benchmarker.benchmark_gpu = self._in_turn(benchmarker.benchmark_gpu)  # type: ignore[method-assign]
        tuner.measure = self._in_turn(tuner.measure)

    def _in_turn(self, timer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(timer)
        def locked(*args: Any, **kwargs: Any) -> Any:
            with self._waiting():
                self._tuning.acquire(poll_interval=POLL_S)
            try:
                return timer(*args, **kwargs)
            finally:
                self._tuning.release()

        return locked

    def _reserve(self, size: int) -> None:
        wanted = min(SLOTS, math.floor(size / (self.bytes * SHARE / SLOTS)))
        if not wanted:
            return
        with self._waiting():
            while not self._try_slots(wanted):
                time.sleep(10 * POLL_S)

    def _try_slots(self, wanted: int) -> bool:
        with self._door.acquire(poll_interval=POLL_S):
            for slot in self._slots:
                try:
                    slot.acquire(timeout=0)
                except Timeout:
                    continue
                wanted -= 1
                if not wanted:
                    return True
            self._release()
            return False

    def _release(self) -> None:
        for slot in self._slots:
            slot.release(force=True)

    @contextmanager
    def memory(self, size: int) -> Iterator[None]:
        """Hold `size` bytes of the card while the block runs, except while it compiles."""
        handler = torch._dynamo.callback_handler

        def on_start(args: Any) -> None:
            if args.callback_trigger.name == "DYNAMO":
                self._release()

        def on_end(args: Any) -> None:
            if args.callback_trigger.name == "DYNAMO":
                self._reserve(size)

        handler.register_start_callback(on_start)
        handler.register_end_callback(on_end)
        self._reserve(size)
        try:
            # A backward that compiles late would sit on the forward's activations meanwhile.
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                yield
        finally:
            handler.remove_start_callback(on_start)
            handler.remove_end_callback(on_end)
            torch.cuda.empty_cache()
            self._release()
