"""Plans a call that is yet to come, so that other processes can build what its tuning will need."""

from __future__ import annotations

from collections.abc import Sequence

from inductor_ext.lowerings.autotune.tuner import Decision, Trial, Tuner, can_time
from inductor_ext.lowerings.backends.base import Choice
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem


class Forecast(Tuner):
    """It builds and times nothing. It takes each best guess, and notes the plans that a real tuner would build."""

    def __init__(self) -> None:
        super().__init__()
        self.plans: list[LaunchPlan] = []

    def pick(
        self,
        problem: Problem,
        trial: Trial,
        part: str,
        choices: Sequence[Choice],
        fallbacks: Sequence[Choice] = (),
        before: LaunchPlan = LaunchPlan(),  # noqa: B008 (it is frozen)
    ) -> tuple[Choice, Decision]:
        self.plans += [choice.plan for choice in (choices if can_time(problem) else choices[:1])]
        return choices[0], Decision(choices[0].name, {}, is_final=False)
