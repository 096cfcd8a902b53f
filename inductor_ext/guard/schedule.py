"""When a site is checked."""

from __future__ import annotations

import sys
from typing import NamedTuple

import sympy

from inductor_ext.compat.torch import backward_pass, calling_modules
from inductor_ext.guard.pace import Pace

# The first step ends here at the latest: a module may hold a whole generation loop, or be made anew for each call.
MAX_FIRST_STEP_CALLS = 1024
# Inconclusive checks in a row, as while a loss scale settles, before they are spaced out.
_FREE_TRIES = 16
# Calls for which a site that is due gives way to others. Or the last of very many would never have a turn.
_PATIENCE = 128


class BucketKernel(NamedTuple):
    """Each is checked on its first call."""

    bucket: tuple[int, ...]
    kernel: str  # its name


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


class _Checked:
    """The choices that one pass of a site has been checked with. `of_equals` also has those of equal sites.

    Those run the same plans. So once a site has had a check of its own, it takes their word for a further choice. A new
    length then holds a step up for one check, however many layers the model has.
    """

    def __init__(self, of_equals: set[BucketKernel]) -> None:
        self.own: set[BucketKernel] = set()
        self.of_equals = of_equals
        of_equals.clear()  # they may be from before a reset

    def __contains__(self, bucket_kernel: BucketKernel) -> bool:
        return bucket_kernel in self.own or (bool(self.own) and bucket_kernel in self.of_equals)

    def add(self, bucket_kernel: BucketKernel) -> None:
        self.own.add(bucket_kernel)
        self.of_equals.add(bucket_kernel)

    def clear(self) -> None:
        self.own.clear()
        self.of_equals.clear()


class Equals:
    """What the schedules of equal sites share."""

    def __init__(self) -> None:
        self.forwards: set[BucketKernel] = set()
        self.backwards: set[BucketKernel] = set()
        # Buckets with a new forward kernel. Only a backward shows whether it saves the right numbers.
        self.owed_backwards: set[tuple[int, ...]] = set()


class Schedule:
    """Decides which calls of one site are checked.

    Layers that share a graph share its sites. The first step counts them, by the modules on Python's stack. From then
    on a step is that many calls, and a round of checks is one step. A `pace` leaves out rounds that come too soon, and
    its sites take turns, so that a step is held up by one of them alone.
    """

    def __init__(
        self, every: int, count_layers: bool = True, equals: Equals | None = None, pace: Pace | None = None
    ) -> None:
        # Layers that were not counted look like successive steps. A prime interval reaches each of them in turn.
        self._interval = int(sympy.prevprime(every + 1)) if every > 100 else every or sys.maxsize
        self._calls, self._layers, self._round_start = 0, 1, 1
        self._in_first_step, self._pace, self._paced_round = count_layers, pace, 0
        self._has_round = False  # whether the pace has let the next one through
        self._turns_seen = 0
        self._callers: dict[tuple[int, ...], object | None] = {}  # see `calling_modules`
        self._pending_forwards, self._pending_backwards = 1, 0
        self._join(equals or Equals())
        self._checked_pass: int | None = None
        self._runs_outside_backward = self._backward_is_put_off = False
        self._forward_tries, self._backward_tries = _Backoff(), _Backoff()

    def _join(self, equals: Equals) -> None:
        self._equals = equals  # which lives as long as one of its schedules
        self._checked_forwards, self._checked_backwards = _Checked(equals.forwards), _Checked(equals.backwards)

    def leave_equals(self) -> None:
        """For a site that no longer runs their kernels."""
        self._join(Equals())

    @property
    def step(self) -> int:
        return (self._calls - 1) // self._layers + 1

    @property
    def layer(self) -> int:
        """The latest call's place in its step."""
        return (self._calls - 1) % self._layers

    def bring_forward(self) -> None:
        """Has the next round of checks begin at once."""
        self._pending_forwards, self._round_start = self._layers, self._calls + 1
        self._forward_tries.wait = self._backward_tries.wait = 0

    def recheck(self) -> None:
        """The same, and each shape bucket is checked again when it next comes."""
        self.bring_forward()
        self._checked_forwards.clear()
        self._checked_backwards.clear()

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
        if (overdue := self._calls - self._next_round) >= -1 and self._has_turn(overdue) and self._claim_round():
            self._pending_forwards, self._round_start, self._has_round = self._layers, self._calls, False
        return True

    def _has_turn(self, overdue: int) -> bool:
        """Not if another site has had one since the last call. So this looks from one call before a round is due."""
        turns = 0 if self._pace is None else self._pace.turns
        is_free, self._turns_seen = turns == self._turns_seen, turns
        return overdue >= 0 and (is_free or self._has_round or overdue >= _PATIENCE)

    @property
    def _next_round(self) -> int:
        return self._round_start + self._interval * self._layers

    def _claim_round(self) -> bool:
        """For the call at which one is due. If not, it is left out."""
        if self._pace is not None and not self._has_round:
            if (number := self._pace.round_after(self._paced_round)) is None:
                self._round_start = self._next_round
                return False
            self._paced_round, self._has_round = number, True
        return True

    def count_replay(self) -> None:
        self._calls += 1
        self._forward_tries.wait -= 1
        self._backward_tries.wait -= 1

    def wants_next_call(self) -> bool:
        """Whether it or its backward has a check. A backward may never come, so it is asked for only once.

        Here sites do not take turns, since a step outside its CUDA graph costs as much as several checks.
        """
        if self._backward_is_put_off and self._backward_tries.is_over:
            self._backward_is_put_off = False
            return True
        is_due = self._pending_forwards > 0 or (self._calls + 1 >= self._next_round and self._claim_round())
        return is_due and self._forward_tries.is_over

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

    def forward_is_due(self, counted: bool, bucket_kernel: BucketKernel) -> bool:
        is_wanted = (counted and self._pending_forwards > 0) or bucket_kernel not in self._checked_forwards
        return is_wanted and self._forward_tries.allows()

    def forward_checked(self, counted: bool, bucket_kernel: BucketKernel, conclusive: bool) -> None:
        self._forward_tries.record(conclusive)
        if conclusive:
            self._checked_forwards.add(bucket_kernel)
        if conclusive and counted and self._pending_forwards:
            self._pending_forwards -= 1
            self._round_start = min(self._round_start, self._calls)  # it was brought forward within this call
            self._pending_backwards = min(self._pending_backwards + 1, self._layers)
        elif conclusive and counted:
            self._equals.owed_backwards.add(bucket_kernel.bucket)

    def backward_is_wanted(self, bucket_kernel: BucketKernel) -> bool:
        # Once one call of a backward pass is checked all are, which covers every layer.
        scheduled = self._pending_backwards > 0 or self._checked_pass == backward_pass()
        return (
            scheduled
            or bucket_kernel.bucket in self._equals.owed_backwards
            or bucket_kernel not in self._checked_backwards
        )

    def backward_is_due(self, bucket_kernel: BucketKernel) -> bool:
        return self.backward_is_wanted(bucket_kernel) and self._backward_tries.allows()

    def backward_checked(self, bucket_kernel: BucketKernel, conclusive: bool) -> None:
        self._backward_tries.record(conclusive)
        self._backward_is_put_off = not conclusive
        if self._runs_outside_backward:  # otherwise more layers' forwards follow in this pass
            self._in_first_step = False
        if conclusive:
            self._checked_backwards.add(bucket_kernel)
            self._equals.owed_backwards.discard(bucket_kernel.bucket)
            self._pending_backwards = max(0, self._pending_backwards - 1)
            self._checked_pass = None if backward_pass() == -1 else backward_pass()
