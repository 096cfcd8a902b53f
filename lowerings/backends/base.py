"""What a backend is. Each folder here holds one, as `BACKEND` in its `backend.py`; a new folder is found by itself."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta


class Kind(Enum):
    NATIVE = auto()  # written for one kind of card, or of call
    PORTABLE = auto()  # takes every call, and supplies the fix-up kernels of the others
    LIBRARY = auto()  # PyTorch's own


@dataclass(frozen=True)
class UnscaledSum:
    """A gradient as a kernel has summed it in float32, without its constant factor."""

    buffer: Buffer
    meta: TensorMeta  # as `[*batch, length, head size]`
    scale: float


@dataclass(frozen=True)
class Choice:
    """One way to run a whole pass."""

    name: str  # for people, and for the tuning cache
    make_plan: Callable[[], LaunchPlan]
    kind: Kind = Kind.PORTABLE
    split_kv: bool = False
    contested: bool = False  # a portable kernel may be faster than this native one, and is worth timing beside it
    dbias_slots: tuple[int, ...] = ()  # of the biases whose gradients this backward makes too
    dq: UnscaledSum | None = None  # what this backward leaves in place of DQ: see `Problem.has_dq_pass`

    @cached_property
    def plan(self) -> LaunchPlan:
        return self.make_plan()


class Backend(Protocol):
    name: str
    kind: Kind

    def unsupported(self, problem: Problem) -> str | None:
        """Why it cannot run the problem, if so. It is also asked about the problem without its mods."""

    def choices(self, problem: Problem) -> list[Choice]:
        """For a problem that it supports, best guess first."""


@cache
def backends() -> list[Backend]:
    folders = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg)
    return [importlib.import_module(f"{__package__}.{folder}.backend").BACKEND for folder in folders]
