"""Every attention site of a shadow graph: described, or declined with a reason."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx

from inductor_ext.patterns import layout, paths
from inductor_ext.patterns.anchors import Anchor, find_anchors
from inductor_ext.patterns.decline import Decline, failure
from inductor_ext.patterns.describe import Described, describe
from inductor_ext.patterns.match import match
from inductor_ext.patterns.shadow import Shadow, in_order, origin, packet, time, value
from inductor_ext.patterns.source import call_kind, call_name
from inductor_ext.patterns.walk import Chain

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


def find_sites(shadow: Shadow) -> list[list[Finding]]:
    """In the graph's order. The sites of one list add up to one output, so they are fused together or not at all."""
    groups = [
        [Finding(call, call_kind(call), declined=Decline(why, None, advice))] for call, why, advice in shadow.unreadable
    ]
    unreadable = {call for call, _, _ in shadow.unreadable}
    by_product: dict[fx.Node, list[Anchor]] = defaultdict(list)
    for anchor in find_anchors(shadow):
        if origin(anchor.probs) in unreadable:
            continue
        scores, mixed = paths.score_products(anchor), paths.value_products(anchor)
        if scores and mixed:
            by_product[mixed[0]].append(anchor)
        elif (problem := _near_miss(anchor, scores)) is not None:
            groups.append([_finding(anchor, declined=problem)])
    results: set[fx.Node] = set()
    for product in in_order(by_product):
        group = _match_group(shadow, product, by_product[product], results)
        results.update(each.described.result for each in group if each.described)
        groups.append(group)
    order = {node: position for position, node in enumerate(shadow.source.graph.nodes)}
    return sorted(filter(None, groups), key=lambda group: order[group[-1].call])


def _finding(anchor: Anchor, described: Described | None = None, declined: Decline | None = None) -> Finding:
    calls = dict.fromkeys(origin(node) for node in in_order(described.replaced)) if described else {}
    return Finding(
        origin(anchor.probs),
        anchor.kind,
        described,
        declined,
        value(anchor.probs).device,
        [call_name(c) for c in calls],
    )


def _near_miss(anchor: Anchor, scores: list[fx.Node]) -> Decline | None:
    """Why a softmax without both products is still attention, or None if it is not."""
    if anchor.problem is not None:
        return None
    if (layer := paths.mixed_by_layer(anchor)) is not None:
        return Decline(
            "a linear layer mixes the heads (talking heads)",
            layer,
            "no fused kernel can mix heads: it sees one at a time",
        )
    if any(packet(node) in (aten.bmm, aten.baddbmm) for node in scores) and paths.leaves_graph(anchor):
        advice = "keep the product with the values in the same graph: look for a graph break"
        return Decline(
            "the attention weights leave the compiled graph before any product with values", anchor.probs, advice
        )
    return None


def _match_group(shadow: Shadow, product: fx.Node, anchors: list[Anchor], stops: set[fx.Node]) -> list[Finding]:
    weight_paths = [paths.between(anchor.probs, product) - {product} for anchor in anchors]
    everyone = frozenset().union(*weight_paths)
    try:
        described = [
            _match_one(shadow, a, product, frozenset(path), everyone, stops)
            for a, path in zip(anchors, weight_paths, strict=True)
        ]
        if len({(each.result, each.binding.queries) for each in described}) > 1:
            raise Decline("the softmaxes that are added up have different layouts", product)
    except Decline as decline:
        problem = decline
    except Exception as error:
        problem = failure(error)
    else:
        return [_finding(anchor, each) for anchor, each in zip(anchors, described, strict=True)]
    return [_finding(anchor, declined=problem) for anchor in anchors if _looks_like_attention(anchor, product)]


def _looks_like_attention(anchor: Anchor, product: fx.Node) -> bool:
    """A router's scores come from a plain matrix product, and its weights go into a batched one or a dense layer."""
    batched = any(packet(node) in (aten.bmm, aten.baddbmm) for node in paths.score_products(anchor))
    return batched or (packet(product) is aten.mm and anchor.problem is None)


def _match_one(
    shadow: Shadow,
    anchor: Anchor,
    product: fx.Node,
    weights: frozenset[fx.Node],
    everyone: frozenset[fx.Node],
    stops: set[fx.Node],
) -> Described:
    if anchor.problem is not None:
        raise anchor.problem
    if (layer := paths.mixed_by_layer(anchor)) is not None:
        raise Decline("a linear layer mixes the heads (talking heads)", layer)
    paths.require_private(set(weights), {product, *everyone}, "weights")
    if (
        sum(node in weights for node in product.all_input_nodes) != 1
        or len(set(paths.factors(product)) & everyone) != 1
    ):
        raise Decline("the attention weights are used twice in one product", product)
    for node in weights:
        joins = any(each in everyone and each not in weights for each in node.all_input_nodes)
        if joins and (
            packet(node) not in (aten.add, aten.sub) or not all(each in everyone for each in node.all_input_nodes)
        ):
            raise Decline("the weights of two softmaxes are combined by more than a sum", node)
    problems = []
    for scores in sorted(paths.score_products(anchor), key=lambda node: _rearrangements(node, anchor)):
        path = paths.between(scores, anchor.logits)
        try:
            paths.require_private(
                {*path, *anchor.inner}, {anchor.probs, *anchor.probs.meta.get("statistics", ())}, "scores"
            )
            chain = Chain(anchor, scores, product, frozenset(path), weights, everyone - weights)
            return describe(match(chain, stops), shadow)
        except Decline as problem:
            problems.append(problem)
    raise problems[0]


def _rearrangements(scores: fx.Node, anchor: Anchor) -> tuple[int, int]:
    """Orders candidate products: terms for relative positions are shifted or gathered, and come later."""
    path = paths.between(scores, anchor.logits)
    return sum(not layout.keeps_all(node) or packet(node) in (aten.gather, aten.index) for node in path), time(scores)
