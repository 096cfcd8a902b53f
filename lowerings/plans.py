"""A bounded store of launch plans, so that a repeated call costs a look-up and its launches."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from functools import reduce
from operator import or_
from typing import Generic, TypeVar

import torch
from torch import Tensor

from inductor_ext.lowerings.problem import Run, Tensors

T = TypeVar("T")
LIMIT = 256
_generation = 0


def generation() -> int:
    """Changes when plans are given up, so that whatever was made from them is too."""
    return _generation


def next_generation() -> None:
    global _generation
    _generation += 1


class Plans(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}
        self._lock = threading.Lock()
        self.get, self.clear = self._entries.get, self._entries.clear

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Hashable, plan: T) -> T:
        with self._lock:
            if len(self._entries) >= LIMIT and key not in self._entries:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = plan
        return plan


def layout(tensors: Tensors, captured: Iterable[Tensor]) -> tuple[Hashable, ...]:
    """All that a plan assumes of its tensors, apart from the sizes that follow from the call's own."""
    addresses = list(map(Tensor.data_ptr, tensors.values()))
    misaligned = tuple(address & 15 for address in addresses) if reduce(or_, addresses, 0) & 15 else None
    return (misaligned, *tensors, *map(Tensor.stride, tensors.values()), *map(Tensor.size, captured))


def on_device(run: Run, tensors: Tensors, device: torch.device) -> None:
    """Kernels are loaded per device and launch on the current one."""
    if device.index is None or torch._C._cuda_getDevice() == device.index:
        run(tensors)
    else:
        with torch.cuda.device(device):
            run(tensors)
