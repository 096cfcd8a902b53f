"""Sends a script's calls of `torch.compile` to our backend, whichever backend they name.

Until the first of them this imports nothing of the compiler: a script may yet set TRITON_INTERPRET or choose its cards.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from inductor_ext.compat.versions import require_torch
from inductor_ext.flags import OPTION_PREFIX, resolve

# Is given what torch.compile returned, and returns what the script gets.
Watcher = Callable[[Any], Any]


def _is_internal(caller: FrameType | None) -> bool:
    """An eager `flex_attention` and `explain` compile for their own ends. `Module.compile` is the user's call."""
    wrappers, function = set(), torch.compile  # Lightning puts one of its own around ours
    while function is not None:
        wrappers.add(getattr(function, "__code__", None))
        function = getattr(function, "__wrapped__", None)  # type: ignore[assignment]
    while caller is not None and caller.f_code in wrappers:
        caller = caller.f_back
    module = caller.f_globals.get("__name__", "") if caller else ""
    is_public = module in ("torch.nn.modules.module", "torch.compiler")
    return module.partition(".")[0] in ("torch", "inductor_ext") and not is_public


def _to_us(kwargs: dict[str, Any]) -> dict[str, Any]:
    from inductor_ext.entry import compile_graph

    if (kwargs.get("backend") or "inductor") not in ("inductor", "inductor_ext", compile_graph):
        # Another backend's mode and options would mean nothing to Inductor.
        options = (kwargs.get("options") or {}).items()
        kept = {key: value for key, value in options if key.startswith(OPTION_PREFIX) or key == "guard_filter_fn"}
        kwargs = kwargs | {"mode": None, "options": kept or None}
    return kwargs | {"backend": compile_graph}


def _inductors_config(kwargs: dict[str, Any]) -> Any:
    from inductor_ext.compat.dynamo import inductor_config

    return inductor_config(kwargs.get("mode"), resolve(kwargs.get("options"))[1])


def redirecting(before: Callable[[], None], watch: Watcher = lambda compiled: compiled) -> Callable[..., Any]:
    """What to put in the place of `torch.compile`. `before` runs ahead of each call that is redirected."""
    original: Callable[..., Any] = torch.compile

    def compile_ours(model: Any, **kwargs: Any) -> Any:
        if kwargs.get("disable"):
            return original(model, **kwargs)
        before()
        compiled = original(model, **_to_us(kwargs))
        if kwargs.get("backend") in (None, "inductor"):  # only that backend has a config to give
            compiled.get_compiler_config = functools.partial(_inductors_config, kwargs)
        return watch(compiled)

    @functools.wraps(original)
    def replacement(model: Any = None, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_internal(sys._getframe(1)):
            return original(model, **kwargs)
        return functools.partial(compile_ours, **kwargs) if model is None else compile_ours(model, **kwargs)

    return replacement


def redirect_for_good(on_compile: Callable[[], object]) -> None:
    """`on_compile` runs whenever torch has compiled a frame, from the script's first `torch.compile` on."""

    @functools.cache
    def start() -> None:
        require_torch()
        from inductor_ext.compat import frames

        frames.after_each_compile(on_compile)

    torch.compile = redirecting(start)
