"""The sites of this process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inductor_ext.errors import InductorExtError
from inductor_ext.records import Site

if TYPE_CHECKING:
    from inductor_ext.runtime.runner import SiteRunner

_sites: dict[str, Site] = {}
# Compiled graphs name these by id, so they outlive `reset`.
_runners: dict[str, SiteRunner] = {}
_resets = 0


def sites() -> list[Site]:
    return list(_sites.values())


def add(site: Site) -> None:
    _sites[site.id] = site


def enrol(fresh: SiteRunner) -> SiteRunner:
    """A site that is compiled again keeps its verdict, and is checked again."""
    known = _runners.get(fresh.log.record.id)
    if known is None or known.log.record.id not in _sites:
        known = _runners[fresh.log.record.id] = fresh
    known.schedule.recheck()
    return known


def fused(site_id: str) -> SiteRunner:
    try:
        return _runners[site_id]
    except KeyError:
        raise InductorExtError(
            "this graph calls a fused attention site that was compiled in another process. "
            "inductor_ext works with torch.compile only, not with export or AOTInductor."
        ) from None


def resets() -> int:
    """How often `reset` was called."""
    return _resets


def reset() -> None:
    global _resets
    _resets += 1
    for site_id in _sites.keys() & _runners.keys():  # the others have not run since the last reset
        _runners[site_id].reset()
    _sites.clear()


def recheck() -> None:
    for each in list(_runners.values()):
        each.schedule.recheck()


def kernel_source(site_id: str) -> str | None:
    """Of the portable template, also for a site that was rejected or has not run."""
    return _runners[site_id].source() if site_id in _runners else None
