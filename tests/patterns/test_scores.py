"""Scales, biases, masks and sinks on the scores, up to the softmax. Each is fused and agrees with float64."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from inductor_ext.lowerings import mask_of
from inductor_ext.runtime import registry
from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    cases,
    check,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    scores,
    sites,
    without_codegen,
)
from tests.patterns.spellings import INF, B, D, H, T


def written_out(s):
    e = (s - s.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def by_reciprocal(s):
    e = (s - s.amax(-1).detach()[..., None]).exp()
    return e * (1 / e.sum(-1).unsqueeze(-1))


def shifted_twice(s):
    def powers():
        return (s - s.max(-1, keepdim=True).values).exp()

    total = powers().sum(-1)
    return powers() / total[..., None]


@pytest.mark.slow
@cases(
    written_out,
    by_reciprocal,
    shifted_twice,
    soft_cap=lambda s: (50 * torch.tanh(s / 50)).softmax(-1),
    clamp=lambda s: s.clamp(-1, 1).softmax(-1),
    hardtanh=lambda s: (F.hardtanh(s) + F.hardtanh(s, -2.0) + F.relu6(s * 5)).softmax(-1),
    wrapping_integers=lambda s: (s + (grid(T)[0].int() * 1103515245 + grid(T)[1].int()) % 7).softmax(-1),
    maximum=lambda s: torch.maximum(s, torch.tensor(-0.5, device=DEVICE)).softmax(-1),
    minus_row_max=lambda s: (s - s.amax(-1, keepdim=True)).softmax(-1),
    minus_row_max_rescaled=lambda s: ((s / 8 - (s / 8).amax(-1, keepdim=True).detach()) * 8).softmax(-1),
    relu_silu_softplus_gelu=lambda s: (F.relu(s) ** 2 + F.silu(s) - F.softplus(s) + F.gelu(s)).softmax(-1),
    elu_selu_logsigmoid_log10=lambda s: (F.elu(s, 0.5) + F.selu(s) + F.logsigmoid(s) + (s * s + 1).log10()).softmax(-1),
    tan_sinh_cosh_atanh=lambda s: ((s / 4).tan() + (s / 2).sinh() - (s / 2).cosh() + (s / 8).atanh()).softmax(-1),
    atan_asinh=lambda s: (s.tril().atan() + (s * 50).atan() + s.tril().asinh() + (s * 1e12).asinh() / 9).softmax(-1),
    mish_celu_hardswish_hardsigmoid=lambda s: (
        F.mish(s) + F.celu(s, 0.5) + F.celu(s) - F.hardswish(3 * s) + F.hardsigmoid(3 * s)
    ).softmax(-1),
    threshold_shrink_frac_sgn=lambda s: (
        F.threshold(s, 0.3, -2) + F.hardshrink(s) + F.softshrink(s, 0.2) + s.frac() + s.sgn()
    ).softmax(-1),
    asin_acos_acosh=lambda s: ((s / 8).tril().asin() + (s / 8).tril().acos() * 3 + (s * s + 1.5).acosh()).softmax(-1),
    logit=lambda s: ((s / 9 + 0.5).logit() + s.logit(0.1)).softmax(-1),
    where_on_the_score=lambda s: torch.where(s > 0, s, 2 * s).softmax(-1),
    add_with_alpha=lambda s: torch.add(s, grid(T)[1], alpha=0.1).softmax(-1),
    where_with_full_like=lambda s: torch.where(grid(T)[0] >= grid(T)[1], s, torch.full_like(s, -INF)).softmax(-1),
    minus_detached_max=lambda s: (s - s.detach().max(-1, keepdim=True)[0]).softmax(-1),
    softmin=lambda s: F.softmin(s, -1),
    padded_with_a_zero=lambda s: F.pad(s, (0, 1)).softmax(-1)[..., :-1],
    log_softmax=lambda s: s.log_softmax(-1).exp(),
    minus_logsumexp=lambda s: (s - s.logsumexp(-1, keepdim=True)).exp(),
    dropout_in_eval=lambda s: F.dropout(s.softmax(-1), 0.5, training=False),
    minus_log_of_sum=lambda s: (s - s.exp().sum(-1, keepdim=True).log()).exp(),
    exp_over_sum=lambda s: s.exp() / s.exp().sum(-1, keepdim=True),
)
def test_operations_on_the_scores(fn):
    check(lambda q, k, v: fn(scores(q, k)) @ v, *qkv(B, H, T, D))


@cases(
    fmax_fmin=lambda s, other: torch.fmax(s, other) - torch.fmin(other, s / 2),
    fmax_fmin_with_nans_and_ties=lambda s, other: (
        torch.fmax(s, other.masked_fill(other > 0, torch.nan)) + torch.fmin(s.tril(), other.tril())
    ),
    logaddexp=lambda s, other: torch.logaddexp(s, other) + torch.logaddexp2(other.tril(), s.tril()),
    logaddexp_with_infinities=lambda s, other: torch.logaddexp(s * 90, other.masked_fill(other > 0, -INF)) / 90,
    prelu=lambda s, other: F.prelu(s, other[:H, 0]),
)
def test_functions_of_the_scores_and_a_learned_tensor(fn):
    check(lambda q, k, v, other: fn(scores(q, k), other).softmax(-1) @ v, *qkv(B, H, T, D), rand(T, T))


@cases(
    clamp=lambda s, low, high: s.clamp(low, high),
    clip_and_clamp_in_place=lambda s, low, high: (
        s.clip(low, torch.zeros((), device=DEVICE)) + (s * 2).clamp_(high.new_zeros(()), high)
    ),
)
def test_learned_bounds_that_tie_meet_or_cross(fn):
    bounds = torch.tensor([[-1, 0, 0.5, 0, 1], [0, 1, 0.5, 0, -1]], device=DEVICE)
    q, k, v = qkv(1, 5, T, D)
    q.detach()[:, :, 0] = 0  # so that scores are at a bound
    low, high = (each.view(5, 1, 1).requires_grad_() for each in bounds)
    check(lambda q, k, v, *bounds: fn(scores(q, k), *bounds).softmax(-1) @ v, q, k, v, low, high)


@pytest.mark.slow
@cases(
    divided_first=lambda q, k, v: scores(q, k).exp() / scores(q, k).exp().sum(-1, keepdim=True) @ v,
    divided_last=lambda q, k, v: scores(q, k).exp() @ v / scores(q, k).exp().sum(-1, keepdim=True),
)
def test_scores_that_are_written_twice_are_never_built(fn):
    args = qkv(B, H, T, D)
    check(fn, *args, codegen=True)
    torch._dynamo.reset()
    _, codes = run_and_get_code(evaluate, compiled(fn), args)
    # The site's spec holds the original operations, for the guard.
    lines = [line for code in codes for line in code.splitlines() if not line.startswith("site_")]
    assert len(codes) == 2 and not any("bmm" in line for line in lines)


def test_a_detached_row_sum_where_no_gradient_flows():
    def fn(q, k, v):
        e = scores(q, k).exp()
        return e / e.sum(-1, keepdim=True).detach() @ v

    check(fn, *qkv(B, H, T, D, grad=False))


@pytest.mark.slow
@cases(
    where=lambda q, k, v, keep: torch.where(keep, scores(q, k), -1e30).softmax(-1) @ v,
    sdpa=lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
)
def test_a_mask_cut_from_the_end_serves_any_two_lengths(fn):
    causal = torch.ones(32, 32, dtype=torch.bool, device=DEVICE).tril()

    def cut(q, k, v):
        queries, keys = q.size(-2), k.size(-2)
        return fn(q, k, v, causal[keys - queries : keys, :keys])

    run = compiled(cut, dynamic=None)
    for queries, keys in [(5, 5), (7, 7), (6, 11)]:
        args = (rand(B, H, queries, D), rand(B, H, keys, D), rand(B, H, keys, D))
        with without_codegen():
            torch.testing.assert_close(evaluate(run, args), evaluate(cut, args), atol=1e-4, rtol=1e-4)
    assert_fused(2)  # the static graph and one dynamic one


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(), (T,), (T, T), (H, 1, 1), (H, T, 1), (H, T, T), (B, 1, 1, T), (B, H, 1, T), (B, 1, T, T), (B, H, T, T)]
)
def test_learned_biases_and_scales_get_gradients_of_their_own_shape(shape):
    def fn(q, k, v, gain, bias):
        return ((scores(q, k) * gain + bias).tanh() * 3).softmax(-1) @ v

    check(fn, *qkv(B, H, T, D), rand(*shape, mean=1, std=0.2), rand(*shape))


def test_baddbmm_with_alpha_and_beta():
    def fn(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, beta=0.5, alpha=0.25).softmax(-1) @ v

    check(fn, *qkv(B * H, T, D), rand(B * H, 1, T))


def test_scale_after_the_bias():
    check(lambda q, k, v, bias: ((q @ k.mT + bias) / 4).softmax(-1) @ v, *qkv(B, H, T, D), rand(H, T, T))


@pytest.mark.parametrize("grad", [False, True])
def test_relative_position_table(grad):
    def fn(q, k, v, table):
        i, j = grid(T)
        return biased(q, k, v, table[i - j + T - 1].permute(2, 0, 1))

    check(fn, *qkv(B, H, T, D), rand(2 * T - 1, H, grad=grad))


@pytest.mark.core
def test_biases_from_indices_and_small_tensors_are_inlined():
    def fn(q, k, v, slopes, documents):
        i, j = grid(T)
        keep = torch.ones(T, T, dtype=torch.bool, device=DEVICE).tril() & (i - j < 6)
        keep = keep & (documents[:, None, :, None] == documents[:, None, None, :])
        return biased(q, k, v, (slopes[:, None, None] * (j - i)).masked_fill(~keep, -INF))

    site = check(fn, *qkv(B, H, T, D), rand(H, std=0.1), (torch.arange(B * T, device=DEVICE) // 5).view(B, T))
    assert sorted(site.operands[name] for name in ("t0", "t1", "t2")) == ["float32[4]", "int64[2, 12]", "int64[2, 12]"]
    assert "t3" not in site.operands


@pytest.mark.parametrize(("batch", "read"), [(1, "float32[7, 4]"), (B, "float32[4, 12, 12]")])
def test_a_lookup_for_each_pair_is_made_once_if_a_batch_shares_it(batch, read):
    def fn(q, k, v, table, offsets):
        return biased(q, k, v, table[offsets].permute(2, 0, 1))

    offsets = torch.randint(7, (T, T), device=DEVICE)
    assert read in check(fn, *qkv(batch, H, T, D, grad=False), rand(7, H, grad=False), offsets).operands.values()


@pytest.mark.slow
def test_a_mask_that_is_overwritten_later_is_read_as_it_was():
    def fn(q, k, v, keep):
        keep = keep.clone()
        s = scores(q, k).masked_fill(~keep, -1e9)
        keep[:4] = False
        return s.softmax(-1) @ v, plain(q, k, v) * keep[:, None]

    check(fn, *qkv(B, H, T, D), torch.arange(T, device=DEVICE) < 9, count=2)


@pytest.mark.parametrize("front", [False, True])
@pytest.mark.core
def test_sinks(front):
    def fn(q, k, v, sink):
        parts = [scores(q, k), sink.view(1, H, 1, 1).expand(B, H, T, 1)]
        s = torch.cat(parts[::-1] if front else parts, -1)
        p = (s - s.amax(-1, keepdim=True)).softmax(-1)
        return (p[..., 1:] if front else p.split([T, 1], -1)[0]) @ v

    assert "sink" in check(fn, *qkv(B, H, T, D), rand(H)).formula


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scores_scaled_down_around_the_row_maximum(dtype):
    def fn(q, k, v, hidden):
        s = (scores(q, k) + hidden.to(q.dtype) * torch.finfo(dtype).min) / 32
        return ((s - s.amax(-1, keepdim=True)) * 32).softmax(-1) @ v

    check(fn, *qkv(B, H, T, D, dtype=dtype), grid(T)[0] < grid(T)[1])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_small_integers_wrap_their_scalar_operands(dtype):
    def fn(q, k, v, ids):
        return biased(q, k, v, (ids == -1) * 2.0 + (ids < 300) - (ids < 300.5).float() + ids % -3 / 99)

    check(fn, *qkv(B, H, T, D, grad=False), torch.arange(-72, 72, device=DEVICE).view(T, T).to(dtype), guard="off")


def test_a_tensor_that_is_only_compared_gets_no_gradient():
    def fn(q, k, v, rank, bias):
        return (scores(q, k) + bias).masked_fill((rank[:, None] < rank) | (bias > 9), -INF).softmax(-1) @ v

    site = check(fn, *qkv(B, H, T, D), rand(T), rand(T))
    assert all(operand.count(str(T)) == 1 for operand in site.operands.values())  # the mask is still inlined


def test_a_16_bit_bias_rounds_its_positions_as_eager_does():
    def fn(q, k, v, slopes):
        return biased(q, k, v, slopes.bfloat16() * (grid(T)[1] + grid(T)[0] + 1001))

    check(fn, *qkv(B, H, T, D), rand(H, 1, 1, std=0.1, grad=False))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, (B, T, T), (B, 1, T, T)])
def test_a_top_k_mask_stays_per_key(shape):
    def fn(q, k, v, bias, *visible):
        keep = torch.zeros_like(bias, dtype=torch.bool).scatter(-1, bias.topk(T // 2).indices, True)[:, :, None]
        for mask in visible:
            keep = keep & mask.view(B, 1, T, T)
        return biased(q, k, v, torch.where(keep, bias[:, :, None], torch.finfo(torch.float32).min))

    masks = [] if shape is None else [rand(*shape, grad=False) > -1.5]
    site = check(fn, *qkv(B, H, T, D), rand(B, H, T), *masks)
    captured = [text for name, text in site.operands.items() if name.startswith("t")]
    assert [text for text in captured if not text.endswith("[2, 4, 12]")] == ["bool[2, 12, 12]"] * len(masks)


def test_nan_gradients_of_the_models_own_are_no_cause_for_rejection():
    def fn(q, k, v, gain):
        return ((scores(q, k) + torch.full((T, T), -INF, device=DEVICE).triu(1)) * gain).softmax(-1) @ v

    args = (*qkv(B, H, T, D), rand(H, 1, 1, mean=1, std=0.1))
    with without_codegen():
        got, want = evaluate(compiled(fn), args), evaluate(fn, args)
    assert_fused()
    assert want[-1].isnan().all()
    torch.testing.assert_close(got[:-1], want[:-1], atol=1e-4, rtol=1e-4)


def test_a_relative_term_from_a_second_product_is_read_as_a_bias():
    def fn(q, k, v, positions):
        shifted = F.pad(q @ positions.mT, (1, 0)).view(B, H, T + 1, T)[:, :, 1:]
        return ((shifted + q @ k.mT) / 4).softmax(-1) @ v

    check(fn, *qkv(B, H, T, D), rand(H, T, D))


@pytest.mark.slow
def test_an_input_that_is_expanded_is_read_once():
    def fn(q, k, v, keep):
        return (q @ k.mT).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    keep = torch.arange(9, device=DEVICE) < torch.tensor([4, 9], device=DEVICE).view(2, 1, 1, 1)
    args, run = qkv(2, 2, 9, 16), compiled(fn)
    for mask in (keep.expand(2, 1, 9, 9), keep.expand(2, 1, 9, 9).tril()):
        torch.testing.assert_close(evaluate(run, (*args, mask)), evaluate(fn, (*args, mask)), atol=1e-4, rtol=1e-4)
    assert_fused(2)
    assert [mask_of(registry.fused(site.id).spec.attention).has_bits for site in sites()] == [False, True]
