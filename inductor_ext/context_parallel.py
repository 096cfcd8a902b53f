"""Has hand-written attention span the whole sequence under torch's `context_parallel`, which only reaches SDPA.

Eager runs such attention on each rank's shard alone, so here the compiled code computes something else: what one
process would. Attention for which that is not clear stays as it is, with a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from inductor_ext.compat import collectives, frames
from inductor_ext.errors import InductorExtWarning
from inductor_ext.flags import Settings
from inductor_ext.patterns import Decline, MatchResult, find_sites
from inductor_ext.patterns.decline import failure
from inductor_ext.patterns.rewrite import shards
from inductor_ext.patterns.rewrite.lengthen import Lengthener
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import origin
from inductor_ext.patterns.trace.provenance import (
    bodies,
    call_name,
    is_library_call,
    is_softmax,
    locate,
    may_hold_attention,
    names_attention,
)
from inductor_ext.patterns.trace.symints import typical, typical_size
from inductor_ext.records import module_path
from inductor_ext.reporting.groups import short_path

_GATHER = (
    "pass its keys, its values and their positions through inductor_ext.distributed.gather_sequence, and build its "
    "masks from those positions"
)


class _SameRanks:
    """A graph holds its rank's positions and its group's name."""

    def __init__(self) -> None:
        self._then = collectives.context_mesh(), collectives.ring_is_balanced()

    @property
    def holds(self) -> bool:
        return self._then == (collectives.context_mesh(), collectives.ring_is_balanced())


def span_sequence(graph: fx.GraphModule, settings: Settings, layer: str) -> None:
    """Edits a Dynamo graph before its sites are matched. `layer` is the path of the module whose graph it is."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and may_hold_attention(graph)):
        return
    frames.reuse_only_with_same_sdpa()  # `context_parallel` replaces it
    if not collectives.ring_operators():
        return
    frames.reuse_only_if(_SameRanks(), "holds")
    context = collectives.context()
    if context is not None and context.size == 1:
        return

    def is_meant(call: fx.Node) -> bool:
        place = locate(call)
        is_excluded = settings.excludes(place.source, module_path(layer, place.module)) is not None
        return not (is_excluded or _has_all_keys(call, context))

    problems = dict.fromkeys(filter(is_meant, _suspects(graph, context)), Decline("it is not recognised as a whole"))
    try:
        found = find_sites(graph, takes_mods=False)
    except Exception:  # the sites are declined with this error in a moment
        found = []
    for aten_graph, groups in found:
        lengthener = Lengthener(aten_graph, context) if context else None
        for group in (each for each in groups if is_meant(each[0].call)):
            try:
                _span(group, lengthener)
                problems.pop(group[0].call, None)
            except Exception as error:
                problems[group[0].call] = failure(error)
        if lengthener is not None:
            lengthener.finish()
    for message in dict.fromkeys(_warning(call, problem) for call, problem in problems.items()):
        warnings.warn(message, InductorExtWarning, stacklevel=1)


def _shape(node: object) -> list[int]:
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return list(map(typical, example.shape)) if isinstance(example, Tensor) else []


def _suspects(graph: fx.GraphModule, context: collectives.Context | None) -> Iterator[fx.Node]:
    """Also a softmax of a shard by a shard that graph breaks have parted from its products."""
    square = context and [context.length // context.size] * 2
    nodes = (node for body in bodies(graph) for node in body.graph.nodes)
    return (node for node in nodes if names_attention(node) or (is_softmax(node) and _shape(node)[-2:] == square))


def _has_all_keys(call: fx.Node, context: collectives.Context | None) -> bool:
    """Whether torch or the model has seen to that."""
    if call_name(call) == "multi_head_attention_forward":
        return not call.kwargs.get("need_weights", True)  # it then calls SDPA
    if not is_library_call(call):
        *_, queries, keys = 0, 0, *_shape(call)
    elif dtensor.sharding_of(call) is not None:
        return True
    else:
        given = dict(zip(("query", "key"), call.args)) | dict(call.kwargs)
        queries, keys = ((0, 0, *_shape(given.get(name)))[-2] for name in ("query", "key"))
    return keys > queries if context is None else keys in (context.length, context.length + 1)  # with a sink


def _span(group: list[MatchResult], lengthener: Lengthener | None) -> None:
    finding = group[0]
    if finding.kind == "sdpa":
        advice = "call it as `F.scaled_dot_product_attention`, which is the name that context_parallel replaces"
        raise Decline("it is not a call that torch shards", advice=advice)
    if finding.kind == "flex":
        raise Decline("its mods and its block mask count within the shard")
    if (site := finding.matched) is None:
        raise Decline(str(finding.declined and finding.declined.reason))
    if shards.gathers_keys(site):
        return
    if lengthener is None:
        raise Decline("only `with context_parallel(...)` says how the sequence is sharded")
    if dtensor.sharding_of(origin(site.result)) is not None:
        raise Decline("its DTensors are not sharded over the sequence", advice="shard them so, or pass local tensors")
    context, lengths = lengthener.ranks, [typical_size(each) for each in (site.queries, site.space.keys)]
    if context.length % context.size:
        raise Decline(f"{context.length} tokens make uneven shards", advice="pad the sequence")
    if lengths != [context.length // context.size] * 2:
        has = "it has {} queries and {} keys".format(*lengths)
        raise Decline(f"{has}, and a shard has {context.length // context.size} tokens")
    if len(group) > 1 or site.probe is not None:
        raise Decline("it has several softmaxes or values, or its weights have other uses")
    lengthener.lengthen(site)


def _warning(call: fx.Node, problem: Decline) -> str:
    source, stop = locate(call).source, locate(origin(problem.node) if problem.node else call).source
    where = "" if stop == source else f" ({short_path(stop)})"
    return (
        f"inductor_ext: under context_parallel, the attention at {short_path(source)} sees only this rank's keys, as "
        f"it does in eager, since {problem.reason}{where}. To span the whole sequence, {problem.advice or _GATHER}. "
        "If it is meant to be so, name it in the `exclude` flag."
    )
