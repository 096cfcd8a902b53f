"""Lengths that vary run on the plans of the first ones, and so wait for no build."""

import random
import time
from concurrent.futures import Future

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.lowerings import executor, kernels
from inductor_ext.lowerings.analysis import support
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.sizes import evaluator
from inductor_ext.runtime import registry
from inductor_ext.runtime.guarding.fallback import Tier
from tests.attention import assert_agrees, assert_fused, compiled, evaluate, plain, qkv, sites
from tests.golden.lowered import FirstChoice
from tests.lowerings.harness import BF16, CARDS, Driver, Site, check, saved_of, use_tiles
from tests.lowerings.variants import VARIANTS


@pytest.fixture(autouse=True)
def no_plans():
    lowerings.clear_caches()


def are_borrowed(lowered):
    return [each.borrowed_until is not None for each in lowered.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("padding_dropout", 72), ("causal", 128), ("bias_under_padding", 256)])
def test_after_three_lengths_a_hopper_card_builds_nothing(monkeypatch, name, width):
    built = set()

    def binary_of(launch, device):
        built.add((launch.kernel, *map(compiler._parameter, launch.arguments)))
        return compiler.Binary(None)

    monkeypatch.setattr(executor, "binary_of", binary_of)
    monkeypatch.setattr(kernels, "device_of", lambda device: CARDS[90])
    monkeypatch.setattr(kernels, "BoundPlan", lambda *arguments: None)
    monkeypatch.setattr(Site, "cotangents", lambda site: (site.outputs()["OUT"], None))
    chance = random.Random(0)
    for step in range(100):
        length = chance.randint(64, 1024)
        site = VARIANTS[name](Site.random("meta", batch=(16, 12), queries=length, width=width, dtype=BF16))
        inputs, outputs = site.inputs(classified=False), site.outputs()
        for direction, named in (("forward", outputs), ("backward", saved_of(outputs) | site.gradients())):
            own = lowerings.Kernels(site.describe(), lowerings.Options())
            own.bind(direction, *site.call(inputs | named), may_borrow=step >= 2)
        if step == 2:
            first = set(built)
    assert built == first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["offset_window", "left_padding", "bias_under_padding"])
def test_a_borrowed_plan_is_right_at_even_and_short_lengths(device, monkeypatch, name):
    use_tiles(monkeypatch, 128, 64)
    driver = Driver(may_borrow=True)
    for step, length in enumerate((131, 256, 40)):
        check(VARIANTS[name](Site.random(device, batch=(2, 2), queries=length)), driver=driver)
        assert are_borrowed(driver.latest) == [step > 0] * 2


def test_a_tile_of_all_keys_is_not_lent_to_more_keys(device):
    driver = Driver(only="short", may_borrow=True)
    for queries, keys, is_borrowed in ((20, 20, False), (24, 40, False), (40, 24, False), (33, 9, True)):
        check(Site.random(device, batch=(2,), queries=queries, keys=keys, dtype=BF16).frozen(), driver=driver)
        assert are_borrowed(driver.latest) == [is_borrowed]


def test_a_site_borrows_from_its_third_length_on_and_gets_its_own_plan_in_time(quick, monkeypatch):
    function = compiled(plain, dynamic=True, kernel="template")

    def borrows_at(length):
        args = qkv(1, 2, length, 16, grad=False)
        assert_agrees(evaluate(function, args), evaluate(plain, args), evaluate(plain, args, wide=True))
        return are_borrowed(registry.fused(sites()[0].id)._launcher.latest) == [True]

    assert [borrows_at(length) for length in (70, 140, 40, 40)] == [False, False, True, True]
    assert sorted(check.step for check in sites()[0].history) == [1, 2, 3]  # each shape bucket is still checked
    later = time.monotonic() + kernels.SECONDS_BETWEEN_PLANS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert not borrows_at(40)
    assert_fused()


@pytest.fixture
def build(monkeypatch):
    """Stands for all builds in the background, until it is given its result."""
    pending = Future()
    for module in (compiler, builder):
        monkeypatch.setattr(module, "can_build_ahead", lambda device: True)
        monkeypatch.setattr(module, "build_ahead", lambda plans, device: [] if pending.done() else [pending])
    return pending


def test_a_plan_serves_far_larger_calls_while_their_own_is_built(device, build):
    driver = Driver(may_borrow=True)
    for batch, length, is_borrowed in ((2, 35, False), (5, 110, True), (5, 111, False)):
        site = VARIANTS["left_padding"](Site.random(device, batch=(batch, 1), queries=length))
        check(site, driver=driver)
        assert are_borrowed(driver.latest) == [is_borrowed] * 2
        if is_borrowed:
            build.set_result(None)


@pytest.mark.parametrize(("length", "is_within_limits"), [(512, True), (1024, False)])
def test_a_tiny_calls_plan_is_borrowed_a_little_past_tiny_sizes(length, is_within_limits):
    tiny, larger = (
        VARIANTS["padding"](Site.random("meta", (8, 8), each, width=64, dtype=BF16)).problem("forward", CARDS[90])
        for each in (500, length)
    )
    plan, values = lower(tiny, FirstChoice(), trial=None).plan, larger._call.values
    assert tiny.is_tiny and not larger.is_tiny and not evaluator(" and ".join(plan.preferences))(values)
    assert evaluator(" and ".join(plan.limits + plan.preconditions))(values) == is_within_limits


def test_a_classifier_is_borrowed_while_the_next_is_built(device, build):
    def classifier_at(length):
        site = VARIANTS["padding"](Site.random(device, batch=(2, 1), queries=length))
        call, tensors = site.call({"T0": site.aux[0], "BLOCK_MASK": site.block_mask(classified=False)})
        return lowerings.bind_block_mask(lowerings.mask_of(site.describe()), call, tensors, True)[0].compiled

    first = classifier_at(35)
    assert classifier_at(700) is first
    build.set_result(None)
    assert classifier_at(700) is not first


def test_equal_layers_share_the_check_of_a_further_length(quick):
    def layers(q, k, v):
        return torch.stack([plain(q.cumsum(dim), k, v) for dim in (1, 2, 3)])

    function = compiled(layers, dynamic=True, kernel="template")
    for length in (20, 40, 70):
        evaluate(function, qkv(1, 2, length, 16))
    assert_fused(3)
    for tensor in ("output", "grad_query"):
        steps = [check.step for site in sites() for check in site.history if check.tensor == tensor]
        assert sorted(steps) == [1, 1, 1, 2, 3]


def test_a_site_that_falls_back_runs_none_of_its_earlier_passes(quick, monkeypatch):
    monkeypatch.setattr(support, "interpreting", lambda: False)
    function, operands = compiled(plain, dynamic=True), [qkv(2, 3, n, 16, dtype=BF16, grad=False) for n in (40, 50, 60)]
    for args in operands:
        function(*(each.cpu() for each in args))
    runner = registry.fused(sites()[0].id)
    earlier = runner._launcher
    runner._enter(Tier.FP32_LIBRARY)
    for args in operands:
        function(*(each.cpu() for each in args))
        assert runner._launcher.kernel == f"{earlier.kernel}, float32"
