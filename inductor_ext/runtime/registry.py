"""The sites of this process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inductor_ext.errors import InductorExtError
from inductor_ext.records import Site

if TYPE_CHECKING:
    from inductor_ext.runtime.runner import FusedSite

_sites: dict[str, Site] = {}
# Compiled graphs name these by id, so they outlive `reset`.
_fused: dict[str, FusedSite] = {}
_epoch = 0


def sites() -> list[Site]:
    return list(_sites.values())


def add(site: Site) -> None:
    _sites[site.id] = site


def enrol(fresh: FusedSite) -> FusedSite:
    """A site that is compiled again keeps its verdict, and is checked again."""
    known = _fused.get(fresh.site.id)
    if known is None or known.site.id not in _sites:
        known = _fused[fresh.site.id] = fresh
    known.schedule.recheck()
    return known


def fused(site_id: str) -> FusedSite:
    try:
        return _fused[site_id]
    except KeyError:
        raise InductorExtError(
            "this graph calls a fused attention site that was compiled in another process. "
            "inductor_ext works with torch.compile only, not with export or AOTInductor."
        ) from None


def epoch() -> int:
    """Changes with each `reset`."""
    return _epoch


def reset() -> None:
    global _epoch
    _epoch += 1
    _sites.clear()


def recheck() -> None:
    for each in list(_fused.values()):
        each.schedule.recheck()


def kernel_source(site_id: str) -> str | None:
    """Of the portable template, also for a site that was rejected or has not run."""
    return _fused[site_id].source() if site_id in _fused else None
