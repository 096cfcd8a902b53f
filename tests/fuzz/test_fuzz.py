"""A seeded slice of the fuzzer, and that it notices planted faults."""

import json
import multiprocessing
import os
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from inductor_ext.lowerings.backends.portable import forward
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from inductor_ext.runtime.launcher import Launcher
from tests.attention import DEVICE
from tests.faults import WRONG_SCALE
from tests.fuzz import sites
from tests.fuzz.__main__ import main
from tests.fuzz.outcome import Failure, Options, Outcome, reproducer
from tests.fuzz.run import run_site, shrunk
from tests.fuzz.verdict import Case
from tests.guard.conftest import plant  # noqa: F401

# Sites in bfloat16 with few blocks.
CAUSAL, TINY, TRAINED_FLEX = 16, 58, 22
SLICE = {
    CAUSAL: "plain huge_values masked_nan_key masked_nan_value",
    TRAINED_FLEX: "offsets outlier one_hot_gradient",
    34: "outlier huge_logits",  # a learned factor after the softmax
    40: "x5 infinite_value minus_infinite_key huge_values",  # float32, with sinks and an assignment to a slice
    56: "left_out_nan low_logits",
    64: "plain",  # dropout, with gradients
    68: "tiny_values masked_nan_value",  # `varlen_attn` with one query
    80: "low_logits masked_nan_key",  # returned weights
    111: "plain",  # the operator behind `causal_lower_right`
    118: "masked_nan_key",  # jagged tensors, with gradients
    129: "x5",  # entropy, with gradients
    193: "masked_nan_value",  # `nan_to_num`, in an exported graph
}


def small(ranges="plain", repeats=1):
    return Options("small", ranges.split(), repeats=repeats)


def problems(outcome):
    return " ".join(failure.problem for failure in outcome.failures)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SLICE)
def test_slice(seed):
    outcome = run_site(seed, small(SLICE[seed]))
    assert not outcome.failures, reproducer(outcome)
    assert outcome.inputs == len(SLICE[seed].split()), "a seed no longer means the site that its ranges were picked for"


def test_a_nan_in_a_wholly_masked_head_stays_out_of_the_gradients():
    outcome = run_site(2007, Options("large", ["masked_nan_value"], shape=0, choice=1, repeats=1))
    assert outcome.calls and not outcome.failures, reproducer(outcome)


def test_a_wrong_scale_is_found_and_its_site_shrunk(plant):  # noqa: F811
    plant(*WRONG_SCALE)
    outcome = shrunk(run_site(TINY, small()), small(), lambda outcome: None)
    assert "out: " in problems(outcome) and not outcome.parts
    assert f"--only {TINY} --sizes small --drop query_mod,key_mod,mask,dropout --shape 0 --ranges plain" in reproducer(
        outcome
    )


def test_a_gradient_that_is_a_little_off(monkeypatch):
    def scaled(*args):
        (first, *others), used = backward(*args)
        return [first * 1.05, *others], used

    backward = Launcher.backward
    monkeypatch.setattr(Launcher, "backward", scaled)
    assert problems(run_site(TRAINED_FLEX, small())).startswith("dq: ")


def add_last_choice(monkeypatch, fault):
    """It follows the first one's kernel with `fault` of the output."""

    def choices(problem, fallbacks=False):
        first, *_ = original(problem, fallbacks)
        spoil = LaunchPlan((AtenCall(fault, {"out": "OUT"}),))
        return [first, replace(first, name="triton faulty", make_plan=lambda: first.plan + spoil)]

    original = forward.choices
    monkeypatch.setattr(forward, "choices", choices)
    monkeypatch.setattr("inductor_ext.lowerings.pipeline.backends", list)


def test_a_kernel_that_is_not_the_first_choice(monkeypatch):
    add_last_choice(monkeypatch, lambda out: out[..., -1, -1].add_(1))
    (failure,) = run_site(TINY, small()).failures
    assert (failure.choice, failure.kernels) == (1, {"forward": "triton faulty"})


def test_a_last_bit_that_changes_between_calls(monkeypatch):
    flips = iter([0, 0, 1])
    add_last_choice(monkeypatch, lambda out: out.view(torch.int16)[..., 0, 0].add_(next(flips)))
    outcome = run_site(TINY, small(repeats=3))
    assert problems(outcome) == "out: differs from the first call; within tolerance"


def case_of(seed, name, **sizes):
    site = sites.draw(seed, large=False)
    return Case(site, replace(site.shapes[0], **sizes), name, DEVICE, None)


def test_an_infinity_is_neither_nan_nor_finite():
    case = case_of(CAUSAL, "infinite_value")
    out = case.eager["out"]
    assert not case.judge({"out": out})
    for stand_in in (torch.nan, 1.0):
        assert "non-finite" in case.judge({"out": out.masked_fill(out.isinf(), stand_in)})["out"]


@pytest.mark.parametrize(("queries", "may_skip"), [(32, True), (33, False)])
def test_only_few_queries_may_skip_a_masked_nan(queries, may_skip):
    case = case_of(CAUSAL, "masked_nan_value", queries=queries)
    skipping = case.functions["attend"](**{name: x.nan_to_num(0.0, 0.0) for name, x in case.tensors.items()})[0]
    assert bool(case.judge({"out": skipping})) != may_skip
    assert case.judge({"out": skipping + 1})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_crash_or_hang_are_reported_and_replaced(monkeypatch, capsys, tmp_path):
    def misbehave(seed, options, progress):
        progress(Outcome(seed, doing=Failure(range="x5", choice=2)))
        return os._exit(9) if seed == 1 else time.sleep(60) if seed == 2 else Outcome(seed, calls=1)

    forking = multiprocessing.get_context("fork")  # so that workers get these patches
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setattr("tests.fuzz.run.run_site", misbehave)
    monkeypatch.setattr("tests.fuzz.run.is_usable", lambda: True)
    found = tmp_path / "found.json"
    with mock.patch.dict(os.environ):
        assert main(["--only", "1,2,3", "--jobs", "1", "--timeout", "2", "--json", str(found)]) == 1
    assert [len(outcome["failures"]) for outcome in json.loads(found.read_text())] == [1, 1, 0]
    printed = capsys.readouterr().out
    for part in ("exit code 9", "no answer for 2 s", "--only 2 --shape 0 --ranges x5 --choice 2", "2 sites failed"):
        assert part in printed
