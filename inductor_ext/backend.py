"""The torch.compile backend: rewrite the graph, then hand it to Inductor."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from inductor_ext.compat import dynamo, inductor
from inductor_ext.flags import Settings, resolve
from inductor_ext.guard.warmup import preloading
from inductor_ext.integration import lowering  # noqa: F401  (registers the lowerings)
from inductor_ext.integration.aot_compile import saveable
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.fuse_attention import Rewrite, with_cacheable_calls
from inductor_ext.integration.partition import with_faithful_backward
from inductor_ext.ir.spec import SiteSpec, Tuning
from inductor_ext.records import Site
from inductor_ext.runtime import registry


@dataclass(frozen=True)
class CompiledGraph:
    """A Dynamo graph's code around the rewrite, as `observers` get it."""

    before: str
    after: str
    sites: list[Site]


observers: list[Callable[[CompiledGraph], None]] = []
_fusing = True
_explaining = threading.local()


def _state() -> Hashable:
    """All that decides what a compile does, apart from the arguments of torch.compile."""
    return resolve(None)[0], registry.resets(), _fusing


def _readable(graph: fx.GraphModule, specs: Sequence[SiteSpec]) -> str:
    """The graph's code, with each site's id in place of its spec."""
    code = graph.print_readable(print_output=False)
    for spec in specs:
        code = code.replace(repr(spec.json), repr(spec.new_record().id))
    return code


def _compile(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: Settings, patches: dict[str, Any], name: str | None
) -> Any:
    before = _readable(graph, []) if observers else ""
    # When only matching, a copy is rewritten, so that it can be shown.
    rewritten = graph if _fusing else copy.deepcopy(graph)
    tuning = Tuning(
        max_autotune=bool(inductor.setting("max_autotune", patches)),
        deterministic=bool(inductor.setting("deterministic", patches)),
    )
    cuda_graphs = bool(inductor.setting("triton.cudagraphs", patches))
    rewrite = Rewrite(settings, any_device=not _fusing, tuning=tuning, cuda_graphs=cuda_graphs)
    rewrite.run(rewritten)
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

    checking = _fusing and settings.guard != "off"
    try:
        with preloading(site.device for site in rewrite.sites if checking and site.status != "declined"):
            compiled = inductor.compile_graph(graph, inputs, patches, name) if _fusing else graph.forward
    except Exception as error:
        if not isinstance(error, dynamo.ABANDONS_GRAPH):
            publish()
        raise
    publish()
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


def enable() -> None:
    resolve(None)  # a bad variable is an error now, not at the first compile
    dynamo.take_over(_compile, _state)


def disable() -> None:
    dynamo.give_back()


@contextlib.contextmanager
def match_only() -> Iterator[None]:
    """Sites are matched and reported, and graphs run as they are."""
    global _fusing
    before, _fusing = _fusing, False
    try:
        yield
    finally:
        _fusing = before


def _explain_graph(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    rewrite = Rewrite(resolve({"inductor_ext.exclude": ()})[0], fuse=False, any_device=True)
    rewrite.run(graph)

    # Collected when the graph runs, since Dynamo may find it in its cache.
    def run(*args: Any) -> Any:
        _explaining.sites[graph] = rewrite.sites
        return graph(*args)

    return run


def explain_sites(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Site]:
    _explaining.sites = {}
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), dynamo.recompile_limit(256):
        torch.compile(dynamo.uncompiled(fn), backend=_explain_graph, dynamic=False)(*args, **kwargs)
    settings, sites = resolve(None)[0], copy.deepcopy([site for found in _explaining.sites.values() for site in found])
    for site in sites:
        if (pattern := settings.excludes(site.source, site.module)) is not None:
            site.status, site.reason = "declined", f"excluded by the pattern {pattern!r}"
    return sites
