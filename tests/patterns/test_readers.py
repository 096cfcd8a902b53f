"""What reads the scores or the weights beside their product with the values. Each is fused and agrees with float64."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.runtime import registry
from tests.attention import (
    DEVICE,
    assert_agrees,
    cases,
    check,
    check_declined,
    close,
    compiled,
    evaluate,
    grid,
    qkv,
    rand,
    saved_bytes,
    scores,
    sites,
    statuses,
    without_codegen,
)
from tests.faults import WRONG_SCALE
from tests.guard.conftest import plant  # noqa: F401
from tests.patterns.spellings import INF, D, T

B, H = 2, 2
slow = pytest.mark.slow


def causal(s):
    i, j = grid(*s.shape[-2:])
    return s.masked_fill(i < j, -INF)


def with_readers(read, mask=lambda s: s):
    def fn(q, k, v):
        s = mask(scores(q, k))
        p = s.softmax(-1)
        return p @ v, read(s, p)

    return fn


def purposes():
    return sorted(site.formula.get("gives", "") for site in sites())


def matched(fn, *args):
    """What each site is for, without running a kernel."""
    found = inductor_ext.explain(fn, *args).sites
    assert {site.status for site in found} == {"matched"}, [site.reason for site in found]
    return [site.formula.get("gives", "") for site in found]


@pytest.mark.core
def test_statistics_come_from_the_site_itself():
    def fn(q, k, v):
        s = causal(scores(q, k))
        with torch.no_grad():
            by_head = s.transpose(0, 1).reshape(H, -1).max(1).values
        z_loss = s.logsumexp(-1).square().mean()
        whole = s.flatten(2).logsumexp(-1)
        return s.softmax(-1) @ v, by_head, z_loss, whole, s.detach()[:, 1].amax(-1), s.max().detach()

    check(fn, *qkv(B, H, T, D))


def test_the_forward_for_sums_of_the_weights_does_not_read_its_factor_of_ones():
    check(with_readers(lambda s, p: p.detach().sum(-2), causal), *qkv(B, H, T, D, grad=False), count=2)
    (site,) = (site for site in sites() if "gives" in site.formula)
    plans = registry.fused(site.id).latest_plans()
    assert "G0 = workspace" in str(plans["backward"]) and "T0: *" not in str(plans["forward"])


def merged_by_hand(q, k, v):
    s = scores(q, k)
    m = s.amax(-1, keepdim=True)
    e = (s - m).exp()
    total = e.sum(-1, keepdim=True)
    return (e @ v) / total, (m + total.log()).squeeze(-1), m.detach()


def lse_inside_the_softmax(q, k, v):
    s = scores(q, k)
    lse = s.logsumexp(-1, keepdim=True)
    return (s - lse).exp() @ v, lse.mul(2)


def grouped_and_sequence_first(q, k, v):
    q, k, v = q.transpose(1, 2).unflatten(2, (1, H)), k[:, :1].transpose(1, 2), v[:, :1].transpose(1, 2)
    s = torch.einsum("bqngd,bknd->bkqng", q, k) / 4
    return torch.einsum("bkqng,bknd->bqngd", s.softmax(1), v), s.logsumexp(1)


def with_a_sink(q, k, v):
    s = F.pad(scores(q, k), (0, 1))
    return s.softmax(-1)[..., :-1] @ v, s.exp().sum(-1).log()


def changed_in_place(q, k, v):
    s = scores(q, k)
    s.masked_fill_(grid(T)[0] < grid(T)[1], -INF)
    lse, top = s.logsumexp(-1), s.detach().amax(-1)
    top.clamp_(min=1)
    return s.softmax(-1) @ v, lse, top, s.detach().amax(-1)


@slow
@cases(merged_by_hand, lse_inside_the_softmax, grouped_and_sequence_first, with_a_sink, changed_in_place)
def test_spellings_of_statistics(fn):
    check(fn, *qkv(B, H, T, D))


@slow
def test_statistics_that_need_sites_of_their_own():
    def fn(q, k, v):
        raw = scores(q, k)
        s = causal(raw)
        gate = s.logsumexp(-1, keepdim=True).sigmoid()
        return (s.softmax(-1) * gate) @ v.sin(), raw.detach().abs().amax((0, 2, 3))

    check(fn, *qkv(B, H, T, D), count=3)


@pytest.mark.core
def test_returned_weights():
    check(with_readers(lambda s, p: p, causal), *qkv(1, H, T, D), count=3)
    assert purposes() == ["", "the gradient through the weights", "the weights"]


@slow
@cases(
    over_heads=lambda s, p: p.mean(1),
    over_the_last_queries=lambda s, p: p[..., -4:, :-2].sum(-2),
    one_row=lambda s, p: p[:, :, 3, 1:].mean(1),
    by_key=lambda s, p: p.transpose(0, 3).mean((1, 2, 3), keepdim=True),
    mean_distance=lambda s, p: (p * (grid(T)[0] - grid(T)[1])).sum(-1),
)
def test_sums_of_the_weights(fn):
    check(with_readers(fn, causal), *qkv(B, H, T, D), count=3)


@slow
def test_weights_with_a_learned_bias_and_dynamic_sizes():
    def fn(q, k, v, bias):
        s = scores(q, k) + bias
        p = s.softmax(-1, dtype=torch.float32 if q.itemsize == 2 else None).to(q.dtype)
        return p @ v, p.mean(1), s.logsumexp(-1)

    with without_codegen():
        run = compiled(fn, dynamic=True)
        for queries, keys in ((T, 9), (7, 20)):
            shapes = (3, H, queries, D), (3, H, keys, D), (3, H, keys, D), (H, queries, keys)
            args = [rand(*shape, dtype=torch.bfloat16) for shape in shapes]
            assert_agrees(evaluate(run, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert statuses() == ["fused"] * 3


@slow
@pytest.mark.parametrize(("fill", "dtype"), [(-INF, torch.float32), (-1e4, torch.bfloat16), (-3e38, torch.float32)])
def test_readers_of_rows_that_see_no_key(fill, dtype):
    def fn(q, k, v, bias):
        p = (scores(q, k) + bias).softmax(-1)
        return p @ v, p.mean(1), torch.special.entr(p).sum(-1)

    bias = torch.zeros(T, T, dtype=dtype, device=DEVICE).masked_fill(grid(T)[0] <= grid(T)[1], fill)
    args = *qkv(1, H, T, D, dtype=dtype, grad=False), bias
    with without_codegen(), torch.inference_mode():
        found = compiled(fn)(*args)
    assert statuses() == ["fused"] * 4
    tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(found, fn(*args), equal_nan=True, atol=tolerance, rtol=0)


@slow
def test_all_uses_of_dropped_weights_see_one_mask():
    def fn(q, k, v):
        p = F.dropout(scores(q, k).softmax(-1), 0.4)
        return p @ v, p @ k, p

    q, k, v = qkv(B, H, T, D)
    with without_codegen():
        found = compiled(fn)(q, k, v)
    p = scores(q, k).softmax(-1) * (found[2] != 0) / 0.6
    assert 0.3 < (p == 0).float().mean() < 0.5
    close(found, expected := (p @ v, p @ k, p))
    close(*(torch.autograd.grad(sum(x.square().sum() for x in each), (q, k, v)) for each in (found, expected)))
    assert statuses() == ["fused"] * 4


@slow
@pytest.mark.parametrize("trains", [False, True])
def test_multihead_attention_with_its_defaults(trains):
    module = torch.nn.MultiheadAttention(2 * D, 2, batch_first=True, device=DEVICE).train(trains)
    x = rand(B, T, 2 * D, grad=trains)
    with torch.set_grad_enabled(trains), contextlib.nullcontext() if trains else without_codegen():
        found = evaluate(compiled(lambda x: module(x, x, x)), [x])
        close(found, evaluate(lambda x: module(x, x, x), [x]))
    assert statuses() == ["fused"] * (2 + trains)


@slow
@cases(
    with_epsilon=lambda s, p: -(p * (p + 1e-9).log()).sum(-1),
    from_log_softmax=lambda s, p: (-p * s.log_softmax(-1)).sum(-1).mean(),
)
def test_entropy(fn):
    check(with_readers(fn), *qkv(1, H, T, D), count=3)


def categorical(s, p):
    """Under -inf eager's gradient overflows into NaN, unless the entropy's is at most 1."""
    return torch.distributions.Categorical(logits=s).entropy() / 8


@slow
def test_the_entropy_of_a_categorical_distribution():
    check(with_readers(categorical, causal), *qkv(1, H, T, D), count=3)
    assert "the weights" not in purposes()


@slow
@pytest.mark.parametrize("fill", [-INF, -1e9])
def test_a_categorical_distribution_over_rows_that_see_no_key(fill):
    """Its log-sum-exp rounds to a finite mask, so eager's entropy is 0 there, and float64 is no reference."""
    bias = torch.zeros(T, T, device=DEVICE).masked_fill(torch.le(*grid(T)), fill)
    fn, args = with_readers(categorical, lambda s: s + bias), qkv(1, 1, T, D)
    with without_codegen():
        got = evaluate(compiled(fn), args)
    assert statuses() == ["fused"] * 3
    torch.testing.assert_close(got, evaluate(fn, args), atol=1e-5, rtol=1e-4, equal_nan=True)


