"""Clocks and memory meters. On a CPU they only show that the benchmark runs."""

from __future__ import annotations

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Step = Callable[[], object]


def finish() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def host_ms(step: Step, calls: int = 7) -> float:
    """Median time for Python to issue the step, without waiting for the card."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    finish()
    return statistics.median(times) * 1e3


def wall_ms(step: Step, calls: int = 1) -> float:
    """Mean time of steps in a row, until the card has finished them."""
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    finish()
    return (time.perf_counter() - start) * 1e3 / calls


def launched_ms(step: Step, window_ms: float) -> float:
    """Median time of the step as launched from Python, with a cold L2 cache."""
    if not torch.cuda.is_available():
        return host_ms(step, calls=1)
    from triton.testing import do_bench

    return do_bench(step, warmup=window_ms / 4, rep=window_ms, return_mode="median")


def captured(step: Step) -> Step:
    """What replays the step's CUDA graph, which holds no host overhead. On a CPU, the step itself."""
    if not torch.cuda.is_available():
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def replayed_ms(step: Step, window_ms: float) -> float:
    return launched_ms(captured(step), window_ms)


def kernels_us(step: Step, replays: int = 21) -> dict[str, list[float]]:
    """By kernel, the median time of each of its launches in a replay with a cold L2 cache. Empty on a CPU."""
    if not torch.cuda.is_available():
        return {}
    replay, larger_than_l2 = captured(step), torch.empty(2**28, dtype=torch.int8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(replays):
            larger_than_l2.bitwise_not_()
            replay()
        finish()
    times: dict[str, list[float]] = defaultdict(list)
    for event in sorted(profile.events() or [], key=lambda event: event.time_range.start):
        if event.device_type.name == "CUDA" and "bitwise_not" not in event.name:
            times[event.name].append(event.time_range.elapsed_us())
    launches = {name: round(len(each) / replays) for name, each in times.items()}
    return {
        name: [statistics.median(times[name][at::count]) for at in range(count)] for name, count in launches.items()
    }


def peak_mib(step: Step) -> tuple[float, float]:
    """Memory in use before the step, and its peak during the step."""
    if not torch.cuda.is_available():
        return 0.0, 0.0
    gc.collect()  # or garbage freed during the step would hide some of its memory
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return before / 2**20, torch.cuda.max_memory_allocated() / 2**20


def graph_pools_mib() -> float:
    """The memory that CUDA graphs keep for themselves."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_available() else []
    return float(sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))) / 2**20


class Stopwatch:
    """Host seconds in each named part. A part inside another counts for the inner one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner

    def timed(self, name: str, owner: type, *methods: str) -> dict[str, Any]:
        """Stand-ins for the methods, which count for that part."""
        return {method: self.part(name)(getattr(owner, method)) for method in methods}

    def wrap(self, name: str, owner: type, *methods: str) -> None:
        for method, timed in self.timed(name, owner, *methods).items():
            setattr(owner, method, timed)
