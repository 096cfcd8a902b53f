"""Writes each reader as attention, so that the usual kernels compute it and the usual guard checks it.

- A statistic of other scores than the softmax's is that of a site on those scores, whose values add up to 1.
- The weights, or sums of them, are the gradient of `sum((weights * probe) @ values)` for a `probe` of their shape.
- The sum of `p * log(p)` is `1 - sum(p * (1 - log(p)))`, whose positive terms are the exponentials of new scores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from inductor_ext.ir.shapes import contiguous, dense_strides
from inductor_ext.patterns.arithmetic import NARROW
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.score import Chain, RowStatistics
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.readers.dims import by_row, is_exact_copy, keeps_rows, not_one, reduced_dims, replay
from inductor_ext.patterns.readers.entropy import Entropy
from inductor_ext.patterns.readers.search import Readers
from inductor_ext.patterns.readers.statistics import Statistic, same_scores
from inductor_ext.patterns.readers.sums import WeightSums, Window
from inductor_ext.patterns.trace.extension import Extension, extending
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    call_result,
    first,
    info,
    memory_order,
    origin,
    packet,
    rank,
    shape,
    value,
)

aten = torch.ops.aten

# Kernels round as eager does only in rows whose scores all lie far below zero. Shifted rows are kept down there.
_MASKED_ROW, _KEPT_DOWN = -1000.0, 2048.0
_VALUE_COLUMNS = 8  # the fewest 16-bit numbers that TMA takes as a row


@dataclass(frozen=True)
class Probe:
    """The factor on a site's weights, and its gradient."""

    factor: fx.Node
    sums: fx.Node
    is_rearranged: bool  # whether the weights have another shape than the softmax gave them


@dataclass(frozen=True)
class DerivedChain:
    """A site that the user did not write. It is computed just before `reader`."""

    chain: Chain
    reader: fx.Node
    purpose: str
    probe: Probe | None = None


def chain_between(aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, pv: fx.Node) -> Chain:
    scores, weights = matmuls.between(qk, softmax.logits), matmuls.between(softmax.probs, pv) - {pv}
    return Chain(aten_graph, softmax, qk, pv, frozenset(scores), frozenset(weights), others=frozenset())


def _laid_out_like(tensor: Tensor, node: fx.Node) -> Tensor:
    """With the shape, the type and the strides that views which follow may rely on."""
    order, known = memory_order(node), value(node)
    tensor = (tensor if known.requires_grad else tensor.detach()).reshape(known.shape).to(known.dtype)
    if order == tuple(sorted(order)):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _count(reduction: fx.Node) -> int | torch.SymInt:
    return math.prod(value(first(reduction)).shape[dim] for dim in reduced_dims(reduction))


def _outside(window: Window, weights: Tensor) -> Tensor:
    positions = torch.arange(weights.shape[window.dim], device=weights.device)
    is_outside: Tensor = (positions < window.start) | (positions >= window.start + window.length)
    return is_outside.view(weights.shape[window.dim], *[1] * (weights.dim() - window.dim - 1))


def _as_rounded(log_sums: Tensor, peaks: Tensor, dtype: torch.dtype) -> Tensor:
    """What `logsumexp` exceeds a row's maximum by, and its gradient. In a wholly masked row, rounding decides both."""
    exact = log_sums.detach()
    rounded = (peaks + exact).to(dtype).float() - peaks
    return torch.where(peaks < _MASKED_ROW, rounded + (exact - rounded).exp() * (log_sums - exact), log_sums)


