"""What a job could lose by the change: speed, a steady step, a quick start, and memory under CUDA graphs."""

from __future__ import annotations

import statistics

import torch

from benchmarks.drop_in.jobs import JOBS, NEW_LENGTHS
from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, noting_sites
from benchmarks.harness.card import Card

FIRST_STEPS, LATER_STEPS = 3, 500
ROUNDS = 10  # in which the sides take turns, since the host's speed drifts by more than they differ


class DropInBench:
    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card = job, card
        self.sites: set[str] = set()
        self.alone_ms: list[float] = []
        self.rounds_ms: list[float] = []

    def prepare(self, side: str) -> Row:
        torch.manual_seed(0)
        with torch.device(self.card.device):
            self.step = JOBS[self.job.case]("inductor_ext" if side == "sdpa_ext" else "inductor", self.job.tiny)
        row: Row = {}
        waited = self.card.waited_s
        with noting_sites(row, self.sites):
            seconds = timing.wall_ms(self.step, FIRST_STEPS) * FIRST_STEPS / 1e3
        return row | {"first_s": seconds - (self.card.waited_s - waited)}

    def measure(self, side: str) -> Row:
        """One of `ROUNDS`. Steps are first timed one by one, as a stall would show, and then in a row."""
        row: Row = {}
        alone = LATER_STEPS // ROUNDS if self.job.case in NEW_LENGTHS else 5
        with noting_sites(row, self.sites):
            times = [timing.wall_ms(self.step) for _ in range(1 if self.job.tiny else alone)]
            in_a_row = max(1, round(5 * self.job.window_ms / min(times)))
            self.alone_ms += times
            self.rounds_ms.append(timing.wall_ms(self.step, in_a_row))
        row |= {"slowest_ms": max(self.alone_ms), "usual_ms": statistics.median(self.alone_ms)}
        row |= {"step_ms": statistics.median(self.rounds_ms), "rounds_ms": self.rounds_ms}
        return row | {"pool_mib": timing.graph_pools_mib()}
