"""Candidate sites: each softmax with the matmuls around it, and the checks that need no axes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import fx

from inductor_ext.patterns.decline import Decline, Edge
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.score import Chain, no_rule, talking_heads
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.trace import dtensor, views
from inductor_ext.patterns.trace.graph import AtenGraph, in_order, info, origin, packet, shape, time
from inductor_ext.patterns.trace.provenance import call_name, is_library_call

aten = torch.ops.aten


@dataclass
class Candidates:
    """The softmaxes of a graph that look like attention."""

    by_pv: dict[fx.Node, list[SoftmaxMatch]] = field(default_factory=lambda: defaultdict(list))
    near_misses: list[tuple[SoftmaxMatch, Decline]] = field(default_factory=list)  # these lack a matmul
    without_output: list[SoftmaxMatch] = field(default_factory=list)  # library calls of which only the rest is used


@dataclass(frozen=True)
class Summand:
    """One term of the weights that go into `pv`. Differential attention has two, and other attention one."""

    softmax: SoftmaxMatch
    pv: fx.Node
    path: frozenset[fx.Node]  # from the softmax up to `pv`, which is not in it
    all_paths: frozenset[fx.Node]  # those of all the terms

    def require_one_factor(self) -> None:
        """Declines unless the weights go into `pv` once, and meet those of other softmaxes through sums alone."""
        path, all_paths, pv = self.path, self.all_paths, self.pv
        if (objection := self.softmax.problem or _talking_heads(self.softmax)) is not None:
            raise objection
        if len(path.intersection(pv.all_input_nodes)) != 1 or len(all_paths.intersection(matmuls.factors(pv))) != 1:
            advice = "multiply them with the values first, as in `p @ (p @ v)`"
            raise Decline("the attention weights are used twice in one product", pv, advice)
        for node in path:
            joins = any(each in all_paths and each not in path for each in node.all_input_nodes)
            is_sum = packet(node) in (aten.add, aten.sub) and all_paths.issuperset(node.all_input_nodes)
            if joins and not is_sum:
                advice = "add the weights, or add the scores under one softmax"
                raise Decline("the weights of two softmaxes are combined by more than a sum", node, advice)

    def ranked_qks(self, taken: Collection[fx.Node]) -> list[fx.Node]:
        """The matmuls that may be of the queries and the keys, likeliest first."""

        def rearrangements(qk: fx.Node) -> int:
            """Terms for relative positions are shifted or gathered, and come later."""
            path = matmuls.between(qk, self.softmax.logits)
            return sum(not views.keeps_all(node) or packet(node) in (aten.gather, aten.index) for node in path)

        free = (qk for qk in matmuls.qk_candidates(self.softmax) if qk not in taken)
        return sorted(free, key=lambda qk: (rearrangements(qk), time(qk)))

    def other_use(self, qk: fx.Node) -> Decline | None:
        """Why the site cannot be fused alone, if anything else reads its weights or its scores."""
        softmax, scores = self.softmax, {*matmuls.between(qk, self.softmax.logits), *self.softmax.inner}
        of_weights = matmuls.other_use(set(self.path), {self.pv, *self.all_paths}, "weights")
        return of_weights or matmuls.other_use(scores, {softmax.probs}, "scores")

    def chain_from(self, qk: fx.Node, aten_graph: AtenGraph) -> Chain:
        softmax, score_path = self.softmax, matmuls.between(qk, self.softmax.logits)
        return Chain(
            aten_graph,
            softmax,
            qk=qk,
            pv=self.pv,
            score_path=frozenset(score_path),
            weight_path=self.path,
            others=self.all_paths - self.path,
        )


def pair_with_matmuls(aten_graph: AtenGraph, softmaxes: list[SoftmaxMatch]) -> Candidates:
    """Groups softmaxes by the matmul that their weights go into. Those of routers and classifiers are left out."""
    found = Candidates()
    for softmax in softmaxes:
        if origin(softmax.probs) in aten_graph.unreadable:
            continue
        qks, pvs = matmuls.qk_candidates(softmax), matmuls.pv_candidates(softmax)
        if qks and pvs:
            found.by_pv[pvs[0]].append(softmax)
        elif qks and is_library_call(origin(softmax.probs)):
            found.without_output.append(softmax)
        elif (problem := _near_miss(softmax, qks, pvs)) is not None:
            found.near_misses.append((softmax, problem))
    return found


def summands(softmaxes: list[SoftmaxMatch], pv: fx.Node) -> list[Summand]:
    """The terms of the weights of `pv`: one for each softmax, or for each part that a softmax is cut into."""
    paths = [(softmax, path) for softmax in softmaxes for path in matmuls.weight_paths(softmax.probs, pv)]
    all_paths = frozenset().union(*(path for _, path in paths))
    return [Summand(softmax, pv, path, all_paths) for softmax, path in paths]


def require_one_rank(aten_graph: AtenGraph, softmaxes: list[SoftmaxMatch], end: fx.Node) -> None:
    """Declines a product with values, or a reader, that a rank cannot compute from its own shards."""
    if not (aten_graph.exchanging or aten_graph.objections or dtensor.sharding_of(origin(end))):
        return
    for softmax in softmaxes:
        for node in in_order(matmuls.between(matmuls.qk_candidates(softmax)[0], end)):
            if node in aten_graph.objections:
                raise aten_graph.objections[node]
            if origin(node) in aten_graph.exchanging:
                raise dtensor.exchanges(call_name(origin(node)), node)
            if info(node).shards_a_replica:
                reason = f"its scores are a replicated DTensor, which `{call_name(origin(node))}` then shards"
                raise Decline(reason, node, "shard the queries over the heads or the batch too")


def looks_like_attention(softmax: SoftmaxMatch, pv: fx.Node) -> bool:
    """Whether a decline is worth reporting.

    A router's scores come from a plain matrix product, and its weights go into a batched one or a dense layer.
    """
    batched = any(map(matmuls.is_batched, matmuls.qk_candidates(softmax)))
    return batched or (packet(pv) is aten.mm and softmax.problem is None)


def _talking_heads(softmax: SoftmaxMatch) -> Decline | None:
    layer = matmuls.head_mixing_layer(softmax)
    return None if layer is None else talking_heads("a linear layer", layer)


def _near_miss(softmax: SoftmaxMatch, qks: list[fx.Node], pvs: list[fx.Node]) -> Decline | None:
    """Why a softmax without both matmuls is still attention, or None if it is not."""
    if softmax.problem is not None:
        return None
    if softmax.spelling.kind == "flex" and not qks:
        return Decline("its `score_mod` does not depend on the score", softmax.probs, "add the score to it")
    if (problem := _talking_heads(softmax)) is not None:
        return problem
    advice = "compile both products and the softmax together"
    if any(matmuls.is_batched(qk) and matmuls.leaves_graph(softmax, qk) for qk in qks):
        reason = "the attention weights leave the compiled graph before any product with values"
        advice += "; if SDPA computes the same attention beside it, use `weights @ values` in its place"
        return Decline(reason, softmax.probs, advice, Edge.OUTPUT)
    if any(matmuls.is_batched(pv) and matmuls.enters_graph(softmax, pv) for pv in pvs):
        reason = "the scores are computed outside the compiled graph or checkpointed region"
        return Decline(reason, softmax.probs, advice, Edge.INPUT)
    if not qks and any(1 not in shape(pv)[-2:] for pv in pvs) and (node := matmuls.other_scores(softmax)) is not None:
        reason = f"its scores come from `{matmuls.describe_call(node)}`, and not from a product of queries and keys"
        return Decline(reason, node, "write them as `q @ k.mT` plus biases, if they can be")
    node = matmuls.obstacle(softmax)
    return None if node is None else no_rule(node, is_before=time(node) < time(softmax.probs))
