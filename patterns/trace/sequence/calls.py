"""The calls of a Dynamo graph that hand-written attention on DTensors may consist of."""

from __future__ import annotations

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.provenance import PRODUCTS, call_name, is_library_call, is_softmax

_REDUCTIONS = ("logsumexp", "amax", "sum", "mean")


def calls_on_scores(graph: fx.Graph, on_plain_tensors: bool = False) -> tuple[set[fx.Node], set[fx.Node]]:
    """Those from a product through an exponential to the next product or a reduction, and apart these last ones."""
    scores, weights, last = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        name, inputs = call_name(node), node.all_input_nodes
        results = tree_leaves(node.meta.get("example_value"))
        if not any(isinstance(each, Tensor) if on_plain_tensors else dtensor.is_dtensor(each) for each in results):
            continue
        if name in PRODUCTS:
            scores.add(node)
            if weights.intersection(inputs):
                last.add(node)
        elif scores.intersection(inputs) and name != "linear" and not is_library_call(node):
            scores.add(node)
            follows_weights = weights.intersection(inputs) and name not in _REDUCTIONS
            if is_softmax(node) or name in ("exp", "exp_") or follows_weights:
                weights.add(node)
    inner = _leading_to(graph, last, weights, scores) - last
    read = set(inner)
    for node in graph.nodes:
        if node in scores and node not in inner and node not in last and read.intersection(node.all_input_nodes):
            (last if call_name(node) in _REDUCTIONS and not _normalises(node) else read).add(node)
    return inner | _leading_to(graph, last, read, read), last


def _normalises(call: fx.Node) -> bool:
    """Whether it is a log-sum-exp that meets its own scores again."""
    return call_name(call) == "logsumexp" and any(
        call.all_input_nodes[0] in each.all_input_nodes for each in call.users
    )


def _leading_to(graph: fx.Graph, ends: set[fx.Node], direct: set[fx.Node], among: set[fx.Node]) -> set[fx.Node]:
    """The inputs of `ends` that are in `direct`, and what those are made from, back to a product."""
    found = direct.intersection(each for node in ends for each in node.all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and call_name(node) not in PRODUCTS:
            found.update(among.intersection(node.all_input_nodes))
    return found
