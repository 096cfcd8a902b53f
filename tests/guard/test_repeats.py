"""Repeated calls reuse a bound plan, and must give what a first call gives."""

import math

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import lowerings
from inductor_ext.lowerings import kernels
from inductor_ext.runtime.launcher import Prepared
from tests.attention import DEVICE, assert_agrees, assert_fused, compiled, evaluate, plain, qkv, rand

BF16 = torch.bfloat16
# On a card: large enough for the Hopper kernels, whose backward sums dQ in the memory of what was saved.
HEADS, LENGTH, WIDTH = (16, 1024, 128) if DEVICE == "cuda" else (2, 12, 16)
LAST_BIT = {"rtol": 2**-7, "atol": 1e-4}  # sums by atomics have no fixed order


@pytest.fixture
def ways(monkeypatch):
    """For each run of a plan: whether it was newly planned, newly bound to the call's sizes, or reused."""
    taken, planned, prepared = [], [], set()
    lower, run = kernels.lower, Prepared.__call__

    def noted(self, *args):
        if self._layouts:  # the watch sends its peaks with none
            taken.append("planned" if planned else "reused" if self in prepared else "bound")
            planned.clear(), prepared.add(self)
        return run(self, *args)

    lowerings.clear_caches()
    monkeypatch.setattr(kernels, "lower", lambda *args: planned.append(True) or lower(*args))
    monkeypatch.setattr(Prepared, "__call__", noted)
    return taken


def agree(run, fn, args):
    assert_agrees(evaluate(run, args), evaluate(fn, args), evaluate(fn, args, wide=True))


def packed(x, keep):
    q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
    return (q @ k.mT / 4).masked_fill(~keep[3:], -math.inf).softmax(-1) @ v


@pytest.mark.slow
def test_views_and_a_block_mask_follow_new_tensors(ways):
    run = compiled(packed)
    for _ in range(4):
        ways.clear()
        keep = (torch.rand(LENGTH + 3, LENGTH, device=DEVICE) > 0.5).index_fill_(1, torch.tensor(0, device=DEVICE), 1)
        agree(run, packed, (rand(2, LENGTH, 3, HEADS, WIDTH, dtype=BF16), keep))
    assert_fused()
    assert ways == ["reused"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(HEADS, 1, 1), (4, 1, 1, LENGTH), (HEADS, LENGTH, LENGTH)], ids=["by head", "by key", "by pair"]
)
def test_learned_tensors_and_shared_keys(ways, shape):
    def gained(q, k, v, gain):
        return (q @ k.mT / 16 * gain).softmax(-1) @ v

    run = compiled(gained)
    for _ in range(3):
        ways.clear()
        q, k, v = (rand(4, heads, LENGTH, WIDTH // 2, dtype=BF16) for heads in (HEADS, 1, 1))
        agree(run, gained, (q, k, v, rand(*shape, dtype=BF16)))
    assert_fused()
    assert ways == ["reused"] * 2


def test_a_misaligned_operand_gets_a_plan_of_its_own(ways):
    run, args = compiled(plain, guard="off"), qkv(1, HEADS, LENGTH, WIDTH, dtype=BF16, grad=False)
    for _ in range(3):
        run(*args)
    odd = rand(args[0].numel() + 1, dtype=BF16, grad=False)[1:].view_as(args[0])
    agree(run, plain, (odd, *args[1:]))
    assert_fused()
    assert ways == ["planned", "reused", "reused", "planned"]


def test_a_new_length_needs_no_new_plan(ways):
    run = compiled(plain, guard="off", dynamic=True)
    for length in range(LENGTH + 1, LENGTH + 4):
        agree(run, plain, qkv(2, HEADS, length, WIDTH, dtype=BF16))
    assert_fused()
    assert ways == ["planned"] * 2 + ["bound"] * 4


def test_a_gradient_with_other_strides(ways):
    run, args = compiled(plain), qkv(1, 2, 12, 16)
    for _ in range(3):
        evaluate(run, args)
    assert ways[-2:] == ["reused"] * 2
    grad = rand(1, 2, 16, 12, grad=False).mT
    torch.testing.assert_close(*(torch.autograd.grad(fn(*args), args, grad) for fn in (run, plain)))
    assert_fused()


@torch._functorch.config.patch(donated_buffer=False)  # or torch would refuse to retain
def test_a_retained_graph_gives_its_gradients_again(ways, monkeypatch):
    def spoil_what_is_given_up(self, tensors, into=(), donate=False):
        results = run_plan(self, tensors, into, donate)
        if "DO" in self.views:
            self.views["OUT32"].of(tensors).data.mul_(not donate)
            given_up.append(donate)
        return results

    run_plan, given_up = Prepared.__call__, []
    monkeypatch.setattr(Prepared, "__call__", spoil_what_is_given_up)  # as only the Hopper kernels do
    run, args = compiled(plain), qkv(2, HEADS, LENGTH, WIDTH, dtype=BF16)
    for _ in range(3):
        want = evaluate(run, args)[1:]
    out = run(*args)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    for retain in (True, True, True, False):
        torch.testing.assert_close(list(torch.autograd.grad(out, args, grad, retain_graph=retain)), want, **LAST_BIT)
    assert_fused()
    assert ways[-2:] == ["reused"] * 2 and given_up[-6:] == [True, True, False, False, False, True]


def test_dropout_is_fresh_and_the_same_in_the_backward(ways):
    run = compiled(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v)
    q, k, _ = qkv(1, 1, 16, 16, std=0.3)
    eye, outputs = torch.eye(16, device=DEVICE)[None, None].requires_grad_(), []
    for _ in range(4):
        outputs.append(run(q, k, eye))
        torch.testing.assert_close(torch.autograd.grad(outputs[-1], eye, eye.clone())[0], outputs[-1].mT)
    assert_fused()
    assert ways[-4:] == ["reused"] * 4 and not torch.equal(*outputs[-2:])


@pytest.mark.gpu
def test_a_step_needs_little_more_memory_than_its_results():
    run, args = compiled(plain, kernel="template"), qkv(4, 16, 2048, 128, dtype=BF16)
    grad = torch.randn_like(args[0])
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(run(*args), args, grad)
    assert_fused()
    # The output, its float32 copy, three gradients, and a few numbers for each row.
    assert torch.cuda.max_memory_allocated() - before < 6.2 * grad.nbytes
