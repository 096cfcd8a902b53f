"""Keeps SDPA on jagged tensors in Dynamo's graph, so that it can be fused.

To trace that call, torch reads the lengths: always for its math backend, and for its kernels unless the tensors know
their longest sequence. That is a graph break. So a graph for this backend takes the call on trust, and is traced again
in torch's own way if the site is then declined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from inductor_ext.compat import tracing
from inductor_ext.patterns.trace.library import jagged
from inductor_ext.patterns.trace.provenance import Location, bodies, locate
from inductor_ext.records import Site
from inductor_ext.runtime import registry

_ON_TRUST = "inductor_ext_on_trust"  # a key in `node.meta`


def _left_out(place: Location, declined: Site | None) -> Site:
    """The record of a call that no graph holds. Each frame around it breaks there, so the line is its id."""
    if declined is None:
        reason, advice = "torch cannot trace SDPA on these jagged tensors", jagged.SHAPE_ADVICE
        if tracing.is_split_by_ddp():
            reason, advice = f"{reason} under DistributedDataParallel", "set torch._dynamo.config.optimize_ddp = False"
        declined = Site("declined", reason, place.source, code=place.code, kind="sdpa", advice=advice)
    return replace(declined, id=f"jagged:{place.source}")


def trace_on_trust(is_active: Callable[[], bool]) -> None:
    """From now on, in the graphs for this backend that are traced while `is_active`."""

    def example_value(call: fx.Node, usual: Callable[[], Any]) -> Any:
        if not (operands := jagged.operands(call)) or not (is_active() and tracing.is_for_us()):
            return usual()
        declined, place = tracing.across_attempts(), locate(call)
        if place not in declined and jagged.has_ragged_rows(*operands) and not tracing.is_split_by_ddp():
            call.meta[_ON_TRUST] = True
            return jagged.example_result(*operands)
        try:
            return usual()
        except Exception:
            registry.add(_left_out(place, declined.get(place)))
            raise

    tracing.intercept_example_values(example_value)


def retrace_if_declined(graph: fx.GraphModule, sites: Sequence[Site]) -> None:
    """For a graph that has been rewritten. Inductor could not compile a call that is still in it on trust."""
    places = [locate(call) for body in bodies(graph) for call in body.graph.nodes if _ON_TRUST in call.meta]
    if places:
        declined = {(site.source, site.module): site for site in sites if site.status == "declined"}
        tracing.across_attempts().update({place: declined.get((place.source, place.module)) for place in places})
        tracing.start_again("a jagged attention is declined")


def taking_inputs_as_traced(compiled: Callable[..., Any], graph: fx.GraphModule) -> Callable[..., Any]:
    """Torch passes a jagged input's cached lengths to its graph even if the trace had none, as that of a view has not.

    Under stock Inductor that does not show, since SDPA is then a graph break.
    """
    examples = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    traced = {number: jagged.known_extremes(each) for number, each in enumerate(examples) if jagged.is_jagged(each)}
    if not traced:
        return compiled

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        return compiled(*(jagged.with_extremes(x, traced[n]) if n in traced else x for n, x in enumerate(args)))

    return run
