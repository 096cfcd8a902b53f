"""Records that name torch's own reason for leaving attention unfused: a graph break, or its recompile limit."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence
from types import CodeType

import torch
from torch import fx
from torch.nn.modules import transformer

from inductor_ext.compat import frames
from inductor_ext.flags import Settings
from inductor_ext.patterns.decline import Edge
from inductor_ext.patterns.trace.provenance import call_name, is_softmax, locate
from inductor_ext.records import Site
from inductor_ext.reporting.groups import short_path

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PRODUCT = re.compile(r"\S *@|\b(?:matmul|mm|bmm|baddbmm|einsum)\(")
_LIBRARY_FUNCTIONS = ("scaled_dot_product_attention", "flex_attention")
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


def _lines(code: CodeType) -> dict[int, str]:
    """By number. A resumed function may still hold some that ran before."""
    numbers = sorted({number for *_, number in code.co_lines() if number and number >= code.co_firstlineno})
    return {number: linecache.getline(code.co_filename, number).partition("#")[0] for number in numbers}


def _count_products(code: CodeType) -> int:
    return len(_PRODUCT.findall("".join(_lines(code).values())))


def _holds_one_product(code: CodeType) -> bool:
    """As a helper for the scores does. One that holds more of an attention is reported for itself."""
    return _count_products(code) == 1 and not any("softmax" in line for line in _lines(code).values())


def _is_among_products() -> bool:
    """Whether the function that is being compiled has two, or together with the one that calls it."""
    functions = [code for code in (frames.compiling(), *frames.callers()) if code]
    whole = [*dict.fromkeys(map(frames.before_breaks, functions))]
    return sum(map(_count_products, whole[:2])) >= 2


def _weighs_an_input(node: fx.Node) -> bool:
    """Whether it is a softmax over the rows of matrices, one for each batch and head, that come into the graph."""
    if not is_softmax(node) or not isinstance(probs := node.meta.get("example_value"), torch.Tensor):
        return False
    # A language model's logits have three dimensions too.
    if probs.dim() < (3 if _is_among_products() else 4):
        return False
    if node.kwargs.get("dim", node.args[1] if node.args[1:] else None) not in (-1, probs.dim() - 1):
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
    """Those that breaks have parted from both products. The matcher takes them for no attention."""
    if _cause(graph, Edge.OUTPUT) is None or _cause(graph, Edge.INPUT) is None:
        return []
    known = {site.source for site in sites}
    return [node for node in graph.graph.nodes if _weighs_an_input(node) and locate(node).source not in known]


def name_the_break(site: Site, graph: fx.GraphModule, edge: Edge) -> None:
    """For a site that was declined since its scores or weights cross an edge of the graph."""
    if (cause := _cause(graph, edge)) is None or not cause.stack:
        return
    if cause.is_ddps:
        site.reason += ", which DistributedDataParallel has cut between its buckets"
        site.advice = "set torch._dynamo.config.optimize_ddp = False"
        return
    _blame(site, cause, "splits the attention")


def _blame(site: Site, cause: frames.Break, effect: str) -> None:
    file, line = ([place for place in cause.stack if not place[0].startswith(_TORCH)] or cause.stack)[-1]
    site.stopped_at, site.stopped_code = f"{file}:{line}", linecache.getline(file, line).strip()
    what = _TERSE.get(cause.reason.partition(" ")[0], cause.reason.strip().partition("\n")[0])
    site.reason = f"a graph break at {short_path(site.stopped_at)} {effect} ({what})"
    site.advice = "remove the graph break; fullgraph=True makes torch explain it in full"


def _line_of_attention(skipped: frames.Skipped) -> int | None:
    """By its text, since no graph is made of it."""
    lines = _lines(skipped.code)
    has_products = _count_products(skipped.code) + sum(map(_holds_one_product, skipped.helpers)) >= 2
    functions = (*_LIBRARY_FUNCTIONS, "softmax") if has_products else _LIBRARY_FUNCTIONS
    names = "|".join([*functions, *(alias for alias, name in skipped.callees if name in functions)])
    call = re.compile(rf"\b(?:{names})\(|=\s*(?:\w+\.)*(?:{names})\s*$")  # or given a local name
    return next((n for n, line in lines.items() if call.search(line) or (has_products and "softmax(" in line)), None)


def uncompiled(skipped: frames.Skipped, settings: Settings) -> Site | None:
    """Stands for attention that no backend gets to see. After a break, torch still compiles the callees."""
    cause = skipped.cause
    first = skipped.code.co_firstlineno if isinstance(cause, frames.Limit) else _line_of_attention(skipped)
    file, line = skipped.call or (skipped.code.co_filename, first)
    if line is None:
        return None
    source, code = f"{file}:{line}", linecache.getline(file, line).strip()
    site = Site("declined", "", source, id=f"uncompiled:{source}", code=code, kind="uncompiled")
    site.excluded = settings.excludes(source, "") is not None
    if isinstance(cause, frames.Break):
        what = "its own attention layers" if skipped.call else f"all of `{skipped.function}`"
        _blame(site, cause, f"makes torch run {what} uncompiled")
        if cause.stack[-1][0] == transformer.__file__:  # it reads a mask to learn whether that is causal
            site.advice = "pass `is_causal`, `src_is_causal` or `tgt_is_causal` beside the mask"
    else:
        site.reason = (
            f"torch stopped compiling `{skipped.function}` at its {cause.setting} of {cause.value}, "
            "so any attention in further variants of it runs unfused"
        )
        site.advice = (
            f"raise torch._dynamo.config.{cause.setting}; TORCH_LOGS=recompiles shows what differs between the calls"
        )
    return site
