"""What `inductor-ext bench` measures, and the rows in which every format shows it."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

COLUMNS = ("", "stock Inductor", "inductor_ext", "")
_BRIEF_MS = 250  # of steps on one side
SAME = 1.05  # a ratio below this is not called a difference


@dataclass(frozen=True)
class Row:
    """One figure on both sides. Less is better."""

    name: str
    stock: float | None
    ours: float | None
    format: Callable[[float], str]
    words: tuple[str, str]  # for a gain and for a loss
    is_clear: bool = True

    @property
    def outcome(self) -> Literal["gain", "loss", "same", ""]:
        if self.stock is None or self.ours is None:
            return ""
        if not self.is_clear or max(self.stock, self.ours) <= SAME * min(self.stock, self.ours):
            return "same"
        return "gain" if self.ours < self.stock else "loss"

    @property
    def verdict(self) -> str:
        if self.stock is None or self.ours is None:
            return ""
        if self.outcome == "same":
            return "about the same" if self.is_clear else "no clear difference"
        low, high = sorted((self.stock, self.ours))
        return (f"{high / low:.2f}x " if low else "") + self.words[self.outcome == "loss"]

    @property
    def cells(self) -> tuple[str, ...]:
        return self.name, *("-" if x is None else self.format(x) for x in (self.stock, self.ours)), self.verdict

    @property
    def bars(self) -> list[float]:
        """Each side as a share of the larger. There are none without both."""
        if self.stock is None or self.ours is None or not (most := max(self.stock, self.ours)):
            return []
        return [self.stock / most, self.ours / most]


def _milliseconds(ms: float) -> str:
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


def _bytes(size: float) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


_TIME, _SIZE = ("faster", "slower"), ("less", "more")


@dataclass
class Side:
    """One site under one compiler. Errors are against float64, as shares of the reference's norm."""

    forward_ms: float
    backward_ms: float | None
    peak_bytes: int
    output_error: float | None
    gradient_error: float | None  # of the worst gradient

    @property
    def ms(self) -> float:
        return self.forward_ms + (self.backward_ms or 0.0)


@dataclass
class SiteBench:
    """One call of a site, which stands for the identical layers in `ids`."""

    ids: list[str]
    source: str
    module: str
    query: str
    share: float | None = None  # of our step, for all those layers
    stock: Side | None = None
    ours: Side | None = None
    notes: list[str] = field(default_factory=list)

    def facts(self) -> list[tuple[str, str]]:
        share = "" if self.share is None else f"{_percent(self.share)} of the step"
        rows = [("module", self.module), ("query", self.query), ("takes", share), *(("note", x) for x in self.notes)]
        return [(label, value) for label, value in rows if value]

    def rows(self) -> list[Row]:
        trains = self.ours is not None and self.ours.backward_ms is not None
        figures: list[tuple[str, str, Callable[[float], str], tuple[str, str]]] = [
            ("forward", "forward_ms", _milliseconds, _TIME),
            *[("forward and backward", "ms", _milliseconds, _TIME)] * trains,
            ("peak memory", "peak_bytes", _bytes, _SIZE),
            ("output error", "output_error", "{:.1e}".format, _SIZE),
            ("gradient error", "gradient_error", "{:.1e}".format, _SIZE),
        ]
        rows = (
            Row(name, getattr(self.stock, figure, None), getattr(self.ours, figure, None), format, words)
            for name, figure, format, words in figures
        )
        return [row for row in rows if row.ours is not None]


@dataclass
class Bench:
    device: str
    # The script's own steps, apart from those that compiled something.
    stock_steps_ms: list[float]
    our_steps_ms: list[float]
    attention_share: float | None  # of our step, in fused sites
    sites: list[SiteBench]
    notes: list[str] = field(default_factory=list)

    def step(self) -> Row:
        """The medians. A difference is clear if the middle halves of the two sides' steps do not overlap."""
        sides = sorted(self.stock_steps_ms), sorted(self.our_steps_ms)
        stock, ours = (statistics.median(side) if side else None for side in sides)
        middles = sorted((side[len(side) // 4], side[-1 - len(side) // 4]) for side in sides if side)
        return Row("whole step", stock, ours, _milliseconds, _TIME, len(middles) < 2 or middles[0][1] < middles[1][0])

    def rows(self) -> list[Row]:
        return [step] if (step := self.step()).ours is not None else []

    def steps_timed(self) -> str:
        """What the step's verdict rests on."""
        sides = {"with inductor_ext": self.our_steps_ms, "under stock Inductor": self.stock_steps_ms}
        timed = {name: steps for name, steps in sides.items() if steps}
        found = "; ".join(
            f"{len(x)} {name}, {_milliseconds(min(x))} to {_milliseconds(max(x))}" for name, x in timed.items()
        )
        is_brief = any(sum(steps) < _BRIEF_MS for steps in timed.values())
        return f"{found}. A busy moment can distort so short a run: raise --steps" if is_brief else found or "none"

    def headline(self) -> str:
        step, found = self.step(), []
        if not step.is_clear:
            found.append("The step shows no clear difference from stock Inductor's: its times overlap.")
        elif step.outcome == "same":
            found.append("The step takes about as long as under stock Inductor.")
        elif step.outcome:
            found.append(f"The step is {step.verdict} than under stock Inductor.")
        if self.attention_share is not None:
            found.append(f"Fused attention takes {_percent(self.attention_share)} of {'it' if found else 'the step'}.")
        return " ".join(found) or "The step was not timed."
