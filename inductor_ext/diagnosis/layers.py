"""The names of layers that are compiled apart from their model, by the user or after a graph break.

Such layers share one graph, which knows its modules only from the layer down. The rest is on Python's stack.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from inductor_ext.compat import frames
from inductor_ext.compat.torch import WRAPPED, calling_modules, is_profiling
from inductor_ext.flags import Settings
from inductor_ext.guard.schedule import MAX_FIRST_STEP_CALLS
from inductor_ext.integration.machinery import profiling
from inductor_ext.records import Site, module_path
from inductor_ext.runtime import registry

_CALLS_FORWARD = ("_call_impl", "inner")
_PIECES = ("torch.fx.graph_module", "torch._dynamo.backends")

# Kept, since the model is not on the stack when a checkpoint runs a layer again.
_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def _callers() -> Iterator[nn.Module]:
    """The modules that are running, innermost first, but for the pieces into which DDP cuts a graph."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name, caller = frame.f_code.co_name, frame.f_back
        # Reading a frame's variables keeps its tensors alive, so a `forward` is read only if it was called directly.
        if name == "_call_impl" or (name == "forward" and caller and caller.f_code.co_name not in _CALLS_FORWARD):
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and not type(module).__module__.startswith(_PIECES):
                yield module
        frame = caller


def _name_modules(module: nn.Module, path: str, found: dict[nn.Module, str]) -> None:
    if module not in found:
        found[module] = path
        is_parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        for name, child in module.named_children():
            _name_modules(child, path if is_parallel or name in WRAPPED else module_path(path, name), found)


def _learn_names() -> None:
    """From the outermost running module that holds the innermost. A model's name for a layer beats its own."""
    callers = list(_callers())
    for root in reversed(callers):
        found: dict[nn.Module, str] = {}
        _name_modules(root, "", found)
        if callers[0] in found:
            if found[callers[0]] or callers[0] not in _names:
                _names.update(found)
            return


def current_layer() -> str:
    """The path of the innermost running module within its model. It is empty for the model itself."""
    if (module := next(_callers(), None)) is None:
        return ""
    if module not in _names:
        _learn_names()
    return _names[module]


def compiling_layer() -> str:
    """As `current_layer`, but the model may have changed since its last compile."""
    _learn_names()
    return current_layer()


def known_modules() -> list[str]:
    return list(_names.values())


def in_layer(site: Site, layer: str) -> Site:
    return replace(site, module=module_path(layer, site.module))


class _SameExclusions:
    """Whether the running layer has the same sites excluded as the one for which a graph was compiled."""

    def __init__(self, sites: Sequence[Site], settings: Settings, layer: str) -> None:
        places = [(site.source, site.module) for site in sites]

        @functools.cache
        def patterns(layer: str) -> list[str | None]:
            return [settings.excludes(source, module_path(layer, module)) for source, module in places]

        self._patterns, self._layer = patterns, layer

    @property
    def holds(self) -> bool:
        return self._patterns(current_layer()) == self._patterns(self._layer)


def keep_excluded_layers_apart(sites: Sequence[Site], settings: Settings, layer: str) -> None:
    if sites and settings.exclude and next(_callers(), None) is not None:
        frames.reuse_only_if(_SameExclusions(sites, settings, layer), "holds")


def counting_layers(compiled: Callable[..., Any], sites: Sequence[Site]) -> Callable[..., Any]:
    """The compiled graph, which now tells the report which layers call it in its first step.

    That step ends when a layer comes back in a new call of the outermost module.
    Later calls read the stack only under the profiler.
    """
    calls: Counter[str] = Counter()  # emptied by a reset
    outer_calls: dict[str, object] = {}  # by layer, while the first step lasts
    registry.share([site.id for site in sites], calls)

    def count() -> None:
        if not calls:
            outer_calls.clear()
        layer, outer_call = current_layer(), calling_modules()[1]
        if outer_calls.setdefault(layer, outer_call) is outer_call and calls.total() < MAX_FIRST_STEP_CALLS:
            calls[layer] += 1
        else:
            outer_calls.clear()

    @functools.wraps(compiled)
    def counted(*args: Any) -> Any:
        if outer_calls or not calls:
            count()
        if not is_profiling():
            return compiled(*args)
        with profiling.in_layer(current_layer()):
            return compiled(*args)

    return counted
