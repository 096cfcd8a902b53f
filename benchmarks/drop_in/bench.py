"""What a job could lose by the change: speed, a steady step, a quick start, and memory under CUDA graphs."""

from __future__ import annotations

import torch

from benchmarks.drop_in.jobs import JOBS
from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, noting_sites
from benchmarks.harness.card import Card

FIRST_STEPS, LATER_STEPS = 3, 500


class DropInBench:
    def __init__(self, job: Job, card: Card) -> None:
        self.job, self.card = job, card
        self.sites: set[str] = set()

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
        row: Row = {}
        with noting_sites(row, self.sites):
            times = [timing.wall_ms(self.step) for _ in range(2 if self.job.tiny else LATER_STEPS)]
            steps = max(1, min(len(times), round(25 * self.job.window_ms / min(times))))
            row |= {"slowest_ms": max(times), "step_ms": timing.wall_ms(self.step, steps)}
        return row | {"pool_mib": timing.graph_pools_mib()}
