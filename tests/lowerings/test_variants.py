import pytest

from tests.lowerings.harness import BF16, FP32, Site, check
from tests.lowerings.variants import VARIANTS


@pytest.mark.parametrize("name", VARIANTS)
def test_float32_on_ragged_blocks(device, name):
    check(VARIANTS[name](Site.random(device, batch=(2, 2), queries=150, keys=270, dtype=FP32, kv_batch=(2, 1))))


@pytest.mark.parametrize("name", VARIANTS)
def test_bfloat16(device, name):
    check(VARIANTS[name](Site.random(device, batch=(2, 1), queries=40, width=24, dtype=BF16)))
