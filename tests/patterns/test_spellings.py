"""The ways in which people write attention: each is fused, and agrees with float64 forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from inductor_ext import registry
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    check,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    sites,
    without_codegen,
)

B, H, T, D = 2, 4, 12, 16
INF = math.inf


def scores(q, k):
    return q @ k.mT / 4


def spelled(*cases):
    return pytest.mark.parametrize("fn", cases, ids=[f"line{case.__code__.co_firstlineno}" for case in cases])


def flat(t):
    return t.flatten(0, 1)


def in_place(q, k, v):
    s = q @ k.mT
    s *= 0.25
    s.masked_fill_(grid(T)[1] > grid(T)[0], -INF)
    return s.softmax(-1) @ v


def in_place_through_a_view(q, k, v):
    s = torch.bmm(flat(q), flat(k).mT)
    s.view(B, H, T, T).masked_fill_(grid(T)[1] > grid(T)[0], -INF)
    return torch.bmm(s.softmax(-1), flat(v))


def over_uninitialised_memory(q, k, v):
    junk = torch.full((B * H, T, T), math.nan, device=q.device, dtype=q.dtype)
    return torch.bmm(torch.baddbmm(junk, flat(q), flat(k).mT, beta=0, alpha=0.25).softmax(-1), flat(v))


def assigned_by_mask(q, k, v):
    s = scores(q, k)
    s[:, :, grid(T)[1] > grid(T)[0]] = -INF
    s[torch.arange(H, device=DEVICE).expand(B, H) == 1] = 0.5
    return s.softmax(-1) @ v


def divided_after_the_product(q, k, v):
    s = scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e @ v) / e.sum(-1, keepdim=True)


def divided_in_place_after_an_einsum(q, k, v):
    e = (torch.einsum("bhid,bhjd->bhji", q, k) / 4).exp()
    out = torch.einsum("bhjd,bhji->bihd", v, e).contiguous()
    out /= e.sum(2).transpose(1, 2)[..., None]
    return out


def output_changed_in_place(q, k, v):
    out = plain(q, k, v)
    out += 1
    return out


@pytest.mark.core
@spelled(
    plain,
    lambda q, k, v: torch.matmul(F.softmax(torch.matmul(q, k.permute(0, 1, 3, 2)).mul(0.25), dim=3), v),
    lambda q, k, v: torch.bmm(torch.bmm(flat(q), flat(k).mT).softmax(2), flat(v)).view(B, H, T, D),
    lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    lambda q, k, v: torch.einsum("ijbh,bhjd->ibhd", torch.einsum("bhid,bhjd->ijbh", q, k).softmax(1), v),
    lambda q, k, v: torch.einsum("bhjd,bjhi->bdhi", v, torch.einsum("bhjd,bhid->bjhi", k, q).softmax(1)),
    lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    lambda q, k, v: ((q * 0.5) @ (k / 2).mT).softmax(-1) @ v,
    lambda q, k, v: plain(q[0, 0], k[0, 0], v[0, 0]),
    lambda q, k, v: plain(q[:1, :1], k[:1, :1], v[:1, :1]),
    lambda q, k, v: plain(*(t.view(B, 2, 2, T, D) for t in (q, k, v))),
    lambda q, k, v: plain(q[:, :, :1], k, v),
    lambda q, k, v: plain(q, k[:, :, :1], v[:, :, :1]),
    lambda q, k, v: plain(q[:, :, :5], k, v[..., :7]),
    lambda q, k, v: plain(q[:1], k, v),
    lambda q, k, v: plain(q, q, q),
    in_place,
    in_place_through_a_view,
    over_uninitialised_memory,
    assigned_by_mask,
    divided_after_the_product,
    divided_in_place_after_an_einsum,
    output_changed_in_place,
)
def test_products(fn):
    check(fn, *qkv(B, H, T, D))


@pytest.mark.parametrize(
    "spread",
    [
        lambda t: t[:, :, None].expand(B, 2, 3, T, D).reshape(B, 6, T, D),
        lambda t: t.repeat_interleave(3, dim=1),
        lambda t: t.repeat(1, 3, 1, 1),
    ],
    ids=["repeat_kv", "interleaved", "tiled"],
)
def test_grouped_heads_are_read_without_a_copy(spread):
    site = check(lambda q, k, v: plain(q, spread(k), spread(v)), rand(B, 6, T, D), rand(B, 2, T, D), rand(B, 2, T, D))
    assert site.operands["key"] in ("float32[2, 2, 1, 12, 16]", "float32[2, 1, 2, 12, 16]")


@spelled(
    lambda q, k, v: plain(q, k[:, None], v[:, None]),
    lambda q, k, v: torch.einsum("bhij,bjd->bhid", torch.einsum("bhid,bjd->bhij", q, k).softmax(-1), v),
    lambda q, k, v: (q.view(B, H * T, D) @ k.mT).view(B, H, T, T).tril().softmax(-1).view(B, H * T, T) @ v,
    lambda q, k, v: scores(q, q).softmax(-1) @ v[0],
)
def test_multi_query(fn):
    check(fn, rand(B, H, T, D), rand(B, T, D), rand(B, T, D))


@pytest.mark.parametrize(
    ("product", "shape"),
    [("id,bhjd", (T, D)), ("hid,bhjd", (H, T, D)), ("bid,bhjd", (B, T, D)), ("bhid,bhjd", (1, H, T, D))],
)
def test_a_query_that_einsum_shares_over_batch_or_heads(product, shape):
    def fn(q, k, v):
        return (torch.einsum(f"{product}->bhij", q, k) / 4).softmax(-1) @ v

    check(fn, rand(*shape), rand(B, H, 9, D), rand(B, H, 9, D), guard="off")


@pytest.mark.parametrize("images", [lambda count: count // 3, lambda count: -1], ids=["divided", "inferred"])
def test_a_mask_for_each_window_with_a_dynamic_batch(images):
    def fn(q, k, v, mask):
        s = scores(q, k).view(images(q.shape[0]), 3, H, T, T) + mask[None, :, None]
        return s.view(-1, H, T, T).softmax(-1) @ v

    with without_codegen():
        run = compiled(fn, dynamic=None)
        for count in (6, 9, 15):
            args = (*qkv(count, H, T, D), rand(3, T, T))
            assert_agrees(evaluate(run, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert_fused(2)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("shape", [(B, H, 1, D), (B, H, T, 1)])
def test_an_operand_expanded_over_its_length_or_width(which, shape):
    def fn(q, k, v, bias):
        return biased(*(each.expand(B, H, T, D) for each in (q, k, v)), bias)

    check(fn, *(rand(*shape) if n == which else rand(B, H, T, D) for n in range(3)), rand(T, T), guard="off")


@pytest.mark.core
def test_a_head_size_that_is_computed_from_dynamic_sizes():
    def fn(x):
        return plain(*x.unflatten(-1, (3, H, -1)).permute(2, 0, 3, 1, 4))

    check(fn, rand(B, T, 3 * H * D), dynamic=True)


@pytest.mark.core
def test_as_many_heads_as_sequences_with_dynamic_sizes():
    check(biased, *qkv(3, 3, T, D), rand(3, 1, 1, T), dynamic=True)


def test_sequence_first():
    def fn(q, k, v, bias):
        q, k, v = (t.view(T, B * H, D).transpose(0, 1) for t in (q, k, v))
        s = (torch.bmm(q, k.mT).view(B, H, T, T) + bias).view(B * H, T, T)
        return torch.bmm(s.softmax(-1), v).transpose(0, 1).reshape(T, B, H * D)

    check(fn, *qkv(T, B, H * D), rand(B, 1, 1, T))


def written_out(s):
    e = (s - s.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def by_reciprocal(s):
    e = (s - s.amax(-1).detach()[..., None]).exp()
    return e * (1 / e.sum(-1).unsqueeze(-1))


@spelled(
    lambda s: (50 * torch.tanh(s / 50)).softmax(-1),
    lambda s: s.clamp(-1, 1).softmax(-1),
    lambda s: (F.hardtanh(s) + F.hardtanh(s, -2.0) + F.relu6(s * 5)).softmax(-1),
    lambda s: (s + (grid(T)[0].int() * 1103515245 + grid(T)[1].int()) % 7).softmax(-1),
    lambda s: torch.maximum(s, torch.tensor(-0.5, device=DEVICE)).softmax(-1),
    lambda s: (s - s.amax(-1, keepdim=True)).softmax(-1),
    lambda s: ((s / 8 - (s / 8).amax(-1, keepdim=True).detach()) * 8).softmax(-1),
    lambda s: (F.relu(s) ** 2 + F.silu(s) - F.softplus(s) + F.gelu(s)).softmax(-1),
    lambda s: (F.elu(s, 0.5) + F.selu(s) + F.logsigmoid(s) + (s * s + 1).log10()).softmax(-1),
    lambda s: ((s / 4).tan() + (s / 2).sinh() - (s / 2).cosh() + (s / 8).atanh()).softmax(-1),
    lambda s: (s.tril().atan() + (s * 50).atan() + s.tril().asinh() + (s * 1e12).asinh() / 9).softmax(-1),
    lambda s: torch.where(s > 0, s, 2 * s).softmax(-1),
    lambda s: torch.add(s, grid(T)[1], alpha=0.1).softmax(-1),
    lambda s: torch.where(grid(T)[0] >= grid(T)[1], s, torch.full_like(s, -INF)).softmax(-1),
    lambda s: (s - s.detach().max(-1, keepdim=True)[0]).softmax(-1),
    lambda s: F.softmin(s, -1),
    lambda s: F.pad(s, (0, 1)).softmax(-1)[..., :-1],
    lambda s: s.log_softmax(-1).exp(),
    lambda s: (s - s.logsumexp(-1, keepdim=True)).exp(),
    lambda s: F.dropout(s.softmax(-1), 0.5, training=False),
    written_out,
    by_reciprocal,
)
def test_operations_on_the_scores(fn):
    check(lambda q, k, v: fn(scores(q, k)) @ v, *qkv(B, H, T, D))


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


def test_head_mask_after_the_softmax():
    check(lambda q, k, v, gate: (scores(q, k).softmax(-1) * gate) @ v, *qkv(B, H, T, D), rand(H, 1, 1))


def test_dead_rows_filled_with_zeros_after_the_softmax():
    def fn(q, k, v, hidden):
        return scores(q, k).masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0.0) @ v

    check(fn, *qkv(B, H, T, D, grad=False), grid(T)[0] <= grid(T)[1])


def test_nan_gradients_of_the_models_own_are_no_cause_for_rejection():
    def fn(q, k, v, gain):
        return ((scores(q, k) + torch.full((T, T), -INF, device=DEVICE).triu(1)) * gain).softmax(-1) @ v

    args = (*qkv(B, H, T, D), rand(H, 1, 1, mean=1, std=0.1))
    with without_codegen():
        got, want = evaluate(compiled(fn), args), evaluate(fn, args)
    assert_fused()
    assert want[-1].isnan().all()
    torch.testing.assert_close(got[:-1], want[:-1], atol=1e-4, rtol=1e-4)


@pytest.mark.core
def test_differential_attention():
    def fn(q, k, v, strength):
        first, second = (scores(a, b).softmax(-1) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1)))
        return (first - strength * second) @ v

    check(fn, *qkv(B, H, T, D), rand(mean=0.5, std=0), count=2)


@spelled(
    lambda p: ((pairs := p.view(B, 2, 2, T, T))[:, :, 0], pairs[:, :, 1]),
    lambda p: p.view(B, 2, 2, T, T).unbind(2),
    lambda p: p.chunk(2, 1),
)
def test_differential_attention_from_one_softmax(fn):
    def differential(q, k, v, strength):
        s = torch.nan_to_num((q * 0.25) @ k.repeat_interleave(2, 1).mT)
        s += torch.zeros(T, T, device=DEVICE).fill_(-INF).triu(1)
        first, second = fn(s.softmax(-1))
        return (first - strength * second) @ v

    check(differential, rand(B, H, T, D), rand(B, 2, T, D), rand(B, 2, T, D), rand(mean=0.5, std=0), count=2)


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


def test_a_relative_term_from_a_second_product_is_read_as_a_bias():
    def fn(q, k, v, positions):
        shifted = F.pad(q @ positions.mT, (1, 0)).view(B, H, T + 1, T)[:, :, 1:]
        return ((shifted + q @ k.mT) / 4).softmax(-1) @ v

    check(fn, *qkv(B, H, T, D), rand(H, T, D))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_softmax_in_float32(dtype):
    def fn(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        return scores(q.to(wide), k.to(wide)).softmax(-1).to(v.dtype) @ v

    assert check(fn, *qkv(B, H, T, D, dtype=dtype)).operands["key"].startswith(str(dtype).removeprefix("torch."))


@pytest.mark.core
def test_autocast():
    def fn(q, k, v, bias):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=q.dtype != torch.float64):
            return biased(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), bias)

    site = check(fn, rand(B, H, T, D), rand(B, 2, T, D), rand(B, 2, T, D), rand(T))
    assert site.operands["key"] == "bfloat16[2, 2, 1, 12, 16]"


def test_attention_that_feeds_attention():
    check(lambda q, k, v: plain(plain(q, k, v).transpose(1, 2).transpose(1, 2), k, v), *qkv(B, H, T, D), count=2)


@pytest.mark.core
def test_inside_a_checkpoint():
    check(lambda *args: checkpoint(biased, *args, use_reentrant=False), *qkv(B, H, T, D), rand(T, T))


@pytest.mark.core
def test_part_of_it_without_gradients():
    def fn(q, k, v):
        with torch.no_grad():
            weights = scores(q, k).softmax(-1)
        return weights @ v

    check(fn, *qkv(B, H, T, D))


def test_an_input_that_is_expanded_is_read_once():
    def fn(q, k, v, keep):
        return (q @ k.mT).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    keep = torch.arange(9, device=DEVICE) < torch.tensor([4, 9], device=DEVICE).view(2, 1, 1, 1)
    args, run = qkv(2, 2, 9, 16), compiled(fn)
    for mask in (keep.expand(2, 1, 9, 9), keep.expand(2, 1, 9, 9).tril()):
        torch.testing.assert_close(evaluate(run, (*args, mask)), evaluate(fn, (*args, mask)), atol=1e-4, rtol=1e-4)
    assert_fused(2)
    assert [registry.fused(site.id).mask.packed for site in sites()] == [False, True]
