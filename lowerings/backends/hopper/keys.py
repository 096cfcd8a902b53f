"""The kernel for dK and dV at head sizes above 128, which leaves dQ to the portable template."""

from __future__ import annotations

from functools import partial

import torch

from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.hopper.kernel import Stages
from inductor_ext.lowerings.backends.hopper.over_keys import OverKeys
from inductor_ext.lowerings.backends.hopper.tiles import Block, padded_width
from inductor_ext.lowerings.backends.portable import backward as portable
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem


class KeysKernel(OverKeys):
    template, keys = "keys", 64

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, 2, 64, readers=1)
        self.describe(*(padded_width(problem.tensors[name].shape[-1]) for name in "KV"))
        self.products, self.slopes = Block(torch.float32, (64, 64), 64), Block(problem.tensors["Q"].dtype, (64, 64), 64)
        self.fit(("fetch", "step"))
        for name in self.divide_work(waves=1):
            self.store_directly(name)

    def shared_bytes(self, stages: Stages) -> int:
        return self.operand_bytes(stages) + self.products.bytes + self.slopes.bytes


def plan_backward(problem: Problem) -> LaunchPlan:
    kernel, queries = KeysKernel(problem), portable.plan_queries(problem, portable.pass_tilings(problem, "queries")[0])
    return queries + kernel.plan_counter() + kernel.plan() + portable.plan_fixup(problem, ["keys"])


def choices(problem: Problem) -> list[Choice]:
    # This kernel has few registers to spare for a bias or for dropout.
    contested = bool(problem.analysis.slots("full") or problem.attention.dropout)
    return [Choice("hopper 64x64 keys", partial(plan_backward, problem), Kind.NATIVE, contested=contested)]
