"""Gradient mode, inference mode and autocast that change around a site, or between the calls of its region."""

import pytest
import torch

import inductor_ext
from tests.attention import (
    DEVICE,
    biased,
    check,
    check_declined,
    compiled,
    plain,
    qkv,
    rand,
    scores,
    sites,
)

pytestmark = pytest.mark.core

H, T, D = 2, 8, 16
ON_OLDEST = torch.__version__.startswith("2.11.")


@pytest.mark.slow
@pytest.mark.skipif(not ON_OLDEST, reason="stock Inductor gives no gradients either")
def test_a_region_that_runs_without_gradients_and_then_with_them():
    layer = torch.compiler.nested_compile_region(plain)

    def fn(q, k, v):
        with torch.no_grad():
            target = layer(q, k, v)
        return layer(q, k, v) + target

    check(fn, *qkv(1, H, T, D), codegen=True)


def test_a_projection_stays_outside_the_autocast_that_the_output_enters():
    def fn(x, weight, k, v):
        out = plain((x @ weight).view(1, T, H, D).transpose(1, 2), k, v).transpose(1, 2)
        with torch.autocast(DEVICE, torch.bfloat16):
            return out.flatten(2)

    check(fn, rand(1, T, D), rand(D, H * D, std=0.25), rand(1, H, T, D), rand(1, H, T, D))


@pytest.mark.slow
@pytest.mark.skipif(not ON_OLDEST, reason="each call has a body of its own")
def test_a_region_that_is_called_with_and_without_autocast():
    def twice(layer):
        def fn(q, k, v):
            with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
                target = layer(q, k, v)
            return target, layer(q, k, v)

        return fn

    args = qkv(1, H, T, D)
    got = compiled(twice(torch.compiler.nested_compile_region(plain)))(*args)
    assert [each.dtype for each in got] == [torch.bfloat16, torch.float32]
    assert ["do not make it a region" in site.advice for site in sites()] == [True]
    assert [site.status for site in inductor_ext.explain(twice(plain), *args).sites] == ["matched"] * 2


def test_a_bias_that_was_made_in_inference_mode():
    with torch.inference_mode():
        bias = rand(T, T, grad=False)
    check(lambda q, k, v: biased(q, k, v, bias), *qkv(1, H, T, D))


def logged_in(mode):
    def fn(q, k, v):
        s = scores(q, k)
        with mode():
            top = s.amax(-1)
        return s.softmax(-1) @ v, top

    return fn


def with_a_bias_from(mode):
    def fn(q, k, v):
        with mode():
            bias = torch.ones(T, T, device=DEVICE).cumsum(-1)
        return biased(q, k, v, bias)

    return fn


@pytest.mark.slow
@pytest.mark.parametrize("make", [logged_in, with_a_bias_from])
def test_inference_mode_inside_a_training_step(make):
    site = check_declined(make(torch.inference_mode), *qkv(1, H, T, D), reason="inference mode")
    assert "no_grad" in site.advice
    assert [site.status for site in inductor_ext.explain(make(torch.no_grad), *qkv(1, H, T, D)).sites] == ["matched"]
