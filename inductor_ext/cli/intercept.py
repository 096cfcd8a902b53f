"""Send a script's calls of `torch.compile` to our backend, whichever backend they name."""

from __future__ import annotations

import functools
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from inductor_ext.cli.script import StopScript
from inductor_ext.flags import OPTION_PREFIX


class StepLimit:
    """Stops the script after some optimizer steps or, if it has no optimizer, calls of one compiled function."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.taken: Counter[int] = Counter()  # by optimizer: a step may take several
        self.reached = False

    def _stop(self) -> None:
        self.reached = True
        raise StopScript

    def after_optimizer_step(self, optimizer: object, *_: object) -> None:
        self.taken[id(optimizer)] += 1
        if self.taken[id(optimizer)] >= self.steps:
            self._stop()

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        calls = 0

        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if not torch.compiler.is_compiling():
                calls += 1
                # Stopping at the next call, not after the last, lets the last one's backward run.
                if self.reached or calls == self.steps + 1 and not _has_optimizer():
                    self._stop()
            return function(*args, **kwargs)

        return counted

    def watch(self, compiled: Any) -> Any:
        if not isinstance(compiled, torch.nn.Module):
            return self._counted(compiled)
        compiled.forward = self._counted(compiled.forward)
        return compiled


def _has_optimizer() -> bool:
    return any(issubclass(type(item), torch.optim.Optimizer) for item in gc.get_objects())


def _is_internal(caller: str) -> bool:
    """An eager `flex_attention` and `explain` compile for their own ends. `Module.compile` is the user's call."""
    package = caller.partition(".")[0]
    return package in ("torch", "inductor_ext") and caller not in ("torch.nn.modules.module", "torch.compiler")


def _redirected(kwargs: dict[str, Any]) -> dict[str, Any]:
    from inductor_ext.backend import compile_graph

    if (kwargs.get("backend") or "inductor") not in ("inductor", "inductor_ext", compile_graph):
        # Another backend's mode and options would mean nothing to Inductor.
        ours = {key: value for key, value in (kwargs.get("options") or {}).items() if key.startswith(OPTION_PREFIX)}
        kwargs = kwargs | {"mode": None, "options": ours or None}
    return kwargs | {"backend": compile_graph}


class Interceptor:
    def __init__(self, match_only: bool, steps: int | None) -> None:
        self.match_only = match_only
        self.limit = StepLimit(steps) if steps else None
        self.started = False
        self.graphs: list[Any] = []  # of backend.CompiledGraph
        self._undo = ExitStack()

    def _start(self) -> None:
        # Not before the first compile: a script may set CUDA_VISIBLE_DEVICES or TRITON_INTERPRET at its top.
        from inductor_ext import backend
        from inductor_ext.lowerings.device import interpreting

        self.started = True
        backend.observers.append(self.graphs.append)
        self._undo.callback(backend.observers.remove, self.graphs.append)
        self.match_only |= not torch.cuda.is_available() and not interpreting()
        if self.match_only:
            self._undo.enter_context(backend.match_only())
        if self.limit:
            hook = torch.compiler.disable(self.limit.after_optimizer_step)
            self._undo.enter_context(register_optimizer_step_post_hook(hook))

    @contextmanager
    def active(self) -> Iterator[None]:
        original: Callable[..., Any] = torch.compile

        def compile_ours(model: Any, **kwargs: Any) -> Any:
            if not self.started:
                self._start()
            compiled = original(model, **_redirected(kwargs))
            return self.limit.watch(compiled) if self.limit and not kwargs.get("disable") else compiled

        @functools.wraps(original)
        def replacement(model: Any = None, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or _is_internal(sys._getframe(1).f_globals.get("__name__", "")):
                return original(model, **kwargs)
            return functools.partial(compile_ours, **kwargs) if model is None else compile_ours(model, **kwargs)

        with self._undo, mock.patch.object(torch, "compile", replacement):
            yield
