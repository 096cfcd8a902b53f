"""Advice on the types, sizes and layouts of the operands."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention.varlen import varlen_attn

import inductor_ext
from tests.advice.following import B, D, H, T, assert_advice, assert_matched
from tests.attention import DEVICE, assert_fused, compiled, plain, qkv, rand, scores, sites, statuses
from tests.patterns.test_jagged import offsets_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def test_advice_on_the_type_of_a_bias():
    def biased(q, k, v, bias):
        return (scores(q, k) + bias.float()).softmax(-1) @ v

    bias = rand(T, T, grad=False).to(torch.float8_e5m2)
    assert_advice("outside the compiled code", biased, *qkv(B, H, T, D), bias)
    assert_matched(biased, *qkv(B, H, T, D), bias.float())


def test_advice_on_a_dynamic_head_size():
    marked = qkv(B, H, T, D)
    for each in marked:
        torch._dynamo.mark_dynamic(each, 3)
    assert_advice("do not mark it dynamic", plain, *marked)
    assert_matched(plain, *qkv(B, H, T, D))


def test_advice_on_float64():
    assert_advice("use float32 or a 16-bit type", plain, *qkv(B, H, T, D, dtype=torch.float64))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert_matched(plain, *qkv(B, H, T, D, dtype=dtype))


def test_advice_on_wide_heads():
    def capped(q, k, v):  # which no library takes
        return scores(q, k).tanh().softmax(-1) @ v

    assert_advice("more heads of a smaller size", capped, *qkv(1, 1, T, 1024))
    assert_matched(capped, *qkv(1, 8, T, 128))


def advice_of(fn, *args):
    """Torch itself may fail on a call that we decline."""
    inductor_ext.reset()
    with contextlib.suppress(RuntimeError):
        compiled(fn, fullgraph=False)(*args)
    (site,) = sites()
    assert site.status == "declined"
    return site.advice


def assert_fuses(fn, *args):
    inductor_ext.reset()
    compiled(fn)(*args)
    assert_fused()


def jagged(offsets, lengths=None):
    return nested_tensor_from_jagged(rand(9, H, D, grad=False), offsets, lengths).transpose(1, 2)


def causal(q, k):
    return F.scaled_dot_product_attention(q, k, k, is_causal=True)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def test_advice_on_jagged_tensors_without_heads():
    x = nested_tensor_from_jagged(rand(9, D, grad=False), offsets_of(4, 5))
    assert "make them `[batch, heads, ragged, width]`" in advice_of(attend, x, x, x)
    assert_fuses(lambda x: attend(*[x.unflatten(-1, (1, D)).transpose(1, 2)] * 3), x)


def test_advice_on_jagged_queries_with_their_own_offsets():
    offsets = offsets_of(4, 5)
    assert "with one tensor of offsets" in advice_of(causal, jagged(offsets), jagged(offsets.clone()))
    assert_fuses(causal, jagged(offsets), jagged(offsets))
    with contextlib.suppress(RuntimeError):
        compiled(causal, fullgraph=False)(jagged(offsets), jagged(offsets_of(2, 7)))
    assert statuses() == ["fused", "declined"], "that graph holds only for shared offsets"


def test_advice_on_jagged_values_with_their_own_holes():
    offsets, lengths = offsets_of(4, 5), torch.tensor([3, 4], device=DEVICE)
    q, k = jagged(offsets_of(2, 7)), jagged(offsets, lengths)
    assert "same tensors of offsets and lengths" in advice_of(attend, q, k, jagged(offsets, lengths.clone()))
    assert_fuses(attend, q, k, jagged(offsets, lengths))


def test_advice_on_a_private_operator_with_lengths():
    ends, args = offsets_of(3, 5).int(), qkv(8, H, D, dtype=torch.bfloat16, grad=False)

    def private(*args):
        operands = (each[None] for each in args)
        return torch.ops.aten._efficient_attention_forward(*operands, None, ends, ends, 5, 5, 0.0, 0, True)[0]

    assert advice_of(private, *args) == "call `varlen_attn`"
    assert_fuses(lambda *args: varlen_attn(*args, ends, ends, 5, 5), *args)
