"""Shows an exported graph to the matcher as if Dynamo had made it, and makes the result a valid exported graph."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _detect_fake_mode_from_gm
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from inductor_ext.compat.torch import tensors_in
from inductor_ext.integration.export.examples import Examples
from inductor_ext.patterns.trace.provenance import bodies

aten = torch.ops.aten

# For the Python functions that a rewrite calls. An exported graph holds only operators.
_OPERATORS: dict[Any, Any] = {
    torch.ones: aten.ones.default,
    torch.full: aten.full.default,
    torch.randint: aten.randint.default,
    operator.add: aten.add.Tensor,
    operator.mul: aten.mul.Tensor,
}


def nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    """Those of its bodies too."""
    return [node for body in bodies(module) for node in body.graph.nodes]


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A module with graphs of its own, and the same tensors."""
    graph = copy.deepcopy(module.graph)
    for new, old in zip(graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name  # a signature goes by names, and a copy avoids those of Python's builtins
    result = fx.GraphModule(module, graph)
    result.meta.update(module.meta)
    for name, child in list(result.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(result, name, copied(child))
    return result


def _inline_numbers(graph: fx.Graph, constants: Mapping[fx.Node, Tensor]) -> None:
    """Export makes an input of each `torch.tensor(-1e9)`. The matcher needs to know such a scale or fill."""
    for node in [node for node in graph.nodes if node.target in (aten.lift_fresh_copy.default, aten.clone.default)]:
        tensor, like = constants.get(node.all_input_nodes[0]), node.meta["val"]
        if tensor is not None and tensor.numel() == 1 and not tensor.is_meta:
            node.target, node.args = aten.full.default, (list(like.shape), tensor.item())
            node.kwargs = {"dtype": like.dtype, "device": like.device}
            for detach in [user for user in node.users if user.target is aten.detach_.default]:
                detach.target = aten.detach.default


def simplify(module: fx.GraphModule, constants: Mapping[fx.Node, Tensor]) -> None:
    """Takes out what export adds to the user's operations. `constants` has the tensors that it made of literals."""
    _inline_numbers(module.graph, constants)
    for node in nodes_of(module):
        # One stands before each cast, and would keep the scores alive.
        if node.target is aten._assert_tensor_metadata.default and node.all_input_nodes[0].op == "call_function":
            node.graph.erase_node(node)


def _enter_autocasts(module: fx.GraphModule) -> list[fx.Node]:
    """Export calls a body under autocast where Dynamo's graph switches it on and off. Returns the added nodes."""
    added = []
    for call in nodes_of(module):
        if call.target is torch.ops.higher_order.wrap_with_autocast:
            graph = operator.attrgetter(str(call.all_input_nodes[0].target))(call.graph.owning_module).graph
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                enter = graph.call_function(_enter_autocast, call.args[:4])
            with graph.inserting_before(graph.output_node()):
                added += [graph.call_function(_exit_autocast, (enter,)), enter]
    return added


@contextlib.contextmanager
def as_dynamo_graph(module: fx.GraphModule, frozen: Collection[str] = (), training: bool = True) -> Iterator[None]:
    """Inside, the module may be rewritten. With `training`, all inputs but the `frozen` may come to need gradients."""
    fake_mode, original = _detect_fake_mode_from_gm(module), set(nodes_of(module))
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        examples = Examples(fake_mode.shape_env if fake_mode else None)
        for node in nodes_of(module):
            may_train = training and not (node.graph is module.graph and node.name in frozen)
            node.meta["example_value"] = examples.like(node.meta.get("val"), may_train)
        switches = _enter_autocasts(module)
        yield
    for node in switches:
        node.graph.erase_node(node)
    for node in nodes_of(module):
        node.meta.pop("example_value", None)
        if node not in original:
            _complete(node, fake_mode)
    for node in reversed(nodes_of(module)):
        if _is_dead(node):
            node.graph.erase_node(node)
    for body in bodies(module):
        body.recompile()


def _results(node: fx.Node) -> list[Any]:
    """Those that the schema of an ATen operator names."""
    return list(node.target._schema.returns) if getattr(node.target, "namespace", None) == "aten" else []  # type: ignore[union-attr]


def _is_private(node: fx.Node) -> bool:
    """Whether its one user is all that can see its memory."""
    if len(node.users) > 1 or len(results := _results(node)) != 1:
        return False
    return results[0].alias_info is None or _is_private(node.all_input_nodes[0])


def _is_dead(node: fx.Node) -> bool:
    """A program runs as it stands, so a cast or an idle dropout that nothing reads would still have its scores made."""
    if node.users or not (_results(node) or node.target is operator.getitem):
        return False
    if node.target is aten.dropout.default and not node.args[2]:
        return True
    is_in_place = len(results := _results(node)) == 1 and results[0].alias_info and results[0].alias_info.is_write
    if is_in_place and "out" not in node.kwargs:
        return _is_private(node.all_input_nodes[0])
    return not node.is_impure()


def _complete(node: fx.Node, fake_mode: Any) -> None:
    """Gives a new node an operator and a value."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    if tensors_in(node.meta["val"]):
        node.target = _OPERATORS.get(node.target, node.target)
