"""Which calls the Hopper kernels take, and how they lay them out. Nothing is compiled."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from inductor_ext import InductorExtWarning
from inductor_ext.lowerings import pipeline
from inductor_ext.lowerings.backends import hopper
from inductor_ext.lowerings.backends.hopper.backward import BackwardConfig, BackwardKernel
from inductor_ext.lowerings.backends.hopper.forward import ForwardConfig, ForwardKernel
from tests.hopper.sites import calls, make_site

pytestmark = pytest.mark.core


def with_query(change):
    site = make_site("dense")
    site.query = change(site.query.detach()).requires_grad_()
    return site


def shifted(x):
    return torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_site("dense", dtype=torch.float32), "bfloat16"),
        (lambda: make_site("dense", width=20), "multiple of 8"),
        (lambda: make_site("dense", queries=1), "queries"),
        (lambda: make_site("dense", batch=(2, 2, 2, 2)), "batch axes"),
        (lambda: make_site("relative_table"), "gathered"),
        (lambda: make_site("learned_bias", keys=401), "aligned"),
        (lambda: make_site("zeroed_after_softmax"), "after the softmax"),
        (lambda: with_query(shifted), "rows of Q"),
        (lambda: with_query(lambda q: q.mT.contiguous().mT), "rows of Q"),
        (lambda: with_query(lambda q: q[:, :, :1].expand(q.shape)), "rows of Q"),
    ],
)
def test_calls_left_to_the_portable_kernels(make, reason):
    forward, backward = calls(make())
    assert reason in hopper.why_not_forward(forward)
    assert hopper.forward_candidates(forward) == hopper.backward_candidates(backward) == []


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_site("head_mask"), "needs a gradient"),
        (lambda: with_query(lambda q: q[:1]), "query is shared"),
    ],
)
def test_calls_taken_only_forward(make, reason):
    forward, backward = calls(make())
    assert hopper.forward_candidates(forward)
    assert reason in hopper.why_not_backward(backward)


def test_no_backward_when_results_must_be_reproducible():
    _, backward = calls(make_site("causal"))
    assert hopper.backward_candidates(backward)
    assert hopper.backward_candidates(replace(backward, deterministic=True)) == []


@pytest.mark.parametrize(("keys", "fetched"), [(400, [0]), (401, [])])
def test_masks_are_copied_only_if_their_rows_are_aligned(keys, fetched):
    forward, _ = calls(make_site("left_padding", keys=keys))
    assert [fetch.slot for fetch in ForwardKernel(forward, ForwardConfig(2, 128)).fetches("partial")] == fetched


def test_full_tiles_copy_no_mask():
    forward, backward = calls(make_site("additive_causal"))
    for kernel in (ForwardKernel(forward, ForwardConfig(2, 128)), BackwardKernel(backward, BackwardConfig(64))):
        assert (len(kernel.fetches("partial")), len(kernel.fetches("full"))) == (1, 0)


@pytest.mark.parametrize(("processors", "share", "accumulates"), [(1, 4, False), (5, 2, True), (132, 1, True)])
def test_grouped_heads_are_split_only_to_fill_the_card(processors, share, accumulates):
    _, call = calls(make_site("causal", batch=(2, 4), kv_batch=(2, 1)))
    kernel = BackwardKernel(replace(call, card=replace(call.card, processors=processors)), BackwardConfig(64))
    assert (kernel.scalars["SHARE"], kernel.accumulates) == (share, accumulates)


@pytest.mark.parametrize(
    ("batch", "width", "name"),
    [((4, 2), 64, "hopper 64x128 with bias"), ((2, 2), 64, "hopper 128x128"), ((4, 2), 128, "hopper 64x128")],
)
def test_a_bias_gradient_is_summed_if_it_is_shared_and_there_is_room(batch, width, name):
    _, call = calls(make_site("learned_bias", batch=batch, width=width))
    assert hopper.backward_candidates(call)[0].name == name


def test_a_float32_bias_gets_a_shorter_step():
    site = make_site("learned_bias", width=128)
    site.aux = [site.aux[0].detach().float()]
    assert hopper.forward_candidates(calls(site)[0])[0].name == "hopper 128x64"


def test_other_sizes_need_no_other_kernel():
    sources = set()
    for batch, queries, keys in [((2, 3), 333, 400), ((5, 3), 70, 1000), ((300, 3), 129, 8)]:
        forward, _ = calls(make_site("padding", batch=batch, queries=queries, keys=keys))
        sources.add(ForwardKernel(forward, ForwardConfig(2, 128)).source())
    assert len(sources) == 1


def test_both_steps_are_timed_where_the_best_is_in_doubt():
    site = make_site("additive_causal", width=128, keys=256)
    site.aux = [site.aux[0].detach().float()]
    assert len(hopper.forward_candidates(calls(site)[0])) == 2
    assert [len(hopper.backward_candidates(calls(make_site(name))[1])) for name in ("causal", "alibi")] == [1, 2]


def test_a_triton_whose_gluon_has_changed_costs_a_warning(monkeypatch):
    def changed(name):
        raise AttributeError("module 'gl' has no attribute 'barrier'")

    forward, _ = calls(make_site("causal"))
    assert pipeline._hopper(forward, "forward_candidates")
    monkeypatch.setattr(pipeline, "importlib", SimpleNamespace(import_module=changed))
    monkeypatch.setattr(pipeline, "_hopper_family", pipeline._hopper_family.__wrapped__)
    with pytest.warns(InductorExtWarning, match="Hopper kernels do not load.*barrier"):
        assert pipeline._hopper(forward, "forward_candidates") == []
