"""Mods inside the Hopper forward, and their passes around the other kernels."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import lowerings
from inductor_ext.lowerings import kernels, problem
from inductor_ext.lowerings.autotune.tuner import Tuner
from inductor_ext.lowerings.device import device_of
from tests.attention import check, grid, rand
from tests.hopper.test_on_gpu import IS_HOPPER
from tests.patterns.test_mods import (
    BF16,
    angles,
    by_halves,
    by_pairs,
    causal_sdpa,
    heads,
    latent,
    latent_arguments,
    merged,
    mods_of,
    rms,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper card")]


@pytest.fixture
def choose(monkeypatch):
    """Takes the first forward whose name starts and ends so. With three SMs, each CTA has many work tiles."""
    card, pick = replace(device_of(torch.device("cuda", 0)), num_sms=3), Tuner.pick
    monkeypatch.setattr(kernels, "device_of", lambda device: card)
    monkeypatch.setattr(problem.Problem, "is_tiny", False)

    def use(backend, apart):
        def only(self, problem, trial, part, choices, fallbacks, before):
            named = [x for x in choices if x.name.startswith(backend) and x.name.endswith("apart") == apart]
            return pick(self, problem, trial, part, (named if part == "forward" else choices)[:1], (), before)

        monkeypatch.setattr(Tuner, "pick", only)

    lowerings.clear_caches()
    yield use
    lowerings.clear_caches()


@pytest.mark.parametrize(
    ("width", "rope", "backend", "apart", "grad"),
    [
        (128, by_halves, "hopper", False, True),
        (64, by_halves, "hopper", False, True),
        (96, by_halves, "hopper", False, False),
        (128, by_pairs, "hopper", False, False),
        (256, by_halves, "hopper", False, True),
        (128, by_pairs, "hopper", True, True),
        (64, by_halves, "cudnn", True, False),
    ],
)
def test_a_normed_and_gated_layer(choose, width, rope, backend, apart, grad):
    def layer(q, k, v, gate, weight, cos, sin):
        q = rope(rms(heads(q, width), weight), cos, sin)
        return merged(causal_sdpa(q, heads(k, width), heads(v, width))) * gate.sigmoid()

    choose(backend, apart)
    wide = [rand(2, 333, count * width, dtype=BF16, grad=grad) for count in (4, 2, 2, 4)]
    site = check(layer, *wide, rand(width, dtype=BF16, mean=1, std=0.3, grad=grad), *angles(333, width, BF16))
    assert mods_of(site) == {"query", "output"} and site.kernel.startswith(backend)


@pytest.mark.parametrize(("width", "backend"), [(128, "hopper 128x128"), (64, "hopper 192x128"), (80, "hopper")])
def test_float32_tables_for_half_a_head(choose, width, backend):
    """The window leaves steps to some warpgroups alone, between those that carry the mods' sources."""

    def layer(q, k, v, gate, cos, sin):
        (a, b), (i, j) = heads(q, width).chunk(2, -1), grid(700)
        q = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(k.dtype)
        return merged(F.scaled_dot_product_attention(q, heads(k, width), heads(v, width), (i - j).abs() < 70)) * gate

    choose(backend, False)
    site = check(layer, *(rand(2, 700, 2 * width, dtype=BF16, grad=False) for _ in range(4)), *angles(700, width // 2))
    assert mods_of(site) == {"query", "output"} and site.kernel.startswith(backend)


def test_work_tiles_without_a_step_still_take_their_sources(choose):
    def layer(q, k, v, gate, cos, sin, mask):
        logits = by_halves(heads(q, 128), cos, sin) @ heads(k, 128).mT / 11 + mask
        return merged(logits.softmax(-1) @ heads(v, 128)) * gate.sigmoid()

    choose("hopper", False)
    i, j = grid(600)
    mask = torch.where((j <= i) & (j >= 300), 0, torch.finfo(BF16).min).to(BF16)
    site = check(layer, *(rand(2, 600, 256, dtype=BF16) for _ in range(4)), *angles(600, 128, BF16), mask)
    assert mods_of(site) == {"query", "output"} and site.kernel.startswith("hopper")


@pytest.mark.parametrize(
    ("turned", "backend", "grad"), [(64, "hopper 128x128", False), (32, "hopper 128x64", False), (64, "hopper", True)]
)
def test_latent_attention(choose, turned, backend, grad):
    choose(backend, False)
    site = check(latent, *latent_arguments(333, 128, turned, grad))
    assert mods_of(site) == ({"query"} if grad else {"query", "key"}) and site.kernel.startswith(backend)
