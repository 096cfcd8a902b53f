"""The kernels of one site: what the rest of the package calls."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from torch import Tensor

from inductor_ext import progress
from inductor_ext.ir import Attention
from inductor_ext.ir.index import FEW_QUERIES
from inductor_ext.lowerings import caches
from inductor_ext.lowerings.analysis.score import ScoreAnalysis, analyse
from inductor_ext.lowerings.analysis.support import past_limit
from inductor_ext.lowerings.autotune.ahead import Forecast
from inductor_ext.lowerings.autotune.tuner import Trial, Tuner
from inductor_ext.lowerings.backends.portable.configs import least_shared_memory
from inductor_ext.lowerings.backends.portable.launches import typical_source
from inductor_ext.lowerings.block_mask import builder, summary
from inductor_ext.lowerings.call import Call
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.device import device_of
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.pipeline import Lowering, lower
from inductor_ext.lowerings.problem import Direction, Options, Problem
from inductor_ext.lowerings.shapes import bucket

MAX_PLANS = 128  # for one pass and signature, since a call may try each
# Loading and timing a new plan's kernels holds up a step. Where calls can borrow one, a pass gets one in this many.
SECONDS_BETWEEN_PLANS = 300.0
SECONDS_BETWEEN_LOOKS = 1.0  # at builds that run in the background
BORROWED_WORKSPACE = 2  # times the bytes of a call's tensors, which a plan may take past its limits
# What sites are held to where they are only matched, and there is no card.
ASSUMED_CARD, ASSUMED_SHARED_MEMORY = "NVIDIA H100 (sm_90)", 227 * 1024


_Planned = tuple[CompiledPlan, Lowering]


@dataclass
class _Shared:
    """What equal descriptions have in common."""

    tuner: Tuner = field(default_factory=Tuner)
    # By pass and signature: the latest plans.
    plans: caches.BoundedCache[list[_Planned]] = field(default_factory=caches.BoundedCache)
    planned_at: dict[Direction, float] = field(default_factory=dict)
    builds: dict[Direction, list[Future[None]]] = field(default_factory=dict)  # for the next plan
    foreseen: set[Hashable] = field(default_factory=set)  # the calls that were built ahead
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=1024)
def _shared(analysis: ScoreAnalysis, options: Options) -> _Shared:
    return _Shared()


def _bucket_of(call: Call) -> tuple[int, ...]:
    return bucket(math.prod(call.batch), call.seqlen_q, call.seqlen_k)


def _nearest(known: Sequence[_Planned], call: Call, own: tuple[int, ...], ignores_limits: bool) -> _Planned | None:
    """The plan to borrow. Few queries fill the card only with their own batch's splits."""
    near = [each for each in known if call.seqlen_q > FEW_QUERIES or each[1].bucket[0] == own[0]]
    usable = [each for each in near if each[0].is_within_limits(call)]
    if ignores_limits and not usable:
        room = BORROWED_WORKSPACE * sum(view.stored_bytes for view in call.views.values())
        usable = [each for each in near if each[0].is_right_for(call) and each[0].workspace_bytes(call) <= room]
    return min(usable, key=lambda each: math.dist(each[1].bucket, own), default=None)


