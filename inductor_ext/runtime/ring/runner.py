"""A site in a ring at run time. A check and the original operations need all keys, so for those the ranks gather."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.compat import collectives
from inductor_ext.errors import InductorExtError, KernelBuildError
from inductor_ext.guard.schedule import BucketKernel
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import Ring
from inductor_ext.runtime.guarding.fallback import Tier
from inductor_ext.runtime.launcher import Arguments, Launcher
from inductor_ext.runtime.ring.launcher import MergingLauncher
from inductor_ext.runtime.runner import SiteRunner


class RingRunner(SiteRunner):
    """Its operators take this rank's shard of the keys and values, and every rank of the ring must call them."""

    @property
    def ring(self) -> Ring:
        assert self.spec.ring is not None
        return self.spec.ring

    def _launcher_of(self, tier: Tier) -> Launcher:
        kernels = self._kernels_of(tier)
        assert isinstance(kernels, lowerings.Kernels)
        return MergingLauncher(self.spec, self.ring, kernels, has_peaks=self._checker.is_on)

    def _forward(self, arguments: Arguments, counted: bool) -> list[Tensor]:
        arguments = self._with_keys(arguments, _sequence_first)
        launcher = self._in_laps(arguments, partial(self.schedule.forward_is_due, counted))
        if launcher is None:
            return super()._forward(self._gathered(arguments), counted)
        if self.spec.settings.guard == "off":  # its first call is still written into the record
            return self._try_forward(launcher, arguments, counted, capturing=False)[0]
        return self._watched_forward(launcher, arguments, self._checker.watch() if counted else None, False)[0]

    def _backward(self, arguments: Arguments, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        arguments = self._with_keys(arguments, _sequence_first)
        if (launcher := self._in_laps(arguments, self.schedule.backward_is_due, saved, grads)) is not None:
            return launcher.backward(arguments, saved, grads)[0]
        results, dims = super()._backward(self._gathered(arguments), saved, grads), dict(self.ring.inputs)
        for at, (number, layout) in enumerate(zip(self.spec.grad_inputs, self.spec.gradient_layouts(arguments.inputs))):
            if number in dims:
                own = collectives.reduce_scatter(results[at], dims[number], self.ring.size, self.ring.group)
                results[at] = allocate([layout], own.device)[0].copy_(own)
        return results

    def _in_laps(
        self,
        arguments: Arguments,
        is_due: Callable[[BucketKernel], bool],
        saved: Sequence[Tensor] = (),
        grads: Sequence[Tensor] = (),
    ) -> MergingLauncher | None:
        """The launcher, unless some rank needs all keys for this pass."""
        launcher, gathers = self._launcher, True
        if isinstance(launcher, MergingLauncher) and (self._trusts_saved or not grads):
            with contextlib.suppress(KernelBuildError):  # it is raised again where no rank waits for this one
                bucket_kernel = launcher.bucket_kernel(arguments, saved, grads)
                gathers = self.spec.settings.guard != "off" and is_due(bucket_kernel)
        shard = arguments.inputs[self.ring.inputs[0][0]]
        told = collectives.all_gather_numbers([gathers, shard.numel()], shard.device, self.ring.size, self.ring.group)
        if len(sizes := {size for _, size in told}) > 1:
            raise InductorExtError(
                f"the attention at {self.log.record.source} has shards of {min(sizes)} to {max(sizes)} elements in its "
                "keys. All ranks must run the same sites on shards of one shape: pad the sequence."
            )
        return launcher if isinstance(launcher, MergingLauncher) and not any(each for each, _ in told) else None

    def _with_keys(self, arguments: Arguments, change: Callable[[Tensor, int], Tensor]) -> Arguments:
        dims = dict(self.ring.inputs)
        inputs = [change(each, dims[at]) if at in dims else each for at, each in enumerate(arguments.inputs)]
        return arguments._replace(inputs=inputs)

    def _gathered(self, arguments: Arguments) -> Arguments:
        return self._with_keys(arguments, partial(collectives.gather, size=self.ring.size, group=self.ring.group))


def _sequence_first(shard: Tensor, dim: int) -> Tensor:
    """In memory, as shards travel. All parts then run the same plan."""
    return shard.movedim(dim, 0).contiguous().movedim(0, dim)
