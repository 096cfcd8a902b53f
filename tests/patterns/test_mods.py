"""The work around attention is taken in where it pays, whatever its spelling, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from inductor_ext.lowerings import mask_of
from inductor_ext.runtime import registry
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    cases,
    check,
    compiled,
    evaluate,
    grid,
    plain,
    rand,
    sites,
)

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("quick")


def mods_of(site):
    return {name.removesuffix(" mod") for name in site.formula if name.endswith(" mod")}


def heads(x, width=32):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2).contiguous()


def angles(length, width, dtype=torch.float32):
    turn = torch.arange(length)[:, None] * 100 ** -torch.linspace(0, 1, width)
    return turn.cos().to(DEVICE, dtype), turn.sin().to(DEVICE, dtype)


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def by_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def by_strides(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, :16], sin[:, :16]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def by_flipped_pairs(x, cos, sin):
    return x * cos + x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * sin


def by_joined_halves(x, cos, sin):
    a, b, cos, sin = x[..., :16], x[..., 16:], cos[:, :16], sin[:, :16]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_rolling(x, cos, sin):
    return x * cos + x.roll(16, -1) * sin


def partly(x, cos, sin):
    return torch.cat([x[..., :20], by_halves(x[..., 20:], cos[:, :12], sin[:, :12])], -1)


def as_complex_numbers(x, cos, sin):
    wide = torch.promote_types(x.dtype, torch.float32)
    turns = torch.complex(cos[:, :16].to(wide), sin[:, :16].to(wide))
    return torch.view_as_real(torch.view_as_complex(x.to(wide).unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)


def rms(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def projections(length=20, dtype=torch.float32, grad=True):
    return [rand(2, length, 64, dtype=dtype, grad=grad) for _ in range(3)]


@cases(by_halves, by_pairs, by_strides, by_flipped_pairs, by_joined_halves, by_rolling, as_complex_numbers, partly)
def test_rope(fn):
    def layer(q, k, v, cos, sin):
        return merged(plain(fn(heads(q), cos, sin), fn(heads(k), cos, sin), heads(v)))

    assert mods_of(check(layer, *projections(), *angles(20, 32))) == {"query"}


@cases(
    rms=rms,
    rms_plus_one=lambda x, w: rms(x, 1 + w),
    library_rms=lambda x, w: F.rms_norm(x, (32,), w, 1e-5),
    layer_norm=lambda x, w: F.layer_norm(x, (32,), w, w.detach()),
    by_variance=lambda x, w: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * w,
    l2=lambda x, w: F.normalize(x, dim=-1) * w,
    activation=lambda x, w: F.elu(x + w) + 1,
    scale_by_head=lambda x, w: x * w[:2, None, None].exp(),
    of_half_a_head=lambda x, w: torch.cat([rms(x[..., :16], w[:16]), x[..., 16:]], -1),
)
def test_norms_and_their_weights_gradients(fn):
    def layer(q, k, v, weight, cos, sin):
        return plain(by_halves(fn(heads(q), weight), cos, sin), heads(k), heads(v))

    site = check(layer, *projections(), rand(32, mean=1, std=0.3), *angles(20, 32))
    assert mods_of(site) == {"query"} and "query1" in site.operands
    assert sum(name.startswith("grad_query") for name in site.worst) >= 2


def causal_by_hand(q, k, v):
    i, j = grid(q.shape[-2])
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 32**0.5).masked_fill(j > i, -math.inf).softmax(-1) @ v


def causal_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def causal_flex(q, k, v):
    return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j > i, -math.inf, s), enable_gqa=True)


def normed_gated(attend):
    def layer(q, k, v, gate, weight, cos, sin):
        q, k = (by_halves(rms(heads(x), weight), cos, sin) for x in (q, k))
        return merged(attend(q, k, heads(v))) * gate.sigmoid()

    return layer


def gated_arguments(length=40, dtype=BF16, grad=True):
    wide = [rand(2, length, width, dtype=dtype, grad=grad) for width in (128, 64, 64, 128)]
    return *wide, rand(32, dtype=dtype, mean=1, std=0.3, grad=grad), *angles(length, 32, dtype)


@pytest.mark.slow
@cases(causal_by_hand, causal_sdpa, causal_flex)
def test_a_normed_and_gated_layer(fn):
    arguments = gated_arguments(grad=fn is not causal_flex or DEVICE == "cuda")
    site = check(normed_gated(fn), *arguments, reference=normed_gated(causal_by_hand))
    assert mods_of(site) == {"query", "output"}


@pytest.mark.slow
def test_through_inductor_at_any_length():
    layer = normed_gated(causal_by_hand)
    step = compiled(layer, dynamic=None)
    for length in (40, 50, 150):
        arguments = gated_arguments(length)
        assert_agrees(evaluate(step, arguments), evaluate(layer, arguments), evaluate(layer, arguments, wide=True))
    assert_fused(2)
    assert [mods_of(site) for site in sites()] == [{"query", "output"}] * 2


def test_inference_with_parameters():
    with torch.no_grad():
        assert mods_of(check(normed_gated(causal_sdpa), *gated_arguments())) == {"query", "output"}


@pytest.mark.parametrize("shape", [(2, 2, 20, 1), (2, 1, 20, 32), (2, 1, 1), (32,), ()], ids=str)
def test_a_gate_of_any_shape(shape):
    def layer(q, k, v, gate):
        return plain(heads(q), heads(k), heads(v)) * gate.tanh()

    assert mods_of(check(layer, *projections(), rand(*shape))) == {"output"}


def test_queries_joined_along_the_sequence():
    def layer(text, image, k, v, text_weight, image_weight, cos, sin):
        q = torch.cat([rms(heads(text), text_weight), rms(heads(image), image_weight)], 2)
        return plain(by_pairs(q, cos, sin), heads(k), heads(v))

    arguments = rand(2, 7, 64), rand(2, 13, 64), *projections()[1:], rand(32), rand(32), *angles(20, 32)
    site = check(layer, *arguments)
    assert mods_of(site) == {"query"} and "row_sum" in site.formula["query mod"]


def latent(q, kv, shared, cos, sin):
    """As DeepSeek's, with keys that are joined from a part for each head and a rotated part for them all."""
    width, turned = kv.shape[-1] // 4, shared.shape[-1]
    q, (k, v) = heads(q, width + turned), heads(kv, 2 * width).chunk(2, -1)
    q = torch.cat([q[..., :width], by_halves(q[..., width:], cos, sin)], -1)
    k = torch.cat([k, by_halves(shared[:, None], cos, sin).expand(-1, 2, -1, -1)], -1)
    i, j = grid(q.shape[2])
    return merged((q @ k.mT / 14).masked_fill(j > i, -math.inf).softmax(-1) @ v)


