"""Packages without our kernels. Most tests stop at the module that AOTInductor is given, since a build takes long."""

import math
import re
import zipfile

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import inductor_ext
from inductor_ext.integration.export.aoti import plain
from tests.attention import assert_agrees, assert_fused, close, evaluate, sites, statuses
from tests.export import programs
from tests.export.programs import Calls, arguments, calls, exported, packaged, reloaded
from tests.public.helpers import python

pytestmark = pytest.mark.core


def operations(module, args, *words):
    return calls(make_fx(module)(*args).graph, *words)


@pytest.fixture(autouse=True)
def as_on_a_cpu(monkeypatch):
    monkeypatch.setattr("inductor_ext.integration.export.aoti.site.has_binaries", lambda device: False)


@pytest.fixture
def enabled():
    inductor_ext.enable()
    yield
    inductor_ext.disable()


def hard_inputs(batch, length, **options):
    """Plain ones, a sequence that is all padding, and numbers that are not finite in the padding and before it."""
    yield arguments(batch, length, **options)
    args = arguments(batch, length, **options)
    args[3][0] = False
    yield args
    for operand in range(3):
        for position, number in ((-1, math.nan), (-1, -math.inf), (0, math.inf)):
            args = arguments(batch, length, **options)
            args[operand][0, 0, position, 3] = number
            yield args


@pytest.mark.slow
def test_sdpa_keeps_eagers_meaning(enabled):
    dtype = torch.bfloat16
    functions = (
        programs.unmasked,
        programs.causal,
        programs.filled,
        programs.filled_in_place,
        programs.packed_and_grouped,
    )
    module, model = packaged(exported(*functions, dtype=dtype)), Calls(*functions)
    assert_fused(5)
    assert {site.kernel for site in sites()} == {"sdpa"} and "are not checked" in sites()[0].notes[0]
    for args in (arguments(1, 5, dtype=dtype), *hard_inputs(2, 70, dtype=dtype)):
        got, want = module(*args), model(*args)
        assert_agrees(got, want, evaluate(model, args, wide=True))
        assert [each.isnan().sum() for each in got] == [each.isnan().sum() for each in want]


@pytest.mark.slow
def test_sdpa_takes_a_scale_from_a_tensor():
    def scaled(q, k, v, keep):
        return (q @ k.mT * v.std()).masked_fill(~keep[:, None, None], -1e30).softmax(-1) @ v

    module, model = packaged(inductor_ext.fuse(exported(scaled))), Calls(scaled)
    assert [(site.status, site.kernel) for site in sites()] == [("fused", "sdpa")]
    for args in [*hard_inputs(2, 20)][:2]:
        assert_agrees(module(*args), model(*args), evaluate(model, args, wide=True))


def test_the_guard_sees_what_is_packaged(monkeypatch):
    program, sdpa = inductor_ext.fuse(exported(programs.filled)), plain.F.scaled_dot_product_attention
    monkeypatch.setattr(plain.F, "scaled_dot_product_attention", lambda *args, **named: sdpa(*args, **named) * 1.01)
    with pytest.warns(inductor_ext.FusionRejectedWarning, match="has an error against float64"):
        module = packaged(program)
    assert statuses() == ["rejected"] and not operations(module, arguments(), "scaled_dot_product")
    close(module(*(args := arguments(2, 5))), Calls(programs.filled)(*args))
    with pytest.raises(inductor_ext.FusionRejectedError, match="`atol` and `rtol` are 0"):
        flags = {"on_reject": "raise", "guard": "parity", "atol": 0, "rtol": 0}
        packaged(program, **{f"inductor_ext.{name}": value for name, value in flags.items()})


@pytest.mark.slow
def test_other_sites_get_their_original_operations():
    functions = programs.capped, programs.differential, programs.sdpa
    module = packaged(inductor_ext.fuse(exported(*functions, dtype=torch.bfloat16)))
    assert statuses() == ["declined"] * 4 and all("holds our kernels only" in site.reason for site in sites())
    model, args = Calls(*functions), arguments(2, 5, dtype=torch.bfloat16)
    assert len(operations(module, args, "scaled_dot_product", "inductor_ext")) == 1
    assert_agrees(module(*args), model(*args), evaluate(model, args, wide=True))


class Cached(nn.Module):
    """It writes a buffer and an input, and the example takes one branch."""

    def __init__(self, keys):
        super().__init__()
        self.keys = nn.Buffer(keys)

    def forward(self, q, k, v, keep):
        self.keys += k
        k.zero_()
        attend = lambda q, k, v: programs.causal(q, k, v, None)
        return torch.cond(keep.any(), attend, lambda q, k, v: attend(k, q, v), (q, self.keys, v))


@pytest.mark.slow
def test_the_guards_run_changes_nothing_and_what_it_misses_is_not_fused(enabled):
    args = arguments()
    model = Cached(torch.ones_like(args[1]))
    program = torch.export.export(model, args)
    before = [each.clone() for each in (model.keys, *args)]
    packaged(program)
    close([model.keys, *args], before)
    assert statuses() == ["fused", "declined"] and "do not reach it" in sites()[1].reason


ELSEWHERE = """
import sys
sys.modules["inductor_ext"] = sys.modules["triton"] = None
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package(sys.argv[1])
for args, want in torch.load(sys.argv[2]):
    torch.testing.assert_close(model(*args), want, atol=1e-5, rtol=1e-4, equal_nan=True)
"""


@pytest.mark.slow
def test_a_package_runs_without_the_plugin_and_triton(tmp_path, monkeypatch):
    """The second site is rejected. Inductor's own rewrite would make SDPA of it again."""
    model = Calls(programs.filled, programs.unmasked)
    on_sdpa = plain.on_sdpa

    def wrong_without_a_mask(spec, *args, **named):
        return [out * (1.0 if spec.attention.aux else 1.01) for out in on_sdpa(spec, *args, **named)]

    monkeypatch.setattr(plain, "on_sdpa", wrong_without_a_mask)
    program = reloaded(inductor_ext.fuse(exported(*model.functions)))
    with pytest.warns(inductor_ext.FusionRejectedWarning):
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert statuses() == ["fused", "rejected"]
    with zipfile.ZipFile(path) as package:
        (source,) = (package.read(name).decode() for name in package.namelist() if name.endswith("wrapper.cpp"))
    assert len(re.findall(r"aoti_torch_\w+scaled_dot_product\w+\(", source)) == 1

    torch.save([(args, model(*args)) for args in (*hard_inputs(1, 5), *hard_inputs(4, 33))], tmp_path / "tensors.pt")
    done = python("-c", ELSEWHERE, path, tmp_path / "tensors.pt")
    assert done.returncode == 0, done.stderr[-3000:]
