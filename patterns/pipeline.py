"""Every attention site of a shadow graph: described, or declined with a reason."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx

from inductor_ext.patterns.decline import Decline, failure
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.score import Chain, no_rule
from inductor_ext.patterns.match.softmax import SoftmaxMatch, find_softmaxes
from inductor_ext.patterns.match.solve import solve
from inductor_ext.patterns.rewrite.describe import MatchedSite, describe
from inductor_ext.patterns.rewrite.mutation import mark_checkpoints, materialize, smaller_forms
from inductor_ext.patterns.rewrite.replace import require_arguments
from inductor_ext.patterns.trace import dtensor, views
from inductor_ext.patterns.trace.graph import AtenGraph, in_order, origin, packet, time, value
from inductor_ext.patterns.trace.provenance import call_kind, call_name
from inductor_ext.patterns.trace.tracer import trace_graph

aten = torch.ops.aten


@dataclass
class MatchResult:
    """One site. Exactly one of `described` and `declined` is set."""

    call: fx.Node  # the Dynamo node of the softmax or library call
    kind: str
    matched: MatchedSite | None = None
    declined: Decline | None = None
    device: torch.device | None = None
    chain: list[str] = field(default_factory=list)


@dataclass
class _Taken:
    """What belongs to the sites matched so far. Later ones may read their results, and nothing before those."""

    results: set[fx.Node] = field(default_factory=set)
    products: set[fx.Node] = field(default_factory=set)


def find_sites(graph: fx.GraphModule) -> list[tuple[AtenGraph, list[list[MatchResult]]]]:
    """Sites that would copy more of an input than they need are matched again, up to its smallest form."""
    mark_checkpoints(graph)
    found = [(aten_graph, _sites_of(aten_graph)) for aten_graph in trace_graph(graph)]
    stops = [
        {name for group in groups for each in group if each.matched for name in smaller_forms(aten_graph, each.matched)}
        for aten_graph, groups in found
    ]
    if not any(stops):
        return found
    aten_graphs = trace_graph(graph)  # matching has changed the first ones
    for aten_graph, names in zip(aten_graphs, stops, strict=True):
        materialize(aten_graph, names)
    return [(aten_graph, _sites_of(aten_graph)) for aten_graph in aten_graphs]


def _sites_of(aten_graph: AtenGraph) -> list[list[MatchResult]]:
    """In the order of their results. The sites of one list add up to one output: they are fused all or none."""
    groups = [[MatchResult(call, call_kind(call), declined=problem)] for call, problem in aten_graph.unreadable.items()]
    by_product: dict[fx.Node, list[SoftmaxMatch]] = defaultdict(list)
    for softmax in find_softmaxes(aten_graph):
        if origin(softmax.probs) in aten_graph.unreadable:
            continue
        qk, pv = matmuls.qk_candidates(softmax), matmuls.pv_candidates(softmax)
        if qk and pv:
            by_product[pv[0]].append(softmax)
        elif (problem := _near_miss(softmax, qk, pv)) is not None:
            groups.append([_result(softmax, declined=problem)])
    taken = _Taken()
    for product in in_order(by_product):
        group = _match_group(aten_graph, product, by_product[product], taken)
        for matched in filter(None, (each.matched for each in group)):
            taken.results.add(matched.result)
            taken.products.add(product)
        groups.append(group)
    order = {node: position for position, node in enumerate(aten_graph.source.graph.nodes)}
    return sorted(filter(None, groups), key=lambda group: order[_last_call(group[-1])])


def _last_call(result: MatchResult) -> fx.Node:
    return origin(result.matched.result) if result.matched else result.call


def _result(softmax: SoftmaxMatch, matched: MatchedSite | None = None, declined: Decline | None = None) -> MatchResult:
    calls = dict.fromkeys(map(origin, matched.chain if matched else ()))
    device = value(softmax.probs).device
    return MatchResult(origin(softmax.probs), softmax.kind, matched, declined, device, list(map(call_name, calls)))


def _talking_heads(softmax: SoftmaxMatch) -> Decline | None:
    layer = matmuls.head_mixing_layer(softmax)
    advice = "no fused kernel can mix heads: it sees one at a time"
    return None if layer is None else Decline("a linear layer mixes the heads (talking heads)", layer, advice)


def _near_miss(softmax: SoftmaxMatch, qk: list[fx.Node], pv: list[fx.Node]) -> Decline | None:
    """Why a softmax without both products is still attention, or None if it is not."""
    if softmax.problem is not None:
        return None
    if softmax.kind == "flex" and not qk and (pv or softmax.statistics):
        return Decline("its `score_mod` does not depend on the score", softmax.probs)
    if softmax.statistics and not pv:
        return Decline("only its statistics are used, and not its output", softmax.probs)
    if (problem := _talking_heads(softmax)) is not None:
        return problem
    advice = "keep both products in one graph: look for a graph break"
    if any(matmuls.is_batched(node) and matmuls.leaves_graph(softmax, node) for node in qk):
        reason = "the attention weights leave the compiled graph before any product with values"
        return Decline(reason, softmax.probs, advice)
    if any(matmuls.is_batched(node) and matmuls.enters_graph(softmax, node) for node in pv):
        return Decline(
            "the scores are computed outside the compiled graph or checkpointed region", softmax.probs, advice
        )
    node = matmuls.obstacle(softmax)
    return None if node is None else no_rule(node, is_before=time(node) < time(softmax.probs))


def _match_group(
    aten_graph: AtenGraph, product: fx.Node, softmaxes: list[SoftmaxMatch], taken: _Taken
) -> list[MatchResult]:
    try:
        _require_one_rank(aten_graph, softmaxes, product)
        terms = [(softmax, path) for softmax in softmaxes for path in matmuls.weight_paths(softmax.probs, product)]
        everyone = frozenset().union(*(path for _, path in terms))
        matched = [_match_one(aten_graph, softmax, product, path, everyone, taken) for softmax, path in terms]
        if len({(each.result, each.binding.queries) for each in matched}) > 1:
            raise Decline("the softmaxes that are added up have different layouts", product)
    except Exception as error:
        return [_result(each, declined=failure(error)) for each in softmaxes if _looks_like_attention(each, product)]
    if all(map(_is_router, matched)):
        return []
    return [_result(softmax, each) for (softmax, _), each in zip(terms, matched, strict=True)]


def _require_one_rank(aten_graph: AtenGraph, softmaxes: list[SoftmaxMatch], product: fx.Node) -> None:
    for softmax in softmaxes if aten_graph.exchanging or dtensor.sharding_of(origin(product)) else ():
        for node in in_order(matmuls.between(matmuls.qk_candidates(softmax)[0], product)):
            if origin(node) in aten_graph.exchanging:
                raise dtensor.exchanges(call_name(origin(node)), node)
            if node.meta.get("own_part"):
                reason = f"its scores are a replicated DTensor, which `{call_name(origin(node))}` then shards"
                raise Decline(reason, node, "shard the queries over the heads or the batch too")


def _looks_like_attention(softmax: SoftmaxMatch, product: fx.Node) -> bool:
    """A router's scores come from a plain matrix product, and its weights go into a batched one or a dense layer."""
    batched = any(map(matmuls.is_batched, matmuls.qk_candidates(softmax)))
    return batched or (packet(product) is aten.mm and softmax.problem is None)


