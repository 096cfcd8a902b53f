"""Under a mask on the keys alone, the live keys are moved into few blocks, and every result stays in its place."""

import math

import pytest
import torch

from inductor_ext.ir import PROB
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.compaction import plans
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.plan import LaunchPlan
from tests.lowerings.harness import B0, B1, BF16, CARDS, COL, FP32, Driver, Site, check, op, plain, saved_of
from tests.lowerings.variants import VARIANTS, add_mask, keep_only

KEYS = 400


@pytest.fixture
def compacts_when_it_may(monkeypatch, pick_only):
    monkeypatch.setattr(plans, "SHORTEST", 40)
    pick_only("compacted")


def scattered(site):
    """About 40% and 20% of the keys, for the first two sequences."""
    shares = torch.tensor([[0.4], [0.2]], device=site.query.device)
    return torch.rand(2, site.lengths[1], device=shares.device) < shares


def boolean(site):
    keep_only(site, site.read(scattered(site), B0, COL))


def added(site):
    add_mask(site, scattered(site), B0, COL)


def with_biases_and_weights(site):
    """Some live keys have a bias in the mask, and all a factor after the softmax. The mask is stored by columns."""
    added(site)
    site.aux[0] = (site.aux[0] + (torch.rand_like(site.aux[0]) < 0.1)).T.contiguous().T
    site.options["prob_mod"] = op.mul(PROB, site.read(torch.rand_like(site.aux[0]), B0, COL))


def shared_by_the_batch(site):
    keep_only(site, site.read(scattered(site)[0], COL))


def site_of(form, device, keys=KEYS, **options):
    form(site := Site.random(device, (2, 2), 40, keys, kv_batch=(2, 1), value_width=24, **options))
    return site


def test_the_live_keys_come_first_in_their_order(device):
    site = site_of(boolean, device, keys=1300).frozen()
    problem, (call, tensors) = site.problem("forward"), site.call(site.inputs() | site.outputs())
    bound = BoundPlan(CompiledPlan(plans.Compaction(problem).around(LaunchPlan()), problem.device), call, len(tensors))
    bound(tensors)
    order = (~site.aux[0]).byte().argsort(dim=-1, stable=True)
    assert torch.equal(bound.views["SORTED_K"].of(tensors), site.key.take_along_dim(order[:, None, :, None], 2))
    block_mask = bound.views["SORTED_BLOCK_MASK"].of(tensors).flatten()
    states = layout.parts_of(block_mask, problem.analysis.mask, *site.lengths).states[:, 0]
    assert (states == layout.FULL).sum(1).tolist() == (site.aux[0].sum(1) // 128).tolist()
    assert (states != layout.EMPTY).sum(1).tolist() == (site.aux[0].sum(1) / 128).ceil().tolist()


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(boolean, BF16), (with_biases_and_weights, BF16), pytest.param(shared_by_the_batch, FP32, marks=pytest.mark.slow)],
)
def test_outputs_and_gradients(compacts_when_it_may, device, form, dtype):
    driver = Driver(only=None)
    check(site_of(form, device, dtype=dtype), driver=driver)
    assert [name.endswith("compacted") for name in driver.chosen().values()] == [True, True]


def test_masked_keys_count_where_they_do_in_eager(compacts_when_it_may, device):
    site = site_of(added, device, dtype=BF16).frozen()
    site.aux[0][0] = site.aux[0].min()
    site.value[1, 0, site.aux[0][1].argmin(), 3] = math.nan
    out = check(site, only=None)["out"]
    assert out[0].isfinite().all() and out[1, ..., 3].isnan().all()


def test_a_masked_nan_key_reaches_the_gradient_when_only_the_backward_is_compacted(monkeypatch, pick_only, device):
    site, driver = site_of(boolean, device, dtype=BF16), Driver(only=None)
    site.aux[0][1, -1], site.key.data[1, 0, -1, 3] = False, math.nan
    inputs, outputs, gradients = site.inputs(), site.outputs(), site.gradients()
    driver.run("forward", site, inputs | outputs)
    monkeypatch.setattr(plans, "SHORTEST", 40)
    pick_only("compacted")
    driver.run("backward", site, inputs | saved_of(outputs) | gradients)
    assert [name.endswith("compacted") for name in driver.chosen().values()] == [False, True]
    assert outputs["OUT"].isfinite().all()
    assert torch.equal(gradients["DQ"].isnan(), plain(site, exact=False)["query"].isnan())
    assert gradients["DQ"][1, ..., 3].isnan().all()


def by_head_under_shared_keys(site):
    keep_only(site, site.read(scattered(site), B1, COL))


def with_a_bias_by_position(site):
    boolean(site)
    site.score = op.add(op.mul(site.read(torch.ones(site.lengths[1], device="meta"), COL), 0.5), site.score)


@pytest.mark.parametrize(
    ("form", "queries", "pays"),
    [
        (boolean, 1024, True),
        (boolean, 64, False),
        (by_head_under_shared_keys, 1024, False),
        (with_a_bias_by_position, 1024, False),
        *((VARIANTS[name], 1024, False) for name in ("padding_dropout", "documents", "causal", "dense")),
    ],
)
def test_it_is_tried_only_where_the_order_of_the_keys_is_free(form, queries, pays):
    form(site := Site.random("meta", (2, 2), queries, 1024, dtype=BF16, kv_batch=(2, 1)))
    assert plans.may_pay(site.problem("forward", CARDS[90])) == pays
