"""Writes what happens to a fused site into its record, and tells the user of a fallback."""

from __future__ import annotations

import bisect
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NoReturn

from inductor_ext.errors import FusionRejectedError, FusionRejectedWarning, InductorExtWarning
from inductor_ext.flags import Settings
from inductor_ext.guard.check import Outcome, Verdict
from inductor_ext.ir.expr import MASKED_BELOW
from inductor_ext.lowerings import Lowering
from inductor_ext.records import Check, Logit, Note, NoteKind, Site

_HISTORY = 512

_UNGUARDED_GRAPH = Note(
    "Captured in a CUDA graph of your own, without `guard_replays()`: calls outside it are checked, replays are not.",
    NoteKind.CUDA_GRAPH,
)
_LEFT_GRAPH = Note("Its compiled graph runs without CUDA graphs, which cannot hold the fallback.", NoteKind.CUDA_GRAPH)
_NO_GRADIENT = Note(
    "The latest check of gradients was put off: the incoming gradient was zero or not finite.", NoteKind.NO_GRADIENT
)
_OUT_OF_MEMORY = Note("A check was put off for want of memory.", NoteKind.OUT_OF_MEMORY)
_SAVED_DIFFERS = Note(
    "Each backward runs the forward again, since saved tensors came back changed, as from hooks that compress them.",
    NoteKind.FELL_BACK,
)


class SiteLog:
    """The writer of one site's record. Only reports read the record: no decision depends on it."""

    def __init__(self, record: Site, settings: Settings) -> None:
        self.record, self._settings = record, settings

    def started(self) -> None:
        self.record.status = "fused"
        self.record.reason = "not checked: the guard is off" if self._settings.guard == "off" else "not checked yet"

    def called(self) -> None:
        self.record.calls += 1

    def chose(self, kernel: str, lowerings: Iterable[Lowering]) -> None:
        timings = (timing for lowering in lowerings for timing in lowering.timings)
        self.record.kernel = kernel
        self.record.candidates = [{"pass": x.part, "name": x.name, "ms": x.ms, "chosen": x.chosen} for x in timings]

    def saw_tiles(self, counts: dict[str, int], picture: list[str]) -> None:
        self.record.tiles, self.record.tile_picture = counts, picture

    def saw_logit(self, step: int, layer: int, value: float) -> None:
        if value <= MASKED_BELOW:
            return
        logits, half = self.record.logits, _HISTORY // 2
        # A reading may arrive after that of a later check.
        bisect.insort(logits, Logit(step, layer, value), key=attrgetter("step"))
        if len(logits) > _HISTORY:
            # Every other one of each layer, since layers take turns.
            keeps: dict[int, Iterator[bool]] = defaultdict(lambda: itertools.cycle((True, False)))
            older = [each for each in logits[:half] if next(keeps[each.layer])]
            self.record.logits = (older + logits[half:])[-_HISTORY:]

    def saw_bad_batch(self, operands: Sequence[str], first_step: int, last_step: int) -> None:
        when = f"At step {last_step}" if first_step == last_step else f"Within steps {first_step} to {last_step}"
        text = f"{when}, {' and '.join(operands)} held a NaN or an infinity."
        others = [note for note in self.record.notes if note.kind is not NoteKind.BAD_BATCH]
        self.record.notes = [*others, Note(text, NoteKind.BAD_BATCH)]

    def captured(self, kernel: str, is_guarded: bool) -> None:
        self.record.kernel = kernel
        if not is_guarded:
            self._note(_UNGUARDED_GRAPH)

    def left_cuda_graph(self) -> None:
        self._note(_LEFT_GRAPH)

    def failed_in_users_graph(self, reason: str) -> NoReturn:
        """Whatever `on_reject` says, since the fallback cannot take effect there."""
        raise FusionRejectedError(
            f"inductor_ext gave up the kernel at {self.record.source}: {reason}. A CUDA graph that you captured "
            "still holds that kernel. Run the step once, and capture it again."
        )

    def checked(self, verdict: Verdict) -> None:
        self._add_checks(verdict.checks)
        if verdict.outcome is Outcome.NO_GRADIENT:
            self._note(_NO_GRADIENT)
        elif verdict.outcome is Outcome.OUT_OF_MEMORY:
            self._note(_OUT_OF_MEMORY)
        elif verdict.outcome is Outcome.SAVED_DIFFERS:
            self._note(_SAVED_DIFFERS)
        elif verdict.outcome is Outcome.PASSED and self.record.status == "fused":  # another thread may have rejected it
            self.record.reason = f"within tolerance ({self._settings.guard})"

    def gradients_passed(self) -> None:
        self.record.notes = [note for note in self.record.notes if note is not _NO_GRADIENT]

    def fell_back(self, kernel: str, reason: str) -> None:
        self._note(Note(f"Gave up {kernel} for a more exact kernel: {reason}.", NoteKind.FELL_BACK))

    def replaced(self, kernel: str, error: str) -> None:
        self._note(Note(f"Gave up {kernel} for our own kernels, since a call failed: {error}.", NoteKind.FELL_BACK))

    def rejected(self, reason: str, is_tolerable: bool) -> None:
        """Also warns or raises, as `on_reject` says. `is_tolerable` says that a wider tolerance would keep the site."""
        self.record.status, self.record.reason, self.record.kernel = "rejected", reason, None
        flags = "`atol` or `rtol`" if self._settings.guard == "parity" else "`error_factor`"
        advice = f"To accept a larger difference, raise {flags}" if is_tolerable else "No tolerance accepts this"
        self.record.advice = f"raise {flags} to accept a larger difference" if is_tolerable else ""
        message = (
            f"inductor_ext rejected the fusion at {self.record.source}: {reason}. The site runs its original "
            f'operations from this call on. {advice}; `guard="off"` skips the check.'
        )
        if self._settings.on_reject == "raise":
            raise FusionRejectedError(message)
        if self._settings.on_reject == "warn":
            warnings.warn(message, FusionRejectedWarning, stacklevel=2)

    def declined(self, reason: str, is_excluded: bool = False) -> None:
        """Also warns, unless the user wants it so."""
        self.record.status, self.record.reason, self.record.kernel = "declined", reason, None
        self.record.excluded = is_excluded
        if not is_excluded:
            message = f"inductor_ext: the site at {self.record.source} runs its original operations: {reason}"
            warnings.warn(message, InductorExtWarning, stacklevel=2)

    def _note(self, note: Note) -> None:
        if note not in self.record.notes:
            self.record.notes.append(note)

    def _add_checks(self, checks: tuple[Check, ...]) -> None:
        site = self.record
        for check in checks:
            site.latest[check.tensor] = check
            site.worst[check.tensor] = max(site.worst.get(check.tensor, check), check, key=Check.severity)
        site.history += checks
        if len(site.history) > _HISTORY:
            steps = sorted({check.step for check in site.history})
            older, newer = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            thinned = {*older[::2], *newer}
            site.history = [check for check in site.history if check.step in thinned][-_HISTORY:]
