"""Small inputs on which attention fusions go wrong. Eager is right."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from tests.attention import DEVICE, assert_fused, compiled, distance, evaluate, sites, without_codegen
from tests.patterns.traps import CASES

DECLINED = {"softmax_over_queries"}
# On the CPU, only these wait for Inductor's code: they depend on its strides, random numbers and rewrites.
THROUGH_INDUCTOR = {"softmax_over_queries", "strided_operands", "dropout_invariants"}
# As a share of eager's largest element. A 16-bit result past it must be within 3 times eager's own error.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def run(name, train, wrap=lambda fn: fn, wide=False):
    fn, first = CASES[name](DEVICE)
    calls, fn = (first, *getattr(fn, "later_calls", ())), wrap(fn)
    with torch.set_grad_enabled(train):
        calls = [[arg.detach().requires_grad_(train and arg.requires_grad) for arg in args] for args in calls]
        return [result for args in calls for result in evaluate(fn, args, wide)]


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, pytest.param(True, marks=pytest.mark.core)], ids=["infer", "train"])
@pytest.mark.parametrize("name", CASES)
def test_trap(name, train, monkeypatch):
    # Stock flex has no backward on the CPU, and says so before any backend is asked.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    with sdpa_kernel(SDPBackend.MATH):
        eager = run(name, train)
    torch._dynamo.reset()
    with contextlib.nullcontext() if DEVICE == "cuda" or (train and name in THROUGH_INDUCTOR) else without_codegen():
        # Inference sees the kernels alone. In training the guard must not raise a false alarm either.
        got = run(name, train, lambda fn: compiled(fn, dynamic=None, guard="accuracy" if train else "off"))
    if name in DECLINED:
        assert [site.status for site in sites()] == ["declined"]
    else:
        assert_fused(max(1, len(sites())))
    for number, (ours, theirs) in enumerate(zip(got, eager, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(kind(ours), kind(theirs))
        if distance(ours, theirs) > TOLERANCE[theirs.dtype]:
            truth = run(name, train, wide=True)[number]
            assert theirs.element_size() == 2 and distance(ours, truth) <= 3 * distance(theirs, truth)
