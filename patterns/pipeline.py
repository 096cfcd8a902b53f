"""The matcher's passes, in order: from a Dynamo graph to its attention sites, each described or declined."""

from __future__ import annotations

from torch import fx

from inductor_ext.patterns.match.candidates import pair_with_matmuls
from inductor_ext.patterns.match.softmax import find_softmaxes
from inductor_ext.patterns.normalize.complex import spell_out_complex_products
from inductor_ext.patterns.normalize.division import divide_before_products
from inductor_ext.patterns.normalize.repeats import merge_repeated_exponentials
from inductor_ext.patterns.rewrite.mutation import smaller_forms, stop_at_smaller_forms
from inductor_ext.patterns.rewrite.sites import SiteGroup, describe_sites
from inductor_ext.patterns.trace.graph import AtenGraph
from inductor_ext.patterns.trace.tracer import trace_graph


def find_sites(graph: fx.GraphModule, takes_mods: bool = True) -> list[tuple[AtenGraph, list[SiteGroup]]]:
    """The sites of a Dynamo graph, and of each body that it calls. The graph itself is not changed.

    Without `takes_mods`, sites leave the work around them alone.
    """
    found = [(aten_graph, run_passes(aten_graph, takes_mods)) for aten_graph in trace_graph(graph)]
    forms = [_smaller_forms(aten_graph, groups) for aten_graph, groups in found]
    if not any(forms):
        return found
    # A site would copy more of a mutated input than it reads. The passes have edited the ATen graphs, so trace anew.
    aten_graphs = trace_graph(graph)
    for aten_graph, names in zip(aten_graphs, forms, strict=True):
        stop_at_smaller_forms(aten_graph, names)
    return [(aten_graph, run_passes(aten_graph, takes_mods)) for aten_graph in aten_graphs]


def run_passes(aten_graph: AtenGraph, takes_mods: bool) -> list[SiteGroup]:
    """Normalises one traced graph, matches its softmaxes, and describes the site around each."""
    merge_repeated_exponentials(aten_graph)
    divide_before_products(aten_graph)
    spell_out_complex_products(aten_graph)
    softmaxes = find_softmaxes(aten_graph)
    candidates = pair_with_matmuls(aten_graph, softmaxes)
    return describe_sites(aten_graph, candidates, takes_mods)


def _smaller_forms(aten_graph: AtenGraph, groups: list[SiteGroup]) -> set[str]:
    sites = (result.matched for group in groups for result in group if result.matched)
    return {name for site in sites for name in smaller_forms(aten_graph, site)}
