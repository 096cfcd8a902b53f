"""PyTorch's own kernels as a backend."""

from dataclasses import replace

import pytest
import torch

from inductor_ext.lowerings.backends.library import backend, sdpa
from inductor_ext.lowerings.device import Device
from tests.lowerings.harness import BF16, CARDS, FP16, Driver, Site, check, error, fused, plain
from tests.lowerings.variants import VARIANTS

HAS_CARD = torch.cuda.is_available()
LIBRARIES = ["cudnn", "flash"] if HAS_CARD else ["flash"]


def cpu_forward(q, k, v, causal, scale):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)


def cpu_backward(do, q, k, v, out, lse, causal, scale):
    wide = (x.float() for x in (do, q, k, v, out))
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*wide, lse, 0.0, causal, scale=scale)


@pytest.fixture(params=LIBRARIES)
def driver(request, monkeypatch):
    """It runs a library, which without a card is the CPU's. In training the forward is the portable one."""
    if not HAS_CARD:
        monkeypatch.setattr(backend.Libraries, "unsupported", lambda self, problem: None)
        on_the_cpu = replace(sdpa.LIBRARIES[1], forward=cpu_forward, backward=cpu_backward)
        monkeypatch.setattr(backend, "_usable", lambda problem: [on_the_cpu])
    return Driver(only=request.param)


def grouped(device, dtype):
    return VARIANTS["causal"](Site.random(device, (2, 2, 2), queries=136, width=64, dtype=dtype, kv_batch=(2, 2, 1)))


@pytest.mark.parametrize(
    ("name", "sizes", "direction", "reason"),
    [
        ("causal", {"kv_batch": (2, 1)}, "forward", None),
        ("dense", {"keys": 200}, "backward", None),
        ("causal", {"keys": 200}, "forward", "band"),
        ("padding", {}, "forward", "more than plain"),
        ("dense", {"queries": 64}, "forward", "fewer than"),
        ("dense", {"value_width": 32}, "backward", "equal head sizes"),
        ("dense", {"kv_batch": (1, 4)}, "forward", "batches and heads"),
    ],
)
def test_calls_that_a_library_is_asked_about(monkeypatch, name, sizes, direction, reason):
    asked = []
    libraries = [
        replace(each, can_use=lambda params: asked.append(params.key.shape) or True) for each in sdpa.LIBRARIES
    ]
    monkeypatch.setattr(sdpa, "LIBRARIES", libraries)
    monkeypatch.setattr(Device, "is_card", True)
    site = VARIANTS[name](Site.random("cpu", **{"batch": (2, 4), "queries": 128, "width": 64, "dtype": BF16, **sizes}))
    problem = (site.frozen() if direction == "forward" else site).problem(direction, CARDS[90])
    if reason:
        assert reason in backend.BACKEND.unsupported(problem)
    else:
        assert backend.BACKEND.unsupported(problem) is None
        assert [each.name for each in backend.BACKEND.choices(problem) if each.plan.nodes] == ["cudnn", "flash"]
        assert asked == [(1, site.key.shape[1], 128, 64)] * 2


def test_a_forward_gets_the_same_fixup(device, driver):
    site = grouped(device, BF16).frozen()
    site.query[0, 0, 0, 7] *= 1e9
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
