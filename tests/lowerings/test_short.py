"""The kernels for calls whose keys fit one tile."""

import math

import pytest

from inductor_ext.lowerings.backends.short.backend import BACKEND
from tests.lowerings.harness import B1, B2, BF16, COL, FP16, ROW, Driver, Site, check, op
from tests.lowerings.variants import VARIANTS

SHAPES = {
    "over the batch": {"batch": (5, 2), "queries": 19, "keys": 23},
    "over the queries": {"batch": (2, 2), "queries": 150, "keys": 45, "kv_batch": (2, 1)},
}
NOT_TAKEN = {"sinks", "head_mask", "zeroed_after_softmax"}
NOT_TAKEN |= {"top_k", "relative_table", "gathered_lines", "learned_divisor", "rounded_bias"}  # learned along one axis


def check_short(site, **options):
    driver = Driver(only="short", **options)
    check(site, driver=driver)
    assert all(name.startswith("short") for part, name in driver.chosen().items() if part in ("forward", "backward"))
    return driver.chosen()


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_windows_with_a_learned_bias_and_a_mask(device, deterministic):
    site = Site.random(device, batch=(4, 2, 2), queries=9, dtype=BF16)
    shift = site.read(-100 * (site.query.new_empty(2, 9, 9).uniform_() < 0.3).to(BF16), B1, ROW, COL)
    site.score = op.add(op.add(site.score, site.learned((2, 9, 9), B2, ROW, COL)), shift)
    assert ("backward t1" in check_short(site, deterministic=deterministic)) == deterministic


@pytest.mark.parametrize(("name", "shape"), list(zip(["left_padding", "padding_dropout"], SHAPES)))
def test_hard_rows_and_dropout(device, name, shape):
    check_short(VARIANTS[name](Site.random(device, dtype=BF16, **SHAPES[shape])))


def test_runs_that_share_their_keys(device, monkeypatch):
    monkeypatch.setattr("inductor_ext.lowerings.backends.short.backend.RUN_LENGTHS", (2,))
    site = Site.random(device, batch=(1,), queries=300, keys=77, width=40, value_width=24, dtype=FP16)
    site.options["returns_lse"] = True
    assert check_short(site)["backward"].endswith("by 2")


@pytest.mark.parametrize(
    ("name", "keys", "tile"),
    [
        ("padding_dropout", 77, 80),
        pytest.param("flex_blocks", 197, 208, marks=pytest.mark.slow),
        pytest.param("learned_bias", 256, 256, marks=pytest.mark.slow),
    ],
)
def test_a_fixed_number_of_keys_is_padded_only_to_16(device, name, keys, tile):
    site = VARIANTS[name](Site.random(device, queries=100, keys=keys, dtype=BF16))
    chosen = check_short(site if keys <= 128 else site.frozen(), fixed_keys=True)
    assert all(f"x{tile} " in name for name in chosen.values())
    assert bool(BACKEND.unsupported(site.problem("forward"))) == (keys > 128)


def test_an_offset_of_keys_and_values_leaves_the_gradients_no_worse_than_eager(device):
    site = Site.random(device, queries=40, width=64, dtype=BF16)
    site.key, site.value = ((x.detach() + 30).requires_grad_() for x in (site.key, site.value))
    check_short(site)


def test_an_infinite_key_stays_out_of_the_padding_rows(device):
    site = Site.random(device, batch=(2,), queries=9, dtype=BF16)
    site.query, site.key = site.query.detach().abs() + 0.1, site.key.detach()
    site.key[:, 5, 3] = -math.inf
    assert check(site, only="short")["value"].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_form(device, name):
    shape = list(SHAPES.values())[list(VARIANTS).index(name) % 2]
    site = VARIANTS[name](Site.random(device, dtype=BF16, **shape))
    assert bool(BACKEND.unsupported(site.problem("backward"))) == (name in NOT_TAKEN)
    if name not in NOT_TAKEN:
        check_short(site)
