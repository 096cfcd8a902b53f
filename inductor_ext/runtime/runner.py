"""A fused site at run time: its kernels under the guard, and its original operations once they are rejected."""

from __future__ import annotations

import logging
import random
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from inductor_ext import lowerings
from inductor_ext.errors import InductorExtWarning, KernelBuildError
from inductor_ext.flags import Settings
from inductor_ext.guard import compare, verdicts
from inductor_ext.guard.reference import fallback
from inductor_ext.guard.schedule import Schedule, backward_pass
from inductor_ext.guard.tolerance import Comparison, judge
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.reference import ReferenceGraph
from inductor_ext.lowerings.block_mask.builder import block_map_job
from inductor_ext.records import Check, Site
from inductor_ext.runtime import registry
from inductor_ext.runtime.launcher import Call, Launcher, allocate
from inductor_ext.runtime.shortcut import Shortcuts, Traced

log = logging.getLogger(__name__)

_CAPTURED = "Captured in a CUDA graph: calls before the capture are checked, replays are not."
_UNCHECKED_GRADIENTS = "The latest check of gradients was put off: the incoming gradient was zero or not finite."


@dataclass(frozen=True)
class Tuning:
    """What Inductor's own switches say about the choice of kernels."""

    thorough: bool = False  # max_autotune
    deterministic: bool = False


