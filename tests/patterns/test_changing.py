"""Inputs that change between a site's forward and its backward."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.attention import DEVICE, assert_fused, biased, cases, compiled, plain, qkv, rand, scores

pytestmark = pytest.mark.core

B, H, T, D = 2, 2, 8, 16


def padded(q, k, v, state):
    hidden = torch.arange(T, device=DEVICE) >= state["lengths"][:, None, None, None]
    return scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v


def growing_lengths(q, k, v, state):
    out = padded(q, k, v, state)
    state["lengths"] += 2
    return out


def dense_bias(q, k, v, state):
    out = biased(q, k, v, state["bias"]) + F.scaled_dot_product_attention(q, k, v, state["bias"] > -1)
    state["bias"].neg_()
    return out


def bank_of_keys(q, k, v, state):
    out = plain(q, state["bank"].clone(), v)
    with torch.no_grad():
        state["bank"].copy_(k)
    return out * k


def gradients(fn, between=None):
    torch.manual_seed(0)
    args = qkv(B, H, T, D)
    state = {"lengths": torch.tensor([3, 5], device=DEVICE), "bias": rand(T, T, grad=False), "bank": rand(B, H, T, D)}
    out = fn(*args, state)
    if between:
        between(state)
    return out, state, torch.autograd.grad(out.square().sum(), [*args, state["bank"]], materialize_grads=True)


@cases(growing_lengths, dense_bias, bank_of_keys)
def test_an_input_that_the_graph_overwrites_later(fn):
    torch.testing.assert_close(gradients(compiled(fn, guard="off")), gradients(fn), atol=1e-4, rtol=1e-4)
    assert_fused(2 if fn is dense_bias else 1)


def test_lengths_that_change_before_the_backward():
    def grow(state):
        state["lengths"] += 2

    torch.testing.assert_close(gradients(compiled(padded), grow), gradients(padded, grow), atol=1e-4, rtol=1e-4)
    assert_fused()


def test_a_dense_bias_that_changes_before_the_backward_is_an_error():
    fn = compiled(lambda q, k, v, state: biased(q, k, v, state["bias"]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(fn, lambda state: state["bias"].neg_())
