"""Dynamo's private parts, above all the objects in which torch.compile holds its backend.

Dynamo reuses compiled code when two of them are equal. Ours are equal only if they also saw the same flags,
so that a new torch.compile after a change compiles again. Dynamo does not say which of a wrapper's graphs it
means, so one that has compiled under several settings equals no other.

A wrapper that only reuses another's graph, as under per-layer compile, is compared with it on every call. It keeps
the flags under which it first did, as the one that compiled the graph does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.eval_frame import innermost_fn

from inductor_ext.flags import Settings, resolve

Compile = Callable[[fx.GraphModule, Sequence[Any], Settings, dict[str, Any], str | None], Any]
State = Callable[[], Hashable]

# When a backend raises one of these, Dynamo drops the graph and traces again.
ABANDONS_GRAPH = (exc.RestartAnalysis, *exc.exceptions_allowed_to_be_fallback)

_Stock: Any = torch._TorchCompileInductorWrapper
_Named: Any = torch._TorchCompileWrapper
_stock_call = _Stock.__call__
_plugin: tuple[Compile, State] | None = None


def register_backend(backend: Callable[..., Any], name: str) -> None:
    """Makes torch.compile know a backend by name, unless it has one of that name."""
    if name not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name=name)


def calling_wrapper() -> Any:
    """The object that called the backend which calls this."""
    return sys._getframe(2).f_locals.get("self")


def has_compiled_parts(fn: Any) -> bool:
    """Whether it is compiled or, for a module, holds one that is."""
    if not isinstance(owner := getattr(fn, "__self__", fn), torch.nn.Module):
        return hasattr(fn, "get_compiler_config")
    calls = (call for module in owner.modules() for call in (module._compiled_call_impl, module.forward, module))
    return any(hasattr(call, "get_compiler_config") for call in calls)


def options_of(wrapper: Any) -> tuple[Settings, dict[str, Any]]:
    """Our settings and Inductor's patches, as torch.compile's backend object would hand them to us."""
    if isinstance(wrapper, _Stock):
        return resolve(getattr(wrapper, "ours", None))[0], wrapper.config
    given = getattr(wrapper, "kwargs", {})
    settings, rest = resolve(given.get("options"))
    return settings, inductor_patches(given.get("mode"), rest) if is_ours(wrapper) else {}


def is_ours(wrapper: Any) -> bool:
    """Whether a backend, or torch.compile's object for one, hands its graphs to this package."""
    if isinstance(wrapper, _Stock):
        return is_enabled()
    return str(getattr(getattr(wrapper, "compiler_fn", wrapper), "__module__", "")).startswith("inductor_ext.")


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The mode and options as Inductor's config, checked as the stock backend checks them."""
    return dict(_Stock(mode, options, None).config)


def inductor_config(mode: str | None, options: dict[str, Any]) -> Any:
    """All of Inductor's config under them, as the stock backend's `get_compiler_config` gives it."""
    return _Stock(mode, options, None).get_compiler_config()


def without_disable(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo puts `disable` around what a backend returns, and a second one under our wrappers would only take time."""
    return innermost_fn(compiled)


def reset_cuda_graphs() -> None:
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is not None:
        trees.reset_cudagraph_trees()


def _same_flags(first: Any, second: Any, state_of: Callable[[Any], Hashable]) -> bool:
    maker, other = (first, second) if getattr(first, "compiled_in", None) else (second, first)
    states = getattr(maker, "compiled_in", None) or frozenset([state_of(maker)])
    if len(states) != 1:
        return False
    if getattr(other, "compiled_in", None):
        return bool(states == other.compiled_in)
    if getattr(other, "reuses", None) != states:
        if state_of(other) not in states:
            return False
        other.reuses = getattr(maker, "compiled_in", None)
    return True


class _Remembering(_Named):
    """`backend="inductor_ext"`, once it has compiled."""

    def __eq__(self, other: object) -> bool:
        return bool(super().__eq__(other)) and _same_flags(self, other, lambda _: self.state())


def remember(wrapper: Any, state: State) -> None:
    if type(wrapper) in (_Named, _Remembering):
        wrapper.__class__, wrapper.state = _Remembering, state
        wrapper.compiled_in = frozenset([*getattr(wrapper, "compiled_in", ()), state()])


class _Enabled(_Stock):
    """The default backend after `enable()`."""

    ours: dict[str, Any] | None = None  # options that name our flags
    compiled_in: frozenset[Hashable] = frozenset()

    def apply_options(self, options: dict[str, Any] | None) -> None:
        rest = resolve(options)[1] if options else {}
        if ours := {key: value for key, value in (options or {}).items() if key not in rest}:
            self.ours = ours
        super().apply_options(rest)

    def state(self) -> Hashable:
        return _plugin and (_plugin[1](), repr(self.ours))

    def __eq__(self, other: object) -> bool:
        return _stock_equals(self, other) and _same_flags(self, other, _state_of)

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        self.compiled_in |= {self.state()}
        if _plugin is None:
            return _stock_call(self, graph, inputs, **extra)
        patches = {**self.config, **(extra.get("config_patches") or {})}
        return _plugin[0](graph, inputs, resolve(self.ours)[0], patches, getattr(self, "name", None))


def _stock_equals(first: Any, second: object) -> bool:
    """Not `_Stock.__eq__`, which looks its class up by the name that `enable()` has taken over."""
    same = (getattr(first, key, None) == getattr(second, key, None) for key in ("config", "dynamic", "name"))
    return isinstance(second, _Stock) and all(same)


def _state_of(wrapper: Any) -> Hashable:
    return wrapper.state() if isinstance(wrapper, _Enabled) else None


def _adopt(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """For a torch.compile that was called before `enable()` and compiles after it."""
    if type(wrapper) is not _Stock:
        return _stock_call(wrapper, *args, **kwargs)
    wrapper.__class__ = _Enabled
    return wrapper(*args, **kwargs)


def take_over(compile_graph: Compile, state: State) -> None:
    global _plugin
    _plugin = compile_graph, state
    torch._TorchCompileInductorWrapper, _Stock.__call__ = _Enabled, _adopt  # type: ignore[misc]


def is_enabled() -> bool:
    return _plugin is not None


def give_back() -> None:
    global _plugin
    _plugin = None
    torch._TorchCompileInductorWrapper, _Stock.__call__ = _Stock, _stock_call  # type: ignore[misc]
