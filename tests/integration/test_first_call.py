"""What keeps a process's first checks short."""

import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_ext.guard import compare, warmup
from tests.attention import DEVICE, assert_fused, compiled, evaluate, plain, qkv, rand, sites
from tests.public.helpers import python

ONLY_MEMORY = re.compile("empty|zeros|ones|full|scalar|lift_fresh|pad|view|detach")


class Seen(TorchDispatchMode):
    """The operators that do arithmetic, by their names without a trailing underscore."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with self:
            if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        if not op.is_view:
            self.names.add(op.overloadpacket.__name__.rstrip("_"))
        return op(*args, **(kwargs or {}))

    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.mark.core
def test_a_dispatch_mode_does_not_see_the_checks():
    """Inductor's code calls a site without the dispatcher, which would have set the mode aside."""
    step, args = compiled(plain), qkv(2, 2, 24, 16)
    with Seen() as seen:
        evaluate(step, args)
    assert_fused()
    assert sites()[0].latest.keys() == {"output", "grad_query", "grad_key", "grad_value"}
    assert "randn" in seen.names  # which draws the incoming gradient, so the mode was on
    assert not seen.names & {"_softmax", "bmm", "linalg_vector_norm"}


def test_the_rehearsal_has_the_operators_of_a_check(monkeypatch, quick):
    used, rehearsed = Seen(), Seen()

    def watched(real):
        def run(*args, **kwargs):
            with used:
                return real(*args, **kwargs)

        return run

    monkeypatch.setattr(compare, "outputs", watched(compare.outputs))
    monkeypatch.setattr(compare.Gradients, "__init__", watched(compare.Gradients.__init__))
    monkeypatch.setattr(compare.Gradients, "of", watched(compare.Gradients.of))
    step = compiled(lambda q, k, v, bias: F.dropout((q @ k.mT / 4 + bias).softmax(-1), 0.1) @ v)
    evaluate(step, [*qkv(2, 2, 24, 16), rand(24, 24)])
    assert_fused()
    with rehearsed:
        warmup.rehearse(torch.device(DEVICE))
    assert [name for name in used.names - rehearsed.names if not ONLY_MEMORY.search(name)] == []


@pytest.fixture
def rehearsals(monkeypatch):
    """Those that ran to their end, with their threads."""
    done, real = [], warmup.rehearse
    monkeypatch.setattr(warmup, "_loaded", set())
    monkeypatch.setattr(warmup, "rehearse", lambda at: real(at) or done.append((at, threading.current_thread())))
    return done


@pytest.mark.gpu
def test_each_card_is_prepared_once_and_only_for_the_guard(rehearsals, quick):
    args = qkv(2, 2, 24, 16)
    for guard, count in (("off", 0), ("accuracy", 1), ("parity", 1)):
        compiled(plain, guard=guard)(*args)
        assert len(rehearsals) == count
    assert_fused(3)
    device, thread = rehearsals[0]
    assert device == args[0].device and not thread.is_alive()


STEP_AFTER_PRELOADING = """
import sys, torch
from inductor_ext.guard.warmup import preloading

x = torch.ones(8, 8, device="cuda", requires_grad=True)
with preloading(sys.argv[1:]):
    pass
(x @ x).sum().backward()
print(torch.cuda.memory_allocated())
"""


@pytest.mark.gpu
def test_preloading_adds_no_memory_to_a_training_step():
    runs = [python("-c", STEP_AFTER_PRELOADING, *devices) for devices in ([], ["cuda:0"])]
    assert [run.returncode for run in runs] == [0, 0], runs
    without, preloaded = (int(run.stdout) for run in runs)
    assert preloaded == without


def test_the_thread_ends_with_the_block_and_its_failure_costs_nothing(monkeypatch):
    threads = []

    def fail(device):
        threads.append(threading.current_thread())
        threading.Event().wait(0.2)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(warmup, "_loaded", set())
    monkeypatch.setattr(threading, "excepthook", threads.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(ValueError, match="the compile"), warmup.preloading(["cuda:0", "cpu"]):
        raise ValueError("the compile failed")
    with warmup.preloading(["cuda:0"]):
        pass
    assert len(threads) == 1 and not threads[0].is_alive()
