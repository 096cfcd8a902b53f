"""Advice on exported programs and packages."""

import pytest
import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import inductor_ext
from tests.advice.following import weights
from tests.attention import DEVICE, assert_fused, plain, sites
from tests.export import programs
from tests.export.programs import Calls, arguments, exported, packaged

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def advice_of(program):
    inductor_ext.reset()
    with pytest.warns(inductor_ext.NothingFusedWarning):
        inductor_ext.fuse(program)
    (advice,) = {site.advice for site in sites()}
    return advice


def assert_fuses(program, args):
    inductor_ext.reset()
    inductor_ext.fuse(program).module()(*args)
    assert_fused()


def test_advice_on_a_dynamic_head_size():
    model, args = Calls(programs.unmasked), arguments()
    program = torch.export.export(model, args, dynamic_shapes=[{3: Dim.DYNAMIC}] * 3 + [None])
    assert "do not mark it dynamic" in advice_of(program)
    assert "keep head sizes static" in advice_of(programs.reloaded(program))
    assert_fuses(exported(programs.unmasked), args)


def test_advice_on_autocast():
    model, args = Calls(programs.unmasked), arguments()
    with torch.autocast(DEVICE, torch.bfloat16):
        program = torch.export.export(model, args)
        assert_fuses(program, args)
    assert "inside the model's forward, or around both" in advice_of(program)
    assert_fuses(exported(programs.autocast), args)


def test_advice_on_weights_that_are_used():
    def with_weights(q, k, v, keep):
        return (p := weights(q, k)) @ v, p.mean(1)

    assert "does not use its attention weights" in advice_of(exported(with_weights))
    assert_fuses(exported(programs.unmasked), arguments())


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr("inductor_ext.integration.export.aoti.site.has_binaries", lambda device: False)


def test_advice_on_a_branch_that_the_example_does_not_take(on_a_cpu):
    def branching(q, k, v, keep):
        return torch.cond(keep.any(), lambda q, k, v: q + v, plain, (q, k, v))

    def package(*args, **flags):
        inductor_ext.reset()
        with inductor_ext.config.patch(**flags):
            packaged(inductor_ext.fuse(torch.export.export(Calls(branching), args)))
        return [(site.status, site.advice) for site in sites()]

    *operands, keep = arguments()
    assert package(*operands, keep) == [("declined", 'package with example inputs that reach it, or with guard="off"')]
    assert package(*operands, keep & False) == package(*operands, keep, guard="off") == [("fused", "")]


def test_advice_on_a_library_call_that_a_package_would_spell_out(on_a_cpu, request):
    program = exported(lambda q, k, v, keep: flex_attention(q, k, v, lambda s, b, h, i, j: s.tanh()))
    with pytest.warns(inductor_ext.InductorExtWarning, match="package the program as it was before `fuse`"):
        packaged(inductor_ext.fuse(program))
    inductor_ext.enable()
    request.addfinalizer(inductor_ext.disable)
    assert programs.calls(packaged(program).graph, "flex_attention")
