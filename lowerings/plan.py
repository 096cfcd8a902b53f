"""A launch plan: buffers, launches with typed arguments and a symbolic grid. It is data, and holds no tensor."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from inductor_ext.lowerings.sizes import Int

# Triton's names for the types that kernels can load.
ELEMENTS = {
    **{torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"},
    **{torch.bool: "u8", torch.uint8: "u8", torch.int8: "i8"},
    **{torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
}


@dataclass(frozen=True)
class Buffer:
    """Contiguous workspace, which lasts for one run of the plan."""

    name: str
    shape: tuple[Int, ...]
    donor: str | None = None  # a tensor of this size whose memory it takes, if the call gives that up
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        element = "" if self.dtype == torch.float32 else f"<{ELEMENTS[self.dtype]}>"
        return f"{self.name} = workspace{element}{list(self.shape)}" + (f", or in {self.donor}" if self.donor else "")


@dataclass(frozen=True)
class Pointer:
    name: str
    tensor: str  # a tensor of the call, or a buffer
    dtype: torch.dtype
    aligned: bool = True

    def __str__(self) -> str:
        return f"{self.name}: *{ELEMENTS[self.dtype]}" + ("" if self.tensor == self.name else f" = {self.tensor}")


@dataclass(frozen=True)
class Scalar:
    name: str
    value: Int
    type: Literal["i32", "i64", "constexpr"]  # a constexpr is an int, and is compiled in
    divisor: int = 1  # what the compiler may take it to be a multiple of

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + ("" if str(self.value) == self.name else f" = {self.value}")


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Reads past its edges give zeros, and writes there are dropped."""

    name: str
    tensor: str
    dtype: torch.dtype
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    block: tuple[int, ...]  # what one copy moves, along the last dimensions
    swizzle: int  # bytes

    def __str__(self) -> str:
        return f"{self.name}: tma<{ELEMENTS[self.dtype]}{list(self.block)}> = {self.tensor}{list(self.shape)}"


Argument = Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str = field(repr=False)  # of a module that defines it
    language: Literal["triton", "gluon"] = "triton"
    num_warps: int = 4
    num_stages: int = 1
    max_registers: int | None = None
    asserts: bool = False  # Triton drops its `assert` statements otherwise


@dataclass(frozen=True)
class Launch:
    """The arguments are in the kernel's order: tensor maps, pointers, then scalars."""

    kernel: Kernel
    grid: Int
    arguments: tuple[Argument, ...]

    def __str__(self) -> str:
        return f"launch {self.kernel.name}[{self.grid}]\n{_listed(map(str, self.arguments))}"


@dataclass(frozen=True)
class AtenCall:
    """A function of torch's own operations, called with all of these by keyword."""

    function: Callable[..., None]
    tensors: Mapping[str, str | tuple[str, ...]]  # one tensor or buffer each, or a list of them
    sizes: Mapping[str, Int | tuple[Int, ...]] = field(default_factory=dict)
    constants: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        arguments = {**self.tensors, **self.sizes, **self.constants}
        return f"call {self.function.__name__}\n{_listed(f'{name} = {value}' for name, value in arguments.items())}"


@dataclass(frozen=True)
class LaunchPlan:
    """The nodes run in order. Plans are joined with `+`, and share the buffers that have the same name."""

    nodes: tuple[Launch | AtenCall, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    preconditions: tuple[str, ...] = ()  # expressions of a call's values; the plan is right for each that meets them
    limits: tuple[str, ...] = ()  # past these, a new plan is worth the wait
    preferences: tuple[str, ...] = ()  # planning again would give no other for a call that meets these too

    def __add__(self, other: LaunchPlan) -> LaunchPlan:
        buffers = {buffer.name: buffer for buffer in self.buffers}
        for buffer in other.buffers:
            if str(buffers.setdefault(buffer.name, buffer)) != str(buffer):
                raise ValueError(f"two buffers have one name: {buffers[buffer.name]}, and {buffer}")
        preconditions = tuple(dict.fromkeys(self.preconditions + other.preconditions))
        limits = tuple(dict.fromkeys(self.limits + other.limits))
        preferences = tuple(dict.fromkeys(self.preferences + other.preferences))
        return LaunchPlan(self.nodes + other.nodes, tuple(buffers.values()), preconditions, limits, preferences)

    def redirected(self, buffers: Mapping[str, Buffer]) -> LaunchPlan:
        """The same launches, with these buffers in place of the tensors that they are listed under."""

        def argument(each: Argument) -> Argument:
            if isinstance(each, Scalar) or each.tensor not in buffers:
                return each
            return replace(each, tensor=buffers[each.tensor].name)

        def launch(node: Launch | AtenCall) -> Launch:
            assert isinstance(node, Launch)
            return replace(node, arguments=tuple(map(argument, node.arguments)))

        return replace(self, nodes=tuple(map(launch, self.nodes))) + LaunchPlan(buffers=tuple(buffers.values()))

    def outline(self) -> list[tuple[str, str]]:
        """Each node's name, and its grid if it has one."""
        return [
            (node.kernel.name, str(node.grid)) if isinstance(node, Launch) else (node.function.__name__, "")
            for node in self.nodes
        ]

    def __str__(self) -> str:
        conditions = {"given": self.limits + self.preconditions, "best if": self.preferences}
        given = [f"{heading}\n{_listed(each)}" for heading, each in conditions.items() if each]
        return "\n".join([*map(str, self.buffers), *map(str, self.nodes), *given])


def joined(plans: Iterable[LaunchPlan]) -> LaunchPlan:
    return sum(plans, LaunchPlan())


def _listed(items: Iterable[str]) -> str:
    """Indented lines, which break only between items."""
    text = ", ".join(item.replace(" ", "\0") for item in items)
    lines = textwrap.wrap(text, 116, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"    {line}" for line in lines).replace("\0", " ")
