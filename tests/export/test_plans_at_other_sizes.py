"""A package cannot plan again. So a plan must be right wherever its preconditions hold, even far past its limits."""

from dataclasses import replace

import pytest

from inductor_ext.lowerings import Kernels, Options
from inductor_ext.lowerings.executor import BoundPlan
from inductor_ext.lowerings.problem import TINY_WORK
from inductor_ext.lowerings.sizes import evaluator
from tests.lowerings.harness import BF16, CARDS, Site, check
from tests.lowerings.variants import VARIANTS

# One for each way to skip tiles, and for each launch beside the main one.
FORMS = ["offset_window", "left_padding", "padding_dropout", "soft_padding", "flex_blocks", "bias_under_padding"]


class OnePlan:
    """Plans for its first call, and runs that plan on all."""

    def __init__(self, is_general):
        self.is_general, self.compiled = is_general, None

    def run(self, direction, site, named):
        call, tensors = site.call(named)
        if self.compiled is None:
            self.attention = site.describe()
            own = replace(call, is_general=self.is_general)
            self.compiled = Kernels(self.attention, Options()).bind(direction, own, tensors)[0].compiled
        assert site.describe() == self.attention
        assert [each for each in self.compiled.plan.preconditions if not evaluator(each)(call.values)] == []
        BoundPlan(self.compiled, call, len(tensors))(tensors)


def site_of(name, device, batch, queries, keys):
    return VARIANTS[name](Site.random(device, batch=(batch, 2), queries=queries, keys=keys)).frozen()


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_the_general_plan_is_right_at_any_size(name, device):
    driver = OnePlan(is_general=True)
    for sizes in [(2, 16, 16), (3, 2, 9), (2, 133, 141)]:
        check(site_of(name, device, *sizes), driver=driver)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["offset_window", "left_padding", "bias_under_padding", "sinks"])
@pytest.mark.parametrize(("first", "far"), [((2, 3, 131), (5, 7, 611)), ((2, 35, 131), (2, 143, 547))])
def test_a_plan_is_right_past_its_limits(name, first, far, device):
    driver = OnePlan(is_general=False)
    for sizes in (first, far):
        check(site_of(name, device, *sizes), driver=driver)


def test_the_plan_for_a_tiny_call_serves_a_package_at_any_batch_size():
    def planned(batch):
        site = Site.random("cpu", batch=(batch, 2), queries=197, width=64, dtype=BF16).frozen()
        problem = site.problem("forward", CARDS[90])
        assert problem.is_tiny == (batch == 2)
        return problem.conditions, problem._call.values

    (conditions, _), (_, large) = planned(2), planned(1024)
    assert [each for each in conditions.preconditions if not evaluator(each)(large)] == []
    assert any(str(4 * TINY_WORK) in each and not evaluator(each)(large) for each in conditions.limits)
