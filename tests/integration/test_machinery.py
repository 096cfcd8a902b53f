"""Torch's own tools see a fused site as attention."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as functorch_config
from torch._inductor.fx_passes import overlap_scheduling
from torch._inductor.fx_utils import count_flops_fx
from torch._inductor.utils import run_and_get_code
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from inductor_ext.integration import ops
from inductor_ext.lowerings import Kernels
from inductor_ext.records import NoteKind
from inductor_ext.runtime import launcher
from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    check,
    close,
    compiled,
    evaluate,
    plain,
    qkv,
    rand,
    saved_bytes,
    sites,
)
from tests.public.helpers import python

pytestmark = pytest.mark.core

H, T, D = 2, 16, 16
PRODUCT = 2 * H * T * T * D


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return plain(q, k, v)


def test_the_profiler_names_layers_that_are_compiled_one_by_one():
    class Block(torch.nn.Module):
        def forward(self, x):
            return plain(x, x * 2, x * 3)

    model, args = torch.nn.Sequential(Block(), Block()), [rand(1, H, T, D)]
    for layer in model:
        layer.compile(backend="inductor_ext")
    evaluate(model, args)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        evaluate(model, args)
    assert {site.status for site in sites()} == {"fused"}
    names = [event.name.removeprefix("inductor_ext::attention_") for event in profiler.events()]
    expected = ["forward (0)", "forward (1)", "backward (1)", "backward (0)"]
    assert [name for name in names if name.startswith(("forward (", "backward ("))] == expected


def test_flops_the_profiler_and_batched_gradients():
    model, args = torch.nn.Sequential(), qkv(1, H, T, D)
    model.attention = Layer()
    function = compiled(lambda *args: model.attention(*args))
    evaluate(function, args)
    out = function(*args)  # under a dispatch mode, Dynamo would leave the forward to eager
    with FlopCounterMode(display=False) as counter:
        out.backward(torch.ones_like(out))
    assert counter.get_total_flops() == 5 * PRODUCT

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        evaluate(function, args)
    names = {f"inductor_ext::attention_{direction} ({sites()[0].module})" for direction in ("forward", "backward")}
    assert sites()[0].module.endswith("attention") and names <= {event.name for event in profiler.events()}

    if DEVICE == "cpu":  # on a card Inductor reads each input's address first, so no compiled graph takes them
        grads = rand(3, 1, H, T, D, grad=False)
        close(*(torch.autograd.grad(fn(*args), args, grads, is_grads_batched=True) for fn in (function, plain)))
    assert_fused()


def saving(prefix, fn):
    def policy(context, op, *args, **kwargs):
        saves = str(op).startswith(prefix) and args[0].shape[-2:] == (T, D)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *args: checkpoint(fn, *args, use_reentrant=False, context_fn=contexts)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize(("saved", "forwards"), [("aten._scaled_dot_product_", 1), ("aten.mm", 2)])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_selective_checkpoint_saves_a_site_if_it_saves_sdpa(where, saved, forwards):
    args = qkv(1, H, T, D)
    function = compiled(saving(saved, sdpa)) if where == "inside" else saving(saved, compiled(sdpa))
    close(evaluate(function, args), evaluate(sdpa, args))
    assert_fused()
    assert sites()[0].calls == forwards


@pytest.mark.slow
def test_what_a_checkpoint_around_the_graph_keeps_is_not_written_over():
    def block(q, k, v):
        return (sdpa(q, k, v) + 1).tanh()

    args = qkv(1, H, T, D)
    close(evaluate(saving("aten._scaled_dot_product_", compiled(block)), args), evaluate(block, args))
    assert_fused()
    assert sites()[0].calls == 1


@pytest.mark.slow
def test_a_memory_budget_gives_up_cheaper_results_first():
    def layers(x, weight):
        for _ in range(2):
            x = plain(x @ weight, x, x) @ weight
        return x

    args = rand(1, 1, 128, D), rand(D, D, std=0.25)
    with functorch_config.patch(activation_memory_budget=0.9):
        got, (_, backward) = run_and_get_code(evaluate, compiled(layers), args)
    close(got, evaluate(layers, args))
    assert_fused(2)
    assert "attention_forward.default.direct" not in backward


def test_timing_an_operator_on_made_up_tensors_leaves_the_site_alone(monkeypatch):
    def time_them(graph):
        for node in filter(overlap_scheduling.is_compute_node, graph.nodes):
            assert overlap_scheduling.benchmark_node(node)
            timed[node.target] = count_flops_fx(node)

    timed = {}
    monkeypatch.setattr(overlap_scheduling, "get_collective_do_bench", lambda: lambda run: len(run()))
    monkeypatch.setattr(overlap_scheduling, "get_cached_node_time", lambda key: None)
    monkeypatch.setattr(overlap_scheduling, "set_cached_node_time", lambda key, ms: None)
    mask = torch.full((T, T), -math.inf, device=DEVICE).triu(1)
    with torch._inductor.config.patch(post_grad_custom_post_pass=time_them):
        site = check(biased, *qkv(1, H, T, D), mask, codegen=True)
    assert timed == {ops.forward: 2 * PRODUCT, ops.backward: 5 * PRODUCT} and site.calls == 1


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.float64])
def test_an_expanded_mask_is_not_stored_at_full_size(dtype, quick):
    def attend(q, k, v, mask):
        return biased(q, k, v, mask.float())

    args = *qkv(1, H, 128, D), rand(128, dtype=dtype, grad=False).expand(1, H, 128, 128)
    check(attend, *args)
    assert saved_bytes(compiled(attend), *args) < H * 128 * 128 * 4


def test_a_library_that_refuses_a_call_gives_way_to_our_kernels(monkeypatch, quick):
    bind, run, refusing = Kernels.bind, launcher.Prepared.__call__, []

    def bind_a_library(kernels, direction, *rest, **options):
        bound, lowering = bind(kernels, direction, *rest, **options)
        if direction == "forward" or not kernels.options.library:
            return bound, lowering
        refusing.append(bound)
        return bound, replace(lowering, kernel="cudnn", uses_library=True)

    def refuse(prepared, *arguments):
        if prepared.bound in refusing:
            raise torch.OutOfMemoryError("no room")
        return run(prepared, *arguments)

    monkeypatch.setattr(Kernels, "bind", bind_a_library)
    monkeypatch.setattr(launcher.Prepared, "__call__", refuse)
    args = qkv(1, H, T, D)
    close(evaluate(compiled(plain), args), evaluate(plain, args))
    ((note,),) = (site.notes for site in sites() if site.status == "fused")
    assert note.kind is NoteKind.FELL_BACK and "cudnn" in note and "no room" in note


WRAPPED = """
import torch, torch.nn.functional as F
original = F.scaled_dot_product_attention
F.scaled_dot_product_attention = lambda *args, **kwargs: original(*args, **kwargs)
import inductor_ext, inductor_ext.entry
F.scaled_dot_product_attention = original
report = inductor_ext.explain(lambda x: F.scaled_dot_product_attention(x, x, x), torch.randn(1, 2, 8, 16))
print([(site.kind, site.status) for site in report.sites])
"""


@pytest.mark.slow
def test_sdpa_is_found_though_it_was_wrapped_when_the_backend_was_loaded():
    assert python("-c", WRAPPED).stdout.strip() == "[('sdpa', 'matched')]"
