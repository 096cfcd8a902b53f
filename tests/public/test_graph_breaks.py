"""Attention that a graph break splits, or leaves uncompiled, is reported with the break as its cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_ext
from tests.attention import DEVICE, compiled, rand, scores, statuses

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("quick")]


def tokens():
    return rand(2, 2, 8, 16)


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
    assert f"a graph break at tests/public/test_graph_breaks.py:{log.__code__.co_firstlineno + 2} splits" in site.reason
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


def softmax_after_a_break(logits):
    log(True)
    return logits.softmax(-1)


@pytest.mark.parametrize("shape", [(2, 8, 16), (2, 2, 8, 16)])
def test_a_break_in_a_helper_for_the_softmax_is_named(shape):
    def attend(x):
        return softmax_after_a_break(x @ x.mT) @ x

    (site,) = inductor_ext.explain(attend, rand(*shape)).sites
    assert (site.status, site.code, site.stopped_code) == ("declined", "return logits.softmax(-1)", 'print(end="")')


def test_such_a_helper_for_a_models_logits_is_not_reported():
    def predict(x):
        return softmax_after_a_break(x + 1) + 1

    assert not inductor_ext.explain(predict, rand(2, 8, 16)).sites


class WithHelpers(nn.Module):
    def logits(self, x):
        return x @ x.mT

    def attend(self, x):
        return (x @ x.mT).softmax(-1) @ x

    def forward(self, x):
        for _ in range(2):
            print(end="")
            x = self.logits(x).softmax(-1) @ x
        return x

    def sample(self, x):
        for _ in range(2):
            print(end="")
            chances = self.attend(x).softmax(-1)
        return chances


def test_a_helpers_product_counts_for_a_function_that_torch_gives_up_unless_it_has_its_own_attention():
    (site,) = inductor_ext.explain(WithHelpers(), tokens()).sites
    assert (site.kind, site.stopped_code) == ("uncompiled", 'print(end="")')
    assert [site.status for site in inductor_ext.explain(WithHelpers().sample, tokens()).sites] == ["matched"]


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
