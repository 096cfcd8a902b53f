"""`explain()`, warnings and reports say what a real run does, and why."""

import random
import warnings
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.diagnosis import notices
from tests.attention import DEVICE, compiled, plain, rand, scores, sites, statuses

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


def log(broken):
    if broken:
        print(end="")


def after_softmax(x, broken):
    weights = scores(x, x).softmax(-1)
    log(broken)
    return weights @ x


def before_softmax(x, broken):
    logits = scores(x, x)
    log(broken)
    return logits.softmax(-1) @ x


def on_both_sides(x, broken):
    logits = scores(x, x)
    log(broken)
    weights = (logits + 1).softmax(-1)
    log(broken)
    return weights @ x


def weights_of(x, broken):
    log(broken)
    return scores(x, x).softmax(-1)


def in_callee(x, broken):
    return weights_of(x, broken) @ x


def in_loop(x, broken):
    for _ in range(1):
        x = weights_of(x, False) @ x
        log(broken)
    return x


OTHER_BREAKS = (before_softmax, on_both_sides, in_callee, in_loop)


@pytest.mark.parametrize("fn", [after_softmax, *(pytest.param(fn, marks=pytest.mark.slow) for fn in OTHER_BREAKS)])
def test_a_graph_break_that_splits_an_attention_is_named(fn):
    (site,) = inductor_ext.explain(fn, tokens(), True).sites
    assert site.status == "declined" and site.stopped_code == 'print(end="")'
    assert f"a graph break at tests/public/test_diagnosis.py:{log.__code__.co_firstlineno + 2} splits" in site.reason
    compiled(fn, fullgraph=False)(tokens(), False)
    assert statuses() == ["fused"]


def test_scores_of_three_dimensions_between_two_breaks_are_told_from_a_models_logits():
    def attend(x):
        logits = torch.bmm(x, x.mT)
        log(True)
        weights = logits.softmax(-1)
        log(True)
        return torch.bmm(weights, x)

    def predict(x):
        logits = x + 1
        log(True)
        chances = logits.softmax(-1)
        log(True)
        return chances + 1

    x = torch.randn(2, 8, 16, device=DEVICE)
    assert [site.status for site in inductor_ext.explain(attend, x).sites] == ["declined"]
    assert not inductor_ext.explain(predict, x).sites


class WithSoftmaxLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Softmax(-1)

    def forward(self, x):
        for _ in range(2):
            logits = torch.matmul(x, x.mT)
            print(end="")
            x = torch.matmul(self.attend(logits), x)
        return x


def test_a_softmax_layer_in_a_function_that_torch_gives_up_is_reported_and_can_be_excluded():
    (site,) = inductor_ext.explain(WithSoftmaxLayer(), tokens()).sites
    assert (site.kind, site.excluded) == ("uncompiled", False) and "self.attend" in site.code
    model = compiled(WithSoftmaxLayer(), fullgraph=False, exclude=site.source.rpartition("/")[2])
    assert [site.excluded for site in inductor_ext.explain(model, tokens()).sites] == [True]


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


def test_attention_in_a_function_that_torch_gives_up_is_reported():
    def chunked(x):
        for _ in range(2):
            weights = (x @ x.mT).softmax(-1)
            print(end="")
            x = weights @ x
        return x

    def sampled(x):
        x = (x @ x.mT).softmax(-1) @ x
        print(end="")
        for _ in range(2):
            print(end="")
            x = x.softmax(-1)
        return x

    (site,) = inductor_ext.explain(chunked, tokens()).sites
    assert (site.status, site.stopped_code) == ("declined", 'print(end="")') and "softmax" in site.code
    assert "makes torch run all of `chunked` uncompiled" in site.reason
    assert [site.status for site in inductor_ext.explain(sampled, tokens()).sites] == ["matched"]


global_alias = F.scaled_dot_product_attention


def by_global_alias(x):
    for _ in range(2):
        print(end="")
        x = global_alias(x, x, x)
    return x


def by_argument(x, attend=F.scaled_dot_product_attention):
    for _ in range(2):
        print(end="")
        x = attend(x, x, x)
    return x


def by_local_alias(x):
    attend = F.scaled_dot_product_attention
    for _ in range(2):
        print(end="")
        x = attend(x, x, x)
    return x


class ByAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = F.scaled_dot_product_attention

    def forward(self, x):
        for _ in range(2):
            print(end="")
            x = self.attend(x, x, x)
        return x


@pytest.mark.parametrize("fn", [by_global_alias, by_argument, by_local_alias, ByAttribute()])
def test_sdpa_under_another_name_in_a_function_that_torch_gives_up_is_reported(fn):
    (site,) = inductor_ext.explain(fn, tokens()).sites
    assert (site.status, site.kind, site.stopped_code) == ("declined", "uncompiled", 'print(end="")')


def test_another_function_under_that_name_is_not_reported():
    assert not inductor_ext.explain(by_argument, tokens(), torch.addcmul).sites


@pytest.mark.parametrize("is_compiled_itself", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchs_own_layers_that_run_uncompiled_are_reported(is_compiled_itself):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True, device=DEVICE), 1)
    x, mask = rand(1, 16, 16), nn.Transformer.generate_square_subsequent_mask(16, DEVICE)

    def encode(x, **hint):
        return encoder(x, mask, **hint)

    fn, args = (encoder, (x, mask)) if is_compiled_itself else (encode, (x,))
    for _ in range(2):
        (site,) = inductor_ext.explain(fn, *args).sites
        assert site.status == "declined" and "`is_causal`" in site.advice and site.source.startswith(__file__)
    compiled(fn, fullgraph=False)(*args, is_causal=True)
    assert statuses() == ["fused"]


@pytest.mark.slow
def test_torchs_own_layer_in_a_loop_with_a_break_is_reported():
    attention = nn.MultiheadAttention(16, 1, batch_first=True, device=DEVICE)

    def twice(x):
        for _ in range(2):
            x = attention(x, x, x)[0]
            print(end="")
        return x

    (site,) = inductor_ext.explain(twice, rand(1, 16, 16)).sites
    assert (site.status, site.code, site.stopped_code) == ("declined", "x = attention(x, x, x)[0]", 'print(end="")')


@pytest.mark.slow
def test_an_earlier_break_is_not_blamed_for_weights_that_the_user_returns():
    (site,) = inductor_ext.explain(weights_of, tokens(), True).sites
    assert "leave the compiled graph" in site.reason