class Kernels:
    """`fp32_matmul` multiplies in float32 and takes no approximate tanh."""

    def __init__(self, attention: Attention, options: Options, fp32_matmul: bool = False) -> None:
        self.analysis, self.options = analyse(attention, fp32_matmul), options
        self.identity: Hashable = self.analysis, options

    def _options_now(self) -> Options:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return replace(self.options, deterministic=True) if is_deterministic else self.options

    def _problem(self, direction: Direction, call: Call) -> Problem:
        return Problem(self.analysis, direction, call, device_of(call.device), self._options_now())

    def build_ahead(self, direction: Direction, call: Call) -> None:
        """Starts the builds that `bind` will need, unless an equal site has."""
        shared = _shared(self.analysis, self._options_now())
        if (key := (direction, call.signature, _bucket_of(call))) not in shared.foreseen:
            shared.foreseen.add(key)
            self._start_builds(direction, call)

    def _start_builds(self, direction: Direction, call: Call) -> list[Future[None]]:
        if not compiler.can_build_ahead(device := device_of(call.device)):
            return []
        try:
            plan = lower(self._problem(direction, call), forecast := Forecast(), Trial(call, ())).plan
        except Exception:  # the tuner drops such a choice, or reports the error
            return []
        return compiler.build_ahead([*forecast.plans, plan], device)

    def _borrowed(
        self, shared: _Shared, known: Sequence[_Planned], direction: Direction, call: Call
    ) -> _Planned | None:
        """None once it is time for the call's own plan, and that needs no build or cannot have it in the background."""
        own, now = _bucket_of(call), time.monotonic()
        if (found := _nearest(known, call, own, ignores_limits=not self._options_now().deterministic)) is None:
            return None
        until = shared.planned_at[direction] + SECONDS_BETWEEN_PLANS
        if now >= until or not found[0].is_within_limits(call):
            builds = [each for each in shared.builds.get(direction, ()) if not each.done()]
            shared.builds[direction] = builds or self._start_builds(direction, call)
            if not shared.builds[direction]:
                return None
            until = now + SECONDS_BETWEEN_LOOKS
        return found[0], replace(found[1], bucket=own, borrowed_until=until)

    def bind(
        self, direction: Direction, call: Call, tensors: Sequence[Tensor], may_borrow: bool = False
    ) -> tuple[BoundPlan, Lowering]:
        """Plans only if no earlier plan serves the call, or can be borrowed. Tuning may write to its results."""
        shared, key = _shared(self.analysis, self._options_now()), (direction, call.signature)
        with shared.lock:
            known = shared.plans.get(key) or []
            found = next((each for each in known if each[0].serves(call)), None)
            if found is None and may_borrow and known:
                found = self._borrowed(shared, known, direction, call)
            if found is None:
                problem = self._problem(direction, call)
                doing = f"making the {direction} kernels for {call.seqlen_q} x {call.seqlen_k}"
                with progress.task(doing), compiler.building():
                    lowering = lower(problem, shared.tuner, Trial(call, tensors))
                    found = CompiledPlan(lowering.plan, problem.device), lowering
                if lowering.is_final:
                    shared.plans.add(key, [found, *known][:MAX_PLANS])
                    shared.planned_at[direction] = time.monotonic()
        compiled, lowering = found
        return BoundPlan(compiled, call, len(tensors)), lowering

    def tiles(self, call: Call, tensors: Sequence[Tensor]) -> tuple[dict[str, int], list[str]]:
        """Counts of empty, partial and full blocks, and a picture. Waits for the device."""
        if 0 in (*call.batch, call.seqlen_q, call.seqlen_k):
            return {}, []
        with_mask = analyse(replace(self.analysis.attention, computes_all_blocks=False), self.analysis.fp32_matmul)
        return summary.describe(summary.states_of(with_mask, call, tensors))

    def source(self) -> str:
        return typical_source(self.analysis)


def unsupported(attention: Attention, device: torch.device | None) -> str | None:
    """Why the site can have no kernels, if so. Without a device, the assumed card's limits count."""
    if (limit := past_limit(attention, device)) is not None:
        return limit
    if device is not None and device.type == "cuda" and not torch.cuda.is_available():  # the tensors are fake
        return None
    needs = least_shared_memory(analyse(attention))
    has = ASSUMED_SHARED_MEMORY if device is None else device_of(device).shared_memory
    if needs > has:
        return f"its smallest tiles take {needs // 1024} KiB of shared memory, and the card has {has // 1024}"
    return None


def clear_caches() -> None:
    """Forget compiled kernels, plans and decisions in this process. The tuning cache on disk stays."""
    _shared.cache_clear()
    caches.clear_all()
    compiler.clear()
    builder.forget_failures()