class FusedSite:
    def __init__(
        self,
        site: Site,
        attention: Attention,
        binding: Binding,
        program: ReferenceGraph,
        settings: Settings,
        tuning: Tuning,
    ) -> None:
        self.attention, self.program, self.settings, self.tuning = attention, program, settings, tuning
        self.launcher = Launcher(attention, binding)
        self.mask = lowerings.mask_of(attention)
        self._blank, self._lock = site, threading.RLock()
        self._on_card = site.device.startswith("cuda")
        # The original operations save nothing for a kernel, which a backward after `reset` would then want.
        self._fell_back = False
        self._captured = [use.leaf for use in binding.aux]
        self._forwards, self._backwards, self._maps = (Shortcuts(site.device) for _ in range(3))
        self._start()

    def _start(self) -> None:
        """As before the first call."""
        blank, settings = self._blank, self.settings
        self.site = replace(blank, latest={}, worst={}, history=[], notes=list(blank.notes))
        self._epoch, self._guarded = registry.epoch(), settings.guard != "off"
        self.schedule, self._chance = Schedule(settings.check_every * self._guarded), random.Random(0)
        # Each is tried when the guard rejects the one before.
        library = settings.kernel == "auto" and not self.launcher.binding.wide_output
        self._rungs: list[dict[str, Any]] = [{"library": True}] * library + [{"library": False}]
        self._rungs += [{"library": False, "exact": True}] * (settings.guard == "accuracy" and not self.attention.exact)
        self.kernels: lowerings.Kernels | None = self._next_kernels()
        self._failure = ""  # why the kernel before this one was given up
        self._stale = False  # whether pending backwards were saved for by a kernel since given up

    def _next_kernels(self) -> lowerings.Kernels | None:
        return lowerings.Kernels(self.attention, **asdict(self.tuning), **self._rungs.pop(0)) if self._rungs else None

    def _enter(self) -> None:
        if self._epoch != registry.epoch():
            self._start()
            registry.add(self.site)

    def _sizes(self, leaves: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Hashable, ...]:
        return (*sizes, *[leaves[number].shape for number in self._captured])

    def forward(
        self, leaves: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None, block_map: Tensor | None
    ) -> list[Tensor]:
        self._enter()
        self.site.calls += 1
        self._stale = self._stale and backward_pass() != -1
        if self.site.status == "matched":
            self._first_call()
        layer, kernels = self.schedule.count_call(), self.kernels
        tensors = [tensor for tensor in (*leaves, seed, block_map) if tensor is not None]
        kind, shortcut, addresses = self._forwards.find(tensors, kernels, self._sizes(leaves, sizes))
        if shortcut and (self._is_captured() or not self.schedule.forward_is_wanted(layer, shortcut.choice)):
            return shortcut(addresses)
        call = self.launcher.call(leaves, sizes, seed, block_map)
        results = self._guarded_forward(call, layer)
        if kernels is not None and kernels is self.kernels:
            trace = partial(self.launcher.trace_forward, kernels, call, results)
            self._forwards.learn(kind, tensors, results, trace, kernels.choice(call.inputs))
        return results

    def _guarded_forward(self, call: Call, layer: Hashable | None) -> list[Tensor]:
        while (kernels := self.kernels) is not None:
            try:
                results, row_max = self.launcher.forward(kernels, call)
            except KernelBuildError as error:
                self._give_up(error)
                break
            # Asked after the launch, which may have brought in a new kernel.
            choice = kernels.choice(call.inputs)
            if self._is_captured() or not self.schedule.forward_is_due(layer, choice):
                return results
            comparisons = partial(compare.outputs, fused=results[: self.launcher.visible], row_max=row_max)
            if (verdict := self._check(kernels, call, comparisons)) is not False:
                self.schedule.forward_checked(layer, choice, told=bool(verdict))
                return results
        self._fell_back = True
        results = allocate(call.layouts, call.leaves[0].device)
        eager = fallback.forward(self._original(call), self.launcher.binding.wide_output)
        for result, values in zip(results, eager, strict=False):
            result.copy_(values)
        return results

    @property
    def _saves_again(self) -> bool:
        return self._stale or self._fell_back

    def backward(
        self,
        leaves: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_map: Tensor | None,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
    ) -> list[Tensor]:
        self._enter()
        kernels, captured = self.kernels, self._is_captured()
        # Whether `saved` is read for the last time. A CUDA graph's backward may be replayed twice.
        donate = not (captured or torch._C._autograd._get_current_graph_task_keep_graph())
        tensors = [tensor for tensor in (*leaves, seed, block_map, *saved, *grads) if tensor is not None]
        kind, shortcut, addresses = self._backwards.find(tensors, kernels, donate, self._sizes(leaves, sizes))
        if shortcut and not self._saves_again and (captured or not self.schedule.backward_is_wanted(shortcut.choice)):
            return shortcut(addresses)
        call = self.launcher.call(leaves, sizes, seed, block_map)
        results = self._guarded_backward(call, saved, grads, donate)
        if kernels is not None and kernels is self.kernels and not self._saves_again:
            trace = partial(self.launcher.trace_backward, kernels, call, saved, grads, donate, results)
            self._backwards.learn(kind, tensors, results, trace, kernels.choice(call.inputs))
        return results

    def _guarded_backward(
        self, call: Call, saved: Sequence[Tensor], grads: Sequence[Tensor], donate: bool
    ) -> list[Tensor]:
        launcher = self.launcher
        if launcher.binding.wide_output:
            grads = [grads[0].to(self.attention.value.dtype), *grads[1:]]
        while (kernels := self.kernels) is not None:
            donate = donate and not self.schedule.backward_is_wanted(kernels.choice(call.inputs))
            try:
                if self._saves_again:
                    saved = launcher.save_again(kernels, call)
                results = launcher.backward(kernels, call, saved, grads, donate)
            except KernelBuildError as error:
                self._give_up(error)
                break
            choice = kernels.choice(call.inputs)
            if self._is_captured() or not self.schedule.backward_is_due(choice):
                return results
            if donate:  # the launch brought in a new kernel, and a check reads `saved`
                donate, saved = False, launcher.save_again(kernels, call)
            again, names = partial(launcher.backward, kernels, call, saved), launcher.gradient_names()
            comparisons = partial(
                compare.gradients, names=names, grads=grads, fused=results, saved=saved, backward=again
            )
            if (verdict := self._check(kernels, call, comparisons)) is not False:
                self.schedule.backward_checked(choice, told=bool(verdict))
                if verdict:
                    verdicts.note(self.site, _UNCHECKED_GRADIENTS, holds=False)
                return results
        eager = fallback.backward(self._original(call), launcher.wanted, grads)
        return [new.copy_(grad) for new, grad in zip(launcher.new_gradients(call).values(), eager, strict=True)]

    def _original(self, call: Call) -> fallback.Original:
        dropout, seed = self.attention.dropout, call.inputs.seed
        return fallback.Original(self.program, call.geometry, call.leaves, dropout, seed, self.attention.reads_masked)

    def _first_call(self) -> None:
        settings = self.settings
        self.site.status = "fused"
        self.site.reason = "not checked yet" if self._guarded else "not checked: the guard is off"
        if settings.guard == "parity" and settings.atol == 0 and settings.rtol == 0:
            self._reject("`atol` and `rtol` are 0, and only eager's own operations give eager's bits in every row")

    def _is_captured(self) -> bool:
        """Nothing can be read back from the card while a CUDA graph is being recorded."""
        captured = self._on_card and torch.cuda.is_current_stream_capturing()
        if captured and self.kernels is not None:
            self.site.kernel = self.kernels.name
            verdicts.note(self.site, _CAPTURED)
        return bool(captured)

    def _check(
        self, kernels: lowerings.Kernels, call: Call, comparisons: Callable[..., Iterable[Comparison]]
    ) -> bool | None:
        """None if this call could not tell. After False, `self.kernels` is what to try next."""
        # A check is not the model's work, and torch runs a graph's first call under a slow dispatch mode.
        with self._lock, _disable_current_modes():
            site = self.site
            site.kernel, site.candidates = kernels.name, list(kernels.candidates)
            if 0 in (*call.geometry.batch, call.geometry.queries, call.geometry.keys):
                return True
            site.tiles, site.tile_picture = kernels.tiles(call.inputs)
            if not self._guarded:
                return True
            try:
                found = comparisons(self.attention, self._original(call), chance=self._chance)
                checks = list(map(partial(judge, settings=self.settings, step=self.schedule.step), found))
            except torch.OutOfMemoryError:
                verdicts.note(site, "A check was put off for want of memory.")
                return None
            except Exception as error:  # what cannot be checked is not trusted
                log.debug("the check failed", exc_info=True)
                self._reject(f"it could not be checked ({type(error).__name__}: {error}); please report this")
                return False
            if not checks:
                verdicts.note(site, _UNCHECKED_GRADIENTS)
                return None
            verdicts.record(site, checks)
            worst = max(checks, key=Check.severity)
            if not worst.passed and kernels is self.kernels:
                self._step_down(kernels, verdicts.explain(worst))
            elif worst.passed and site.status == "fused":
                site.reason = f"within tolerance ({self.settings.guard})"
            return worst.passed

    def _step_down(self, kernels: lowerings.Kernels, reason: str) -> None:
        if self._rungs[:1] == [{"library": False}] and not kernels.uses_library:
            self._rungs.pop(0)  # it would be the same kernel again
        if not self._rungs:
            self._reject(reason)
            return
        verdicts.note(self.site, f"Gave up {kernels.name} for a more exact kernel: {reason}.")
        self.kernels, self._stale, self._failure = self._next_kernels(), True, reason
        self.schedule.recheck()

    def _reject(self, reason: str) -> None:
        self.kernels = None
        self.site.status, self.site.reason, self.site.kernel = "rejected", reason, None
        verdicts.announce(self.site, self.settings)

    def _give_up(self, error: KernelBuildError) -> None:
        if self._failure:
            self._reject(self._failure)
            return
        self.kernels = None
        self.site.status, self.site.reason, self.site.kernel = "declined", f"no kernel could be built: {error}", None
        message = f"inductor_ext: the site at {self.site.source} runs its original operations: {self.site.reason}"
        warnings.warn(message, InductorExtWarning, stacklevel=2)

    def source(self) -> str:
        return (self.kernels or lowerings.Kernels(self.attention, library=False, thorough=False)).source()

    def block_map(self, leaves: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> Tensor:
        """`leaves` has one tensor for each of the mask's slots."""
        assert self.mask is not None
        kind, shortcut, addresses = self._maps.find(leaves, device, *sizes, *map(Tensor.size, leaves))
        if shortcut:
            return shortcut(addresses)[0]
        geometry = self.launcher.geometry(sizes)
        windows = (geometry.uses[3 + slot][1] for slot in self.mask.slots)
        views = [window(leaf) if window else leaf for window, leaf in zip(windows, leaves, strict=True)]
        mask, lengths = self.mask, (geometry.queries, geometry.keys)
        result = lowerings.build_block_map(mask, views, geometry.params, geometry.batch, *lengths, device)

        def trace() -> Traced:
            job = block_map_job(mask, views, result, (*geometry.batch, *lengths, *geometry.params))
            return job, [*zip(views, leaves), (result, result)]

        self._maps.learn(kind, leaves, [result], trace)
        return result
