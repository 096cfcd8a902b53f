"""The two products and their operands, in any spelling, layout and type. Each is fused and agrees with float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    cases,
    check,
    close,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    scores,
    without_codegen,
)
from tests.patterns.spellings import INF, B, D, H, T, divided_after_the_product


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
@cases(
    plain,
    in_place,
    in_place_through_a_view,
    over_uninitialised_memory,
    assigned_by_mask,
    divided_after_the_product,
    divided_in_place_after_an_einsum,
    output_changed_in_place,
    matmul_functions=lambda q, k, v: torch.matmul(
        F.softmax(torch.matmul(q, k.permute(0, 1, 3, 2)).mul(0.25), dim=3), v
    ),
    bmm=lambda q, k, v: torch.bmm(torch.bmm(flat(q), flat(k).mT).softmax(2), flat(v)).view(B, H, T, D),
    einsum=lambda q, k, v: torch.einsum("bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    einsum_batch_last=lambda q, k, v: torch.einsum(
        "ijbh,bhjd->ibhd", torch.einsum("bhid,bhjd->ijbh", q, k).softmax(1), v
    ),
    einsum_keys_first=lambda q, k, v: torch.einsum(
        "bhjd,bjhi->bdhi", v, torch.einsum("bhjd,bhid->bjhi", k, q).softmax(1)
    ),
    transposed=lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    scaled_operands=lambda q, k, v: ((q * 0.5) @ (k / 2).mT).softmax(-1) @ v,
    no_batch=lambda q, k, v: plain(q[0, 0], k[0, 0], v[0, 0]),
    batch_of_ones=lambda q, k, v: plain(q[:1, :1], k[:1, :1], v[:1, :1]),
    three_batch_dims=lambda q, k, v: plain(*(t.view(B, 2, 2, T, D) for t in (q, k, v))),
    one_query=lambda q, k, v: plain(q[:, :, :1], k, v),
    one_key=lambda q, k, v: plain(q, k[:, :, :1], v[:, :, :1]),
    unequal_sizes=lambda q, k, v: plain(q[:, :, :5], k, v[..., :7]),
    shared_query=lambda q, k, v: plain(q[:1], k, v),
    one_tensor_for_all=lambda q, k, v: plain(q, q, q),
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


@cases(
    broadcast=lambda q, k, v: plain(q, k[:, None], v[:, None]),
    einsum=lambda q, k, v: torch.einsum("bhij,bjd->bhid", torch.einsum("bhid,bjd->bhij", q, k).softmax(-1), v),
    heads_folded_into_queries=lambda q, k, v: (
        (q.view(B, H * T, D) @ k.mT).view(B, H, T, T).tril().softmax(-1).view(B, H * T, T) @ v
    ),
    only_values_shared=lambda q, k, v: scores(q, q).softmax(-1) @ v[0],
)
def test_multi_query(fn):
    check(fn, rand(B, H, T, D), rand(B, T, D), rand(B, T, D))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "shape"),
    [("id,bhjd", (T, D)), ("hid,bhjd", (H, T, D)), ("bid,bhjd", (B, T, D)), ("bhid,bhjd", (1, H, T, D))],
)
def test_a_query_that_einsum_shares_over_batch_or_heads(product, shape):
    def fn(q, k, v):
        return (torch.einsum(f"{product}->bhij", q, k) / 4).softmax(-1) @ v

    check(fn, rand(*shape), rand(B, H, 9, D), rand(B, H, 9, D), guard="off")


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("shape", [(B, H, 1, D), (B, H, T, 1)])
def test_an_operand_expanded_over_its_length_or_width(which, shape):
    def fn(q, k, v, bias):
        return biased(*(each.expand(B, H, T, D) for each in (q, k, v)), bias)

    check(fn, *(rand(*shape) if n == which else rand(B, H, T, D) for n in range(3)), rand(T, T), guard="off")


@pytest.mark.slow
@pytest.mark.core
def test_a_head_size_that_is_computed_from_dynamic_sizes():
    def fn(x):
        return plain(*x.unflatten(-1, (3, H, -1)).permute(2, 0, 3, 1, 4))

    check(fn, rand(B, T, 3 * H * D), dynamic=True)


@pytest.mark.slow
@pytest.mark.core
def test_as_many_heads_as_sequences_with_dynamic_sizes():
    check(biased, *qkv(3, 3, T, D), rand(3, 1, 1, T), dynamic=True)


@pytest.mark.slow
def test_batch_sizes_that_only_the_products_hold_equal():
    def fn(q, k, v):
        return torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(2).bmm(v.flatten(0, 1))

    function = compiled(fn, dynamic=True)
    for batch, queries, keys in ((2, 6, 6), (3, 5, 11)):  # the second graph has a symbol for each operand's batch
        args = [rand(batch, 4, length, 8) for length in (queries, keys, keys)]
        with without_codegen():
            close(evaluate(function, args), evaluate(fn, args))
    assert_fused(2)


def test_a_product_that_is_only_compared_gets_no_gradient():
    def fn(q, k, v, other):
        return torch.where(scores(other, k) > 0, scores(q, k), -5.0).softmax(-1) @ v

    check(fn, *qkv(1, H, T, D), rand(1, H, T, D))


def test_sequence_first():
    def fn(q, k, v, bias):
        q, k, v = (t.view(T, B * H, D).transpose(0, 1) for t in (q, k, v))
        s = (torch.bmm(q, k.mT).view(B, H, T, T) + bias).view(B * H, T, T)
        return torch.bmm(s.softmax(-1), v).transpose(0, 1).reshape(T, B, H * D)

    check(fn, *qkv(T, B, H * D), rand(B, 1, 1, T))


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


@pytest.mark.parametrize(("attend", "heads"), [(plain, H), (F.scaled_dot_product_attention, 1)], ids=["plain", "sdpa"])
def test_keys_and_values_that_are_a_matrix_of_parameters(attend, heads):
    memory = torch.nn.Parameter(rand(T, heads * D, grad=False))

    def fn(q):
        keys = memory.to(q.dtype).view(T, heads, D).transpose(0, 1).expand(B, -1, -1, -1)
        return attend(q, keys, keys)

    check(fn, rand(B, heads, T, D))
