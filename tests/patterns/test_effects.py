"""What a replaced call does beside giving its result, and who can still see that. PYTEST_DONT_REWRITE"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    check,
    check_declined,
    close,
    compiled,
    plain,
    qkv,
    rand,
    scores,
    sites,
    without_codegen,
)

pytestmark = pytest.mark.core

H, T, D = 2, 8, 16
ON_OLDEST = torch.__version__.startswith("2.11.")


@pytest.mark.slow
def test_an_assertion_sees_the_writes_to_the_scores():
    def fn(q, k, v):
        s = scores(q, k)
        s.clamp_(-1, 1)
        assert (s.abs() <= 1).all()
        return s.softmax(-1) @ v

    check(fn, *qkv(1, H, T, D, std=3, grad=False), codegen=True)


def test_a_lookup_of_keys_that_renormalises_its_table():
    def fn(q, table, v):
        return plain(q, F.embedding(torch.arange(H * T, device=DEVICE).view(H, T), table, max_norm=1.0), v)

    q, table, v = (rand(*shape, grad=False) for shape in ((H, 4, D), (H * T, D), (H, T, D)))
    with without_codegen():
        got = compiled(fn)(q, ours := table.clone(), v)
    assert_fused()
    close((got, ours), (fn(q, table, v), table))


def test_an_output_with_a_view_is_transposed_in_place():
    def fn(q, k, v):
        out = plain(q, k, v)
        view = out[:]
        out.transpose_(1, 2)
        return out * 1, view * 1

    check(fn, *qkv(2, H, T, D))


@pytest.mark.slow
@pytest.mark.skipif(not ON_OLDEST, reason="stock Inductor gives no gradients either")
def test_a_region_that_runs_without_gradients_and_then_with_them():
    layer = torch.compiler.nested_compile_region(plain)

    def fn(q, k, v):
        with torch.no_grad():
            target = layer(q, k, v)
        return layer(q, k, v) + target

    check(fn, *qkv(1, H, T, D), codegen=True)


def test_an_operand_that_is_detached_afterwards():
    def fn(x, k, v):
        out = plain(q := checkpoint(torch.sin, x, use_reentrant=False), k, v)
        q.detach_()
        return out

    check(fn, *qkv(1, H, T, D))


def test_a_projection_stays_outside_the_autocast_that_the_output_enters():
    def fn(x, weight, k, v):
        out = plain((x @ weight).view(1, T, H, D).transpose(1, 2), k, v).transpose(1, 2)
        with torch.autocast(DEVICE, torch.bfloat16):
            return out.flatten(2)

    check(fn, rand(1, T, D), rand(D, H * D, std=0.25), rand(1, H, T, D), rand(1, H, T, D))


def test_a_write_reaches_the_other_results_of_a_checkpoint():
    def projected(x):
        return (whole := x * 2), whole.transpose(1, 2)

    def fn(q, x, table, v):
        whole, keys = checkpoint(projected, x, use_reentrant=False)
        joined = torch.cat([keys[..., : D // 2], table], -1)
        whole[..., 1] = 0.5
        return plain(q, joined, v)

    check(fn, *(rand(1, *shape, grad=False) for shape in ((H, T, D), (T, H, D), (H, T, D // 2), (H, T, D))))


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


def test_keys_that_are_joined_and_then_looked_up():
    def fn(q, past, new, v, chosen):
        return plain(q, torch.cat([past, new], 2).index_select(2, chosen), v)

    check(
        fn, *(rand(1, H, length, D, grad=False) for length in (1, 7, 1, 4)), torch.tensor([0, 2, 5, 7], device=DEVICE)
    )
