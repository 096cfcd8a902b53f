"""Guards the replays of a CUDA graph that the user captures."""

from __future__ import annotations

import sys

from inductor_ext.errors import InductorExtError
from inductor_ext.runtime.guarding.fallback import Tier
from inductor_ext.runtime.registry import runner_for


class ReplayGuard:
    """Learns which sites are captured while it is entered."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, Tier]] = []  # by spec, since a site that is compiled again may get a new runner
        self._is_captured = False

    def __enter__(self) -> ReplayGuard:
        _entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.remove(self)
        self._is_captured = True

    def check_is_due(self) -> bool:
        """Whether to run the step itself in place of the next replay. Call it before each; it never waits for the card.

        It counts the replay, and looks at the peaks that the earlier ones have kept.
        """
        if self in _entered or not self._is_captured:
            raise InductorExtError("check_is_due() is for replays. Call it after the `with` block of the capture.")
        sites = [runner_for(spec) for spec, _ in self._calls]
        for site, (_, tier) in zip(sites, self._calls, strict=True):
            if tier in site.failures:
                site.log.failed_in_users_graph(site.failures[tier])
        # Each is asked, so that all that are due share one such step.
        if any([site.wants_check() for site in dict.fromkeys(sites)]):  # noqa: C419
            return True
        for site in sites:
            site.count_replay()
        return False


_entered: list[ReplayGuard] = []


def is_entered() -> bool:
    """Whether a capture is under a guard, and so the user's own."""
    return bool(_entered)


def add_captured(spec: str, tier: Tier) -> None:
    """For each counted forward call in a graph of the user's."""
    for guard in _entered:
        guard._calls.append((sys.intern(spec), tier))  # noqa: SLF001
