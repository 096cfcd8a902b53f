"""The report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import jinja2

from inductor_ext.reporting import bench
from inductor_ext.reporting.charts import HEIGHT, WIDTH, charts_of
from inductor_ext.reporting.groups import CANDIDATE_COLUMNS, CHECK_COLUMNS, Group, headline

TILE_KINDS = {"#": "full", "+": "partial"}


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
        charts_of=charts_of,
        tile_runs=_tile_runs,
        candidate_columns=CANDIDATE_COLUMNS,
        check_columns=CHECK_COLUMNS,
        width=WIDTH,
        height=HEIGHT,
    )
