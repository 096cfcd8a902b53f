"""Every attention site of a shadow graph: described, or declined with a reason."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx

from inductor_ext.patterns.decline import Decline, failure
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.score import Chain, no_rule
from inductor_ext.patterns.match.softmax import Anchor, find_anchors
from inductor_ext.patterns.match.solve import match
from inductor_ext.patterns.rewrite.describe import Described, describe
from inductor_ext.patterns.rewrite.replace import require_arguments
from inductor_ext.patterns.trace import dtensor, views
from inductor_ext.patterns.trace.graph import Shadow, in_order, origin, packet, time, value
from inductor_ext.patterns.trace.provenance import call_kind, call_name

aten = torch.ops.aten


@dataclass
class Finding:
    """One site. Exactly one of `described` and `declined` is set."""

    call: fx.Node  # the Dynamo node of the softmax or library call
    kind: str
    described: Described | None = None
    declined: Decline | None = None
    device: torch.device | None = None
    chain: list[str] = field(default_factory=list)


@dataclass
class _Taken:
    """What belongs to the sites matched so far. Later ones may read their results, and nothing before those."""

    results: set[fx.Node] = field(default_factory=set)
    products: set[fx.Node] = field(default_factory=set)


def find_sites(shadow: Shadow) -> list[list[Finding]]:
    """In the order of their results. The sites of one list add up to one output: they are fused all or none."""
    groups = [[Finding(call, call_kind(call), declined=problem)] for call, problem in shadow.unreadable.items()]
    by_product: dict[fx.Node, list[Anchor]] = defaultdict(list)
    for anchor in find_anchors(shadow):
        if origin(anchor.probs) in shadow.unreadable:
            continue
        scores, mixed = matmuls.score_products(anchor), matmuls.value_products(anchor)
        if scores and mixed:
            by_product[mixed[0]].append(anchor)
        elif (problem := _near_miss(anchor, scores, mixed)) is not None:
            groups.append([_finding(anchor, declined=problem)])
    taken = _Taken()
    for product in in_order(by_product):
        group = _match_group(shadow, product, by_product[product], taken)
        for described in filter(None, (each.described for each in group)):
            taken.results.add(described.result)
            taken.products.add(product)
        groups.append(group)
    order = {node: position for position, node in enumerate(shadow.source.graph.nodes)}
    return sorted(filter(None, groups), key=lambda group: order[_last_call(group[-1])])


def _last_call(finding: Finding) -> fx.Node:
    return origin(finding.described.result) if finding.described else finding.call


def _finding(anchor: Anchor, described: Described | None = None, declined: Decline | None = None) -> Finding:
    calls = dict.fromkeys(map(origin, described.chain if described else ()))
    device = value(anchor.probs).device
    return Finding(origin(anchor.probs), anchor.kind, described, declined, device, list(map(call_name, calls)))


def _talking_heads(anchor: Anchor) -> Decline | None:
    layer = matmuls.mixed_by_layer(anchor)
    advice = "no fused kernel can mix heads: it sees one at a time"
    return None if layer is None else Decline("a linear layer mixes the heads (talking heads)", layer, advice)


def _near_miss(anchor: Anchor, scores: list[fx.Node], mixed: list[fx.Node]) -> Decline | None:
    """Why a softmax without both products is still attention, or None if it is not."""
    if anchor.problem is not None:
        return None
    if anchor.kind == "flex" and not scores and (mixed or anchor.statistics):
        return Decline("its `score_mod` does not depend on the score", anchor.probs)
    if anchor.statistics and not mixed:
        return Decline("only its statistics are used, and not its output", anchor.probs)
    if (problem := _talking_heads(anchor)) is not None:
        return problem
    advice = "keep both products in one graph: look for a graph break"
    if any(matmuls.is_batched(node) and matmuls.leaves_graph(anchor, node) for node in scores):
        reason = "the attention weights leave the compiled graph before any product with values"
        return Decline(reason, anchor.probs, advice)
    if any(matmuls.is_batched(node) and matmuls.enters_graph(anchor, node) for node in mixed):
        return Decline(
            "the scores are computed outside the compiled graph or checkpointed region", anchor.probs, advice
        )
    node = matmuls.obstacle(anchor)
    return None if node is None else no_rule(node, is_before=time(node) < time(anchor.probs))


def _match_group(shadow: Shadow, product: fx.Node, anchors: list[Anchor], taken: _Taken) -> list[Finding]:
    try:
        _require_one_rank(shadow, anchors, product)
        terms = [(anchor, path) for anchor in anchors for path in matmuls.weight_paths(anchor.probs, product)]
        everyone = frozenset().union(*(path for _, path in terms))
        described = [_match_one(shadow, anchor, product, path, everyone, taken) for anchor, path in terms]
        if len({(each.result, each.binding.queries) for each in described}) > 1:
            raise Decline("the softmaxes that are added up have different layouts", product)
    except Exception as error:
        return [_finding(each, declined=failure(error)) for each in anchors if _looks_like_attention(each, product)]
    if all(map(_is_router, described)):
        return []
    return [_finding(anchor, each) for (anchor, _), each in zip(terms, described, strict=True)]


def _require_one_rank(shadow: Shadow, anchors: list[Anchor], product: fx.Node) -> None:
    for anchor in anchors if shadow.exchanging or dtensor.spread_of(origin(product)) else ():
        for node in in_order(matmuls.between(matmuls.score_products(anchor)[0], product)):
            if origin(node) in shadow.exchanging:
                raise dtensor.exchanges(call_name(origin(node)), node)
            if node.meta.get("own_part"):
                reason = f"its scores are a replicated DTensor, which `{call_name(origin(node))}` then shards"
                raise Decline(reason, node, "shard the queries over the heads or the batch too")


def _looks_like_attention(anchor: Anchor, product: fx.Node) -> bool:
    """A router's scores come from a plain matrix product, and its weights go into a batched one or a dense layer."""
    batched = any(map(matmuls.is_batched, matmuls.score_products(anchor)))
    return batched or (packet(product) is aten.mm and anchor.problem is None)


