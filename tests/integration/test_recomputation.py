"""What Inductor's partitioner computes again in the backward must be what the forward saw."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inductor_ext.integration import ops
from tests.attention import DEVICE, assert_fused, close, compiled, evaluate, rand, scores

pytestmark = pytest.mark.core

T, D = 16, 16


def operands():
    return rand(2, 1, T, D), rand(D, 2 * D, std=0.25), rand(2, 1, T, D)


def dropped(x, weight, v):
    return F.dropout(scores(*(x @ weight).chunk(2, -1)).softmax(-1), 0.5) @ v


def checkpointed(fn, *saved):
    policy = {"context_fn": partial(create_selective_checkpoint_contexts, list(saved))} if saved else {}
    return lambda *args: checkpoint(fn, *args, use_reentrant=False, **policy)


PLACES = {
    "plain": lambda: compiled(dropped),
    "checkpoint": lambda: compiled(checkpointed(dropped)),
    "attention_saved": lambda: compiled(checkpointed(dropped, ops.forward)),
    "selective_around": lambda: checkpointed(compiled(dropped), torch.ops.aten.mm.default),
}


@pytest.mark.parametrize(
    ("place", "budget"), [("plain", 0.9), ("checkpoint", 0.0), ("attention_saved", 0.5), ("selective_around", 0.9)]
)
def test_the_backward_drops_what_the_forward_dropped(place, budget):
    x, weight, v = operands()
    with functorch_config.patch(activation_memory_budget=budget):
        out = PLACES[place]()(x, weight, v)
        out.backward(out.detach().clone())
    close((v.grad * v).sum(), out.square().sum())  # the output is linear in the values
    assert_fused()


class Advancing(torch.nn.Module):
    """The site reads the lengths themselves, and keys that are computed from the other buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("lengths", torch.tensor([4, 8], device=DEVICE))
        self.register_buffer("gain", torch.ones(D, device=DEVICE))

    def forward(self, x, weight, v):
        q, k = (x @ weight).chunk(2, -1)
        unused = torch.arange(T, device=DEVICE) >= self.lengths[:, None, None, None]
        out = scores(q, k + self.gain.cos() * k).masked_fill(unused, -math.inf).softmax(-1) @ v
        self.lengths += 4
        self.gain += 1
        return out


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.0, 0.9])
def test_the_backward_reads_buffers_as_the_forward_did(budget):
    args, ours, eager = operands(), Advancing(), Advancing()
    with functorch_config.patch(activation_memory_budget=budget):
        close(evaluate(compiled(ours), args), evaluate(eager, args))
    close(ours.state_dict(), eager.state_dict())
    assert_fused()


@pytest.mark.slow
def test_a_backward_that_reuses_a_copy_is_not_cached_for_the_input():
    def fn(q, k, v, gain, writes):
        def block():
            keys = F.rms_norm(F.layer_norm(k * 1, (D,), gain), (D,), gain, 1e-3)
            return scores(q, keys).softmax(-1) @ v

        out = checkpointed(block)()
        if writes:
            k.copy_(k.roll(1, -1))
        return out

    for writes in (True, False):
        torch._dynamo.reset()
        q, k, v = (rand(2, 2, 6, D, grad=role != "k") for role in "qkv")
        out = compiled(fn)(q, k, v, rand(D, grad=False), writes)
        before = k.clone()
        out.square().sum().backward()
        assert torch.equal(k, before)
    assert_fused()
