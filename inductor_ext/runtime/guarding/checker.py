"""Puts one site's calls before the guard, and brings the site's record up to date."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor

from inductor_ext.compat.torch import num_dispatch_modes, without_dispatch_modes
from inductor_ext.flags import FLAGS
from inductor_ext.guard import compare
from inductor_ext.guard.check import Outcome, Verdict, check
from inductor_ext.guard.pace import PACE
from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.replay import Tapes
from inductor_ext.guard.schedule import Equals, Schedule
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.guard.watch import Reader, Reading, Watch
from inductor_ext.ir import serialize
from inductor_ext.ir.index import FEW_QUERIES
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings import PEAKS
from inductor_ext.runtime import unfused
from inductor_ext.runtime.guarding import bad_batch
from inductor_ext.runtime.guarding.capture import Capture
from inductor_ext.runtime.launcher import Arguments, BlockMaskLauncher, Launcher, Pass
from inductor_ext.runtime.log import SiteLog

# `compare.outputs` or `compare.gradients`, with a call's results filled in.
LineUp = Callable[..., Iterable[Comparison]]

_equals: weakref.WeakValueDictionary[Hashable, Equals] = weakref.WeakValueDictionary()
_tapes: weakref.WeakValueDictionary[Hashable, Tapes] = weakref.WeakValueDictionary()


def _row_max(used: Pass, tensors: Sequence[Tensor]) -> Tensor | None:
    return used.run.views["MAX"].of(tensors) if "MAX" in used.run.views else None


def _unseen() -> AbstractContextManager[object]:
    """The guard's work is not the model's, and a graph's first call runs under a dispatch mode."""
    return without_dispatch_modes() if num_dispatch_modes() else nullcontext()  # which takes much less time


