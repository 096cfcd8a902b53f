"""Follows a script's steps: those of its optimizers or, if it has none, the calls of its compiled functions."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from inductor_ext.cli.script import StopScript
from inductor_ext.compat.torch import base_of, calling_modules, like_compiled, tensors_in
from inductor_ext.guard.schedule import MAX_FIRST_STEP_CALLS


class Steps:
    """Stops the script after `limit` steps. `after_step` gets the number of each that ends.

    `before_forward` runs ahead of each compiled call. What it returns is called if that proves to be part of a step.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.done = limit, 0
        self.after_step: Callable[[int], None] = lambda number: None
        self.before_forward: Callable[[], Callable[[], None]] = lambda: lambda: None
        self.has_optimizer = False
        self._taken: Counter[int] = Counter()  # by optimizer or function: a step may take several

    @property
    def reached(self) -> bool:
        return self.done >= self.limit

    def _ended(self, number: int) -> None:
        if number > self.done:
            self.done = number
            self.after_step(number)
        if self.reached:
            raise StopScript

    def _after_optimizer_step(self, optimizer: object, *_: object) -> None:
        self._taken[id(optimizer)] += 1
        self._ended(self._taken[id(optimizer)])

    def _forward(self, call: Callable[[], Any]) -> Any:
        """In training, a call is an evaluation if gradients are off, or if none comes back to its results."""
        confirm = self.before_forward()
        if not self.has_optimizer:
            confirm()
            return call()
        if not torch.is_grad_enabled():
            return call()
        results = call()
        # A view that is written to later gets another node, so it is its base that is watched.
        nodes = [node for each in tensors_in(results) if (node := base_of(each).grad_fn) is not None]
        for node in nodes:
            node.register_prehook(lambda _: confirm())
        if not nodes:  # its backward may be inside it
            confirm()
        return results

    def _counted(self, function: Callable[..., Any]) -> Any:
        calls: Counter[tuple[int, ...]] = Counter()  # by the modules that make them, since layers may share a function

        def counted(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            # A step ends at the next call, which lets its backward run.
            if self.has_optimizer:
                self._ended(0)
            else:
                callers = calling_modules()[0]
                # A script may make its modules anew for each call, so that no caller comes back.
                self._ended(max(calls[callers], len(calls) // MAX_FIRST_STEP_CALLS))
                calls[callers] += 1
            return self._forward(functools.partial(function, *args, **kwargs))

        return like_compiled(counted, function)

    def watch(self, compiled: Any) -> Any:
        if isinstance(compiled, type):  # torch compiles the calls of its instances
            compiled.__call__ = self._counted(compiled.__call__)  # type: ignore[method-assign]
        elif isinstance(compiled, torch.nn.Module):
            compiled.forward = self._counted(compiled.forward)
        else:
            return self._counted(compiled)
        return compiled

    @contextmanager
    def noticing_optimizers(self) -> Iterator[None]:
        make = Optimizer.__init__

        @functools.wraps(make)
        def noticed(*args: Any, **kwargs: Any) -> None:
            self.has_optimizer = True
            make(*args, **kwargs)

        with mock.patch.object(Optimizer, "__init__", noticed):
            yield

    def counting_optimizer_steps(self) -> Any:
        """A context. This imports the compiler."""
        return register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer_step))
