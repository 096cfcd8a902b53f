"""One check of a fused call. It returns a verdict, and leaves acting on it to the caller."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import torch

from inductor_ext.flags import Settings
from inductor_ext.guard.tolerance import Comparison, judge, parity_unit
from inductor_ext.records import Check

log = logging.getLogger(__name__)


class Outcome(Enum):
    PASSED = auto()
    SKIPPED = auto()  # there is nothing to check: the call is empty, or the guard is off
    NO_GRADIENT = auto()  # the incoming gradient is zero or not finite
    OUT_OF_MEMORY = auto()
    BAD_BATCH = auto()  # an input is not finite, which leaves too little to compare
    BAD_BATCH_DIFFERS = auto()  # the same, and the results are not eager's, though they are without those numbers
    SAVED_DIFFERS = auto()  # the gradients are off, but the backward did not get what the forward saves
    OUT_OF_TOLERANCE = auto()
    ERROR = auto()  # the reference could not be run


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    checks: tuple[Check, ...] = ()  # one for each tensor that was compared
    reason: str = ""  # of a failure, for the user

    @property
    def failed(self) -> bool:
        """Whether the kernel must be given up. What cannot be checked is not trusted."""
        return self.outcome in (Outcome.OUT_OF_TOLERANCE, Outcome.ERROR)

    @property
    def is_tolerable(self) -> bool:
        """Whether a wider tolerance would have let it pass."""
        return bool(self.checks) and all(math.isfinite(each.error) for each in self.checks)

    @property
    def conclusive(self) -> bool:
        """False if a later call has to be checked in this one's place."""
        return self.failed or self.outcome in (Outcome.PASSED, Outcome.SKIPPED)


def check(compare: Callable[[], Iterable[Comparison]], settings: Settings, step: int) -> Verdict:
    """The verdict on the tensors that `compare` lines up with their references."""

    def judged(found: Comparison) -> Check:
        result = judge(found, settings, step)
        if not result.passed:
            reasons[result.tensor] = _explain(result, found)
        return result

    reasons: dict[str, str] = {}
    try:
        # `map` lets go of each comparison before the next is made, which a loop's variable would not.
        checks = tuple(map(judged, compare()))
    except Exception as error:
        if _is_out_of_memory(error):
            return Verdict(Outcome.OUT_OF_MEMORY)
        log.debug("the check failed", exc_info=True)
        reason = f"it could not be checked ({type(error).__name__}: {error}); please report this"
        return Verdict(Outcome.ERROR, reason=reason)
    if not checks:
        return Verdict(Outcome.NO_GRADIENT)
    worst = max(checks, key=Check.severity)
    if worst.passed:
        return Verdict(Outcome.PASSED, checks)
    return Verdict(Outcome.OUT_OF_TOLERANCE, checks, reasons[worst.tensor])


def _is_out_of_memory(error: Exception) -> bool:
    """cuBLAS allocates for itself at its first use in a thread, and torch has no type for that failure."""
    return isinstance(error, torch.OutOfMemoryError) or "CUBLAS_STATUS_ALLOC_FAILED" in str(error)


def _explain(failed: Check, found: Comparison) -> str:
    if failed.measure == "non-finite":
        return f"{failed.tensor} has NaN or infinity where eager has none, or the reverse (step {failed.step})"
    # Under parity the figures are absolute, as `atol` is.
    subject, unit = "has an error against float64 of", 1.0
    if failed.policy == "parity":
        subject, unit = "differs from eager by", parity_unit(found)
    return (
        f"{failed.tensor} {subject} {unit * failed.error:.3g} ({failed.measure}), where eager's own error is "
        f"{unit * failed.eager_error:.3g} and the limit is {unit * failed.limit:.3g} (step {failed.step})"
    )
