"""Identical layers folded into one group, and the facts about a group that every format shows."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from inductor_ext.records import Check, Site

LAYER_NUMBER = re.compile(r"(?<![^.\[])\d+(?![^.\]])")
PATTERNS_LAYER_NUMBER = re.compile(r"(?<=['.])\d+(?=['.])")  # in the quoted pattern of an excluded site's reason
ORDER = ("rejected", "declined", "fused", "matched")  # what needs attention comes first
NO_SITES = "No attention sites were found."


def short_path(source: str) -> str:
    """A "file:line" from its package or the working folder on."""
    _, found, inside = source.rpartition("site-packages/")
    if not found:
        with suppress(OSError):
            return source.removeprefix(os.getcwd() + "/")
    return inside


def _ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if text.isdigit() else "{" + text + "}"


def _with_ranges(number: re.Pattern[str], texts: Sequence[str]) -> str:
    """One text for several that differ only in their numbers."""
    columns = zip(*(map(int, number.findall(text)) for text in texts))
    return number.sub(lambda _: _ranges(next(columns)), texts[0])


@dataclass
class Group:
    """Sites that differ only in their layer's number."""

    sites: list[Site]

    @property
    def first(self) -> Site:
        return self.sites[0]

    @property
    def source(self) -> str:
        return short_path(self.first.source)

    @property
    def module(self) -> str:
        """Such as "h.{0-11}.attn"."""
        return _with_ranges(LAYER_NUMBER, [site.module for site in self.sites])

    @property
    def reason(self) -> str:
        if self.first.excluded:
            return _with_ranges(PATTERNS_LAYER_NUMBER, [site.reason for site in self.sites])
        return self.first.reason

    @property
    def worst(self) -> list[Check]:
        """For each tensor, the check that came nearest its limit in any layer."""
        checks: dict[str, list[Check]] = {}
        for site in self.sites:
            for tensor, check in (site.latest | site.worst).items():
                checks.setdefault(tensor, []).append(check)
        return [max(found, key=Check.severity) for found in checks.values()]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for site in self.sites for note in site.notes))

    def problem(self) -> list[tuple[str, str]]:
        """Why the group is not fused, and what to do about it."""
        site = self.first
        if site.excluded:  # as the user wants it
            return [("reason", self.reason)]
        stop = f"{short_path(site.stopped_at)}  {site.stopped_code}".strip()
        rows = [("reason", self.reason), ("stopped at", stop), ("to fix", site.advice)]
        if site.status == "declined" and not site.advice:
            rows.append(("to accept", f"put {site.source.rpartition('/')[2]} in `exclude`, and `check` passes it"))
        return [(label, value) for label, value in rows if value]

    def facts(self) -> list[tuple[str, str]]:
        site = self.first
        rows = [
            ("code", site.code),
            ("module", self.module),
            *self.problem(),
            *site.operands.items(),
            ("device", site.device),
            ("matched", " -> ".join(site.chain)),
            *site.formula.items(),
            ("tiles", _tiles(site.tiles)),
            ("kernel", site.kernel or ""),
            ("calls", str(sum(site.calls for site in self.sites) or "")),
            *(("note", note) for note in self.notes),
        ]
        return [(label, value) for label, value in rows if value]

    def candidates(self) -> list[tuple[str, ...]]:
        """Rows under `CANDIDATE_COLUMNS`."""
        timed = next((site.candidates for site in self.sites if site.candidates), [])
        return [
            (
                c["pass"],
                c["name"],
                "not timed" if c["ms"] is None else f"{c['ms']:.3g}",
                "chosen" if c["chosen"] else "",
            )
            for c in timed
        ]

    def checks(self) -> list[tuple[str, ...]]:
        """Rows under `CHECK_COLUMNS`."""
        return [
            (
                check.tensor,
                f"{check.policy}, {check.measure}",
                str(check.step),
                *(f"{figure:.2e}" for figure in (check.error, check.eager_error, check.limit)),
                "passed" if check.passed else "FAILED",
            )
            for check in self.worst
        ]


CANDIDATE_COLUMNS = ("pass", "candidate", "ms", "")
CHECK_COLUMNS = ("worst check", "policy", "step", "error", "eager's", "limit", "")


def _tiles(tiles: dict[str, int]) -> str:
    if not tiles:
        return ""
    size = f" (of {tiles['tile_rows']} x {tiles['tile_cols']})" if "tile_rows" in tiles else ""
    return ", ".join(f"{tiles.get(kind, 0)} {kind}" for kind in ("full", "partial", "empty")) + size


def _common_reason(site: Site) -> object:
    """What a site's reason has in common with those of its like in other layers."""
    if site.excluded:  # "h.{0-11}" is one pattern for each layer
        return tuple(PATTERNS_LAYER_NUMBER.split(site.reason))
    # Layers that the guard rejected alike differ in their figures, which the worst check shows.
    return re.sub(r"\d", "", site.reason) if site.status == "rejected" else site.reason


def fold(sites: Iterable[Site]) -> list[Group]:
    groups: dict[object, Group] = {}
    for site in sites:
        layer = tuple(LAYER_NUMBER.split(site.module))
        what = (tuple(site.operands.items()), tuple(site.formula.items()), tuple(site.tiles.items()), site.device)
        key = (site.status, _common_reason(site), site.source, site.stopped_at, site.kernel, layer, what)
        groups.setdefault(key, Group([])).sites.append(site)
    return sorted(groups.values(), key=lambda group: ORDER.index(group.first.status))


def headline(groups: Sequence[Group]) -> str:
    counts = Counter(site.status for group in groups for site in group.sites)
    if not counts:
        return NO_SITES
    total = counts.total()
    statuses = ", ".join(f"{n} {status}" for status, n in counts.items())
    return f"{total} attention {'site' if total == 1 else 'sites'}: {statuses}"