def _is_router(site: Described) -> bool:
    """Each token weighs values of its own, the experts' outputs, by keys that are the model's and not the token's."""
    attention, keys = site.attention, site.leaves[site.binding.key.leaf][0]
    own_values = any(own and not keyed for own, keyed in zip(attention.value.spans, attention.key.spans, strict=True))
    return site.binding.queries == 1 and own_values and matmuls.is_stored(keys)


def _match_one(
    shadow: Shadow,
    anchor: Anchor,
    product: fx.Node,
    weights: frozenset[fx.Node],
    everyone: frozenset[fx.Node],
    taken: _Taken,
) -> Described:
    if (objection := anchor.problem or _talking_heads(anchor)) is not None:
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
    candidates = [node for node in matmuls.score_products(anchor) if node not in taken.products]
    for scores in sorted(candidates, key=lambda node: _rearrangements(node, anchor)):
        path = matmuls.between(scores, anchor.logits)
        try:
            matmuls.require_private(
                {*path, *anchor.inner}, {anchor.probs, *anchor.probs.meta.get("statistics", ())}, "scores"
            )
            chain = Chain(shadow, anchor, scores, product, frozenset(path), weights, everyone - weights)
            described = describe(match(chain, taken.results))
            require_arguments(described)
            return described
        except Decline as problem:
            problems.append(problem)
    raise problems[0] if problems else Decline("the scores are the output of another attention", anchor.probs)


def _rearrangements(scores: fx.Node, anchor: Anchor) -> tuple[int, float]:
    """Orders candidate products: terms for relative positions are shifted or gathered, and come later."""
    path = matmuls.between(scores, anchor.logits)
    return sum(not views.keeps_all(node) or packet(node) in (aten.gather, aten.index) for node in path), time(scores)
