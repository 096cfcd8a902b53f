"""Tells, in a joint graph, the attention that Inductor's own rewrite gets right from what only looks like it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten, prims = torch.ops.aten, torch.ops.prims

_REACH = 12  # operations from a product to the exponential: more than any of Inductor's patterns has
_COPIES = (aten.view.default, aten.expand.default, aten.clone.default, prims.convert_element_type.default)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_HEADS_FIRST = [0, 2, 1, 3]


def follows_product(exp: fx.Node) -> bool:
    """Whether a batched product leads to it, element by element."""
    near = {exp}
    for _ in range(_REACH):
        near = {source for node in near if _is_elementwise(node) for source in node.all_input_nodes}
        if any(node.target is aten.bmm.default for node in near):
            return True
    return False


def _is_elementwise(node: fx.Node) -> bool:
    moves = node.target in _COPIES or getattr(node.target, "is_view", False)
    return moves or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _keeps_matrices(node: fx.Node) -> bool:
    """Whether it only copies, casts or scales each matrix of its first argument."""
    is_scaling = node.target in _SCALINGS and isinstance(node.args[1], (int, float))
    if not (is_scaling or node.target in _COPIES):
        return False
    before, after = (list(each.meta["val"].shape[-2:]) for each in (node.all_input_nodes[0], node))
    return statically_known_true(sym_eq(before, after))


def _source(node: Any) -> Any:
    while _keeps_matrices(node):
        node = node.all_input_nodes[0]
    return node


def _is_along_rows(reduction: Any, of: Any) -> bool:
    return reduction.args[0] is of and list(reduction.args[1]) in ([-1], [of.meta["val"].dim() - 1])


def _is_permuted_as(operand: Any, expected: Sequence[list[int]]) -> bool:
    """Whether the last permutations of a product's operand are the `expected` ones, as far as it has any."""
    for order in expected:
        operand = _source(operand)
        if operand.target is not aten.permute.default:
            break
        if [dim % len(operand.args[1]) for dim in operand.args[1]] != order:
            return False
        operand = operand.args[0]
    return True


def _products_after(weights: fx.Node) -> list[fx.Node]:
    """Those that take the weights as they are, or after dropout, for their first factor."""
    found, queue = [], [weights]
    for node in queue:
        for user in node.users:
            if user.target is aten.bmm.default and user.args[0] is node:
                found.append(user)
            elif user.target is aten.mul.Tensor or _keeps_matrices(user):
                queue.append(user)
    return found


def is_plain_attention(exp: fx.Node) -> bool:
    """Whether it is that of `softmax(q @ k.mT * scale) @ v`, along the rows, and with the usual order of heads."""
    shifted: Any = exp.args[0]
    if shifted.target is not aten.sub.Tensor or getattr(shifted.args[1], "target", None) is not aten.amax.default:
        return False
    scores, peak = shifted.args
    sums = [user for user in exp.users if user.target is aten.sum.dim_IntList]
    if not (_is_along_rows(peak, scores) and len(sums) == 1 and _is_along_rows(sums[0], exp)):
        return False
    qk, pvs = _source(scores), [pv for weights in sums[0].users for pv in _products_after(weights)]
    if qk.target is not aten.bmm.default or not pvs:
        return False
    rank = _source(qk.args[1]).meta["val"].dim()
    transposed = [*range(rank - 2), rank - 1, rank - 2]
    pv = min(pvs)  # the backward's come later
    operands = (qk.args[0], [_HEADS_FIRST]), (qk.args[1], [transposed, _HEADS_FIRST]), (pv.args[1], [_HEADS_FIRST])
    return all(_is_permuted_as(*each) for each in operands)
