"""Inductor's own rewrite of attention is kept off what the plugin leaves unfused."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import inductor_ext
from tests.attention import DEVICE, assert_agrees, check, compiled, evaluate, plain, qkv, sites

pytestmark = pytest.mark.core

B, H, T, D = 2, 4, 8, 16


def test_inductors_own_rewrite_is_kept_off_a_declined_site():
    # On a card, Inductor rewrites float32 attention only if TF32 is allowed.
    args = qkv(B, H, T, D, dtype=torch.float16 if DEVICE == "cuda" else torch.float32)
    with torch._inductor.config.patch(force_disable_caches=True):
        counters.clear()
        torch.compile(plain)(*args)
        assert counters["inductor"]["fuse_attention"] > 0
        torch._dynamo.reset()
        counters.clear()
        with inductor_ext.config.patch(exclude=["attention.py"]):
            got = evaluate(compiled(plain), args)
    assert [(site.status, "excluded" in site.reason) for site in sites()] == [("declined", True)]
    assert counters["inductor"]["fuse_attention"] == 0
    assert_agrees(got, evaluate(plain, args), evaluate(plain, args, wide=True))


def test_inductors_own_rewrite_is_kept_off_what_the_matcher_cannot_see():
    @torch.compiler.allow_in_graph
    def over_queries(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-2).matmul(v)

    check(lambda *args: over_queries(*args), *qkv(B, H, T, D, grad=False), count=0, codegen=True)


def test_a_tensor_subclass_is_shielded_between_the_users_own_passes():
    seen = []

    def note(graph):
        seen.append({str(node.target) for node in graph.nodes})

    args = [TwoTensor(t, t.clone()) for t in qkv(B, H, T, D, grad=False)]
    counters.clear()
    with torch._inductor.config.patch(joint_custom_pre_pass=note, joint_custom_post_pass=note):
        torch.testing.assert_close(compiled(plain)(*args).a, plain(*args).a)
    assert [(site.status, "TwoTensor" in site.reason) for site in sites()] == [("declined", True)]
    assert len(seen) == 2 and all("aten.exp.default" in ops and "barrier" not in str(ops) for ops in seen)
    assert counters["inductor"]["fuse_attention"] == 0
