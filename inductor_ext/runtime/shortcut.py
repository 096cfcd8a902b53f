"""Calls like earlier ones skip the views and the look-up of a plan: they allocate, read addresses and launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from inductor_ext.lowerings.plans import Plans, generation
from inductor_ext.lowerings.steps import Job, Place, Replay, allocator

# A tensor that kernels are given, and the op's argument or result that it is a view of.
Pair = tuple[Tensor | None, Tensor | None]
Traced = tuple[Job | None, Iterable[Pair]]


class Shortcut:
    def __init__(self, replay: Replay, results: Sequence[Tensor]) -> None:
        self.choice: Hashable = None  # under which the guard knows these kernels
        self._replay, self._allocate = replay, allocator(results[0].device)
        self._layouts = [(tuple(result.shape), result.stride(), result.dtype) for result in results]

    def __call__(self, addresses: list[int]) -> list[Tensor]:
        results = [self._allocate(*layout) for layout in self._layouts]
        addresses += map(Tensor.data_ptr, results)
        self._replay(addresses)
        return results


def _shortcut(job: Job | None, pairs: Iterable[Pair], tensors: Sequence[Tensor], count: int) -> Shortcut | None:
    """`tensors` are the op's `count` arguments and then its results."""
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    if job is None or len(numbers) < len(tensors):  # one tensor in two places may be two in the next call
        return None
    places: dict[int, Place] = {
        id(view): (numbers[id(source)], view.data_ptr() - source.data_ptr())
        for view, source in pairs
        if view is not None and source is not None and view.untyped_storage() is source.untyped_storage()
    }
    if any(id(tensor) not in places for tensor in job.tensors.values()):  # a copy or a temporary
        return None
    named = {name: places[id(tensor)] for name, tensor in job.tensors.items()}
    return Shortcut(Replay(job.steps, named, len(tensors), tensors[count].device), tensors[count:])


class Shortcuts:
    """Those of one op of one site. Each is made at the second call of its kind, since many kinds never recur."""

    def __init__(self, device: str) -> None:
        self._current_device = torch._C._cuda_getDevice if device.startswith("cuda") else lambda: -1
        self._made: Plans[Shortcut] = Plans()
        self._calls: Plans[int] = Plans()

    def find(self, tensors: Sequence[Tensor], *more: Hashable) -> tuple[Hashable, Shortcut | None, list[int]]:
        """The call's kind, which is None if it can have no shortcut; any shortcut; and the addresses for that."""
        addresses, device = list(map(Tensor.data_ptr, tensors)), self._current_device()
        if reduce(or_, addresses, 0) & 15:
            return None, None, addresses
        kind = (generation(), device, torch._C._get_deterministic_algorithms(), *more, *map(Tensor.stride, tensors))
        return kind, self._made.get(kind), addresses

    def learn(
        self,
        kind: Hashable,
        tensors: Sequence[Tensor],
        results: Sequence[Tensor],
        trace: Callable[[], Traced],
        choice: Hashable = None,
    ) -> None:
        """After a call that took the long way."""
        shortcut = self._made.get(kind)
        if shortcut is None and kind is not None and results[0].get_device() == self._current_device():
            calls = (self._calls.get(kind) or 0) + 1
            # Tries are spaced out: a plan that was made in a graph capture is not kept, and some never qualify.
            if self._calls.add(kind, calls).bit_count() == 1 and calls > 1:
                shortcut = _shortcut(*trace(), [*tensors, *results], len(tensors))
        if shortcut is not None:
            shortcut.choice = choice
            self._made.add(kind, shortcut)
