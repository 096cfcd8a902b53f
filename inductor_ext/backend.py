"""The torch.compile backend: rewrite the graph, then hand it to Inductor."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis, exceptions_allowed_to_be_fallback

from inductor_ext.compat import dynamo
from inductor_ext.flags import Settings, resolve
from inductor_ext.guard.warmup import preloading
from inductor_ext.integration import lowering  # noqa: F401  (registers the lowerings)
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.fuse_attention import Rewrite
from inductor_ext.integration.partition import with_faithful_backward
from inductor_ext.ir.spec import SiteSpec, Tuning
from inductor_ext.records import Site
from inductor_ext.runtime import registry


@dataclass(frozen=True)
class CompiledGraph:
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
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    before = _readable(graph, []) if observers else ""
    # When only matching, a copy is rewritten, so that it can be shown.
    rewritten = graph if _fusing else copy.deepcopy(graph)
    tuning = Tuning(*(bool(patches.get(name, getattr(config, name))) for name in ("max_autotune", "deterministic")))
    rewrite = Rewrite(settings, any_device=not _fusing, tuning=tuning)
    rewrite.run(rewritten)
    after = _readable(rewritten, rewrite.specs) if observers else ""
    patches = without_stock_fusion(patches)  # also without a declined site: the matcher does not see into every call
    patches = with_faithful_backward(patches) if rewrite.sites else patches

    def publish() -> None:
        for site in rewrite.sites:
            registry.add(site)
        for observer in observers if rewrite.sites else ():
            observer(CompiledGraph(before, after, rewrite.sites))

    # Only a torch whose torch.compile takes a name has this argument.
    named: dict[str, Any] = {"compile_region_name": name} if name else {}
    checking = _fusing and settings.guard != "off"
    try:
        with preloading(site.device for site in rewrite.sites if checking and site.status != "declined"):
            compiled = compile_fx(graph, inputs, config_patches=patches, **named) if _fusing else graph.forward
    except Exception as error:
        # On these Dynamo abandons the graph and traces again.
        if not isinstance(error, (RestartAnalysis, *exceptions_allowed_to_be_fallback)):
            publish()
        raise
    publish()
    return compiled


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Any:
    settings, rest = resolve(options)
    dynamo.remember(sys._getframe(1).f_locals.get("self"), _state)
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
    fn = getattr(fn, "_orig_mod", fn)
    if getattr(fn, "_compiled_call_impl", None) is not None:  # after `Module.compile`
        fn = fn._call_impl  # type: ignore[union-attr]
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch._dynamo.config.patch(recompile_limit=256):
        torch.compile(fn, backend=_explain_graph, dynamic=False)(*args, **kwargs)
    settings, sites = resolve(None)[0], copy.deepcopy([site for found in _explaining.sites.values() for site in found])
    for site in sites:
        if (pattern := settings.excludes(site.source, site.module)) is not None:
            site.status, site.reason = "declined", f"excluded by the pattern {pattern!r}"
    return sites
