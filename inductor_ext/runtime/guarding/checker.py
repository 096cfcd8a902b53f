"""Puts one site's calls before the guard, and brings the site's record up to date."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from inductor_ext.compat.torch import unseen_by_modes
from inductor_ext.flags import FLAGS
from inductor_ext.guard import compare
from inductor_ext.guard.check import Outcome, Verdict, check
from inductor_ext.guard.pace import PACE
from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.replay import Tapes
from inductor_ext.guard.schedule import Equals, Schedule
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.guard.watch import Reading, Watch
from inductor_ext.ir import serialize
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime import unfused
from inductor_ext.runtime.guarding import bad_batch
from inductor_ext.runtime.guarding.watches import Watches
from inductor_ext.runtime.launcher import Arguments, BlockMaskLauncher, Launcher, Pass
from inductor_ext.runtime.log import SiteLog

# `compare.outputs` or `compare.gradients`, with a call's results filled in.
LineUp = Callable[..., Iterable[Comparison]]

_equals: weakref.WeakValueDictionary[Hashable, Equals] = weakref.WeakValueDictionary()
_tapes: weakref.WeakValueDictionary[Hashable, Tapes] = weakref.WeakValueDictionary()


def _row_max(used: Pass, tensors: Sequence[Tensor]) -> Tensor | None:
    return used.run.views["MAX"].of(tensors) if "MAX" in used.run.views else None


class Checker:
    """`used` and `tensors` are what `Launcher.forward` returns beside the results."""

    def __init__(self, spec: SiteSpec, log: SiteLog, classify: BlockMaskLauncher | None) -> None:
        self.spec, self.log, self._classify = spec, log, classify
        self.is_on = spec.settings.guard != "off"
        every = spec.settings.check_every if self.is_on else 0
        pace = PACE if every == FLAGS["check_every"].default else None
        self.schedule = Schedule(every, self.is_on, _equals.setdefault(spec.equals, Equals()), pace)
        self._watches = Watches(spec, log.record.id)
        self._sizes: tuple[int, ...] = ()
        self._checks_at_sizes = 0

    @cached_property
    def _memory(self) -> compare.Memory:
        """Equal sites share their tapes only if they are spelled alike too."""
        return compare.Memory(_tapes.setdefault((self.spec.equals, serialize.dumps(self.spec.reference)), Tapes()))

    def watch(self) -> Watch | None:
        """That of the layer which made the latest call."""
        return self._watches[self.schedule.layer] if self.is_on else None

    def attend(self, watch: Watch, launcher: Launcher) -> None:
        """Brings a check forward if its peaks have grown. Does not wait for the device."""
        with unseen_by_modes():
            reading = watch.attend(self.schedule.step)
        if reading is not None:
            self._record(reading, watch, launcher)
            if watch.alarms(reading) and self.spec.settings.check_every:
                self.schedule.bring_forward()

    def _record(self, reading: Reading, watch: Watch, launcher: Launcher) -> None:
        if not launcher.latest["forward"].uses_library:  # which gives only the log-sum-exp
            self.log.saw_logit(reading.step, watch.layer, reading.peaks.logit)
        self._note_bad_batch(reading)

    def note_unread_batches(self) -> None:
        """A job that stops at its first NaN never gets to the next reading. Waits for the device."""
        with unseen_by_modes():
            for watch in list(self._watches.values()):
                self._note_bad_batch(watch.peek(self.schedule.step))

    def _note_bad_batch(self, reading: Reading) -> None:
        if "output" in reading.spoilt and (operands := [name for name in reading.spoilt if name != "output"]):
            self.log.saw_bad_batch(operands, reading.first_step, reading.step)

    def forward(
        self,
        launcher: Launcher,
        arguments: Arguments,
        results: Sequence[Tensor],
        used: Pass,
        tensors: Sequence[Tensor],
        watch: Watch | None,
    ) -> Verdict:
        def line_up(results: Sequence[Tensor], used: Pass, tensors: Sequence[Tensor]) -> LineUp:
            return partial(compare.outputs, fused=results[: self.spec.num_outputs], row_max=_row_max(used, tensors))

        def rerun(other: Arguments) -> LineUp:
            return line_up(*launcher.forward(other))

        with unseen_by_modes(), PACE.charging():
            verdict = self._verdict(launcher, arguments, results[:1], line_up(results, used, tensors), rerun)
            self.log.checked(verdict)
            if watch is not None:
                reading = watch.read_now(self.schedule.step)
                if verdict.outcome is Outcome.PASSED:
                    self._record(reading, watch, launcher)
                    self._cover(reading, watch, launcher, arguments)
        return verdict

    def _cover(self, reading: Reading, watch: Watch, launcher: Launcher, arguments: Arguments) -> None:
        """With the checked call's own peaks. Those of a spike before it would hide all growth up to their size."""
        with contextlib.suppress(torch.OutOfMemoryError):
            if watch.needs_own_reading(reading):
                launcher.forward(arguments, peaks=watch.peaks)
                reading = watch.read_now(self.schedule.step)
            watch.cover(reading)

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

        with unseen_by_modes(), PACE.charging():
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
        if not self.is_on:
            return Verdict(Outcome.SKIPPED)
        verdict = self._judge(original, line_up)
        is_suspect = verdict.checks and (verdict.failed or not all(map(bad_batch.is_finite, results)))
        if is_suspect and (spoilt := bad_batch.spoilt_inputs(self.spec, arguments.inputs)):
            self.log.saw_bad_batch(list(spoilt.values()), self.schedule.step, self.schedule.step)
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
