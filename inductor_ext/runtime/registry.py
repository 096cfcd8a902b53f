"""This process's mutable state: the records that reports show, and a runner for each spec that was compiled or run."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from inductor_ext.records import Site

if TYPE_CHECKING:
    from inductor_ext.lowerings import LaunchPlan
    from inductor_ext.runtime.runner import SiteRunner

_sites: dict[str, Site] = {}  # by id
_runners: dict[str, SiteRunner] = {}  # by the spec's JSON, interned so that a look-up compares no text
_resets = 0


def sites() -> list[Site]:
    return list(_sites.values())


def add(site: Site) -> None:
    _sites[site.id] = site


def discard_unused(site_id: str) -> None:
    """Takes a site out of the report, unless it has run."""
    if site_id in _sites and _sites[site_id].status == "matched":
        del _sites[site_id]


def _new_runner(spec: str) -> SiteRunner:
    # Imported here, since a report must not import torch.
    from inductor_ext.ir.spec import parse_spec
    from inductor_ext.runtime.runner import SiteRunner

    return SiteRunner(parse_spec(spec), add)


def runner_for(spec: str) -> SiteRunner:
    """The runner of the spec with this JSON, made at its first use."""
    return _runners.get(spec) or _runners.setdefault(sys.intern(spec), _new_runner(spec))


def enrol(spec: str, source: str) -> Site:
    """The record of a site that is being compiled. One that the report has keeps its verdict, and is checked again."""
    runner = _runners.get(spec)
    if runner is None or runner.log.record.id not in _sites:
        runner = _runners[sys.intern(spec)] = _new_runner(spec)
    runner.found_at(source)
    runner.schedule.recheck()
    return runner.log.record


def fused(site_id: str) -> SiteRunner:
    """The runner of the site with this id in the report."""
    return {runner.log.record.id: runner for runner in list(_runners.values())}[site_id]


def resets() -> int:
    """How often `reset` was called."""
    return _resets


def reset() -> None:
    global _resets
    _resets += 1
    listed = set(_sites)
    _sites.clear()
    for runner in list(_runners.values()):
        if runner.log.record.id in listed:  # the others have not run since the last reset
            runner.reset()


def recheck() -> None:
    for runner in list(_runners.values()):
        runner.schedule.recheck()


def kernel_source(site_id: str) -> str | None:
    """The portable kernels' source, also if the site was rejected or has not run. None if it has no such kernels."""
    try:
        runner = fused(site_id)
    except KeyError:
        return None
    return runner.source()


def plans(site_id: str) -> dict[str, LaunchPlan]:
    """By direction, the plan that the site ran last. There is none before its kernels have run."""
    try:
        return fused(site_id).latest_plans()
    except KeyError:
        return {}
