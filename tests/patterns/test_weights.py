"""What is done to the weights after the softmax. Each is fused and agrees with float64."""

import pytest
import torch

from tests.attention import (
    DEVICE,
    cases,
    check,
    grid,
    qkv,
    rand,
    scores,
)
from tests.patterns.spellings import INF, B, D, H, T, divided_after_the_product


def test_head_mask_after_the_softmax():
    check(lambda q, k, v, gate: (scores(q, k).softmax(-1) * gate) @ v, *qkv(B, H, T, D), rand(H, 1, 1))


def test_dead_rows_filled_with_zeros_after_the_softmax():
    def fn(q, k, v, hidden):
        return scores(q, k).masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0.0) @ v

    check(fn, *qkv(B, H, T, D, grad=False), grid(T)[0] <= grid(T)[1])


@pytest.mark.core
def test_differential_attention():
    def fn(q, k, v, strength):
        first, second = (scores(a, b).softmax(-1) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1)))
        return (first - strength * second) @ v

    check(fn, *qkv(B, H, T, D), rand(mean=0.5, std=0), count=2)


@pytest.mark.slow
@cases(
    indexed=lambda p: ((pairs := p.view(B, 2, 2, T, T))[:, :, 0], pairs[:, :, 1]),
    unbound=lambda p: p.view(B, 2, 2, T, T).unbind(2),
    chunked=lambda p: p.chunk(2, 1),
)
def test_differential_attention_from_one_softmax(fn):
    def differential(q, k, v, strength):
        s = torch.nan_to_num((q * 0.25) @ k.repeat_interleave(2, 1).mT)
        s += torch.zeros(T, T, device=DEVICE).fill_(-INF).triu(1)
        first, second = fn(s.softmax(-1))
        return (first - strength * second) @ v

    check(differential, rand(B, H, T, D), rand(B, 2, T, D), rand(B, 2, T, D), rand(mean=0.5, std=0), count=2)


@pytest.mark.slow
def test_rearranged_sites_with_dynamic_sizes():
    def fn(q, k, v):
        first, second = scores(q, k).softmax(-1).unflatten(1, (2, 2)).unbind(2)
        return (first - second / 2) @ v[:, :2], divided_after_the_product(q, k, v)

    check(fn, *qkv(3, H, T, D), count=3, dynamic=True)


def test_division_after_the_product_under_autocast():
    def fn(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=q.dtype != torch.float64):
            e = scores(q, k).to(q.dtype).exp()
            return (e @ v) / e.sum(-1, keepdim=True)

    check(fn, *qkv(B, H, T, D))


@pytest.mark.parametrize(
    "fn",
    [
        torch.nan_to_num,
        pytest.param(lambda p: p.masked_fill(p.isnan(), 0), marks=pytest.mark.slow),
        pytest.param(lambda p: p.where(p.isfinite(), 0), marks=pytest.mark.slow),
    ],
    ids=["nan_to_num", "filled", "finite"],
)
def test_nans_in_the_weights_become_zeros(fn):
    def attend(q, k, v, bias):
        i, j = grid(T)
        return fn((scores(q, k) + bias).masked_fill((i < j) | (j < 3), -INF).softmax(-1)) @ v

    bias = rand(B, 1, T, T, grad=False)
    bias[1, 0, 5, 4] = torch.nan  # such a row is zeroed too, and its gradient is NaN
    check(attend, *qkv(B, 1, T, D), bias)
