"""Warnings for a run that is not what its user thinks: nothing is fused, or an `exclude` pattern matches nothing.

Graphs come one at a time. What a later one could still put right waits until the process ends.
"""

from __future__ import annotations

import atexit
import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from inductor_ext.compat import frames
from inductor_ext.diagnosis import layers
from inductor_ext.errors import InductorExtWarning, NothingFusedWarning
from inductor_ext.flags import Settings, resolve
from inductor_ext.records import Site
from inductor_ext.reporting.groups import short_path
from inductor_ext.runtime import registry


@dataclass
class _Run:
    """What has been seen since the last `inductor_ext.reset()`."""

    has_compiled: bool = False
    has_sites: bool = False
    follows_end: bool = False  # a command ends the run before Python does
    needs_warning: bool = True  # until a site is matched, or the warning is given
    unmatched: set[str] = field(default_factory=set)  # patterns
    settled: set[str] = field(default_factory=set)


@lru_cache(maxsize=1)
def _run(resets: int) -> _Run:
    return _Run()


def _matches(pattern: str, source: str, module: str) -> bool:
    return replace(Settings(), exclude=(pattern,)).excludes(source, module) is not None


def _loaded_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield file


def _may_match_later(pattern: str, sites: Sequence[Site]) -> bool:
    """Whether it names a module of the model, or a file that is loaded."""
    if any(_matches(pattern, "", module) for module in layers.known_modules()):
        return True
    files = [*(site.source.rpartition(":")[0] for site in sites), *_loaded_files()]
    return any(_matches(pattern.partition(":")[0], f"{file}:0", "") for file in files)


def _warn_of_pattern(pattern: str, sites: Sequence[Site]) -> None:
    files = (short_path(site.source).rpartition("/")[2] for site in sites)
    modules = [*layers.known_modules(), *(site.module for site in sites)]
    names = {name for file in files for name in (file, file.rpartition(":")[0])}
    names |= {name for module in modules for name in (module, *module.split("."))}
    spelled = {name.lower(): name for name in sorted(names - {pattern})}
    nearest = "".join(f" Did you mean {spelled[x]!r}?" for x in difflib.get_close_matches(pattern.lower(), spelled, 1))
    message = f"inductor_ext: the `exclude` pattern {pattern!r} matches no attention site.{nearest}"
    warnings.warn(message, InductorExtWarning, stacklevel=1)


def warn_of_unmatched(patterns: Iterable[str], sites: Sequence[Site]) -> None:
    """For when no further site will come."""
    for pattern in sorted(patterns):
        if not any(_matches(pattern, site.source, site.module) for site in sites):
            _warn_of_pattern(pattern, sites)


def after_compile(sites: Sequence[Site], settings: Settings) -> None:
    """`sites` are those of one graph, with their layers' whole names."""
    run = _run(registry.resets())
    run.has_compiled = True
    run.has_sites |= bool(sites)
    for pattern in set(settings.exclude) - run.settled:
        run.unmatched.add(pattern)
        is_matched = any(_matches(pattern, site.source, site.module) for site in sites)
        if is_matched or (sites and not _may_match_later(pattern, sites)):
            run.unmatched.remove(pattern)
            run.settled.add(pattern)
            if not is_matched:
                _warn_of_pattern(pattern, sites)
    wanted = [site for site in sites if not site.excluded]
    if run.needs_warning and wanted:
        run.needs_warning = False
        if all(site.status == "declined" for site in wanted):
            message = (
                f"inductor_ext has fused no attention so far. The site at {short_path(wanted[0].source)} is declined: "
                f"{wanted[0].reason}. `inductor-ext dump` and inductor_ext.report() show each site and what to change."
            )
            warnings.warn(message, NothingFusedWarning, stacklevel=1)


@atexit.register
def at_end(uncompiled: Sequence[Site] = ()) -> None:
    """`uncompiled` stand for the functions that torch ran as they are, which a pattern may name too."""
    run, sites = _run(registry.resets()), registry.sites()
    if run.has_compiled and not (run.has_sites or sites):  # a fused program brings its own
        message = "inductor_ext fused nothing: no compiled code that ran holds attention."
        message += " `inductor-ext dump` shows attention that torch runs uncompiled."
        warnings.warn(message, NothingFusedWarning, stacklevel=1)
    if run.has_sites:
        given_up = frames.given_up_lines() if run.unmatched else ()  # `check` advises to exclude those
        unmatched = (each for each in run.unmatched if not any(_matches(each, line, "") for line in given_up))
        warn_of_unmatched(unmatched, [*sites, *uncompiled])
    elif sites and not (run.has_compiled or run.follows_end):  # those of a loaded program
        warn_of_unmatched(resolve(None)[0].exclude, sites)
    _run.cache_clear()
    _run(registry.resets()).follows_end = True
