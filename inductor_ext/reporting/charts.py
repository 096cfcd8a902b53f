"""The page's charts over steps, in pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from inductor_ext.reporting.groups import Group

DECADES = range(-3, 2)  # of the errors' chart, as powers of ten of the limit
WIDTH, HEIGHT = 380, 180


@dataclass
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    steps: dict[int, float]  # the labelled steps, and where they are
    levels: dict[str, float]


def _chart(
    title: str, points: Iterable[tuple[str, int, float]], levels: dict[str, float], share: Callable[[float], float]
) -> Chart:
    """`points` are a line's name, a step and a value, of which the largest counts. `share` is of the height."""
    values: dict[str, dict[int, float]] = {}
    for name, step, value in points:
        by_step = values.setdefault(name, {})
        by_step[step] = max(by_step.get(step, value), value)
    first, last = min(map(min, values.values())), max(map(max, values.values()))

    def across(step: int) -> float:
        return round(WIDTH * ((step - first) / (last - first) if last > first else 0.5), 1)

    def down(value: float) -> float:
        return round(HEIGHT * (1 - share(value)), 1)

    lines = {name: [(across(step), down(line[step])) for step in sorted(line)] for name, line in values.items()}
    heights = {label: down(value) for label, value in levels.items()}
    return Chart(title, lines, {step: across(step) for step in (first, last)}, heights)


def _errors(group: Group) -> Chart | None:
    def share(fraction: float) -> float:
        low, high = DECADES[0], DECADES[-1]
        return (min(max(math.log10(fraction), low), high) - low) / (high - low) if fraction > 0 else 0.0

    points = [(check.tensor, check.step, check.severity()) for site in group.sites for check in site.history]
    levels = {f"{10.0**n:g}" if n else "limit": 10.0**n for n in DECADES}
    return _chart("Error as a share of its limit, by step", points, levels, share) if points else None


def _logits(group: Group) -> Chart | None:
    points = [
        (f"{site.module or 'attention'}{f' #{each.layer + 1}' if each.layer else ''}", each.step, each.value)
        for site in group.sites
        for each in site.logits
    ]
    if not points:
        return None
    values = [value for *_, value in points]
    low, high = min(0, math.floor(min(values))), max(1, math.ceil(max(values)))
    levels = {f"{value:.4g}": value for value in (low, (low + high) / 2, high)}
    return _chart("Largest logit, by step", points, levels, lambda value: (value - low) / (high - low))


def charts_of(group: Group) -> list[Chart]:
    return [chart for chart in (_errors(group), _logits(group)) if chart is not None]
