"""Matching is a small part of a compile, and linear in the model's depth.

`python -m tests.patterns.test_matching_time` prints the figures of docs/caught.md.
"""

import contextlib
import gc
import resource
import sys
import time
from unittest import mock

import tests.conftest  # noqa: F401  (as a script, it must choose the interpreter before Triton is imported)

# isort: split
import torch

from inductor_ext.entry import register
from inductor_ext.integration.fuse_attention import Rewrite
from tests.attention import DEVICE, compiled
from tests.patterns import zoo


class Enough(BaseException):
    """Ends a compile once the graph is rewritten."""


def cpu_seconds():
    """Of this process and of the compilers that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Calls:
    """A clock that counts Python calls, so that it reads the same on a busy machine."""

    def __init__(self):
        self.count = 0

    def note(self, frame, event, arg):
        self.count += 1

    def __call__(self):
        sys.setprofile(None if sys.getprofile() else self.note)
        return self.count


def training_step(name, layers):
    model, inputs, _ = zoo.build(name, num_hidden_layers=layers)
    inputs = {key: each.to(DEVICE) if isinstance(each, torch.Tensor) else each for key, each in inputs.items()}
    return model.to(DEVICE).train(), inputs


def matching_cost(name, layers, clock=cpu_seconds):
    """Of tracing the shadow, finding the sites and splicing them in."""
    (model, inputs), run, spent = training_step(name, layers), Rewrite.run, []

    def timed(rewrite, graph):
        gc.collect()
        start = clock()
        run(rewrite, graph)
        spent.append(clock() - start)
        assert [site.status for site in rewrite.sites] == ["matched"] * layers
        raise Enough

    torch._dynamo.reset()
    with mock.patch.object(Rewrite, "run", timed), contextlib.suppress(Enough):
        compiled(model)(**inputs)
    return spent[0]


def stock_compile_time(name, layers):
    """Forward and backward, with every cache off."""
    model, inputs = training_step(name, layers)
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        start, own = cpu_seconds(), time.process_time()
        torch.compile(model)(**inputs)[0].sum().backward()
        return cpu_seconds() - start, time.process_time() - own


def test_each_layer_costs_the_same():
    matching_cost("gpt2", 1)  # fills the caches that all layers share
    two, four, ten = (matching_cost("gpt2", layers, Calls()) for layers in (2, 4, 10))
    assert (ten - four) / 6 <= 1.02 * (four - two) / 2


if __name__ == "__main__":
    register()
    for name in sys.argv[1:] or ("gpt2", "llama"):
        for layers in (12, 40, 120):
            print(f"{name}, {layers} layers: matching takes {matching_cost(name, layers):.2f} s", flush=True)
        print(
            "{}, 12 layers: stock Inductor takes {:.1f} s, {:.1f} s of it in Python".format(
                name, *stock_compile_time(name, 12)
            )
        )
