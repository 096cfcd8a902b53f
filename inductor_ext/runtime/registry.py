"""This process's mutable state: the records that reports show, and a runner for each spec that was compiled or run."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from inductor_ext.records import Site, module_path

if TYPE_CHECKING:
    from inductor_ext.lowerings import LaunchPlan
    from inductor_ext.runtime.runner import SiteRunner

_sites: dict[str, Site] = {}  # by id
_runners: dict[str, SiteRunner] = {}  # by the spec's JSON, interned so that a look-up compares no text
_layers: dict[str, list[Counter[str]]] = {}  # by id: for each graph with the site, the calls from each layer
_resets = 0


def sites() -> list[Site]:
    return [each for site in list(_sites.values()) for each in by_layer(site)]


def share(site_ids: Iterable[str], calls: Counter[str]) -> None:
    """Says that the sites' graph serves the layers that `calls` will count."""
    for site_id in site_ids:
        _layers.setdefault(site_id, []).append(calls)


def by_layer(site: Site) -> list[Site]:
    """A record for each layer that shares the site. They have its kernels and verdicts in common."""
    calls = sum((Counter(dict(each)) for each in _layers.get(site.id, ())), Counter[str]())
    # The site's calls are shared out as the first step's were, with any rest to the earlier layers.
    ends = [0, *(math.ceil(site.calls * count / calls.total()) for count in accumulate(calls.values()))]
    return [
        replace(
            site,
            id=f"{site.id}@{layer}",
            module=module_path(layer, site.module),
            calls=ends[number + 1] - ends[number],
            logits=[replace(each, layer=0) for each in site.logits if each.layer % len(calls) == number],
        )
        for number, layer in enumerate(calls)
    ] or [site]


def add(site: Site) -> None:
    _sites[site.id] = site


def discard_unused(site_id: str) -> None:
    """Takes a site out of the report, unless it has run."""
    if site_id in _sites and _sites[site_id].status == "matched":
        del _sites[site_id]


def _new_runner(spec: str) -> SiteRunner:
    # Imported here, since a report must not import torch.
    from inductor_ext.ir.spec import parse_spec
    from inductor_ext.runtime.ring.runner import RingRunner
    from inductor_ext.runtime.runner import SiteRunner

    site = parse_spec(spec)
    return (RingRunner if site.ring else SiteRunner)(site, add)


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
    return {runner.log.record.id: runner for runner in list(_runners.values())}[site_id.partition("@")[0]]


def resets() -> int:
    """How often `reset` was called."""
    return _resets


def reset() -> None:
    global _resets
    _resets += 1
    listed = set(_sites)
    _sites.clear()
    for calls in [calls for graphs in _layers.values() for calls in graphs]:
        calls.clear()
    for runner in list(_runners.values()):
        if runner.log.record.id in listed:  # the others have not run since the last reset
            runner.reset()


def catch_up() -> None:
    for runner in list(_runners.values()):
        runner.catch_up()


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
