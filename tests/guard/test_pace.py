"""By default, scheduled checks take a small share of the time, and reach every site."""

import os
import time
from types import SimpleNamespace

import pytest

from inductor_ext.guard import pace
from inductor_ext.guard.schedule import BucketKernel, Schedule
from inductor_ext.runtime import registry
from tests.attention import compiled, plain, qkv, sites

STEPS, CHECK_SECONDS = 20_000, 0.025
KERNEL = BucketKernel((3, 7, 7), "triton")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(busy=0.0, idle=0.0)
    clocks = SimpleNamespace(monotonic=lambda: clock.busy + clock.idle, process_time=lambda: clock.busy)
    monkeypatch.setattr(pace, "time", clocks)
    return clock


def checked_steps(clock, step_seconds, idle_seconds=0.0, replays=False, count=4, steps=STEPS):
    """For each site."""
    shared = pace.Pace()
    checked = {Schedule(199, count_layers=False, pace=shared): [] for _ in range(count)}
    for step in range(steps):
        clock.busy, clock.idle = clock.busy + step_seconds, clock.idle + idle_seconds
        is_replayed = replays and not sum(schedule.wants_next_call() for schedule in checked)
        for schedule, found in checked.items():
            if is_replayed:
                schedule.count_replay()
            elif schedule.forward_is_due(schedule.count_call(), KERNEL):
                with shared.charging():
                    clock.busy += CHECK_SECONDS
                schedule.forward_checked(True, KERNEL, conclusive=True)
                found.append(step)
    return list(checked.values())


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize(
    ("step_seconds", "idle_seconds", "rounds"),
    [(0.005, 0, range(5, 7)), (0.005, 1, range(5, 7)), (0.5, 0, range(100, 102))],
)
def test_short_steps_are_checked_more_seldom(clock, replays, step_seconds, idle_seconds, rounds):
    assert all(len(steps) in rounds for steps in checked_steps(clock, step_seconds, idle_seconds, replays))
    assert clock.busy < 1.01 * STEPS * step_seconds


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_process_goes_by_its_own_clock(monkeypatch):
    monkeypatch.setattr(pace.PACE, "_began", (time.monotonic(), time.process_time()))
    monkeypatch.setattr(pace.PACE, "_spent", 0.0)
    if not (child := os.fork()):
        os._exit(pace.PACE.round_after(pace.PACE._round) is None)
    assert os.waitpid(child, 0)[1] == 0


def test_sites_take_turns_and_keep_their_interval(clock):
    assert checked_steps(clock, 0.5, steps=500) == [[0, 199 + site, 398 + site] for site in range(4)]


def test_sites_share_the_step_that_leaves_their_cuda_graph(clock):
    assert checked_steps(clock, 0.5, replays=True, steps=500) == [[0, 199, 398]] * 4


def test_more_sites_than_an_interval_has_steps_are_all_reached(clock):
    assert min(map(len, checked_steps(clock, 60, count=250, steps=700))) >= 3


@pytest.mark.parametrize(("flags", "is_paced"), [({}, True), ({"check_every": 200}, False)])
def test_an_interval_that_the_user_sets_is_kept(quick, flags, is_paced):
    compiled(plain, **flags)(*qkv(1, 1, 16, 16, grad=False))
    assert (registry.fused(sites()[0].id).schedule._pace is pace.PACE) == is_paced
