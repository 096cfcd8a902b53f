"""Switches of torch by which users ask for accuracy, or for the same bits in each run."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from inductor_ext import lowerings
from inductor_ext.lowerings import kernels
from inductor_ext.runtime import registry
from tests.attention import DEVICE, assert_fused, check, compiled, evaluate, plain, qkv, sites
from tests.public import helpers

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("quick")]
BF16 = torch.bfloat16
MATH, FLASH, CUDNN = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def under(backends, fn=sdpa, **options):
    def inside(*args):
        with sdpa_kernel(backends, **options):
            return fn(*args)

    return inside


def errors(fn, args):
    truth = evaluate(sdpa, args, wide=True)
    return [float((got - want).norm() / want.norm()) for got, want in zip(evaluate(fn, args), truth, strict=True)]


def descriptions():
    return [registry.fused(site.id).spec.attention for site in sites()]


@pytest.mark.parametrize("place", ["inside", "around", "first of several"])
def test_the_math_backend_keeps_its_accuracy(place):
    args = qkv(1, 2, 64, 32, dtype=BF16)
    fn = {
        "inside": compiled(under(MATH)),
        "around": under(MATH, compiled(sdpa)),
        "first of several": compiled(under([MATH, FLASH], set_priority=True)),
    }[place]
    for ours, maths in zip(errors(fn, args), errors(under(MATH), args), strict=True):
        assert ours <= 1.02 * maths
    assert_fused()


def test_each_site_has_the_backends_of_its_own_line():
    def fn(q, k, v):
        return sdpa(under([FLASH, MATH], plain)(under(MATH)(q, k, v), k, v), k, v)

    compiled(fn)(*qkv(1, 2, 16, 16, grad=False))
    assert_fused(3)
    found = [(len(each.backends), each.exact) for each in descriptions()]
    assert found == [(1, True), (2, False), (4, False)] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "allowed"), [(FLASH, "flash"), (CUDNN, "cudnn")])
def test_an_excluded_library_does_not_run(backend, allowed):
    compiled(under(backend))(*qkv(4, 8, 1024, 64, dtype=BF16, grad=False))
    assert_fused()
    assert {"flash", "cudnn"} & {row["name"] for row in sites()[0].candidates} == {allowed}


@pytest.mark.gpu
def test_tf32_is_for_matmuls_and_not_for_sdpa():
    args = qkv(2, 4, 512, 64)
    torch.set_float32_matmul_precision("high")
    try:
        for ours, eagers in zip(errors(compiled(sdpa), args), errors(sdpa, args), strict=True):
            assert ours <= 2 * eagers
        compiled(plain)(*args)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_fused(2)
    assert [each.tf32 for each in descriptions()] == [False, True]


@pytest.mark.parametrize("way", ["config", "option"])
def test_inductors_deterministic_switch_stops_all_timing(way, monkeypatch):
    lowerings.clear_caches()
    problems, lower = [], kernels.lower
    monkeypatch.setattr(kernels, "lower", lambda *args: problems.append(args[0]) or lower(*args))
    args = qkv(*((4, 8, 1024, 64) if DEVICE == "cuda" else (1, 2, 16, 16)), dtype=BF16)
    with torch._inductor.config.patch(deterministic=way == "config"):
        fn = torch.compile(plain, backend="inductor_ext", options={"deterministic": True} if way == "option" else None)
        first, second = evaluate(fn, args), evaluate(fn, args)
    assert_fused()
    assert problems and all(each.options.deterministic for each in problems) and all(map(torch.equal, first, second))
    assert all(row["ms"] is None for row in sites()[0].candidates)


def test_flexs_flash_backend_gives_the_lse_in_natural_units(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)

    def fn(q, k, v):
        options = {"return_aux": flex.AuxRequest(lse=True), "kernel_options": {"BACKEND": "FLASH"}}
        out, aux = flex.flex_attention(q, k, v, **options)
        return out, aux.lse

    check(fn, *qkv(1, 2, 16, 16), reference=lambda q, k, v: (plain(q, k, v), (q @ k.mT / 4).logsumexp(-1)))


def test_a_step_with_saved_tensors_hooks_disabled():
    with torch.autograd.graph.disable_saved_tensors_hooks("no hooks here"):
        site = check(plain, *qkv(1, 2, 16, 16))
    assert "grad_query" in site.latest


INTERPRETED = """
import torch, inductor_ext
from tests.attention import assert_agrees, assert_fused, evaluate, plain

function = torch.compile(plain, backend="inductor_ext")
for _ in range(4):  # past the first, calls take a shorter way
    args = [torch.randn(1, 2, 20, 16, device="cuda", requires_grad=True) for _ in range(3)]
    assert_agrees(evaluate(function, args), evaluate(plain, args), evaluate(plain, args, wide=True))
assert_fused()
print(inductor_ext.report().sites[0].kernel)
"""


@pytest.mark.gpu
def test_tensors_on_a_card_under_tritons_interpreter():
    done = helpers.python("-c", INTERPRETED, env={"TRITON_INTERPRET": "1"})
    assert done.returncode == 0 and "triton" in done.stdout, done.stdout + done.stderr[-2000:]
