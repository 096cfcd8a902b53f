"""Blocks whose weights underflow are skipped, and no others."""

import math

import pytest
import torch

from inductor_ext.ir import KEY, QUERY, batch_axis
from inductor_ext.ir.expr import index
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.pruning import plans
from tests.lowerings.harness import BF16, CARDS, FP32, Driver, Site, check, fused, op, to_float
from tests.lowerings.variants import VARIANTS, add_mask, grid, keep_only

HEAD, ROW, COL = index(batch_axis(1)), index(QUERY), index(KEY)


@pytest.fixture(autouse=True)
def prunes_when_it_may(monkeypatch, pick_only):
    monkeypatch.setattr(plans, "SHORTEST", 200)
    pick_only("pruned")


def slopes(site):
    return site.read(torch.tensor([1.0, 0.01], device=site.query.device), HEAD)


def causal_alibi(site):
    site.score = op.add(site.score, op.mul(slopes(site), to_float(index(KEY - QUERY))))
    keep_only(site, op.le(COL, ROW))


def two_sided_and_capped(site):
    capped = op.mul(op.tanh(op.div(site.score, 30.0)), 30.0)
    site.score = op.sub(capped, op.mul(slopes(site), to_float(op.abs(index(QUERY - KEY)))))


def stored_as_in_bloom(site):
    rows, keys = grid(site)
    site.score = op.add(site.score, site.read(torch.stack([keys * 1.0, keys * 0.01]), HEAD, COL))
    add_mask(site, keys <= rows, ROW, COL)


def forgetting_gates(site):
    """Learned sums of log-gates."""
    rates = torch.tensor([[2.0], [0.02]], device=site.query.device)
    sums = (torch.rand(2, site.lengths[1], device=rates.device) * -rates).cumsum(-1)
    own, other = site.read(sums, HEAD, ROW), site.read(sums.clone().requires_grad_(), HEAD, COL)
    site.score = op.add(site.score, op.sub(own, other))
    keep_only(site, op.le(COL, ROW))


FORMS = [causal_alibi, two_sided_and_capped, stored_as_in_bloom, forgetting_gates]


def site_of(form, device, **sizes):
    form(site := Site.random(device, **{"queries": 620, **sizes}))
    return site


def states(site):
    """By head."""
    problem, (call, tensors) = site.problem("forward"), site.call(site.inputs() | site.outputs())
    bound = BoundPlan(CompiledPlan(plans.plan_pruning(problem), problem.device), call, len(tensors))
    bound(tensors)
    pruned = bound.views["PRUNED"].of(tensors).flatten()
    return layout.parts_of(pruned, problem.analysis.pruned.mask, *site.lengths).states


def blocks_with_weight(site):
    names = positions(site.batch, *(torch.arange(n, device=site.query.device) for n in site.lengths), site.params)
    names["score"] = site.query.detach() @ site.key.detach().mT
    weights = evaluate(site.score, names, site.aux, site.query.device, FP32).softmax(-1)[0]
    return torch.nn.functional.max_pool2d(weights, 128, ceil_mode=True) > 0


@pytest.mark.parametrize("form", FORMS)
def test_a_steep_head_loses_far_blocks_and_keeps_all_that_have_weight(device, form):
    site = site_of(form, device)
    found = states(site)
    assert (found[blocks_with_weight(site)] > layout.EMPTY).all()
    assert found[0, 4, 0] == layout.EMPTY and found[1, 4, 0] == layout.FULL


@pytest.mark.parametrize("form", [FORMS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in FORMS[1:])])
def test_outputs_and_gradients(device, form):
    driver = Driver(only=None)
    check(site_of(form, device, dtype=BF16, width=64, kv_batch=(1, 1)), driver=driver)
    assert all(name.endswith("pruned") for name in driver.chosen().values())


def test_a_key_that_outweighs_the_bias_keeps_its_blocks(device):
    site = site_of(causal_alibi, device).frozen()
    site.key[0, 0, 5] = site.query[0, 0, 600] * 400
    assert blocks_with_weight(site)[0, 4, 0] and states(site)[0, 4, 0] == layout.FULL


@pytest.mark.parametrize(("spoilt", "number"), [("key", math.inf), ("value", math.nan), ("t0", math.nan)])
@pytest.mark.parametrize("reads_masked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_what_is_not_finite_reaches_far_rows(device, spoilt, number, reads_masked):
    site = site_of(stored_as_in_bloom, device).frozen()
    site.options["reads_masked"] = reads_masked
    site.tensors[spoilt][(0, 0, 5, 0) if spoilt != "t0" else (0, 5)] = number
    out = fused(site)["out"]
    assert out[0, 0, 520:].isnan().any() and out[0, 1].isfinite().all()


def test_a_logarithm_that_leaves_its_domain_in_a_far_block(device):
    site = site_of(two_sided_and_capped, device).frozen()
    site.score = op.add(site.score, op.log(op.sub(600.0, to_float(index(QUERY - KEY)))))
    assert check(site)["out"][0, 0].isnan().any(-1).sum() == 19


@pytest.mark.parametrize(
    ("name", "queries", "pays"),
    [("alibi", 2048, True), ("alibi", 150, False), ("causal", 2048, False), ("learned_bias", 2048, False)],
)
def test_it_is_tried_only_for_long_sites_with_a_bias_that_has_a_range(name, queries, pays):
    site = VARIANTS[name](Site.random("meta", queries=queries, width=64, dtype=BF16))
    assert plans.may_pay(site.problem("forward", CARDS[90])) == pays
