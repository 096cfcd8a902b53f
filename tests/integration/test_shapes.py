"""Dynamic shapes and edge sizes."""

import gc
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from inductor_ext import backend, lowerings
from inductor_ext.lowerings.codegen import source
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    check,
    close,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    sites,
)
from tests.integration.models import decoder

pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.slow
def test_200_shapes_recompile_no_more_than_stock(monkeypatch):
    chance, model, rendered = random.Random(0), decoder(1, DEVICE, width=16), set()
    monkeypatch.setattr(source, "finish", lambda text: rendered.add(text) or text)
    shapes = chance.sample([(batch, length, 16) for batch in range(1, 6) for length in range(1, 50)], 200)
    counts = []
    for name in ("inductor", backend.compile_graph):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend(name)
        fn = torch.compile(model, backend=counter)
        with torch.no_grad():
            for shape in shapes:
                x = rand(*shape, grad=False)
                close(fn(x), model(x))
        counts.append(counter.frame_count)
    assert counts[1] <= counts[0]
    assert_fused(len(sites()))
    assert sum(site.calls for site in sites()) == 200 and len(sites()) <= counts[1]
    assert len(rendered) <= 24 and sum(len(site.history) for site in sites()) <= 60


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.dropout = 0.3, torch.nn.Dropout(0.0)

    def forward(self, q, k, v, mask):
        (batch, _, length, width), groups = q.shape, k.shape[1]
        k, v = (t[:, :, None].expand(batch, groups, 2, -1, width).flatten(1, 2) for t in (k, v))
        i, j = grid(length, k.shape[2])
        scores = (q @ k.mT * self.scale / length**0.25).masked_fill(j > i + k.shape[2] - length, -torch.inf)
        return self.dropout((scores + mask[:, None, None, : k.shape[2]]).softmax(-1)) @ v


@pytest.mark.slow
@pytest.mark.core
def test_symbolic_sizes_and_floats():
    module = Scaled()
    fn = compiled(module, dynamic=True)
    for batch, queries, keys, module.scale in ((3, 5, 9, 0.3), (5, 11, 30, 0.3), (2, 7, 8, 0.6)):
        args = rand(batch, 4, queries, 16), rand(batch, 2, keys, 16), rand(batch, 2, keys, 16), rand(batch, 40)
        assert_agrees(evaluate(fn, args), evaluate(module, args), evaluate(module, args, wide=True))
    assert_fused(len(sites()))
    assert sum(site.calls for site in sites()) == 3 and len(sites()) <= 2


@pytest.mark.slow
def test_dynamic_sdpa():
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2)

    step = compiled(fn, dynamic=True)
    for batch, length in ((3, 9), (5, 21)):
        args = *qkv(batch, 2, length, 16), rand(batch, length, grad=False) > -0.5
        assert_agrees(evaluate(step, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert_fused()


# Each has a function, and its arguments' shapes for a given n. Torch gives their equal lengths different expressions.
EQUAL_BY_A_GUARD = {
    "joined": (
        lambda q, a, b, c, d: plain(q, torch.cat([a, b], 1), torch.cat([c, d], 1)),
        lambda n: [(2, length, 16) for length in (5, n, n + 4, n + 5, n - 1)],
    ),
    "strided": (
        lambda q, k, v: plain(q, k[:, ::2], v),
        lambda n: [(2, length, 16) for length in (5, 2 * n - 1, n)],
    ),
    "factor_first": (
        lambda q, k, m: (m[::2, ::3] * (q @ k.mT).softmax(-1)) @ k,
        lambda n: [(2, 5, 16), (2, n, 16), (10, 3 * n - 1)],
    ),
}


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("name", EQUAL_BY_A_GUARD)
def test_lengths_that_only_a_guard_makes_equal(name):
    fn, shapes = EQUAL_BY_A_GUARD[name]
    step = compiled(fn, dynamic=True, guard="off")
    for n in (7, 23):
        args = [rand(*shape) for shape in shapes(n)]
        assert_agrees(evaluate(step, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert_fused()


def test_a_cut_that_no_guard_undoes_is_declined():
    def fn(q, k, v):
        return (q @ k.mT)[..., : v.shape[1]].softmax(-1) @ v

    step = compiled(fn, dynamic=True, guard="off")
    args = rand(2, 5, 16), rand(2, 9, 16), rand(2, 7, 16)
    assert_agrees(evaluate(step, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert [site.status for site in sites()] == ["declined"]


@pytest.mark.parametrize(
    "shapes", [((0, 2, 4), (0, 2, 4)), ((2, 2, 0), (2, 2, 4)), ((2, 2, 4), (2, 2, 0))], ids=["batch", "queries", "keys"]
)
def test_empty_tensors(shapes):
    args = rand(*shapes[0], 16), rand(*shapes[1], 16), rand(*shapes[1], 16)
    torch.testing.assert_close(evaluate(compiled(plain), args), evaluate(plain, args))
    assert [(site.status, "no elements" in site.reason) for site in sites()] == [("declined", True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expanded_and_misaligned_operands(dtype):
    def odd(*shape):
        return rand(torch.Size(shape).numel() + 1, dtype=dtype, grad=False)[1:].view(shape)

    args = odd(2, 3, 33, 24), odd(1, 3, 35, 24).expand(2, -1, -1, -1), odd(2, 3, 24, 35).mT, odd(35).expand(33, 35)
    check(biased, *(each.requires_grad_() for each in args))


def by_hand(self, tensors, donate):
    if "MAILBOX" in self.views:
        return self.views["MAILBOX"].of(tensors).fill_(-1.0)
    if self._workspace:
        tensors.append(torch.zeros(self._workspace))
    query, key, value, out = (self.views[name].of(tensors) for name in ("Q", "K", "V", "OUT"))
    out.copy_(plain(query, key, value))


@pytest.mark.slow
def test_memory_stays_flat_over_10000_calls(monkeypatch):
    fn, args = compiled(plain, check_every=500), qkv(1, 4, 16, grad=False)
    if DEVICE == "cpu":  # the interpreter would take minutes
        monkeypatch.setattr(lowerings.BoundPlan, "__call__", by_hand)

    def used(count):
        for _ in range(count):
            fn(*args)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated() if DEVICE == "cuda" else 0

    used(60)
    tracemalloc.start()
    try:
        before, after = used(60), used(10_000)
    finally:
        tracemalloc.stop()
    assert_fused()
    assert after[0] - before[0] < 300_000 and after[1] == before[1]


@pytest.mark.gpu
def test_more_than_65535_batch_positions():
    check(plain, *qkv(9000, 8, 8, 16, dtype=torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 2, 131072, 64), (2100, 32, 256, 128)], ids=["131072_tokens", "past_int32"])
def test_huge(shape):
    def fn(q, k, v):
        i, j = grid(q.shape[-2], k.shape[-2])
        return (q @ k.mT / 8).masked_fill(j > i + k.shape[-2] - q.shape[-2], -torch.inf).softmax(-1) @ v

    q, k, v = (torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for _ in range(3))
    out = compiled(fn)(q, k, v)
    assert_fused()
    last = (q[-1:, -1:, -100:], k[-1:, -1:], v[-1:, -1:])
    assert_agrees([out[-1:, -1:, -100:]], [fn(*last)], [fn(*(each.double() for each in last))])
