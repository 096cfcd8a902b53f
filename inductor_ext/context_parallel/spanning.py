"""Has hand-written attention span the whole sequence under torch's `context_parallel`, which only reaches SDPA.

Eager runs such attention on each rank's shard alone, so here the compiled code computes something else: what one
process would. Attention for which that is not clear stays as it is, with a warning.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from inductor_ext.compat import collectives, frames
from inductor_ext.context_parallel.agreement import first_compiles, require_same_roles, require_same_sites
from inductor_ext.errors import InductorExtWarning
from inductor_ext.flags import Settings
from inductor_ext.patterns import Decline, MatchedSite, MatchResult, find_sites
from inductor_ext.patterns.decline import failure
from inductor_ext.patterns.rewrite import shards
from inductor_ext.patterns.rewrite.lengthen import Lengthener
from inductor_ext.patterns.rewrite.local_positions import computed_bounds, example_shape, local_positions
from inductor_ext.patterns.rewrite.sites import SiteGroup
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import AtenGraph, origin
from inductor_ext.patterns.trace.provenance import (
    bodies,
    call_name,
    is_library_call,
    is_softmax,
    locate,
    may_hold_attention,
    names_attention,
)
from inductor_ext.patterns.trace.symints import equate, typical, typical_size
from inductor_ext.records import module_path
from inductor_ext.reporting.groups import short_path

_GATHER = (
    "pass its keys, its values and their positions through inductor_ext.distributed.gather_sequence, and build its "
    "masks from those positions"
)
_LOCAL, _SPANS, _SUMS = "stay local", "span the sequence", "span the sequence and sum its weights over the queries"


class _SameRanks:
    """A graph holds its rank's positions and its group's name."""

    def __init__(self) -> None:
        self._then = collectives.context_mesh(), collectives.ring_is_balanced()

    @property
    def holds(self) -> bool:
        return self._then == (collectives.context_mesh(), collectives.ring_is_balanced())


def span_sequence(graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, layer: str) -> None:
    """Edits a Dynamo graph before its sites are matched. `layer` is the path of the module whose graph it is."""
    if not (torch.distributed.is_available() and may_hold_attention(graph)):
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
    found = _find_sites(graph, context)
    is_needed = any(is_meant(group[0].call) for _, groups in found for group in groups)
    if context is not None and is_needed and equate(_sizes_like_a_shard(graph, context)):
        found = _find_sites(graph, context)
    older = dict.fromkeys(node for body in bodies(graph) for node in body.graph.nodes)
    assigning = [call for aten_graph, _ in found for call in aten_graph.superseded]
    bounds = computed_bounds(assigning, context.shard_length) if context else []
    lengths, roles = set[sympy.Expr](), dict[fx.Node, str]()
    for aten_graph, groups in found:
        lengthener = Lengthener(aten_graph, context) if context else None
        for group in (each for each in groups if is_meant(each[0].call)):
            call = group[0].call
            try:
                if not shards.gathers_keys(site := _hand_written(group[0])):
                    lengths |= {site.queries, site.space.keys}
                    roles[call] = _span(site, group, lengthener)
                # An entropy may take the softmax once more.
                for part in (*(each.call for each in group), *map(origin, site.replaced)):
                    problems.pop(part, None)
            except Exception as error:
                problems[call] = failure(error)
        if lengthener is not None:
            lengthener.finish()
    messages = [_warning(call, problem) for call, problem in problems.items()]
    if context is not None:
        for length in lengths:
            _reuse_only_with_same_fit(length, context)
        new_sites = first_compiles({x: roles.get(x, _LOCAL) for x in older if x in roles or x in problems}, context)
        require_same_sites(list(older), [locate(call).portable_source for call in roles], messages, context)
        require_same_roles(new_sites, context)
        if roles:
            messages += map(_position_warning, local_positions(graph, inputs, older, context))
            messages += (_bound_warning(*each) for each in bounds)
    for message in dict.fromkeys(messages):
        warnings.warn(message, InductorExtWarning, stacklevel=1)


def _find_sites(
    graph: fx.GraphModule, context: collectives.ContextShards | None
) -> list[tuple[AtenGraph, list[SiteGroup]]]:
    try:
        return find_sites(graph, takes_mods=False, shard_length=context.shard_length if context else None)
    except Exception:  # the sites are declined with this error in a moment
        return []


def _sizes_like_a_shard(graph: fx.GraphModule, context: collectives.ContextShards) -> Iterator[int | torch.SymInt]:
    """Dynamo gives each input's length a symbol of its own."""
    examples = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    sizes = (size for each in examples if isinstance(each, Tensor) and not each.is_nested for size in each.shape)
    return (size for size in sizes if typical(size) * context.size == context.length)


