"""Puts the kernel families' candidates before the tuner, and chains its picks into a plan for a call."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any

from inductor_ext.errors import InductorExtWarning, KernelBuildError
from inductor_ext.lowerings.autotune.tuner import Tuner, is_tiny, work
from inductor_ext.lowerings.backends.library import sdpa
from inductor_ext.lowerings.backends.portable import aux_grads, backward, forward
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, backward_scratch, is_capturing
from inductor_ext.lowerings.steps import Scratch

QUICK = 2  # candidates of each family that are timed outside max-autotune
SMALL_WORK = 2**32  # multiply-adds below which the number of launches can decide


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


@cache
def _hopper_family() -> ModuleType | None:
    try:
        return importlib.import_module("inductor_ext.lowerings.backends.hopper")
    except Exception as error:  # Gluon is experimental, and its names change between releases
        message = f"inductor_ext: the Hopper kernels do not load with this Triton ({error!r}). Slower ones will run."
        warnings.warn(message, InductorExtWarning, stacklevel=1)
        return None


def _hopper(call: Call, function: str) -> list[Candidate]:
    family = _hopper_family() if call.capability == 90 and not call.analysis.exact else None
    return getattr(family, function)(call) if family else []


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

    def _line_up(
        self, fast: Sequence[Candidate], portable: Sequence[Candidate], spares: Sequence[Candidate], contested: bool
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Candidates and spares. Beside a faster family, one portable kernel is built only where it may win."""
        rivals = self._few(portable, int(contested) if fast else QUICK)
        return [*fast, *rivals], [] if self.only else [*portable[len(rivals) : 1], *spares]

    def forward(self, call: Call) -> Plan:
        portable, spares = forward.candidates(call)
        hopper, stock = [], []
        if self._others_pay(call):
            repaired = partial(forward.around_fast_path, call)
            hopper = self._few([*map(repaired, _hopper(call, "forward_candidates"))])
            stock = self._few([*map(repaired, sdpa.candidates(call))] if self.library else [])
        is_split = portable[0].name.endswith("split")
        contested = is_split or call.analysis.attention.query.head_dim <= 64 or work(call) < SMALL_WORK
        candidates, spares = self._line_up(hopper, portable, spares, contested)
        if is_split:  # the better guess where there are too few queries to fill the card
            candidates.sort(key=lambda candidate: not candidate.name.endswith("split"))
        plan = Plan()
        if not call.analysis.attention.needs_grad:  # else it is among the saved tensors
            plan.steps.append(Scratch(call.device, {"MAX": (*call.batch, call.queries)}))
        if call.analysis.score_limit:
            plan.steps.append(forward.build_screen(call))
        plan.name = self._add(plan, call, "forward", [*candidates, *stock], spares).name
        return plan

    def backward(self, call: Call) -> Plan:
        hopper, stock = [], []
        if self._others_pay(call) and backward.can_repair(call):
            fast = self._few(_hopper(call, "backward_candidates"))
            hopper = [aux_grads.around_pairs(call, x.pair_slot, backward.around_fast_path(call, x)) for x in fast]
            if self.library and (self.thorough or not hopper):
                stock = self._few([backward.around_fast_path(call, x) for x in sdpa.backward_candidates(call)])
        plan = Plan(steps=[backward_scratch(call.analysis, call.tensors)])
        (queries, small_queries), (keys, small_keys) = (backward.pass_candidates(call, x) for x in ("queries", "keys"))
        if self.thorough and "triton".startswith(self.only):
            queries = [self._add(plan, call, "backward queries", queries, small_queries)]
            keys = [self._add(plan, call, "backward keys", keys, small_keys)]
            del plan.steps[1:]
        join = partial(backward.joined, call)
        portable, spares = [*map(join, queries, keys)], [*map(join, small_queries, small_keys)]
        # The kernel for wide heads has few registers to spare for a bias or for dropout.
        has_extras = bool(call.analysis.slots("full") or call.analysis.attention.dropout)
        is_cramped = has_extras and any(x.keys_only for x in hopper)
        candidates, spares = self._line_up(hopper, portable, spares, is_cramped or work(call) < SMALL_WORK)
        chosen = self._add(plan, call, "backward", [*candidates, *stock], spares)
        plan.name = chosen.name
        for slot in call.analysis.tile_slots:
            if f"DT{slot}" in call.tensors and slot != chosen.pair_slot:
                options, spares = aux_grads.pair_candidates(call, slot)
                self._add(plan, call, f"backward t{slot}", options if self.thorough else options[:1], spares)
        if call.analysis.attention.aux:
            plan.steps.append(aux_grads.build_lines(call))
        return plan
