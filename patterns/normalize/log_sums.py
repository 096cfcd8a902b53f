"""Rewrites a log-sum-exp that `torch.export` has decomposed as one operator again.

Only the ATen graph changes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from inductor_ext.patterns.normalize.dead_rows import is_zero
from inductor_ext.patterns.trace.graph import AtenGraph, arg, first, info, is_tensor, packet, rank, shape, value

aten = torch.ops.aten


def _is(node: Any, kind: Any) -> bool:
    return is_tensor(node) and packet(node) is kind and not (node.kwargs or info(node).in_place)


def _finite_maximum(node: Any) -> fx.Node | None:
    """The `amax` in `where(amax.abs() == inf, 0, amax)`."""
    if not (_is(node, aten.where) and is_zero(arg(node, 1)) and _is(peak := arg(node, 2), aten.amax)):
        return None
    tests = _is(test := first(node), aten.eq) and arg(test, 1) == math.inf and _is(first(test), aten.abs)
    return peak if tests and first(first(test)) is peak and arg(peak, 2, "keepdim", False) else None


def _arguments(node: fx.Node) -> tuple[Any, ...] | None:
    """Those of `logsumexp`, if the node is `log(sum(exp(x - m))) + m`."""
    nodes = [node]
    for kind in (aten.log, aten.sum, aten.exp, aten.sub):
        if not _is(first(nodes[-1]), kind):
            return None
        nodes.append(first(nodes[-1]))
    total, (source, shift), added = nodes[2], nodes[4].args, arg(node, 1)
    if (peak := _finite_maximum(shift)) is None or first(peak) is not source or not is_tensor(added):
        return None
    dims = [sorted(dim % rank(first(peak)) for dim in arg(each, 1, "dim") or ()) for each in (total, peak)]
    is_same = shape(added) == shape(total) and (first(added) if _is(added, aten.squeeze) else added) is shift
    # With a node detached or taken without gradients, the gradient is another.
    flows = {value(each).requires_grad for each in (*nodes, first(peak), added)}
    is_whole = is_same and dims[0] and dims[0] == dims[1] and len(flows) == 1
    return (source, dims[0], arg(total, 2, "keepdim", False)) if is_whole else None


def join_log_sums(aten_graph: AtenGraph) -> None:
    """The pass."""
    for node in aten_graph.module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if _is(node, aten.add) and (found := _arguments(node)) is not None:
            node.target, node.args = aten.logsumexp.default, found
    aten_graph.drop_unused()
