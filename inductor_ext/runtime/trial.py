"""A site as Inductor runs it while it compiles, to time it on made-up tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import SiteSpec, parse_spec
from inductor_ext.runtime.layouts import forward_layouts
from inductor_ext.runtime.runner import SiteRunner


class TrialRunner(SiteRunner):
    """It is neither checked nor reported, and leaves the site's own runner as it was.

    A site in a ring only allocates its results, since the other ranks need not be timing it too.
    """

    def __init__(self, spec: SiteSpec) -> None:
        super().__init__(replace(spec, settings=replace(spec.settings, guard="off")), publish=lambda record: None)

    def _own_mask(self, inputs: Sequence[Tensor], sizes: Sequence[int], made_up: Tensor | None) -> Tensor | None:
        """Kernels take a block mask on trust."""
        if made_up is None or (mask := lowerings.mask_of(self.spec.attention)) is None:
            return None
        read = [inputs[self.spec.binding.aux[slot].input] for slot in mask.slots]
        return self.block_mask(read, sizes, made_up.device)

    def forward(
        self, inputs: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None, block_mask: Tensor | None
    ) -> list[Tensor]:
        if self.spec.ring:
            return allocate(forward_layouts(self.spec, sizes), inputs[0].device)
        return super().forward(inputs, sizes, seed, self._own_mask(inputs, sizes, block_mask))

    def backward(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_mask: Tensor | None,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
    ) -> list[Tensor]:
        if self.spec.ring:
            return allocate(self.spec.gradient_layouts(inputs), inputs[0].device)
        return super().backward(inputs, sizes, seed, self._own_mask(inputs, sizes, block_mask), saved, grads)


@lru_cache(maxsize=16)
def trial_runner(spec: str) -> TrialRunner:
    """Kept, so that a timing leaves out what only a first call does."""
    return TrialRunner(parse_spec(spec))
