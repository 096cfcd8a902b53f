"""A family: the sites of one softmax whose scores or weights have readers. They are fused all or none."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from torch import fx

from inductor_ext.ir.attention import Attention
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.score import Chain
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.readers.derive import Derivation, DerivedChain, chain_between
from inductor_ext.patterns.readers.search import Readers, passes_gradient
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace.extension import tentatively
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    info,
    is_tensor,
    memory_order,
    origin,
    python_number,
    shape,
    value,
)
from inductor_ext.patterns.trace.symints import typical_size

# From a chain, further nodes to stop at, and whether it may take in the work around it.
Describe = Callable[[Chain, Collection[fx.Node], bool], MatchedSite]

# A product of this width takes about as long as a pass over its 16-bit matrix in memory, on cards since the A100.
_WIDTH_OF_A_PASS = 200


def _is_ready(node: fx.Node, call: fx.Node) -> bool:
    """Whether the Dynamo graph can give the node's value before this call."""
    if node.target is python_number:
        return info(node).dynamo_number < call  # type: ignore[operator]
    if is_tensor(node) and (visible := value(node).visible) is not None:
        return visible < call and origin(node) < call
    return all(_is_ready(each, call) for each in node.all_input_nodes)


def _ahead_of(aten_graph: AtenGraph, site: MatchedSite, readers: Collection[fx.Node]) -> MatchedSite:
    """The site, computed before the first reader of its statistics."""
    call = min(site.before, *map(origin, readers))
    while call.op != "placeholder" and aten_graph.grad_enabled[call] != aten_graph.grad_enabled[site.before]:
        call = call.prev
    flows = site.statistics is not None and value(site.statistics.lse).requires_grad
    if not all(_is_ready(node, call) for node, _ in site.inputs):
        raise Decline("its statistics are read before its values are made")
    if flows and not passes_gradient(site.result):
        raise Decline("its statistics have a gradient, which its values must not get")
    return replace(site, before=call)


def _probed(site: MatchedSite, number: int, order: tuple[int, ...]) -> MatchedSite:
    """The site as it is if this input is ones, and alone needs a gradient."""
    attention, binding = site.attention, site.binding
    operands = {role: replace(getattr(attention, role), needs_grad=False) for role in ("query", "key", "value")}
    probes = [use.input == number for use in binding.aux]
    aux = (replace(each, needs_grad=is_it, is_ones=is_it) for each, is_it in zip(attention.aux, probes, strict=True))
    inputs = [replace(each, needs_grad=False) for each in binding.inputs]
    inputs[number] = replace(inputs[number], needs_grad=True, order=order, needs_order=False)
    return replace(
        site,
        attention=replace(attention, **operands, aux=tuple(aux), is_decoding=False),  # type: ignore[arg-type]
        binding=replace(binding, inputs=tuple(inputs)),
    )


def _rearranged(derived: DerivedChain) -> Decline:
    advice = "sum them in the shape that the softmax gives them, and rearrange the sums"
    return Decline("the weights are rearranged before they are summed", derived.reader, advice)


def _describe_derived(
    derived: DerivedChain, describe: Describe, stops: Collection[fx.Node], has_sink: bool
) -> MatchedSite:
    try:
        site = replace(describe(derived.chain, stops, False), purpose=derived.purpose)
    except Decline as decline:
        if derived.probe is None or not (derived.probe.is_rearranged or has_sink):
            raise
        # Its own reason would be of a site that we made up.
        if derived.probe.is_rearranged:
            raise _rearranged(derived) from decline
        advice = "read only the keys' weights, and take the sink's as `exp(sink - scores.logsumexp(-1))`"
        raise Decline("the weight of its sink is read", derived.reader, advice) from decline
    if (probe := derived.probe) is None:
        return site
    number = [node for node, _ in site.inputs].index(probe.factor)
    if any(use.input == number and use.view is None for use in site.binding.aux):
        raise _rearranged(derived)
    gradient = replace(site, purpose=f"the gradient through {site.purpose}") if site.attention.needs_grad else None
    return replace(_probed(site, number, memory_order(probe.sums)), probe=probe, gradient=gradient)


