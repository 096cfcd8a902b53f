"""Run jobs in waves: the workers of a wave compile all at once, then take turns to be timed."""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from benchmarks.harness.bench import Job, Row
from benchmarks.harness.worker import serve
from benchmarks.suites import SUITES

# Called with the case, the side, what is newly known of them, and the worker's versions.
Record = Callable[[str, str, Row, Row], None]
MEASURE_TIMEOUT_S = 60


class Worker:
    def __init__(self, job: Job, folder: Path, record: Record) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, self.record = job, record
        self.pending = list(job.sides)
        self.started: list[str] = []
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, job, folder))
        self.process.start()
        theirs.close()

    def _ask(self, phase: str, side: str, timeout_s: float, is_last: bool = False) -> Row:
        versions: Row = {}
        usable = False
        try:
            self.pipe.send((phase, side))
            if self.pipe.poll(timeout_s):
                row, versions, usable = self.pipe.recv()
            else:
                row = {"error": f"{phase} took too long"}
        except (EOFError, OSError):
            row = {"error": f"the worker died in {phase}"}
        self.record(self.job.case, side, row, versions)
        if is_last or row.keys() & {"error", "skipped"}:
            self.pending.remove(side)
        if not usable:
            self.stop()
        return row

    def prepare(self, last_start: float, timeout_s: float) -> None:
        for side in self.job.sides:
            self._ask("prepare", side, timeout_s)
            self.started.append(side)
            if self.pipe.closed or time.monotonic() > last_start:
                return

    def measure(self, is_last: bool) -> None:
        for side in reversed(self.started):
            if side in self.pending and not self.pipe.closed:
                self._ask("measure", side, MEASURE_TIMEOUT_S, is_last)
        if is_last:
            self.stop()

    def stop(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.join()


def _measure_in_turns(workers: Sequence[Worker]) -> None:
    """Those of one case."""
    for left in reversed(range(SUITES[workers[0].job.suite].rounds)):
        for worker in workers:
            worker.measure(is_last=not left)


def run(jobs: Sequence[Job], at_once: int, wave_s: float, timeout_s: float, record: Record) -> None:
    """A side that crashes or hangs is recorded as failed, and the rest of its job goes into a later wave.

    So do the sides that have not started compiling after `wave_s`.
    """
    queue = list(jobs)
    with tempfile.TemporaryDirectory(prefix="inductor-ext-bench-", ignore_cleanup_errors=True) as folder:
        while queue:
            last_start = time.monotonic() + wave_s
            workers = [Worker(job, Path(folder), record) for job in queue[:at_once]]
            threads = ThreadPoolExecutor(len(workers))
            try:
                for future in [threads.submit(worker.prepare, last_start, timeout_s) for worker in workers]:
                    future.result()
                for _, of_case in groupby(workers, lambda worker: worker.job.case):
                    _measure_in_turns(list(of_case))
            finally:
                for worker in workers:
                    worker.stop()
                threads.shutdown()
            queue = queue[at_once:] + [replace(w.job, sides=tuple(w.pending)) for w in workers if w.pending]
