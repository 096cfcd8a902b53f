"""What is left alone, with a reason, and what is not attention at all."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.attention import (
    DEVICE,
    Triple,
    cases,
    check,
    check_declined,
    compiled,
    grid,
    plain,
    qkv,
    rand,
    scores,
    sites,
    without_codegen,
)

pytestmark = pytest.mark.core

B, H, T, D = 2, 4, 8, 16


def scores_used_twice(q, k, v):
    s = scores(q, k)
    return s.softmax(-1) @ v + s.sum(-1, keepdim=True)


def times_first_column(q, k, v):
    s = scores(q, k)
    return (s * s[..., :1]).softmax(-1) @ v


def symmetric(q, k, v):
    s = scores(q, k)
    return (s + s.mT).softmax(-1) @ v


def with_epsilon(q, k, v):
    e = scores(q, k).exp()
    return e / (e.sum(-1, keepdim=True) + 1) @ v


def with_total(total):
    def fn(q, k, v):
        e = scores(q, k).abs().exp()
        return e / total(e) @ v

    return fn


def row_sums(e):
    return e.sum(-1, keepdim=True)


def as_float8(x):
    return x.to(torch.float8_e5m2).float()


def divided_by_rounded_sums(q, k, v):
    e = scores(q, k).exp()
    return (e @ v) / as_float8(row_sums(e))


def less_log_sum(change):
    def fn(q, k, v):
        s = scores(q, k)
        return (s - change(s.logsumexp(-1, keepdim=True))).exp() @ v

    return fn


def masked_exponentials(q, k, v):
    e = scores(q, k).exp() * (k[..., 0] > -1).unsqueeze(-2)
    return e / e.sum(-1, keepdim=True) @ v


def divided_by_column_sums(q, k, v):
    e = scores(q, k).exp()
    return (e @ v) / e.sum(-2)[..., None]


def clamped_below_the_maximum(q, k, v):
    s = scores(q, k)
    return (s - s.amax(-1, keepdim=True)).clamp(min=-1).softmax(-1) @ v


def shifted_between_masks(q, k, v):
    s = scores(q, k).masked_fill(q[..., :1] > 0, -1e9)
    return (s - s.amax(-1, keepdim=True) + v[..., :T]).softmax(-1) @ v


def sink_beside_shifted_scores(q, k, v):
    s = scores(q, k)
    return F.pad(s - s.amax(-1, keepdim=True), (0, 1)).softmax(-1)[..., :-1] @ v


def sink_left_unshifted(q, k, v):
    s = scores(q, k)
    largest = F.pad(s, (0, 1)).amax(-1, keepdim=True)
    return F.pad(s - largest, (0, 1)).softmax(-1)[..., :-1] @ v


def written_through_data(q, k, v):
    s = scores(q, k)
    s.data.masked_fill_(v[..., :T] > 1, -1e9)
    return s.softmax(-1) @ v


class OwnSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, s):
        ctx.save_for_backward(p := s.softmax(-1))
        return p

    @staticmethod
    def backward(ctx, grad):
        (p,) = ctx.saved_tensors
        return p * (grad - (grad * p).sum(-1, keepdim=True))


def written_without_gradients(q, k, v):
    s = scores(q, k)
    with torch.no_grad():
        s.masked_fill_(~(v[..., :T] < 1), -1e9)
    return s.softmax(-1) @ v


def with_biases(count):
    def fn(q, k, v):
        return sum((v.cumsum(-1)[..., None, :, n % D] for n in range(count)), scores(q, k)).softmax(-1) @ v

    return fn


def with_steps(count):
    def fn(q, k, v):
        s = scores(q, k)
        for _ in range(count):
            s = s.sin()
        return s.softmax(-1) @ v

    return fn


CASES = {
    "scores_used_twice": (scores_used_twice, "scores are used twice"),
    "other_axis": (lambda q, k, v: scores(q, k).softmax(-2) @ v, "another axis"),
    "over_heads": (lambda q, k, v: scores(q, k).softmax(1) @ v, "another axis"),
    "shifted_rows": (
        lambda q, k, v: F.pad(scores(q, k), (1, 0)).view(B, H, T + 1, T)[:, :, 1:].softmax(-1) @ v,
        "joined from several pieces",
    ),
    "reshaped_rows": (
        lambda q, k, v: scores(q, k).mT.reshape(B, T, H, T).view(B, T, T, H).permute(0, 3, 1, 2).softmax(-1) @ v,
        "reshuffled",
    ),
    "times_first_column": (times_first_column, "rearranged copy"),
    "symmetric": (symmetric, "rearranged copy"),
    "squared_weights": (lambda q, k, v: scores(q, k).softmax(-1).square() @ v, "not linear"),
    "shifted_weights": (lambda q, k, v: (scores(q, k).softmax(-1) + 0.1) @ v, "not linear"),
    "with_epsilon": (with_epsilon, "row sum"),
    "divided_by_a_count": (with_total(lambda e: row_sums(e.bool())), "cast to"),
    "integer_sums": (with_total(lambda e: row_sums(e).long()), "cast to int64"),
    "detached_sums": (with_total(lambda e: row_sums(e.detach())), "gradient is cut off"),
    "broadcast_sums": (with_total(lambda e: row_sums(e).expand(3, B, H, T, 1)), "broadcast beyond"),
    "divided_by_rounded_sums": (divided_by_rounded_sums, "row sum"),
    "integer_log_sum": (less_log_sum(torch.Tensor.int), "cast to int32"),
    "detached_log_sum": (less_log_sum(torch.detach), "gradient is cut off"),
    "integer_logarithms": (lambda q, k, v: scores(q, k).log_softmax(-1).int().float().exp() @ v, "cast to int32"),
    "float8_logarithms": (lambda q, k, v: as_float8(scores(q, k).log_softmax(-1)).exp() @ v, "cast to float8"),
    "filled_by_index": (
        lambda q, k, v: scores(q, k).index_fill(-1, torch.arange(2, device=DEVICE), -9).softmax(-1) @ v,
        "`index_fill` before",
    ),
    "weights_filled_by_index": (
        lambda q, k, v: scores(q, k).softmax(-1).index_fill(-1, torch.arange(2, device=DEVICE), 0) @ v,
        "`index_fill` after",
    ),
    "two_softmaxes_in_a_row": (lambda q, k, v: scores(q, k).log_softmax(-1).softmax(-1) @ v, "`log_softmax` before"),
    "masked_exponentials": (masked_exponentials, "row sum"),
    "divided_by_column_sums": (divided_by_column_sums, "row sum"),
    "normalised_scores": (lambda q, k, v: F.layer_norm(scores(q, k), [T]).softmax(-1) @ v, "`layer_norm` before"),
    "clamped_below_the_maximum": (clamped_below_the_maximum, "row maximum"),
    "shifted_between_masks": (shifted_between_masks, "after a mask or bias, and before another"),
    "sink_beside_shifted_scores": (sink_beside_shifted_scores, "other entries than the softmax's row"),
    "sink_left_unshifted": (sink_left_unshifted, "only a part of the softmax's columns"),
    "written_through_data": (written_through_data, "writes through `.data`"),
    "written_without_gradients": (written_without_gradients, "`masked_fill_` before the softmax writes"),
    "own_softmax": (lambda q, k, v: OwnSoftmax.apply(scores(q, k)) @ v, "its products are outside"),
    "checkpointed_softmax": (
        lambda q, k, v: checkpoint(lambda s: s.softmax(-1), scores(q, k), use_reentrant=False) @ v,
        "its products are outside",
    ),
    "custom_backward": (lambda q, k, v: Triple.apply(scores(q, k)).softmax(-1) @ v, "before the softmax has no rule"),
    "one_query_for_all_rows": (
        lambda q, k, v: (scores(q[..., :1, :], k) + v[..., :T]).softmax(-1) @ v,
        "one query are broadcast",
    ),
    "float8_weights": (lambda q, k, v: scores(q, k).softmax(-1).to(torch.float8_e4m3fn).float() @ v, "to 8 bits"),
    "float8_scores": (lambda q, k, v: scores(q, k).to(torch.float8_e5m2).float().softmax(-1) @ v, "to 8 bits"),
    "quantised_scores": (
        lambda q, k, v: torch.fake_quantize_per_tensor_affine(scores(q, k), 0.1, 0, -128, 127).softmax(-1) @ v,
        "`fake_quantize_per_tensor_affine` before",
    ),
    "pooled_scores": (lambda q, k, v: F.avg_pool2d(scores(q, k), 3, 1, 1).softmax(-1) @ v, "`avg_pool2d` before"),
    "batch_norm": (
        lambda q, k, v: F.batch_norm(scores(q, k), q.new_zeros(H), q.new_ones(H)).softmax(-1) @ v,
        "`batch_norm` before",
    ),
    "many_tensors": (with_biases(17), "17 captured tensors, past the limit of 16"),
    "long_score": (with_steps(110), "in a row, past the limit of 100"),
    "longer_score": (with_steps(450), "in a row between its two products are past the limit of 150"),
    "wide_heads": (lambda q, k, v: plain(q.repeat(1, 1, 1, 100) / 9, k.repeat(1, 1, 1, 100), v), "head size is 1600"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_declined(name):
    fn, reason = CASES[name]
    site = check_declined(fn, *qkv(B, H, T, D), reason=reason)
    assert site.source.startswith((__file__, plain.__code__.co_filename)) and site.stopped_code


def test_exponentials_that_are_divided_after_the_product_and_once_more():
    def fn(q, k, v):
        total = (e := scores(q, k).exp()).sum(-1, keepdim=True)
        return e @ v / total * (e / total).square().sum(-1, keepdim=True)

    check_declined(fn, *qkv(B, H, T, D), reason="used twice")


def test_row_sums_whose_bits_are_read_as_another_type():
    fn = with_total(lambda e: row_sums(e).half().view(torch.bfloat16).float())
    check_declined(fn, *qkv(B, H, T, D, grad=False), reason="cast to bfloat16")


@pytest.mark.parametrize("divides_last", [False, True])
def test_row_sums_that_are_added_up_as_integers(divides_last):
    def fn(q, k, v):
        e = (scores(q, k) + 3).exp()
        total = e.sum(-1, keepdim=True, dtype=torch.int64)
        return e @ v / total if divides_last else e / total @ v

    check_declined(fn, *qkv(B, H, T, D, grad=False), reason="row sum" if divides_last else "cast to int64")


def test_scores_from_before_a_graph_break():
    check_declined(lambda s, v: (s / 4).softmax(-1) @ v, rand(B, H, T, T), rand(B, H, T, D), reason="outside")


@pytest.mark.parametrize("fn", [plain, lambda *args: F.scaled_dot_product_attention(*args)], ids=["plain", "sdpa"])
def test_a_head_size_that_is_marked_dynamic(fn):
    args = qkv(B, H, T, D, grad=False)
    for each in args:
        torch._dynamo.mark_dynamic(each, 3)
    with without_codegen(), sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(compiled(fn, dynamic=None)(*args), fn(*args))
    assert [(site.status, "head size must stay dynamic" in site.reason) for site in sites()] == [("declined", True)]


def test_float64():
    check_declined(plain, *qkv(B, H, T, D, dtype=torch.float64), reason="float64")


MIXES = {
    "linear": lambda x, weight: F.linear(x.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2),
    "einsum": lambda x, weight: torch.einsum("bhij,hg->bgij", x, weight),
    "convolution": lambda x, weight: F.conv2d(x, weight[..., None, None]),
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("before", [False, True])
def test_talking_heads(before, mix):
    weight = torch.nn.Parameter(torch.randn(H, H, device=DEVICE))

    def fn(q, k, v):
        def talk(x):
            return MIXES[mix](x, weight)

        return (talk(scores(q, k)).softmax(-1) if before else talk(scores(q, k).softmax(-1))) @ v

    check_declined(fn, *qkv(B, H, T, D), reason="talking heads")


def test_under_vmap():
    check_declined(lambda *args: torch.vmap(plain)(*args), *qkv(B, H, T, D), reason="torch.func")


def test_routers_and_classifiers_are_not_reported():
    gate, head, experts = (
        torch.nn.Linear(D, 4, device=DEVICE),
        torch.nn.Linear(D, 10, device=DEVICE),
        rand(4, D, D, grad=False),
    )

    def fn(q, k, v):
        x = plain(q, k, v)
        mixed = torch.einsum("bhte,bhted->bhtd", gate(x).softmax(-1), torch.einsum("bhtd,edf->bhtef", x, experts))
        cosines = torch.einsum("bhtd,ed->bhte", x, F.normalize(gate.weight))
        mixed += torch.einsum("bhte,bhted->bhtd", cosines.softmax(-1), torch.einsum("bhtd,edf->bhtef", x, experts))
        return head(mixed).softmax(-1), (x[0, 0] @ x[1, 0].T).softmax(-1)

    with without_codegen():
        compiled(fn)(*qkv(B, H, T, D))
    assert [site.status for site in sites()] == ["fused"]


class Router(torch.nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys = keys
        self.weight, self.up, self.down = (torch.nn.Parameter(rand(*size)) for size in [(4, D), (4, 2), (2, D)])
        self.register_buffer("frozen", torch.ones(4, D, dtype=torch.int8, device=DEVICE))

    def forward(self, x, outputs):
        return torch.einsum("bte,btef->btf", (x @ self.keys(self).T).softmax(-1), outputs)


@cases(
    low_rank_update=lambda router: router.weight + router.up @ router.down,
    dequantized=lambda router: router.frozen * router.up[:, :1],
    cast=lambda router: router.frozen.float(),
    concatenated=lambda router: torch.cat(router.weight.chunk(2)),
)
def test_a_router_is_not_reported_however_its_matrix_is_made(fn):
    assert inductor_ext.explain(Router(fn), rand(B, T, D), rand(B, T, 4, D)).sites == []


def test_decoding_with_shared_keys_and_values_for_each_head_is_no_router():
    check(plain, rand(1, H, 1, D), rand(1, 1, T, D), rand(1, H, T, D))


def test_attention_over_a_stored_memory_is_no_router():
    memory = torch.nn.Module()
    for name in ("keys", "values"):
        memory.register_buffer(name, rand(H, T, D, grad=False))
    check(lambda q: plain(q, memory.keys.to(q.dtype), memory.values.to(q.dtype)), rand(B, H, 1, D))


@cases(
    class_logits=lambda x, y, weight: torch.einsum("btd,cd->btc", x, y[0]).softmax(-1),
    mask_logits=lambda x, y, weight: torch.einsum("bqc,bchw->bqhw", x, y.mT.unflatten(-1, (2, -1))).softmax(1),
    mixture_of_experts=lambda x, y, weight: torch.einsum(
        "bte,btef->btf", x.softmax(-1), y[..., None].repeat(1, 1, 1, 3)
    ),
    learned_weights=lambda x, y, weight: weight.softmax(-1) @ x,
)
def test_other_softmaxes_at_the_graphs_edge_are_not_reported(fn):
    assert inductor_ext.explain(fn, rand(B, T, D), rand(B, T, D), torch.nn.Parameter(rand(B, T, T))).sites == []


def test_a_softmax_that_is_the_bias_of_another_is_no_site():
    check(lambda q, k, v: (scores(q, k) + scores(v, k).softmax(-1)).softmax(-1) @ v, *qkv(B, H, T, D))


@cases(
    other_scale=lambda q, k, v: scores(q, k).exp() / row_sums((scores(q, k) * 2).exp()) @ v,
    other_keys=lambda q, k, v: scores(q, k).exp() / row_sums(scores(q, v).exp()) @ v,
    detached=lambda q, k, v: scores(q, k).exp() / row_sums(scores(q, k).detach().exp()) @ v,
    other_gradient=lambda q, k, v: scores(q, k).exp() / row_sums(Triple.apply(scores(q, k)).exp()) @ v,
)
def test_exponentials_that_differ_are_not_taken_for_one(fn):
    check(fn, *qkv(B, H, T, D), count=0, guard="off")


@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize(("zero", "count"), [(0.0, 1), (-0.0, 0)])
def test_exponentials_that_differ_in_the_sign_of_a_zero(number, zero, count):
    def fn(q, k, v, bias):
        above, below = ((scores(q, k) + (bias / number(each)).tanh()).exp() for each in (0.0, zero))
        return above / row_sums(below) @ v

    # No results are compared: torch's own search for common subexpressions takes the two divisions for one.
    assert len(inductor_ext.explain(fn, *qkv(B, H, T, D), rand(T, T, grad=False)).sites) == count


@pytest.mark.parametrize("place", ["rewrite.sites.solve", "pipeline.trace_graph", "rewrite.replace.Replacer.replace"])
def test_a_fault_in_the_matcher_only_declines(place, monkeypatch):
    monkeypatch.setattr(f"inductor_ext.patterns.{place}", lambda *args: 1 / 0)
    check_declined(plain, *qkv(B, H, T, D), reason="the matcher failed (ZeroDivisionError")


def test_a_graph_without_attention_has_no_sites():
    check(lambda x: x.softmax(-1).exp(), rand(4, 4), count=0)


@pytest.mark.slow
@cases(
    filled=lambda s, fill: s.masked_fill(torch.lt(*grid(T)), fill),
    added=lambda s, fill: s + s.new_full((T, T), fill).triu(1),
    scaled=lambda s, fill: s.add(torch.lt(*grid(T)).to(s.dtype), alpha=fill),
)
def test_numbers_that_only_inductor_can_convert(fn):
    def filled_with(fill):
        return lambda q, k, v: fn(scores(q, k), fill).softmax(-1) @ v

    args, advised = qkv(1, 2, T, D, dtype=torch.float16, grad=False), filled_with(torch.finfo(torch.float16).min)
    torch.testing.assert_close(compiled(filled_with(-1e9))(*args), advised(*args), atol=5e-3, rtol=5e-3)
    (site,) = sites()
    assert site.status == "declined" and "overflows float16" in site.reason and "torch.finfo" in site.advice
    assert [site.status for site in inductor_ext.explain(advised, *args).sites] == ["matched"]