def _widths(attention: Attention) -> int:
    """The widths of all the products that a site's passes take."""
    keys, values = attention.key.head_dim, attention.value.head_dim
    return keys + values + (3 * keys + 2 * values if attention.needs_grad else 0)


def _require_gain(sites: list[MatchedSite], softmax: SoftmaxMatch) -> None:
    """Each site multiplies the queries and the keys again, where Inductor reads the stored matrix once more."""
    own = [site.attention for site in sites if not site.purpose]
    width, advice = sites[0].attention.key.head_dim, "compute what else needs them only when it is needed"
    queries, keys = typical_size(sites[0].queries), typical_size(shape(softmax.logits)[softmax.dim])
    if 2 * queries < width and 8 * queries <= keys:
        reason = "its scores or weights have other uses, and with so few queries they are less to read than the keys"
        raise Decline(reason, softmax.probs, advice)
    ours = sum(2 * width if site.probe else _widths(site.attention) for site in sites)
    ours += sum(_widths(site.gradient.attention) for site in sites if site.gradient)
    products = sum(max(each, _WIDTH_OF_A_PASS) for each in (width, *(attention.value.head_dim for attention in own)))
    trains = any(attention.needs_grad for attention in own)
    if ours > (3 * products + 5 * _WIDTH_OF_A_PASS if trains else products + 2 * _WIDTH_OF_A_PASS):
        reason = f"its scores or weights have other uses, and at a head size of {width} they are quicker to store"
        raise Decline(reason, softmax.probs, advice)


def _require_one_mask(sites: list[MatchedSite]) -> None:
    """Dropout's mask follows from the seed and the position, so sites that share it must count positions alike."""
    numberings: dict[fx.Node, object] = {}
    for site in sites:
        if site.dropout is None:
            continue
        if site.numbering is None or numberings.setdefault(site.dropout, site.numbering) != site.numbering:
            advice = "rearrange the results of their products instead"
            raise Decline("the weights are rearranged between their dropout and their uses", site.dropout, advice)


def _describe(
    aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, readers: Readers, describe: Describe, shares: bool
) -> list[MatchedSite]:
    derivation, sites = Derivation(aten_graph, softmax, qk, readers, shares), []
    is_alone = len(readers.pvs) == 1 and not derivation.chains
    for number, pv in enumerate(readers.pvs):
        statistics = None if number else derivation.own_statistics
        chain = replace(chain_between(aten_graph, softmax, qk, pv), statistics=statistics)
        site = describe(chain, readers.nodes, is_alone)
        sites.append(_ahead_of(aten_graph, site, derivation.own_readers) if statistics else site)
    has_sink = any(site.attention.sink is not None for site in sites)
    sites += [_describe_derived(derived, describe, readers.nodes, has_sink) for derived in derivation.chains]
    if len(sites) > 1:
        _require_one_mask(sites)
        _require_gain(sites, softmax)
    sites[0] = replace(
        sites[0],
        stand_ins=tuple(derivation.stand_ins.items()),
        directions=(readers.keys, readers.queries),
        replaced=sites[0].replaced | readers.passed,
    )
    return sites


def describe_family(
    aten_graph: AtenGraph, softmax: SoftmaxMatch, qk: fx.Node, readers: Readers, describe: Describe
) -> list[MatchedSite]:
    """A site for each product with values, then those that serve the readers."""
    if readers.pvs and (readers.statistics or readers.entropies):
        try:
            with tentatively(aten_graph):
                return _describe(aten_graph, softmax, qk, readers, describe, shares=True)
        except Decline:
            pass  # the statistics may still come from a site of their own
    with tentatively(aten_graph):
        return _describe(aten_graph, softmax, qk, readers, describe, shares=False)
