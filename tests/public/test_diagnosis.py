"""`explain()`, warnings and reports say what a real run does, and why."""

import random
import warnings
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.diagnosis import notices
from tests.attention import DEVICE, compiled, plain, rand, scores, sites

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("quick")]


class Attention(nn.Module):
    def forward(self, x):
        return plain(x, x, x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()

    def forward(self, x):
        return self.attn(x)


def tokens(grad=False):
    return rand(2, 2, 8, 16, grad=grad)


def blocks(*names):
    return nn.Sequential(OrderedDict((name, Block()) for name in names))


def outcomes(found):
    return {site.module: site.status for site in found}


def messages(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if issubclass(each.category, inductor_ext.InductorExtWarning)]


def over_queries(x):
    return scores(x, x).softmax(-2) @ x


def test_a_run_that_fuses_nothing_warns_once():
    fn = compiled(lambda x: over_queries(over_queries(x)))
    (message,) = messages(lambda: [fn(tokens()), fn(tokens()[:1]), notices.at_end()])
    assert "fused no attention" in message and "another axis" in message
    inductor_ext.reset()
    assert messages(lambda: compiled(lambda x: x + 1)(tokens())) == []
    assert ["fused nothing" in each for each in messages(notices.at_end)] == [True]


def test_an_exclude_pattern_that_matches_nothing_warns():
    fn = compiled(Block(), exclude="atn, attn, test_diagnosis.py:1")
    (at_once,) = messages(lambda: fn(tokens()))
    assert "'atn' matches no attention site. Did you mean 'attn'?" in at_once
    # Another graph could have had a site on that line.
    (at_end,) = messages(notices.at_end)
    assert "'test_diagnosis.py:1' matches no" in at_end


@torch._dynamo.config.patch(recompile_limit=1)
def test_a_pattern_for_a_function_that_torch_gives_up_gets_no_warning():
    def scaled(x, name):
        return x * len(name)

    pattern = f"test_diagnosis.py:{scaled.__code__.co_firstlineno}"
    for names, count in (("a", 1), ("ab", 0)):
        torch._dynamo.reset(), inductor_ext.reset()
        compiled(Block(), exclude=pattern)(tokens())
        function = compiled(scaled, fullgraph=False)
        for name in names:
            function(torch.ones(1), name)
        assert len(messages(notices.at_end)) == count


def test_layers_compiled_one_by_one_keep_their_names_and_share_graphs():
    model, x = blocks("first", "second", "third"), tokens()
    for block in model:
        block.compile(backend="inductor_ext", options={"inductor_ext.exclude": "second"})
    explained = inductor_ext.explain(model, x).sites
    assert messages(lambda: [model(x), model(x), model.first(x), notices.at_end()]) == []
    found = [(site.module, site.status, site.calls) for site in sites()]
    assert found == [("first.attn", "fused", 3), ("third.attn", "fused", 2), ("second.attn", "declined", 0)]
    assert outcomes(explained) == {"first.attn": "matched", "second.attn": "declined", "third.attn": "matched"}
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(Block.forward)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_keeps_its_name_when_a_checkpoint_runs_it_again(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(compiled(Block(), exclude="layers.1") for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

    Model().forward(tokens(grad=True)).sum().backward()
    assert {(site.module, site.status) for site in sites()} == {
        ("layers.0.attn", "fused"),
        ("layers.1.attn", "declined"),
    }


@pytest.mark.slow
def test_a_wrapper_inside_a_compiled_layer_is_no_part_of_its_name():
    model = nn.Sequential(*(compiled(checkpoint_wrapper(Block()), exclude="1.attn") for _ in range(2)))
    model(tokens())
    assert outcomes(sites()) == {"0.attn": "fused", "1.attn": "declined"}


def test_explain_leaves_the_model_its_inputs_and_the_generators_as_they_were():
    class Cache:
        def __init__(self):
            self.keys, self.recent, self.used, self.meter = [], deque([0]), {0}, SimpleNamespace(calls=0)
            self.total = numpy.zeros(1)

    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.steps = nn.BatchNorm2d(2), 0
            self.register_buffer("unset", torch.full((1,), torch.nan).expand(3))
            self.others = torch.eye(2).to_sparse(), torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)

        def forward(self, x, cache):
            self.steps += 1
            self.last = x.add_(random.uniform(1, 2))
            cache.keys.append(x), cache.recent.append(1), cache.used.add(1)
            cache.meter.calls += 1
            cache.total += 1
            return plain(x, x, self.norm(x) + torch.rand_like(x))

    model, x, cache = Restless().to(DEVICE), tokens() + 5, Cache()

    def state():
        return {name: each.clone() for name, each in model.state_dict().items()}, x.clone(), torch.get_rng_state()

    before, python_state = state(), random.getstate()
    report = inductor_ext.explain(lambda: model(x, cache))
    assert [site.status for site in report.sites] == ["matched"]
    torch.testing.assert_close(state(), before, atol=0, rtol=0, equal_nan=True)
    assert (model.steps, hasattr(model, "last"), cache.keys, random.getstate()) == (0, False, [], python_state)
    assert vars(cache) == vars(Cache())
    assert ("Assumes an NVIDIA H100" in str(report)) == (DEVICE == "cpu")


class Normed(Attention):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(2, device=DEVICE)

    def forward(self, x):
        return super().forward(self.norm(x))


GLOBAL_MODEL = Normed()


def through_a_helper(x):
    return in_a_comprehension(x)[0]


def in_a_comprehension(x):
    return [GLOBAL_MODEL(each) for each in (x,)]


def by_default(x, *, model=GLOBAL_MODEL):
    return model(x)


class Trainer:
    def step(self, x):
        return self.loss(x)

    def loss(self, x):
        return GLOBAL_MODEL(x)


@pytest.mark.parametrize("step", [through_a_helper, by_default, Trainer().step])
def test_explain_finds_the_model_however_a_step_gets_at_it(step):
    assert [site.status for site in inductor_ext.explain(step, tokens()).sites] == ["matched"]
    assert GLOBAL_MODEL.norm.num_batches_tracked == 0


def test_explain_puts_back_the_generators_that_a_step_holds():
    def draws(*generators):
        return [each.random() for each in generators]

    makers = random.Random, numpy.random.default_rng, numpy.random.RandomState
    generators = [make(1) for make in makers]
    inductor_ext.explain(draws, *generators)
    assert draws(*generators) == draws(*(make(1) for make in makers))


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x[:], lambda x: x.requires_grad_() * 1])
def test_explain_leaves_no_history_on_what_the_model_writes_to(make):
    position, total = torch.ones((), device=DEVICE, requires_grad=True), torch.zeros((), device=DEVICE)

    def step(x):
        x += position
        total.add_(position)
        return x.sum() + total

    x = make(torch.zeros(1, device=DEVICE))
    inductor_ext.explain(step, x)
    step(x).backward()
    assert position.grad == 2


