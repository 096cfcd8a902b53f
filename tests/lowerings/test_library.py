"""PyTorch's own kernels as candidates."""

from functools import partial

import pytest
import torch

from inductor_ext.lowerings import Kernels
from inductor_ext.lowerings.backends.library import sdpa
from inductor_ext.lowerings.problem import Candidate
from tests.lowerings.harness import BF16, FP16, Site, check, error, fused, plain
from tests.lowerings.variants import VARIANTS

LIBRARIES = ["cudnn", "flash"] if torch.cuda.is_available() else ["cpu"]


def cpu_backward(do, q, k, v, out, lse, causal, scale):
    wide = (x.float() for x in (do, q, k, v, out))
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*wide, lse, 0.0, causal, scale=scale)


@pytest.fixture(params=LIBRARIES)
def with_library(request, monkeypatch):
    """Makes kernels that have the template's forward and a library's backward."""
    if request.param == "cpu":

        def candidates(call):
            return [Candidate("cpu", partial(sdpa.build_backward, call, cpu_backward, *sdpa._meaning(call)))]

        monkeypatch.setattr(sdpa, "backward_candidates", candidates)

    def make(site):
        kernels = Kernels(site.describe(), library=True, thorough=False, only=request.param)
        kernels.forward = Kernels(site.describe(), library=False, thorough=False).forward
        return kernels

    return make


def grouped(device, dtype):
    return VARIANTS["causal"](Site.random(device, (2, 2, 2), queries=136, width=64, dtype=dtype, kv_batch=(2, 2, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("only", LIBRARIES)
def test_a_forward_gets_the_same_repairs(device, only):
    site = grouped(device, BF16).frozen()
    site.query[0, 0, 0, 7] *= 1e9
    kernels = Kernels(site.describe(), library=True, thorough=False, only=only)
    check(site, kernels=kernels)
    assert kernels.uses_library


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1e9), (FP16, 1)])
def test_a_backward_gets_the_same_repairs(device, with_library, dtype, factor):
    site = grouped(device, dtype)
    site.query.detach()[0, 0, 0, 7] *= factor
    kernels = with_library(site)
    check(site, kernels=kernels)
    assert kernels.uses_library


def test_a_backward_follows_the_layout_of_each_incoming_gradient(device, with_library):
    site = Site.random(device, (2, 2), queries=128, width=32, dtype=BF16)
    kernels, (grad, _) = with_library(site), site.cotangents()
    check(site, kernels=kernels)
    site.cotangents = lambda: (grad.transpose(1, 2).contiguous().transpose(1, 2), None)
    check(site, kernels=kernels)


def test_a_backward_gets_the_delta_of_the_unrounded_output(device, with_library):
    site = Site.random(device, (1, 1), queries=128, keys=512, width=64, dtype=BF16)
    site.query.detach().mul_(0.5), site.key.detach().add_(8), site.value.detach().add_(8)
    truth = plain(site, exact=True)["query"]
    assert error(fused(site, with_library(site))["query"], truth) < 2 * error(fused(site)["query"], truth)


def test_a_gradient_in_one_channel_gets_the_true_delta_too(device, with_library):
    """No made-up output can give it, so such rows are left to the repair."""
    site = Site.random(device, (1, 1), queries=128, keys=256, width=64, dtype=BF16)
    site.query.detach().mul_(0.5), site.key.detach().add_(8), site.value.detach().add_(8)
    grad, _ = site.cotangents()
    grad[..., 40:100, 1:] = 0
    site.cotangents = lambda: (grad, None)
    truth, got, ours = plain(site, exact=True), fused(site, with_library(site)), fused(site)
    for name in ("query", "key", "value"):
        errors = (error(each[name][..., 40:100, :], truth[name][..., 40:100, :]) for each in (got, ours))
        assert next(errors) < 2 * next(errors)