def latent_arguments(length, width, turned, grad):
    tensors = (rand(2, length, columns, dtype=BF16, grad=grad) for columns in (2 * (width + turned), 4 * width, turned))
    return *tensors, *angles(length, turned, BF16)


@pytest.mark.parametrize(("width", "turned", "passes"), [(128, 64, 0), (32, 16, 1)])
def test_keys_joined_along_the_head(width, turned, passes):
    site = check(latent, *latent_arguments(40, width, turned, grad=False))
    assert mods_of(site) == {"query", "key"} and "*" not in site.formula["key mod"]
    launches = [name for name, _ in registry.fused(site.id).latest_plans()["forward"].outline()]
    assert launches.count("attention_key_mod") == passes


@pytest.mark.parametrize(
    ("first", "second", "grad", "mods"),
    [
        (slice(32, None), slice(None, 32), False, {"key"}),
        (slice(32, None), slice(None, 32), True, set()),
        (slice(None, 32), slice(16, None), False, set()),  # the second writes over some of the first
    ],
)
def test_keys_that_are_copied_into_an_empty_tensor(first, second, grad, mods):
    def layer(q, a, b, v):
        k = q.new_empty(q.shape)
        k[..., first].copy_(a)
        k[..., second] = b
        return plain(q, k, v)

    a, b = (rand(2, count, 40, len(range(48)[part]), grad=grad) for count, part in ((1, first), (2, second)))
    assert mods_of(check(layer, rand(2, 2, 40, 48, grad=grad), a, b, rand(2, 2, 40, 16, grad=grad))) == mods


