"""Plans as data: which calls one serves, how it prints, and what a card would be handed."""

import random
from types import SimpleNamespace

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.ir import param
from inductor_ext.ir.expr import index
from inductor_ext.lowerings import executor
from inductor_ext.lowerings.autotune import tuner
from inductor_ext.lowerings.autotune.tuner import Tuner
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.sizes import Conditions, Size, ceil_div, evaluator, fixed, hint, is_multiple, smallest
from tests.lowerings.harness import BF16, CARDS, Driver, Site, check, fused, op, saved_of, to_float
from tests.lowerings.variants import VARIANTS

pytestmark = pytest.mark.core


def test_a_size_records_what_is_asked_of_it():
    asked = Conditions()
    length = Size("N", 100, asked)
    tiles = smallest(ceil_div(length, 64) * 3, 132)
    assert hint(tiles) == 6 and not asked.preconditions
    assert length % 64 != 0 and fixed(length // 64) == 1
    assert is_multiple(length, 4) and not is_multiple(length, 8)
    assert list(asked.preconditions) == ["N % 64 != 0", "N // 64 == 1", "N % 4 == 0"]
    assert list(asked.preferences) == ["N % 8 != 0"]
    assert evaluator(repr(tiles))({"N": 129}) == 9


@pytest.mark.parametrize("seed", range(20))
def test_a_sizes_text_means_its_value(seed):
    chance, values = random.Random(seed), {"A": 37, "B": 5}
    terms = [*(Size(name, value, Conditions()) for name, value in values.items()), 1, 2, 7]
    for _ in range(30):
        a, b = chance.choice(terms), chance.choice(terms)
        terms.append(chance.choice([a + b, a - b, a * b, -a, *([a // b, a % b] if hint(b) else [])]))
    assert [evaluator(repr(term))(values) for term in terms] == [hint(term) for term in terms]


def test_two_buffers_cannot_share_a_name():
    with pytest.raises(ValueError, match="one name"):
        LaunchPlan(buffers=(Buffer("X", (1,)),)) + LaunchPlan(buffers=(Buffer("X", (2,)),))


@pytest.fixture
def launches(monkeypatch):
    """Stands in for the compiler and the card. Lists each launch's kernel, grid and arguments."""
    made = []

    def binary_of(launch, device):
        parameters = [each for each in map(compiler._parameter, launch.arguments) if each.constant is None]
        return compiler.Binary(None, (launch.kernel, parameters))

    def bound_launch(kernel, grid, tiled, pointers, integers):
        def start(tensors, addresses):
            maps = [(addresses[each.place[0]] + each.place[1], each.shape, each.strides) for each in tiled]
            made.append((kernel, grid, [*maps, *(addresses[base] + offset for base, offset in pointers), *integers]))

        return SimpleNamespace(start=start)

    monkeypatch.setattr(executor, "binary_of", binary_of)
    monkeypatch.setattr(executor, "BoundLaunch", bound_launch)
    return made


def planned(site, direction):
    problem = site.problem(direction, CARDS[90], backend="hopper")
    return executor.CompiledPlan(lower(problem, Tuner(), trial=None).plan, problem.device)


def test_a_card_is_handed_descriptors_then_addresses_then_integers(launches):
    site = Site.random("cpu", batch=(2, 3), queries=200, width=64, dtype=BF16).frozen()
    named = site.inputs() | site.outputs()
    call, tensors = site.call(named)
    bound = executor.BoundPlan(planned(site, "forward"), call, len(tensors))
    bound(tensors)
    (kernel, parameters), grid, arguments = launches[0]
    given = dict(zip((each.name for each in parameters), arguments, strict=True))
    assert (kernel.name, grid, given["NK"]) == ("hopper_forward", 12, 200)
    assert given["K0"] == (named["K"].data_ptr(), (2, 3, 200, 64), named["K"].stride())
    assert given["MAX"] == bound.views["MAX"].of(tensors).data_ptr() != given["SUM"]


def test_every_backends_choices_are_launched_for_timing(launches, monkeypatch):
    def measure(runs, device):
        for name, run in runs.items():
            launches.clear()
            run()
            timed[name] = [kernel.name for (kernel, _), *_ in launches]
        return {name: 1.0 + len(timed[name]) for name in runs}

    timed, site = {}, Site.random("cpu", batch=(4, 8), queries=1024, width=64, dtype=BF16)
    monkeypatch.setattr(tuner, "can_time", lambda problem: True)
    monkeypatch.setattr(tuner, "measure", measure)
    trial = tuner.Trial(*site.call(site.inputs() | saved_of(site.outputs()) | site.gradients()))
    lowering = lower(site.problem("backward", CARDS[90]), Tuner(), trial)
    assert timed.pop("hopper 128x128")[1:] == ["hopper_backward", "hopper_postprocess", "attention_backward_fixup"]
    assert timed == {lowering.kernel: ["attention_backward_dq", "attention_backward_dkdv"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "padding_dropout", "learned_bias", "sinks"])
def test_a_plan_that_serves_another_length_launches_what_a_new_one_would(launches, name):
    def launched(compiled, call, tensors):
        launches.clear()
        executor.BoundPlan(compiled, call, len(tensors))([*tensors])
        # Not the addresses, since each run has a new workspace.
        return [
            (kernel, grid, [x for x, each in zip(rest, kernel[1], strict=True) if each.type in ("i32", "i64")])
            for kernel, grid, rest in launches
        ]

    first, *others = (
        VARIANTS[name](Site.random("cpu", batch=(4, 4), queries=length, width=64, dtype=BF16))
        for length in (1096, 1104, 1144, 1152, 2056)
    )
    compiled, served = planned(first, "forward"), []
    for site in others:
        call, tensors = site.call(site.inputs(classified=False) | site.outputs())
        served.append(compiled.serves(call))
        if served[-1]:
            assert launched(compiled, call, tensors) == launched(planned(site, "forward"), call, tensors)
    assert served == [True, True, False, False]  # whole tiles, and another bucket


@pytest.mark.parametrize("name", ["causal", "bias_under_padding", "sinks"])
def test_one_plan_is_right_at_other_lengths(device, name):
    driver, plans = Driver(), []
    for queries, keys in [(35, 67), (45, 99), (63, 125)]:
        check(VARIANTS[name](Site.random(device, batch=(1, 2), queries=queries, keys=keys)), driver=driver)
        plans.append([id(lowering) for lowering in driver.latest.values()])
    assert plans[0] == plans[1] == plans[2]


def test_sites_with_one_mask_and_other_parameters(device):
    first, second = (Site.random(device, queries=20).frozen() for _ in range(2))
    first.score, first.params = op.add(first.score, to_float(index(param(0)))), (3,)
    for site in (first, second):
        check(VARIANTS["padding"](site))


def test_in_deterministic_mode_earlier_calls_change_no_bit(device):
    earlier, site = (Site.random(device, batch=(1,), queries=1, keys=keys).frozen() for keys in (520, 1000))
    lowerings.clear_caches()
    alone = fused(site, deterministic=True)["out"]
    lowerings.clear_caches()
    fused(earlier, deterministic=True)
    assert torch.equal(fused(site, deterministic=True)["out"], alone)


def test_a_tiny_calls_plan_does_not_serve_a_larger_one(launches):
    tiny, large = (Site.random("cpu", batch=(4, 8), queries=n, width=64, dtype=BF16).frozen() for n in (520, 1000))
    problem = tiny.problem("forward", CARDS[90])
    compiled = executor.CompiledPlan(lower(problem, Tuner(), trial=None).plan, problem.device)
    assert [compiled.serves(site.call(site.inputs() | site.outputs())[0]) for site in (tiny, large)] == [True, False]
