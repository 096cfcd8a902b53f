"""Inductor's own rewrite of attention gets what the plugin leaves unfused, unless it would change the meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

from tests.attention import DEVICE, assert_agrees, biased, check, compiled, plain, qkv, rand, sites

pytestmark = pytest.mark.core

B, H, T, D = 2, 4, 8, 16
# On a card, Inductor rewrites float32 attention only if TF32 is allowed.
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32


class Done(Exception):
    """Ends a compile before code is generated."""


def joint_graph(compile, fn, *args, **patches):
    """The operators that are left after Inductor's passes over the joint graph."""

    def stop(graph):
        found.extend(str(node.target) for node in graph.nodes if node.op == "call_function")
        raise Done

    found = []
    torch._dynamo.reset()
    with torch._inductor.config.patch(joint_custom_post_pass=stop, **patches), pytest.raises(Exception, match="Done"):
        compile(fn)(*args)
    return found


def is_rewritten(operators):
    return "aten.exp.default" not in operators


def heads_first(q, k, v):
    return plain(*(each.permute(0, 2, 1, 3) for each in (q, k, v)))


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_an_excluded_site_is_rewritten_with_its_mask(grad):
    args = *qkv(B, H, T, D, dtype=DTYPE, grad=grad), rand(T, T, dtype=DTYPE, grad=False)
    stock = joint_graph(torch.compile, biased, *args)
    assert is_rewritten(stock)
    assert joint_graph(lambda fn: compiled(fn, exclude="attention.py"), biased, *args) == stock
    args = [each.double() for each in args]
    assert not is_rewritten(joint_graph(compiled, biased, *args))
    assert [(site.status, site.reason.split()[-1]) for site in sites()] == [
        ("declined", "'attention.py'"),
        ("declined", "float64"),
    ]


@pytest.mark.parametrize("fn", [plain, pytest.param(heads_first, marks=pytest.mark.slow)])
def test_a_declined_site_without_a_mask_is_rewritten(fn):
    args = qkv(B, H, T, D, dtype=torch.float64)
    stock = joint_graph(torch.compile, fn, *args)
    assert is_rewritten(stock) and joint_graph(compiled, fn, *args) == stock
    assert [site.status for site in sites()] == ["declined"]


@pytest.mark.slow
def test_other_permutations_are_not_taken_for_the_usual_ones():
    def unusual(q, k, v):
        return plain(q.permute(0, 3, 1, 2), k.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3))

    assert not is_rewritten(joint_graph(compiled, unusual, *qkv(B, T, T, T, dtype=torch.float64)))


def test_inductors_own_rewrite_is_kept_off_what_the_matcher_cannot_see():
    @torch.compiler.allow_in_graph
    def over_queries(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-2).matmul(v)

    check(lambda *args: over_queries(*args), *qkv(B, H, T, D, grad=False), count=0, codegen=True)


def test_a_tensor_subclass_is_shielded_between_the_users_own_passes():
    seen = []

    def note(graph):
        seen.append({str(node.target) for node in graph.nodes})

    mask = torch.full((T, T), -math.inf, device=DEVICE).triu()  # the first row sees no key
    args = [TwoTensor(t, t.clone()) for t in (*qkv(B, H, T, D, grad=False), mask)]
    counters.clear()
    with torch._inductor.config.patch(joint_custom_pre_pass=note, joint_custom_post_pass=note):
        got, want = compiled(biased)(*args).a, biased(*args).a
    assert_agrees([got], [want], [want.double()])
    assert [(site.status, "TwoTensor" in site.reason) for site in sites()] == [("declined", True)]
    assert len(seen) == 2 and all("aten.exp.default" in ops and "barrier" not in str(ops) for ops in seen)
    assert counters["inductor"]["fuse_attention"] == 0


def test_a_graph_without_attention_is_chunked_as_under_stock():
    def loss(x, weight, target):
        return F.cross_entropy(x @ weight, target)

    args = rand(256, 8), rand(8, 512), torch.randint(512, (256,), device=DEVICE)
    chunking = {"auto_chunker.enable": True, "auto_chunker.output_size_threshold": 1024, "auto_chunker.num_chunk": 2}
    stock = joint_graph(torch.compile, loss, *args, **chunking)
    assert "invoke_subgraph" in stock and joint_graph(compiled, loss, *args, **chunking) == stock
