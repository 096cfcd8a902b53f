"""Lets torch load and package fused programs after a plain `import inductor_ext`.

That import must neither import torch nor change what it does. So no operator is defined, and none of torch's functions
is wrapped, until something asks for `torch.ops.inductor_ext.exported_attention`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn


class _AfterImport:
    """A finder for `sys.meta_path` that calls `action` with one module once that has run, and then leaves."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        # The module comes from where it would without us, such as a frozen application or another tool's hook.
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action(module)


class _Loader:
    """Stands for a loader until the module runs. The loader itself may serve other modules, so it is not patched."""

    def __init__(self, loader: Any, finish: Callable[[ModuleType], None]) -> None:
        self._loader, self._finish = loader, finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finish(module)


def _when_imported(name: str, action: Callable[[Any], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def define_operators_on_demand(then: Callable[[], object]) -> None:
    def define_if_ours(name: str) -> NoReturn:
        """A module's `__getattr__`. After its error, torch looks the operator up as usual."""
        if name.startswith("exported_attention"):
            importlib.import_module("inductor_ext.integration.export.operators")
            then()
        raise AttributeError(name)

    _when_imported("torch._ops", lambda module: vars(module.ops.inductor_ext).update(__getattr__=define_if_ours))


def _wrap_aot_inductor(compiler: Any) -> None:
    stock = compiler.compile_fx_aot

    @functools.wraps(stock)
    def compile_fx_aot(*args: Any, **kwargs: Any) -> Any:
        from inductor_ext.integration.export.aoti.package import compile_package

        return compile_package(stock, *args, **kwargs)

    compiler.compile_fx_aot = compile_fx_aot


def reach_aot_inductor() -> None:
    """No pass of Inductor's sees the example inputs, which the guard needs."""
    _when_imported("torch._inductor.compile_fx", _wrap_aot_inductor)
