"""The outcome for each candidate site of a graph: its description, or the reason why it is declined."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from inductor_ext.patterns.decline import Decline, failure, log
from inductor_ext.patterns.match import matmuls
from inductor_ext.patterns.match.candidates import Candidates, Summand, looks_like_attention, require_one_rank, summands
from inductor_ext.patterns.match.score import Chain
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.match.solve import solve
from inductor_ext.patterns.readers.search import find_readers
from inductor_ext.patterns.rewrite.describe import MatchedSite, describe
from inductor_ext.patterns.rewrite.family import describe_family
from inductor_ext.patterns.rewrite.replace import require_arguments, require_placeable
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import AtenGraph, in_order, origin, value
from inductor_ext.patterns.trace.provenance import call_kind, call_name, is_library_call


@dataclass
class MatchResult:
    """The outcome for one site. Exactly one of `matched` and `declined` is set."""

    call: fx.Node  # the Dynamo node of the softmax or library call
    kind: str
    matched: MatchedSite | None = None
    declined: Decline | None = None
    device: torch.device | None = None
    chain: list[str] = field(default_factory=list)  # the names of the user's calls, from one matmul to the other


# Sites that add up to one output, or the family of one softmax. They are fused all or none.
SiteGroup = list[MatchResult]


@dataclass
class _Taken:
    """What belongs to the sites matched so far. Later ones may read their results, and nothing before those."""

    results: set[fx.Node] = field(default_factory=set)
    pvs: set[fx.Node] = field(default_factory=set)
    bypassed: set[fx.Node] = field(default_factory=set)
    nodes: set[fx.Node] | None = None  # all that they replace; None if no site is to have mods

    def add(self, group: SiteGroup) -> None:
        for site in filter(None, (result.matched for result in group)):
            self.results.update((site.result, *(reader for reader, _ in site.stand_ins)))
            self.pvs.add(site.chain[-1])
            self.bypassed |= site.bypassed
            if self.nodes is not None:
                self.nodes |= site.replaced


def describe_sites(aten_graph: AtenGraph, candidates: Candidates, takes_mods: bool) -> list[SiteGroup]:
    """Every site of the graph, in the order of their results."""
    groups = [[MatchResult(call, call_kind(call), declined=problem)] for call, problem in aten_graph.unreadable.items()]
    groups += [[_result(softmax, declined=problem)] for softmax, problem in candidates.near_misses]
    taken = _Taken(nodes=set() if takes_mods else None)
    without_output = {softmax.probs: softmax for softmax in candidates.without_output}
    for node in in_order([*candidates.by_pv, *without_output]):
        if node in without_output:
            group = _describe_without_output(aten_graph, without_output[node], taken)
        else:
            group = _describe_group(aten_graph, node, candidates.by_pv[node], taken)
        taken.add(group)
        groups.append(group)
    order = {node: position for position, node in enumerate(aten_graph.source.graph.nodes)}
    return sorted(filter(None, groups), key=lambda group: order[_place(group[0])])


def _describe_without_output(aten_graph: AtenGraph, softmax: SoftmaxMatch, taken: _Taken) -> SiteGroup:
    try:
        sites = _describe_shared(aten_graph, softmax, matmuls.qk_candidates(softmax)[0], None, taken)
        if not sites:
            raise Decline("its output is not used", softmax.probs)
    except Exception as error:
        return [_result(softmax, declined=failure(error))]
    return [_result(softmax, site) for site in sites]


def _describe_group(aten_graph: AtenGraph, pv: fx.Node, softmaxes: list[SoftmaxMatch], taken: _Taken) -> SiteGroup:
    try:
        require_one_rank(aten_graph, softmaxes, pv)
        terms = summands(softmaxes, pv)
        found = [(term.softmax, site) for term in terms for site in _describe_summand(aten_graph, term, taken)]
        if len(terms) > 1 and len({(site.result, site.binding.queries) for _, site in found}) > 1:
            raise Decline("the softmaxes that are added up have different layouts", pv)
    except Exception as error:
        return [_result(each, declined=failure(error)) for each in softmaxes if looks_like_attention(each, pv)]
    if not is_library_call(origin(pv)) and all(_is_router(site) for _, site in found if not site.purpose):
        return []
    return [_result(softmax, site) for softmax, site in found]


def _describe_summand(aten_graph: AtenGraph, term: Summand, taken: _Taken) -> list[MatchedSite]:
    """The sites from the first matmul that works as `qk`. If none does, the likeliest one gives the reason."""
    term.require_one_factor()
    problems = []
    for qk in term.ranked_qks(taken.pvs):
        try:
            if (use := term.other_use(qk)) is None:
                return [_describe_chain(term.chain_from(qk, aten_graph), taken)]
            if term.path != term.all_paths:
                raise use
            if not (sites := _describe_shared(aten_graph, term.softmax, qk, term.pv, taken)):
                raise use
            return sites
        except Decline as problem:
            problems.append(problem)
    raise problems[0] if problems else Decline("the scores are the output of another attention", term.softmax.probs)


def _describe_shared(
    aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, pv: fx.Node | None, taken: _Taken
) -> list[MatchedSite]:
    """The family of a softmax whose scores or weights have readers. Empty if they cannot be followed."""
    readers = find_readers(aten_graph, softmax, qk, pv)
    if readers is None or not (readers.pvs or readers.nodes):
        return []
    for node in (*readers.nodes, *readers.pvs):
        require_one_rank(aten_graph, [softmax], node)
        require_placeable(aten_graph, node)
        if (origin(node) in aten_graph.in_inference_mode) != (origin(qk) in aten_graph.in_inference_mode):
            raise Decline("its scores or weights are read in and out of inference mode", node, "use `torch.no_grad`")
        if node in taken.results | taken.bypassed | taken.pvs:
            raise Decline("its scores or weights are combined with those of another attention", node)

    def describe_chain(chain: Chain, stops: Collection[fx.Node], takes_mods: bool) -> MatchedSite:
        own = replace(taken, results=taken.results.union(stops), nodes=taken.nodes if takes_mods else None)
        return _describe_chain(chain, own)

    return describe_family(aten_graph, softmax, qk, readers, describe_chain)


def _describe_chain(chain: Chain, taken: _Taken) -> MatchedSite:
    """With the work around it if it can, and else without."""
    if not chain.aten_graph.has_one_autocast:
        reason = "its region is called under different settings of autocast, and a kernel has one type"
        raise Decline(reason, chain.pv, "set autocast inside the region, or do not make it a region")
    if taken.nodes is not None and not chain.others and dtensor.sharding_of(origin(chain.pv)) is None:
        try:
            site = describe(solve(chain, taken.results, taken.nodes))
            require_arguments(chain.aten_graph, site)
            return site
        except Exception:
            log.debug("no site with mods", exc_info=True)
    site = describe(solve(chain, taken.results))
    require_arguments(chain.aten_graph, site)
    return site


def _is_router(site: MatchedSite) -> bool:
    """Whether it is a mixture of experts: each token weighs values of its own, by keys that are the model's."""
    attention, keys = site.attention, site.inputs[site.binding.inputs_of("key")[0]][0]
    own_values = any(own and not keyed for own, keyed in zip(attention.value.spans, attention.key.spans, strict=True))
    return site.binding.queries == 1 and own_values and matmuls.is_stored(keys)


def _result(softmax: SoftmaxMatch, matched: MatchedSite | None = None, declined: Decline | None = None) -> MatchResult:
    calls = dict.fromkeys(map(origin, matched.chain if matched else ()))
    return MatchResult(
        call=origin(softmax.probs),
        kind=softmax.spelling.kind,
        matched=matched,
        declined=declined,
        device=value(softmax.probs).device,
        chain=list(map(call_name, calls)),
    )


def _place(result: MatchResult) -> fx.Node:
    return origin(result.matched.result) if result.matched else result.call
