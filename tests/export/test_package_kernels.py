"""Our kernels in a package. Where there is no card, its C++ runs on a stand-in for the driver."""

import contextlib
import json
import math
import subprocess
from unittest import mock

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import inductor_ext
from inductor_ext.compat import triton
from inductor_ext.integration.export.aoti import ladder
from inductor_ext.integration.export.aoti.kernels import PackagedKernels
from inductor_ext.lowerings.cpp.expressions import printed
from tests.attention import DEVICE, assert_agrees, assert_fused, close, evaluate, qkv, sites, statuses
from tests.export import programs
from tests.export.driver import interpreted
from tests.export.programs import Calls, arguments, exported, packaged
from tests.public.helpers import ROOT, python

without_a_card = pytest.mark.skipif(DEVICE == "cuda", reason="the stand-in cannot replace a driver that is loaded")


@pytest.fixture
def kernels():
    with interpreted.packaging(lengths=()) if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def spoil(monkeypatch, when):
    """Makes the kernels' output wrong in the calls that `when(kernels, sizes, is_general)` picks."""
    run = PackagedKernels.run

    def spoilt(self, given, is_general=False):
        found = run(self, given, is_general)
        found.results[0].mul_(1.01 if when(self, tuple(given.sizes), is_general) else 1)
        return found

    monkeypatch.setattr(PackagedKernels, "run", spoilt)


def plans():
    return [int(note.split()[2]) for site in sites() for note in site.notes if note.startswith("Packaged with")]


def functions_of(module, args):
    graph = make_fx(module, tracing_mode="fake")(*args).graph
    return [node.args[0] for node in graph.nodes if "packaged_attention" in str(node.target)]


def test_layers_that_are_alike_share_one_function(kernels):
    module = packaged(inductor_ext.fuse(exported(programs.unmasked, programs.capped, programs.unmasked)))
    first, second, third = functions_of(module, arguments())
    assert first == third != second
    assert set(statuses()) == {"fused"} and all("not checked" in site.notes[0] for site in sites())


def test_a_plan_that_fails_at_another_size_is_left_out(kernels, monkeypatch):
    program = inductor_ext.fuse(exported(programs.unmasked))
    packaged(program)
    assert plans()[0] > 2
    spoil(monkeypatch, lambda _, sizes, is_general: set(sizes) != {3, 12})
    packaged(program)
    assert statuses() == ["fused"] and plans() == [2]  # the example's, and the general one


def test_without_a_general_plan_a_site_takes_sdpa(kernels, monkeypatch):
    spoil(monkeypatch, lambda _, sizes, is_general: is_general)
    module = packaged(inductor_ext.fuse(exported(programs.unmasked)))
    assert [(site.status, site.kernel) for site in sites()] == [("fused", "sdpa")]
    assert not functions_of(module, arguments())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyError])
def test_a_site_whose_kernels_raise_takes_sdpa(error, kernels):
    with mock.patch.object(PackagedKernels, "run", side_effect=error):
        packaged(inductor_ext.fuse(exported(programs.unmasked)))
    assert [(site.status, site.kernel) for site in sites()] == [("fused", "sdpa")]


def test_a_kernel_that_needs_a_special_launch_is_not_packaged(kernels, monkeypatch):
    def refuse(kernel):
        raise ValueError("it needs scratch memory")

    monkeypatch.setattr(triton, "image_of", refuse)
    packaged(inductor_ext.fuse(exported(programs.capped)))
    assert statuses() == ["declined"] and "needs scratch memory" in sites()[0].reason


def test_a_rejected_site_is_packaged_unfused(kernels, monkeypatch):
    spoil(monkeypatch, lambda *_: True)
    with pytest.warns(inductor_ext.FusionRejectedWarning):
        module = packaged(inductor_ext.fuse(exported(programs.capped)))
    assert statuses() == ["rejected"] and not functions_of(module, args := arguments(2, 5))
    close(module(*args), Calls(programs.capped)(*args))


