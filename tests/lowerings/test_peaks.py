"""The running peaks that each backend's forward raises."""

import math
from dataclasses import replace

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.guard.watch import Reading
from inductor_ext.ir import SCORE
from inductor_ext.ir.peaks import PEAKS
from tests.attention import DEVICE
from tests.lowerings.harness import B0, B1, BF16, COL, ROW, Driver, Site, op, plain
from tests.lowerings.variants import VARIANTS

ON_CARD = DEVICE == "cuda"
LENGTH = 1000 if ON_CARD else 150
# The backend, the variant, and the site's sizes.
WAYS = {
    "portable": ("triton", "dense", {}),
    "portable with a fix-up": ("triton", "causal", {}),
    "decoding": ("triton", "dense", {"queries": 1, "keys": 1024, "kv_batch": (2, 1)}),
    "short": ("short", "dense", {"keys": 40}),
    "hopper": ("hopper", "causal", {}),
    "cudnn": ("cudnn", "dense", {}),
}
each_way = pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.gpu] if way in ("hopper", "cudnn") else []) for way in WAYS]
)


def site_for(way):
    torch.manual_seed(0)
    _, variant, sizes = WAYS[way]
    options = {"batch": (2, 2), "queries": LENGTH, "width": 64 if ON_CARD else 16, "dtype": BF16, **sizes}
    return VARIANTS[variant](Site.random(DEVICE, **options)).frozen()


def reading_of(way, *sites):
    peaks = sites[0].outputs()["PEAKS"]
    for site in sites:
        Driver(WAYS[way][0]).run("forward", site, site.inputs() | site.outputs() | {"PEAKS": peaks})
    return Reading.of(1, 1, peaks.tolist())


def row_maxima(site):
    return plain(replace(site, options={**site.options, "returns_lse": True}), exact=True)["row_max"]


@each_way
@pytest.mark.parametrize("factor", [8, 2**15], ids=["easy", "hard"])
def test_one_row_of_one_call_sets_the_range_of_logits(way, factor):
    site = site_for(way)
    spiked = replace(site, query=site.query.clone())
    spiked.query[1, 0, -1] *= factor
    found, maxima = reading_of(way, site, spiked, site), torch.stack([*map(row_maxima, (site, spiked))])
    if way == "cudnn":  # its log-sum-exp only has to grow with the logits
        assert found.peaks.logit > 2 * reading_of(way, site).peaks.logit
    else:
        assert found.peaks[:2] == pytest.approx((float(maxima.max()), -float(maxima.min())), rel=1e-3)
    assert not found.spoilt


@pytest.mark.parametrize("way", ["portable", "portable with a fix-up", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_operands_and_biases_are_sampled(way):
    site = site_for(way)
    site.query, site.key, site.value = (torch.full_like(site.query, each) for each in (0.25, -0.5, 7.0))
    bias = torch.full((2, 2, LENGTH, LENGTH), -3.0, device=DEVICE, dtype=BF16)
    bias[..., 1::2] = torch.finfo(BF16).min
    biased = op.add(SCORE, site.read(bias, B0, B1, ROW, COL))
    site.score = site.score.rewrite(lambda node: biased if node == SCORE else node)
    found = reading_of(way, site).peaks
    assert (found.query, found.key, found.value) == (0.25, 0.5, 7.0)
    assert found.bias == pytest.approx(3 / math.sqrt(site.query.shape[-1]))
    assert way == "hopper" or found.output == pytest.approx(7.0, rel=1e-2)


@each_way
@pytest.mark.parametrize(("operand", "bad"), [("query", math.nan), ("key", math.nan), ("value", -math.inf)])
def test_the_operand_that_spoils_an_output_is_named(way, operand, bad):
    site = site_for(way)
    getattr(site, operand)[1, 0, -1, 3] = bad
    assert reading_of(way, site).spoilt == ["output", operand]


def test_a_bias_that_spoils_an_output_is_named_and_a_wholly_masked_row_spoils_nothing():
    site, bias = site_for("portable"), torch.zeros(LENGTH, LENGTH, device=DEVICE)
    site.score = op.add(site.score, site.read(bias, ROW, COL))
    bias[3], bias[4] = -math.inf, torch.finfo(torch.float32).min
    found = reading_of("portable", site)
    assert not found.spoilt and found.peaks.depth < 0 and found.peaks.bias == 0
    bias[-1, 0] = math.nan
    assert reading_of("portable", site).spoilt == ["output", "bias"]


@pytest.mark.parametrize("has_kernels", [True, False])
def test_sending_starts_the_peaks_afresh(has_kernels):
    peaks = torch.randn(PEAKS[0], device=DEVICE)
    expected, mailbox = peaks.tolist(), torch.empty(PEAKS[0], pin_memory=ON_CARD)
    lowerings.bind_sending(peaks.device, has_kernels)([peaks, mailbox])
    assert peaks.isneginf().all() and mailbox.tolist() == expected
