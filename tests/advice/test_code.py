"""Advice on how attention is written."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.advice.following import B, D, H, T, assert_advice, assert_matched, weights
from tests.attention import (
    plain,
    qkv,
    rand,
    scores,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def float8(x):
    return x.to(torch.float8_e4m3fn).float()


def used_twice(q, k, v):
    s = scores(q, k)
    return s.softmax(-1) @ v + s.sort(-1).values[..., -2:-1]


def with_beta_of_zero(addend):
    def fn(q, k, v):
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        return torch.baddbmm(addend(v[..., :T]), q, k.mT, beta=0).softmax(-1) @ v

    return fn


def written_out(shift=lambda s: s.amax(-1, keepdim=True), total=lambda e: e.sum(-1, keepdim=True)):
    def fn(q, k, v):
        s = scores(q, k)
        e = (s - shift(s)).exp()
        return e / total(e) @ v

    return fn


def shifted_between_masks(q, k, v):
    s = scores(q, k).masked_fill(q[..., :1] > 0, -1e9)
    return (s - s.amax(-1, keepdim=True) + v[..., :T]).softmax(-1) @ v


def shifted_last(q, k, v):
    s = scores(q, k).masked_fill(q[..., :1] > 0, -1e9) + v[..., :T]
    return (s - s.amax(-1, keepdim=True)).softmax(-1) @ v


def clamped_below_the_maximum(q, k, v):
    s = scores(q, k)
    return (s - s.amax(-1, keepdim=True)).clamp(min=-1).softmax(-1) @ v


def skewed(s):
    return F.pad(s, (1, 0)).view(B, H, T + 1, T)[:, :, 1:]


def with_largest_score(prepare):
    def fn(q, k, v):
        s = scores(q, k)
        return s.softmax(-1) @ v + prepare(s.amax(-1, keepdim=True))

    return fn


def filled_through(alias):
    def fn(q, k, v):
        s = scores(q, k)
        alias(s).masked_fill_(q[..., :T] > 0, -1e4)
        return s.softmax(-1) @ v

    return fn


def with_changed_weights(scale):
    def fn(q, k, v):
        p = weights(q.detach(), k.detach())
        return p @ v.detach(), scale(p, 2)

    return fn


def with_sink(shift_first):
    def fn(q, k, v):
        s = scores(q, k)
        largest = F.pad(s, (0, 1)).amax(-1, keepdim=True)
        joined = F.pad(s - largest, (0, 1)) if shift_first else F.pad(s, (0, 1)) - largest
        return joined.softmax(-1)[..., :-1] @ v

    return fn


def with_logsumexp(of_shifted):
    def fn(q, k, v):
        s = scores(q, k)
        shifted = s - s.amax(-1, keepdim=True).detach()
        return shifted.softmax(-1) @ v + (shifted if of_shifted else s).logsumexp(-1, keepdim=True)

    return fn


def with_log_sum(log):
    def fn(q, k, v):
        s = scores(q, k)
        return s.softmax(-1) @ v + log(s.exp().sum(-1, keepdim=True))

    return fn


def masked_exponentials(q, k, v):
    e = scores(q, k).exp() * (v[..., :T] < 1)
    return e / e.sum(-1, keepdim=True) @ v


def times_values(product):
    return lambda q, k, v: product(weights(q, k).flatten(0, 1), v.flatten(0, 1))


def with_biases(add_up):
    return lambda q, k, v: add_up(scores(q, k), [q[..., :1]] * 160).softmax(-1) @ v


def below_top_two(s):
    return s < s.topk(2).values[..., -1:]


def flex_with(score_mod):
    return lambda q, k, v: flex_attention(q.detach(), k.detach(), v.detach(), score_mod)


def with_hook(on_weights):
    def fn(q, k, v):
        out = (p := weights(q, k)) @ v
        (p if on_weights else out).register_hook(lambda grad: 2 * grad)
        return out * 2

    return fn


def with_a_break(splits):
    def fn(q, k, v):
        p = weights(q, k)
        if splits:
            torch._dynamo.graph_break()
        return p @ v

    return fn


def with_an_unused_call(q, k, v):
    F.scaled_dot_product_attention(q, k, v)
    return plain(k, q, v)


@torch.library.custom_op("advised::flash_attn", mutates_args=())
def other_kernel(q: torch.Tensor) -> torch.Tensor:
    return q.clone()


other_kernel.register_fake(torch.empty_like)

# Words of the advice, the code that gets it, and that code once it is followed.
CASES = {
    "axis": ("along the axis", lambda q, k, v: scores(q, k).softmax(-2) @ v, plain),
    "used_twice": ("apart", used_twice, lambda q, k, v: plain(q, k, v) + scores(q, k).sort(-1).values[..., -2:-1]),
    "float8": (
        "round the queries, keys and values",
        lambda q, k, v: float8(weights(q, k)) @ v,
        lambda q, k, v: plain(float8(q), float8(k), float8(v)),
    ),
    "detached": (
        "detach the operands",
        lambda q, k, v: weights(q, k).detach() @ v,
        lambda q, k, v: plain(q.detach(), k.detach(), v),
    ),
    "beta": ("a tensor without one", with_beta_of_zero(lambda x: x), with_beta_of_zero(torch.detach)),
    "dropout": (
        "drop the weights after it",
        lambda q, k, v: F.dropout(scores(q, k)).softmax(-1) @ v,
        lambda q, k, v: F.dropout(weights(q, k)) @ v,
    ),
    "joined": (
        "join the keys and the values",
        lambda q, k, v: torch.cat([scores(q, k), scores(q, v)], -1).softmax(-1) @ torch.cat([v, k], -2),
        lambda q, k, v: plain(q, torch.cat([k, v], -2), torch.cat([v, k], -2)),
    ),
    "skewed": (
        "as a bias",
        lambda q, k, v: skewed(scores(q, k)).softmax(-1) @ v,
        lambda q, k, v: (scores(q, v) + skewed(scores(q, k))).softmax(-1) @ v,
    ),
    "reshuffled": (
        "before their product",
        lambda q, k, v: scores(q, k).mT.reshape(B, T, T, H).permute(0, 3, 1, 2).softmax(-1) @ v,
        lambda q, k, v: plain(q.reshape(B, T, H, D).transpose(1, 2), k, v),
    ),
    "float64": (
        "use float32",
        lambda q, k, v: scores(q, k).double().softmax(-1).float() @ v,
        lambda q, k, v: scores(q, k).float().softmax(-1).float() @ v,
    ),
    "not_linear": (
        "only multiply by a factor or fill with zeros",
        lambda q, k, v: (weights(q, k) + 0.1) @ v,
        lambda q, k, v: (weights(q, k) * 1.1).masked_fill(v[..., :T] > 1, 0) @ v,
    ),
    "no_rule": (
        "only pointwise operations",
        lambda q, k, v: scores(q, k).cumsum(-1).softmax(-1) @ v,
        lambda q, k, v: plain(q, k.cumsum(-2), v),
    ),
    "shift": ("right before the softmax", shifted_between_masks, shifted_last),
    "maximum": (
        "the maximum of the scores themselves",
        clamped_below_the_maximum,
        written_out(),
    ),
    "detached_sums": (
        "detach only the row maximum",
        written_out(total=lambda e: e.detach().sum(-1, keepdim=True)),
        written_out(shift=lambda s: s.amax(-1, keepdim=True).detach()),
    ),
    "broadcast_sums": (
        "expand the queries",
        written_out(total=lambda e: e.sum(-1, keepdim=True).expand(3, B, H, T, 1)),
        lambda q, k, v: written_out()(q.expand(3, B, H, T, D), k, v),
    ),
    "largest_score": ("detach it", with_largest_score(lambda x: x), with_largest_score(torch.detach)),
    "changed_weights": ("out of place", with_changed_weights(torch.Tensor.mul_), with_changed_weights(torch.mul)),
    "returned": ("do not return", lambda q, k, v: ((s := scores(q, k)).softmax(-1) @ v, s), plain),
    "data": ("write to the tensor itself", filled_through(lambda s: s.data), filled_through(lambda s: s)),
    "distances": (
        "plus biases",
        lambda q, k, v: (-torch.cdist(q, k).square()).softmax(-1) @ v,
        lambda q, k, v: (2 * q @ k.mT - k.square().sum(-1).unsqueeze(-2)).softmax(-1) @ v,
    ),
    "checkpoint": (
        "together",
        lambda q, k, v: checkpoint(lambda s: s.softmax(-1) @ v, scores(q, k), use_reentrant=False),
        lambda q, k, v: checkpoint(plain, q, k, v, use_reentrant=False),
    ),
    "exp2": ("use softmax", lambda q, k, v: (e := scores(q, k).exp2()) / e.sum(-1, keepdim=True) @ v, plain),
    "baddbmm": (
        "scale or add after it",
        times_values(lambda p, v: torch.baddbmm(v, p, v, alpha=2)),
        times_values(lambda p, v: v + 2 * (p @ v)),
    ),
    "one_query": (
        "expand the query",
        lambda q, k, v: (scores(q[..., :1, :], k) + v[..., :T]).softmax(-1) @ v,
        lambda q, k, v: (scores(q[..., :1, :].expand_as(q), k) + v[..., :T]).softmax(-1) @ v,
    ),
    "dropped_twice": (
        "drop the weights once",
        lambda q, k, v: F.dropout(F.dropout(weights(q, k))) @ v,
        lambda q, k, v: F.dropout(weights(q, k), 0.75) @ v,
    ),
    "sink": ("after they are joined", with_sink(shift_first=True), with_sink(shift_first=False)),
    "rounded_sums": (
        "keep it in float32 or a 16-bit type",
        written_out(total=lambda e: float8(e.sum(-1, keepdim=True))),
        written_out(total=lambda e: e.sum(-1, keepdim=True).bfloat16().float()),
    ),
    "masked_exponentials": (
        "mask the scores, then use softmax",
        masked_exponentials,
        lambda q, k, v: scores(q, k).masked_fill(v[..., :T] >= 1, -torch.inf).softmax(-1) @ v,
    ),
    "hidden_softmax": (
        "checkpoint the whole attention",
        lambda q, k, v: checkpoint(lambda s: s.softmax(-1), scores(q, k), use_reentrant=False) @ v,
        lambda q, k, v: checkpoint(plain, q, k, v, use_reentrant=False),
    ),
    "shifted_statistic": ("as they were before", with_logsumexp(of_shifted=True), with_logsumexp(of_shifted=False)),
    "statistic_in_place": ("use a new tensor", with_log_sum(torch.Tensor.log_), with_log_sum(torch.log)),
    "two_roles": (
        "split it first",
        lambda q, k, v: ((p := weights(q, q))[:, 0] - 0.5 * p[:, 1]) @ q[:, 0],
        lambda q, k, v: (weights(q[:, 0], q[:, 0]) - 0.5 * weights(q[:, 1], q[:, 1])) @ q[:, 0],
    ),
    "few_queries": (
        "only when it is needed",
        lambda q, k, v: ((p := weights(q[..., :1, :], k)) @ v, p),
        lambda q, k, v: plain(q[..., :1, :], k, v),
    ),
    "rare_pointwise": (
        "other pointwise operations",
        lambda q, k, v: scores(q, k).erfc().softmax(-1) @ v,
        lambda q, k, v: (1 - scores(q, k).erf()).softmax(-1) @ v,
    ),
    "constant_in_the_sum": (
        "as a sink",
        written_out(shift=lambda s: 0, total=lambda e: e.sum(-1, keepdim=True) + 1),
        lambda q, k, v: F.pad(scores(q, k), (0, 1)).softmax(-1)[..., :-1] @ v,
    ),
    "two_sinks": (
        "with values of zero",
        lambda q, k, v: F.pad(scores(q, k), (0, 2)).softmax(-1)[..., :-2] @ v,
        lambda q, k, v: plain(q, F.pad(k, (0, 0, 0, 2)), F.pad(v, (0, 0, 0, 2))),
    ),
    "mean_score": (
        "apart",
        lambda q, k, v: ((s := scores(q, k)).softmax(-1) @ v, s.mean()),
        lambda q, k, v: (plain(q, k, v), scores(q, k).mean()),
    ),
    "own_scores": (
        "without the scores",
        lambda q, k, v: (s := scores(q, k).masked_fill(v[..., :T] > 1, -99)).softmax(-1).masked_fill(s == -99, 0) @ v,
        lambda q, k, v: scores(q, k).masked_fill(v[..., :T] > 1, -99).softmax(-1).masked_fill(v[..., :T] > 1, 0) @ v,
    ),
    "only_compared": (
        "detach the queries and keys",
        lambda q, k, v: (scores(q, k) > 0).float().softmax(-1) @ v,
        lambda q, k, v: torch.where(scores(q.detach(), k.detach()) > 0, 1.0, 0.0).softmax(-1) @ v,
    ),
    "sum_of_exponentials": (
        "logsumexp",
        lambda q, k, v: ((e := scores(q, k).exp()) / (total := e.sum(-1, keepdim=True)) @ v, total),
        lambda q, k, v: ((s := scores(q, k)).softmax(-1) @ v, s.logsumexp(-1).exp()),
    ),
    "summed_heads": (
        "sum its result",
        lambda q, k, v: torch.einsum("bhij,bhjd->bid", weights(q, k), v),
        lambda q, k, v: torch.einsum("bhij,bhjd->bhid", weights(q, k), v).sum(1),
    ),
    "out": (
        "copy its result",
        lambda q, k, v: torch.matmul(weights(q, k).detach(), v.detach(), out=torch.empty_like(v)),
        lambda q, k, v: torch.empty_like(v).copy_(weights(q, k).detach() @ v.detach()),
    ),
    "noise": (
        "make that tensor apart",
        lambda q, k, v: ((s := scores(q, k)) + torch.randn_like(s)).softmax(-1) @ v,
        lambda q, k, v: ((s := scores(q, k)) + torch.randn(s.shape, device=s.device)).softmax(-1) @ v,
    ),
    "two_hops": (
        "with the values first",
        lambda q, k, v: (p := weights(q, k)) @ p @ v,
        lambda q, k, v: (p := weights(q, k)) @ (p @ v),
    ),
    "multiplied_softmaxes": (
        "under one softmax",
        lambda q, k, v: (weights(q, k) * weights(k, q)) @ v,
        lambda q, k, v: (scores(q, k) + scores(k, q)).softmax(-1) @ v,
    ),
    "copied_weights": (
        "rearrange the output or the values",
        lambda q, k, v: ((p := weights(q, k)) + p.flip(-2)) @ v,
        lambda q, k, v: (out := plain(q, k, v)) + out.flip(-2),
    ),
    "copied_scores": (
        "a product of its own",
        lambda q, k, v: ((s := scores(q, k)) + s.mT).softmax(-1) @ v,
        lambda q, k, v: (scores(q, k) + scores(k, q)).softmax(-1) @ v,
    ),
    "maximum_of_all": ("each whole row", written_out(shift=torch.max), written_out()),
    "integers": (
        "`trunc`",
        lambda q, k, v: scores(q, k).int().float().softmax(-1) @ v,
        lambda q, k, v: scores(q, k).trunc().softmax(-1) @ v,
    ),
    "dropped_column": (
        "a value of zero",
        lambda q, k, v: weights(q, k)[..., :-1] @ v[..., :-1, :],
        lambda q, k, v: plain(q, k, F.pad(v[..., :-1, :], (0, 0, 0, 1))),
    ),
    "dropped_and_rearranged": (
        "the results of their products",
        lambda q, k, v: ((p := F.dropout(weights(q, k))) @ v, p.transpose(0, 1) @ k.transpose(0, 1)),
        lambda q, k, v: ((p := F.dropout(weights(q, k))) @ v, (p @ k).transpose(0, 1)),
    ),
    "many_biases": (
        "add the biases up",
        with_biases(lambda s, biases: sum(biases, s)),
        with_biases(lambda s, biases: s + sum(biases)),
    ),
    "score_mod": (
        "add the score",
        flex_with(lambda s, b, h, i, j: (i - j) / 2),
        flex_with(lambda s, b, h, i, j: s + (i - j) / 2),
    ),
    "other_library": ("write the attention out", lambda q, k, v: other_kernel(q.detach()), plain),
    "top_k": (
        "make a mask apart",
        lambda q, k, v: (s := scores(q, k)).masked_fill(below_top_two(s), -1e9).softmax(-1) @ v,
        lambda q, k, v: scores(q, k).masked_fill(below_top_two(scores(q, k)), -1e9).softmax(-1) @ v,
    ),
    "dropped_heads": (
        "make that tensor apart",
        lambda q, k, v: F.dropout2d(weights(q, k)) @ v,
        lambda q, k, v: weights(q, k) * F.dropout2d(q.new_ones(B, H, 1, 1)) @ v,
    ),
    "hook": ("or the output instead", with_hook(on_weights=True), with_hook(on_weights=False)),
    "graph_break": ("remove the graph break", with_a_break(splits=True), with_a_break(splits=False)),
    "vmap": ("outside vmap", lambda q, k, v: torch.vmap(plain)(q, k, v), plain),
}


@pytest.mark.parametrize("name", CASES)
def test_advice_on_code(name):
    words, declined, followed = CASES[name]
    assert_advice(words, declined, *qkv(B, H, T, D))
    assert_matched(followed, *qkv(B, H, T, D))


def test_advice_on_a_call_whose_result_is_not_used():
    found = inductor_ext.explain(with_an_unused_call, *qkv(B, H, T, D)).sites
    assert sorted((site.status, site.advice) for site in found) == [("declined", "remove the call"), ("matched", "")]


def test_advice_on_weights_that_are_rearranged_and_summed():
    def with_sums(read):
        return lambda q, k, v: ((p := weights(q, k)) @ v, read(p))

    args = qkv(B, 3, T, D)
    assert_advice("and rearrange the sums", with_sums(lambda p: p.reshape(B, 4, 6, T).sum(0)), *args)
    assert_matched(with_sums(lambda p: p.sum(0).reshape(4, 6, T)), *args)


def test_advice_on_the_weight_of_a_sink():
    def with_sink(read):
        def fn(q, k, v, sink):
            logits = torch.cat([scores(q, k), sink.expand(B, H, T, 1)], -1)
            return (p := logits.softmax(-1))[..., :-1] @ v, read(p, logits, sink)

        return fn

    args = *qkv(B, H, T, D), rand(1)
    assert_advice("exp(sink - scores.logsumexp(-1))", with_sink(lambda p, *_: p[..., -1].mean()), *args)
    assert_matched(with_sink(lambda _, logits, sink: (sink - logits.logsumexp(-1)).exp().mean()), *args)


def test_advice_on_weights_that_are_computed_beside_sdpa():
    def beside(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), weights(q, k).mean(1)

    assert "in its place" in inductor_ext.explain(beside, *qkv(B, H, T, D)).sites[1].advice
    assert_matched(lambda q, k, v: ((p := weights(q, k)) @ v, p.mean(1)), *qkv(B, H, T, D))


def test_advice_on_many_batch_axes():
    def fn(q, k, v):
        return torch.einsum("...qk,kd->...qd", weights(q, k), v)

    (q, k, _), v = qkv(*[2] * 8, T, D), rand(T, D)
    assert_advice("flatten some of them", fn, q, k, v)
    assert_matched(fn, q.detach().flatten(0, 4), k.detach().flatten(0, 4), v)


def test_advice_on_a_branch_under_a_transform():
    def region(q, k, v):
        return torch.cond(q.sum() > 0, plain, lambda q, k, v: q + v, (q, k, v))

    args = qkv(B, H, T, D, grad=False)
    assert_advice("outside the transform", lambda *args: torch.vmap(region)(*args), *args)
    assert_matched(region, *args)


def test_a_site_with_no_cure_is_told_how_to_pass_check():
    def nested(q, k, v):
        inner = plain(q, k, v[..., :T])
        return inner.softmax(-1) @ v

    (pattern,) = re.findall(r"put (\S+) in `exclude`", str(inductor_ext.explain(nested, *qkv(B, H, T, D))))
    with inductor_ext.config.patch(exclude=pattern):
        report = inductor_ext.explain(nested, *qkv(B, H, T, D))
    assert [(site.status, site.excluded) for site in report.sites] == [("matched", False), ("declined", True)]
    assert "to fix" not in str(report)
