"""Watches the script run: keeps one real call of each site, and times its steps, first ours and then stock's."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from inductor_ext import backend
from inductor_ext.cli.bench.meters import now_ms
from inductor_ext.cli.output import say
from inductor_ext.compat import frames
from inductor_ext.compat.torch import without_dispatch_modes
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime.runner import SiteRunner


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy with the same strides, even if it has gaps or repeats."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    with torch.inference_mode(False), torch.no_grad():
        stored = tensor.detach().as_strided((span,), (1,)).to(device, copy=True)
        return stored.as_strided(tensor.shape, tensor.stride())


@dataclass
class RecordedCall:
    """Its tensors are in host memory. A call that had a backward has the gradients that came in."""

    spec: SiteSpec
    device: torch.device
    inputs: list[Tensor]
    sizes: list[int]
    seed: Tensor | None
    grads: list[Tensor]


def likeness(runner: SiteRunner) -> Hashable:
    """What layers have in common if one call can stand for them all."""
    spec = runner.spec
    return spec.origin.source, spec.attention, spec.binding, tuple(runner.log.record.tile_picture)


class Recorder:
    """Until a step compiles nothing, calls are kept and clocked. Later steps are left undisturbed, and timed."""

    def __init__(self, steps_per_side: int) -> None:
        self.calls: dict[Hashable, RecordedCall] = {}
        self.shares: dict[str, float] | None = None  # of a step, by the site's id
        self.steps_ms: dict[str, list[float]] = {"ours": [], "stock": []}
        self.clocked_step_ms: float | None = None
        self._steps_per_side, self._side = steps_per_side, "ours"
        self._site_ms: Counter[str] = Counter()
        self._start: float | None = None
        self._compiled = 0
        self._undo = ExitStack()

    def after_step(self, number: int) -> None:
        if self._start is not None and frames.num_compiled() == self._compiled:
            took = now_ms() - self._start
            if self._side == "ours" and self.shares is None:
                self.shares, self.clocked_step_ms = {site: ms / took for site, ms in self._site_ms.items()}, took
            else:
                self.steps_ms[self._side].append(took)
        if number == self._steps_per_side:
            say(f"compiling again with stock Inductor, for {number} more steps")
            self._side = "stock"
            self._undo.enter_context(backend.running("stock"))
            frames.forget_compiled_code()
        self._site_ms.clear()
        self._compiled, self._start = frames.num_compiled(), now_ms()

    def _keep(self, runner: SiteRunner, arguments: Sequence[Any]) -> None:
        inputs, sizes, seed, _, *of_backward = arguments
        grads, known = of_backward[1] if of_backward else [], self.calls.get(likeness(runner))
        # A loss scale spoils the first gradients.
        if known is None or (grads and not (known.grads and known.grads[0].isfinite().all())):
            kept = [[moved(tensor, "cpu") for tensor in group] for group in (inputs, grads)]
            seed = None if seed is None else seed.cpu().clone()
            call = RecordedCall(runner.spec, inputs[0].device, kept[0], list(sizes), seed, kept[1])
            self.calls[likeness(runner)] = call

    def _clocked(self, method: Callable[..., Any], keeps: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def clocked(runner: SiteRunner, *arguments: Any) -> Any:
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if self.shares is not None or is_capturing or type(runner) is not SiteRunner:
                return method(runner, *arguments)
            start = now_ms()
            results = method(runner, *arguments)
            self._site_ms[runner.log.record.id] += now_ms() - start  # type: ignore[assignment]
            if keeps:
                with without_dispatch_modes():
                    self._keep(runner, arguments)
            return results

        return clocked

    @contextmanager
    def active(self) -> Iterator[None]:
        say(f"running {self._steps_per_side} steps with inductor_ext")
        with self._undo:
            for name in ("forward", "backward", "block_mask"):
                clocked = self._clocked(getattr(SiteRunner, name), keeps=name != "block_mask")
                self._undo.enter_context(mock.patch.object(SiteRunner, name, clocked))
            yield
