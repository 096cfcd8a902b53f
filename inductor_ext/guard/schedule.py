"""When a site is checked."""

from __future__ import annotations

import sys
from collections.abc import Hashable

import sympy
import torch

from inductor_ext.guard.callers import Callers

_MAX_LAYERS = 4096
# Checks in a row that may tell nothing, as while a loss scale settles, before they are spaced out.
_FREE_TRIES = 16


def backward_pass() -> int:
    """Tells backward passes apart; -1 outside one."""
    return int(torch._C._current_graph_task_id())


class _Backoff:
    """Each try syncs with the card, so checks that keep telling nothing become rarer."""

    def __init__(self) -> None:
        self.failures = self.wait = 0

    def allows(self) -> bool:
        self.wait -= 1
        return self.wait < 0

    def record(self, told: bool) -> None:
        self.failures = 0 if told else self.failures + 1
        self.wait = 0 if self.failures < _FREE_TRIES else 2 ** min(self.failures - _FREE_TRIES + 1, 10)


class Schedule:
    """Steps are counted for each layer that calls the site. `choice` stands for a kernel and a shape bucket."""

    def __init__(self, every: int) -> None:
        # Layers that are no modules look like successive steps. A prime interval reaches each of them in turn.
        self.interval = int(sympy.prevprime(every + 1)) if every > 100 else every or sys.maxsize
        self.step = 0
        self._callers = Callers()
        self._steps: dict[Hashable, int] = {}
        self._due: dict[Hashable, int] = {}
        self._seen: set[Hashable] = set()
        self._owed = 0  # forward checks whose backward has not been checked
        self._checked_pass = -1
        self._runs_outside_backward = False
        self._forward_tries, self._backward_tries = _Backoff(), _Backoff()

    def recheck(self) -> None:
        self._due.clear()
        self._seen.clear()
        self._forward_tries.wait = self._backward_tries.wait = 0

    def count_call(self) -> Hashable | None:
        """The layer that is calling, or None if this is only a checkpoint's second forward.

        A reentrant checkpoint's first forward has no gradients, and so is another site. Then the second one counts.
        """
        if backward_pass() == -1:
            self._runs_outside_backward = True
        elif self._runs_outside_backward:
            return None
        if len(self._steps) > _MAX_LAYERS:  # modules that are made anew for each call
            self._steps.clear()
            self._due.clear()
        layer = self._callers()
        self.step = self._steps[layer] = self._steps.get(layer, 0) + 1
        return layer

    def forward_is_wanted(self, layer: Hashable | None, choice: Hashable) -> bool:
        """Unlike `forward_is_due`, this counts as no try."""
        scheduled = layer is not None and self._steps.get(layer, 0) >= self._due.get(layer, 0)
        return scheduled or ("forward", choice) not in self._seen

    def forward_is_due(self, layer: Hashable | None, choice: Hashable) -> bool:
        return self.forward_is_wanted(layer, choice) and self._forward_tries.allows()

    def forward_checked(self, layer: Hashable | None, choice: Hashable, told: bool) -> None:
        self._forward_tries.record(told)
        if told:
            self._seen.add(("forward", choice))
        if told and layer is not None:
            self._due[layer] = self._steps.get(layer, 0) + self.interval
            self._owed = min(self._owed + 1, max(1, len(self._steps)))

    def backward_is_wanted(self, choice: Hashable) -> bool:
        # Once one call of a backward pass is checked all are, which covers every layer.
        scheduled = self._owed > 0 or self._checked_pass == backward_pass() != -1
        return scheduled or ("backward", choice) not in self._seen

    def backward_is_due(self, choice: Hashable) -> bool:
        return self.backward_is_wanted(choice) and self._backward_tries.allows()

    def backward_checked(self, choice: Hashable, told: bool) -> None:
        self._backward_tries.record(told)
        if told:
            self._seen.add(("backward", choice))
            self._owed, self._checked_pass = max(0, self._owed - 1), backward_pass()