class Derivation:
    """The further chains of one softmax, and a stand-in for each reader that is made from their results.

    If it `shares`, the softmax's first site gives the statistics of its own scores: see `own_statistics`.
    """

    def __init__(self, aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, readers: Readers, shares: bool):
        self.aten_graph, self.softmax, self.qk, self.readers, self.keys = aten_graph, softmax, qk, readers, readers.keys
        self.chains: list[DerivedChain] = []
        self.stand_ins: dict[fx.Node, fx.Node] = {}
        self.own_statistics: RowStatistics | None = None
        self.own_readers: list[fx.Node] = []
        self._shares, self._same = shares, same_scores(softmax.logits, self.keys)
        self._dtype = softmax.spelling.operand_dtype or value((*readers.pvs, qk)[0]).dtype
        by_scores: dict[fx.Node, list[Statistic | Entropy]] = {}
        for found in readers.statistics:
            by_scores.setdefault(self._source(found)[0], []).append(found)
        for each in readers.entropies:
            by_scores.setdefault(self._same[-1], []).append(each)
        for scores, group in by_scores.items():
            self._serve(scores, group)
        for sums in readers.sums:
            self._serve_sums(sums)

    def _source(self, found: Statistic) -> tuple[fx.Node, fx.Node, list[fx.Node]]:
        """The scores to make a site on, a view of them, and the nodes from that view to the statistic."""
        node, nodes = found.scores, list[fx.Node]()
        while node not in self._same and (keeps_rows(node, self.keys) or is_exact_copy(node)):
            nodes.insert(0, node)
            node = first(node)
        return self._same[-1] if node in self._same else node, node, nodes

    def _chain(self, extension: Extension, softmax: SoftmaxMatch, weights: Tensor, like: fx.Node) -> Chain:
        """Multiplies `weights`, which are laid out as `like`, with values that add up to 1 in each row."""
        keys = self.keys[like]
        others = [dim for dim in range(weights.dim()) if dim != keys]
        queries = self.readers.queries.get(like)
        others.append(others.pop(others.index(queries) if queries in others else -1))
        *batch, rows, length = (weights.shape[dim] for dim in (*others, keys))
        matrices = weights.permute(*others, keys).reshape(math.prod(batch), rows, length)
        values = torch.full((1, length, _VALUE_COLUMNS), 1 / _VALUE_COLUMNS, dtype=weights.dtype, device=weights.device)
        pv = extension.read(torch.bmm(matrices, values.expand(math.prod(batch), -1, -1)))
        # On DTensors it is sharded as the weights are, also where its reader adds up the ranks' parts.
        info(pv).call_result = call_result(self.softmax.probs)
        return chain_between(self.aten_graph, softmax, self.qk, pv)

    def _results(self, extension: Extension, scores: fx.Node, dim: int, requires_grad: bool) -> RowStatistics:
        sizes = [1 if at == dim else size for at, size in enumerate(value(scores).shape)]
        layout = (*contiguous(sizes, torch.float32), value(scores).device)
        return RowStatistics(scores, dim, extension.result(*layout, requires_grad), extension.result(*layout, False))

    def _site_on(
        self, extension: Extension, logits: Tensor, like: fx.Node, reader: fx.Node, purpose: str
    ) -> RowStatistics:
        dim, node = self.keys[like], extension.read(logits)
        is_safe = self.softmax.zero_dead_rows
        weights = aten._safe_softmax(logits, dim) if is_safe else aten._softmax(logits, dim, False)
        info(extension.read(weights)).spelling = self.softmax.spelling
        softmax = SoftmaxMatch(extension.read(weights), node, dim, zero_dead_rows=is_safe)
        results = self._results(extension, node, dim, value(node).requires_grad)
        chain = self._chain(extension, softmax, weights.to(self._dtype), like)
        self.chains.append(DerivedChain(replace(chain, statistics=results), reader, purpose))
        return results

    def _serve(self, scores: fx.Node, group: list[Statistic | Entropy]) -> None:
        """Serves the readers of one tensor's statistics."""
        if any(packet(node) in (aten.amax, aten.max) for node in matmuls.between(self.qk, scores)):
            reason = "a statistic is taken of scores from which a maximum was subtracted"
            raise Decline(reason, group[0].node, "take it of the scores as they were before")
        earliest = min((each.node for each in group), key=origin)
        flows = any(isinstance(x, Statistic) and not x.is_max and value(x.node).requires_grad for x in group)
        # A site goes before its first reader, where gradients may be off. One with a gradient cannot go there.
        frozen = [each for each in group if not self.aten_graph.grad_enabled[origin(each.node)]]
        is_own = self._shares and scores is self._same[-1]
        if flows and frozen and not is_own:
            self._serve(scores, frozen)
            self._serve(scores, [each for each in group if each not in frozen])
            return
        with extending(self.aten_graph, origin(earliest)) as extension:
            if is_own:
                results = self.own_statistics = self._results(extension, scores, self.keys[scores], flows)
                self.own_readers = [each.node for each in group]
            else:
                logits = extension.tensor(scores) if flows else extension.tensor(scores).detach()
                results = self._site_on(extension, logits, scores, earliest, "statistics of the scores")
        for each in group:
            with extending(self.aten_graph, origin(each.node)) as extension:
                if isinstance(each, Entropy):
                    found = self._entropy(extension, each, scores, results)
                else:
                    found = self._statistic(extension, each, results)
                # A copy, since readers share the site's results and the model may write over its own.
                self.stand_ins[each.node] = extension.read(_laid_out_like(found.clone(), each.node))

    def _statistic(self, extension: Extension, found: Statistic, results: RowStatistics) -> Tensor:
        (_, start, nodes), length = self._source(found), value(results.scores).shape[results.dim]
        peaks = extension.tensor(results.top)
        rows = peaks if found.is_max else extension.tensor(results.lse)
        if found.adds_max:
            rows = rows + (peaks - peaks)
        rows = replay(rows.reshape(by_row(start, self.keys, length)), nodes, self.keys, length)
        if dims := not_one(rows, found.dims):
            return rows.amax(dims) if found.is_max else rows.logsumexp(dims)
        return rows

    def _entropy(self, extension: Extension, found: Entropy, scores: fx.Node, results: RowStatistics) -> Tensor:
        """The log-sum-exp loses the sum beside a huge mask, so a first site finds that of the shifted rows."""
        logarithm, peaks = found.logarithm, extension.tensor(results.top)
        logits = extension.tensor(scores) if value(found.node).requires_grad else extension.tensor(scores).detach()
        rounds = any(value(node).dtype in NARROW for node in matmuls.between(self.qk, scores))
        down = (peaks < _MASKED_ROW) * _KEPT_DOWN if rounds else None

        def log_sum(logits: Tensor, purpose: str) -> Tensor:
            made = self._site_on(extension, logits if down is None else logits - down, scores, found.node, purpose)
            total = extension.tensor(made.lse) if down is None else extension.tensor(made.lse) + down
            info(extension.read(total)).must_materialize = True
            return total

        shifted = logits.float() - peaks
        logs = shifted - (row_sums := log_sum(shifted, "the sums of the rows, for their entropy"))
        inner = (logs.exp() + logarithm.epsilon).log() if logarithm.epsilon else logs
        if logarithm.sum_dtype is not None:
            subtracted = _as_rounded(row_sums, peaks, logarithm.sum_dtype)
            info(extension.read(subtracted)).must_materialize = True
            inner = shifted - subtracted
        # Eager's rounded scores, which the guard also tries, may put a weight well above 1.
        inner = inner.clamp_max(0.5)
        inner = inner if logarithm.least == -math.inf else inner.clamp_min(logarithm.least)
        rows = -log_sum(logs + (1 - inner).log(), "the entropy of the rows").expm1()
        length = value(scores).shape[results.dim]
        rows = replay(rows.reshape(by_row(self.softmax.probs, self.keys, length)), found.nodes, self.keys, length)
        total = rows.sum(reduced_dims(found.node)) * (found.factor * logarithm.unit)
        return total / _count(found.node) if packet(found.node) is aten.mean else total

    def _serve_sums(self, sums: WeightSums) -> None:
        weights, known, flows = sums.weights, value(sums.weights), value(sums.node).requires_grad
        is_rearranged = shape(weights) != shape(self.softmax.probs)
        sizes = [1 if dim in sums.dims else size for dim, size in enumerate(known.shape)]
        is_matrix = {self.keys[weights], self.readers.queries.get(weights, rank(weights) - 2)}.isdisjoint(sums.dims)
        dtype = known.dtype if is_matrix else torch.float32  # a sum over thousands of queries may overflow float16
        with extending(self.aten_graph, origin(sums.node)) as extension:
            factor = torch.ones([1] * len(sizes), dtype=dtype, device=known.device).expand(sizes)
            layout = sizes, dense_strides(sizes, memory_order(weights)), dtype, known.device
            probe = Probe(extension.read(factor), extension.result(*layout, flows), is_rearranged)
            info(probe.factor).must_materialize = True
            terms, total = extension.tensor(weights), extension.tensor(probe.sums)
            for window in sums.windows:
                if window.dim in sums.dims:
                    terms = terms.masked_fill(_outside(window, terms), 0)
                else:
                    total = total.narrow(window.dim, window.start, window.length)
            terms = (terms if flows else terms.detach()) * factor
            chain = self._chain(extension, self.softmax, terms.to(known.dtype), weights)
            if packet(sums.node) is aten.mean:
                total = total / _count(sums.node)
            self.stand_ins[sums.node] = extension.read(_laid_out_like(total, sums.node))
        is_summed = any(shape(weights)[dim] != 1 for dim in sums.dims)
        self.chains.append(DerivedChain(chain, sums.node, "sums of the weights" if is_summed else "the weights", probe))
