"""The kernels compile for sm_90 without a card, and compile well."""

import json

import pytest

from tests.lowerings.harness import CARDS
from tests.public.helpers import python

pytestmark = pytest.mark.core


@pytest.mark.slow
def test_kernels_fit_and_keep_their_products_asynchronous(tmp_path):
    done = python("-m", "tests.hopper.offline", env={"TRITON_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr[-3000:]
    kernels, refusal = json.loads(done.stdout.splitlines()[-1])

    assert refusal.endswith("hopper_backward_dkdv sets up a barrier that it does not use")
    assert len(kernels) == 15
    for name, kernel in kernels.items():
        assert 0 < kernel["shared"] <= CARDS[90].shared_memory, name
        assert kernel["products"] > 0, name
        # ptxas says so when it serialises the products or ignores the division of registers.
        assert kernel["warnings"] == [], name
        # One thread releases a buffer for its whole group, so Triton must put a barrier after the product.
        assert kernel["early releases"] == 0, name
    assert max(kernels[f"{name} forward"]["spilled"] for name in ("causal", "alibi")) <= 128
    assert kernels["causal backward"]["spilled"] <= 256
