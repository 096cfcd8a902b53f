"""The shadow graph: a Dynamo graph's work as pure ATen operations, for analysis only.

It is recorded below autograd and autocast, so every spelling of a product is a `bmm` between views and
every cast is explicit. In-place operations become new values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace.symints import size_of


def opaque(*inputs: Any) -> Any:
    """As a node's target: a value that only the Dynamo graph can give, and a use of `inputs`."""
    raise NotImplementedError("a marker")


def python_number() -> Any:
    """As a node's target: a Python float that changes between calls, as a 0-d tensor."""
    raise NotImplementedError("a marker")


@dataclass
class Value:
    """What is known of one tensor."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    storage: int
    visible: fx.Node | None = None  # the Dynamo node that holds it
    constant: float | None = None
    number: torch.SymFloat | None = None
    is_parameter: bool = False


@dataclass
class Write:
    node: fx.Node
    origin: fx.Node
    grad_enabled: bool


@dataclass
class AtenGraph:
    source: fx.GraphModule
    module: fx.GraphModule = field(default_factory=lambda: fx.GraphModule(torch.nn.Module(), fx.Graph()))
    writes: dict[int, list[Write]] = field(default_factory=lambda: defaultdict(list))
    held: dict[fx.Node, fx.Node] = field(default_factory=dict)  # Dynamo node -> the value it had when it was made
    input_storages: set[int] = field(default_factory=set)
    unreadable: dict[fx.Node, Decline] = field(default_factory=dict)  # attention calls that could not be run
    exchanging: set[fx.Node] = field(default_factory=set)  # calls on DTensors in which ranks communicate
    backends: dict[fx.Node, tuple[str, ...]] = field(default_factory=dict)  # those of SDPA that each call may use
    count: int = 0

    def add(self, target: Callable[..., Any], args: Any, kwargs: Any, origin: fx.Node, tensor: Value | None) -> fx.Node:
        self.count += 1
        node = self.module.graph.create_node("call_function", target, name=f"v{self.count}")
        node.args, node.kwargs = tuple(args), kwargs  # apart, since `create_node` warns of symbolic sizes
        node.meta.update(origin=origin, time=self.count, value=tensor)
        return node

    def drop_unused(self) -> None:
        """Remove what reaches no output, so that a node's users are its real uses."""
        for node in reversed(self.module.graph.nodes):
            if not node.users and not node.meta.get("keep"):
                self.module.graph.erase_node(node)

    def overwriter(self, node: fx.Node) -> Write | None:
        """The first write over this value."""
        later = (write for write in self.writes.get(value(node).storage, ()) if time(write.node) > time(node))
        return next(later, None)


def value(node: fx.Node) -> Value:
    found: Value = node.meta["value"]
    return found


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and arg.meta["value"] is not None


def origin(node: fx.Node) -> fx.Node:
    """The Dynamo node that ran this operation."""
    found: fx.Node = node.meta["origin"]
    return found


def time(node: fx.Node) -> float:
    """Orders the nodes as they ran."""
    return float(node.meta["time"])


def must_materialize(node: fx.Node) -> bool:
    """Whether a site must read this very tensor, and not look through it to what it was made from."""
    return bool(node.meta.get("kept_whole"))


def in_order(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return sorted(nodes, key=time)


def shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return tuple(size_of(size) for size in value(node).shape)


def rank(node: fx.Node) -> int:
    return len(value(node).shape)


def packet(node: fx.Node) -> Any:
    """The operator, whichever overload it is."""
    return getattr(node.target, "overloadpacket", node.target)


def name(node: fx.Node) -> str:
    return str(getattr(packet(node), "__name__", node.target)).strip("_")


def arg(node: fx.Node, position: int, keyword: str = "", default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def first(node: fx.Node) -> fx.Node:
    """The operand of a unary operation."""
    found: fx.Node = arg(node, 0)
    return found
