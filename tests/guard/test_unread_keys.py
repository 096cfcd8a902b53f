"""NaNs in keys and values that need not be read: the result is finite, and the guard still judges it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from inductor_ext import FusionRejectedWarning
from inductor_ext.guard.reference.eager import without_masked
from tests.attention import DEVICE, assert_agrees, assert_fused, compiled, evaluate, grid, qkv, rand, sites, statuses
from tests.faults import WRONG_SCALE
from tests.guard.test_faults import causal

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def flex_on_any_device(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def over_an_unwritten_cache(size, written, grad=True):
    """Flex, its arguments, and the results that it should give."""
    blocks = flex.create_block_mask(lambda b, h, i, j: j < written, None, None, 40, 256, DEVICE, BLOCK_SIZE=size)
    args = [rand(1, heads, length, 16, dtype=BF16, grad=grad) for heads, length in ((2, 40), (1, 256), (1, 256))]

    def reference(q, k, v):
        return (q @ k[:, :, :written].mT / 4).softmax(-1) @ v[:, :, :written]

    expected = evaluate(reference, args), evaluate(reference, args, wide=True)
    args[1].detach()[:, :, written:], args[2].detach()[:, :, written:] = math.nan, math.inf
    return lambda *args: flex.flex_attention(*args, block_mask=blocks, enable_gqa=True), args, expected


@pytest.mark.parametrize(("size", "written", "grad"), [(128, 128, True), (64, 192, True), (32, 96, False)])
def test_flex_never_reads_the_blocks_that_it_leaves_out(size, written, grad):
    fn, args, expected = over_an_unwritten_cache(size, written, grad)
    assert_agrees(evaluate(compiled(fn), args), *expected)
    assert_fused()
    assert all(0 < check.error <= check.limit for check in sites()[0].latest.values())


def test_a_fault_is_still_caught_there_and_the_fallback_is_finite_too(plant):
    plant(*WRONG_SCALE)
    fn, args, expected = over_an_unwritten_cache(128, 128)
    with pytest.warns(FusionRejectedWarning, match="output has an error"):
        assert_agrees(evaluate(compiled(fn), args), *expected)
    assert statuses() == ["rejected"]


def test_causal_sdpa_keeps_the_rows_before_a_nan():
    q, k, v = qkv(1, 1, 256, 16, dtype=BF16)
    want = causal(q.double(), k.double(), v.double())[:, :, :128]
    v.detach()[:, :, -1] = math.nan
    out = evaluate(compiled(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True)), (q, k, v))[0]
    assert_fused()
    assert out[:, :, -1].isnan().all() and (out[:, :, :128] - want).abs().max() < 0.02


@pytest.mark.parametrize("guard", ["accuracy", "off"])
def test_written_out_attention_spreads_it_as_eager_does(guard):
    q, k, v = qkv(1, 2, 200, 16, dtype=BF16)
    v.detach()[0, 1, -1, 3] = math.nan
    got = evaluate(compiled(causal, guard=guard), (q, k, v))
    assert_fused()
    assert_agrees(got[:1], evaluate(causal, (q, k, v))[:1], evaluate(causal, (q, k, v), wide=True)[:1])
    assert got[1][0, 0].isfinite().all() and got[1][0, 1].isnan().all()


def test_a_decoding_step_over_an_unwritten_cache_stays_fused():
    def fn(q, k, v, length):
        return (q @ k.mT / 4 + torch.where(grid(1, 256)[1] < length, 0.0, -math.inf)).softmax(-1) @ v

    args = *(rand(1, 2, n, 16, grad=False) for n in (1, 256, 256)), torch.tensor(128, device=DEVICE)
    want = fn(*args)
    args[1][:, :, 128:], args[2][:, :, 128:] = math.nan, math.nan
    torch.testing.assert_close(compiled(fn)(*args), want)
    assert_fused()


def test_a_value_that_is_not_finite_gets_its_gradient_in_the_original_operations():
    weights, values = (
        torch.tensor([[[0.25, 0.75], [0.0, 1.0]]]),
        torch.tensor([[[math.inf], [2.0]]], requires_grad=True),
    )
    out = without_masked(True, weights, values)
    out.backward(torch.ones_like(out))
    assert (out.flatten().tolist(), values.grad.flatten().tolist()) == ([math.inf, 2.0], [0.25, 1.75])
