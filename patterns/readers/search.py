"""Accounts for every use of a softmax's scores and weights, or declines: no site ever holds those matrices."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from inductor_ext.patterns import pointwise
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.readers.dims import Dims, follow, is_copy, is_rearrangement, reduced_dims
from inductor_ext.patterns.readers.entropy import Entropy, entropy
from inductor_ext.patterns.readers.statistics import Statistic, statistic
from inductor_ext.patterns.readers.sums import WeightSums, is_sum, summed
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    arg,
    in_order,
    info,
    is_tensor,
    opaque,
    origin,
    packet,
    rank,
    shape,
    value,
)
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.symints import typical

aten = torch.ops.aten

_MAX_VALUE_WIDTH = 512  # wider factors are other matrices of weights, as in attention rollout
# What stands between a reduction and the end of a written-out statistic.
_IN_STATISTICS = (aten.log, aten.add, aten.sum, aten.max, operator.getitem, aten._to_copy, aten.detach, *views.RESHAPES)


@dataclass
class Readers:
    """All that reads one softmax's matrices."""

    keys: Dims
    queries: Dims
    pvs: list[fx.Node]  # the products with values
    statistics: list[Statistic] = field(default_factory=list)
    entropies: list[Entropy] = field(default_factory=list)
    sums: list[WeightSums] = field(default_factory=list)
    passed: set[fx.Node] = field(default_factory=set)  # what is needless once they are all served

    @property
    def nodes(self) -> list[fx.Node]:
        readers: list[Statistic | Entropy | WeightSums] = [*self.statistics, *self.entropies, *self.sums]
        return [reader.node for reader in readers]


def _directions(softmax: SoftmaxMatch, qk: fx.Node) -> tuple[Dims, Dims] | None:
    """Where the keys go, and the queries."""
    columns, rows = follow(qk, -1), follow(qk, -2)
    for keys, queries in ((columns, rows), (rows, columns)):
        if keys.get(softmax.logits) == softmax.dim == keys.get(softmax.probs):
            return keys, queries
    return None


def passes_gradient(use: fx.Node) -> bool:
    """Whether a gradient may come back from this use of a tensor."""
    queue, seen = [use], {use}
    for node in queue:
        if node.target is opaque:
            if call_name(origin(node)) not in ("item", "tolist"):
                return True
        elif not is_tensor(node) or value(node).requires_grad:
            queue.extend(fresh := node.users.keys() - seen)
            seen |= fresh
    return False


def _depends_on_strides(part: fx.Node) -> bool:
    """Whether it would show if a slice were dense. `reshape` would then share memory with it, where it copies now."""
    aliases, uses = [part], list[fx.Node]()
    for node in aliases:
        for user in node.users:
            is_alias = is_tensor(user) and value(user).storage == value(part).storage
            (aliases if is_alias and user not in aliases else uses).append(user)
    is_copied = any(packet(use) is aten.clone and call_name(origin(use)) != "clone" for use in uses)
    return (is_copied and len(uses) > 1) or any(packet(node) is aten.as_strided for node in aliases)


