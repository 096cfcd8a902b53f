"""Puts the kernel families' candidates before the tuner, and chains its picks into a plan for a call."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings import backward, captured, forward, launch, library
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, add_statistics
from inductor_ext.lowerings.tuner import Tuner, is_capturing, is_tiny

QUICK = 2  # candidates of each family that are timed outside max-autotune


@dataclass
class Plan:
    name: str = ""
    steps: list[Run] = field(default_factory=list)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    # A guess made during graph capture is not kept for calls that could be timed.
    final: bool = True

    def run(self, tensors: Tensors) -> None:
        for step in self.steps:
            step(tensors)


def _hopper(call: Call, function: str) -> list[Candidate]:
    if call.capability != 90 or call.recipe.exact:
        return []
    try:
        family = importlib.import_module("inductor_ext.lowerings.hopper")
    except ImportError:  # a Triton without Gluon
        return []
    return getattr(family, function, lambda call: [])(call)


def _repaired(call: Call, fast: Candidate) -> Candidate:
    def build() -> Run:
        steps = launch.build_all([fast.build, partial(forward.build_repair, call)], call.device)
        return launch.chain([add_statistics, *steps])

    return Candidate(fast.name, build)


@dataclass
class Planner:
    library: bool
    thorough: bool
    only: str = ""  # if set, candidates' names must start with it
    tuner: Tuner = field(default_factory=Tuner)

    def _few(self, candidates: Sequence[Candidate], count: int = QUICK) -> list[Candidate]:
        allowed = [candidate for candidate in candidates if candidate.name.startswith(self.only)]
        return allowed if self.thorough else allowed[:count]

    def _others_pay(self, call: Call) -> bool:
        """Other families need extra launches, which a tiny call never earns back."""
        return bool(self.only) or not is_tiny(call)

    def _add(
        self, plan: Plan, call: Call, name: str, candidates: Sequence[Candidate], spares: Sequence[Candidate]
    ) -> Candidate:
        if not candidates:
            raise KernelBuildError(f"no {name} kernel's name starts with {self.only!r}")
        chosen, run, decision = self.tuner.pick(call, name, candidates, spares, plan.run)
        plan.steps.append(run)
        plan.final &= decision.final or not is_capturing(call.device)
        for other, ms in decision.timings.items():
            plan.candidates.append({"pass": name, "name": other, "ms": ms, "chosen": other == chosen.name})
        return chosen

    def forward(self, call: Call) -> Plan:
        portable, spares = forward.candidates(call)
        hopper, stock = [], []
        if self._others_pay(call):
            hopper = self._few([_repaired(call, fast) for fast in _hopper(call, "forward_candidates")])
            stock = self._few([_repaired(call, fast) for fast in library.candidates(call)] if self.library else [])
        plan = Plan()
        candidates = [*hopper, *self._few(portable, 1 if hopper else QUICK), *stock]
        plan.name = self._add(plan, call, "forward", candidates, [] if self.only else spares).name
        return plan

    def backward(self, call: Call) -> Plan:
        hopper = []
        if self._others_pay(call) and backward.can_repair(call):
            hopper = self._few([backward.around_fast_path(call, x) for x in _hopper(call, "backward_candidates")])
        plan = Plan()
        (queries, small_queries), (keys, small_keys) = (backward.pass_candidates(call, x) for x in ("queries", "keys"))
        if self.thorough and "triton".startswith(self.only):
            queries = [self._add(plan, call, "backward queries", queries, small_queries)]
            keys = [self._add(plan, call, "backward keys", keys, small_keys)]
            plan.steps.clear()
        join = partial(backward.joined, call)
        spares = [*map(join, small_queries or queries * 3, small_keys or keys * 3)]
        spares.append(join([*queries, *small_queries][-1], [*keys, *small_keys][-1]))
        candidates = [*hopper, *self._few([*map(join, queries, keys)], 1 if hopper else QUICK)]
        plan.name = self._add(plan, call, "backward", candidates, [] if self.only else spares).name
        for slot in call.recipe.tile_slots:
            if f"DT{slot}" in call.tensors:
                options, spares = captured.pair_candidates(call, slot)
                self._add(plan, call, f"backward t{slot}", options if self.thorough else options[:1], spares)
        plan.steps.append(captured.build_lines(call))
        return plan
