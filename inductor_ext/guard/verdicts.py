"""Keeps the guard's findings in a site's record, and words a rejection."""

from __future__ import annotations

import warnings

from inductor_ext.errors import FusionRejectedError, FusionRejectedWarning
from inductor_ext.flags import Settings
from inductor_ext.records import Check, Site

_HISTORY = 512


def record(site: Site, checks: list[Check]) -> None:
    for check in checks:
        site.latest[check.tensor] = check
        site.worst[check.tensor] = max(site.worst.get(check.tensor, check), check, key=Check.severity)
    site.history += checks
    if len(site.history) > _HISTORY:
        steps = sorted({check.step for check in site.history})
        kept = set(steps[: len(steps) // 2 : 2] + steps[len(steps) // 2 :])
        site.history = [check for check in site.history if check.step in kept][-_HISTORY:]


def note(site: Site, text: str, holds: bool = True) -> None:
    if holds != (text in site.notes):
        (site.notes.append if holds else site.notes.remove)(text)


def explain(check: Check) -> str:
    if check.measure == "non-finite":
        return f"{check.tensor} has NaN or infinity where eager has none, or the reverse (step {check.step})"
    subject = "differs from eager by" if check.policy == "parity" else "has an error against float64 of"
    return (
        f"{check.tensor} {subject} {check.error:.3g} ({check.measure}), where eager's own error is "
        f"{check.eager_error:.3g} and the limit is {check.limit:.3g} (step {check.step})"
    )


def announce(site: Site, settings: Settings) -> None:
    flags = "`atol` or `rtol`" if settings.guard == "parity" else "`error_factor`"
    message = (
        f"inductor_ext rejected the fusion at {site.source}: {site.reason}. The site runs its original operations "
        f'from this call on. To accept a larger difference, raise {flags}; `guard="off"` skips the check.'
    )
    if settings.on_reject == "raise":
        raise FusionRejectedError(message)
    if settings.on_reject == "warn":
        warnings.warn(message, FusionRejectedWarning, stacklevel=2)
