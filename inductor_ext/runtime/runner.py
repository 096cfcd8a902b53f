"""A fused site at run time: its kernels under the guard, and its original operations once they are rejected."""

from __future__ import annotations

import copy
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.compat.torch import backward_pass, retains_graph, without_dispatch_modes
from inductor_ext.errors import KernelBuildError
from inductor_ext.guard import compare
from inductor_ext.guard.check import Outcome, Verdict, check
from inductor_ext.guard.reference import eager
from inductor_ext.guard.schedule import Schedule
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings.block_mask.builder import block_map_job
from inductor_ext.records import Site
from inductor_ext.runtime.fallback import Tier, fallback_order, next_tier
from inductor_ext.runtime.launcher import Call, Launcher, allocate
from inductor_ext.runtime.log import SiteLog
from inductor_ext.runtime.shortcut import Shortcuts, Traced

# A pass's results on one tier's kernels, and the guard's verdict if it checked them.
Attempt = tuple[list[Tensor], Verdict | None]


class SiteRunner:
    """The mutable state of one site, and its operators' implementation. `publish` puts a record in the report."""

    def __init__(self, spec: SiteSpec, publish: Callable[[Site], None]) -> None:
        self.spec, self._blank, self._publish = spec, spec.new_record(), publish
        self.launcher = Launcher(spec.attention, spec.binding)
        self.mask = lowerings.mask_of(spec.attention)
        self._lock = threading.RLock()
        self._on_cuda = spec.origin.device.startswith("cuda")
        self._aux_inputs = [use.input for use in spec.binding.aux]
        self._forwards, self._backwards, self._maps = (Shortcuts(spec.origin.device) for _ in range(3))
        # An eager forward saves nothing for a kernel. This outlives `reset`, since its backward may come after one.
        self._ran_eager = False
        self.reset()

    def reset(self) -> None:
        """Back to the state before the first call."""
        settings = self.spec.settings
        self.log = SiteLog(copy.deepcopy(self._blank), settings)
        self._guarded = settings.guard != "off"
        self.schedule = Schedule(settings.check_every if self._guarded else 0, count_layers=self._guarded)
        self._rng = random.Random(0)
        self._failure: Verdict | None = None  # on the tier before this one
        self._saved_by_failed_tier = False  # whether a backward that is still to come may get such tensors
        self._enter(fallback_order(self.spec)[0])
        self._started = False

    def _enter(self, tier: Tier) -> None:
        self._tier, self._kernels = tier, None if tier is Tier.EAGER else self._kernels_of(tier)

    def _kernels_of(self, tier: Tier) -> lowerings.Kernels:
        return lowerings.Kernels(
            self.spec.attention,
            library=tier is Tier.TUNED,
            exact=tier is Tier.FP32_MATMUL,
            thorough=self.spec.tuning.max_autotune,
            deterministic=self.spec.tuning.deterministic,
        )

    def _start(self) -> None:
        settings, self._started = self.spec.settings, True
        self.log.started()
        self._publish(self.log.record)
        if settings.guard == "parity" and settings.atol == 0 and settings.rtol == 0:
            self._reject("`atol` and `rtol` are 0, and only eager's own operations give eager's bits in every row")

    def _sizes(self, inputs: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Hashable, ...]:
        return (*sizes, *[inputs[number].shape for number in self._aux_inputs])

    @property
    def _trusts_saved(self) -> bool:
        """If not, the backward runs the forward again for what it needs."""
        return not (self._saved_by_failed_tier or self._ran_eager)

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded. Nothing can then be read back from the device."""
        return self._on_cuda and torch.cuda.is_current_stream_capturing()

    def forward(
        self, inputs: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None, block_map: Tensor | None
    ) -> list[Tensor]:
        self.log.called()
        if not self._started:
            self._start()
        if self._saved_by_failed_tier and backward_pass() == -1:
            self._saved_by_failed_tier = False
        counted, kernels, capturing = self.schedule.count_call(), self._kernels, self._is_capturing()
        tensors = [tensor for tensor in (*inputs, seed, block_map) if tensor is not None]
        kind, shortcut, addresses = self._forwards.find(tensors, kernels, self._sizes(inputs, sizes))
        if shortcut and (capturing or not self.schedule.forward_is_wanted(counted, shortcut.choice)):
            results = shortcut(addresses)
        else:
            call = self.launcher.call(inputs, sizes, seed, block_map)
            results = self._guarded_forward(call, counted)
            if kernels is not None and kernels is self._kernels:
                trace = partial(self.launcher.trace_forward, kernels, call, results)
                self._forwards.learn(kind, tensors, results, trace, kernels.choice(call.inputs))
        if capturing:
            self._log_capture()
        return results

    def backward(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_map: Tensor | None,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
    ) -> list[Tensor]:
        if not self._started:
            self._start()
        kernels, capturing = self._kernels, self._is_capturing()
        if capturing:
            self._log_capture()
        # Whether `saved` is read for the last time. A CUDA graph's backward may be replayed twice.
        donate = not (capturing or retains_graph())
        tensors = [tensor for tensor in (*inputs, seed, block_map, *saved, *grads) if tensor is not None]
        kind, shortcut, addresses = self._backwards.find(tensors, kernels, donate, self._sizes(inputs, sizes))
        if shortcut and self._trusts_saved and (capturing or not self.schedule.backward_is_wanted(shortcut.choice)):
            return shortcut(addresses)
        call = self.launcher.call(inputs, sizes, seed, block_map)
        results = self._guarded_backward(call, saved, grads, donate)
        if kernels is not None and kernels is self._kernels and self._trusts_saved:
            trace = partial(self.launcher.trace_backward, kernels, call, saved, grads, donate, results)
            self._backwards.learn(kind, tensors, results, trace, kernels.choice(call.inputs))
        return results

    def _log_capture(self) -> None:
        if (kernels := self._kernels) is not None:
            self.log.captured(kernels.name)

    def _first_accepted(self, attempt: Callable[[lowerings.Kernels], Attempt]) -> list[Tensor] | None:
        """The results of the first tier whose kernels build and do not fail a check. None if that leaves `EAGER`."""
        while (kernels := self._kernels) is not None:
            try:
                results, verdict = attempt(kernels)
            except KernelBuildError as error:
                self._give_up(error)
                break
            if verdict is None or not verdict.failed:
                return results
            self._fall_back(kernels, verdict)
        return None

    def _guarded_forward(self, call: Call, counted: bool) -> list[Tensor]:
        results = self._first_accepted(partial(self._try_forward, call, counted))
        if results is not None:
            return results
        self._ran_eager = True
        results = allocate(call.layouts, call.leaves[0].device)
        outputs = eager.forward(self._original(call), self.spec.binding.fp32_output)
        for result, output in zip(results, outputs, strict=False):
            result.copy_(output)
        return results

    def _guarded_backward(
        self, call: Call, saved: Sequence[Tensor], grads: Sequence[Tensor], donate: bool
    ) -> list[Tensor]:
        if self.spec.binding.fp32_output:
            grads = [grads[0].to(self.spec.attention.value.dtype), *grads[1:]]
        results = self._first_accepted(partial(self._try_backward, call, saved, grads, donate))
        if results is not None:
            return results
        found = eager.backward(self._original(call), self.launcher.wanted, grads)
        return [new.copy_(grad) for new, grad in zip(self.launcher.new_gradients(call).values(), found, strict=True)]

    def _try_forward(self, call: Call, counted: bool, kernels: lowerings.Kernels) -> Attempt:
        results, row_max = self.launcher.forward(kernels, call)
        choice = kernels.choice(call.inputs)  # after the launch, which may have brought in a new kernel
        if self._is_capturing() or not self.schedule.forward_is_due(counted, choice):
            return results, None
        outputs = results[: self.launcher.visible]
        verdict = self._check(kernels, call, partial(compare.outputs, fused=outputs, row_max=row_max))
        if not verdict.failed:
            self.schedule.forward_checked(counted, choice, verdict.conclusive)
        return results, verdict

    def _try_backward(
        self, call: Call, saved: Sequence[Tensor], grads: Sequence[Tensor], donate: bool, kernels: lowerings.Kernels
    ) -> Attempt:
        launcher = self.launcher
        donate = donate and not self.schedule.backward_is_wanted(kernels.choice(call.inputs))
        if not self._trusts_saved:
            saved = launcher.save_again(kernels, call)
        results = launcher.backward(kernels, call, saved, grads, donate)
        choice = kernels.choice(call.inputs)
        if self._is_capturing() or not self.schedule.backward_is_due(choice):
            return results, None
        if donate:  # the launch brought in a new kernel, and a check reads `saved`
            saved = launcher.save_again(kernels, call)
        again, names = partial(launcher.backward, kernels, call, saved), launcher.gradient_names()
        comparisons = partial(compare.gradients, names=names, grads=grads, fused=results, saved=saved, backward=again)
        verdict = self._check(kernels, call, comparisons)
        if not verdict.failed:
            self.schedule.backward_checked(choice, verdict.conclusive)
        if verdict.outcome is Outcome.PASSED:
            self.log.gradients_passed()
        return results, verdict

    def _original(self, call: Call) -> eager.Original:
        spec, seed = self.spec, call.inputs.seed
        return eager.Original(
            spec.reference, call.geometry, call.leaves, spec.attention.dropout, seed, spec.attention.reads_masked
        )

    def _check(
        self, kernels: lowerings.Kernels, call: Call, comparisons: Callable[..., Iterable[Comparison]]
    ) -> Verdict:
        """Asks the guard, and brings the site's record up to date."""
        # A check is not the model's work, and torch runs a graph's first call under a slow dispatch mode.
        with self._lock, without_dispatch_modes():
            self.log.chose(kernels.name, list(kernels.candidates))
            if 0 in (*call.geometry.batch, call.geometry.queries, call.geometry.keys):
                return Verdict(Outcome.SKIPPED)
            self.log.saw_tiles(*kernels.tiles(call.inputs))
            if not self._guarded:
                return Verdict(Outcome.SKIPPED)
            line_up = partial(comparisons, self.spec.attention, self._original(call), rng=self._rng)
            verdict = check(line_up, self.spec.settings, self.schedule.step)
            self.log.checked(verdict)
            return verdict

    def _fall_back(self, kernels: lowerings.Kernels, verdict: Verdict) -> None:
        with self._lock:
            if kernels is not self._kernels:  # another thread has given them up already
                return
            tier = next_tier(self.spec, self._tier, kernels.uses_library)
            if tier is Tier.EAGER or verdict.outcome is Outcome.ERROR:
                self._reject(verdict.reason)
                return
            self.log.fell_back(kernels.name, verdict.reason)
            self._failure, self._saved_by_failed_tier = verdict, True
            self.schedule.recheck()
            self._enter(tier)

    def _reject(self, reason: str) -> None:
        self._enter(Tier.EAGER)
        self.log.rejected(reason)

    def _give_up(self, error: KernelBuildError) -> None:
        """If the guard asked for the kernel that does not build, this is a rejection."""
        if self._failure is not None:
            self._reject(self._failure.reason)
        else:
            self._enter(Tier.EAGER)
            self.log.declined(f"no kernel could be built: {error}")

    def source(self) -> str:
        return (self._kernels or self._kernels_of(Tier.OWN_KERNELS)).source()

    def block_map(self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> Tensor:
        """`inputs` has one tensor for each of the mask's slots."""
        assert self.mask is not None
        kind, shortcut, addresses = self._maps.find(inputs, device, *sizes, *map(Tensor.size, inputs))
        if shortcut:
            return shortcut(addresses)[0]
        geometry = self.launcher.geometry(sizes)
        strided = (geometry.uses[3 + slot][1] for slot in self.mask.slots)
        views = [view(tensor) if view else tensor for view, tensor in zip(strided, inputs, strict=True)]
        mask, lengths = self.mask, (geometry.queries, geometry.keys)
        result = lowerings.build_block_map(mask, views, geometry.params, geometry.batch, *lengths, device)

        def trace() -> Traced:
            job = block_map_job(mask, views, result, (*geometry.batch, *lengths, *geometry.params))
            return job, [*zip(views, inputs), (result, result)]

        self._maps.learn(kind, inputs, [result], trace)
        return result
