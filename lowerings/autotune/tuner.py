"""Chooses among candidates by timing them on the call's own tensors and block map."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings.autotune import cache
from inductor_ext.lowerings.autotune.cache import Timings
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Candidate, Run, Tensors, bucket, is_capturing

# Below this many multiply-adds or bytes a call is over in microseconds, whichever kernel runs it.
TINY_WORK, TINY_BYTES = 2**30, 2**25
PROGRESS_AFTER = 5.0  # seconds
# The card idles this long before each timing, so that the host gets ahead and its launches are not in it.
LEAD_CYCLES = 300_000


def work(call: Call) -> int:
    """Multiply-adds of the scores."""
    return call.positions * call.queries * call.keys * call.analysis.attention.query.head_dim


def is_tiny(call: Call) -> bool:
    return work(call) < TINY_WORK and 2 * call.tensors["K"].numel() * call.tensors["K"].element_size() < TINY_BYTES


def can_time(call: Call) -> bool:
    """Not under deterministic algorithms either: kernels differ in their last bits, and timings between runs."""
    is_real = call.capability != 0 and call.device.type == "cuda"
    return is_real and not (call.deterministic or is_capturing(call.device) or is_tiny(call))


def density(call: Call) -> tuple[int, int]:
    """The shares of live and of partial blocks, in quarters. Waits for the device."""
    if call.analysis.mask:
        states = builder.states_of(call.tensors["MAP"], call.queries, call.keys, call.analysis.mask.packed).cpu()
    else:
        states = builder.band_states(call.scalars["LOW"], call.scalars["HIGH"], call.queries, call.keys)
    live, partial = int((states > 0).sum()), int((states == 1).sum())
    return math.ceil(4 * live / states.numel()), math.ceil(4 * partial / max(live, 1))


def measure(runs: Mapping[str, Run], tensors: Tensors, budget_ms: float = 20.0) -> dict[str, float]:
    """Milliseconds from a cold L2 cache. Candidates take turns, so that clock drift is shared.

    It is the lower quartile, since a busy host or another process on the card only ever adds time.
    """
    flush, lead = torch.empty(2**24, dtype=torch.float32, device=tensors["Q"].device), LEAD_CYCLES

    def timed(run: Run) -> tuple[Any, Any]:
        nonlocal lead
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(lead)
        flush.zero_()
        start.record()
        run(dict(tensors))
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


def _launches(run: Run, tensors: Tensors) -> bool:
    """Whether a candidate runs at all. A library may refuse the call, or scratch may not fit the memory."""
    try:
        run(dict(tensors))
    except RuntimeError:
        return False
    return True


@dataclass
class Decision:
    chosen: str
    timings: Timings
    final: bool  # False for a guess made while nothing could be timed


class _Progress:
    def __init__(self, label: str, total: int) -> None:
        self.label, self.total, self.done, self.start = label, total, 0, time.monotonic()

    def counted(self, build: Callable[[], Run]) -> Callable[[], Run]:
        def job() -> Run:
            try:
                return build()
            finally:
                self.done += 1
                if self.total > 2 and (seconds := time.monotonic() - self.start) > PROGRESS_AFTER:
                    message = f"inductor_ext: tuning {self.label}: {self.done}/{self.total} built, {seconds:.0f} s"
                    print(message, file=sys.stderr, flush=True)

        return job


class Tuner:
    """The decisions of one description, by pass and shape bucket."""

    def __init__(self) -> None:
        self.decisions: dict[Hashable, Decision] = {}

    def pick(
        self,
        call: Call,
        name: str,
        candidates: Sequence[Candidate],
        spares: Sequence[Candidate] = (),
        before: Run | None = None,
    ) -> tuple[Candidate, Run, Decision]:
        """`before` fills in what the pass reads; it is run only if there is something to time."""
        names = tuple(candidate.name for candidate in candidates)
        key = (name, call.device, bucket(call.positions, call.queries, call.keys), call.deterministic, names)
        decision = self.decisions.get(key)
        if (decision is None or not decision.final) and len(candidates) > 1 and can_time(call):
            decision = self._tune(call, name, candidates, before)
        elif decision is None:
            decision = Decision(names[0], dict.fromkeys(names), final=len(names) == 1)
        errors = []
        for candidate in sorted([*candidates, *spares], key=lambda candidate: candidate.name != decision.chosen):
            run = compiler.in_parallel([candidate.build], call.device)[0]
            if not isinstance(run, Exception):
                decision.chosen = candidate.name
                decision.timings.setdefault(candidate.name, None)
                self.decisions[key] = decision
                return candidate, run, decision
            errors.append(run)
        raise KernelBuildError(f"no {name} kernel could be built: {errors[-1]}") from errors[-1]

    def _tune(self, call: Call, name: str, candidates: Sequence[Candidate], before: Run | None) -> Decision:
        import triton

        names = [candidate.name for candidate in candidates]
        sizes = bucket(call.positions, call.queries, call.keys)
        versions = f"torch {torch.__version__}, triton {triton.__version__}, sources {cache.sources_digest()}"
        key = f"{name} of {call.analysis.digest} on {call.card.name}; {sizes}; density {density(call)}; "
        key += f"{names}; {versions}"
        timings = cache.read(key)
        if timings is None:
            progress = _Progress(f"the {name} at {call.queries} x {call.keys}", len(candidates))
            built = compiler.in_parallel([progress.counted(candidate.build) for candidate in candidates], call.device)
            runs = {name: run for name, run in zip(names, built, strict=True) if not isinstance(run, Exception)}
            if runs and before:
                before(call.tensors)
            working = {name: run for name, run in runs.items() if _launches(run, call.tensors)}
            if not working:
                return Decision(names[0], dict.fromkeys(names), final=True)
            try:
                timings = {**dict.fromkeys(names), **measure(working, call.tensors)}
            except torch.OutOfMemoryError:
                return Decision(next(iter(working)), dict.fromkeys(names), final=True)
            if len(working) == len(runs):  # a failure at run time may not recur
                cache.write(key, timings)
        return Decision(min(timings, key=lambda name: timings[name] or math.inf), timings, final=True)
