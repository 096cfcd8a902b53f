import inspect
from unittest import mock

import pytest
import torch

import inductor_ext
from inductor_ext import backend

pytestmark = pytest.mark.core


def attention(q, k, v):
    return (q @ k.transpose(-2, -1) / 4).softmax(-1) @ v


@pytest.fixture
def run(device):
    """Compile anew, leaving Dynamo's caches as they are, and return the sites that this call found or used."""
    operands = torch.randn(3, 1, 1, 16, 16, device=device).unbind()

    def run(**kwargs):
        before = {site.id: site.calls for site in inductor_ext.report().sites}
        torch.testing.assert_close(torch.compile(attention, **kwargs)(*operands), attention(*operands))
        return [site for site in inductor_ext.report().sites if site.calls != before.get(site.id)]

    return run


def policies(sites):
    return [site.latest["output"].policy for site in sites]


def test_a_changed_flag_takes_effect_at_the_next_compile(run, monkeypatch):
    assert policies(run(backend="inductor_ext")) == ["accuracy"]
    monkeypatch.setenv("INDUCTOR_EXT_GUARD", "parity")
    assert policies(run(backend="inductor_ext")) == ["parity"]
    inductor_ext.config.guard = "off"
    assert [(site.status, site.latest) for site in run(backend="inductor_ext")] == [("fused", {})]
    assert policies(run(backend="inductor_ext", options={"inductor_ext.guard": "parity"})) == ["parity"]


def test_an_excluded_site_is_declined_with_the_pattern(run):
    (site,) = run(backend="inductor_ext", options={"inductor_ext.exclude": "test_flags_*.py"})
    assert site.status == "declined"
    assert "test_flags_*.py" in site.reason


def test_a_misspelt_option_stops_the_compile(run):
    with pytest.raises(Exception, match="Did you mean 'inductor_ext.guard'"):
        run(backend="inductor_ext", options={"inductor_ext.gard": "off"})


def test_enable_and_disable_switch_a_plain_compile(run):
    assert run() == []
    inductor_ext.enable()
    try:
        assert [site.status for site in run()] == ["fused"]
    finally:
        inductor_ext.disable()
    assert run() == []


@pytest.fixture(params=["inductor_ext", "inductor"])
def either_backend(request):
    inductor_ext.enable()
    yield request.param
    inductor_ext.disable()


def test_layers_that_share_a_graph_read_the_flags_once(either_backend, device):
    layers = [torch.compile(attention, backend=either_backend, dynamic=False) for _ in range(3)]

    def step(length):
        for layer in layers:
            layer(*torch.randn(3, 1, 1, length, 16, device=device).unbind())
        return [(site.calls, *policies([site])) for site in inductor_ext.report().sites]

    step(16)
    with inductor_ext.config.patch(guard="parity"):
        with mock.patch.object(backend, "resolve", side_effect=AssertionError):
            assert step(16) == [(6, "accuracy")]
        # A new graph has the new flags. The first layer cannot share it, since it has a graph under the old ones.
        assert step(8) == [(6, "accuracy"), (3, "parity")]
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(attention)) == 3


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="torch.compile takes no name")
def test_a_named_region(run, either_backend):
    assert [site.status for site in run(backend=either_backend, name="attention")] == ["fused"]


def test_sites_come_back_after_reset(run):
    run(backend="inductor_ext")
    inductor_ext.reset()
    assert inductor_ext.report().sites == []
    assert policies(run(backend="inductor_ext")) == ["accuracy"]


def test_explain_sees_into_a_module_that_was_compiled_in_place(device):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    module = Attention()
    module.compile(backend="eager")
    assert [site.status for site in inductor_ext.explain(module, torch.randn(2, 8, 16, device=device)).sites] == [
        "matched"
    ]


def test_enable_names_a_bad_variable_at_once(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_GUARD", "pairty")
    with pytest.raises(inductor_ext.FlagError, match="parity"):
        inductor_ext.enable()
