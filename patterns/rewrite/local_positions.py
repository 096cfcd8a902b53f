"""Finds positions that count within a rank's shard, in the work before attention that spans the whole sequence.

That work sees one shard. Where it numbers the tokens, as for RoPE, all ranks give theirs the same numbers.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.compat import collectives
from inductor_ext.patterns.trace.provenance import bodies, call_name, locate
from inductor_ext.patterns.trace.sequence.slices import cuts_of
from inductor_ext.patterns.trace.symints import typical

_WRITTEN_BOUND = re.compile(r"(?<=[\[,:])-?\d+(?=[\],:])")


def example_shape(node: object) -> list[int]:
    """That of a Dynamo node's tensor in the call that is being compiled."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return list(map(typical, example.shape)) if isinstance(example, Tensor) else []


def local_positions(
    graph: fx.GraphModule, inputs: Sequence[Any], older: Collection[fx.Node], context: collectives.ContextShards
) -> Iterator[fx.Node]:
    """Those among the `older` nodes of a Dynamo graph which lead to a gather that has been added since."""
    given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False))
    passed = _arguments_of_bodies(graph)
    nodes = (node for body in bodies(graph) for node in body.graph.nodes)
    queue = [node for node in nodes if node.target is collectives.all_gather and node not in older]
    seen = set(queue)
    for node in queue:
        if node in older and (_counts(node, context) or _holds_a_count(given.get(node), context)):
            yield node
        elif not _reads_no_values(node):
            sources = [each for each in (*node.all_input_nodes, *passed.get(node, ())) if each not in seen]
            seen.update(sources)
            queue += sources


def computed_bounds(calls: Iterable[fx.Node], shard_length: int) -> list[tuple[fx.Node, int]]:
    """The places in the sequence that these calls index by, and that their lines do not spell out.

    Dynamo has turned `length // 5` into a number too.
    """
    found = []
    for call in (each for each in calls if call_name(each) in ("getitem", "setitem") and example_shape(each.args[0])):
        code = locate(call).code.partition("#")[0].replace(" ", "")
        written = Counter(map(int, _WRITTEN_BOUND.findall(code)))
        unwritten = Counter(_bounds_along(call, shard_length)) - written
        found += [(call, each) for each in unwritten if each]
    return found


def _bounds_along(call: fx.Node, length: int) -> Iterator[int]:
    """The integers by which it indexes or slices the dimensions of this length."""
    sizes, index = example_shape(call.args[0]), fx.node.map_arg(call.args[1], lambda x: x.meta.get("example_value"))
    for cut in cuts_of(index, len(sizes)) or ():
        bounds = (cut.start,) if cut.drops else (cut.start, cut.end)
        yield from (each for each in bounds if type(each) is int and sizes[cut.dim] == length)


def _reads_no_values(node: fx.Node) -> bool:
    name = call_name(node)
    return name in ("size", "sym_size") or name.startswith("new_") or name.endswith("_like")


def _arguments_of_bodies(graph: fx.GraphModule) -> dict[fx.Node, list[fx.Node]]:
    """By placeholder of a checkpointed region or the like. A call passes its body's operands last."""
    found: dict[fx.Node, list[fx.Node]] = {}
    for owner in bodies(graph):
        for attribute in owner.graph.find_nodes(op="get_attr"):
            body = operator.attrgetter(str(attribute.target))(owner)
            for call in attribute.users if isinstance(body, fx.GraphModule) else ():
                operands = call.args[-1] if isinstance(call.args[-1], tuple | list) else call.args
                for inner, outer in zip(body.graph.find_nodes(op="placeholder")[::-1], operands[::-1], strict=False):
                    found.setdefault(inner, []).extend([outer] if isinstance(outer, fx.Node) else [])
    return found


def _counts(node: fx.Node, context: collectives.ContextShards) -> bool:
    """An `arange` or a `cumsum` of a shard's length, or that many entries of a table for the whole sequence."""
    name, shape, length = call_name(node), example_shape(node), context.shard_length
    if name == "arange":
        # One with a step counts something else, such as RoPE's frequencies.
        step: Any = [*node.args[2:], node.kwargs.get("step", 1)][0]
        return shape == [length] and bool(step == 1)
    if name == "cumsum":
        dim: Any = [*node.args[1:], node.kwargs.get("dim")][0]
        return isinstance(dim, int) and bool(shape) and shape[dim] == length
    if name not in ("getitem", "narrow") or any(example_shape(each) for each in node.all_input_nodes[1:]):
        return False
    table = node.all_input_nodes[0]
    sizes = example_shape(table) if table.op == "placeholder" else []
    return shape.count(length) > sizes.count(length) and max(sizes, default=0) >= context.length


def _holds_a_count(given: object, context: collectives.ContextShards) -> bool:
    """Whether an input rises evenly from 0 along the shard, on a rank whose positions do not."""
    length = context.shard_length
    if type(given) is not Tensor or given.is_meta or given.dtype == torch.bool or given.is_complex() or length < 3:
        return False
    if (context.rank == 0 and not context.is_balanced) or length not in given.shape or not given.numel():
        return False
    for dim in (dim for dim, size in enumerate(given.shape) if size == length):
        row = given.detach()[tuple(slice(None) if each == dim else 0 for each in range(given.dim()))].cpu().double()
        if row[1] != 0 and torch.allclose(row, torch.arange(length, device="cpu") * row[1], rtol=1e-2, atol=0):
            return True
    return False