def test_an_entropy_that_trains_beside_detached_weights_is_declined():
    def fn(q, k, v):
        s = scores(q, k)
        return s.detach().half().softmax(-1).float() @ v, categorical(s, None)

    (site,) = inductor_ext.explain(fn, *qkv(B, H, T, D)).sites
    assert site.status == "declined"


@slow
def test_spellings_of_entropy():
    def read(s, p):
        bits = (p.clamp_min(1e-12).log2() * p).transpose(0, 1).mean((1, 2, 3))
        return bits, torch.xlogy(p, p).sum(-1), (p * (s - s.logsumexp(-1, keepdim=True))).sum() / 3

    check(with_readers(read), *qkv(B, H, T, D, grad=False), count=7)


@slow
def test_nothing_quadratic_is_saved():
    def read(s, p):
        return s.logsumexp(-1), p.sum(-2), p.mean(1)

    args = qkv(1, H, 128, 8)
    with without_codegen():
        assert saved_bytes(compiled(with_readers(read), guard="off"), *args) < 128 * 128 * 4
    assert statuses() == ["fused"] * 3


@slow
def test_the_guard_rejects_wrong_weights(plant):  # noqa: F811
    plant(*WRONG_SCALE)
    fn, args = with_readers(lambda s, p: p.mean(1)), qkv(1, H, T, D, grad=False)
    with without_codegen(), torch.inference_mode(), pytest.warns(inductor_ext.FusionRejectedWarning):
        close(compiled(fn)(*args), fn(*args))
    assert statuses() == ["rejected"] * 2