class _Search:
    def __init__(self, aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, readers: Readers) -> None:
        self.aten_graph, self.softmax, self.qk, self.readers, self.keys = aten_graph, softmax, qk, readers, readers.keys
        self.weights = {softmax.probs}  # and the matrices that are made from them
        for node in in_order(self.keys):
            if self.weights.intersection(node.all_input_nodes):
                self.weights.add(node)
        readers.pvs += [
            pv for pv in matmuls.pv_candidates(softmax) if pv not in readers.pvs and self._weighs_values(pv)
        ]
        self.inside = {*matmuls.between(qk, softmax.logits), *softmax.inner, softmax.probs}
        self.inside.update(node for pv in readers.pvs for node in matmuls.between(softmax.probs, pv))
        self.reductions: dict[fx.Node, Statistic | Entropy] = {}

    def _weighs_values(self, product: fx.Node) -> bool:
        left, right = matmuls.factors(product)
        if packet(product) not in (aten.bmm, aten.mm) or (left in self.weights) == (right in self.weights):
            return False
        weights, values, last = (left, right, -1) if left in self.weights else (right, left, -2)
        if matmuls.between(self.softmax.probs, values):
            return False
        is_square = shape(product)[last] == shape(weights)[last] and not shape(product)[last].is_Integer
        is_narrow = typical(value(product).shape[last]) <= _MAX_VALUE_WIDTH and not is_square
        is_whole = all(map(views.keeps_all, matmuls.between(self.softmax.probs, weights)))
        return self.keys[weights] == last % rank(weights) and is_narrow and is_whole

    def _find_reductions(self, takes_entropies: bool) -> None:
        near = [user for node in self.keys for user in node.users if user not in self.keys]
        for node in near:
            if packet(node) in _IN_STATISTICS and len(near) < 4 * len(self.keys) + 32:
                near += [user for user in node.users if user not in near and user not in self.keys]
        inner: set[fx.Node] = set()
        for node in reversed(in_order(near)):
            if node in inner:
                continue
            found = statistic(node, self.keys) or (entropy(node, self.softmax, self.keys) if takes_entropies else None)
            if found is not None and not (isinstance(found, Statistic) and found.scores in self.weights):
                self.reductions[node] = found
                inner.update(found.inner)
        self.inside |= inner

    def _other_uses(self, node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Of a reduction, which the softmax itself or another reduction may use too: what is read, and by whom."""
        for user in node.users:
            if user in self.keys and user in self.inside:
                continue
            if user in self.inside and not info(user).in_place:
                yield from self._other_uses(user)
            elif not getattr(self.reductions.get(user), "adds_max", False):
                yield node, user

    def _add_reduction(self, found: Statistic | Entropy) -> None:
        uses = list(self._other_uses(found.node))
        if isinstance(found, Entropy):
            self.readers.entropies.append(found)
        elif uses:
            users = (user for read, user in uses if not is_tensor(read) or value(read).requires_grad)
            if found.is_max and value(found.node).requires_grad and any(map(passes_gradient, users)):
                raise Decline("the largest score is used with its gradient", found.node, "detach it")
            self.readers.statistics.append(found)

    def _walk_scores(self) -> None:
        queue = [self.qk]
        for node in queue:
            for user in node.users:
                if user in queue or user in self.reductions or user in self.weights:
                    continue
                is_step = views.is_layout(user) or pointwise.is_pointwise(user) or packet(user) is aten.detach
                if user in self.inside or (is_step and user in self.keys):
                    queue.append(user)
                elif node in self.softmax.inner and packet(node) is aten.sum:
                    raise Decline("the sum of the exponentials has other uses", node, "use `scores.logsumexp(-1)`")
                else:
                    raise matmuls.shared(node, user, "scores")
        self.readers.passed.update(queue)
        # Beside the softmax, the scores may meet the weights only in an entropy.
        for node in queue:
            for user in self.weights.intersection(node.users) - self.inside:
                raise matmuls.shared(node, user, "scores")

    def _is_linear_step(self, node: fx.Node, source: fx.Node) -> bool:
        if (
            node not in self.keys
            or info(node).in_place
            or shape(node)[self.keys[node]] != shape(source)[self.keys[source]]
        ):
            return False
        if packet(node) not in (aten.mul, aten.div):
            return is_copy(node) or is_rearrangement(node)
        factor = arg(node, 0) if packet(node) is aten.mul and arg(node, 1) is source else arg(node, 1)
        is_apart = not (isinstance(factor, fx.Node) and matmuls.between(self.qk, factor))
        return is_apart and shape(node) == shape(source) and not node.kwargs

    def _is_given(self, node: fx.Node) -> bool:
        """Whether the Dynamo graph can be handed another tensor for it."""
        is_held = value(node).visible is not None or info(node).is_moved_result
        return is_held or origin(node) is origin(self.softmax.probs)

    def _sums_of_part(self, weights: fx.Node, cuts: list[fx.Node]) -> list[WeightSums] | None:
        """What serves the uses of a slice of the weights. None if that takes all of them."""
        found: list[WeightSums] = []
        for user in cuts[-1].users:
            if is_sum(user):
                further = [sums] if (sums := summed(user, weights, cuts)) else None
            elif packet(user) in (aten.slice, aten.select) or is_copy(user):
                further = self._sums_of_part(weights, [*cuts, user])
            else:
                further = None
            if further is None:
                may_stand_in = self._is_given(cuts[-1]) and not _depends_on_strides(cuts[-1])
                sums = summed(cuts[-1], weights, cuts) if may_stand_in else None
                return [sums] if sums and sums.dims else None
            found += further
        return found

    def _sums_of(self, node: fx.Node) -> list[WeightSums] | None:
        """What serves the uses of these weights. None if that takes the weights, and only a call's inside has them."""
        others = [user for user in node.users if user not in self.inside and user not in self.reductions]
        if others and info(node).must_materialize:
            advice = "put a hook on the queries, the keys, the values or the output instead"
            raise Decline("the attention weights have other uses, and a hook or an assignment", node, advice)
        found: list[WeightSums] = []
        for user in others:
            if is_sum(user):
                further: list[WeightSums] | None = [WeightSums(user, node, reduced_dims(user))]
            elif packet(user) in (aten.slice, aten.select):
                further = self._sums_of_part(node, [user])
            else:
                further = self._sums_of(user) if self._is_linear_step(user, node) else None
            # Each part takes a pass over all the weights, so many parts are better cut from one tensor.
            if further is None or sum(bool(each.windows) for each in (*found, *further)) > 2:
                return [WeightSums(node, node, ())] if self._is_given(node) else None
            found += further
        return found

    def _walk_weights(self) -> None:
        for node in in_order(self.weights & self.inside):
            if (found := self._sums_of(node)) is None:
                raise matmuls.shared(node, next(user for user in node.users if user not in self.inside), "weights")
            self.readers.sums += found
        for sums in self.readers.sums:
            if not is_sum(sums.node) and self.aten_graph.writes.get(value(sums.node).storage):
                raise Decline("the attention weights are kept, and changed in place", sums.node, "do it out of place")
        self.readers.passed |= self.weights & self.inside

    def _require_one_way(self) -> None:
        """The scores may reach a product only through the softmax or a statistic: nothing else of them is computed."""
        served: list[Statistic | Entropy] = [*self.readers.statistics, *self.readers.entropies]
        ends = {self.softmax.probs, *(each.node for each in served)}
        for pv in self.readers.pvs:
            if pv in (reached := matmuls.reached_around(ends, self.qk, pv)):
                culprit = in_order(reached & matmuls.between(self.softmax.probs, pv))[0]
                advice = "make the mask or the factor without the scores, or apply it before the softmax"
                raise Decline("the weights are changed by a function of their own scores", culprit, advice)

    def run(self, takes_entropies: bool) -> Readers:
        self._find_reductions(takes_entropies)
        self._walk_scores()
        self._walk_weights()
        for node in in_order(self.reductions):
            self._add_reduction(self.reductions[node])
        self._require_one_way()
        for node in self.readers.nodes:
            if info(node).in_place:
                raise Decline(f"`{matmuls.describe_call(node)}` makes a statistic in place", node, "use a new tensor")
        return self.readers


def find_readers(aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, pv: fx.Node | None) -> Readers | None:
    """None if the rows cannot be followed from `qk` to the weights."""
    if shape(softmax.logits)[softmax.dim] == 1 or 0 in shape(softmax.logits):
        raise Decline("its scores or weights have other uses, and it has only one key or no scores", softmax.probs)
    if (directions := _directions(softmax, qk)) is None:
        return None

    def search(takes_entropies: bool) -> Readers:
        return _Search(aten_graph, softmax, qk, Readers(*directions, [pv] if pv else [])).run(takes_entropies)

    found = search(not softmax.zero_dead_rows)  # a row of zeros has no logsumexp to take its entropy from
    if found.entropies and any(not sums.dims for sums in found.sums):
        with contextlib.suppress(Decline):
            return search(False)  # weights that are kept anyway give their entropy for less
    return found