def _reuse_only_with_same_fit(length: sympy.Expr, context: collectives.ContextShards) -> None:
    """In a later call a site may have other lengths, or the sequence may. It spans only if they are a shard's."""
    symbols = sorted(length.free_symbols, key=str)
    if any(symbol.name.startswith("u") for symbol in symbols):
        return  # the data decides it, so the site is local
    fits = typical_size(length) * context.size == context.length

    @functools.lru_cache(maxsize=1024)
    def whole(*sizes: int) -> int:
        return int(length.subs(dict(zip(symbols, sizes, strict=True)))) * context.size

    what = "whether attention has a shard's length under context_parallel"
    frames.reuse_only_while(lambda *sizes: (whole(*sizes) == collectives.context_length()) == fits, symbols, what)


def _suspects(graph: fx.GraphModule, context: collectives.ContextShards | None) -> Iterator[fx.Node]:
    """Also a softmax of a shard by a shard that graph breaks have parted from its products."""
    square = context and [context.shard_length] * 2
    nodes = (node for body in bodies(graph) for node in body.graph.nodes)
    return (x for x in nodes if names_attention(x) or (is_softmax(x) and example_shape(x)[-2:] == square))


def _has_all_keys(call: fx.Node, context: collectives.ContextShards | None) -> bool:
    """Whether torch or the model has seen to that."""
    if call_name(call) == "multi_head_attention_forward":
        return not call.kwargs.get("need_weights", True)  # it then calls SDPA
    if not is_library_call(call):
        *_, queries, keys = 0, 0, *example_shape(call)
    elif dtensor.sharding_of(call) is not None:
        return True
    else:
        given = dict(zip(("query", "key"), call.args)) | dict(call.kwargs)
        queries, keys = ((0, 0, *example_shape(given.get(name)))[-2] for name in ("query", "key"))
    return keys > queries if context is None else keys in (context.length, context.length + 1)  # with a sink


def _hand_written(finding: MatchResult) -> MatchedSite:
    if finding.kind == "sdpa":
        advice = "call it as `F.scaled_dot_product_attention`, which is the name that context_parallel replaces"
        raise Decline("it is not a call that torch shards", advice=advice)
    if finding.kind == "flex":
        raise Decline("its mods and its block mask count within the shard")
    if finding.matched is None:
        raise Decline(str(finding.declined and finding.declined.reason))
    return finding.matched


def _span(site: MatchedSite, group: SiteGroup, lengthener: Lengthener | None) -> str:
    """Returns its role."""
    if lengthener is None:
        raise Decline("only `with context_parallel(...)` says how the sequence is sharded")
    if dtensor.sharding_of(origin(site.result)) is not None:
        raise Decline("its DTensors are not sharded over the sequence", advice="shard them so, or pass local tensors")
    context, lengths = lengthener.ranks, [typical_size(each) for each in (site.queries, site.space.keys)]
    if context.length % context.size:
        raise Decline(f"{context.length} tokens make uneven shards", advice="pad the sequence")
    if lengths != [context.shard_length] * 2:
        has = "it has {} queries and {} keys".format(*lengths)
        raise Decline(f"{has}, and a shard has {context.shard_length} tokens")
    if site.queries != site.space.keys:
        raise Decline("only one of its two lengths is dynamic", advice="compile with dynamic=False or dynamic=True")
    lengthener.lengthen([*map(_hand_written, group)])
    return _SUMS if lengthener.sums_over_ranks else _SPANS


def _warning(call: fx.Node, problem: Decline) -> str:
    source, stop = locate(call).source, locate(origin(problem.node) if problem.node else call).source
    where = "" if stop == source else f" ({short_path(stop)})"
    return (
        f"inductor_ext: under context_parallel, the attention at {short_path(source)} sees only this rank's keys, as "
        f"it does in eager, since {problem.reason}{where}. To span the whole sequence, {problem.advice or _GATHER}. "
        "If it is meant to be so, name it in the `exclude` flag."
    )


def _position_warning(node: fx.Node) -> str:
    if node.op == "placeholder":
        what = f"the input `{node.name.removeprefix('l_').strip('_')}` of the compiled code"
    else:
        what = f"`{locate(node).code or call_name(node)}` at {short_path(locate(node).source)}"
    return (
        f"inductor_ext: under context_parallel, {what} seems to count tokens within this rank's shard. Attention that "
        "spans the whole sequence depends on it, and will then differ from one process's. Take the positions from a "
        "tensor that is among the `buffers`."
    )


def _bound_warning(call: fx.Node, bound: int) -> str:
    return (
        f"inductor_ext: under context_parallel, the bound {bound} of the slice at {short_path(locate(call).source)} is "
        "not a plain number in that line, and counts through the whole sequence. If it is worked out from the length, "
        "which is a shard's here, the result will differ from one process's. Write the number there, or select the "
        "entries with `torch.where` on their positions."
    )
