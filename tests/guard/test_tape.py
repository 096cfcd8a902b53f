"""A check that is replayed from a tape is the check that it stands for."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.guard.reference import replay, tape
from tests.attention import DEVICE, assert_fused, compiled, evaluate, grid, plain, qkv, rand, sites, statuses
from tests.faults import WRONG_SCALE

pytestmark = pytest.mark.core


def recorded(function, *arguments):
    return tape.record(function, arguments)[1]


def numbers(*shape):
    return torch.randn(shape, device=DEVICE)


def with_gradient(x, scale):
    x = x.requires_grad_()
    return torch.autograd.grad((x.softmax(0) * scale).square().sum(), x)[0]


def with_writes(x, scale):
    first, second = torch.zeros(4, device=DEVICE), torch.zeros(4, device=DEVICE)
    before = first + scale
    first[1:].add_(x[1:])
    return torch.stack([before, first + scale, second])


def with_constants(x, scale):
    at = torch.arange(4, device=DEVICE)
    return torch.stack([x[at.flip(0)] * scale, at * 1, at * 1.5, x.max(0).values.expand(4)])


@pytest.mark.parametrize("function", [with_gradient, with_writes, with_constants])
def test_a_replay_gives_the_functions_results_on_other_numbers(function):
    again = recorded(function, numbers(4), 3.0)
    for x in (numbers(4), numbers(4)):
        assert torch.equal(again((x, 3.0)), function(x.clone(), 3.0))


OUTSIDE = torch.ones(4, device=DEVICE)
UNTAPED = {
    "number": lambda x: x * x[0].item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "mask": lambda x: x[x > 0],
    "random": lambda x: x + torch.rand(4, device=DEVICE),
    "other tensor": lambda x: x + OUTSIDE,
}


@pytest.mark.parametrize("name", UNTAPED)
def test_what_a_tape_cannot_repeat_has_none(name):
    assert recorded(UNTAPED[name], numbers(4)) is None


def test_a_replay_that_would_take_another_way_says_so():
    x, y = numbers(4), numbers(4)
    again = recorded(lambda x, y: x + y if torch.equal(x, y) else x - y, x, x.clone())
    assert torch.equal(again((y, y)), 2 * y)
    with pytest.raises(tape.Diverged):
        again((x, y))


def test_a_tape_keeps_no_argument_and_no_large_result():
    kept = []

    def function(x):
        kept.extend(map(weakref.ref, (x.untyped_storage(), (large := x.new_ones(2**17)).untyped_storage())))
        return x + large.sum()

    again = recorded(function, numbers(4))
    assert [each() for each in kept] == [None, None]
    assert all(each.numel() == 1 for each in again.__globals__.values() if isinstance(each, torch.Tensor))


def grouped(q, k, v, bias):
    i, j = grid(q.shape[-2])
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    return F.dropout((q @ k.mT / 4 + bias).masked_fill(i < j, -torch.inf).softmax(-1), 0.1) @ v


def test_replayed_checks_find_the_same_errors_to_the_last_bit(monkeypatch):
    replays, record = [], tape.record

    def counting(*arguments):
        results, again = record(*arguments)
        return results, lambda given: replays.append(again) or again(given)

    def history(plain_runs):
        monkeypatch.setattr(replay, "PLAIN_RUNS", plain_runs)
        inductor_ext.reset()
        torch.manual_seed(0)
        for _ in range(3):
            evaluate(step, [rand(1, 2, 24, 16), *qkv(1, 1, 24, 16)[1:], rand(24, 24)])
        assert_fused()
        return sites()[0].history

    monkeypatch.setattr(tape, "record", counting)
    step = compiled(grouped, check_every=1, kernel="template")
    assert history(plain_runs=0) == history(plain_runs=100) and len(replays) == 4


def test_a_replayed_check_rejects_a_fault(plant):
    step, args = compiled(plain, check_every=1, kernel="template", on_reject="ignore"), qkv(1, 1, 16, 16, grad=False)
    for _ in range(replay.PLAIN_RUNS + 2):
        step(*args)
    assert_fused()
    plant(*WRONG_SCALE)
    step(*args)
    assert statuses() == ["rejected"]
