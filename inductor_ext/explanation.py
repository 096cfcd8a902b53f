"""`inductor_ext.explain`: a trial run that makes a compile's decisions, fuses nothing and leaves no trace."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from inductor_ext import backend
from inductor_ext.compat import dynamo, frames
from inductor_ext.diagnosis import breaks, layers
from inductor_ext.diagnosis.rollback import rolled_back
from inductor_ext.flags import Settings, resolve
from inductor_ext.records import Site

_lock = threading.RLock()
_found: dict[tuple[fx.GraphModule, str], list[Site]] = {}  # by graph and layer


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
            return graph(*args)

        return run


def _trial(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> frames.Scratch:
    _found.clear()
    scratch = frames.Scratch(lambda each: isinstance(each, _Matcher))
    compiled = fn if dynamo.has_compiled_parts(fn) else torch.compile(fn, backend="eager")
    with rolled_back(fn, args, kwargs), scratch.active():
        with frames.redirected(lambda wrapper: _Matcher(*dynamo.options_of(wrapper))):
            compiled(*args, **kwargs)
    return scratch


def explain_sites(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Site]:
    settings = resolve(None)[0]
    with _lock:
        if (scratch := _trial(fn, args, kwargs)).was_crowded:
            scratch = _trial(fn, args, kwargs)
        sites = [
            replace(layers.in_layer(site, layer), id=f"{site.id}@{layer}") if layer else site
            for (_, layer), found in _found.items()
            for site in found
        ]
        _found.clear()
    return copy.deepcopy(sites) + [breaks.uncompiled(hit, settings) for hit in dict.fromkeys(scratch.hits)]
