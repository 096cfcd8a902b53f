"""Recognises the entropy of the weights: a sum over whole rows of `p * log(p)`, in its usual spellings."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.readers.dims import Dims, behind_copies, is_copy, keeps_rows, reduced_dims
from inductor_ext.patterns.trace.graph import arg, first, is_tensor, packet, rank, shape, value

aten = torch.ops.aten

_UNITS = {aten.log: 1.0, aten.log2: 1 / math.log(2)}
_LEAST = -1e30  # stands for the logarithm of zero where `0 * log(0)` is to be 0


@dataclass(frozen=True)
class Logarithm:
    """`unit * max(log(p + epsilon), least)`."""

    unit: float = 1.0
    epsilon: float = 0.0
    least: float = -math.inf
    # If it is written as `s - logsumexp(s)`, that sum's type. Beside a huge mask it rounds to the largest score.
    sum_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Entropy:
    """`node` sums or averages `factor * p * logarithm(p)`. The weights and then the terms go through `nodes`."""

    node: fx.Node
    factor: float
    logarithm: Logarithm
    nodes: tuple[fx.Node, ...]
    inner: tuple[fx.Node, ...]


def _small_number(given: object) -> float | None:
    return float(given) if isinstance(given, (int, float)) and 0 < given <= 0.1 else None


def _lower_bound(node: fx.Node) -> float | None:
    is_bounded = packet(node) in (aten.clamp, aten.clamp_min) and arg(node, 2, "max") is None
    return float(bound) if is_bounded and isinstance(bound := arg(node, 1, "min"), (int, float)) else None


class _Matcher:
    def __init__(self, softmax: SoftmaxMatch, keys: Dims) -> None:
        self.softmax, self.keys = softmax, keys
        self.factor = 1.0
        self.passed: list[fx.Node] = []

    def unscaled(self, node: fx.Node) -> fx.Node:
        """Behind copies, signs and constant factors."""
        while True:
            by = arg(node, 1) if packet(node) in (aten.mul, aten.div) and not node.kwargs else None
            if isinstance(by, (int, float)) and by != 0:
                self.factor *= by if packet(node) is aten.mul else 1 / by
            elif packet(node) is aten.neg:
                self.factor = -self.factor
            elif not is_copy(node):
                return node
            self.passed.append(node)
            node = first(node)

    def behind_views(self, node: fx.Node, scales: bool) -> tuple[fx.Node, list[fx.Node]]:
        nodes: list[fx.Node] = []
        while True:
            node = self.unscaled(node) if scales else behind_copies(node, self.passed)
            if not keeps_rows(node, self.keys):
                return node, nodes
            self.passed.append(node)
            nodes.insert(0, node)
            node = first(node)

    def of_weights(self, node: fx.Node, weights: fx.Node, unit: float, least: float) -> Logarithm | None:
        """The logarithm of `node`, if that is the weights, perhaps kept away from zero."""
        node, found = behind_copies(node, self.passed), Logarithm(unit, least=least)
        if node is weights:
            return found
        bound, is_bounded = _small_number(arg(node, 1, "min")), _lower_bound(node) is not None
        if bound is None or not (is_bounded or (packet(node) is aten.add and not node.kwargs)):
            return None
        self.passed.append(node)
        found = Logarithm(unit, least=math.log(bound)) if is_bounded else Logarithm(unit, epsilon=bound)
        return found if behind_copies(first(node), self.passed) is weights else None

    def of_scores(self, node: fx.Node) -> Logarithm | None:
        """The logarithm that `node` is, if it is the log-softmax of the scores, perhaps with a lower bound."""
        softmax, logits, found = self.softmax, behind_copies(self.softmax.logits), Logarithm()
        if (bound := _lower_bound(node)) is not None and bound < 0:
            node, found = behind_copies(first(node), self.passed), Logarithm(least=max(bound, _LEAST))
            self.passed.append(node)
        if packet(node) is aten._log_softmax:
            dims: tuple[int, ...] = (arg(node, 1) % rank(node),)
        elif packet(node) is aten.sub and not node.kwargs and is_tensor(total := arg(node, 1)):
            if packet(total) is not aten.logsumexp or rank(total) != rank(node):
                return None
            flows = value(total).requires_grad == value(first(node)).requires_grad
            dims = reduced_dims(total) if flows and behind_copies(first(total), self.passed) is logits else ()
            found = replace(found, sum_dtype=value(total).dtype)
        else:
            return None
        return found if dims == (softmax.dim,) and behind_copies(first(node), self.passed) is logits else None

    def is_weights(self, node: fx.Node) -> bool:
        """Also if they are computed again, from the scores or their log-softmax, as `Categorical` does."""
        if node is self.softmax.probs:
            return True
        is_softmax = packet(node) is aten._softmax and arg(node, 1) % rank(node) == self.softmax.dim
        # A further site takes the softmax's own scores, which may be detached where these are not.
        is_cut_off = value(node).requires_grad and not value(self.softmax.logits).requires_grad
        if is_cut_off or not (is_softmax or packet(node) is aten.exp):
            return False
        self.passed.append(node)
        source = behind_copies(first(node), self.passed)
        if is_softmax and source is behind_copies(self.softmax.logits):
            return True
        self.passed.append(source)
        found = self.of_scores(source)
        # Where the log-sum-exp is rounded, only a softmax makes a row's sum 1 again.
        return found is not None and found.least == -math.inf and (is_softmax or found.sum_dtype is None)

    def product(self, term: fx.Node, left: fx.Node, right: fx.Node) -> tuple[fx.Node, Logarithm | None]:
        weights = self.unscaled(left)
        if packet(term) is aten.xlogy:
            return weights, self.of_weights(right, weights, 1.0, _LEAST)
        logarithm = self.unscaled(right)
        self.passed.append(logarithm)
        if packet(logarithm) in _UNITS:
            return weights, self.of_weights(first(logarithm), weights, _UNITS[packet(logarithm)], -math.inf)
        return weights, self.of_scores(logarithm) if self.is_weights(weights) else None

    def match(self, node: fx.Node, order: int) -> Entropy | None:
        term, later = self.behind_views(first(node), scales=True)
        factors = [each for each in term.args if isinstance(each, fx.Node)][::order]
        if packet(term) is aten.special_entr:
            weights, logarithm = behind_copies(first(term), self.passed), Logarithm(unit=-1.0, least=_LEAST)
        elif packet(term) in ((aten.mul, aten.xlogy) if order == 1 else (aten.mul,)) and len(factors) == 2:
            # With one factor detached, the gradient is not the entropy's.
            if len({(shape(each), value(each).requires_grad) for each in factors}) > 1:
                return None
            weights, logarithm = self.product(term, *factors)  # type: ignore[assignment]
        else:
            return None
        source, earlier = self.behind_views(weights, scales=False)
        if logarithm is None or not self.is_weights(source):
            return None
        return Entropy(node, self.factor, logarithm, (*earlier, *later), (*self.passed, term))


def entropy(node: fx.Node, softmax: SoftmaxMatch, keys: Dims) -> Entropy | None:
    if packet(node) not in (aten.sum, aten.mean) or keys.get(first(node)) not in reduced_dims(node):
        return None
    if not value(node).dtype.is_floating_point:
        return None
    return _Matcher(softmax, keys).match(node, 1) or _Matcher(softmax, keys).match(node, -1)
