"""The kernels of one site: what the rest of the package calls."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from inductor_ext.ir import Attention
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.lowerings import problem
from inductor_ext.lowerings.analysis import saved_tensors
from inductor_ext.lowerings.analysis.score import ScoreAnalysis, analyse
from inductor_ext.lowerings.backends.portable import context
from inductor_ext.lowerings.backends.portable.configs import Tiling
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs
from inductor_ext.lowerings.codegen import compiler, source
from inductor_ext.lowerings.pipeline import Plan, Planner
from inductor_ext.lowerings.plans import Plans, layout, next_generation, on_device
from inductor_ext.lowerings.problem import Tensors, bucket
from inductor_ext.lowerings.steps import SPARE, Job, job_of


@dataclass
class _Shared:
    """What equal descriptions have in common."""

    planner: Planner
    plans: Plans[Plan] = field(default_factory=Plans)
    lock: threading.Lock = field(default_factory=threading.Lock)
    # By shape bucket and pass: the kernels that have run, and by bucket: how many of them came after the first.
    seen: dict[Hashable, set[str]] = field(default_factory=dict)
    changes: dict[Hashable, int] = field(default_factory=dict)


@lru_cache(maxsize=1024)
def _shared(analysis: ScoreAnalysis, library: bool, thorough: bool, only: str, deterministic: bool) -> _Shared:
    return _Shared(Planner(library, thorough, only))


def _bucket(inputs: Inputs) -> tuple[int, ...]:
    return bucket(math.prod(inputs.batch), inputs.query.shape[-2], inputs.key.shape[-2])


def _sizes(inputs: Inputs) -> tuple[int, ...]:
    return (*inputs.batch, inputs.query.size(-2), inputs.key.size(-2))


def _plan_key(inputs: Inputs, tensors: Tensors) -> Hashable:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return (inputs.query.device, deterministic, _sizes(inputs), *inputs.params, layout(tensors, inputs.aux))


class Kernels:
    """`library` lets PyTorch's fused kernels compete, `thorough` times every candidate, `deterministic` times none and
    sums in a fixed order, `exact` multiplies in float32 and takes no approximate tanh, and `only` keeps the
    candidates whose names start with it."""

    def __init__(
        self,
        attention: Attention,
        *,
        library: bool,
        thorough: bool,
        deterministic: bool = False,
        exact: bool = False,
        only: str = "",
    ) -> None:
        self.analysis, self._deterministic = analyse(attention, exact), deterministic
        self._key = (self.analysis, library, thorough, only, deterministic)
        self._latest: dict[str, Plan] = {}

    @property
    def name(self) -> str:
        """The forward kernel used last."""
        return self._latest["forward"].name if "forward" in self._latest else "triton"

    @property
    def uses_library(self) -> bool:
        return any(not plan.name.startswith(("triton", "hopper")) for plan in list(self._latest.values()))

    @property
    def candidates(self) -> list[dict[str, Any]]:
        return [dict(row) for plan in self._latest.values() for row in plan.candidates]

    def choice(self, inputs: Inputs) -> Hashable:
        """Changes with the shape bucket, and when a kernel that is new to the bucket takes over."""
        sizes = _bucket(inputs)
        return sizes, _shared(*self._key).changes.get(sizes, 0)

    def forward(self, inputs: Inputs, outputs: Outputs) -> Tensor:
        """Returns each row's largest logit, roughly and in either base, for a caller that looks for hard rows."""
        tensors = problem.forward_tensors(inputs, outputs)
        plan = self._plan_for("forward", inputs, tensors)
        if plan is None:
            problem.add_statistics(tensors)
            self._without_keys(inputs, tensors)
        else:
            on_device(plan.run, tensors, outputs.out.device)
        return tensors["MAX"]

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], gradients: Gradients, donate: bool = False) -> None:
        """With `donate` it may overwrite `saved`."""
        tensors = problem.backward_tensors(inputs, saved, gradients)
        plan = self._plan_for("backward", inputs, tensors)
        if donate:
            tensors[SPARE] = tensors["KEPT"]
        if plan is not None:
            return on_device(plan.run, tensors, gradients.out.device)
        for gradient in (gradients.query, gradients.key, gradients.value, *gradients.aux):
            if gradient is not None:
                gradient.zero_()

    def forward_job(self, inputs: Inputs, outputs: Outputs) -> Job | None:
        """What `forward` launches, if it has a plan for such a call that needs only addresses."""
        tensors = problem.forward_tensors(inputs, outputs)
        plan = self._known_plan(inputs, tensors)
        return job_of(plan.steps, tensors) if plan else None

    def backward_job(self, inputs: Inputs, saved: Sequence[Tensor], gradients: Gradients, donate: bool) -> Job | None:
        tensors = problem.backward_tensors(inputs, saved, gradients)
        plan = self._known_plan(inputs, tensors)
        return job_of(plan.steps, tensors | ({SPARE: tensors["KEPT"]} if donate else {})) if plan else None

    def _known_plan(self, inputs: Inputs, tensors: Tensors) -> Plan | None:
        return _shared(*self._key).plans.get(_plan_key(inputs, tensors))

    def _plan_for(self, direction: str, inputs: Inputs, tensors: Tensors) -> Plan | None:
        """None if there are no scores at all."""
        if 0 in _sizes(inputs):
            return None
        shared, device, key = _shared(*self._key), inputs.query.device, _plan_key(inputs, tensors)
        plan = shared.plans.get(key)
        if plan is None:
            with shared.lock, torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
                plan = self._plan(shared, direction, inputs, dict(tensors))
            if plan.final:
                shared.plans.add(key, plan)
        self._latest[direction] = plan
        return plan

    def _plan(self, shared: _Shared, direction: str, inputs: Inputs, tensors: Tensors) -> Plan:
        is_forward, planner = direction == "forward", shared.planner
        if is_forward:
            problem.add_statistics(tensors)
        else:
            problem.backward_scratch(self.analysis, tensors)(tensors)
        call = problem.make_call(
            self.analysis, inputs, tensors, thorough=planner.thorough, deterministic=self._deterministic
        )
        with compiler.building():
            plan = planner.forward(call) if is_forward else planner.backward(call)
        sizes = _bucket(inputs)
        seen = shared.seen.setdefault((sizes, direction), {plan.name})
        if plan.name not in seen:
            seen.add(plan.name)
            shared.changes[sizes] = shared.changes.get(sizes, 0) + 1
        return plan

    def _without_keys(self, inputs: Inputs, tensors: Tensors) -> None:
        """An empty sum is 0, and only a sink gives a row a logit."""
        for name in tensors.keys() & {"OUT", *saved_tensors.NAMES}:
            tensors[name].zero_()
        for name in tensors.keys() & {"LSE", "TOP"}:
            tensors[name].fill_(-math.inf)
            if self.analysis.sink is not None:
                rows = torch.arange(inputs.query.shape[-2], device=inputs.query.device)
                names = positions(inputs.batch, rows, rows[:0], inputs.params)
                tensors[name].unsqueeze(-1).copy_(evaluate(self.analysis.sink, names, inputs.aux, rows.device))

    def tiles(self, inputs: Inputs) -> tuple[dict[str, int], list[str]]:
        """Counts of empty, partial and full blocks, and a picture. Waits for the device."""
        queries, keys = inputs.query.shape[-2], inputs.key.shape[-2]
        if not (queries and keys and all(inputs.batch)):
            return {}, []
        if self.analysis.mask is not None and inputs.block_map is not None:
            return builder.describe(builder.states_of(inputs.block_map, queries, keys, self.analysis.mask.packed))
        low, high = problem.band_limits(self.analysis, inputs.params, queries, keys)
        return builder.describe(builder.band_states(low, high, queries, keys))

    def source(self) -> str:
        """The portable template's kernels for this site, at a typical tile shape. Needs no GPU."""
        attention, tiling = self.analysis.attention, Tiling(64, 64, 4, 3)
        variants = [context.Variant("forward", "whole", self.analysis, tiling)]
        if attention.needs_grad:
            shared = tuple(
                n for n in range(attention.batch_rank) if not (attention.key.spans[n] or attention.value.spans[n])
            )
            variants.append(context.Variant("backward_queries", "whole", self.analysis, tiling, targets=("DQ",)))
            variants.append(
                context.Variant("backward_keys", "whole", self.analysis, tiling, shared=shared, targets=("DK", "DV"))
            )
        kernels = map(context.kernel_of, variants)
        return "\n\n".join(source.finish(kernel.text(tuple(kernel.parameters))) for kernel in kernels)


def clear_caches() -> None:
    """Forget compiled kernels, plans and decisions in this process. The tuning cache on disk stays."""
    next_generation()
    _shared.cache_clear()
    compiler.clear()
    builder.clear()
    if hopper := sys.modules.get("inductor_ext.lowerings.backends.hopper"):
        hopper.clear_caches()
