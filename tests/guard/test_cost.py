"""On a card, a check takes as long as the host needs to launch its operations and to wait for their results."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import inductor_ext
from inductor_ext.guard import sampling
from inductor_ext.guard.reference import sampled
from inductor_ext.runtime.guarding import checker
from inductor_ext.runtime.launcher import Launcher
from tests.attention import DEVICE, assert_fused, compiled, evaluate, grid, plain, qkv, rand

B, H, T, D = 4, 3, 32, 16
WAITS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "_unique2"}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], list) and any(map(is_mask, args[1]))
        self.counts.update(operations=int(not op.is_view), syncs=int(name in WAITS or by_mask))
        return op(*args, **kwargs or {})


def is_mask(index):
    return index is not None and index.dtype == torch.bool


def gpt2(packed, keep):
    q, k, v = (part.view(B, T, H, D).transpose(1, 2) for part in packed.split(H * D, 2))
    i, j = grid(T)
    bias = torch.where((j <= i) & keep[:, None, None], 0.0, torch.finfo(torch.float32).min)
    weights = F.dropout((q @ k.mT / 4 + bias).softmax(-1).to(v.dtype), 0.1)
    return (weights @ v).transpose(1, 2).reshape(B * T, H * D)


@pytest.fixture
def costs(monkeypatch):
    """Of each check, without the kernel's second backward."""
    found, check, backward, tolist = [], checker.check, Launcher.backward, torch.Tensor.tolist

    def counted(*args):
        with Counting() as mode, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", lambda tensor: mode.counts.update(syncs=1) or tolist(tensor))
            patch.setattr(Launcher, "backward", lambda *args: uncounted(mode, *args))
            found.append(mode.counts)
            return check(*args)

    def uncounted(mode, *args):
        before, mode.counts = mode.counts, Counter()
        results, mode.counts = backward(*args), before
        return results

    monkeypatch.setattr(checker, "check", counted)
    return found


@pytest.mark.core
def test_a_check_takes_few_operations_and_syncs(costs, monkeypatch):
    # As at full size: some rows are left out, and the mask is too large to be made whole.
    monkeypatch.setattr(sampling, "SCORES", 1)
    monkeypatch.setattr(sampled, "WHOLE_ELEMENTS", B * T)
    keep = torch.arange(T, device=DEVICE) < torch.tensor([[T], [T], [20], [9]], device=DEVICE)
    step = compiled(gpt2, kernel="template", check_every=1)
    for _ in range(3):
        evaluate(step, (rand(B, T, 3 * H * D, dtype=torch.bfloat16), keep))
    assert_fused()
    forward, backward, *_, replayed_forward, replayed_backward = costs
    assert replayed_forward["operations"] <= 95 and replayed_backward["operations"] <= 175, costs
    assert forward["operations"] <= 135 and forward["syncs"] <= 7, forward
    assert backward["operations"] <= 205 and backward["syncs"] <= 15, backward


def test_tiles_are_counted_for_the_report_ever_more_seldom(monkeypatch):
    counted, tiles = [], Launcher.tiles
    monkeypatch.setattr(Launcher, "tiles", lambda *args: counted.append(step) or tiles(*args))
    run = compiled(plain, dynamic=True)
    for step, length in enumerate([T] * 6 + [T + 8], 1):  # noqa: B007
        inductor_ext.recheck()
        run(*qkv(2, H, length, D, grad=False))
    assert_fused()
    assert counted == [1, 2, 4, 7]
