"""Each piece of advice, followed to the letter, gets the site fused."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.runtime.launcher import Launcher
from tests.attention import DEVICE, check, compiled, plain, qkv, rand, scores, sites, statuses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

B, H, T, D = 2, 2, 8, 16


def weights(q, k):
    return scores(q, k).softmax(-1)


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
    "vmap": ("outside vmap", lambda q, k, v: torch.vmap(plain)(q, k, v), plain),
}


def assert_advice(words, fn, *args):
    found = inductor_ext.explain(fn, *args).sites
    assert {(site.status, words in site.advice) for site in found} == {("declined", True)}, found


def assert_matched(fn, *args):
    found = inductor_ext.explain(fn, *args).sites
    assert {site.status for site in found} == {"matched"}, found


@pytest.mark.parametrize("name", CASES)
def test_advice_on_code(name):
    words, declined, followed = CASES[name]
    assert_advice(words, declined, *qkv(B, H, T, D))
    assert_matched(followed, *qkv(B, H, T, D))


def test_advice_on_the_type_of_a_bias():
    def biased(q, k, v, bias):
        return (scores(q, k) + bias.float()).softmax(-1) @ v

    bias = rand(T, T, grad=False).to(torch.float8_e5m2)
    assert_advice("outside the compiled code", biased, *qkv(B, H, T, D), bias)
    assert_matched(biased, *qkv(B, H, T, D), bias.float())


@pytest.fixture
def placed():
    """Makes operands for the first of two ranks. Matching needs no second."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = DeviceMesh(DEVICE, [0, 1])
    yield lambda *placements, heads=H: [
        distribute_tensor(each, mesh, [placement], src_data_rank=None)
        for each, placement in zip(qkv(1, heads, T, D), placements, strict=True)
    ]
    dist.destroy_process_group()


def test_advice_on_dtensors(placed):
    def dropped(q, k, v):
        return F.dropout(weights(q, k)) @ v

    def divided_last(q, k, v):
        return (e := scores(q, k).exp()) @ v / e.sum(-1, keepdim=True)

    def batched(q, k, v):
        return torch.bmm(torch.bmm(q[0], k[0].mT).softmax(-1), v[0])

    whole, heads, sequence, width = Replicate(), Shard(1), Shard(2), Shard(3)
    assert_advice("replicate them, or shard them evenly", plain, *placed(width, width, whole))
    assert_advice("use softmax", divided_last, *placed(heads, heads, heads))
    for placement in (whole, heads, sequence):
        assert_matched(plain, *placed(placement, placement, placement))
    assert_advice("shard the queries", plain, *placed(whole, whole, heads))
    assert_matched(plain, *placed(heads, whole, heads))
    assert_advice("over every dimension of the mesh", dropped, *placed(whole, whole, whole))
    assert_matched(dropped, *placed(heads, heads, heads))
    assert_advice("a multiple of the number of ranks", batched, *placed(heads, heads, heads, heads=3))
    assert_matched(batched, *placed(heads, heads, heads, heads=4))


def test_a_site_with_no_cure_is_told_how_to_pass_check():
    def nested(q, k, v):
        inner = plain(q, k, v[..., :T])
        return inner.softmax(-1) @ v

    (pattern,) = re.findall(r"put (\S+) in `exclude`", str(inductor_ext.explain(nested, *qkv(B, H, T, D))))
    with inductor_ext.config.patch(exclude=pattern):
        report = inductor_ext.explain(nested, *qkv(B, H, T, D))
    assert [(site.status, site.excluded) for site in report.sites] == [("matched", False), ("declined", True)]
    assert "to fix" not in str(report)


def test_advice_on_a_dynamic_head_size():
    marked = qkv(B, H, T, D)
    for each in marked:
        torch._dynamo.mark_dynamic(each, 3)
    assert_advice("do not mark it dynamic", plain, *marked)
    assert_matched(plain, *qkv(B, H, T, D))


def test_advice_where_ddp_cuts_the_attention(monkeypatch, request):
    """Its first bucket holds 1 MiB whatever `bucket_cap_mb` says."""

    class LateValues(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (torch.nn.Linear(2**14, D, device=DEVICE) for _ in range(3))

        def forward(self, x):
            return weights(self.query(x), self.key(x)) @ self.value(x)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    model, x = DistributedDataParallel(LateValues(), bucket_cap_mb=1000), rand(B, T, 2**14, grad=False)
    (site,) = inductor_ext.explain(model, x).sites
    assert site.advice == "set torch._dynamo.config.optimize_ddp = False"
    with torch._dynamo.config.patch(optimize_ddp=False):
        assert_matched(model, x)


def test_advice_on_a_flag():
    def differential(q, k, v):
        return (weights(q, k) - 0.5 * weights(k, q)) @ v

    args = qkv(1, T, D)
    compiled(differential, guard="parity")(*args)
    assert {site.advice for site in sites()} == {'use guard="accuracy"'}
    inductor_ext.reset()
    check(differential, *args, count=2, guard="accuracy")


@pytest.mark.skipif(DEVICE != "cpu", reason="needs a machine without a GPU")
def test_advice_where_only_a_library_could_run_the_site(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    compiled(plain, kernel="template")(*qkv(1, T, D))
    assert [site.advice for site in sites()] == ['use kernel="auto"']
    inductor_ext.reset()
    check(plain, *qkv(1, T, D), kernel="auto")


def test_advice_of_a_rejection():
    args = rand(1, T, D, grad=False), rand(1, T, D, grad=False), rand(1, T, D, grad=False)
    with pytest.warns(inductor_ext.FusionRejectedWarning, match="raise `atol` or `rtol`"):
        compiled(plain, guard="parity", atol=1e-12, rtol=1e-12)(*args)
    assert "raise `atol` or `rtol`" in sites()[0].advice
    for raised in ({"atol": 1e-3}, {"rtol": 1e-2}, {"guard": "off"}):
        inductor_ext.reset()
        compiled(plain, **{"guard": "parity", "atol": 1e-12, "rtol": 1e-12} | raised)(*args)
        assert statuses() == ["fused"], raised


@pytest.mark.parametrize("factor, status", [(1.001, "fused"), (torch.nan, "rejected")])
def test_error_factor_is_advised_only_where_it_helps(monkeypatch, factor, status):
    def spoiled(*args, **kwargs):
        results, *rest = forward(*args, **kwargs)
        results[0].mul_(factor)
        return results, *rest

    forward, args = Launcher.forward, qkv(1, T, D, grad=False)
    monkeypatch.setattr(Launcher, "forward", spoiled)
    with pytest.warns(inductor_ext.FusionRejectedWarning) as caught:
        compiled(plain, kernel="template")(*args)
    assert ("raise `error_factor`" in str(caught[0].message)) == (status == "fused")
    inductor_ext.reset()
    compiled(plain, kernel="template", error_factor=1e6, on_reject="ignore")(*args)
    assert statuses() == [status]
