"""Values on which a fused kernel can go wrong where eager does not, in every family of kernels."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.ir import PROB, SCORE
from inductor_ext.lowerings import kernels
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.backends.portable import backward
from inductor_ext.lowerings.backends.portable.kernels.forward import SCANNED_ROWS
from inductor_ext.lowerings.backends.portable.kernels.tiles import SCAN
from inductor_ext.lowerings.codegen.mods import TileCode
from inductor_ext.lowerings.device import device_of
from tests.lowerings.harness import BF16, COL, FLOORS, FP16, FP32, ROW, Site, check, error, fused, op, plain
from tests.lowerings.variants import VARIANTS, neighbourhood

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
FAMILIES = ["triton", "hopper"] if IS_HOPPER else ["triton"]
LIBRARIES = ["cudnn", "flash"] if torch.cuda.is_available() else []
families = pytest.mark.parametrize("only", FAMILIES)


def norm_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@families
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_one_large_value_channel_without_a_gradient(device, only, dtype):
    site = Site.random(device, batch=(1,), queries=64, keys=128, width=32, dtype=dtype)
    grad, _ = site.cotangents()
    site.value.detach()[..., 0], grad[..., 0] = 3000, 0
    site.cotangents = lambda: (grad, None)
    got, want, eager = fused(site, only=only), plain(site, exact=True), plain(site, exact=False)
    for name in ("query", "key"):
        assert norm_error(got[name], want[name]) <= norm_error(eager[name], want[name])


@families
@pytest.mark.parametrize(
    "options", [{"returns_lse": True}, {"dropout": 0.01}, {"prob_mod": op.mul(PROB, 0.7)}], ids=lambda each: [*each][0]
)
def test_an_offset_of_the_values_stays_out_of_delta(device, only, options):
    """It would reach dQ through an offset of the keys. Eager with a float32 softmax has no such leak."""
    site = Site.random(device, batch=(1,), queries=64, keys=128, width=32, dtype=BF16)
    site.query.detach().mul_(0.5), site.key.detach().add_(16), site.value.detach().add_(16)
    site.options.update(options)
    got, want, eager = fused(site, only=only), plain(site, exact=True), plain(site, exact=False)
    assert norm_error(got["query"], want["query"]) <= 1.3 * norm_error(eager["query"], want["query"])
    assert "lse" not in got or error(got["lse"], want["lse"]) < 1e-6


@families
def test_the_lse_of_rows_that_are_not_finite(device, only):
    site = Site.random(device, batch=(1,), queries=64, keys=128, width=32, dtype=BF16).frozen()
    site.options["returns_lse"] = True
    site.key[..., 5, 3], site.query[..., 9, 0] = -math.inf, math.nan
    want = plain(site, exact=True)["lse"]
    assert want.isposinf().any() and want.isnan().any()
    torch.testing.assert_close(fused(site, only=only)["lse"].double(), want, rtol=1e-5, atol=0, equal_nan=True)


def infinite_value(site):
    site.value[..., 5, 3], site.value[..., 7, 4] = math.inf, -math.inf


def infinitely_negative_key(site):
    site.query.abs_().add_(0.1)
    site.key[..., 5, 3] = -math.inf


def huge_values(site):
    site.query.div_(8)
    site.value.abs_().add_(1).mul_(1e37)


def largest_values(site):
    site.query.div_(8)
    site.value[..., 0, :] = torch.finfo(site.value.dtype).max


@pytest.mark.parametrize(("dtype", "only"), [(FP32, "triton"), *((BF16, name) for name in FAMILIES + LIBRARIES)])
@pytest.mark.parametrize("change", [infinite_value, infinitely_negative_key, huge_values, largest_values])
def test_extreme_operands(device, dtype, only, change):
    site = Site.random(device, batch=(1, 1), queries=128, width=32, dtype=dtype).frozen()
    change(site)
    check(site, only=only)


@pytest.mark.parametrize(("dtype", "only"), [(FP32, "triton"), *((BF16, name) for name in FAMILIES)])
@pytest.mark.parametrize("change", [infinitely_negative_key, huge_values])
def test_gradients_of_extreme_operands(device, dtype, only, change):
    site = Site.random(device, batch=(1,), queries=40, keys=128, width=16, dtype=dtype)
    with torch.no_grad():
        change(site)
    grad = site.cotangents()[0] / 16
    site.cotangents = lambda: (grad, None)
    check(site, only=only)


@pytest.mark.parametrize("large", ["query", "key"])
@pytest.mark.parametrize(
    ("name", "dtype", "only"),
    [
        ("causal", FP32, "triton"),
        ("dense", BF16, "short"),
        ("left_padding", BF16, "triton"),
        *(("causal", BF16, name) for name in FAMILIES + LIBRARIES),
    ],
)
def test_a_gradient_that_overflows_until_it_is_scaled(device, name, dtype, only, large):
    site = VARIANTS[name](Site.random(device, batch=(1, 1), queries=128, width=64, dtype=dtype))
    small = "key" if large == "query" else "query"
    site.tensors[large].detach().mul_(2.0**100), site.tensors[small].detach().mul_(2.0**-100)
    grad = site.cotangents()[0] * (8e37 / plain(site, exact=True)[small].abs().max().item())
    site.cotangents = lambda: (grad, None)
    assert check(site, only=only)[small].abs().max() > torch.finfo(dtype).max / 8


def overflowing(site):
    """Raw scores of twice float32's largest: a row's greatest, and in another row its least."""
    query, key = site.query.detach(), site.key.detach()
    query[..., 0], key[..., 0] = 0, 0
    query[..., -1, 0], query[..., -2, 0], key[..., -3, 0] = 2.0**64, -(2.0**64), 2.0**65
    return site


def check_against_the_truth(site, only):
    got, want = fused(site, only=only), plain(site, exact=True)
    for name in want:
        ours, truth = (each[name][..., 1:] if name in ("query", "key") else each[name] for each in (got, want))
        assert got[name].isfinite().all() and error(ours, truth) < 2 * FLOORS[site.query.dtype], name


@pytest.mark.parametrize(
    ("name", "dtype", "only", "width"),
    [
        ("causal", FP32, "triton", 16),
        ("dense", BF16, "short", 64),
        *((name, BF16, only, 64) for name in ("causal", "learned_bias", "softcap") for only in FAMILIES),
        *(("causal", BF16, only, 64) for only in LIBRARIES),
        *(("causal", BF16, only, 192) for only in FAMILIES[1:]),
    ],
)
def test_scores_that_overflow_until_they_are_scaled(device, name, dtype, only, width):
    site = Site.random(device, batch=(4, 1), queries=128, width=width, dtype=dtype)
    check_against_the_truth(overflowing(VARIANTS[name](site)), only)


@families
@pytest.mark.parametrize("is_learned", [False, True])
def test_scores_that_overflow_until_a_tensor_scales_them(device, only, is_learned):
    site = Site.random(device, batch=(2, 2), kv_batch=(2, 1), queries=64, width=32, dtype=BF16)
    scales = torch.full((64,), 0.2, device=device, requires_grad=is_learned)
    site.score = op.mul(SCORE, site.read(scales, COL))
    check_against_the_truth(overflowing(site), only)


@families
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_a_nan_key_passes_a_compound_operator_beside_a_learned_bias(device, only, name):
    site = Site.random(device, batch=(2, 1), queries=64, width=32, dtype=FP32 if only == "triton" else BF16)
    site.score = getattr(op, name)(site.score)
    VARIANTS["learned_bias"](site)
    site.key.detach()[1, :, 5] = math.nan
    out = fused(site, only=only)["out"]
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_a_score_of_minus_infinity_adds_nothing_to_the_gradient_of_its_factor(device):
    site = Site.random(device, batch=(1,), queries=64, width=32, dtype=BF16)
    site.score = op.mul(site.score, site.read(torch.full((64,), 0.5, device=device, requires_grad=True), ROW))
    site.query.detach().abs_().add_(0.1)
    site.key.detach()[0, 7] = -1e4
    want = plain(site, exact=True)
    site.key.detach()[0, 7] = -math.inf
    got = fused(site)
    (factor,) = set(want) - {"out", "query", "key", "value"}
    assert error(got[factor], want[factor]) < 2 * FLOORS[BF16]


def test_a_derivative_that_reads_the_raw_score_of_a_hard_row(device):
    site = Site.random(device, batch=(1,))
    site.query.detach().abs_(), site.key.detach().abs_()
    site.score = op.sub(op.log2(site.score), 2000.0)
    check(site)


def test_the_fix_up_mends_what_an_overflow_has_spoiled(device, monkeypatch):
    """As after Hopper's or a library's backward, whose loops spend nothing on it."""
    score_mod, plan_fixup = TileCode.score_mod, backward.plan_fixup
    monkeypatch.setattr(TileCode, "score_mod", lambda self, **options: score_mod(self))
    monkeypatch.setattr(backward, "plan_fixup", partial(plan_fixup, clamps=False))
    site = Site.random(device, batch=(1,), queries=272, width=16, dtype=BF16)
    neighbourhood(site, (17, 16), (17, 3))
    lowerings.clear_caches()
    try:
        check_against_the_truth(overflowing(site), "grid")
    finally:
        lowerings.clear_caches()


@families
@pytest.mark.parametrize(
    ("name", "queries", "operand"),
    [
        ("causal", 256, "value"),
        ("causal", 40, "value"),  # no query sees the last keys
        ("additive_causal", 256, "key"),
        ("causal_buffer", 256, "value"),
        ("soft_padding", 40, "value"),
        ("dead_rows_as_zeros", 256, "value"),
    ],
)
def test_a_nan_under_the_mask_reaches_every_row_as_in_eager(device, only, name, queries, operand):
    site = VARIANTS[name](Site.random(device, batch=(2,), queries=queries, keys=256, dtype=BF16)).frozen()
    site.tensors[operand][1, -1, 3] = math.nan
    out = check(site, only=only)["out"]
    assert out[0].isfinite().all() and out[1, :, 3].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("only", LIBRARIES)
def test_a_nan_in_a_block_that_a_library_skips(device, only):
    site = VARIANTS["causal"](Site.random(device, queries=512, width=64, dtype=BF16)).frozen()
    site.value[0, 1, -1, 3] = math.nan
    assert check(site, only=only)["out"][0, 1, :, 3].isnan().all()


@families
@pytest.mark.parametrize(
    ("join", "value", "spoils"),
    [(op.add, math.nan, True), (op.add, math.inf, True), (op.sub, -math.inf, True), (op.add, -math.inf, False)],
    ids=["nan", "inf", "minus_minus_inf", "minus_inf"],
)
def test_a_bias_under_an_added_mask_spoils_its_row_as_in_eager(device, only, join, value, spoils):
    site = Site.random(device, batch=(1,), queries=256, dtype=BF16).frozen()
    bias = torch.randn(256, 264, device=device, dtype=BF16)[:, :256]
    bias[5, 200] = value
    site.score = op.add(join(site.score, site.read(bias, ROW, COL)), op.where(op.ge(ROW, COL), 0.0, -math.inf))
    assert site.tiles()[1][0] == "+."
    assert check(site, only=only)["out"].isnan().any(-1).nonzero().tolist() == [[0, 5]] * spoils


@families
@pytest.mark.parametrize(("spoils", "processors"), [(False, 2), (True, 9)], ids=["a hard row", "a NaN in another run"])
def test_a_fix_up_looks_past_its_first_turn(device, only, spoils, processors, monkeypatch):
    monkeypatch.setattr(kernels, "device_of", lambda device: replace(device_of(device), num_sms=processors))
    site = Site.random(device, batch=(1,), queries=int(SCAN) + 128, keys=160, dtype=BF16).frozen()
    is_seen = op.ge(ROW, op.where(op.ge(COL, 128), int(SCAN), 0))
    site.score = op.where(is_seen, op.where(op.eq(ROW, int(SCANNED_ROWS) + 1), -1e30, site.score), -math.inf)
    site.value[0, 150, 3] = math.nan if spoils else 1
    assert site.tiles()[0]["empty"]
    assert check(site, only=only)["out"][0, :, 3].isnan().all() == spoils


def test_the_last_elements_of_a_bias_are_searched(device):
    site = Site.random(device, batch=(1,), queries=33, keys=257, dtype=BF16).frozen()
    bias = torch.randn(33, 257, device=device, dtype=BF16)
    bias[-1, -1] = math.nan
    site.score = op.add(op.add(site.score, site.read(bias, ROW, COL)), op.where(op.ge(ROW, COL), 0.0, -math.inf))
    assert check(site)["out"].isnan().any(-1).nonzero().tolist() == [[0, 32]]


@pytest.mark.parametrize(("name", "count"), [("bias_under_padding", 1), ("top_k", 0), ("alibi", 0), ("padding", 0)])
def test_only_a_bias_that_a_mask_is_added_to_is_searched(name, count):
    assert len(analyse(VARIANTS[name](Site.random("cpu")).describe()).masked_biases) == count


def test_decoding_does_not_read_the_unused_part_of_its_cache(device):
    site = VARIANTS["soft_padding"](Site.random(device, batch=(1,), queries=2, keys=256, dtype=BF16)).frozen()
    want = check(site, only=None)["out"]
    site.value[:, 128:] = math.nan
    assert torch.equal(fused(site, only=None)["out"], want)


@families
def test_hard_rows_leave_out_what_flex_leaves_out(device, only):
    site = VARIANTS["causal"](Site.random(device, batch=(1,), queries=64, keys=256, dtype=BF16))
    site.options["reads_masked"] = False
    site.query.detach()[0, 9] *= 1e6
    want = plain(site, exact=True)
    site.key.detach()[:, 128:], site.value.detach()[:, 128:] = math.nan, math.inf
    for name, got in fused(site, only=only).items():
        assert got.isfinite().all() and error(got, want[name]) < 0.02, name


@families
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_see_it(device, only):
    site = VARIANTS["causal"](Site.random(device, batch=(1,), queries=200, dtype=BF16)).frozen()
    site.options["reads_masked"] = False
    want = plain(site, exact=True)["out"]
    for key, column, number in ((70, 1, math.inf), (75, 2, math.nan), (190, 3, -math.inf)):
        site.value[0, key, column], want[0, key:, column] = number, number
    torch.testing.assert_close(fused(site, only=only)["out"].double(), want, atol=0.02, rtol=0.02, equal_nan=True)


@families
def test_huge_scores_outweigh_the_mask_of_float16(device, only):
    site = VARIANTS["additive_causal"](Site.random(device, batch=(1,), queries=256, dtype=FP16)).frozen()
    site.query[0, 0], site.query[0, -1], site.key[0, 0], site.key[0, -1] = 200, 200, 0, 200
    assert torch.equal(fused(site, only=only)["out"][0, 0], site.value[0, -1])


def test_the_backward_rounds_large_logits_as_the_forward_does(device):
    """Each query has one key, whose weight is 1 at any logit."""
    site = Site.random(device, batch=(4,), queries=200, width=64, value_width=100)
    site.query.detach().mul_(30), site.key.detach().mul_(30)
    site.score = op.where(op.eq(ROW, COL), site.score, -math.inf)
    assert error(fused(site)["value"], site.cotangents()[0].double()) < 2e-6
