"""The matcher's passes, in order: from a Dynamo graph to its attention sites, each described or declined."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.candidates import pair_with_matmuls
from inductor_ext.patterns.match.softmax import find_softmaxes
from inductor_ext.patterns.normalize.assignments import spell_out_assignments
from inductor_ext.patterns.normalize.complex import spell_out_complex_products
from inductor_ext.patterns.normalize.dead_rows import join_safe_softmaxes
from inductor_ext.patterns.normalize.division import divide_before_products
from inductor_ext.patterns.normalize.log_sums import join_log_sums
from inductor_ext.patterns.normalize.repeats import merge_repeated_exponentials
from inductor_ext.patterns.rewrite.mutation import smaller_forms, stop_at_smaller_forms
from inductor_ext.patterns.rewrite.sites import SiteGroup, describe_sites
from inductor_ext.patterns.trace.graph import AtenGraph
from inductor_ext.patterns.trace.provenance import bodies, call_name, is_library_call, names_attention
from inductor_ext.patterns.trace.tracer import is_decomposed, trace_graph


def find_sites(
    graph: fx.GraphModule, takes_mods: bool = True, shard_length: int | None = None
) -> list[tuple[AtenGraph, list[SiteGroup]]]:
    """The sites of a Dynamo graph, and of each body that it calls. The graph itself is not changed.

    Without `takes_mods`, sites leave the work around them alone. `shard_length` is for `trace_graph`.
    """
    found = [(aten_graph, run_passes(aten_graph, takes_mods)) for aten_graph in trace_graph(graph, shard_length)]
    forms = [_smaller_forms(aten_graph, groups) for aten_graph, groups in found]
    if not any(forms):
        return found
    # A site would copy more of a mutated input than it reads. The passes have edited the ATen graphs, so trace anew.
    aten_graphs = trace_graph(graph, shard_length)
    for aten_graph, names in zip(aten_graphs, forms, strict=True):
        stop_at_smaller_forms(aten_graph, names)
    return [(aten_graph, run_passes(aten_graph, takes_mods)) for aten_graph in aten_graphs]


def overlooked(
    graph: fx.GraphModule, found: list[tuple[AtenGraph, list[SiteGroup]]]
) -> Iterator[tuple[fx.Node, Decline]]:
    """The attention that `find_sites` has no outcome for, so that none is missing from the report."""
    traced = {aten_graph.source for aten_graph, _ in found}
    known = {result.call for _, groups in found for group in groups for result in group}
    for body in bodies(graph):
        for call in (node for node in body.graph.nodes if node not in known):
            if body not in traced and names_attention(call):
                reason = "it lies in a region that is under a torch.func transform or has tensors of a subclass"
                yield call, Decline(reason, advice="call it outside the transform, on plain tensors")
            elif is_decomposed(call):
                yield call, Decline("its result is not used", advice="remove the call")
            elif is_library_call(call):
                reason = f"`{call_name(call)}` runs as it is, on its library's own kernel"
                yield call, Decline(reason, advice="call scaled_dot_product_attention, or write the attention out")


def run_passes(aten_graph: AtenGraph, takes_mods: bool) -> list[SiteGroup]:
    """Normalises one traced graph, matches its softmaxes, and describes the site around each."""
    spell_out_assignments(aten_graph)
    join_safe_softmaxes(aten_graph)
    join_log_sums(aten_graph)
    merge_repeated_exponentials(aten_graph)
    divide_before_products(aten_graph)
    spell_out_complex_products(aten_graph)
    softmaxes = find_softmaxes(aten_graph)
    candidates = pair_with_matmuls(aten_graph, softmaxes)
    return describe_sites(aten_graph, candidates, takes_mods)


def _smaller_forms(aten_graph: AtenGraph, groups: list[SiteGroup]) -> set[str]:
    sites = (result.matched for group in groups for result in group if result.matched)
    return {name for site in sites for name in smaller_forms(aten_graph, site)}
