"""Inductor's C++ wrapper, and functions that `aot_compile` saves."""

import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import inductor_ext
from inductor_ext.integration.export import aot_compile
from tests.attention import DEVICE, assert_agrees, assert_fused, evaluate, qkv, rand, sites
from tests.public.helpers import python

pytestmark = [pytest.mark.slow, pytest.mark.core]


def masked(q, k, v, keep):
    return (q @ k.mT / 4).masked_fill(~keep, -math.inf).softmax(-1) @ v  # ''' and "\" reach the spec


def arguments(length):
    return *qkv(1, 2, length, 16), torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()


def test_cpp_wrapper():
    """The backward returns a list of one tensor, and the mask's operator takes a device."""
    fn = torch.compile(masked, backend="inductor_ext", dynamic=True, options={"cpp_wrapper": True})
    for length in (12, 20):
        q, k, v, keep = arguments(length)
        args = q, k.detach(), rand(*v.shape, grad=False), keep
        assert_agrees(evaluate(fn, args), evaluate(masked, args), evaluate(masked, args, wide=True))
    assert_fused()
    assert set(sites()[0].latest) == {"output", "grad_query"} and sites()[0].calls == 2
    loss = fn(*args).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() > 0


LOAD = """
import sys, torch
for name in sys.argv[2:]:
    with open(f"{sys.argv[1]}/{name}", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    args, want = torch.load(f"{sys.argv[1]}/tensors.pt")
    from tests.attention import close, evaluate, inductor_ext
    close(evaluate(loaded, args), want)
print(inductor_ext.report().to_json())
"""


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_saved_function_trains_in_another_process(tmp_path, monkeypatch):
    args = arguments(12)
    torch.save((args, evaluate(masked, args)), tmp_path / "tensors.pt")

    def save(name, backend):
        fn = torch.compile(masked, backend=backend, fullgraph=True).aot_compile((args, {}))
        fn.save_compiled_function(tmp_path / name)

    save("named", "inductor_ext")
    inductor_ext.enable()
    try:
        save("enabled", "inductor")
    finally:
        inductor_ext.disable()

    done = python("-c", LOAD, tmp_path, "enabled", "named", env={"TRITON_INTERPRET": str(int(DEVICE == "cpu"))})
    assert done.returncode == 0, done.stderr[-3000:]
    (site,) = json.loads(done.stdout)["sites"]
    assert (site["status"], site["reason"], site["calls"]) == ("fused", "within tolerance (accuracy)", 2)
    assert set(site["latest"]) == {"output", "grad_query", "grad_key", "grad_value"}

    monkeypatch.setattr(aot_compile, "package_digest", lambda: "of a later release")
    with open(tmp_path / "named", "rb") as file, pytest.raises(inductor_ext.InductorExtError, match="another version"):
        torch.compiler.load_compiled_function(file)
