"""By default, scheduled checks take a small share of the time, and reach every site."""

from types import SimpleNamespace

import pytest

from inductor_ext.guard import pace
from inductor_ext.guard.schedule import BucketKernel, Schedule
from inductor_ext.runtime import registry
from tests.attention import compiled, plain, qkv, sites

STEPS, CHECK_SECONDS = 20_000, 0.025
KERNEL = BucketKernel((3, 7, 7), "triton")


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize(("step_seconds", "rounds"), [(0.005, range(5, 7)), (0.5, range(100, 102))])
def test_short_steps_are_checked_more_seldom_and_all_sites_together(monkeypatch, replays, step_seconds, rounds):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shared = pace.Pace()
    checked = {Schedule(199, count_layers=False, pace=shared): [] for _ in range(4)}
    for step in range(STEPS):
        clock.now += step_seconds
        is_replayed = replays and not any(schedule.wants_next_call() for schedule in checked)
        for schedule, steps in checked.items():
            if is_replayed:
                schedule.count_replay()
            elif schedule.forward_is_due(schedule.count_call(), KERNEL):
                with shared.charging():
                    clock.now += CHECK_SECONDS
                schedule.forward_checked(True, KERNEL, conclusive=True)
                steps.append(step)
    first, *others = checked.values()
    assert len(first) in rounds and all(steps == first for steps in others)
    assert clock.now < 1.01 * STEPS * step_seconds


@pytest.mark.parametrize(("flags", "is_paced"), [({}, True), ({"check_every": 200}, False)])
def test_an_interval_that_the_user_sets_is_kept(quick, flags, is_paced):
    compiled(plain, **flags)(*qkv(1, 1, 16, 16, grad=False))
    assert (registry.fused(sites()[0].id).schedule._pace is pace.PACE) == is_paced
