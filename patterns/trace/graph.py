"""The ATen graph: a Dynamo graph's work as pure ATen operations, for analysis only.

It is recorded below autograd and autocast, so every spelling of a matmul is a `bmm` between views and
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
from inductor_ext.patterns.trace.symints import size_of, typical

_INFO = "inductor_ext"  # our one key in `node.meta`


def opaque(*inputs: Any) -> Any:
    """As a node's target: a value that only the Dynamo graph can give, and a use of `inputs`."""
    raise NotImplementedError("a marker")


def python_number() -> Any:
    """As a node's target: a Python float that changes between calls, as a 0-d tensor."""
    raise NotImplementedError("a marker")


def site_result() -> Any:
    """As a node's target: what the operator of a fused site gives beside its output."""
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


@dataclass(frozen=True)
class SoftmaxSpelling:
    """How the user asked for a softmax. The defaults are those of one that is written by hand."""

    kind: str = "softmax"  # or "sdpa" or "flex"
    operand_dtype: torch.dtype | None = None  # to which the library's kernel rounds the operands of its matmuls
    reads_masked: bool = True  # see `Attention.reads_masked`


@dataclass(frozen=True)
class LibraryCall:
    """The one call that eager makes for a result that is decomposed here."""

    target: Callable[..., Any]
    args: tuple[fx.Node | None, ...]
    kwargs: dict[str, Any]


@dataclass
class NodeInfo:
    """All that the passes know of one node of an ATen graph, beyond its target and arguments."""

    origin: fx.Node  # the Dynamo node that ran this operation
    time: float  # orders the nodes as they ran; those that passes add lie between whole numbers
    value: Value | None  # None if the result is no tensor
    is_root: bool = False  # it stays in the graph without users
    # A site must read this very tensor, and not look through it to what it was made from.
    must_materialize: bool = False
    is_smaller_form: bool = False  # it stands in for a mutated input, as that is more to copy
    in_place: bool = False  # the user's operation wrote over its operand
    filled_storage: int | None = None  # the storage that such a write covered in full
    shards_a_replica: bool = False  # it cuts this rank's part out of a replicated DTensor
    crosses_ranks: bool = False  # it is a collective, which one rank's reference must never run
    call_result: Any = None  # of its origin, if that is a DTensor which the trace may place otherwise than Dynamo
    is_moved_result: bool = False  # it is all of such a DTensor's shard, which no Dynamo node holds as it is
    detached: fx.Node | None = None  # its alias for operations that run without gradients
    dynamo_number: fx.Node | None = None  # for a `python_number`, the Dynamo node that holds it
    library_call: LibraryCall | None = None
    spelling: SoftmaxSpelling = SoftmaxSpelling()  # on a softmax's result
    late_division: fx.Node | None = None  # on the same: the Dynamo node that normalises after the second matmul
    # On the first list of a flex `BlockMask`: its tables of block states, which layers share.
    block_states: dict[Any, torch.Tensor] = field(default_factory=dict)


@dataclass
class StorageWrite:
    """An in-place write to a storage."""

    node: fx.Node
    origin: fx.Node
    grad_enabled: bool
    reshapes: bool = False  # it changes a tensor's sizes or strides, as `transpose_` does


@dataclass
class AtenGraph:
    """The ATen operations of one Dynamo graph, `source`, and what the trace has seen of its tensors."""

    source: fx.GraphModule
    module: fx.GraphModule = field(default_factory=lambda: fx.GraphModule(torch.nn.Module(), fx.Graph()))
    writes: dict[int, list[StorageWrite]] = field(default_factory=lambda: defaultdict(list))
    held: dict[fx.Node, fx.Node] = field(default_factory=dict)  # Dynamo node -> the value it had when it was made
    input_storages: set[int] = field(default_factory=set)
    unreadable: dict[fx.Node, Decline] = field(default_factory=dict)  # attention calls that could not be run
    objections: dict[fx.Node, Decline] = field(default_factory=dict)  # writes across shards that have no spelling
    exchanging: set[fx.Node] = field(default_factory=set)  # calls on DTensors in which ranks communicate
    # Calls that the trace makes on gathered inputs. They must go once unused: dead collectives would still run.
    superseded: set[fx.Node] = field(default_factory=set)
    backends: dict[fx.Node, tuple[str, ...]] = field(default_factory=dict)  # those of SDPA that each call may use
    grad_enabled: dict[fx.Node, bool] = field(default_factory=dict)  # as each call begins
    autocast: dict[fx.Node, dict[str, torch.dtype]] = field(default_factory=dict)  # the same, where it is on
    in_inference_mode: set[fx.Node] = field(default_factory=set)  # the calls for which the graph itself turns it on
    shape_env: Any = None
    is_checkpointed: bool = False  # whether `source` is the body of a checkpoint
    has_one_autocast: bool = True  # whether all calls of `source` have the same
    count: int = 0

    def add(self, target: Callable[..., Any], args: Any, kwargs: Any, origin: fx.Node, tensor: Value | None) -> fx.Node:
        self.count += 1
        node = self.module.graph.create_node("call_function", target, name=f"v{self.count}")
        node.args, node.kwargs = tuple(args), kwargs  # apart, since `create_node` warns of symbolic sizes
        node.meta[_INFO] = NodeInfo(origin, self.count, tensor)
        return node

    def drop_unused(self) -> None:
        """Remove what reaches no output, so that a node's users are its real uses."""
        for node in reversed(self.module.graph.nodes):
            if not node.users and not info(node).is_root:
                self.module.graph.erase_node(node)

    def overwriter(self, node: fx.Node) -> StorageWrite | None:
        """The first write over this value."""
        later = (write for write in self.writes.get(value(node).storage, ()) if time(write.node) > time(node))
        return next(later, None)


def info(node: fx.Node) -> NodeInfo:
    found: NodeInfo = node.meta[_INFO]
    return found


def value(node: fx.Node) -> Value:
    """What is known of the node's tensor. Ask `is_tensor` first where it may have none."""
    found = info(node).value
    assert found is not None, f"{node} is no tensor"
    return found


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and info(arg).value is not None


def origin(node: fx.Node) -> fx.Node:
    """The Dynamo node that ran this operation."""
    return info(node).origin


def call_result(node: fx.Node) -> Any:
    """What the Dynamo node that ran this operation gives, placed as in the trace if it is a DTensor."""
    placed = info(node).call_result
    return origin(node).meta.get("example_value") if placed is None else placed


def time(node: fx.Node) -> float:
    """The node's place in the order in which the operations ran."""
    return info(node).time


def in_order(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return sorted(nodes, key=time)


def shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return tuple(size_of(size) for size in value(node).shape)


def rank(node: fx.Node) -> int:
    return len(value(node).shape)


def memory_order(node: fx.Node) -> tuple[int, ...]:
    """The tensor's dimensions from outermost to innermost. An expanded tensor counts as contiguous."""
    strides = [typical(stride) for stride in value(node).stride]
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda dim: -strides[dim]))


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