def test_explain_warns_of_a_pattern_that_matches_nothing():
    (message,) = messages(lambda: inductor_ext.explain(compiled(blocks("a", "b"), exclude="b, A"), tokens()))
    assert "'A' matches no attention site. Did you mean 'a'?" in message


@pytest.mark.slow
def test_explain_undoes_a_whole_training_step():
    x = nn.Parameter(tokens())
    optimizer, before = torch.optim.SGD([x], 0.5, momentum=0.9), x.detach().clone()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        plain(x, x, x).sum().backward()
        optimizer.step(), scheduler.step()

    assert [site.status for site in inductor_ext.explain(step).sites] == ["matched"]
    assert torch.equal(x, before) and x.grad is None and not optimizer.state
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.5)


@pytest.mark.slow
def test_explain_follows_a_compiled_model_and_does_not_make_it_compile_again():
    model, x = compiled(blocks("a", "b"), exclude="b"), tokens()
    model(x)
    assert outcomes(inductor_ext.explain(model, x).sites) == {"a.attn": "matched", "b.attn": "declined"}
    trainer = SimpleNamespace(model=model)

    def helper():
        return trainer.model(x)

    for step, *args in ([lambda: model(x).sum()], [lambda given: given(x).sum(), model], [lambda: helper().sum()]):
        assert outcomes(inductor_ext.explain(step, *args).sites) == {"a.attn": "matched", "b.attn": "declined"}
    with torch.compiler.set_stance("fail_on_recompile"):
        model(x)
    assert [(site.status, site.calls) for site in sites()] == [("fused", 2), ("declined", 0)]


@pytest.mark.slow
@torch._dynamo.config.patch(recompile_limit=3)
def test_explain_promises_no_layer_past_the_recompile_limit():
    class Layer(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def forward(self, x):
            torch._dynamo.graph_break()
            return x if self.name == "skipped" else plain(x, x, x)

    model, x = nn.Sequential(*map(Layer, "abcde")), tokens()
    before = inductor_ext.explain(model, x).sites
    compiled(model, fullgraph=False)(x)
    assert outcomes(sites()) == dict.fromkeys("012", "fused")
    for explained in (before, inductor_ext.explain(model, x).sites):
        assert outcomes(explained) == dict.fromkeys("012", "matched") | {"": "declined"}
        assert "`forward` at its recompile_limit of 3" in explained[-1].reason
    with torch._dynamo.config.patch(recompile_limit=5):  # as the advice says
        assert outcomes(inductor_ext.explain(model, x).sites) == dict.fromkeys("01234", "matched")
