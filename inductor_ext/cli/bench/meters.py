"""Time and memory, measured in the same way on a CPU and on a card."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.autograd import DeviceType, profiler

Work = Callable[[], object]

ROUNDS = 7
BLOCK_MS = 20.0  # calls are timed in blocks of about this long, over which a card's queue stays full


def cards_in_use() -> list[torch.device]:
    """A model may span several, none of which need be the current one."""
    return [torch.device("cuda", card) for card in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(card)]


def now_ms(devices: Iterable[torch.device]) -> float:
    """The time at which their work so far is done."""
    for device in devices:
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter() * 1e3


def median_ms(works: Sequence[Work], device: torch.device) -> list[float]:
    """They take turns, so that they share any drift of the machine."""

    def each_ms(work: Work, calls: int) -> float:
        start = now_ms([device])
        for _ in range(calls):
            work()
        return (now_ms([device]) - start) / calls

    calls = [math.ceil(BLOCK_MS / each_ms(work, 2)) for work in works]
    rounds = [list(map(each_ms, works, calls)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that it holds at once, results included. Only the profiler sees into the CPU's allocator."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or it logs an error on a machine without a card
    with profiler.profile(profile_memory=True, use_kineto=True) as seen:
        work()
    assert seen.kineto_results is not None
    kind = getattr(DeviceType, device.type.upper())
    events = (each for each in seen.kineto_results.events() if each.name() == "[memory]" and each.device_type() == kind)
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(changes, initial=0))
