"""Inputs that change between a site's forward and its backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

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


@pytest.mark.slow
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


def sdpa(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def filled(q, k, v, hidden):
    return scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v


def by_math(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, mask)


def saved_bytes(out):
    """The size in memory of each square tensor that the backward reads."""
    square = (each for each in out.grad_fn.saved_tensors if each.shape[-2:] in ((T, T), (4 * T, 4 * T)))
    return list({each.data_ptr(): each.untyped_storage().nbytes() for each in square}.values())


# The attention, the buffer's shape and type, and the bytes that may be kept of it for two layers.
REFILLED = {
    "boolean": (sdpa, (T, T), torch.bool, T * T),
    "slice": (lambda q, k, v, m: sdpa(q, k, v, m[:T, :T]), (4 * T, 4 * T), torch.bool, T * T),
    "compared": (lambda q, k, v, m: filled(q, k, v, m == 0), (H, T, T), torch.float32, H * T * T),
    "tril": (lambda q, k, v, m: filled(q, k, v, m == 0), (T, T), torch.float32, T * T),
    "scaled": (lambda q, k, v, m: biased(q, k, v, (1 - m) * -1e9), (T, T), torch.float32, 4 * T * T),
    "math_backend": (by_math, (T, T), torch.float32, 4 * T * T),
    "scaled_keys": (lambda q, k, v, m: plain(q, m * 2, v) * k, (1, H, T, D), torch.float32, 0),
}


def compare_after_a_refill(attend, shape, dtype, view=lambda buffer: buffer):
    """Returns what two layers saved of the buffer."""

    def layers(q, k, v, mask):
        return attend(attend(q, k, v, mask), k, v, mask)

    masks = torch.rand(2, *shape, device=DEVICE) < 0.6
    masks[..., 0] = True
    args, buffer = qkv(1, H, T, D), masks[0].to(dtype, copy=True)
    got, want = (fn(*args, view(buffer)) for fn in (compiled(layers, guard="off"), layers))
    saved = saved_bytes(got)
    buffer.copy_(masks[1])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), args) for out in (got, want)), atol=1e-4, rtol=1e-4)
    assert_fused(2)
    return saved


@pytest.mark.slow
@pytest.mark.parametrize("name", REFILLED)
def test_a_buffer_that_is_refilled_before_the_backward(quick, name):
    *case, size = REFILLED[name]
    assert sum(compare_after_a_refill(*case)) == size


@pytest.mark.slow
def test_an_expanded_input_is_copied_at_its_stored_size():
    assert compare_after_a_refill(sdpa, (T, T), torch.bool, lambda buffer: buffer.expand(1, H, T, T)) == [T * T]


def test_a_mask_that_stock_inductor_does_not_copy_either_is_an_error_when_refilled(quick):
    mask = torch.ones(T, T, dtype=torch.bool, device=DEVICE).tril()
    out = compiled(lambda q, k, v, m: filled(q, k, v, ~m), guard="off")(*qkv(1, 1, T, D), mask)
    mask.fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    assert_fused()
