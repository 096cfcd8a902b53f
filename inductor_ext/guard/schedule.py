"""When a site is checked."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from types import FrameType

import sympy
import torch

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_MAX_RECORDS = 4096


def _caller() -> Hashable:
    """The modules that this call is made from. Layers that share one compiled graph differ in these."""
    modules = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            modules.append(id(frame.f_locals["self"]))
        frame = frame.f_back
    return tuple(modules)


def backward_pass() -> int:
    """Tells backward passes apart; -1 outside one."""
    return int(torch._C._current_graph_task_id())


class Schedule:
    """Steps are counted for each layer that calls the site. A checkpoint's second forward is no step."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.step = 0
        self._prime = int(sympy.prevprime(every + 1)) if every > 100 else every
        self._caller: Hashable = ()
        self._steps: dict[Hashable, int] = {}
        self._due: dict[Hashable, int] = {}
        self._seen: set[Hashable] = set()
        self._owed = 0  # forward checks whose backward has not been checked
        self._checked_pass = -1

    def recheck(self) -> None:
        self._due.clear()
        self._seen.clear()

    def forward_is_due(self, choice: Hashable) -> bool:
        if backward_pass() != -1:
            return ("forward", choice) not in self._seen
        caller = _caller()
        if len(self._steps) > _MAX_RECORDS:  # modules that are made anew for each call
            self._steps.clear()
            self._due.clear()
        self.step = self._steps[caller] = self._steps.get(caller, 0) + 1
        self._caller = caller
        return self.step >= self._due.get(caller, 0) or ("forward", choice) not in self._seen

    def forward_checked(self, choice: Hashable) -> None:
        self._seen.add(("forward", choice))
        if backward_pass() == -1:
            self._due[self._caller] = self.step + self._interval()
            self._owed = min(self._owed + 1, max(1, len(self._steps)))

    def _interval(self) -> int:
        """Layers that are no modules look like successive steps. A prime stride reaches each of them in turn."""
        if not self.every:
            return sys.maxsize
        return self._prime if len(self._steps) == 1 else self.every

    def backward_is_due(self, choice: Hashable) -> bool:
        # Once one call of a backward pass is checked all are, which covers every layer.
        return self._owed > 0 or self._checked_pass == backward_pass() != -1 or ("backward", choice) not in self._seen

    def backward_checked(self, choice: Hashable) -> None:
        self._seen.add(("backward", choice))
        self._owed, self._checked_pass = max(0, self._owed - 1), backward_pass()
