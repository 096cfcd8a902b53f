"""Every form of attention against float64, forward and backward."""

import zlib

import pytest

from tests.lowerings.harness import BF16, FP16, FP32, Driver, Site, check, use_tiles
from tests.lowerings.variants import VARIANTS

MASKED = ["causal", "offset_window", "left_padding", "documents", "flex_blocks", "top_k", "scaled_after_the_mask"]


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_float32(device, name):
    check(VARIANTS[name](Site.random(device, batch=(2, 2), queries=20, keys=140, kv_batch=(2, 1))))


@pytest.mark.core
@pytest.mark.parametrize("name", ["left_padding", "padding_dropout", "softcap", "top_k", "sinks", "soft_padding"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_half_precision(device, name, dtype):
    check(VARIANTS[name](Site.random(device, batch=(1, 2), queries=40, width=24, dtype=dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKED)
def test_tiles_smaller_than_blocks(device, name, monkeypatch):
    use_tiles(monkeypatch, 128 if name == "causal" else 64, 64)
    check(VARIANTS[name](Site.random(device, batch=(1, 1), queries=270, keys=300)))


@pytest.mark.parametrize("name", ["dense", "padding_dropout", "alibi", "sinks", "left_padding", "dead_rows_as_zeros"])
def test_short_queries_split_the_keys_and_pack_the_heads(device, name):
    site = VARIANTS[name](Site.random(device, batch=(1, 3), queries=2, keys=700, kv_batch=(1, 1)))
    if name in ("left_padding", "dead_rows_as_zeros"):
        site.aux[0][:, 0] = site.aux[0][0, 0, 0].item()
    driver = Driver(only=None)
    check(site, driver=driver)
    assert driver.chosen()["forward"].endswith("packed split")


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_real_sizes(device, name):
    number = zlib.crc32(name.encode())  # so that a new variant changes no other's sizes
    dtype, width = (BF16, FP16, BF16, FP32)[number % 4], (64, 128, 80)[number % 3]
    site = Site.random(
        device, batch=(2, 4), queries=1000, keys=1024 + number % 2 * 77, width=width, dtype=dtype, kv_batch=(2, 1)
    )
    check(VARIANTS[name](site))
