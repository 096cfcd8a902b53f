"""Watches the script run: keeps one real call of each site, and times its steps, first ours and then stock's."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from inductor_ext import backend, progress
from inductor_ext.cli.bench.meters import cards_in_use, now_ms
from inductor_ext.cli.output import is_first_rank, say
from inductor_ext.compat import frames
from inductor_ext.compat.torch import without_dispatch_modes
from inductor_ext.flags import Settings
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime.guarding.checker import Checker
from inductor_ext.runtime.runner import SiteRunner

_STALLED = 10  # a step that takes this many usual ones has waited, as for another rank's compile


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy with the same strides, even if it has gaps or repeats."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    with torch.inference_mode(False), torch.no_grad():
        stored = tensor.detach().as_strided((span,), (1,)).to(device, copy=True)
        return stored.as_strided(tensor.shape, tensor.stride())


@dataclass
class RecordedCall:
    """Its tensors are in host memory. A call that had a backward has the gradients that came in."""

    spec: SiteSpec
    device: torch.device
    inputs: list[Tensor]
    sizes: list[int]
    seed: Tensor | None
    grads: list[Tensor]


def likeness(runner: SiteRunner) -> Hashable:
    """What layers have in common if one call can stand for them all."""
    spec = runner.spec
    return spec.origin.source, spec.attention, spec.binding, tuple(runner.log.record.tile_picture)


def _is_capturing() -> bool:
    """While a CUDA graph is being recorded, waiting for the card is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass
class _Step:
    """Times in ms. Its lead is the part before its first forward, where a script loads data, saves and evaluates."""

    total: float = 0.0
    lead: float | None = None
    in_sites: Counter[str] = field(default_factory=Counter)  # by the site's id
    in_sites_of_lead: Counter[str] = field(default_factory=Counter)

    def lead_ends_by(self, ms: float, in_sites: Counter[str]) -> None:
        if self.lead is None or ms < self.lead:
            self.lead, self.in_sites_of_lead = ms, in_sites


def _pause(step: _Step, others: Sequence[_Step]) -> float:
    """The time that it spent on what not every step does. A lead of up to twice the shortest is taken for noise."""
    lead, shortest = step.lead or 0.0, min(each.lead or 0.0 for each in (step, *others))
    return lead - shortest if lead > 2 * shortest else 0.0


class Recorder:
    """Only steps that prepare nothing count, and a side's first such step is not timed: it may record CUDA graphs.

    Until that step has ended on our side, calls are kept and clocked. Later steps are left undisturbed.
    """

    def __init__(self, steps_per_side: int) -> None:
        self.calls: dict[Hashable, RecordedCall] = {}
        self.side = "ours"
        self._steps_per_side, self._is_warm = steps_per_side, False
        self._timed: dict[str, list[_Step]] = {"ours": [], "stock": []}
        self._clocked_step: _Step | None = None
        self._step = _Step()
        self._start: float | None = None
        self._rare_checks = 0
        self._prepared = self._preparations()
        self._cards: list[torch.device] = []
        self._undo = ExitStack()

    def _preparations(self) -> tuple[int, int, int]:
        """It changes in a step that compiles a graph, builds a kernel or has one of the guard's rare checks."""
        return frames.num_compiled(), progress.num_started(), self._rare_checks

    def _announce(self, compiler: str) -> None:
        if is_first_rank():
            say(f"compiling with {compiler}, for {self._steps_per_side} steps")

    @property
    def steps_ms(self) -> dict[str, list[float]]:
        return {side: [step.total - _pause(step, steps) for step in steps] for side, steps in self._timed.items()}

    @property
    def paused_ms(self) -> float:
        """What `steps_ms` leaves out."""
        return sum(_pause(step, steps) for steps in self._timed.values() for step in steps)

    @property
    def shares(self) -> dict[str, float]:
        """Of a step, by the site's id."""
        if (step := self._clocked_step) is None:
            return {}
        pause = _pause(step, self._timed["ours"])
        in_step = step.in_sites - step.in_sites_of_lead if pause else step.in_sites
        total = step.total - pause
        if (others := self.steps_ms["ours"]) and total - in_step.total() > _STALLED * statistics.median(others):
            total = max(statistics.median(others), in_step.total())
        return {site: ms / total for site, ms in in_step.items()}

    def _count(self, step_ms: float) -> None:
        self._step.total = step_ms
        if self._is_warm:
            self._timed[self.side].append(self._step)
        elif self.side == "ours":
            self._clocked_step = self._step
        self._is_warm = True

    def before_forward(self) -> Callable[[], None]:
        if self._start is None:
            return lambda: None
        # Not waiting for the card, which would drain its queue in mid-step.
        return functools.partial(self._step.lead_ends_by, now_ms(()) - self._start, self._step.in_sites.copy())

    def after_step(self, number: int) -> None:
        if self._preparations() != self._prepared:
            self._prepared, self._cards = self._preparations(), cards_in_use()
        elif self._start is not None and not _is_capturing():
            self._count(now_ms(self._cards) - self._start)
        if number == self._steps_per_side:
            self._announce("stock Inductor")
            self.side, self._is_warm = "stock", False
            self._undo.enter_context(backend.running("stock"))
            frames.forget_compiled_code()
        self._step = _Step()
        self._start = None if _is_capturing() else now_ms(self._cards)

    def _keep(self, runner: SiteRunner, arguments: Sequence[Any]) -> None:
        inputs, sizes, seed, _, *rest = arguments  # a backward's go on with the saved tensors and the gradients
        grads, known = rest[1] if len(rest) > 1 else [], self.calls.get(likeness(runner))
        # A loss scale spoils the first gradients.
        if known is None or (grads and not (known.grads and known.grads[0].isfinite().all())):
            kept = [[moved(tensor, "cpu") for tensor in group] for group in (inputs, grads)]
            seed = None if seed is None else seed.cpu().clone()
            call = RecordedCall(runner.spec, inputs[0].device, kept[0], list(sizes), seed, kept[1])
            self.calls[likeness(runner)] = call

    def _clocked(self, method: Callable[..., Any], keeps: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def clocked(runner: SiteRunner, *arguments: Any) -> Any:
            if self._clocked_step is not None or _is_capturing() or type(runner) is not SiteRunner:
                return method(runner, *arguments)
            devices = [torch.device(runner.spec.origin.device)]
            start = now_ms(devices)
            results = method(runner, *arguments)
            end = now_ms(devices)
            self._step.in_sites[runner.log.record.id] += end - start  # type: ignore[assignment]
            if keeps:
                with without_dispatch_modes():
                    self._keep(runner, arguments)
            if self._start is not None:  # this work on the host is not the step's, and may take longer than a card's
                self._start += now_ms(()) - end
            return results

        return clocked

    def _noted(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """A run's first steps have most of its checks, unless the user has asked for more than the default."""

        @functools.wraps(check)
        def noted(checker: Checker, *arguments: Any) -> Any:
            self._rare_checks += not 0 < checker.spec.settings.check_every < Settings().check_every
            return check(checker, *arguments)

        return noted

    @contextmanager
    def active(self) -> Iterator[None]:
        self._announce("inductor_ext")
        with self._undo:
            for name in ("forward", "backward", "block_mask"):
                clocked = self._clocked(getattr(SiteRunner, name), keeps=name != "block_mask")
                self._undo.enter_context(mock.patch.object(SiteRunner, name, clocked))
            for name in ("forward", "backward"):
                self._undo.enter_context(mock.patch.object(Checker, name, self._noted(getattr(Checker, name))))
            yield
