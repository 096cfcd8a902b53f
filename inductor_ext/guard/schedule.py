"""When a site is checked."""

from __future__ import annotations

import sys
from collections.abc import Hashable

import sympy

from inductor_ext.compat.torch import backward_pass, calling_modules

# The first step ends here at the latest: a module may hold a whole generation loop, or be made anew for each call.
MAX_FIRST_STEP_CALLS = 1024
# Inconclusive checks in a row, as while a loss scale settles, before they are spaced out.
_FREE_TRIES = 16


class _Backoff:
    """Spaces out checks that keep being inconclusive, since each try syncs with the device."""

    def __init__(self) -> None:
        self.failures = self.wait = 0

    @property
    def is_over(self) -> bool:
        return self.wait <= 0

    def allows(self) -> bool:
        """Counts a call."""
        self.wait -= 1
        return self.wait < 0

    def record(self, conclusive: bool) -> None:
        self.failures = 0 if conclusive else self.failures + 1
        self.wait = 0 if self.failures < _FREE_TRIES else 2 ** min(self.failures - _FREE_TRIES + 1, 10)


class Schedule:
    """Decides which calls of one site are checked. `choice` stands for a kernel and a shape bucket.

    Layers that share a graph share its sites. The first step counts them, by the modules on Python's stack. From then
    on a step is that many calls, and a round of checks is one step.
    """

    def __init__(self, every: int, count_layers: bool = True) -> None:
        # Layers that were not counted look like successive steps. A prime interval reaches each of them in turn.
        self._interval = int(sympy.prevprime(every + 1)) if every > 100 else every or sys.maxsize
        self._calls, self._layers, self._round_start = 0, 1, 1
        self._in_first_step = count_layers
        self._callers: dict[tuple[int, ...], object | None] = {}  # see `calling_modules`
        self._pending_forwards, self._pending_backwards = 1, 0
        self._checked_forwards: set[Hashable] = set()  # choices
        self._checked_backwards: set[Hashable] = set()
        self._checked_pass: int | None = None
        self._runs_outside_backward = self._backward_is_put_off = False
        self._forward_tries, self._backward_tries = _Backoff(), _Backoff()

    @property
    def step(self) -> int:
        return (self._calls - 1) // self._layers + 1

    @property
    def layer(self) -> int:
        """The latest call's place in its step."""
        return (self._calls - 1) % self._layers

    def recheck(self) -> None:
        self._pending_forwards, self._round_start = self._layers, self._calls + 1
        self._checked_forwards.clear()
        self._checked_backwards.clear()
        self._forward_tries.wait = self._backward_tries.wait = 0

    def count_call(self) -> bool:
        """Counts a forward call, or returns False if it is only a checkpoint's second forward.

        A reentrant checkpoint's first forward has no gradients, and so is another site. Then the second one counts.
        """
        if backward_pass() == -1:
            self._runs_outside_backward = True
        elif self._runs_outside_backward:
            return False
        self._calls += 1
        if self._in_first_step:
            self._count_layer()
        if self._calls >= self._next_round:
            self._pending_forwards, self._round_start = self._layers, self._calls
        return True

    @property
    def _next_round(self) -> int:
        return self._round_start + self._interval * self._layers

    def count_replay(self) -> None:
        self._calls += 1
        self._forward_tries.allows()
        self._backward_tries.allows()

    def wants_next_call(self) -> bool:
        """Whether it or its backward has a check. A backward may never come, so it is asked for only once."""
        if self._backward_is_put_off and self._backward_tries.is_over:
            self._backward_is_put_off = False
            return True
        return (self._pending_forwards > 0 or self._calls + 1 >= self._next_round) and self._forward_tries.is_over

    def _count_layer(self) -> None:
        """The first step is over when a layer comes back in a new call of the outermost module."""
        modules, outer_call = calling_modules()
        if modules not in self._callers:
            if self._callers:
                self._layers += 1
                self._pending_forwards += 1
            self._callers[modules] = outer_call
        elif outer_call is None or outer_call is not self._callers[modules]:
            self._in_first_step = False
        if self._calls >= MAX_FIRST_STEP_CALLS:
            self._in_first_step = False

    def forward_is_due(self, counted: bool, choice: Hashable) -> bool:
        is_wanted = (counted and self._pending_forwards > 0) or choice not in self._checked_forwards
        return is_wanted and self._forward_tries.allows()

    def forward_checked(self, counted: bool, choice: Hashable, conclusive: bool) -> None:
        self._forward_tries.record(conclusive)
        if conclusive:
            self._checked_forwards.add(choice)
        if conclusive and counted:
            self._pending_forwards = max(0, self._pending_forwards - 1)
            self._pending_backwards = min(self._pending_backwards + 1, self._layers)

    def backward_is_wanted(self, choice: Hashable) -> bool:
        # Once one call of a backward pass is checked all are, which covers every layer.
        scheduled = self._pending_backwards > 0 or self._checked_pass == backward_pass()
        return scheduled or choice not in self._checked_backwards

    def backward_is_due(self, choice: Hashable) -> bool:
        return self.backward_is_wanted(choice) and self._backward_tries.allows()

    def backward_checked(self, choice: Hashable, conclusive: bool) -> None:
        self._backward_tries.record(conclusive)
        self._backward_is_put_off = not conclusive
        if self._runs_outside_backward:  # otherwise more layers' forwards follow in this pass
            self._in_first_step = False
        if conclusive:
            self._checked_backwards.add(choice)
            self._pending_backwards = max(0, self._pending_backwards - 1)
            self._checked_pass = None if backward_pass() == -1 else backward_pass()
