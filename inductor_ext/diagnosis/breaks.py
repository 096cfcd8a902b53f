"""Records that name torch's own reason for leaving attention unfused: a graph break, or its recompile limit."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence

import torch
from torch import fx

from inductor_ext.compat import frames
from inductor_ext.flags import Settings
from inductor_ext.patterns.decline import Edge
from inductor_ext.patterns.trace.provenance import call_name, is_softmax, locate
from inductor_ext.records import Site
from inductor_ext.reporting.groups import short_path

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Torch's names for breaks that come without a message.
_TERSE = {
    "generic_jump": "a branch on a tensor's value",
    "step_unsupported": "code that torch cannot trace",
    "comprehension_graph_break": "a comprehension that torch cannot trace",
}


def _cause(graph: fx.GraphModule, edge: Edge) -> frames.Break | None:
    ending = frames.ending(graph)
    if edge is Edge.OUTPUT:
        return ending or frames.break_before(in_caller=True)
    return ending if ending and ending.is_ddps else frames.break_before(in_caller=False)


def _weighs_an_input(node: fx.Node) -> bool:
    """Whether it is a softmax over the rows of matrices, one for each batch and head, that come into the graph."""
    if not is_softmax(node) or not isinstance(probs := node.meta.get("example_value"), torch.Tensor):
        return False
    if probs.dim() < 4 or node.kwargs.get("dim", node.args[1] if node.args[1:] else None) not in (-1, probs.dim() - 1):
        return False
    queue = [node]
    for each in queue:
        if call_name(each) != "linear":
            alike = (source for source in each.all_input_nodes if str(_shape(source)) == str(probs.shape))
            queue += [source for source in alike if source not in queue]
    return any(each.op == "placeholder" for each in queue)


def _shape(node: fx.Node) -> object:
    return getattr(node.meta.get("example_value"), "shape", None)


def stranded_softmaxes(graph: fx.GraphModule, sites: Sequence[Site]) -> list[fx.Node]:
    """Those between two breaks, which have parted them from both products. The matcher takes them for no attention."""
    if frames.ending(graph) is None or _cause(graph, Edge.INPUT) is None:
        return []
    known = {site.source for site in sites}
    return [node for node in graph.graph.nodes if _weighs_an_input(node) and locate(node).source not in known]


def name_the_break(site: Site, graph: fx.GraphModule, edge: Edge) -> None:
    """For a site that was declined since its scores or weights cross an edge of the graph."""
    if (cause := _cause(graph, edge)) is None or not cause.stack:
        return
    if cause.is_ddps:
        site.reason += ", which DistributedDataParallel has cut between its buckets"
        site.advice = "set torch._dynamo.config.optimize_ddp = False, or raise DDP's bucket_cap_mb"
        return
    file, line = ([place for place in cause.stack if not place[0].startswith(_TORCH)] or cause.stack)[-1]
    site.stopped_at, site.stopped_code = f"{file}:{line}", linecache.getline(file, line).strip()
    what = _TERSE.get(cause.reason.partition(" ")[0], cause.reason.strip().partition("\n")[0])
    site.reason = f"a graph break at {short_path(site.stopped_at)} splits the attention ({what})"
    site.advice = "remove the graph break; fullgraph=True makes torch explain it in full"


def uncompiled(hit: frames.LimitHit, settings: Settings) -> Site:
    """Stands for whatever attention the function runs from now on, which no backend gets to see."""
    file, line = hit.code.co_filename, hit.code.co_firstlineno
    source = f"{file}:{line}"
    return Site(
        "declined",
        f"torch stopped compiling `{hit.function}` at its {hit.setting} of {hit.limit}, "
        "so any attention in further variants of it runs unfused",
        source,
        id=f"{hit.setting}:{source}",
        code=linecache.getline(file, line).strip(),
        kind="uncompiled",
        advice=f"raise torch._dynamo.config.{hit.setting}; TORCH_LOGS=recompiles shows what differs between the calls",
        excluded=settings.excludes(source, "") is not None,
    )
