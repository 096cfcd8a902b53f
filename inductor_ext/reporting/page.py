"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from inductor_ext.reporting import bench
from inductor_ext.reporting.groups import CANDIDATE_COLUMNS, CHECK_COLUMNS, Group, headline

TILE_KINDS = {"#": "full", "+": "partial"}
DECADES = (-3, 1)  # the chart's range, as powers of ten of the limit
WIDTH, HEIGHT = 380, 180


@dataclass
class Chart:
    """Each tensor's error as a fraction of its limit, by step, in pixels."""

    lines: dict[str, list[tuple[float, float]]]
    steps: dict[int, float]  # the labelled steps, and where they are
    levels: dict[str, float]


def _height(fraction: float) -> float:
    low, high = DECADES
    decade = min(max(math.log10(fraction), low), high) if fraction > 0 else low
    return round(HEIGHT * (high - decade) / (high - low), 1)


def _chart(group: Group) -> Chart | None:
    fractions: dict[str, dict[int, float]] = {}
    for check in (check for site in group.sites for check in site.history):
        by_step = fractions.setdefault(check.tensor, {})
        by_step[check.step] = max(by_step.get(check.step, 0.0), check.severity())
    if not fractions:
        return None
    first, last = min(map(min, fractions.values())), max(map(max, fractions.values()))

    def across(step: int) -> float:
        return round(WIDTH * ((step - first) / (last - first) if last > first else 0.5), 1)

    return Chart(
        lines={
            name: [(across(s), _height(by_step[s])) for s in sorted(by_step)] for name, by_step in fractions.items()
        },
        steps={step: across(step) for step in (first, last)},
        levels={f"{10.0**n:g}" if n else "limit": _height(10.0**n) for n in range(DECADES[0], DECADES[1] + 1)},
    )


def _tile_runs(picture: Sequence[str]) -> list[tuple[str, int, int, int]]:
    """(kind, x, y, width) of each run of live tiles."""
    runs = []
    for y, row in enumerate(picture):
        x = 0
        for mark, run in groupby(row):
            width = len(list(run))
            if mark in TILE_KINDS:
                runs.append((TILE_KINDS[mark], x, y, width))
            x += width
    return runs


def render(groups: Sequence[Group], title: str, measured: bench.Bench | None) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html.jinja").render(
        title=title,
        headline=headline(groups),
        groups=groups,
        bench=measured,
        bench_of={site.ids[0]: site for site in measured.sites} if measured else {},
        bench_columns=bench.COLUMNS,
        chart_of=_chart,
        tile_runs=_tile_runs,
        candidate_columns=CANDIDATE_COLUMNS,
        check_columns=CHECK_COLUMNS,
        width=WIDTH,
        height=HEIGHT,
    )
