"""The torch.compile backend: rewrite the graph, then hand it to Inductor."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx
from torch.export import ExportedProgram

from inductor_ext import jagged
from inductor_ext.compat import dynamo, inductor, tracing
from inductor_ext.context_parallel.spanning import span_sequence
from inductor_ext.diagnosis import assumed_card, breaks, layers, notices
from inductor_ext.flags import Settings, resolve
from inductor_ext.guard.warmup import preloading
from inductor_ext.integration import lowering  # noqa: F401  (registers the lowerings)
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.cuda_graphs import guarding_replays
from inductor_ext.integration.export.aot_compile import saveable
from inductor_ext.integration.export.program import ExportRewrite, fuse_program
from inductor_ext.integration.fuse_attention import Rewrite, with_cacheable_calls
from inductor_ext.integration.partition import with_faithful_backward
from inductor_ext.ir.spec import SiteSpec, Tuning
from inductor_ext.patterns import MatchResult
from inductor_ext.patterns.decline import Decline, Edge
from inductor_ext.records import Site
from inductor_ext.runtime import registry
from inductor_ext.runtime.subclasses import with_plain_inputs


@dataclass(frozen=True)
class CompiledGraph:
    """A Dynamo graph's code around the rewrite, as `observers` get it."""

    before: str
    after: str
    sites: list[Site]


# Under "match", sites are reported and graphs run as they are. Under "stock", Inductor gets them unseen.
Mode = Literal["fuse", "match", "stock"]

log = logging.getLogger(__name__)
observers: list[Callable[[CompiledGraph], None]] = []
_mode: Mode = "fuse"
jagged.trace_on_trust(lambda: _mode != "stock")
tracing.fold_queries(lambda: _mode != "stock")


def _state() -> Hashable:
    """All that decides what a compile does, apart from the arguments of torch.compile."""
    return resolve(None)[0], registry.resets(), _mode == "match"


def _readable(graph: fx.GraphModule, specs: Sequence[SiteSpec]) -> str:
    """The graph's code, with each site's id in place of its spec."""
    code = graph.print_readable(print_output=False)
    for spec in specs:
        code = code.replace(repr(spec.json), repr(spec.new_record().id))
    return code


def _rewrite(
    graph: fx.GraphModule, edited: fx.GraphModule | None, settings: Settings, patches: dict[str, Any], layer: str
) -> Rewrite:
    """Decides on the graph's sites. Their operators go into `edited`, which is the graph itself if it is to run."""
    tuning = Tuning(
        max_autotune=bool(inductor.setting("max_autotune", patches)),
        deterministic=bool(inductor.setting("deterministic", patches)),
    )
    rewrite = Rewrite(
        settings,
        fuse=edited is not None,
        any_device=edited is not graph and assumed_card.needs_one(graph),
        tuning=tuning,
        cuda_graphs=bool(inductor.setting("triton.cudagraphs", patches)),
        layer=layer,
    )
    rewrite.run(graph if edited is None else edited)
    for softmax in breaks.stranded_softmaxes(graph, rewrite.sites):
        advice = "compile both products and the softmax together"
        problem = Decline("both of its products are outside the compiled graph", advice=advice, edge=Edge.INPUT)
        rewrite.decline(MatchResult(softmax, "softmax"), problem)
    if rewrite.any_device:
        assumed_card.add_notes(rewrite, graph)
    for site, edge in rewrite.split:
        breaks.name_the_break(site, graph, edge)
    layers.keep_excluded_layers_apart(rewrite.sites, settings, rewrite.layer)
    return rewrite


def match(graph: fx.GraphModule, settings: Settings, patches: dict[str, Any]) -> Rewrite:
    """The decisions of a compile, with nothing changed or reported."""
    return _rewrite(graph, None, settings, patches, layers.compiling_layer())


def _announce(rewrite: Rewrite) -> None:
    sites = [layers.in_layer(site, rewrite.layer) for site in rewrite.sites]
    for site in sites:
        log.info("%s %s (%s): %s", site.status, site.source, site.module or site.code, site.reason)
    notices.after_compile(sites, rewrite.settings)


@tracing.keeping_ddps_request()
def _compile(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, patches: dict[str, Any], name: str | None
) -> Any:
    if _mode == "stock":
        return inductor.compile_graph(graph, inputs, patches, name)
    before, fusing = _readable(graph, []) if observers else "", _mode == "fuse"
    # When only matching, a copy is rewritten, so that it can be shown.
    rewritten, layer = graph if fusing else copy.deepcopy(graph), layers.compiling_layer()
    span_sequence(rewritten, inputs, settings, layer)
    rewrite = _rewrite(graph, rewritten, settings, patches, layer)
    if fusing:
        jagged.retrace_if_declined(graph, rewrite.sites)
    after = _readable(rewritten, rewrite.specs) if observers else ""
    # Also without a declined site: the matcher does not see into every call.
    patches = without_stock_fusion(patches, rewrite.excluded)
    patches = with_cacheable_calls(with_faithful_backward(patches)) if rewrite.specs else patches

    def publish() -> None:
        for site in rewrite.sites:
            registry.add(site)
        if rewrite.sites:
            for observer in observers:
                observer(CompiledGraph(before, after, rewrite.sites))

    checking = fusing and settings.guard != "off"
    try:
        with preloading(site.device for site in rewrite.sites if checking and site.status != "declined"):
            compiled = inductor.compile_graph(graph, inputs, patches, name) if fusing else graph.forward
        if fusing and rewrite.specs:
            compiled = jagged.taking_inputs_as_traced(dynamo.without_disable(compiled), graph)
    except Exception as error:
        if not isinstance(error, dynamo.ABANDONS_GRAPH):
            publish()
        raise
    publish()
    _announce(rewrite)
    if fusing and rewrite.specs and rewrite.cuda_graphs and inductor.setting("triton.cudagraph_trees", patches):
        compiled = guarding_replays(compiled, rewrite.specs)
    compiled = layers.counting_layers(compiled, rewrite.sites) if rewrite.layer and rewrite.sites else compiled
    compiled = with_plain_inputs(compiled, inputs) if rewrite.specs else compiled
    return saveable(compiled, has_sites=bool(rewrite.specs))


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Any:
    settings, rest = resolve(options)
    dynamo.remember(dynamo.calling_wrapper(), _state)
    return _compile(graph, example_inputs, settings, dynamo.inductor_patches(mode, rest), name)


# torch.compiler.reset() calls this, as it does for the stock backend.
compile_graph.reset = dynamo.reset_cuda_graphs  # type: ignore[attr-defined]


def fuse(program: ExportedProgram) -> ExportedProgram:
    rewrite = ExportRewrite(resolve(None)[0])
    fused = fuse_program(program, rewrite)
    for site in rewrite.sites:
        registry.add(site)
    _announce(rewrite)
    return fused


def enable() -> None:
    resolve(None)  # a bad variable is an error now, not at the first compile
    dynamo.take_over(_compile, _state)


def disable() -> None:
    dynamo.give_back()


@contextlib.contextmanager
def running(mode: Mode) -> Iterator[None]:
    """For the graphs that are compiled meanwhile."""
    global _mode
    before, _mode = _mode, mode
    try:
        yield
    finally:
        _mode = before