def paged(q, keys, values, table, lengths):
    k, v = (each[table].flatten(1, 2).transpose(1, 2).repeat_interleave(2, 1) for each in (keys, values))
    is_unused = torch.arange(k.shape[2], device=DEVICE) >= lengths[:, None, None, None]
    return (q @ k.mT / 4).masked_fill(is_unused, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("page", [16, 48, 128])
def test_pages_are_read_in_place(page):
    table, lengths = torch.randperm(18, device=DEVICE).view(3, 6), torch.tensor([5, 50, 90], device=DEVICE)
    operands = (rand(*shape, dtype=BF16, grad=False) for shape in ((3, 4, 1, 32), (18, page, 2, 32), (18, page, 2, 32)))
    assert mods_of(check(paged, *operands, table, lengths)) == {"key", "value"}


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process's use of the card")
@pytest.mark.parametrize("queries", [2, 40])
def test_a_page_that_does_not_exist_is_an_error(queries):
    def step(count, last_page):
        operands = [rand(*shape, grad=False) for shape in ((1, 4, count, 32), (5, 16, 2, 32), (5, 16, 2, 32))]
        torch._dynamo.mark_dynamic(operands[0], 2)
        return fn(*operands, torch.tensor([[3, -5, last_page]]), torch.tensor([40]))

    fn = compiled(paged, dynamic=None, guard="off")
    step(2, 4), step(queries, 4)
    assert mods_of(sites()[0]) == {"key", "value"}
    with pytest.raises(Exception, match="index out of bounds in a lookup"):
        step(queries, 5)


@pytest.mark.slow
@cases(
    filled=lambda i, j, at: j <= at,
    drafted=lambda i, j, at: ~(j - i > at),
    window=lambda i, j, at: (at + i >= j) & (at - j < 70),
    without_a_limit=lambda i, j, at: j - i <= at.new_full((), 2**63 - 1) - (at < 0).long(),
    for_each_head=lambda i, j, at: (j > 90 * torch.arange(2, device=DEVICE)[:, None, None]) & (j < at),
)
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min], ids=["inf", "min"])
def test_a_decode_step_finds_its_keys_without_a_block_mask(fn, fill):
    def step(q, keys, values, at):
        return (q @ keys.mT / 4).masked_fill(~fn(*grid(3, 600), at), fill).softmax(-1) @ values

    operands = (rand(4, heads, length, 16, grad=False) for heads, length in ((2, 3), (1, 600), (1, 600)))
    site = check(step, *operands, torch.tensor([-5, 0, 255, 700], device=DEVICE).view(4, 1, 1, 1))
    assert mask_of(registry.fused(site.id).spec.attention) is None and site.tiles["empty"] + site.tiles["full"]


@cases(
    joined=lambda cache, new, at: torch.cat([cache, new], 2),
    selected=lambda cache, new, at: cache.index_select(2, at),
    normalised=lambda cache, new, at: F.normalize(cache, dim=-1),
)
def test_keys_and_values_of_a_few_queries(fn):
    def layer(q, keys, values, new, at):
        return plain(q, fn(keys, new, at), fn(values, new, at))

    operands = (rand(2, 2, length, 16, grad=False) for length in (3, 150, 150, 3))
    assert mods_of(check(layer, *operands, torch.randperm(150, device=DEVICE)[:70])) == {"key", "value"}


@cases(
    of_columns=lambda cache, at: cache[..., at % 16].tanh(),
    in_a_join=lambda cache, at: torch.cat([cache[:, :, at], cache], 2),
)
def test_a_lookup_whose_indices_no_kernel_checks_is_left_to_inductor(fn):
    operands = (rand(2, 2, length, 16, grad=False) for length in (3, 50))
    at = torch.randperm(50, device=DEVICE)[:16]
    assert not mods_of(check(lambda q, cache, at: plain(q, fn(cache, at), fn(cache.neg(), at)), *operands, at))


@cases(
    query_is_also_returned=lambda q, k, v: (plain(turned := q.sin(), k, v), turned),
    keys_of_many_queries=lambda q, k, v: plain(q, k.sin(), v.cos()),
    inductor_has_a_pass_anyway=lambda q, k, v: plain(q.cumsum(-1).sin(), k, v),
    output_is_reduced=lambda q, k, v: (plain(q, k, v) * q).sum(-1),
    residual_in_training=lambda q, k, v: plain(q, k, v) + q,
    rounded_on_purpose=lambda q, k, v: plain(q.half().to(q.dtype), k, v),
)
def test_what_does_not_pay_is_left_to_inductor(fn):
    assert not mods_of(check(fn, *(rand(2, 2, 40, 16) for _ in range(3))))


@cases(
    chunks_of_heads=lambda x: heads(x, 16).chunk(3, 1),
    chunks_of_columns=lambda x: [heads(each, 16) for each in x.chunk(3, -1)],
    unbound=lambda x: x.view(2, 20, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0),
    within_each_head=lambda x: heads(x, 48).split(16, -1),
)
def test_a_packed_projection_gets_its_gradient_in_one_buffer(fn):
    site = check(lambda x: plain(*fn(x)), rand(2, 20, 96))
    assert {"grad_query", "grad_key", "grad_value"} <= site.worst.keys()


@pytest.mark.parametrize("grad", [False, True])
def test_a_latent_cache_is_both_keys_and_values(grad):
    def layer(q, cache):
        return (q @ cache.mT / 24).softmax(-1) @ cache[..., :512]

    check(layer, rand(2, 4, 576, dtype=BF16, grad=grad), rand(2, 40, 576, dtype=BF16, grad=grad))
