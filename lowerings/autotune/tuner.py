"""Picks among choices by timing them on the call's own tensors and block mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inductor_ext import progress
from inductor_ext.compat.torch import idle_card
from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings.autotune import cache
from inductor_ext.lowerings.autotune.cache import Timings
from inductor_ext.lowerings.backends.base import Choice
from inductor_ext.lowerings.block_mask import summary
from inductor_ext.lowerings.call import Call
from inductor_ext.lowerings.codegen.compiler import in_parallel
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem

# The card idles this long before each timing, so that the host gets ahead and its launches are not in it.
LEAD_CYCLES = 300_000


@dataclass(frozen=True)
class Trial:
    """A real call. Choices are timed on its tensors, and write to its results."""

    call: Call
    tensors: Sequence[Tensor]

    def timed_part(self, compiled: CompiledPlan, first: int) -> Callable[[], None]:
        """Runs the whole plan once, and returns what repeats its nodes from `first` on."""
        bound, tensors = BoundPlan(compiled, self.call, len(self.tensors)), [*self.tensors]
        bound(tensors)
        addresses = [tensor.data_ptr() for tensor in tensors]

        def run() -> None:
            for start in bound.starts[first:]:
                start(tensors, addresses)

        return run


def can_time(problem: Problem) -> bool:
    """Not in deterministic mode either: kernels differ in their last bits, and timings between runs."""
    device = problem.device
    takes_guess = problem.options.deterministic or problem.is_general or device.is_capturing()
    return device.is_card and not (takes_guess or problem.is_tiny)


def measure(runs: Mapping[str, Callable[[], None]], device: torch.device, budget_ms: float = 20.0) -> dict[str, float]:
    """Milliseconds from a cold L2 cache. Choices take turns, so that clock drift is shared.

    It is the lower quartile, since a busy host or another process on the card only ever adds time.
    """
    flush, lead = torch.empty(2**24, dtype=torch.float32, device=device), LEAD_CYCLES

    def timed(run: Callable[[], None]) -> tuple[Any, Any]:
        nonlocal lead
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        idle_card(lead)
        flush.zero_()
        start.record()
        run()
        end.record()
        if start.query():  # the card may have waited for a launch
            lead = min(2 * lead, 16 * LEAD_CYCLES)
        return start, end

    def rounds(count: int) -> dict[str, float]:
        events = [{name: timed(run) for name, run in runs.items()} for _ in range(count)]
        torch.cuda.current_stream().synchronize()
        times = {name: sorted(start.elapsed_time(end) for start, end in (x[name] for x in events)) for name in runs}
        return {name: each[count // 4] for name, each in times.items()}

    first = rounds(1)
    quickest = max(min(first.values()), 1e-3)
    return first if quickest > 5 * budget_ms else rounds(max(3, min(25, round(budget_ms / quickest))))


@dataclass
class Decision:
    chosen: str
    timings: Timings
    is_final: bool  # False for a guess made while nothing could be timed

    def rank(self, choice: Choice) -> tuple[bool, float]:
        """The chosen one first, and then the faster ones."""
        return choice.name != self.chosen, self.timings.get(choice.name) or math.inf


def _compile(problem: Problem, before: LaunchPlan, choice: Choice) -> CompiledPlan:
    return CompiledPlan(before + choice.plan, problem.device)


def _compile_all(
    problem: Problem, part: str, choices: Sequence[Choice], before: LaunchPlan
) -> list[CompiledPlan | Exception]:
    with progress.task(f"building candidates to tune the {part}", len(choices)) as task:

        def counted(choice: Choice) -> CompiledPlan:
            try:
                return _compile(problem, before, choice)
            finally:
                task.advance()

        return in_parallel([partial(counted, choice) for choice in choices], problem.device)


class Tuner:
    """The decisions for one description, by part and shape bucket."""

    def __init__(self) -> None:
        self.decisions: dict[Hashable, Decision] = {}

    def pick(
        self,
        problem: Problem,
        trial: Trial,
        part: str,
        choices: Sequence[Choice],
        fallbacks: Sequence[Choice] = (),
        before: LaunchPlan = LaunchPlan(),  # noqa: B008 (it is frozen)
    ) -> tuple[Choice, Decision]:
        """The fastest choice that builds, or else the first such fallback. `before` fills in what they read."""
        if not choices:
            raise KernelBuildError(f"the {problem.options.backend} backend has no {part} kernel for this call")
        names = tuple(choice.name for choice in choices)
        key = (part, problem.device, problem.bucket, problem.is_general, names)
        decision = self.decisions.get(key)
        if (decision is None or not decision.is_final) and len(choices) > 1 and can_time(problem):
            decision = _tune(problem, trial, part, choices, before)
        elif decision is None:
            decision = Decision(names[0], dict.fromkeys(names), is_final=len(names) == 1)
        failure = None
        for choice in sorted([*choices, *fallbacks], key=decision.rank):
            try:
                _compile(problem, LaunchPlan(), choice)
            except Exception as error:
                failure = error
                continue
            decision.chosen = choice.name
            decision.timings.setdefault(choice.name, None)
            self.decisions[key] = decision
            return choice, decision
        raise KernelBuildError(f"no {part} kernel could be built: {failure}") from failure


def _cache_key(problem: Problem, trial: Trial, part: str, names: list[str]) -> str:
    import triton

    density = summary.density(summary.states_of(problem.analysis, trial.call, trial.tensors))
    versions = f"torch {torch.__version__}, triton {triton.__version__}, sources {cache.sources_digest()}"
    subject = f"{part} of {problem.analysis.digest} on {problem.device.name}"
    return f"{subject}; {problem.bucket}; density {density}; {names}; {versions}"


def _tune(problem: Problem, trial: Trial, part: str, choices: Sequence[Choice], before: LaunchPlan) -> Decision:
    names = [choice.name for choice in choices]
    key, untimed = _cache_key(problem, trial, part, names), dict.fromkeys(names)
    timings = cache.read(key)
    if timings is None:
        runs, all_ran = {}, True
        for name, built in zip(names, _compile_all(problem, part, choices, before), strict=True):
            try:
                if not isinstance(built, Exception):
                    runs[name] = trial.timed_part(built, len(before.nodes))
            except RuntimeError:  # a library may refuse the call, or the workspace may not fit the memory
                all_ran = False
        if not runs:
            return Decision(names[0], untimed, is_final=True)
        try:
            with progress.task(f"timing {len(runs)} candidates"):
                timings = {**untimed, **measure(runs, trial.call.device)}
        except torch.OutOfMemoryError:
            return Decision(next(iter(runs)), untimed, is_final=True)
        if all_ran:  # a failure at run time may not recur
            cache.write(key, timings)
    return Decision(min(timings, key=lambda name: timings[name] or math.inf), timings, is_final=True)