def test_the_ladder_stays_within_the_programs_ranges(kernels, monkeypatch):
    seen = []
    spoil(monkeypatch, lambda _, sizes, is_general: seen.append(sorted(sizes)))
    monkeypatch.setattr(ladder, "LENGTHS", (64,))
    batch, tokens = Dim("batch", min=3, max=4), Dim("tokens", min=9, max=20)
    shapes = [{0: batch, 2: tokens}] * 3 + [{0: batch, 1: tokens}]
    packaged(inductor_ext.fuse(torch.export.export(Calls(programs.unmasked), arguments(), dynamic_shapes=shapes)))
    assert all(3 <= batch <= 4 and 9 <= length <= 20 for batch, length in seen), seen
    assert {length for _, length in seen} == {12, 19, 20}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.rand(2, n, 3, 4, 8)[:, :, 0].transpose(1, 2),  # of a packed projection
        lambda n: torch.rand(2, 4, 64, 8)[:, :, :n],  # of a cache
        lambda n: torch.rand(2, 4, n, 8, 16)[..., 0],
        lambda n: torch.rand(2, 4, n, 8),
    ],
)
def test_the_ladders_tensors_lie_as_the_examples_do(make):
    example, longer = make(5), make(15)
    found = ladder._stretched(example, longer.shape, example.dim_order())
    assert found.stride() == longer.stride()
    assert torch.equal(found, example.repeat_interleave(3, 2))


def test_sizes_mean_in_cpp_what_they_mean_in_python(tmp_path):
    texts = ["a // b", "a % b", "-a // b * 3 - b", "max(min(a, 0), -b, 2)", "abs(a - b) < 3 or a == b and b != 0"]
    texts += ["a * 3000000000 >= b"]
    pairs = [(7, 2), (-7, 2), (7, -2), (-8, -2), (5, 5)]
    header = (ROOT / "lowerings/cpp/launch.h").read_text().splitlines()
    lines = [f"{{ int64_t v_a = {a}, v_b = {b}; std::cout << {printed(x)} << ' '; }}" for a, b in pairs for x in texts]
    start = ["#include <algorithm>", "#include <iostream>", *(x for x in header if "inline int64_t floor_" in x)]
    (tmp_path / "sizes.cpp").write_text("\n".join([*start, "int main() {", *lines, "}"]))
    subprocess.run(["g++", "sizes.cpp", "-o", "sizes"], cwd=tmp_path, check=True)
    found = subprocess.run([tmp_path / "sizes"], capture_output=True, check=True).stdout.split()
    assert list(map(int, found)) == [eval(text, {"a": a, "b": b}) for a, b in pairs for text in texts]


@pytest.mark.slow
@without_a_card
def test_a_package_picks_and_launches_its_plans(tmp_path):
    done = python("-m", "tests.export.driver.package", tmp_path, env={"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.core
@without_a_card
def test_cpp_and_python_hand_the_driver_the_same_bytes_as_tritons_launcher(tmp_path):
    done = python("-m", "tests.export.driver.launches", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    kernels = {"hopper": "hopper_forward", "triton": "forward_split", "short": "short", "general": "attention_forward"}
    for plan, (from_cpp, from_python, from_triton) in found.items():
        assert from_cpp == from_python == from_triton, plan
        assert any(kernels[plan] in name for name, _ in from_cpp), plan


ELSEWHERE = """
import sys
sys.modules["inductor_ext"] = sys.modules["triton"] = None
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([model(*args) for args in torch.load(sys.argv[2])], sys.argv[2])
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_package_runs_our_kernels_without_the_plugin_and_triton(tmp_path):
    def wide(batch, length):
        return *qkv(batch, 8, length, 64, dtype=torch.bfloat16, grad=False), arguments(batch, length)[3]

    model = Calls(programs.causal, programs.capped)
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 3 + [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = inductor_ext.fuse(torch.export.export(model, wide(2, 256), dynamic_shapes=shapes))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert_fused(2)
    assert len(plans()) == 2
    inputs = [wide(*sizes) for sizes in ((1, 3), (5, 197), (3, 2048), (2, 3001))]
    inputs[1][2][0, 0, -1, 0] = math.nan
    torch.save(inputs, tmp_path / "tensors.pt")
    done = python("-c", ELSEWHERE, path, tmp_path / "tensors.pt")
    assert done.returncode == 0, done.stderr[-3000:]
    for args, got in zip(inputs, torch.load(tmp_path / "tensors.pt"), strict=True):
        assert_agrees(got, model(*args), evaluate(model, args, wide=True))
