"""SDPA, flex_attention and nn.MultiheadAttention keep their own meanings."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

import inductor_ext
from tests.attention import DEVICE, assert_fused, check, compiled, grid, qkv, rand, sites, without_codegen

pytestmark = pytest.mark.core

B, H, T, D = 2, 4, 20, 16


@pytest.fixture(autouse=True)
def flex_on_any_device(monkeypatch):
    # Stock flex has no backward on the CPU, and says so before any backend is asked.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def check_against_math(fn, *args, reference=None, **options):
    """Holds a site to SDPA's most exact backend, without asking that of the site itself."""
    return check(fn, *args, reference=sdpa_kernel(SDPBackend.MATH)(reference or fn), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdpa_with_a_learned_bias(dtype):
    site = check_against_math(F.scaled_dot_product_attention, *qkv(B, H, T, D, dtype=dtype), rand(H, T, T, dtype=dtype))
    assert site.kind == "sdpa"


def test_sdpa_gives_zeros_for_rows_that_see_nothing():
    check_against_math(
        lambda *args: F.scaled_dot_product_attention(*args, scale=0.4), *qkv(B, H, T, D), grid(T)[0] > grid(T)[1]
    )


def test_sdpa_causal_grouped_and_not_square():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

    check_against_math(fn, rand(B, H, 7, D), rand(B, 2, T, D), rand(B, 2, T, D))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_whose_weights_are_unused(need_weights):
    module = torch.nn.MultiheadAttention(32, H, batch_first=True, device=DEVICE)
    padding = torch.arange(T, device=DEVICE) >= torch.tensor([[T], [11]], device=DEVICE)

    def fn(x):
        return module(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]

    x = rand(B, T, 32)
    with without_codegen():
        got, want = compiled(fn)(x), fn(x)
        grads = [torch.autograd.grad(out.square().sum(), [x, *module.parameters()]) for out in (got, want)]
    assert_fused()
    assert sites()[0].source.startswith(__file__)
    torch.testing.assert_close((got, grads[0]), (want, grads[1]), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["", "padding", "padding causal"])
@pytest.mark.parametrize("layer", ["attention", "post_norm", "pre_norm"])
def test_the_inference_paths_of_torchs_own_layers(layer, masks):
    options = {"norm_first": True, "activation": "gelu"} if layer == "pre_norm" else {}
    module = torch.nn.TransformerEncoderLayer(32, H, 48, batch_first=True, device=DEVICE, **options).eval()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    padding = grid(T)[1] >= torch.tensor([[T], [11]], device=DEVICE) if "padding" in masks else None
    causal = grid(T)[1] > grid(T)[0] if "causal" in masks else None

    def fn(x):
        if layer == "attention":
            return module.self_attn(x, x, x, key_padding_mask=padding, attn_mask=causal)[0]
        return module(x, causal, padding)

    x = rand(B, T, 32, grad=False)
    with torch.no_grad(), without_codegen():
        torch.testing.assert_close(compiled(fn)(x), fn(x), atol=1e-4, rtol=1e-4)
    assert_fused()


N = 300
DOCUMENT = (torch.arange(N) * 5 // N).to(DEVICE)


def neighbourhood(b, h, i, j):
    return ((i // 20 - j // 20).abs() <= 1) & ((i % 20 - j % 20).abs() <= 2)


def block_diffusion(b, h, i, j):
    """A noisy half that sees its own block and earlier clean ones; a clean half that is block-causal."""
    clean_i, clean_j, block_i, block_j = i >= N // 2, j >= N // 2, i % (N // 2) // 10, j % (N // 2) // 10
    own = (block_i == block_j) & (clean_i == clean_j)
    return own | (clean_j & (block_i > block_j))


MASKS = {
    "sliding": lambda b, h, i, j: (i >= j) & (i - j < 40),
    "dilated": lambda b, h, i, j: ((i - j).abs() <= 64) & ((i - j) % 3 == 0),
    "prefix": lambda b, h, i, j: (j < 140 + 10 * h) | (i >= j),
    "document": lambda b, h, i, j: (DOCUMENT[i] == DOCUMENT[j]) & (i >= j),
    "neighbourhood": neighbourhood,
    "block_diffusion": block_diffusion,
}


def masked(keep):
    def fn(q, k, v):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, keep)

    return fn


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_flex_masks(name):
    blocks = flex.create_block_mask(MASKS[name], None, 2, N, N, DEVICE)
    keep = flex.create_mask(MASKS[name], 1, 2, N, N, DEVICE)
    site = check_against_math(
        lambda *args: flex.flex_attention(*args, block_mask=blocks), *qkv(1, 2, N, D), reference=masked(keep)
    )
    assert site.kind == "flex" and site.tiles["empty"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, (32, 48), 256])
def test_flex_with_any_block_size_and_head_ratio(size):
    blocks = flex.create_block_mask(MASKS["sliding"], None, None, 70, 90, DEVICE, BLOCK_SIZE=size)
    keep = MASKS["sliding"](0, 0, *grid(70, 90))
    args = rand(2, 3, 70, D), rand(2, 1, 90, D), rand(2, 1, 90, D)
    check_against_math(
        lambda *args: flex.flex_attention(*args, block_mask=blocks, enable_gqa=True), *args, reference=masked(keep)
    )


def test_flex_skips_blocks_that_a_mask_does_not_list():
    counts = torch.tensor([[[1, 2]]], device=DEVICE, dtype=torch.int32)
    indices = torch.tensor([[[[1, 0], [1, 0]]]], device=DEVICE, dtype=torch.int32)
    blocks = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16)
    keep = (grid(32)[0] >= 16) | (grid(32)[1] >= 16)
    check_against_math(
        lambda *args: flex.flex_attention(*args, block_mask=blocks), *qkv(1, 2, 32, D), reference=masked(keep)
    )


def test_flex_index_arithmetic_means_what_it_does_in_eager():
    def change(s, b, h, i, j, table):
        rounded = (i - j) // 3 + torch.div(i - j, 3, rounding_mode="trunc") + (i - j) % 4 + torch.fmod(i - j, 4)
        return s + rounded / 8 + table[h][i - j] + table[b, (i ^ j) & 7]

    def fn(q, k, v, table):
        return flex.flex_attention(q, k, v, lambda *position: change(*position, table))

    def reference(q, k, v, table):
        i, j = grid(T)
        heads = [[change(q[b, h] @ k[b, h].mT / 4, b, h, i, j, table) for h in range(H)] for b in range(B)]
        return torch.stack([torch.stack(row) for row in heads]).softmax(-1) @ v

    check_against_math(fn, *qkv(B, H, T, D), rand(H, T), reference=reference)


def test_flex_lookups_with_a_constant_index():
    def fn(q, k, v, table):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s * table[h, 0] + table[j, -1])

    def reference(q, k, v, table):
        return (q @ k.mT / 4 * table[:H, :1, None] + table[:, -1]).softmax(-1) @ v

    check_against_math(fn, *qkv(B, H, T, D), rand(T, 3), reference=reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [lambda s, gap: s / (gap + 1), lambda s, gap: s * torch.exp(-9.0 * gap)], ids=["quotient", "decay"]
)
def test_flex_mods_whose_slope_is_not_finite_under_the_mask(change):
    blocks = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, T, T, DEVICE)

    def fn(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: change(s, i - j), blocks)

    def reference(q, k, v):
        i, j = grid(T)
        return change(q @ k.mT / 4, (i - j).clamp(min=0)).masked_fill(i < j, -math.inf).softmax(-1) @ v

    check_against_math(fn, *qkv(B, H, T, D), reference=reference, guard="off")


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda *args: flex.flex_attention(*args, lambda s, b, h, i, j: (i - j) / 2), "does not depend on the score"),
        (lambda *args: flex.flex_attention(*args, lambda s, *position: s.erfc()), "`erfc` before the softmax"),
    ],
    ids=["no_score", "unknown_operator"],
)
def test_flex_calls_that_are_declined(fn, reason):
    (site,) = inductor_ext.explain(fn, *qkv(B, H, T, D, grad=False)).sites
    assert site.status == "declined" and reason in site.reason


