"""Which calls the Hopper kernels take, and how they lay them out. Nothing is compiled."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from inductor_ext import InductorExtWarning
from inductor_ext.lowerings.backends.hopper import backend
from inductor_ext.lowerings.backends.hopper.backend import BACKEND as HOPPER
from inductor_ext.lowerings.backends.hopper.backward import BackwardConfig, BackwardKernel
from inductor_ext.lowerings.backends.hopper.forward import ForwardConfig, ForwardKernel
from tests.hopper.sites import make_site, problems
from tests.lowerings.harness import CARDS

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
    forward, backward = problems(make())
    assert reason in HOPPER.unsupported(forward) and HOPPER.unsupported(backward)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_site("head_mask"), "needs a gradient"),
        (lambda: with_query(lambda q: q[:1]), "query is shared"),
    ],
)
def test_calls_taken_only_forward(make, reason):
    forward, backward = problems(make())
    assert HOPPER.unsupported(forward) is None
    assert reason in HOPPER.unsupported(backward)


def test_no_backward_when_results_must_be_reproducible():
    assert HOPPER.unsupported(problems(make_site("causal"))[1]) is None
    assert "no fixed order" in HOPPER.unsupported(problems(make_site("causal"), deterministic=True)[1])


@pytest.mark.parametrize(("keys", "fetched"), [(400, [0]), (401, [])])
def test_masks_are_copied_only_if_their_rows_are_aligned(keys, fetched):
    forward, _ = problems(make_site("left_padding", keys=keys))
    assert [fetch.slot for fetch in ForwardKernel(forward, ForwardConfig(2, 128)).fetched("partial")] == fetched


def test_full_tiles_copy_no_mask():
    forward, backward = problems(make_site("additive_causal"))
    for kernel in (ForwardKernel(forward, ForwardConfig(2, 128)), BackwardKernel(backward, BackwardConfig(64))):
        assert (len(kernel.fetched("partial")), len(kernel.fetched("full"))) == (1, 0)


@pytest.mark.parametrize(("num_sms", "share", "accumulates"), [(1, 4, False), (5, 2, True), (132, 1, True)])
def test_grouped_heads_are_split_only_to_fill_the_card(num_sms, share, accumulates):
    _, problem = problems(make_site("causal", batch=(2, 4), kv_batch=(2, 1)), replace(CARDS[90], num_sms=num_sms))
    kernel = BackwardKernel(problem, BackwardConfig(64))
    assert (kernel.heads, kernel.accumulates) == (share, accumulates)


@pytest.mark.parametrize(
    ("batch", "width", "name"),
    [((4, 2), 64, "hopper 64x128 with bias"), ((2, 2), 64, "hopper 128x128"), ((4, 2), 128, "hopper 64x128")],
)
def test_a_bias_gradient_is_summed_if_it_is_shared_and_there_is_room(batch, width, name):
    _, problem = problems(make_site("learned_bias", batch=batch, width=width))
    assert HOPPER.choices(problem)[0].name == name


def test_a_float32_bias_gets_a_shorter_step():
    site = make_site("learned_bias", width=128)
    site.aux = [site.aux[0].detach().float()]
    assert HOPPER.choices(problems(site)[0])[0].name == "hopper 128x64"


def test_other_sizes_need_no_other_kernel():
    sources = set()
    for batch, queries, keys in [((2, 3), 333, 400), ((5, 3), 70, 1000), ((300, 3), 129, 8)]:
        forward, _ = problems(make_site("padding", batch=batch, queries=queries, keys=keys))
        sources.add(ForwardKernel(forward, ForwardConfig(2, 128)).body())
    assert len(sources) == 1


def test_both_steps_are_timed_where_the_best_is_in_doubt():
    site = make_site("additive_causal", width=128, keys=256)
    site.aux = [site.aux[0].detach().float()]
    assert len(HOPPER.choices(problems(site)[0])) == 2
    assert [len(HOPPER.choices(problems(make_site(name))[1])) for name in ("causal", "alibi")] == [1, 2]


def test_a_triton_whose_gluon_has_changed_costs_a_warning(monkeypatch):
    def changed(name):
        raise AttributeError("module 'gl' has no attribute 'barrier'")

    forward, _ = problems(make_site("causal"))
    assert HOPPER.unsupported(forward) is None
    monkeypatch.setattr(backend, "importlib", SimpleNamespace(import_module=changed))
    monkeypatch.setattr(backend, "_why_no_gluon", backend._why_no_gluon.__wrapped__)
    with pytest.warns(InductorExtWarning, match="Hopper kernels do not load.*barrier"):
        assert "do not load" in HOPPER.unsupported(forward)
