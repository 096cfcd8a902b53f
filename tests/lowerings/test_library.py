"""PyTorch's own kernels as a backend."""

from dataclasses import replace

import pytest
import torch

from inductor_ext.lowerings.backends.library import backend, sdpa
from tests.lowerings.harness import BF16, FP16, Driver, Site, check, error, fused, plain
from tests.lowerings.variants import VARIANTS

HAS_CARD = torch.cuda.is_available()
LIBRARIES = ["cudnn", "flash"] if HAS_CARD else ["flash"]


def cpu_backward(do, q, k, v, out, lse, causal, scale):
    wide = (x.float() for x in (do, q, k, v, out))
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*wide, lse, 0.0, causal, scale=scale)


@pytest.fixture(params=LIBRARIES)
def driver(request, monkeypatch):
    """It runs the portable forward and a library's backward, which without a card is the CPU's."""
    if not HAS_CARD:
        monkeypatch.setattr(backend.Libraries, "unsupported", lambda self, problem: None)
        monkeypatch.setattr(backend, "_usable", lambda problem: [replace(sdpa.LIBRARIES[1], backward=cpu_backward)])
    return Driver(only=request.param)


def grouped(device, dtype):
    return VARIANTS["causal"](Site.random(device, (2, 2, 2), queries=136, width=64, dtype=dtype, kv_batch=(2, 2, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("only", LIBRARIES)
def test_a_forward_gets_the_same_fixup(device, only):
    site = grouped(device, BF16).frozen()
    site.query[0, 0, 0, 7] *= 1e9
    driver = Driver(only)
    check(site, driver=driver)
    assert driver.latest["forward"].uses_library


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1e9), (FP16, 1)])
def test_a_backward_gets_the_same_fixup(device, driver, dtype, factor):
    site = grouped(device, dtype)
    site.query.detach()[0, 0, 0, 7] *= factor
    check(site, driver=driver)
    assert driver.latest["backward"].uses_library


def test_a_backward_follows_the_layout_of_each_incoming_gradient(device, driver):
    site = Site.random(device, (2, 2), queries=128, width=32, dtype=BF16)
    grad, _ = site.cotangents()
    check(site, driver=driver)
    site.cotangents = lambda: (grad.transpose(1, 2).contiguous().transpose(1, 2), None)
    check(site, driver=driver)


def test_a_backward_gets_the_delta_of_the_unrounded_output(device, driver):
    site = Site.random(device, (1, 1), queries=128, keys=512, width=64, dtype=BF16)
    site.query.detach().mul_(0.5), site.key.detach().add_(8), site.value.detach().add_(8)
    truth = plain(site, exact=True)["query"]
    assert error(fused(site, driver)["query"], truth) < 2 * error(fused(site)["query"], truth)


def test_a_gradient_in_one_channel_gets_the_true_delta_too(device, driver):
    """No made-up output can give it, so such rows are left to the fix-up."""
    site = Site.random(device, (1, 1), queries=128, keys=256, width=64, dtype=BF16)
    site.query.detach().mul_(0.5), site.key.detach().add_(8), site.value.detach().add_(8)
    grad, _ = site.cotangents()
    grad[..., 40:100, 1:] = 0
    site.cotangents = lambda: (grad, None)
    truth, got, ours = plain(site, exact=True), fused(site, driver), fused(site)
    for name in ("query", "key", "value"):
        errors = (error(each[name][..., 40:100, :], truth[name][..., 40:100, :]) for each in (got, ours))
        assert next(errors) < 2 * next(errors)
