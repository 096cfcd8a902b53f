"""`inductor_ext.fuse`, and the programs that it returns."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import inductor_ext
from tests.attention import DEVICE, assert_agrees, assert_fused, close, evaluate, rand, sites, statuses
from tests.export import programs
from tests.export.programs import Calls, arguments, calls, exported, reloaded
from tests.integration.models import decoder, gradients

pytestmark = pytest.mark.core
SCORES = ("softmax", "matmul", "bmm", "scaled_dot_product")


def assert_same(module, model, args):
    assert_agrees(evaluate(module, args), evaluate(model, args), evaluate(model, args, wide=True))


def test_a_fused_program_keeps_its_dynamic_shapes_and_leaves_the_original_alone():
    program = exported(programs.filled, programs.filled_in_place)
    before = str(program)
    fused = inductor_ext.fuse(program)
    assert str(program) == before and fused.range_constraints == program.range_constraints
    assert not calls(fused.graph, *SCORES) and statuses() == ["matched"] * 2
    assert "programs.py:" in sites()[0].source and "self.functions" in sites()[0].code

    module = reloaded(fused).module()
    assert_same(module, Calls(programs.filled, programs.filled_in_place), arguments(2, 7))
    assert_fused(2)
    with pytest.raises(inductor_ext.InductorExtError, match="needs a tensor of torch.float32 .* torch.bfloat16"):
        module(*arguments(dtype=torch.bfloat16))


def test_sizes_that_only_the_site_ties_together_are_checked_in_each_call():
    def attend(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)

    program, (*operands, keep) = exported(attend), arguments(2, 7)
    before = str(program)
    module = (fused := inductor_ext.fuse(program)).module()
    assert str(program) == before
    assert_same(module, Calls(attend), (*operands, keep))
    assert_fused()
    with pytest.raises(inductor_ext.InductorExtError, match=r"and got one of .* shape \[1, 7\]"):
        fused.graph_module(*operands, keep[:1])


def test_only_programs_are_fused():
    with pytest.raises(TypeError, match="takes what torch.export.export returns, and got a Calls"):
        inductor_ext.fuse(Calls())


@pytest.mark.slow
def test_a_model_is_fused_before_and_after_decompositions_and_trains():
    model, x = decoder(1, DEVICE), rand(2, 5, 32, grad=False)
    with torch.no_grad():
        program = torch.export.export(
            model, (rand(2, 12, 32, grad=False),), dynamic_shapes=[[Dim.AUTO] * 3], strict=True
        )
    want = [each.clone() for each in gradients(model, model, x)]
    for fused in (inductor_ext.fuse(program).run_decompositions(), inductor_ext.fuse(program.run_decompositions())):
        assert calls(fused.graph, "inductor_ext", *SCORES) == ["inductor_ext.exported_attention.default"]
        inductor_ext.reset()
        close(gradients(model, fused.module(), x), want)
        assert_fused(2)  # the backward has a record of its own
        assert sites()[1].module == "0" and "grad_key" in sites()[1].latest
    close(gradients(model, torch.compile(fused.module(), backend="aot_eager", fullgraph=True), x), want)


@pytest.mark.slow
def test_sites_in_bodies_sums_and_library_calls():
    def flex(q, k, v, keep):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / 8)

    functions = programs.autocast, programs.differential, programs.sdpa, flex, programs.with_lse
    model, args = Calls(*functions), arguments(2, 8)
    with torch.inference_mode():
        fused = inductor_ext.fuse(torch.export.export(model, args))
    assert not any(calls(body.graph, "flex_att", *SCORES) for body in fused.graph_module.modules())
    for got, want in zip(fused.module()(*args), model(*args), strict=True):
        torch.testing.assert_close(got, want, atol=2e-2 if want.dtype == torch.bfloat16 else 1e-5, rtol=1e-2)
    assert_fused(6)


def test_what_a_program_could_not_follow_is_declined():
    args = arguments()
    program = torch.export.export(Calls(programs.unmasked), args, dynamic_shapes=[{3: Dim.DYNAMIC}] * 3 + [None])
    narrow = (*(each[..., :8].contiguous() for each in args[:3]), args[3])
    with pytest.warns(inductor_ext.NothingFusedWarning):
        close(inductor_ext.fuse(reloaded(program)).module()(*narrow), Calls(programs.unmasked)(*narrow))
    with torch.autocast(DEVICE, torch.bfloat16):
        program = torch.export.export(Calls(programs.unmasked), args)
    assert calls(inductor_ext.fuse(program).graph, "softmax")
    assert statuses() == ["declined"] * 2
    assert "would have to be fixed" in sites()[0].reason and "other autocast settings" in sites()[1].reason


def test_a_preserved_submodule_can_be_unflattened():
    model, args = nn.Sequential(decoder(1, DEVICE)), (rand(1, 6, 32, grad=False),)
    fused = inductor_ext.fuse(torch.export.export(model, args, preserve_module_call_signature=("0.0",)))
    close(torch.export.unflatten(fused)(*args), model(*args))
    assert_fused()