def test_one_softmax_with_several_values():
    check(
        with_readers(lambda s, p: p @ torch.ones(T, 3, dtype=p.dtype, device=DEVICE).cumsum(0)),
        *qkv(1, H, T, D),
        count=2,
    )


def test_what_each_reader_takes():
    def takes(read):
        torch._dynamo.reset()
        return matched(with_readers(read), *qkv(B, H, T, D))[1:]

    assert takes(lambda s, p: p.detach().mT) == ["the weights"]
    assert takes(lambda s, p: p[:, :, 0]) == ["sums of the weights"]
    assert takes(lambda s, p: (p.square(), p.sum(-2))) == ["the weights"]
    assert takes(lambda s, p: (p, torch.special.entr(p).sum(-1))) == ["the weights"]
    assert takes(lambda s, p: torch.special.entr(s.log_softmax(-1).exp()).sum(-1))[-1] == "the entropy of the rows"
    # With one factor detached this is no entropy.
    assert takes(lambda s, p: (p * p.detach().log()).sum(-1)) == ["the weights"]


@slow
def test_detached_weights_beside_a_learned_gate():
    check(lambda q, k, v: (scores(q, k).softmax(-1).detach() @ v.detach()) * q.sigmoid(), *qkv(1, H, T, D))


def entropy_of_a_zeroed_row(q, k, v):
    s = scores(q, k).masked_fill(torch.le(*grid(T)), -INF)
    p = torch.where((s == -INF).all(-1, keepdim=True), 0, s.softmax(-1))
    return p @ v, (p * (p + 1e-6).log()).sum(-1)


