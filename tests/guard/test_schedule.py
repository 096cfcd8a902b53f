"""When checks happen, and that they disturb nothing."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext import lowerings
from inductor_ext.diagnosis import layers
from inductor_ext.guard import compare, schedule
from inductor_ext.lowerings import kernels
from tests.attention import DEVICE, assert_fused, compiled, evaluate, grid, plain, qkv, rand, sites


@pytest.fixture
def checks(monkeypatch):
    """The direction and the query of each check."""
    made = []

    def watch(name):
        real = getattr(compare, name)
        monkeypatch.setattr(
            compare,
            name,
            lambda a, original, *rest, **named: (
                made.append((name, original.inputs[0])) or real(a, original, *rest, **named)
            ),
        )

    watch("outputs")
    watch("gradients")
    return made


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(rand(16))

    def forward(self, x):
        return x + plain(x * self.gain, x, x)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
def test_layers_that_share_a_graph_are_each_checked(checks, recompute):
    layers, counts = [compiled(Layer(), check_every=3) for _ in range(4)], []
    for _ in range(5):
        x = rand(1, 8, 16)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=recompute == "reentrant") if recompute else layer(x)
        x.sum().backward()
        counts.append([sum(name == each for name, _ in checks) for each in ("outputs", "gradients")])
        checks.clear()
    # A reentrant checkpoint's first forward has no gradients, and so is a site of its own.
    count = 2 if recompute == "reentrant" else 1
    assert_fused(count)
    assert counts == [[4 * count, 4], [0, 0], [0, 0], [4 * count, 4], [0, 0]]


@pytest.mark.parametrize(("train", "repeats"), [(True, 1), (False, 1), (False, 2)])
def test_the_stack_is_read_only_until_the_first_step_is_over(checks, monkeypatch, train, repeats):
    class Caller(torch.nn.Module):
        def forward(self, x):
            for _ in range(repeats):
                x = attend(x)
            return x

    reads, read = [], schedule.calling_modules
    monkeypatch.setattr(schedule, "calling_modules", lambda: reads.append(0) or read())
    names, name = [], layers.current_layer
    monkeypatch.setattr(layers, "current_layer", lambda: names.append(0) or name())
    attend, counts = compiled(lambda x: plain(x, x, x)), []
    model = torch.nn.Sequential(Caller(), Caller(), Caller())
    for _ in range(3):
        evaluate(model, [rand(1, 8, 16, grad=train)])
        counts.append((len(reads), sum(name == "outputs" for name, _ in checks)))
        reads.clear(), checks.clear()
    assert_fused(3)
    assert len(names) == 1 + 3 * repeats + 1, "the report reads it for the compile, the first step and one call more"
    # Without a backward, only the next step's first call shows that the first is over.
    assert counts == [(3 * repeats, 3), (0 if train else 1, 0), (0, 0)]


def test_a_round_that_is_brought_forward_within_a_call_does_not_put_off_the_next():
    plan, kernel = schedule.Schedule(1), schedule.BucketKernel((), "triton")
    plan.count_call()
    plan.bring_forward()
    plan.forward_checked(True, kernel, conclusive=True)
    assert plan.forward_is_due(plan.count_call(), kernel)


def test_layers_that_were_not_counted_are_reached_in_turn():
    plan, reached, kernel = schedule.Schedule(120), [], schedule.BucketKernel((), "triton")
    for call in range(6 * 120):
        if plan.forward_is_due(plan.count_call(), kernel):
            plan.forward_checked(True, kernel, conclusive=True)
            reached.append(call % 6)
    assert len(reached) == 7 and set(reached) == set(range(6))


def test_gradients_are_checked_inside_a_higher_order_operator():
    region, args = torch.compiler.nested_compile_region(plain), qkv(1, 8, 16)
    torch.testing.assert_close(evaluate(compiled(lambda *args: region(*args)), args), evaluate(plain, args))
    assert_fused()
    assert sites()[0].latest["grad_query"].passed


def test_a_new_kernel_is_checked_on_its_first_call(checks, monkeypatch):
    fn, args = compiled(plain), qkv(1, 8, 16, grad=False)
    fn(*args)
    lower = kernels.lower
    monkeypatch.setattr(kernels, "lower", lambda *args: replace(lower(*args), kernel="another"))
    lowerings.clear_caches()
    fn(*args)
    lowerings.clear_caches()
    assert len(checks) == 2


def test_zero_gradients_are_noted_and_tried_ever_less_often(checks):
    fn, args = compiled(plain), qkv(1, 4, 16)
    for _ in range(30):
        (fn(*args) * 0).sum().backward()
    assert sum(name == "gradients" for name, _ in checks) == 18 and "put off" in sites()[0].notes[0]
    inductor_ext.recheck()
    fn(*args).sum().backward()
    assert not sites()[0].notes and sites()[0].latest["grad_value"].passed


def test_a_function_that_has_seen_two_settings_is_not_mistaken_for_a_new_one():
    def new():
        return torch.compile(plain, backend="inductor_ext", dynamic=False)

    old, short, long = new(), qkv(1, 4, 16, grad=False), qkv(1, 8, 16, grad=False)
    with inductor_ext.config.patch(guard="off"):
        old(*short)
    old(*long)
    new()(*short)
    assert [bool(site.history) for site in sites()] == [False, True, True]


def test_recheck_and_new_shape_buckets(checks):
    fn = compiled(plain, dynamic=True)
    counts = []
    for length in (20, 21, 22, 300, 20):
        fn(*qkv(2, 3, length, 16, grad=False))
        counts.append(len(checks))
    assert counts == [1, 1, 1, 2, 2]
    inductor_ext.recheck()
    fn(*qkv(2, 3, 20, 16, grad=False))
    assert len(checks) == 3


def test_reset_forgets_sites_until_they_run_again(checks):
    fn, args = compiled(plain), qkv(1, 8, 16, grad=False)
    fn(*args)
    inductor_ext.reset()
    assert not sites()
    fn(*args)
    assert_fused()
    assert len(checks) == 2 and sites()[0].calls == 1


def test_checks_change_neither_results_nor_random_numbers():
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.2) @ v

    args, runs = qkv(2, 2, 24, 16), []
    for guard in ("accuracy", "off"):
        torch.manual_seed(5)
        step = compiled(fn, guard=guard, check_every=1, kernel="template")
        runs.append([*evaluate(step, args), *evaluate(step, args), torch.rand(4, device=DEVICE), torch.rand(4)])
    assert_fused(2)
    assert len(sites()[0].history) == 8 and not sites()[1].history
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_memory_is_linear_at_65536_tokens():
    def fn(q, k, v):
        i, j = grid(q.shape[-2])
        return (q @ k.mT / 8).masked_fill(j > i, -torch.inf).softmax(-1) @ v

    args = qkv(1, 2, 65536, 64, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate(compiled(fn), args)
    assert_fused()
    assert sites()[0].latest.keys() == {"output", "grad_query", "grad_key", "grad_value"}
    # One head's scores would be 8 GiB.
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 2**30


@pytest.mark.gpu
def test_no_host_sync_between_checks():
    def fn(q, k, v, mask):
        return F.dropout((q @ k.mT / 8 + mask).softmax(-1), 0.1) @ v

    step, args = compiled(fn), qkv(2, 4, 512, 64, dtype=torch.bfloat16)
    mask = torch.full((512, 512), -torch.inf, device=DEVICE, dtype=torch.bfloat16).triu(1)
    for mode in ("default", "default", "error", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            step(*args, mask).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_fused()
