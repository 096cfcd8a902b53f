"""One attention workload, run as written and as each rewrite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from benchmarks.harness.attention import AttentionBench, relative_error
from benchmarks.harness.bench import Job, Row, Unsupported, compiled
from benchmarks.harness.card import Card
from benchmarks.harness.peers import SDPA_KERNELS, flash_attention_3
from benchmarks.sweep import SWEEP
from benchmarks.workloads import WORKLOADS

LONG_MASK_BYTES = 16 * 2**30  # to build a BlockMask for the longest sequence
TINY_LENGTH = 26


class WorkloadBench(AttentionBench):
    def __init__(self, job: Job, card: Card) -> None:
        torch.manual_seed(0)
        make = (WORKLOADS | SWEEP)[job.case]
        with card.memory(LONG_MASK_BYTES if job.suite == "sweep" and not job.tiny else 0):
            self.work = make(card.device, TINY_LENGTH) if job.tiny else make(card.device)
        query, key = self.work.args[:2]
        super().__init__(job, card, self.work.args, self.work.train, query.shape[:-1].numel() * key.shape[-2])
        self.grad = torch.randn_like(query)

    def _function(self, side: str) -> Callable[..., Tensor]:
        work = self.work
        if side == "eager":
            return work.plain
        if side == "fa3":
            return flash_attention_3(work.flash, self.card.device)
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

    def _facts(self, side: str) -> Row:
        return {"flops": self.work.flops}

    def _compared(self, tensor: Tensor) -> Tensor:
        return (tensor[:1, :1] if self.work.uniform else tensor).detach().double()

    @cached_property
    def _exact(self) -> Sequence[Tensor]:
        args = [self._compared(arg).requires_grad_(self.train) for arg in self.args]
        out = self.work.plain(*args)
        grads = torch.autograd.grad(out, args, self._compared(self.grad)) if self.train else ()
        return [out.detach(), *grads]

    def _errors(self, side: str) -> dict[str, float]:
        if self.work.random:
            return {}
        names = ("output", "grad_query", "grad_key", "grad_value", "grad_bias")
        pairs = zip(names, self._exact, self._results(side, self.grad))
        return {name: relative_error(self._compared(got), exact) for name, exact, got in pairs}
