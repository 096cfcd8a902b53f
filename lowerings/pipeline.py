"""The lowering's passes: from a problem to its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inductor_ext.ir import Expr
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.lowerings.autotune.tuner import Trial, Tuner
from inductor_ext.lowerings.backends.base import Choice, Kind, backends
from inductor_ext.lowerings.backends.portable import aux_grads, backward, forward
from inductor_ext.lowerings.backends.portable.backend import BACKEND as PORTABLE
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from inductor_ext.lowerings.problem import Problem

QUICK = 2  # choices of each backend that are timed outside max-autotune
SMALL_WORK = 2**32  # multiply-adds below which the number of launches can decide


@dataclass(frozen=True)
class Timing:
    """One choice that the tuner saw."""

    part: str  # "forward", "backward", or a part of the backward
    name: str
    ms: float | None
    chosen: bool


@dataclass
class Lowering:
    """A problem's plan, and how it came about."""

    bucket: tuple[int, ...] = ()  # of the shapes that it is for
    plan: LaunchPlan = field(default_factory=LaunchPlan)
    kernel: str = "triton"  # the name of the choice that runs the pass
    uses_library: bool = False
    timings: list[Timing] = field(default_factory=list)
    is_final: bool = True  # a guess made while a CUDA graph is captured is not kept for calls that could be timed


def lower(problem: Problem, tuner: Tuner, trial: Trial) -> Lowering:
    """`trial` is a call on which choices can be timed."""
    passes = _Passes(problem, tuner, trial)
    if problem.is_empty:
        passes.add(_plan_without_scores(problem))
    elif problem.direction == "forward":
        passes.add(forward.plan_score_bound(problem))
        passes.choose_kernel(PORTABLE.choices(problem))
    else:
        chosen = passes.choose_kernel(passes.portable_backwards())
        passes.choose_bias_kernels(done=chosen.dbias_slot)
        passes.add(aux_grads.plan_lines(problem))
    passes.lowering.plan = problem.finish(passes.lowering.plan)
    return passes.lowering


class _Passes:
    def __init__(self, problem: Problem, tuner: Tuner, trial: Trial) -> None:
        self.problem, self.options, self.tuner, self.trial = problem, problem.options, tuner, trial
        self.lowering = Lowering(problem.bucket)

    def add(self, plan: LaunchPlan) -> None:
        self.lowering.plan += plan

    def _few(self, choices: Sequence[Choice], count: int = QUICK) -> list[Choice]:
        return list(choices if self.options.max_autotune else choices[:count])

    def _pick(self, part: str, choices: Sequence[Choice], fallbacks: Sequence[Choice], before: LaunchPlan) -> Choice:
        chosen, decision = self.tuner.pick(self.problem, self.trial, part, choices, fallbacks, before)
        self.lowering.is_final &= decision.is_final or not self.problem.device.is_capturing()
        self.lowering.timings += [Timing(part, name, ms, name == chosen.name) for name, ms in decision.timings.items()]
        return chosen

    def _offered(self, kind: Kind) -> list[Choice]:
        """The choices of the backends of one kind. Their extra launches never pay on a tiny call."""
        found = []
        for backend in backends():
            if backend.kind is kind and self.options.backend in (None, backend.name):
                is_tiny = self.options.backend is None and self.problem.is_tiny
                if not (is_tiny or backend.unsupported(self.problem)):
                    found += self._few(backend.choices(self.problem))
        return found

    def _line_up(self, portable: Sequence[Choice]) -> list[Choice]:
        """Best guess first. Beside a native backend, little else is built: it nearly always wins."""
        problem, options, native = self.problem, self.options, self._offered(Kind.NATIVE)
        libraries_compete = problem.direction == "forward" or options.max_autotune or not native
        libraries = self._offered(Kind.LIBRARY) if options.library and libraries_compete else []
        if options.backend not in (None, PORTABLE.name):
            return [*native, *libraries]
        is_contested = portable[0].split_kv or problem.work < SMALL_WORK or any(each.contested for each in native)
        ours = [*native, *self._few(portable, int(is_contested) if native else QUICK)]
        if portable[0].split_kv:  # the better guess where there are too few queries to fill the card
            ours.sort(key=lambda choice: not choice.split_kv)
        return [*ours, *libraries]

    def choose_kernel(self, portable: Sequence[Choice]) -> Choice:
        problem, choices = self.problem, self._line_up(portable)
        fallbacks = [] if self.options.backend else [portable[0], *PORTABLE.choices(problem, fallbacks=True)]
        chosen = self._pick(problem.direction, choices, fallbacks, self.lowering.plan)
        self.lowering.kernel, self.lowering.uses_library = chosen.name, chosen.kind is Kind.LIBRARY
        self.add(chosen.plan)
        return chosen

    def portable_backwards(self) -> list[Choice]:
        """Under max-autotune the two passes are tuned apart, which leaves one choice."""
        problem = self.problem
        if not self.options.max_autotune or self.options.backend not in (None, PORTABLE.name):
            return PORTABLE.choices(problem)
        best, before = [], LaunchPlan()
        for name in backward.PASSES:
            choices, fallbacks = (
                {backward.one_pass(problem, name, each): each for each in backward.pass_tilings(problem, name, smaller)}
                for smaller in (False, True)
            )
            chosen = self._pick(f"backward {name}", [*choices], [*fallbacks], before)
            best.append((choices | fallbacks)[chosen])
            before += chosen.plan
        return [backward.both_passes(problem, *best)]

    def choose_bias_kernels(self, done: int | None) -> None:
        """One for each learned tensor that varies with both the query and the key."""
        problem = self.problem
        for slot in problem.analysis.tile_slots:
            if f"DT{slot}" in problem.tensors and slot != done:
                choices, fallbacks = (aux_grads.dbias_choices(problem, slot, smaller) for smaller in (False, True))
                self.add(self._pick(f"backward t{slot}", self._few(choices, 1), fallbacks, self.lowering.plan).plan)


def fill_without_scores(
    zeros: Sequence[Tensor],
    statistics: Sequence[Tensor],
    aux: Sequence[Tensor],
    params: Sequence[int],
    sink: Expr | None,
) -> None:
    """An empty sum is 0, and only a sink gives a row a logit."""
    for tensor in zeros:
        tensor.zero_()
    for tensor in statistics:
        tensor.fill_(-math.inf)
        if sink is not None:
            rows = torch.arange(tensor.shape[-1], device=tensor.device)
            names = positions(tensor.shape[:-1], rows, rows[:0], params)
            tensor.unsqueeze(-1).copy_(evaluate(sink, names, aux, rows.device))


def _plan_without_scores(problem: Problem) -> LaunchPlan:
    def given(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in problem.tensors)

    if problem.direction == "forward":
        results = {"zeros": given("OUT", "OUT32", "MAX", "SUM"), "statistics": given("LSE", "TOP")}
    else:
        results = {"zeros": given("DQ", "DK", "DV", *(f"D{name}" for name in problem.aux_names)), "statistics": ()}
    sizes, constants = {"params": problem.params}, {"sink": problem.analysis.sink}
    return LaunchPlan((AtenCall(fill_without_scores, {**results, "aux": problem.aux_names}, sizes, constants),))
