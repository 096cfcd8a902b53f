"""When checks happen, and that they disturb nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext import lowerings
from inductor_ext.guard import compare
from inductor_ext.guard.callers import Callers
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
                made.append((name, original.leaves[0])) or real(a, original, *rest, **named)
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


def test_callers_are_told_apart_wherever_they_lie_on_the_stack():
    class Calls(torch.nn.Module):
        def forward(self, then):
            return then()

    def deep(count, then):
        return deep(count - 1, then) if count else then()

    callers, a, b = Callers(), Calls(), Calls()
    ask = lambda: callers()  # noqa: E731
    for _ in range(2):
        assert [a(ask), b(ask), ask(), deep(3, ask)] == [(id(a),), (id(b),), (), ()]
        assert [a(lambda: b(ask)), deep(9, lambda: b(ask)), b(ask)] == [(id(b), id(a)), (id(b),), (id(b),)]


def test_gradients_are_checked_inside_a_higher_order_operator():
    region, args = torch.compiler.nested_compile_region(plain), qkv(1, 8, 16)
    torch.testing.assert_close(evaluate(compiled(lambda *args: region(*args)), args), evaluate(plain, args))
    assert_fused()
    assert sites()[0].latest["grad_query"].passed


def test_a_new_kernel_is_checked_on_its_first_call(checks, monkeypatch):
    fn, args = compiled(plain), qkv(1, 8, 16, grad=False)
    fn(*args)
    real, launches = lowerings.Kernels.forward, []
    monkeypatch.setattr(lowerings.Kernels, "forward", lambda *args: launches.append(0) or real(*args))
    monkeypatch.setattr(lowerings.Kernels, "choice", lambda *args: len(launches))
    fn(*args)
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
