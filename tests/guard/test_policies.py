"""What each policy keeps and rejects."""

import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import FusionRejectedWarning
from inductor_ext.guard import compare, sampling
from inductor_ext.guard.reference import sampled
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    check,
    compiled,
    distance,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    sites,
    statuses,
)

pytestmark = pytest.mark.core

BF16 = torch.bfloat16


def standard(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def test_large_inputs_are_kept_by_accuracy_though_far_from_eager():
    site = check(standard, *qkv(1, 2, 128, 64, dtype=BF16, std=5))
    assert site.latest["output"].error < site.latest["output"].eager_error / 4


@pytest.mark.parametrize(("factor", "status"), [(0.95, "rejected"), (1.05, "fused")])
def test_a_rejection_under_parity_gives_the_difference_in_the_units_of_atol(factor, status):
    args, flags = (
        qkv(1, 2, 32, 64, dtype=BF16, std=5, grad=False),
        {"guard": "parity", "rtol": 0, "on_reject": "ignore"},
    )
    compiled(standard, atol=1e-3, kernel="template", **flags)(*args)
    difference, _, limit = map(float, re.findall(r"(?:by|is) ([\d.e+-]+)", inductor_ext.report().sites[0].reason))
    assert limit == 1e-3
    inductor_ext.reset()
    compiled(standard, atol=factor * difference, kernel="template", **flags)(*args)
    assert statuses() == [status]


def test_large_inputs_are_rejected_by_parity():
    args = qkv(1, 2, 128, 64, dtype=BF16, std=5)
    with pytest.warns(FusionRejectedWarning, match="atol"):
        got = evaluate(compiled(standard, guard="parity", atol=1e-3, rtol=1e-3), args)
    assert statuses() == ["rejected"] and all(map(torch.equal, got, evaluate(standard, args)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_parity_keeps_ordinary_inputs_at_its_defaults(dtype):
    check(biased, *qkv(1, 2, 64, 16, dtype=dtype), rand(64, 64, dtype=dtype), guard="parity")


@pytest.mark.parametrize("fn", [biased, F.scaled_dot_product_attention], ids=["plain", "sdpa"])
def test_zero_tolerance_gives_eagers_bits(fn):
    args = (*qkv(2, 2, 32, 16, dtype=BF16), rand(32, 32, dtype=BF16, grad=False))
    got = evaluate(compiled(lambda *a: fn(*a), guard="parity", atol=0, rtol=0, on_reject="ignore"), args)
    assert statuses() == ["rejected"] and all(map(torch.equal, got, evaluate(fn, args)))


def test_offset_keys_and_values_leave_dq_no_worse_than_eagers():
    args = rand(1, 2, 512, 64, dtype=BF16), *(rand(1, 2, 512, 64, dtype=BF16, mean=8) for _ in range(2))
    ours, eager, truth = (
        evaluate(*each)[1].double() for each in ((compiled(standard), args), (standard, args), (standard, args, True))
    )
    assert statuses() == ["fused"]
    assert (ours - truth).norm() <= (eager - truth).norm()


def test_an_overflow_that_only_eager_has_rejects():
    args = qkv(1, 1, 16, 16, dtype=torch.float16, std=200, grad=False)
    with pytest.warns(FusionRejectedWarning, match="NaN or infinity"):
        got = compiled(plain)(*args)
    assert got.isnan().any() and torch.equal(got.isnan(), plain(*args).isnan())


@pytest.mark.parametrize("scale", [2.0**14, math.inf])
def test_a_loss_scale_that_overflows_does_not_reject(scale):
    args = qkv(1, 2, 32, 16, dtype=torch.float16, std=2)
    fn, grad = compiled(plain), rand(1, 2, 32, 16, dtype=torch.float16, grad=False).clamp(-3, 3)
    assert not all(each.isfinite().all() for each in torch.autograd.grad(plain(*args), args, grad * scale))
    torch.autograd.grad(fn(*args), args, grad * scale)
    torch.autograd.grad(fn(*args), args, grad)
    assert_fused()
    assert sites()[0].latest["grad_query"].passed


@pytest.mark.parametrize("dtype, fill", [(torch.float16, -65504.0), (BF16, -1e4), (torch.float32, -1e9)])
def test_wholly_masked_rows_are_uniform_and_do_not_blunt_the_guard(dtype, fill):
    args = (*qkv(1, 2, 32, 16, dtype=dtype), torch.where(grid(32)[0] > grid(32)[1] + 4, 0.0, fill).to(dtype))
    got = evaluate(compiled(biased), args)
    assert_fused()
    assert all(distance(ours, eager) < 0.03 for ours, eager in zip(got, evaluate(biased, args)))
    assert sites()[0].latest["output"].limit < 0.03


def test_a_small_sample_finds_the_hard_rows(monkeypatch):
    monkeypatch.setattr(sampling, "SCORES", 1)
    monkeypatch.setattr(sampled, "WHOLE_ELEMENTS", 0)
    drawn, draw = [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    (q, k, v), lengths = qkv(3, 4, 200, 16, grad=False), torch.full((3, 1, 200, 1), 200, device=DEVICE)
    k[2, 1, 5], lengths[1, 0, 77] = q[2, 1, 150] * 9, 0

    def fn(q, k, v, lengths):
        visible = torch.ones(200, 200, dtype=torch.bool, device=DEVICE).triu(-199) & (grid(200)[1] < lengths)
        return biased(q, k, v, torch.where(visible, 0.0, torch.finfo(torch.float32).min))

    check(fn, q, k, v, lengths, kernel="template")
    rows = dict(zip(drawn[0].positions.flatten().tolist(), drawn[0].rows[..., 0].tolist()))
    assert all(len(each) == sampling.MIN_ROWS and {0, 199} <= set(each) for each in rows.values())
    assert 150 in rows[2 * 4 + 1] and any(77 in rows.get(4 + head, ()) for head in range(4))


@pytest.mark.slow
def test_a_rejected_site_keeps_its_dropout():
    def fn(q, k, v):
        return F.dropout(torch.einsum("bihd,bjd->bihj", q, k).softmax(-1), 0.25) @ v[:, None]

    args = rand(2, 24, 3, 16), rand(2, 32, 16), torch.eye(32, device=DEVICE).repeat(2, 1, 1).requires_grad_()
    results = []
    for flags in ({}, {"guard": "parity", "atol": 0, "rtol": 0, "on_reject": "ignore"}):
        torch.manual_seed(3)
        results.append(evaluate(compiled(fn, **flags), args))
    assert statuses() == ["fused", "rejected"]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_hooks_that_compress_saved_tensors_cost_no_kernel():
    args, function = qkv(1, 2, 16, 16, std=2), compiled(plain)
    rounded = evaluate(plain, [each.bfloat16().float() for each in args])
    hooks = (lambda x: (x.bfloat16() if x.is_floating_point() else x, x.dtype)), (lambda x: x[0].to(x[1]))
    for _ in range(2):  # the second is not checked
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            got = evaluate(function, args)
        torch.testing.assert_close(got[1:], rounded[1:], atol=1e-4, rtol=1e-4)
    (site,) = sites()
    assert site.status == "fused" and ["hooks" in note for note in site.notes] == [True]
    assert all(check.passed for check in site.worst.values())


def test_anomaly_mode_does_not_see_the_references():
    def fn(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0) @ v

    args = [*qkv(1, 1, 8, 16), torch.le(*grid(8))]  # the first row sees no key
    with torch.autograd.set_detect_anomaly(True):
        got = evaluate(compiled(fn), args)
        assert torch.is_anomaly_enabled()
    assert_fused()
    torch.testing.assert_close(got, evaluate(fn, args), atol=1e-4, rtol=1e-4)


def test_large_float32_biases_raise_no_alarm():
    q, k, v = qkv(1, 4, 100, 16)
    check(biased, q * 0, k, v, rand(4, 1, 100, mean=500, grad=False))


def test_parity_keeps_a_gradient_that_cancels():
    check(biased, *qkv(1, 2, 16, 16), rand(2, 16, 1), guard="parity")


def differential(q, k, v):
    first, second = ((a @ b.mT / 3).softmax(-1) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1)))
    return (first - 0.9 * second) @ v


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_terms_that_cancel_are_added_before_they_are_rounded(grad, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(compare, "outputs", lambda *args, **named: 1 / 0)
    args = *qkv(1, 2, 64, 16, dtype=BF16, grad=grad)[:2], rand(1, 2, 64, 16, dtype=BF16, mean=4, grad=grad)
    got = evaluate(compiled(differential, on_reject="ignore"), args)
    assert statuses() == ["fused" if fused else "rejected"] * 2
    assert_agrees(got, evaluate(differential, args), evaluate(differential, args, wide=True))


def test_parity_declines_a_sum_of_softmaxes():
    compiled(differential, guard="parity")(*qkv(1, 2, 8, 16))
    assert statuses() == ["declined"] * 2


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
)
def test_a_check_that_finds_no_room_is_put_off(error, monkeypatch):
    function, args = compiled(plain), qkv(1, 1, 16, 16, grad=False)
    with monkeypatch.context() as patch:
        patch.setattr("inductor_ext.guard.compare.outputs", mock.Mock(side_effect=error))
        function(*args)
    assert_fused()
    assert not sites()[0].history
    function(*args)
    assert sites()[0].latest["output"].passed
