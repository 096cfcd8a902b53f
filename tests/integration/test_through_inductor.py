"""Each family of behaviour, with Inductor's own generated code around the site.

Most other tests skip that code for time, and so never take the path by which it launches a site.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import inductor_ext
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    cases,
    check,
    check_declined,
    close,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    scores,
    sites,
    statuses,
)

pytestmark = pytest.mark.core

B, H, T, D = 1, 2, 12, 16


@pytest.fixture(autouse=True)
def inductor_takes_part():
    counters.clear()
    yield
    assert any(counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("hit", "miss", "bypass"))


def written_out(q, k, v):
    s = scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e @ v) / e.sum(-1, keepdim=True)


def changed_in_place(q, k, v):
    s = q @ k.mT
    s *= 0.25
    return (s.softmax(-1) @ v).mul_(2)


@cases(
    written_out,
    changed_in_place,
    einsum=lambda q, k, v: torch.einsum("ijbh,bhjd->ibhd", torch.einsum("bhid,bhjd->ijbh", q, k).softmax(1), v),
)
def test_spellings(fn):
    check(fn, *qkv(B, H, T, D), codegen=True)


def test_grouped_heads_need_no_copies():
    def fn(q, k, v):
        k, v = (t.repeat_interleave(3, 1) for t in (k, v))
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(2, 8, 96)

    args = rand(2, 6, 8, 16), rand(2, 2, 8, 16), rand(2, 2, 8, 16)
    _, codes = run_and_get_code(lambda: compiled(fn)(*args).sum().backward())
    assert_fused()
    calls = [re.findall(r"torch\.ops\.(\w+\.\w+)\.default\.direct\(|(\w+_fused_\w+)", code) for code in codes]
    assert calls == [[("inductor_ext.attention_forward", "")], [("inductor_ext.attention_backward", "")]]


def test_a_declined_site():
    args = qkv(B, H, T, D, grad=False)
    check_declined(lambda q, k, v: scores(q, k).softmax(-2) @ v, *args, reason="another axis", codegen=True)


def test_layers_share_a_causal_mask_with_padding_and_skip_its_empty_tiles():
    def fn(q, k, v, keep):
        i, j = grid(140)
        for _ in range(2):
            q = scores(q, k).masked_fill((j > i) | ~keep, -math.inf).softmax(-1) @ v
        return q

    site = check(fn, *qkv(1, 1, 140, D), grid(140)[1] < 100, count=2, codegen=True)
    assert site.tiles["empty"] == 2


def test_sdpa_with_a_learned_bias():
    reference = sdpa_kernel(SDPBackend.MATH)(F.scaled_dot_product_attention)
    args = *qkv(B, H, T, D, dtype=torch.bfloat16), rand(H, T, T, dtype=torch.bfloat16)
    assert check(F.scaled_dot_product_attention, *args, reference=reference, codegen=True).kind == "sdpa"


def test_flex_with_a_learned_score_mod_and_a_block_mask(monkeypatch):
    # Stock flex has no backward on the CPU, and says so before any backend is asked.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    blocks = flex_attention.create_block_mask(lambda b, h, i, j: i >= j, None, None, T, T, DEVICE)

    def fn(q, k, v, slopes):
        return flex_attention.flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks)

    def reference(q, k, v, slopes):
        i, j = grid(T)
        return biased(q, k, v, (slopes[:, None, None] * (j - i)).masked_fill(j > i, -math.inf))

    assert check(fn, *qkv(B, H, T, D), rand(H, std=0.1), reference=reference, codegen=True).kind == "flex"


def test_dropout_is_fresh_each_call_and_the_same_in_the_backward():
    step = compiled(lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 0.25) @ v)
    # With the identity for values, the output shows the mask.
    args = *qkv(B, H, D, D)[:2], torch.eye(D, device=DEVICE).repeat(B, H, 1, 1).requires_grad_()
    first, second = evaluate(step, args), evaluate(step, args)
    assert_fused()
    assert not torch.equal(first[0] == 0, second[0] == 0)
    for got in (first, second):
        close(got, evaluate(lambda q, k, v, kept=got[0] != 0: (scores(q, k).softmax(-1) * kept / 0.75) @ v, args))


def test_new_lengths_use_one_graph():
    def fn(q, k, v, keep):
        return scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    step = compiled(fn, dynamic=True)
    for queries, keys in ((5, 9), (21, 40), (5, 9)):
        args = rand(3, queries, D), rand(3, keys, D), rand(3, keys, D), grid(keys)[1] < keys - 2
        assert_agrees(evaluate(step, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert_fused()
    assert sites()[0].calls == 3


def test_the_guard_checks_again_on_schedule_and_unchecked_steps_are_right():
    step = compiled(plain, check_every=3)
    for _ in range(8):
        args = qkv(B, H, T, D)
        assert_agrees(evaluate(step, args), evaluate(plain, args), evaluate(plain, args, wide=True))
    assert_fused()
    (site,) = sites()
    assert site.latest.keys() == {"output", "grad_query", "grad_key", "grad_value"}
    assert all(each.passed for each in site.history)
    assert 2 <= len({each.step for each in site.history}) < 8


STRICT = dict(guard="parity", atol=1e-3, rtol=1e-3)


def large_inputs():
    """Eager rounds their scores to bfloat16, which takes it far from a fused kernel."""
    return qkv(B, H, 32, D, dtype=torch.bfloat16, std=5)


def test_a_rejected_site_gives_eagers_bits_from_its_first_call():
    step, args = compiled(plain, **STRICT), large_inputs()
    with pytest.warns(inductor_ext.FusionRejectedWarning):
        first = evaluate(step, args)
    assert statuses() == ["rejected"]
    torch.testing.assert_close([first, evaluate(step, args)], [evaluate(plain, args)] * 2, atol=0, rtol=0)


def test_a_rejection_can_raise():
    with pytest.raises(inductor_ext.FusionRejectedError):
        compiled(plain, **STRICT, on_reject="raise")(*large_inputs())


def test_flags_reach_a_plain_compile(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_GUARD", "parity")
    args = qkv(B, H, T, D)
    inductor_ext.enable()
    try:
        for options in ({}, {"inductor_ext.guard": "off"}):
            close(evaluate(torch.compile(plain, options=options), args), evaluate(plain, args))
    finally:
        inductor_ext.disable()
    assert_fused(2)
    assert [{each.policy for each in site.history} for site in sites()] == [{"parity"}, set()]


@pytest.mark.slow
def test_a_bias_of_a_tensor_subclass():
    class Tagged(torch.Tensor):
        pass

    step, args = compiled(biased), (*qkv(B, H, T, D), rand(T, T))

    def tagged(q, k, v, bias):
        out = step(q, k, v, bias.as_subclass(Tagged))
        assert type(out) is Tagged
        return out.as_subclass(torch.Tensor)

    close(evaluate(tagged, args), evaluate(biased, args))
    assert_fused()
