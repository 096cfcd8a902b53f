"""Reports for a terminal, a pipe or a log."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console, ConsoleOptions, RenderableType
from rich.console import Group as Lines
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inductor_ext.records import Check
from inductor_ext.reporting import bench
from inductor_ext.reporting.groups import CANDIDATE_COLUMNS, CHECK_COLUMNS, Group, headline, short_path

STYLES = {"fused": "green", "matched": "cyan", "declined": "yellow", "rejected": "red", "FAILED": "red"}
STYLES |= {"gain": "green", "loss": "red"}
COLUMNS = ("status", "sites", "source", "module", "query", "kernel", "worst error / limit")
UNWRAPPED = 10_000  # a pipe has no width, and a path or reason that stays on one line can be searched for


def _text(value: str) -> Text:
    """Users' text is never read as markup or as terminal codes."""
    shown = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in value)
    return Text(shown, style=STYLES.get(value, ""))


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> Table:
    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False, header_style="dim")
    for row in rows:
        grid.add_row(*map(_text, row))
    for column in grid.columns:
        column.overflow = "fold"
    return grid


def _indented(part: RenderableType) -> Padding:
    return Padding(part, (0, 0, 0, 2), expand=False)


def _title(group: Group) -> Text:
    count = f" x{len(group.sites)}" if len(group.sites) > 1 else ""
    title = Text.assemble(_text(group.first.status), count, "  ", _text(group.source))
    title.stylize("bold")
    return title


def _row(group: Group) -> list[str]:
    site, worst = group.first, max(group.worst, key=Check.severity, default=None)
    check = f"{worst.error:.1e} / {worst.limit:.1e} {worst.tensor}" if worst else ""
    cells = (group.source, group.module, site.operands.get("query"), site.kernel, check)
    return [site.status, str(len(group.sites)), *(cell or "-" for cell in cells)]


@dataclass
class _Overview:
    """One row for each group or, where that is too wide for the terminal, a short entry."""

    groups: Sequence[Group]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        rows = table(map(_row, self.groups), COLUMNS)
        if console.measure(rows, options=options.update_width(UNWRAPPED)).maximum <= options.max_width:
            yield rows
            return
        for group in self.groups:
            yield _title(group)
            if known := [pair for pair in zip(COLUMNS[3:], _row(group)[3:]) if pair[1] != "-"]:
                yield _indented(table(known))


def summary(groups: Sequence[Group]) -> Lines:
    parts: list[RenderableType] = [Text(headline(groups), style="bold")]
    if groups:
        parts.append(_Overview(groups))
    for group in groups:
        if group.first.status in ("rejected", "declined"):
            parts += ["", _title(group), _indented(table(group.problem()))]
    if notes := dict.fromkeys(note for group in groups for note in group.notes):
        parts += ["", *(_text(f"Note: {note}") for note in notes)]
    return Lines(*parts)


def details(groups: Sequence[Group], launches: Callable[[str], Sequence[Sequence[str]]] = lambda _: ()) -> Lines:
    """`launches` gives the rows of a site's plans, by the site's id."""
    parts: list[RenderableType] = []
    for group in groups:
        parts += [_title(group), _indented(table(group.facts()))]
        for rows, header in (
            (group.candidates(), CANDIDATE_COLUMNS),
            (launches(group.first.id), ("pass", "launch", "grid")),
            (group.checks(), CHECK_COLUMNS),
        ):
            if rows:
                parts += ["", _indented(table(rows, header))]
        parts.append("")
    return Lines(*parts, Text(headline(groups), style="bold"))


def _compared(rows: Sequence[bench.Row]) -> Table:
    grid = table((), bench.COLUMNS)
    for row in rows:
        *figures, verdict = map(_text, row.cells)
        verdict.stylize(STYLES.get(row.outcome, ""))
        grid.add_row(*figures, verdict)
    return grid


def comparison(measured: bench.Bench) -> Lines:
    parts: list[RenderableType] = []
    for site in measured.sites:
        title = _text(short_path(site.source) + (f" x{len(site.ids)}" if len(site.ids) > 1 else ""))
        title.stylize("bold")
        parts += [title, _indented(table(site.facts())), ""]
        if rows := site.rows():
            parts += [_indented(_compared(rows)), ""]
    if rows := measured.rows():
        parts += [_compared(rows), ""]
    parts += [_text(f"Note: {note}") for note in measured.notes]
    parts += [_text(f"Steps timed: {measured.steps_timed()}"), _text(f"Measured on: {measured.device}")]
    return Lines(*parts, Text(measured.headline(), style="bold"))


def plain(content: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=UNWRAPPED, color_system=None, force_jupyter=False).print(content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(content: RenderableType, file: TextIO | None = None) -> None:
    """In colour and wrapped on a terminal, and plain elsewhere."""
    file = file or sys.stdout
    if file.isatty():
        Console(file=file).print(content)
    else:
        print(plain(content), file=file, flush=True)
