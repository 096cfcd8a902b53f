"""One causal site in training, planned for an H100 that need not be there."""

from dataclasses import replace

from inductor_ext.lowerings.autotune.tuner import Decision
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.plan import Launch
from tests.lowerings.harness import BF16, CARDS, Site
from tests.lowerings.variants import VARIANTS


class FirstChoice:
    """A tuner that builds nothing."""

    def pick(self, problem, trial, part, choices, fallbacks, before):
        return choices[0], Decision(choices[0].name, {}, is_final=True)


def problem_of(direction, backend, width=128, frozen=False):
    site = VARIANTS["causal"](Site.random("cpu", batch=(2, 8), queries=2048, width=width, dtype=BF16))
    return (site.frozen() if frozen else site).problem(direction, CARDS[90], backend=backend)


def plan_of(direction, backend, **options):
    return lower(problem_of(direction, backend, **options), FirstChoice(), trial=None).plan


def launches(plan):
    return str(replace(plan, preconditions=(), limits=(), preferences=()))


def source(plan, name):
    (text,) = (node.kernel.source for node in plan.nodes if isinstance(node, Launch) and node.kernel.name == name)
    return text
