"""Repeats a check's references from a tape. Walking the graph and autograd take the host longer than the operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from inductor_ext.guard.reference import tape
from inductor_ext.guard.reference.eager import Original

T = TypeVar("T")
KEPT = 16  # kinds of call
PLAIN_RUNS = 1  # before one is recorded. That takes twice as long, and sizes may never come back


@dataclass
class _Kind:
    runs: int = 0
    replay: Callable[[Any], Any] | None = None


class Tapes:
    """Those of one reference graph."""

    def __init__(self) -> None:
        self._kind_of: Callable[..., _Kind] = lru_cache(KEPT)(lambda *key: _Kind())

    def run(self, function: Callable[..., T], original: Original, *arguments: Any) -> T:
        """`function(original, *arguments)`, which must be one that `tape.record` takes."""
        given = tuple(original.inputs), *arguments
        kind = self._kind_of(function, original.geometry.values, tape.signature(given))
        kind.runs += 1
        if kind.replay is not None:
            with contextlib.suppress(tape.Diverged):
                results: T = kind.replay(given)
                return results
        elif kind.runs == PLAIN_RUNS + 1:
            results, kind.replay = tape.record(lambda own, *rest: function(replace(original, inputs=own), *rest), given)
            return results
        return function(original, *arguments)
