"""One attention workload, run as written and as each rewrite."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import timing
from benchmarks.harness.bench import Job, Row, Unsupported, compiled, noting_sites, op_host_us
from benchmarks.harness.card import Card
from benchmarks.sweep import SWEEP
from benchmarks.workloads import WORKLOADS

SDPA_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Rough peak bytes per score, of the sides that build the score matrix.
SCORE_BYTES = {"eager": 18, "inductor": 12}
LONG_MASK_BYTES = 16 * 2**30  # to build a BlockMask for the longest sequence
TINY_LENGTH = 26


def _kernel(side: str) -> AbstractContextManager[object]:
    return sdpa_kernel(SDPA_KERNELS[side]) if side in SDPA_KERNELS else nullcontext()


class AttentionBench:
    def __init__(self, job: Job, card: Card) -> None:
        torch.manual_seed(0)
        make = (WORKLOADS | SWEEP)[job.case]
        with card.memory(LONG_MASK_BYTES if job.suite == "sweep" and not job.tiny else 0):
            self.work = make(card.device, TINY_LENGTH) if job.tiny else make(card.device)
        self.job, self.card = job, card
        self.grad = torch.randn_like(self.work.args[0])
        self.functions: dict[str, Callable[..., Tensor]] = {}
        self.sites: dict[str, set[str]] = defaultdict(set)

    def _function(self, side: str) -> Callable[..., Tensor]:
        work = self.work
        if side == "eager":
            return work.plain
        if side in SDPA_KERNELS:
            if work.sdpa is None:
                raise Unsupported("SDPA cannot express it")
            return work.sdpa
        if side.startswith("flex"):
            if (flex := work.flex) is None:
                raise Unsupported("FlexAttention has no dropout")
            if self.card.device == "cpu":
                raise Unsupported("FlexAttention has no backward on the CPU")
            return compiled(lambda *args: flex(*args), side)
        return compiled(work.plain, side)

    def _forward(self, side: str) -> Tensor:
        with torch.no_grad():
            return self.functions[side](*self.work.args)

    def _train(self, side: str) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.functions[side](*self.work.args), self.work.args, self.grad)

    def _results(self, side: str) -> Sequence[Tensor]:
        return [self._forward(side), *(self._train(side) if self.work.train else ())]

    def prepare(self, side: str) -> Row:
        query, key = self.work.args[:2]
        size = query.shape[:-1].numel() * key.shape[-2] * SCORE_BYTES.get(side, 0)
        if size > self.card.bytes:
            raise Unsupported("the scores do not fit the card")
        self.functions[side] = self._function(side)
        row: Row = {"flops": self.work.flops}
        start, waited = time.perf_counter(), self.card.waited_s
        with self.card.memory(size), _kernel(side), noting_sites(row, self.sites[side]):
            try:
                self._results(side)
            except RuntimeError as error:
                if side in SDPA_KERNELS and ("No available kernel" in str(error) or "No viable backend" in str(error)):
                    raise Unsupported("this SDPA kernel does not take it") from None
                raise
            timing.finish()
        return row | {"first_s": time.perf_counter() - start - (self.card.waited_s - waited)}

    def measure(self, side: str) -> Row:
        steps: dict[str, timing.Step] = {"fwd": lambda: self._forward(side)}
        if self.work.train:
            steps["train"] = lambda: self._train(side)
        row: Row = {}
        with _kernel(side), noting_sites(row, self.sites[side]):
            if not self.work.random:
                row["errors"] = self._errors(side)
            for name, step in steps.items():
                timing.host_ms(step, calls=1 if self.job.tiny else 2)  # repeated calls take a shorter way
                before, peak = timing.peak_mib(step)
                row[f"{name}_mib"] = peak - before
                row[f"{name}_ms"] = ms = timing.replayed_ms(step, self.job.window_ms)
                calls = 1 if self.job.tiny else max(3, min(25, round(self.job.window_ms / ms)))
                row[f"{name}_host_us"] = timing.host_ms(step, calls) * 1e3
                if side == "inductor_ext":
                    row[f"{name}_ops_us"] = op_host_us(step, calls)
        return row

    def _compared(self, tensor: Tensor) -> Tensor:
        return (tensor[:1, :1] if self.work.uniform else tensor).detach().double()

    @cached_property
    def _exact(self) -> Sequence[Tensor]:
        args = [self._compared(arg).requires_grad_(self.work.train) for arg in self.work.args]
        out = self.work.plain(*args)
        grads = torch.autograd.grad(out, args, self._compared(self.grad)) if self.work.train else ()
        return [out.detach(), *grads]

    def _errors(self, side: str) -> dict[str, float]:
        """The norm of the difference from float64, as a share of float64's norm."""
        names = ("output", "grad_query", "grad_key", "grad_value", "grad_bias")
        pairs = zip(names, self._exact, self._results(side))
        return {name: ((self._compared(got) - want).norm() / want.norm()).item() for name, want, got in pairs}
