"""What `compat/frames.py` takes for granted about Dynamo's handling of frames."""

import pytest
import torch

from inductor_ext.compat import dynamo, frames

pytestmark = pytest.mark.core

X = torch.ones(1)


def scaled(x, name):
    return x * len(name)


def recording(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


def test_breaks_are_known_at_both_ends_of_a_graph():
    def inner(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    seen = []

    def backend(graph, inputs):
        found = frames.ending(graph), frames.break_before(in_caller=False), frames.break_before(in_caller=True)
        seen.append([each and each.stack[-1] for each in found])
        return graph

    torch.compile(inner, backend=backend)(X)
    place = (__file__, inner.__code__.co_firstlineno + 2)
    assert seen == [[place, None, None], [None, place, None]]


def test_a_graph_is_reused_only_while_a_condition_holds():
    class Condition:
        is_open = True
        holds = property(lambda self: self.is_open)

    conditions, before = [], frames.num_compiled()

    def backend(graph, inputs):
        conditions.append(Condition())
        frames.reuse_only_if(conditions[-1], "holds")
        return graph

    fn = torch.compile(scaled, backend=backend)
    fn(X, "a"), fn(X, "a")
    conditions[0].is_open = False
    fn(X, "a")
    assert len(conditions) == frames.num_compiled() - before == 2
    frames.forget_compiled_code()
    fn(X, "a")
    assert len(conditions) == 3


@torch._dynamo.config.patch(recompile_limit=2)
def test_a_redirected_trial_takes_nothing_from_the_recompile_limit():
    real, tried, wrappers = [], [], []
    fn, trial = torch.compile(scaled, backend=recording(real), options=None), recording(tried)
    assert dynamo.has_compiled_parts(fn) and not dynamo.has_compiled_parts(scaled)
    fn(X, "a")
    with frames.Scratch(lambda each: each is trial).active():
        with frames.redirected(lambda wrapper: wrappers.append(wrapper) or trial):
            fn(X, "a")
    assert [type(each) for each in wrappers] == [torch._TorchCompileWrapper]
    hits = []
    with frames.watching_skips(hits.append):
        for name in "abc":
            fn(X, name)
    assert (len(real), len(tried)) == (2, 1)
    assert [(hit.function, hit.cause) for hit in hits] == [("scaled", frames.Limit("recompile_limit", 2))]
