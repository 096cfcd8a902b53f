"""Which modules are calling a site. Layers that share one compiled graph differ in these."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from types import CodeType, FrameType

import torch

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_WALK_EVERY = 13  # calls, since a stack of the same depth may have more modules


class Callers:
    """A walk up the stack makes an object of each frame, so it looks first where the last call had its modules."""

    def __init__(self) -> None:
        self._shape: tuple[list[int], int, CodeType | None] = [], 1, None
        self._calls = 0

    def __call__(self) -> Hashable:
        depths, last, root = self._shape
        self._calls += 1
        try:
            outermost = sys._getframe(last)
            frames = list(map(sys._getframe, depths))
            is_alike = outermost.f_code is root and outermost.f_back is None and self._calls % _WALK_EVERY != 0
        except ValueError:  # the stack is shorter now
            is_alike = False
        if not (is_alike and all([frame.f_code is _MODULE_CALL for frame in frames])):
            frames = self._walk(sys._getframe(1))
        return tuple([id(frame.f_locals["self"]) for frame in frames])

    def _walk(self, frame: FrameType) -> list[FrameType]:
        stack = [frame]
        while outer := stack[-1].f_back:
            stack.append(outer)
        found = {depth: each for depth, each in enumerate(stack, 1) if each.f_code is _MODULE_CALL}
        self._shape = list(found), len(stack), stack[-1].f_code
        return list(found.values())
