"""`inductor_ext.explain`: a trial run that makes a compile's decisions, fuses nothing and leaves no trace."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import fx

from inductor_ext import backend
from inductor_ext.compat import dynamo, frames
from inductor_ext.diagnosis import breaks, layers, notices
from inductor_ext.diagnosis.reach import reachable
from inductor_ext.diagnosis.rollback import rolled_back, with_own_histories
from inductor_ext.flags import Settings
from inductor_ext.records import Site

_lock = threading.RLock()
_found: dict[tuple[fx.GraphModule, str], list[Site]] = {}  # by graph and layer
_patterns: set[str] = set()  # those that the graphs' `exclude` flags hold


@dataclass
class _Matcher:
    """A backend. Dynamo shares graphs between equal ones, as it does between the backends that they stand for."""

    settings: Settings
    patches: dict[str, Any]

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        sites = backend.match(graph, self.settings, self.patches).sites

        # Collected when the graph runs, since Dynamo may find it in its cache.
        def run(*args: Any) -> Any:
            _found[graph, layers.current_layer()] = sites
            _patterns.update(self.settings.exclude)
            return graph(*args)

        return run


def _settings_of(backend: Any) -> Settings:
    return backend.settings if isinstance(backend, _Matcher) else dynamo.options_of(backend)[0]


def _trial(fn: Callable[..., Any], run: Callable[[], object], arguments: object) -> frames.Scratch:
    _found.clear()
    _patterns.clear()
    scratch = frames.Scratch(lambda each: isinstance(each, _Matcher))
    with rolled_back(fn, arguments), scratch.active():
        with frames.redirected(lambda wrapper: _Matcher(*dynamo.options_of(wrapper))):
            run()
    return scratch


def _sites(fn: Callable[..., Any], run: Callable[[], object], arguments: object) -> list[Site]:
    with _lock:
        if (scratch := _trial(fn, run, arguments)).was_crowded:
            scratch = _trial(fn, run, arguments)
        sites = [
            replace(layers.in_layer(site, layer), id=f"{site.id}@{layer}") if layer else site
            for (_, layer), found in _found.items()
            for site in found
        ]
        _found.clear()
        unseen = filter(None, (breaks.uncompiled(each, _settings_of(each.backend)) for each in scratch.skipped))
        sites = [*copy.deepcopy(sites), *{site.id: site for site in unseen}.values()]
        if sites:
            notices.warn_of_unmatched(_patterns, sites)
    return sites


def _is_compiled_model(item: object) -> bool:
    """A compiled `flex_attention` is a part of one, and no model itself."""
    is_own_function = isinstance(item, FunctionType) and not str(item.__module__).startswith("torch.")
    return (is_own_function or isinstance(item, torch.nn.Module)) and dynamo.has_compiled_parts(item)


def explain_sites(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Site]:
    def sites_of(callee: Callable[..., Any]) -> list[Site]:
        positional, named = with_own_histories(args, kwargs)
        return _sites(fn, lambda: callee(*positional, **named), (args, kwargs, positional, named))

    if dynamo.has_compiled_parts(fn):
        return sites_of(fn)
    # A step that calls a compiled model runs as it is: compiled whole, it would lose the model's options.
    calls_model = any(map(_is_compiled_model, reachable(fn, (args, kwargs), enters_modules=False)))
    return (sites_of(fn) if calls_model else []) or sites_of(torch.compile(fn, backend="eager"))
