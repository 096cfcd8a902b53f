"""A rejected site runs its original operations on blocks of rows, with eager's results and in linear memory."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inductor_ext.guard.check import Outcome, Verdict
from inductor_ext.guard.reference import sampled
from inductor_ext.runtime import unfused
from inductor_ext.runtime.guarding import checker
from tests.attention import (
    DEVICE,
    assert_agrees,
    cases,
    close,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    scores,
    statuses,
)

B, H, T, D = 2, 2, 24, 16


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        made = (each.untyped_storage().nbytes() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.nbytes = max(self.nbytes, max(made, default=0))
        return result


def rejected(fn, monkeypatch):
    monkeypatch.setattr(sampled, "WHOLE_ELEMENTS", 0)
    monkeypatch.setattr(checker, "check", lambda *_: Verdict(Outcome.OUT_OF_TOLERANCE))
    return compiled(fn, guard="parity", on_reject="ignore")


def in_small_blocks(fn, monkeypatch, scores=7 * T):
    monkeypatch.setattr(unfused, "block_size", lambda spec, arguments: scores)
    return rejected(fn, monkeypatch)


def test_nothing_as_large_as_the_scores_is_made(monkeypatch):
    def causal(q, k, v, slope):
        i, j = grid(q.shape[-2])
        return (scores(q, k) + slope * (j - i)).masked_fill(j > i, -math.inf).softmax(-1) @ v

    def measured(run):
        def call(*arguments):
            with largest:
                return run(*arguments)

        return call

    largest, args = Largest(), (*qkv(1, 1, 256, 4), rand(1, std=0.01))
    monkeypatch.setattr(unfused, "SMALL", 0)
    for name in ("forward", "backward"):
        monkeypatch.setattr(unfused, name, measured(getattr(unfused, name)))
    got = evaluate(rejected(causal, monkeypatch), args)
    assert statuses() == ["rejected"] and 0 < largest.nbytes <= 256 * 256 * 4 // 8
    assert_agrees(got, evaluate(causal, args), evaluate(causal, args, wide=True))


def with_sink(q, k, v, bias):
    return torch.cat([scores(q, k), bias[:, :1, :1].expand(B, H, T, 1)], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.slow
@pytest.mark.parametrize("scores_in_block", [7 * T, 3 * T * T])
@cases(
    with_sink,
    grouped=lambda q, k, v, bias: (scores(q, k[:, :1]) + bias).softmax(-1) @ v[:, :1],
    table=lambda q, k, v, bias: (scores(q, k) + bias[:, 0][:, (grid(T)[0] - grid(T)[1]).abs()]).softmax(-1) @ v,
    transposed=lambda q, k, v, bias: (v.mT @ (k @ q.mT / 4 + bias).softmax(-2)).mT,
    merged=lambda q, k, v, bias: plain(q, q, v).transpose(1, 2).flatten(2),
    sdpa=lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias),
)
def test_forms(fn, scores_in_block, monkeypatch):
    args = *qkv(B, H, T, D, dtype=torch.bfloat16), rand(H, T, T, dtype=torch.bfloat16)
    got = evaluate(in_small_blocks(fn, monkeypatch, scores_in_block), args)
    assert statuses() == ["rejected"]
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))


def test_dropout_is_the_kernels(monkeypatch):
    def fn(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.25) @ v

    args = qkv(B, H, T, D)
    torch.manual_seed(3)
    fused = evaluate(compiled(fn), args)
    torch.manual_seed(3)
    close(evaluate(in_small_blocks(fn, monkeypatch), args), fused)
    assert statuses() == ["fused", "rejected"]


@pytest.mark.slow
def test_flex_has_its_statistics_and_leaves_masked_keys_unread(monkeypatch):
    def fn(q, k, v):
        out, aux = flex.flex_attention(q, k, v, block_mask=blocks, return_aux=flex.AuxRequest(lse=True))
        return out, aux.lse

    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)  # stock flex has no backward on the CPU
    blocks = flex.create_block_mask(lambda b, h, i, j: j < 100, None, None, T, 256, DEVICE)
    q, k, v = rand(1, H, T, D), *qkv(1, H, 256, D)[:2]
    k.data[:, :, 128:], v.data[:, :, 128:] = math.nan, math.nan
    fused = evaluate(compiled(fn), (q, k, v))
    close(evaluate(in_small_blocks(fn, monkeypatch, 7 * 256), (q, k, v)), fused)
    assert statuses() == ["fused", "rejected"] and all(each.isfinite().all() for each in fused)


@pytest.mark.gpu
def test_a_site_whose_scores_would_take_four_gibibytes():
    args = qkv(1, 8, 16384, 64, dtype=torch.bfloat16, std=5)
    torch.cuda.reset_peak_memory_stats()
    evaluate(compiled(plain, guard="parity", atol=2e-2, rtol=2e-2, on_reject="ignore"), args)
    assert statuses() == ["rejected"] and torch.cuda.max_memory_allocated() < 2**31