def row_and_its_changed_copy(s, p):
    row = p[:, :, 0]
    copy = row.contiguous()
    copy[..., 0] = 0
    return row, copy


def entropy_before_the_values(q, k, v):
    p = scores(q, k).softmax(-1)
    entropy = (p * p.log()).sum(-1)
    return p @ (v * 2), entropy


@slow
@cases(
    entropy_of_a_zeroed_row,
    entropy_before_the_values,
    changed_copy=with_readers(row_and_its_changed_copy),
    strided=with_readers(lambda s, p: p[:, :, 0].as_strided((2, 2), (T, 1))),
    any_large=with_readers(lambda s, p: (s > 1).float().amax(-1)),
    scalar=with_readers(lambda s, p: p.sum().amax(-1)),
    detached_output=lambda q, k, v: (((s := scores(q, k)).softmax(-1) @ v).detach(), s.logsumexp(-1)),
)
def test_readers_at_the_edge_of_their_rules(fn):
    args = qkv(1, H, T, D)
    with without_codegen():
        got = evaluate(compiled(fn), args)
    assert set(statuses()) == {"fused"}
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))


def test_a_logsumexp_whose_gradient_cancels():
    def read(s, p):
        top = s.amax(-1, keepdim=True)
        return top + (s.detach() - top).exp().sum(-1, keepdim=True).log()

    check_declined(with_readers(read), *qkv(1, H, T, D), reason="with its gradient")


def weights_changed_in_place(q, k, v):
    p = scores(q, k).detach().softmax(-1)
    return p @ v, p.mul_(2)


def statistic_of_shifted_scores(q, k, v):
    s = scores(q, k)
    s = s - s.amax(-1, keepdim=True)
    return s.softmax(-1) @ v, s.logsumexp(-1)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (with_readers(lambda s, p: s), "scores are returned"),
        (with_readers(lambda s, p: s.logsumexp(-2)), "also by `logsumexp`"),
        (with_readers(lambda s, p: s.max(-1).indices), "also by `max`"),
        (with_readers(lambda s, p: s.amax(-1)), "used with its gradient"),
        (with_readers(lambda s, p: (p * s).sum(-1)), "also by `mul`"),
        (statistic_of_shifted_scores, "from which a maximum was subtracted"),
    ],
    ids=["scores", "over_queries", "argmax", "gradient_of_max", "mean_score", "shifted"],
)
def test_readers_that_are_declined(fn, reason):
    (site,) = inductor_ext.explain(fn, *qkv(B, H, T, D)).sites
    assert site.status == "declined" and reason in site.reason


@pytest.mark.parametrize(("queries", "width", "reason"), [(1, D, "so few queries"), (256, 256, "quicker to store")])
def test_readers_that_would_be_slower(queries, width, reason):
    args = (rand(1, 1, length, width) for length in (queries, 64, 64))
    (site,) = inductor_ext.explain(with_readers(lambda s, p: p), *args).sites
    assert site.status == "declined" and reason in site.reason


@cases(
    gated=lambda s, p: p * s.sigmoid(),
    masked=lambda s, p: p.masked_fill(s == -INF, 0),
    by_a_statistic=lambda s, p: p * s.logsumexp(-1, keepdim=True),
)
def test_weights_that_are_changed_by_their_own_scores(fn):
    def attention(q, k, v):
        s = scores(q, k)
        s.masked_fill_(torch.lt(*grid(T)), -INF)
        return fn(s, s.softmax(-1)) @ v

    check_declined(attention, *qkv(B, H, T, D), reason="their own scores")


def test_the_detached_maximum_that_shifts_the_softmax_is_returned():
    def fn(q, k, v):
        s = scores(q, k)
        top = s.amax(-1, keepdim=True).detach()
        return (s - top).softmax(-1) @ v, top

    check(fn, *qkv(1, H, T, D))


def test_weights_that_are_kept_and_changed_in_place():
    check_declined(weights_changed_in_place, *qkv(B, H, T, D, grad=False), reason="changed in place")
