"""What plans are made of. Any function of a call's tensors is a step, but these need only their addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

Tensors = dict[str, Tensor]
Run = Callable[[Tensors], None]
Place = tuple[int, int]  # the number of a tensor, and bytes from its address
# The name under which a call offers a tensor whose memory it no longer needs.
SPARE = "SPARE"
_GRAIN = 128  # float32 numbers, to which each part of a workspace is aligned


class Launch:
    """A kernel with everything fixed but the addresses of the tensors called `names`."""

    kernel: Any  # one object for all the launches of one compiled kernel
    names: Sequence[str]

    def start(self, addresses: Sequence[int]) -> None:
        raise NotImplementedError

    def __call__(self, tensors: Tensors) -> None:
        self.start([tensors[name].data_ptr() for name in self.names])


@dataclass(frozen=True)
class Scratch:
    """Allocates float32 tensors under these names. The one called `spare` takes the spare memory, if there is any."""

    device: torch.device
    shapes: Mapping[str, Sequence[int]]
    spare: str | None = None

    def __call__(self, tensors: Tensors) -> None:
        for name, shape in self.shapes.items():
            if name == self.spare and SPARE in tensors:
                tensors[name] = tensors[SPARE].view(torch.float32).view(shape)
            else:
                tensors[name] = torch.empty(*shape, dtype=torch.float32, device=self.device)


class Chain:
    def __init__(self, steps: Iterable[Run]) -> None:
        self.steps = list(_flattened(steps))

    def __call__(self, tensors: Tensors) -> None:
        for step in self.steps:
            step(tensors)


def _flattened(steps: Iterable[Run]) -> Iterator[Run]:
    for step in steps:
        yield from step.steps if isinstance(step, Chain) else [step]


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device, without the dispatcher, as Inductor's own code allocates."""
    return getattr(guards, f"_empty_strided_{device.type}")


class Replay:
    """Steps as one allocation and their launches. It is called with the addresses of `count` tensors."""

    def __init__(
        self, steps: Sequence[Launch | Scratch], places: Mapping[str, Place], count: int, device: torch.device
    ) -> None:
        places, size = dict(places), 0
        self._launches: list[tuple[Callable[[Sequence[int]], None], list[Place]]] = []
        for step in steps:
            if isinstance(step, Launch):
                self._launches.append((step.start, [places[name] for name in step.names]))
                continue
            for name, shape in step.shapes.items():
                if name == step.spare and SPARE in places:
                    places[name] = places[SPARE]
                else:
                    places[name] = (count, 4 * size)
                    size += -(-math.prod(shape) // _GRAIN) * _GRAIN
        self._workspace, self._allocate = ((size,), (1,), torch.float32) if size else None, allocator(device)

    def __call__(self, addresses: list[int]) -> None:
        if self._workspace:
            workspace = self._allocate(*self._workspace)
            addresses.append(workspace.data_ptr())
        for start, places in self._launches:
            start([addresses[number] + offset for number, offset in places])


@dataclass(frozen=True)
class Job:
    """Steps that need only addresses, and the tensors that one call gives them."""

    steps: Sequence[Launch | Scratch]
    tensors: Tensors


def job_of(steps: Iterable[Run], tensors: Tensors) -> Job | None:
    """None if a step needs more of its tensors than their addresses."""
    flat = list(_flattened(steps))
    known = [step for step in flat if isinstance(step, (Launch, Scratch))]
    return Job(known, tensors) if len(known) == len(flat) else None
