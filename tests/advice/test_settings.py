"""Advice on our flags and torch's."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import inductor_ext
from inductor_ext.runtime.launcher import Launcher
from tests.advice.following import B, D, H, T, assert_advice, assert_matched, weights
from tests.attention import DEVICE, check, compiled, grid, plain, qkv, rand, scores, sites, statuses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def test_advice_where_ddp_cuts_the_attention(monkeypatch, request):
    """Its first bucket holds 1 MiB whatever `bucket_cap_mb` says."""

    class LateValues(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (torch.nn.Linear(2**14, D, device=DEVICE) for _ in range(3))

        def forward(self, x):
            return weights(self.query(x), self.key(x)) @ self.value(x)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    model, x = DistributedDataParallel(LateValues(), bucket_cap_mb=1000), rand(B, T, 2**14, grad=False)
    (site,) = inductor_ext.explain(model, x).sites
    assert site.advice == "set torch._dynamo.config.optimize_ddp = False"
    with torch._dynamo.config.patch(optimize_ddp=False):
        assert_matched(model, x)


def test_advice_on_a_flag():
    def differential(q, k, v):
        return (weights(q, k) - 0.5 * weights(k, q)) @ v

    args = qkv(1, T, D)
    compiled(differential, guard="parity")(*args)
    assert {site.advice for site in sites()} == {'use guard="accuracy"'}
    inductor_ext.reset()
    check(differential, *args, count=2, guard="accuracy")


@pytest.mark.skipif(DEVICE != "cpu", reason="needs a machine without a GPU")
def test_advice_where_only_a_library_could_run_the_site(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    compiled(plain, kernel="template")(*qkv(1, T, D))
    assert [site.advice for site in sites()] == ['use kernel="auto"']
    inductor_ext.reset()
    check(plain, *qkv(1, T, D), kernel="auto")


def test_advice_of_a_rejection():
    args = rand(1, T, D, grad=False), rand(1, T, D, grad=False), rand(1, T, D, grad=False)
    with pytest.warns(inductor_ext.FusionRejectedWarning, match="raise `atol` or `rtol`"):
        compiled(plain, guard="parity", atol=1e-12, rtol=1e-12)(*args)
    assert "raise `atol` or `rtol`" in sites()[0].advice
    for raised in ({"atol": 1e-3}, {"rtol": 1e-2}, {"guard": "off"}):
        inductor_ext.reset()
        compiled(plain, **{"guard": "parity", "atol": 1e-12, "rtol": 1e-12} | raised)(*args)
        assert statuses() == ["fused"], raised


@pytest.mark.parametrize("factor, status", [(1.001, "fused"), (torch.nan, "rejected")])
def test_error_factor_is_advised_only_where_it_helps(monkeypatch, factor, status):
    def spoiled(*args, **kwargs):
        results, *rest = forward(*args, **kwargs)
        results[0].mul_(factor)
        return results, *rest

    forward, args = Launcher.forward, qkv(1, T, D, grad=False)
    monkeypatch.setattr(Launcher, "forward", spoiled)
    with pytest.warns(inductor_ext.FusionRejectedWarning) as caught:
        compiled(plain, kernel="template")(*args)
    assert ("raise `error_factor`" in str(caught[0].message)) == (status == "fused")
    inductor_ext.reset()
    compiled(plain, kernel="template", error_factor=1e6, on_reject="ignore")(*args)
    assert statuses() == [status]


def test_advice_on_an_excluded_site():
    args = qkv(B, H, T, D)
    with inductor_ext.config.patch(exclude="attention.py"):
        assert_advice("change the `exclude` flag", plain, *args)
    with inductor_ext.config.patch(exclude=[]):
        assert_matched(plain, *args)


def test_advice_on_a_size_that_is_rounded_from_a_float():
    def fn(q, k, v):
        i, j = grid(q.shape[2])
        return scores(q, k).masked_fill(j > i + int(0.3 * q.shape[2]), -1e9).softmax(-1) @ v

    args = qkv(1, 1, T, D)
    compiled(fn, dynamic=True)(*args)
    assert [site.advice for site in sites()] == ["compile with dynamic=False"]
    inductor_ext.reset()
    check(fn, *args, dynamic=False)
