"""The private objects in which torch.compile holds its backend.

Dynamo reuses compiled code when two of them are equal. Ours are equal only if they also saw the same flags,
so that a new torch.compile after a change compiles again. Dynamo does not say which of a wrapper's graphs it
means, so one that has compiled under several settings equals no other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from inductor_ext.flags import Settings, resolve

Compile = Callable[[fx.GraphModule, Sequence[Any], Settings, dict[str, Any]], Any]
State = Callable[[], Hashable]

_Stock: Any = torch._TorchCompileInductorWrapper
_Named: Any = torch._TorchCompileWrapper
_IDENTITY = ("config", "dynamic", "name")
_stock_call = _Stock.__call__
_plugin: tuple[Compile, State] | None = None


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The mode and options as Inductor's config, checked as the stock backend checks them."""
    return dict(_Stock(mode, options, None).config)


def reset_cuda_graphs() -> None:
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is not None:
        trees.reset_cudagraph_trees()


class _Remembering(_Named):
    """`backend="inductor_ext"`, once it has compiled."""

    def __eq__(self, other: object) -> bool:
        theirs = other.compiled_in if isinstance(other, _Remembering) else {self.state()}
        return bool(super().__eq__(other)) and len(self.compiled_in | theirs) == 1


def remember(wrapper: Any, state: State) -> None:
    if type(wrapper) in (_Named, _Remembering):
        wrapper.__class__, wrapper.state = _Remembering, state
        wrapper.compiled_in = {*getattr(wrapper, "compiled_in", ()), state()}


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

    def states(self) -> frozenset[Hashable]:
        return self.compiled_in or frozenset([self.state()])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Stock) or any(
            getattr(self, key, None) != getattr(other, key, None) for key in _IDENTITY
        ):
            return False
        return len(self.states() | (other.states() if isinstance(other, _Enabled) else {None})) == 1

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any], **extra: Any) -> Any:
        self.compiled_in |= {self.state()}
        if _plugin is None:
            return _stock_call(self, graph, inputs, **extra)
        return _plugin[0](graph, inputs, resolve(self.ours)[0], {**self.config, **(extra.get("config_patches") or {})})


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


def give_back() -> None:
    global _plugin
    _plugin = None
    torch._TorchCompileInductorWrapper, _Stock.__call__ = _Stock, _stock_call  # type: ignore[misc]
