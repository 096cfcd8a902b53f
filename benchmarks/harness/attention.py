"""How each side of a workload or a layer is compiled, checked and timed."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, Unsupported, noting_sites, op_host_us
from benchmarks.harness.card import Card
from benchmarks.harness.peers import SDPA_KERNELS, refusal_as_unsupported

# Rough peak bytes per score, of the sides that build the score matrix.
SCORE_BYTES = {"eager": 18, "inductor": 12}


def relative_error(got: Tensor, exact: Tensor) -> float:
    """The norm of the difference from float64, as a share of float64's norm."""
    return ((got.detach().double() - exact).norm() / exact.norm()).item()


def _kernel(side: str) -> AbstractContextManager[object]:
    return sdpa_kernel(SDPA_KERNELS[side]) if side in SDPA_KERNELS else nullcontext()


class AttentionBench(ABC):
    grad: Tensor  # of the output

    def __init__(self, job: Job, card: Card, args: Sequence[Tensor], train: bool, scores: int) -> None:
        self.job, self.card, self.args, self.train, self.scores = job, card, args, train, scores
        self.functions: dict[str, Callable[..., Tensor]] = {}
        self.trained: set[str] = set()  # the sides whose backward ran
        self.sites: dict[str, set[str]] = defaultdict(set)

    @abstractmethod
    def _function(self, side: str) -> Callable[..., Tensor]:
        """The side's function of `args`. Raises Unsupported if it has none."""

    @abstractmethod
    def _facts(self, side: str) -> Row:
        """What the side's row holds besides measurements."""

    @abstractmethod
    def _errors(self, side: str) -> dict[str, float]:
        """The relative error of the output, and of each gradient that the side has."""

    def _forward(self, side: str) -> Tensor:
        with torch.no_grad():
            return self.functions[side](*self.args)

    def _train(self, side: str, grad: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.functions[side](*self.args), self.args, grad)

    def _results(self, side: str, grad: Tensor) -> Sequence[Tensor]:
        return [self._forward(side), *(self._train(side, grad) if side in self.trained else ())]

    def _first_calls(self, side: str) -> None:
        with refusal_as_unsupported(side):
            self._forward(side)
        if self.train and side != "fa3":
            # A kernel that refuses the backward is still a peer forward.
            with suppress(Unsupported), refusal_as_unsupported(side):
                self._train(side, self.grad)
                self.trained.add(side)

    def prepare(self, side: str) -> Row:
        size = self.scores * SCORE_BYTES.get(side, 0)
        if size > self.card.bytes:
            raise Unsupported("the scores do not fit the card")
        self.functions[side] = self._function(side)
        row = self._facts(side)
        start, waited = time.perf_counter(), self.card.waited_s
        with self.card.memory(size), _kernel(side), noting_sites(row, self.sites[side]):
            self._first_calls(side)
            timing.finish()
        return row | {"first_s": time.perf_counter() - start - (self.card.waited_s - waited)}

    def measure(self, side: str) -> Row:
        steps: dict[str, timing.Step] = {"fwd": lambda: self._forward(side)}
        if side in self.trained:
            steps["train"] = lambda: self._train(side, self.grad)
        row: Row = {}
        with _kernel(side), noting_sites(row, self.sites[side]):
            if errors := self._errors(side):
                row["errors"] = errors
            for name, step in steps.items():
                timing.host_ms(step, calls=1 if self.job.tiny else 2)  # repeated calls take a shorter way
                before, peak = timing.peak_mib(step)
                row[f"{name}_mib"] = peak - before
                row[f"{name}_ms"] = ms = timing.replayed_ms(step, self.job.window_ms)
                calls = 1 if self.job.tiny else max(3, min(25, round(self.job.window_ms / ms)))
                row[f"{name}_host_us"] = timing.host_ms(step, calls) * 1e3
                if side == "inductor_ext":
                    row[f"{name}_ops_us"] = op_host_us(step, calls)
            if self.job.profile:
                row |= {f"{name}_kernels_us": timing.kernels_us(step) for name, step in steps.items()}
        return row