@pytest.mark.slow
def test_flex_statistics_without_its_output():
    blocks = flex.create_block_mask(lambda b, h, i, j: j < i - 3, None, None, T, T, DEVICE)

    def fn(q, k, v):
        return flex.flex_attention(q, k, v, None, blocks, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))[1].lse

    def reference(q, k, v):
        i, j = grid(T)
        return (q @ k.mT / math.sqrt(D)).masked_fill(j >= i - 3, -math.inf).logsumexp(-1)

    check_against_math(fn, rand(1, H, T, D), rand(1, 1, T, D), rand(1, 1, T, D, grad=False), reference=reference)


def test_flex_statistics():
    def fn(q, k, v):
        # Stock flex refuses the largest scores on the CPU.
        out, aux = flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(lse=True, max_scores=q.is_cuda))
        return (out, aux.lse, aux.max_scores.detach()) if q.is_cuda else (out, aux.lse)

    def reference(q, k, v):
        s = q @ k.mT / math.sqrt(D)
        return (s.softmax(-1) @ v, s.logsumexp(-1), s.amax(-1).detach())[: 2 + q.is_cuda]

    check_against_math(fn, *qkv(B, H, T, D), reference=reference)


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(T, T), (130, 77)])
def test_a_block_mask_of_one_column_through_inductor(queries, keys):
    blocks = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, queries, keys, DEVICE)

    def reference(q, k, v):
        i, j = grid(queries, keys)
        return (q @ k.mT / 4).masked_fill(i < j, -math.inf).softmax(-1) @ v

    args = (rand(1, 2, length, D) for length in (queries, keys, keys))
    check_against_math(
        lambda *args: flex.flex_attention(*args, block_mask=blocks), *args, reference=reference, codegen=True
    )


def test_flex_statistics_beside_an_output_that_is_rearranged_later():
    def fn(q, k, v):
        out, aux = flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(lse=True))
        return out.transpose(1, 2).contiguous(), aux.lse

    def reference(q, k, v):
        s = q @ k.mT / math.sqrt(D)
        return (s.softmax(-1) @ v).transpose(1, 2), s.logsumexp(-1)

    check_against_math(fn, *qkv(B, H, T, D), reference=reference)


def test_a_boolean_mask_of_sdpa_hides_no_nan():
    q, k, v = qkv(1, 2, 40, D, grad=False)
    k[0, 1, -1, 3] = math.nan
    check_against_math(F.scaled_dot_product_attention, q, k, v, grid(40)[1].expand(40, 40) < 30)
