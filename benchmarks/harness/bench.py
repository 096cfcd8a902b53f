"""What a worker needs of a benchmark."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from unittest import mock

import torch

import inductor_ext
from benchmarks.harness import timing
from inductor_ext.runtime.runner import SiteRunner

Row = dict[str, Any]


class Unsupported(Exception):
    """This side cannot run this case."""


class Absent(Unsupported):
    """This side's library is not installed."""


@dataclass(frozen=True)
class Job:
    """The sides of one case that share a process."""

    suite: str
    case: str
    sides: tuple[str, ...]
    tiny: bool
    window_ms: float
    profile: bool = False


class Bench(Protocol):
    def prepare(self, side: str) -> Row:
        """Compile and run the side once, while other workers do the same."""

    def measure(self, side: str) -> Row:
        """Time the side, alone on the card."""


def compiled(fn: Callable[..., Any], side: str) -> Callable[..., Any]:
    if side == "template":
        return torch.compile(fn, backend="inductor_ext", dynamic=False, options={"inductor_ext.kernel": "template"})
    if side in ("inductor_ext", "sdpa_ext"):
        return torch.compile(fn, backend="inductor_ext", dynamic=False)
    return torch.compile(fn, dynamic=False, mode="max-autotune-no-cudagraphs" if side == "flex_tuned" else None)


@contextmanager
def timing_ops() -> Iterator[dict[str, list[float]]]:
    """By operator of ours, the host's seconds in each of its calls meanwhile."""
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = op(*arguments)
            times[name].append(time.perf_counter() - start)
            return result

        return call

    ops = {name: timed(name, getattr(SiteRunner, name)) for name in ("block_mask", "forward", "backward")}
    with mock.patch.multiple(SiteRunner, **ops):  # type: ignore[call-overload]
        yield times


def op_host_us(step: Callable[[], object], calls: int) -> dict[str, float]:
    """The median host time of each of our ops that the step calls. Autograd stays on this thread meanwhile."""
    with timing_ops() as times, torch.autograd.set_multithreading_enabled(False):
        timing.host_ms(step, calls)
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


@contextmanager
def noting_sites(row: Row, known: set[str]) -> Iterator[None]:
    """Add to `known` the sites that the block finds or calls, and describe all of `known` in the row."""
    before = {site.id: site.calls for site in inductor_ext.report().sites}
    yield
    sites = inductor_ext.report().to_dict()["sites"]
    known.update(site["id"] for site in sites if site["calls"] != before.get(site["id"]))
    shown = ("status", "reason", "notes", "kernel", "tiles", "candidates", "worst")
    if known:
        row["sites"] = [{key: site[key] for key in shown} for site in sites if site["id"] in known]
