"""A site as Inductor runs it while it compiles, to time it on made-up tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import SiteSpec, parse_spec
from inductor_ext.runtime.launcher import Buffers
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
        if made_up is None or self._classify is None:
            return None
        return self._classify.of_site(inputs, sizes)

    def forward(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        seed: Tensor | None,
        block_mask: Tensor | None,
        into: Buffers = (),
    ) -> list[Tensor]:
        if self.spec.ring:
            return allocate(forward_layouts(self.spec, sizes), inputs[0].device)
        return super().forward(inputs, sizes, seed, self._own_mask(inputs, sizes, block_mask), into)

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
        if self.spec.ring:
            return allocate(self.spec.gradient_layouts(inputs), inputs[0].device)
        return super().backward(inputs, sizes, seed, self._own_mask(inputs, sizes, block_mask), saved, grads, into)


@lru_cache(maxsize=16)
def trial_runner(spec: str) -> TrialRunner:
    """Kept, so that a timing leaves out what only a first call does."""
    return TrialRunner(parse_spec(spec))
