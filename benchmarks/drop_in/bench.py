"""What a job could lose by the change: speed, a steady step, a quick start, and memory under CUDA graphs."""

from __future__ import annotations

import statistics
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from benchmarks.drop_in.jobs import JOBS, NEW_LENGTHS, TOKENS_A_STEP
from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, noting_sites
from benchmarks.harness.card import Card
from inductor_ext.lowerings import Kernels
from inductor_ext.runtime.guarding.checker import Checker
from inductor_ext.runtime.runner import SiteRunner

FIRST_STEPS, LATER_STEPS = 3, 500
ROUNDS = 20  # in which the sides take turns, since the host's speed drifts by more than they differ
CAUSES: dict[str, tuple[Any, ...]] = {  # of a wait, each with a class and its methods
    "launches": (SiteRunner, "block_mask", "forward", "backward"),
    "plans": (Kernels, "bind"),
    "checks": (Checker, "forward", "backward"),
}


class DropInBench:
    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card = job, card
        self.sites: set[str] = set()
        self.rounds_ms: list[float] = []

    def _times_waits(self, side: str) -> bool:
        return side == "sdpa_ext" and self.job.case in NEW_LENGTHS

    def _later_steps(self) -> list[dict[str, float]]:
        """Takes the job past its start, where logits grow fast and lengths are new.

        Returns each step's wait for us in ms, by its cause.
        """
        waits, watch = [], timing.Stopwatch()
        with ExitStack() as stack:
            for name, (owner, *methods) in CAUSES.items():
                stack.enter_context(mock.patch.multiple(owner, **watch.timed(name, owner, *methods)))
            for _ in range(1 if self.job.tiny else LATER_STEPS // TOKENS_A_STEP.get(self.job.case, 1)):
                timing.wall_ms(self.step)
                waits.append({name: 1e3 * seconds for name, seconds in watch.seconds.items()})
                watch.seconds.clear()
        return waits

    def prepare(self, side: str) -> Row:
        torch.manual_seed(0)
        with torch.device(self.card.device):
            self.step = JOBS[self.job.case]("inductor_ext" if side == "sdpa_ext" else "inductor", self.job.tiny)
        row: Row = {}
        waited = self.card.waited_s
        with noting_sites(row, self.sites):
            seconds = timing.wall_ms(self.step, FIRST_STEPS) * FIRST_STEPS / 1e3
            row["first_s"] = seconds - (self.card.waited_s - waited)
            if not self._times_waits(side):
                self._later_steps()
        return row

    def measure(self, side: str) -> Row:
        """One of `ROUNDS`."""
        row: Row = {}
        with noting_sites(row, self.sites):
            if not self.rounds_ms and self._times_waits(side):
                waits = sorted(self._later_steps(), key=lambda wait: sum(wait.values()))
                row |= {"longest_wait_ms": sum(waits[-1].values()), "longest_waits": waits[-20:]}
            steps = max(1, round(2.5 * self.job.window_ms / timing.wall_ms(self.step, 2)))
            self.rounds_ms.append(timing.wall_ms(self.step, steps))
        row |= {"step_ms": statistics.median(self.rounds_ms), "rounds_ms": self.rounds_ms}
        return row | {"pool_mib": timing.graph_pools_mib()}