def _is_router(site: MatchedSite) -> bool:
    """Each token weighs values of its own, the experts' outputs, by keys that are the model's and not the token's."""
    attention, keys = site.attention, site.inputs[site.binding.key.input][0]
    own_values = any(own and not keyed for own, keyed in zip(attention.value.spans, attention.key.spans, strict=True))
    return site.binding.queries == 1 and own_values and matmuls.is_stored(keys)


def _match_one(
    aten_graph: AtenGraph,
    softmax: SoftmaxMatch,
    product: fx.Node,
    weights: frozenset[fx.Node],
    everyone: frozenset[fx.Node],
    taken: _Taken,
) -> MatchedSite:
    if (objection := softmax.problem or _talking_heads(softmax)) is not None:
        raise objection
    matmuls.require_private(set(weights), {product, *everyone}, "weights")
    if (
        sum(node in weights for node in product.all_input_nodes) != 1
        or len(set(matmuls.factors(product)) & everyone) != 1
    ):
        raise Decline("the attention weights are used twice in one product", product)
    for node in weights:
        joins = any(each in everyone and each not in weights for each in node.all_input_nodes)
        if joins and (
            packet(node) not in (aten.add, aten.sub) or not all(each in everyone for each in node.all_input_nodes)
        ):
            raise Decline("the weights of two softmaxes are combined by more than a sum", node)
    problems = []
    candidates = [node for node in matmuls.qk_candidates(softmax) if node not in taken.products]
    for qk in sorted(candidates, key=lambda node: _rearrangements(node, softmax)):
        path = matmuls.between(qk, softmax.logits)
        try:
            matmuls.require_private(
                {*path, *softmax.inner}, {softmax.probs, *softmax.probs.meta.get("statistics", ())}, "scores"
            )
            chain = Chain(aten_graph, softmax, qk, product, frozenset(path), weights, everyone - weights)
            matched = describe(solve(chain, taken.results))
            require_arguments(matched)
            return matched
        except Decline as problem:
            problems.append(problem)
    raise problems[0] if problems else Decline("the scores are the output of another attention", softmax.probs)


def _rearrangements(qk: fx.Node, softmax: SoftmaxMatch) -> tuple[int, float]:
    """Orders candidate products: terms for relative positions are shifted or gathered, and come later."""
    path = matmuls.between(qk, softmax.logits)
    return sum(not views.keeps_all(node) or packet(node) in (aten.gather, aten.index) for node in path), time(qk)
