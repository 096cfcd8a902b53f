"""Runs a site's original operations in full, as eager does."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from inductor_ext.compat.torch import allows_saved_tensors_hooks, with_autograd
from inductor_ext.guard.reference.rounding import with_value
from inductor_ext.ir import dropout, reference
from inductor_ext.ir.index import QUERY, evaluator
from inductor_ext.ir.reference import Node, Ref, ReferenceGraph
from inductor_ext.ir.shapes import Geometry, resolve

aten = torch.ops.aten

# Inductor may lay the operands out otherwise than eager did, so that a view needs a copy.
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)


@dataclass(frozen=True)
class Original:
    """A site's reference graph with the arguments of one call."""

    graph: ReferenceGraph
    geometry: Geometry
    inputs: Sequence[Tensor]
    dropout: float
    seed: Tensor | None
    reads_masked: bool  # see `Attention`

    def drop(self, weights: Tensor, keep_mask: Tensor) -> Tensor:
        return weights * keep_mask * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0)


@contextlib.contextmanager
def isolated(device: torch.device, grad: bool = False) -> Iterator[None]:
    """Away from the caller's autocast, and from a checkpoint that would count the tensors saved here."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.autocast(device.type, enabled=False), torch.set_grad_enabled(grad), contextlib.ExitStack() as stack:
        if grad:
            # Where hooks are disabled, the caller has none either.
            if allows_saved_tensors_hooks():
                stack.enter_context(hooks)
            if torch.is_inference_mode_enabled():  # sums of the weights are a gradient, in any mode
                stack.enter_context(torch.inference_mode(False))
            if torch.is_anomaly_enabled():  # a NaN that a mask removes again is no anomaly of the compiled graph
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(with_autograd())
        yield


def fill(arg: Any, sizes: Sequence[int], result: Callable[[Ref], Any]) -> Any:
    """A node's argument, with its references and sizes filled in."""
    if isinstance(arg, Ref):
        return result(arg)
    if isinstance(arg, tuple):
        return [fill(each, sizes, result) for each in arg]
    return evaluator(arg)(sizes) if isinstance(arg, sympy.Expr) else arg


def references(node: Node) -> list[Ref]:
    """The earlier nodes that this one reads."""
    args = [*node.args, *[value for _, value in node.kwargs]]
    return [each for arg in args for each in (arg if type(arg) is tuple else (arg,)) if type(each) is Ref]


def run_node(nodes: Sequence[Node], node: Node, sizes: Sequence[int], result: Callable[[Ref], Any]) -> Any:
    args, kwargs = fill(node.args, sizes, result), {key: fill(arg, sizes, result) for key, arg in node.kwargs}
    if node.target in _VIEWS:
        return args[0].reshape(args[1])
    if any(nodes[ref.node].python_number for ref in references(node)) and args[0].dtype != torch.float64:
        # A Python float is not rounded to the tensor's type first.
        return node.target(args[0].float(), *args[1:], **kwargs).to(node.dtype)
    return node.target(*args, **kwargs)


class _Scores(torch.autograd.Function):
    """`queries @ keys`. A key that is not finite adds nothing to a query's gradient where its own score has none."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys)
        return torch.bmm(queries, keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = ctx.saved_tensors
        return torch.bmm(grad, keys.nan_to_num(0.0, 0.0, 0.0).mT), torch.bmm(queries.mT, grad)


def _seen_values(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values`, in which a value that is not finite reaches only the rows that give it a weight."""
    signs = torch.cat([~(values < math.inf), ~(values > -math.inf)], -1)  # a NaN has both
    seen = torch.bmm((weights != 0).to(values.dtype), signs.to(values.dtype)) > 0
    rises, falls = torch.where(seen, math.inf, 0.0).to(values.dtype).chunk(2, -1)
    finite = with_value(values, values.nan_to_num(0.0, 0.0, 0.0))  # which alone would stop their gradients
    # Through the weights' sum, so that those rows' gradients are not finite either.
    return torch.bmm(weights, finite) + weights.sum(-1, keepdim=True) * (rises - falls)


def without_masked(is_values: bool, left: Tensor, right: Tensor) -> Tensor:
    """Either product of a site whose masked keys and values do not count."""
    if is_values:
        return _seen_values(left, right)
    scores: Tensor = _Scores.apply(left, right)
    return scores


