"""Runs plans. A plan is compiled once, bound once to each call's sizes, and then launched from addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from inductor_ext.compat import interpreter
from inductor_ext.compat.torch import allocator
from inductor_ext.ir.shapes import dense_strides
from inductor_ext.lowerings.call import Call, Placement
from inductor_ext.lowerings.codegen.compiler import Binary, binary_of, in_parallel
from inductor_ext.lowerings.device import Device
from inductor_ext.lowerings.driver import BoundLaunch, Place, Tiled
from inductor_ext.lowerings.plan import AtenCall, Launch, LaunchPlan, Pointer, Scalar, TensorMap
from inductor_ext.lowerings.sizes import ceil_div, evaluator

_GRAIN = 128  # float32 numbers, to which each buffer in the workspace is aligned

# A node at given sizes. It takes the operator's tensors with the workspace after them, and their addresses.
Start = Callable[[Sequence[Tensor], Sequence[int]], None]


def _sizes_of(node: Launch | AtenCall) -> Any:
    if isinstance(node, AtenCall):
        return dict(node.sizes)
    maps = [(each.shape, each.strides) for each in node.arguments if isinstance(each, TensorMap)]
    return node.grid, maps, [each.value for each in node.arguments if isinstance(each, Scalar)]


def _on_card(node: Launch, binary: Binary, views: Mapping[str, Placement], sizes: Any) -> Start:
    def place(argument: Pointer | TensorMap) -> Place:
        view = views[argument.tensor]
        return view.base, view.offset * view.dtype.itemsize

    (grid, layouts, values), arguments = sizes, node.arguments
    maps, scalars = [x for x in arguments if isinstance(x, TensorMap)], [x for x in arguments if isinstance(x, Scalar)]
    tiled = [Tiled(place(each), each.dtype.itemsize, *layout) for each, layout in zip(maps, layouts, strict=True)]
    pointers = [place(each) for each in arguments if isinstance(each, Pointer)]
    integers = [value for each, value in zip(scalars, values, strict=True) if each.type != "constexpr"]
    assert binary.loaded is not None
    return BoundLaunch(binary.loaded, grid, tiled, pointers, integers).start


def _interpreted(node: Launch, binary: Binary, views: Mapping[str, Placement], sizes: Any) -> Start:
    grid, _, scalars = sizes
    pointers = [views[each.tensor] for each in node.arguments if isinstance(each, Pointer)]

    def start(tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        with interpreter.session():
            binary.kernel[(grid,)](*(view.of(tensors) for view in pointers), *scalars)

    return start


def _aten(node: AtenCall, views: Mapping[str, Placement], sizes: Any) -> Start:
    def start(tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        named = {
            keyword: views[names].of(tensors) if isinstance(names, str) else [views[x].of(tensors) for x in names]
            for keyword, names in node.tensors.items()
        }
        node.function(**named, **sizes, **node.constants)

    return start


class CompiledPlan:
    """A plan with its binaries. Making one raises if a kernel does not build."""

    def __init__(self, plan: LaunchPlan, device: Device) -> None:
        self.plan, self.device = plan, device
        launches = [node for node in plan.nodes if isinstance(node, Launch)]
        self.binaries: list[Binary] = []
        for built in in_parallel([partial(binary_of, launch, device) for launch in launches], device):
            if isinstance(built, Exception):
                raise built
            self.binaries.append(built)

    @cached_property
    def _preconditions(self) -> Callable[[Mapping[str, int]], bool]:
        return evaluator(" and ".join(self.plan.preconditions) or "True")

    @cached_property
    def _limits(self) -> Callable[[Mapping[str, int]], bool]:
        return evaluator(" and ".join(self.plan.limits) or "True")

    @cached_property
    def _preferences(self) -> Callable[[Mapping[str, int]], bool]:
        return evaluator(" and ".join(self.plan.preferences) or "True")

    @cached_property
    def sizes(self) -> Callable[[Mapping[str, int]], Any]:
        """From a call's values: each buffer's shape, and each node's sizes."""
        return evaluator(repr(([each.shape for each in self.plan.buffers], [*map(_sizes_of, self.plan.nodes)])))

    def is_right_for(self, call: Call) -> bool:
        """Even if the call is past its limits."""
        return self._preconditions(call.values)

    def is_within_limits(self, call: Call) -> bool:
        return self._limits(call.values) and self.is_right_for(call)

    def workspace_bytes(self, call: Call) -> int:
        shapes = zip(self.sizes(call.values)[0], self.plan.buffers, strict=True)
        return sum(math.prod(shape) * buffer.dtype.itemsize for shape, buffer in shapes)

    def serves(self, call: Call) -> bool:
        """Whether it is the call's own plan."""
        return self.is_within_limits(call) and self._preferences(call.values)


class BoundPlan:
    """A compiled plan at one call's sizes and strides, for an operator with `count` tensors."""

    def __init__(self, compiled: CompiledPlan, call: Call, count: int) -> None:
        plan, device = compiled.plan, compiled.device
        shapes, sizes = compiled.sizes(call.values)
        self.compiled, self.views = compiled, dict(call.views)
        # After the operator's tensors come the buffers that may lie in a donor, and then one block for all others.
        self._donated: list[tuple[int, int]] = []
        shared, self._workspace = count + sum(buffer.donor is not None for buffer in plan.buffers), 0
        for buffer, shape in zip(plan.buffers, shapes, strict=True):
            base, offset = shared, self._workspace * 4 // buffer.dtype.itemsize
            if buffer.donor is None:
                self._workspace += ceil_div(math.prod(shape) * buffer.dtype.itemsize, 4 * _GRAIN) * _GRAIN
            else:
                base, offset = count + len(self._donated), 0
                self._donated.append((self.views[buffer.donor].base, math.prod(shape)))
            strides = dense_strides(shape, range(len(shape)))
            self.views[buffer.name] = Placement(base, offset, shape, strides, buffer.dtype, aligned=True)
        self._allocate, binaries = allocator(call.device), iter(compiled.binaries)
        self.starts: list[Start] = []
        for node, own in zip(plan.nodes, sizes, strict=True):
            if isinstance(node, AtenCall):
                self.starts.append(_aten(node, self.views, own))
            elif device.interpreted:
                self.starts.append(_interpreted(node, next(binaries), self.views, own))
            else:
                self.starts.append(_on_card(node, next(binaries), self.views, own))

    def __call__(self, tensors: list[Tensor], donate: bool = False) -> None:
        """Runs on the current device and stream. The workspace is appended to `tensors`, for `views` to find."""
        for donor, size in self._donated:
            tensors.append(tensors[donor] if donate else self._allocate((size,), (1,), torch.float32))
        if self._workspace:
            tensors.append(self._allocate((self._workspace,), (1,), torch.float32))
        addresses = [*map(Tensor.data_ptr, tensors)]
        for start in self.starts:
            start(tensors, addresses)
