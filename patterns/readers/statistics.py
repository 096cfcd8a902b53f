"""Recognises the log-sum-exp and the maximum of scores, over whole rows or more."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx

from inductor_ext.patterns.normalize.division import keeps_fractions
from inductor_ext.patterns.readers.dims import Dims, behind_copies, is_copy, is_exact_copy, reduced_dims
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.graph import arg, first, is_tensor, packet, shape, value

aten = torch.ops.aten


@dataclass(frozen=True)
class Statistic:
    """`node` is the log-sum-exp or the maximum of `scores` along `dims`, by way of the `inner` nodes."""

    node: fx.Node
    is_max: bool
    scores: fx.Node
    dims: tuple[int, ...]
    inner: tuple[fx.Node, ...] = ()
    adds_max: bool = False  # as `m + log(sum(exp(s - m)))`, which is NaN where `m` is infinite


def _maximum(node: fx.Node) -> Statistic | None:
    is_values = node.target is operator.getitem and node.args[1] == 0
    reduction = first(node) if is_values else node
    if packet(reduction) not in (aten.amax, aten.max) or len(reduction.all_input_nodes) != 1 or not is_tensor(node):
        return None
    if packet(reduction) is aten.max and is_tensor(arg(reduction, 1)):  # of a tensor and itself
        return None
    return Statistic(node, True, first(reduction), reduced_dims(reduction), (reduction,) if is_values else ())


def _lined_up(node: fx.Node, passed: list[fx.Node]) -> fx.Node:
    """The reduction behind copies, and behind views that only add or drop dimensions of size 1."""

    def sizes(each: fx.Node) -> list[object]:
        return [size for size in shape(each) if size != 1]

    while is_copy(node) or (packet(node) in views.RESHAPES and sizes(node) == sizes(first(node))):
        passed.append(node)
        node = first(node)
    return node


def row_shift(node: fx.Node, passed: list[fx.Node]) -> Statistic | None:
    """The maximum, if `node` is some scores less that of their own rows."""
    if packet(node) is not aten.sub or node.kwargs or not all(map(is_tensor, node.args)):
        return None
    scores, peak = node.args[:2]
    assert isinstance(scores, fx.Node) and isinstance(peak, fx.Node)
    if packet(peak) is aten.expand:
        passed.append(peak)
        peak = first(peak)
    found = _maximum(_lined_up(peak, passed))
    if found is None or behind_copies(found.scores, passed) is not behind_copies(scores):
        return None
    row = tuple(1 if dim in found.dims else size for dim, size in enumerate(shape(scores)))
    return found if shape(peak) == row and len(found.dims) == 1 else None


def _log_of_sum(node: fx.Node) -> Statistic | None:
    if packet(node) is not aten.log:
        return None
    passed: list[fx.Node] = []
    total = _lined_up(first(node), passed)
    if packet(total) is not aten.sum or not value(total).dtype.is_floating_point:
        return None
    powers = behind_copies(first(total), passed)
    if packet(powers) is not aten.exp:
        return None
    return Statistic(node, False, first(powers), reduced_dims(total), (*passed, total, powers))


def _with_max_added(node: fx.Node) -> Statistic | None:
    if packet(node) is not aten.add or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    if any(shape(each) != shape(node) for each in node.all_input_nodes):
        return None
    for peak, rest in (node.all_input_nodes, node.all_input_nodes[::-1]):
        passed: list[fx.Node] = []
        if (found := _log_of_sum(_lined_up(rest, passed))) is None:
            continue
        shifted = behind_copies(found.scores, passed)
        shift = row_shift(shifted, passed)
        if shift is None or shift.dims != found.dims or shift.node is not _lined_up(peak, passed):
            continue
        # The gradients through the maximum cancel only if it is detached in both places or in neither.
        flows = [value(each).requires_grad for each in (peak, arg(shifted, 1))]
        if flows[0] == flows[1] and value(rest).requires_grad == value(first(shifted)).requires_grad:
            inner = (*passed, *found.inner, found.node, shifted)
            return Statistic(node, False, first(shifted), found.dims, inner, adds_max=True)
    return None


def statistic(node: fx.Node, keys: Dims) -> Statistic | None:
    if not is_tensor(node) or not keeps_fractions(node):
        return None
    if packet(node) is aten.logsumexp:
        found: Statistic | None = Statistic(node, False, first(node), reduced_dims(node))
    else:
        found = _maximum(node) or _with_max_added(node) or _log_of_sum(node)
    return found if found is not None and keys.get(found.scores) in found.dims else None


def same_scores(logits: fx.Node, keys: Dims) -> list[fx.Node]:
    """The tensors whose statistics the softmax's own site computes. Their rows are in the order of `logits`."""
    found = [node := logits]
    while node.args and is_tensor(source := first(node)) and source in keys:
        is_reshape = packet(node) in views.RESHAPES and shape(source)[keys[source]] == shape(node)[keys[node]]
        if row_shift(node, []) is not None:
            found.clear()
        elif not (is_reshape or is_exact_copy(node)):
            break
        found.append(node := source)
    return found