def _dropout_mask(original: Original) -> Tensor:
    """Shaped as the weights in their product with the values."""
    geometry, graph, device = original.geometry, original.graph, original.inputs[0].device
    assert original.seed is not None
    positions = math.prod(geometry.batch)
    rows, keys = torch.arange(geometry.queries, device=device)[:, None], torch.arange(geometry.keys, device=device)
    # In pieces, since the hash is worked out in 64 bits.
    pieces = torch.arange(positions, device=device).split(max(1, 2**24 // max(1, geometry.queries * geometry.keys)))
    keep_mask = torch.cat(
        [dropout.keep_mask(original.seed, original.dropout, piece[:, None, None], rows, keys) for piece in pieces]
    )
    keep_mask = keep_mask.view(*geometry.batch, geometry.queries, geometry.keys)
    if QUERY in graph.row_axes:
        keep_mask = keep_mask.movedim(-2, len(graph.batch_axes) + graph.row_axes.index(QUERY))
    keep_mask = keep_mask.reshape(math.prod(geometry.batch[: len(graph.batch_axes)]), -1, geometry.keys)
    return keep_mask if graph.weights_first else keep_mask.mT


def _schedule(graph: ReferenceGraph, wanted: Sequence[Ref]) -> tuple[list[Node], dict[Ref, int]]:
    """The nodes as eager runs them, and the last use of each one that `wanted` needs."""
    nodes = list(graph.nodes)
    # A library's dropout would not draw the kernel's mask.
    if graph.library_call is not None and not any(node.target is reference.dropout for node in nodes):
        nodes[graph.library_call[0].node] = graph.library_call[1]
    last_use = dict.fromkeys(wanted, len(nodes))
    for number in reversed(range(len(nodes))):
        if Ref(number) in last_use:
            last_use.update({ref: number for ref in references(nodes[number]) if ref not in last_use})
    return nodes, last_use


def largest_result(original: Original) -> int:
    """The most elements that one operation of `run` makes."""
    nodes, last_use = _schedule(original.graph, original.graph.outputs)
    made = (nodes[ref.node] for ref in last_use if nodes[ref.node].target is not reference.site_input)
    copied = (node for node in made if not getattr(node.target, "is_view", False))
    return max(math.prod(resolve(node.shape, original.geometry.values)) for node in copied)


def run(
    original: Original, inputs: Sequence[Tensor], fp32_output: bool = False, wanted: Sequence[Ref] = ()
) -> list[Tensor]:
    """The graph's outputs, or the `wanted` nodes. Each value is freed after its last use."""
    graph, sizes, wanted = original.graph, original.geometry.values, wanted or original.graph.outputs
    nodes, last_use = _schedule(graph, wanted)
    results: dict[Ref, Any] = {}
    for number, node in enumerate(nodes):
        if Ref(number) not in last_use:
            continue
        if Ref(number) == graph.product and original.dropout:
            # Dropout commutes with the linear nodes before this product, where the mask's layout is known.
            weights = node.args[0 if graph.weights_first else 1]
            results[weights] = original.drop(results[weights], _dropout_mask(original).view_as(results[weights]))
        if node.target is reference.site_input:
            results[Ref(number)] = inputs[node.args[0]]
        elif node.target is reference.dropout:
            results[Ref(number)] = results[node.args[0]]
        elif node.on_path and node.target is aten.bmm.default and not original.reads_masked:
            results[Ref(number)] = without_masked(Ref(number) == graph.product, *map(results.__getitem__, node.args))
        elif Ref(number) == graph.product and fp32_output:
            results[Ref(number)] = run_node(nodes, node, sizes, lambda ref: results[ref].float())
        else:
            results[Ref(number)] = run_node(nodes, node, sizes, results.__getitem__)
        for ref in references(node):
            if last_use[ref] == number:
                results.pop(ref, None)
    return [results[ref] for ref in wanted]


def write_caches(original: Original) -> None:
    with isolated(original.inputs[0].device):
        for write in original.graph.writes:
            positions, rows = run(original, original.inputs, wanted=(write.positions, write.rows))
            original.inputs[write.input][write.place(positions)] = rows


def forward(original: Original, fp32_output: bool) -> list[Tensor]:
    """The outputs, once the caches are written."""
    with isolated(original.inputs[0].device):
        return run(original, original.inputs, fp32_output)


def backward(original: Original, wanted: Sequence[int], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the inputs numbered in `wanted`."""
    with isolated(original.inputs[0].device, grad=True):
        inputs = [each.clone() if each.is_inference() else each.detach() for each in original.inputs]
        inputs = [each.requires_grad_(number in wanted) for number, each in enumerate(inputs)]
        live = [(out, grad) for out, grad in zip(run(original, inputs), grads, strict=False) if out.requires_grad]
        outputs, cotangents = zip(*live, strict=True)
        return list(torch.autograd.grad(outputs, [inputs[n] for n in wanted], cotangents, materialize_grads=True))
