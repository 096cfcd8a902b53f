"""Lets torch load and package fused programs after a plain `import inductor_ext`, which must not import torch."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@dataclass
class _AfterImport:
    """A finder for `sys.meta_path` that calls `action` with one module, once that has run."""

    name: str
    action: Callable[[Any], None]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _when_imported(name: str, action: Callable[[Any], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def _define_operators(serializer: ModuleType) -> None:
    importlib.import_module("inductor_ext.integration.export.operators")


def _wrap_aot_inductor(compiler: Any) -> None:
    """No pass of Inductor's sees the example inputs, which the guard needs."""
    stock = compiler.compile_fx_aot

    @functools.wraps(stock)
    def compile_fx_aot(*args: Any, **kwargs: Any) -> Any:
        from inductor_ext.integration.export.package import compile_package

        return compile_package(stock, *args, **kwargs)

    compiler.compile_fx_aot = compile_fx_aot


def install() -> None:
    _when_imported("torch._export.serde.serialize", _define_operators)
    _when_imported("torch._inductor.compile_fx", _wrap_aot_inductor)