class Checker:
    """`used` and `tensors` are what `Launcher.forward` returns beside the results."""

    def __init__(self, spec: SiteSpec, log: SiteLog, classify: BlockMaskLauncher | None) -> None:
        self.spec, self.log, self._classify = spec, log, classify
        self._guarded = spec.settings.guard != "off"
        every = spec.settings.check_every if self._guarded else 0
        pace = PACE if every == FLAGS["check_every"].default else None
        self.schedule = Schedule(every, self._guarded, _equals.setdefault(spec.equals, Equals()), pace)
        self._watch = Watch(PEAKS, on_cuda=spec.origin.device.startswith("cuda"))
        self._sizes: tuple[int, ...] = ()
        self._checks_at_sizes = 0

    @cached_property
    def _memory(self) -> compare.Memory:
        """Equal sites share their tapes only if they are spelled alike too."""
        return compare.Memory(_tapes.setdefault((self.spec.equals, serialize.dumps(self.spec.reference)), Tapes()))

    def watch(self, launcher: Launcher, used: Pass, tensors: Sequence[Tensor]) -> None:
        """For each forward call. Brings a check forward if its peaks have grown, and does not wait for the device."""
        if self._guarded and self._watch.is_due():
            reader = self._reader(launcher, used.lowering.uses_library)
            with _unseen():
                self._watch.start(lambda mailbox: launcher.peaks(used, tensors, into=[mailbox]), reader)
        if (reading := self._watch.take()) is not None:
            self._act_on(reading)

    def watch_in_graph(self, launcher: Launcher, capture: Capture, used: Pass, tensors: Sequence[Tensor]) -> None:
        """While a forward is captured. That adds a launch to each replay, which is too much for a decode step."""
        if not self._guarded or (row_max := used.run.views.get("MAX")) is None:
            return
        if self.spec.attention.needs_grad or row_max.shape[-1] > FEW_QUERIES:
            capture.is_watched |= launcher.peaks(used, tensors, into=[capture.peaks]) is not None
            capture.uses_library |= used.lowering.uses_library

    def watch_replay(self, launcher: Launcher, capture: Capture) -> None:
        if self._watch.is_due():
            reader = self._reader(launcher, capture.uses_library)
            with _unseen():
                self._watch.start(lambda mailbox: mailbox.copy_(capture.peaks, non_blocking=True), reader)
        if (reading := self._watch.take()) is not None:
            self._act_on(reading)

    def _act_on(self, reading: Reading) -> None:
        self.log.saw_logit(reading)
        if self._watch.alarms(reading) and self.spec.settings.check_every:
            self.schedule.recheck()

    def _reader(self, launcher: Launcher, by_library: bool) -> Reader:
        step, layer = self.schedule.step, self.schedule.layer
        as_logit: Callable[[float], float] = float if by_library else launcher.kernels.analysis.logit_of

        def read(logit: float, depth: float, output: float) -> Reading:
            return Reading(step, layer, not by_library, as_logit(logit), as_logit(depth), output)

        return read

    def forward(
        self, launcher: Launcher, arguments: Arguments, results: Sequence[Tensor], used: Pass, tensors: Sequence[Tensor]
    ) -> Verdict:
        def line_up(results: Sequence[Tensor], used: Pass, tensors: Sequence[Tensor]) -> LineUp:
            return partial(compare.outputs, fused=results[: self.spec.num_outputs], row_max=_row_max(used, tensors))

        def rerun(other: Arguments) -> LineUp:
            return line_up(*launcher.forward(other))

        with _unseen(), PACE.charging():
            verdict = self._verdict(launcher, arguments, results[:1], line_up(results, used, tensors), rerun)
            self.log.checked(verdict)
            if verdict.outcome is Outcome.PASSED and (peaks := launcher.peaks(used, tensors)) is not None:
                reading = self._reader(launcher, used.lowering.uses_library)(*peaks.amax(1).tolist())
                self.log.saw_logit(reading)
                self._watch.cover(reading)
        return verdict

    def backward(
        self,
        launcher: Launcher,
        arguments: Arguments,
        results: Sequence[Tensor],
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        is_recomputed: bool,
    ) -> Verdict:
        def line_up(arguments: Arguments, results: Sequence[Tensor], saved: Sequence[Tensor]) -> LineUp:
            def again(grads: Sequence[Tensor]) -> list[Tensor]:
                return launcher.backward(arguments, saved, grads)[0]

            names = self.spec.gradient_names()
            return partial(compare.gradients, names=names, grads=grads, fused=results, saved=saved, backward=again)

        def rerun(other: Arguments) -> LineUp:
            saved = launcher.forward(other)[0][self.spec.num_outputs :]
            return line_up(other, launcher.backward(other, saved, grads)[0], saved)

        with _unseen(), PACE.charging():
            verdict = self._verdict(launcher, arguments, results, line_up(arguments, results, saved), rerun)
            if verdict.outcome is Outcome.OUT_OF_TOLERANCE and not is_recomputed:
                if self._saves_otherwise(launcher, arguments, saved):
                    verdict = Verdict(Outcome.SAVED_DIFFERS)
            self.log.checked(verdict)
        if verdict.outcome is Outcome.PASSED:
            self.log.gradients_passed()
        return verdict

    def _verdict(
        self,
        launcher: Launcher,
        arguments: Arguments,
        results: Sequence[Tensor],
        line_up: LineUp,
        rerun: Callable[[Arguments], LineUp],
    ) -> Verdict:
        self.log.chose(launcher.kernel, list(launcher.latest.values()))
        original = unfused.original_of(self.spec, arguments)
        geometry = original.geometry
        if not math.prod((*geometry.batch, geometry.queries, geometry.keys)):
            return Verdict(Outcome.SKIPPED)
        self._checks_at_sizes = self._checks_at_sizes + 1 if geometry.values == self._sizes else 1
        self._sizes = geometry.values
        if self._checks_at_sizes.bit_count() == 1:  # only the report needs them, so ever more seldom
            self.log.saw_tiles(*launcher.tiles(arguments))
        if not self._guarded:
            return Verdict(Outcome.SKIPPED)
        verdict = self._judge(original, line_up)
        is_suspect = verdict.checks and (verdict.failed or not all(map(bad_batch.is_finite, results)))
        if is_suspect and (spoilt := bad_batch.spoilt_inputs(self.spec, arguments.inputs)):
            self.log.saw_bad_batch(list(spoilt.values()), self.schedule.step)
            if not verdict.failed:
                verdict = Verdict(Outcome.BAD_BATCH, verdict.checks)
            elif not (verdict := self._on_finite_inputs(arguments, spoilt, rerun)).failed:
                verdict = Verdict(Outcome.BAD_BATCH_DIFFERS)
        return verdict

    def _saves_otherwise(self, launcher: Launcher, arguments: Arguments, saved: Sequence[Tensor]) -> bool:
        """Whether the forward of these inputs saves other values, as when hooks keep both in fewer bits."""
        try:
            fresh = launcher.forward(arguments)[0][self.spec.num_outputs :]
            return not all(map(partial(torch.allclose, equal_nan=True), saved, fresh))
        except torch.OutOfMemoryError:
            return False

    def _judge(self, original: Original, line_up: LineUp) -> Verdict:
        comparisons = partial(line_up, self.spec.attention, original, memory=self._memory)
        return check(comparisons, self.spec.settings, self.schedule.step)

    def _on_finite_inputs(
        self, arguments: Arguments, spoilt: dict[int, str], rerun: Callable[[Arguments], LineUp]
    ) -> Verdict:
        """A cache may hold NaNs for good, which must not shield a faulty kernel."""
        try:
            inputs = bad_batch.cleaned(self.spec, arguments.inputs, spoilt)
            block_mask = None if self._classify is None else self._classify.of_site(inputs, arguments.sizes)
            other = arguments._replace(inputs=inputs, block_mask=block_mask)
            return self._judge(unfused.original_of(self.spec, other), rerun(other))
        except torch.OutOfMemoryError:
            return Verdict(Outcome.OUT_OF_MEMORY)
