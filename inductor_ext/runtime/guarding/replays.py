"""Guards the replays of a CUDA graph that the user captures."""

from __future__ import annotations

from typing import Protocol

from inductor_ext.errors import InductorExtError


class _Site(Protocol):
    def wants_check(self) -> bool: ...

    def count_replay(self) -> None: ...


class ReplayGuard:
    """Learns which sites are captured while it is entered."""

    def __init__(self) -> None:
        self._calls: list[_Site] = []

    def __enter__(self) -> ReplayGuard:
        _entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.remove(self)

    def check_is_due(self) -> bool:
        """Whether to run the step itself in place of the next replay. Call it before each; it never waits for the card.

        It counts the replay, and looks at the peaks that the earlier ones have kept.
        """
        if self in _entered:
            raise InductorExtError("check_is_due() is for replays. Call it after the `with` block of the capture.")
        # Each is asked, so that all that are due share one such step.
        if any([site.wants_check() for site in dict.fromkeys(self._calls)]):  # noqa: C419
            return True
        for site in self._calls:
            site.count_replay()
        return False


_entered: list[ReplayGuard] = []


def add_captured(site: _Site) -> bool:
    """For each forward call in a graph of the user's. Returns whether a guard has taken it."""
    for guard in _entered:
        guard._calls.append(site)  # noqa: SLF001
    return bool(_entered)
