"""The kernel for dK and dV at head sizes above 128, which leaves dQ to the portable kernel."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch

from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.hopper.kernel import Stages
from inductor_ext.lowerings.backends.hopper.over_keys import OverKeys
from inductor_ext.lowerings.backends.hopper.tiles import SharedBuffer, key_chunks, padded_width
from inductor_ext.lowerings.backends.portable import backward as portable
from inductor_ext.lowerings.codegen.mods import LoopCode
from inductor_ext.lowerings.codegen.module import Config
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem


class DkDvKernel(OverKeys):
    function, keys = "backward_dkdv", 64

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, 2, 64, aux_readers=1)
        self.map_operands(*(padded_width(problem.tensors[name].shape[-1]) for name in "KV"))
        self.dp, self.ds = (
            SharedBuffer(torch.float32, (64, 64), 64),
            SharedBuffer(problem.tensors["Q"].dtype, (64, 64), 64),
        )
        self.fit(("aux", "step"))
        self.divide_work(waves=1)

    def shared_bytes(self, stages: Stages) -> int:
        return self.operand_bytes(stages) + self.dp.bytes + self.ds.bytes

    def describe(self) -> tuple[LoopCode, Config, Mapping[str, object]]:
        (code, config, tensors), attention = self.describe_shared(), self.analysis.attention
        config |= {"key_dim": attention.key.head_dim, "value_dim": attention.value.head_dim}
        config["chunks"] = key_chunks(attention.key.head_dim)
        config |= {"releases_do_apart": True, "dp": self.dp.config, "ds": self.ds.config}
        if not self.accumulates:
            tensors |= {name.lower(): self.stored_rows(name) for name in self.wanted}
        return code, config, tensors


def plan_backward(problem: Problem) -> LaunchPlan:
    kernel, queries = DkDvKernel(problem), portable.plan_queries(problem, portable.pass_tilings(problem, "queries")[0])
    fixup = portable.plan_fixup(problem, ["keys"], clamps=kernel.clamps)
    return queries + kernel.plan_counter() + kernel.plan() + fixup


def choices(problem: Problem) -> list[Choice]:
    # This kernel has few registers to spare for a bias or for dropout.
    contested = bool(problem.analysis.slots("full") or problem.attention.dropout)
    return [Choice("hopper 64x64 keys", partial(plan_backward, problem), Kind.NATIVE, contested=contested)]
