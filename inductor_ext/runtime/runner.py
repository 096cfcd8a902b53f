"""A fused site at run time: its kernels under the guard, and its original operations once they are rejected."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.compat.inductor import outside_graph_pool
from inductor_ext.compat.torch import backward_pass, is_capturing, retains_graph
from inductor_ext.errors import KernelBuildError
from inductor_ext.guard.check import Outcome, Verdict
from inductor_ext.guard.schedule import BucketKernel
from inductor_ext.guard.tolerance import NO_TOLERANCE, allows_no_difference
from inductor_ext.guard.watch import Watch
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.records import Site
from inductor_ext.runtime import unfused
from inductor_ext.runtime.guarding import replays
from inductor_ext.runtime.guarding.capture import Capture
from inductor_ext.runtime.guarding.checker import Checker
from inductor_ext.runtime.guarding.fallback import Tier, fallback_order, next_tier
from inductor_ext.runtime.launcher import Arguments, BlockMaskLauncher, Buffers, Launcher, Pass
from inductor_ext.runtime.layouts import forward_layouts
from inductor_ext.runtime.log import SiteLog

# A pass's results on one tier's kernels, and the guard's verdict if it checked them.
Attempt = tuple[list[Tensor], Verdict | None]


class SiteRunner:
    """The mutable state of one site, and its operators' implementation. `publish` puts a record in the report."""

    def __init__(self, spec: SiteSpec, publish: Callable[[Site], None]) -> None:
        self.spec, self._blank, self._publish = spec, spec.new_record(), publish
        mask = lowerings.mask_of(spec.attention)
        self._classify = BlockMaskLauncher(spec, mask) if mask else None
        self._lock = threading.RLock()
        self._on_cuda = spec.origin.device.startswith("cuda")
        # An eager forward saves nothing for a kernel. This outlives `reset`, since its backward may come after one.
        self._ran_eager = False
        self.capture: Capture | None = None  # set by the graph that is running, if Inductor makes its CUDA graphs
        self._tier_in_users_graph: Tier | None = None  # that graph outlives `reset` too
        self.forwards = 0  # that have run in Python
        self.reset()

    def reset(self) -> None:
        """Back to the state before the first call."""
        self.log = SiteLog(copy.deepcopy(self._blank), self.spec.settings)
        self._checker = Checker(self.spec, self.log, self._classify)
        self.schedule, self._cuts, self._ran_in_blocks = self._checker.schedule, True, False
        self.failures: dict[Tier, str] = {}  # the tiers that have failed a check, and why
        self._failure: Verdict | None = None  # on the tier before this one
        self._saved_by_failed_tier = False  # whether a backward that is still to come may get such tensors
        self._saved_differs = False
        self._enter(fallback_order(self.spec)[0])
        self._started = False

    def found_at(self, source: str) -> None:
        self._blank.source = self.log.record.source = source

    @property
    def can_build_ahead(self) -> bool:
        has_own_kernels = self._launcher is not None and not (self.spec.on_library or self.spec.ring)
        if not has_own_kernels or (self._on_cuda and not torch.cuda.is_initialized()):
            return False
        return lowerings.can_build_ahead(lowerings.device_of(self.spec.device))

    def build_ahead(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_mask: Tensor | None,
        saved: Sequence[Tensor] = (),
        grads: Sequence[Tensor] = (),
    ) -> None:
        """Starts the builds for a `forward` or a `backward` with such arguments."""
        assert self._launcher is not None
        arguments = Arguments(inputs, sizes, seed, block_mask)
        tensors = [*arguments.tensors(), *saved, *grads]
        self._launcher.build_ahead("backward" if grads else "forward", arguments, tensors)

    def build_classifier_ahead(self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> None:
        assert self._classify is not None
        self._classify.build_ahead(inputs, sizes)

    def _enter(self, tier: Tier) -> None:
        if tier is not fallback_order(self.spec)[0]:
            self.schedule.leave_equals()
        self._tier, self._launcher = tier, None if tier is Tier.EAGER else self._launcher_of(tier)

    def _launcher_of(self, tier: Tier) -> Launcher:
        return Launcher(self.spec, self._kernels_of(tier), has_peaks=self._checker.is_on)

    def _kernels_of(self, tier: Tier) -> lowerings.Kernels | lowerings.LibraryKernels:
        if self.spec.on_library:
            return lowerings.LibraryKernels(self.spec.attention, fp32_matmul=tier is Tier.FP32_LIBRARY)
        tuning = self.spec.tuning
        fixed_keys = self.spec.binding.has_fixed_keys
        options = lowerings.Options(tier is Tier.TUNED, tuning.max_autotune, tuning.deterministic, fixed_keys)
        return lowerings.Kernels(self.spec.attention, options, fp32_matmul=tier is Tier.FP32_MATMUL)

    def _start(self) -> None:
        self._started = True
        self.log.started()
        self._publish(self.log.record)
        if allows_no_difference(self.spec.settings):
            self._cuts = False
            self._enter(Tier.EAGER)
            self.log.rejected(NO_TOLERANCE, is_tolerable=True)

    def decline(self, reason: str, is_excluded: bool) -> None:
        """Starts on the original operations, for a stored site that this process cannot or is not to run fused."""
        self._started = True
        self._publish(self.log.record)
        self._enter(Tier.EAGER)
        self.log.declined(reason, is_excluded)

    @property
    def _trusts_saved(self) -> bool:
        """If not, the backward runs the forward again for what it needs."""
        return not (self._saved_by_failed_tier or self._saved_differs or self._ran_eager)

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded. Nothing can then be read back from the device."""
        return self._on_cuda and is_capturing()

    def forward(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_mask: Tensor | None,
        into: Buffers = (),
    ) -> list[Tensor]:
        self.log.called()
        self.forwards += 1
        if not self._started:
            self._start()
        if self._saved_by_failed_tier and backward_pass() == -1:
            self._saved_by_failed_tier = False
        return self._forward(Arguments(inputs, sizes, seed, block_mask, into), self.schedule.count_call())

    def _forward(self, arguments: Arguments, counted: bool) -> list[Tensor]:
        capturing = self._is_capturing()
        results = self._first_accepted(self._try_forward, arguments, counted, capturing)
        if capturing:
            self._captured(counted)
        return self._eager_forward(arguments) if results is None else results

    def backward(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_mask: Tensor | None,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        into: Buffers = (),
    ) -> list[Tensor]:
        if not self._started:
            self._start()
        return self._backward(Arguments(inputs, sizes, seed, block_mask, into), saved, grads)

    def _backward(self, arguments: Arguments, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        capturing = self._is_capturing()
        if self.spec.binding.fp32_output:
            grads = [grads[0].to(self.spec.attention.value.dtype), *grads[1:]]
        results = self._first_accepted(self._try_backward, arguments, saved, grads, capturing)
        if capturing:
            self._captured(counted=False)
        return self._eager_backward(arguments, grads) if results is None else results

    def _captured(self, counted: bool) -> None:
        is_guarded = replays.is_entered()
        if (capture := self.capture) is None or is_guarded:
            self._tier_in_users_graph = self._tier
            if counted:
                replays.add_captured(self.spec.json, self._tier)
        else:
            capture.tier, is_guarded = self._tier, True
        if (launcher := self._launcher) is not None:
            self.log.captured(launcher.kernel, is_guarded or not counted)

    def must_run(self) -> bool:
        """Whether no replay can stand in for the next call: a check is due, or it would run the wrong code."""
        assert self.capture is not None
        if self.capture.tier not in (None, self._tier) or (self._ran_in_blocks and self._launcher is None):
            self.log.left_cuda_graph()
            return True
        return self.capture.has_forward and self.wants_check()

    def wants_check(self) -> bool:
        """Whether the next call or its backward has one."""
        return self._launcher is not None and self.schedule.wants_next_call()

    def count_replay(self) -> None:
        """For a forward that a CUDA graph runs."""
        self.log.called()
        self.schedule.count_replay()
        if (launcher := self._launcher) is not None and (watch := self._checker.watch()) and watch.count_call():
            self._checker.attend(watch, launcher)

    def catch_up(self) -> None:
        """Brings the record up to the latest call."""
        with contextlib.suppress(RuntimeError):  # a report must outlive the card's context, as after a crash or a fork
            if self._started and not self._is_capturing():
                self._checker.note_unread_batches()

    def _watched_forward(
        self, launcher: Launcher, arguments: Arguments, watch: Watch | None, capturing: bool
    ) -> tuple[list[Tensor], Pass, list[Tensor]]:
        if watch is None:
            return launcher.forward(arguments, arguments.into)
        found = launcher.forward(arguments, arguments.into, watch.peaks)
        if capturing:
            watch.end_turns()
        elif watch.count_call():
            self._checker.attend(watch, launcher)
        return found

    def _first_accepted(self, attempt: Callable[..., Attempt], *arguments: object) -> list[Tensor] | None:
        """The results of the first tier whose kernels build and do not fail a check. None if that leaves `EAGER`."""
        while (launcher := self._launcher) is not None:
            try:
                results, verdict = attempt(launcher, *arguments)
            except KernelBuildError as error:
                self._give_up(error)
                break
            except RuntimeError as error:
                if not self._leave_library(launcher, error):
                    raise
                continue
            if verdict is None or not verdict.failed:
                return results
            self._fall_back(launcher, verdict)
        return None

    def _block_size(self, arguments: Arguments) -> int | None:
        """For the original operations, if they run in blocks. That waits for the device and may change last bits."""
        size = unfused.block_size(self.spec, arguments) if self._cuts and not self._is_capturing() else None
        self._ran_in_blocks |= size is not None
        return size

    def _eager_forward(self, arguments: Arguments) -> list[Tensor]:
        self._ran_eager = True
        results = allocate(forward_layouts(self.spec, arguments.sizes), arguments.inputs[0].device)
        unfused.forward(self.spec, arguments, results[: self.spec.num_outputs], self._block_size(arguments))
        return results

    def _eager_backward(self, arguments: Arguments, grads: Sequence[Tensor]) -> list[Tensor]:
        return unfused.backward(self.spec, arguments, grads, self._block_size(arguments))

    def _try_forward(self, launcher: Launcher, arguments: Arguments, counted: bool, capturing: bool) -> Attempt:
        watch = self._checker.watch() if counted else None
        results, used, tensors = self._watched_forward(launcher, arguments, watch, capturing)
        if capturing or not self.schedule.forward_is_due(counted, used.bucket_kernel):
            return results, None
        with self._lock, outside_graph_pool(results[0].device):
            verdict = self._checker.forward(launcher, arguments, results, used, tensors, watch)
        if verdict.outcome is Outcome.BAD_BATCH_DIFFERS:
            unfused.forward(self.spec, arguments, results[: self.spec.num_outputs], self._block_size(arguments))
        if not verdict.failed:
            self.schedule.forward_checked(counted, used.bucket_kernel, verdict.conclusive)
        return results, verdict

    def _try_backward(
        self,
        launcher: Launcher,
        arguments: Arguments,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        capturing: bool,
    ) -> Attempt:
        if is_recomputed := not self._trusts_saved:
            saved = launcher.forward(arguments)[0][self.spec.num_outputs :]
        is_donated = False

        def may_donate(bucket_kernel: BucketKernel) -> bool:
            """Whether the saved tensors are read for the last time. A check reads them after the kernels."""
            nonlocal is_donated  # another thread may ask for a check meanwhile
            is_donated = not (self.schedule.backward_is_wanted(bucket_kernel) or retains_graph())
            return is_donated

        # A CUDA graph's backward may be replayed twice.
        results, used = launcher.backward(arguments, saved, grads, None if capturing else may_donate, arguments.into)
        if capturing or is_donated or not self.schedule.backward_is_due(used.bucket_kernel):
            return results, None
        with self._lock, outside_graph_pool(grads[0].device):
            verdict = self._checker.backward(launcher, arguments, results, saved, grads, is_recomputed)
        if verdict.outcome is Outcome.SAVED_DIFFERS:
            self._saved_differs = True
            return self._try_backward(launcher, arguments, saved, grads, capturing)
        if verdict.outcome is Outcome.BAD_BATCH_DIFFERS:
            results = self._eager_backward(arguments, grads)
        if not verdict.failed:
            self.schedule.backward_checked(used.bucket_kernel, verdict.conclusive)
        return results, verdict

    def _fall_back(self, launcher: Launcher, verdict: Verdict) -> None:
        with self._lock:
            if launcher is not self._launcher:  # another thread has given it up already
                return
            tier = next_tier(self.spec, self._tier, any(each.uses_library for each in list(launcher.latest.values())))
            is_in_users_graph = self._tier_in_users_graph is self._tier
            self.failures[self._tier] = verdict.reason
            if tier is Tier.EAGER or verdict.outcome is Outcome.ERROR:
                self._reject(verdict)
            else:
                self.log.fell_back(launcher.kernel, verdict.reason)
                self._failure, self._saved_by_failed_tier = verdict, True
                self.schedule.recheck()
                self._enter(tier)
            if is_in_users_graph:
                self.log.failed_in_users_graph(verdict.reason)

    def _leave_library(self, launcher: Launcher, error: RuntimeError) -> bool:
        """Goes to the next tier if a library may have raised the error. It was chosen on other sizes and strides."""
        failed = next((each.kernel for each in list(launcher.latest.values()) if each.uses_library), None)
        # The original operations need more memory than any library.
        if failed is None or (self.spec.on_library and isinstance(error, torch.OutOfMemoryError)):
            return False
        with self._lock:
            if launcher is self._launcher:
                reason = f"{type(error).__name__}: {error}"
                self._saved_by_failed_tier = True
                self.schedule.recheck()
                self._enter(Tier.EAGER if self.spec.on_library else Tier.OWN_KERNELS)
                if self.spec.on_library:
                    self.log.declined(f"{failed} failed ({reason})")
                else:
                    self.log.replaced(failed, reason)
        return True

    def _reject(self, verdict: Verdict) -> None:
        self._cuts = verdict.outcome is not Outcome.ERROR  # blocks are run as a check's sample is
        self._enter(Tier.EAGER)
        self.log.rejected(verdict.reason, verdict.is_tolerable)

    def _give_up(self, error: KernelBuildError) -> None:
        """If the guard asked for the kernel that does not build, this is a rejection."""
        if self._failure is not None:
            self._reject(self._failure)
        else:
            self._enter(Tier.EAGER)
            self.log.declined(f"no kernel could be built: {error}")

    def source(self) -> str | None:
        return (self._launcher.kernels if self._launcher else self._kernels_of(Tier.OWN_KERNELS)).source()

    def latest_plans(self) -> dict[str, lowerings.LaunchPlan]:
        """By direction."""
        return {direction: each.plan for direction, each in self._launcher.latest.items()} if self._launcher else {}

    def block_mask(
        self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device, into: Buffers = ()
    ) -> Tensor:
        assert self._classify is not None
        return self._classify(inputs, sizes, device, into)
