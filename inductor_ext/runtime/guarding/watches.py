"""The watch of each layer that shares a site, and the memory of its peaks."""

from __future__ import annotations

import itertools
import math
from functools import cache, cached_property

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.compat.inductor import outside_graph_pool
from inductor_ext.compat.torch import is_capturing, unseen_by_modes
from inductor_ext.guard.watch import Watch
from inductor_ext.ir.peaks import PEAKS
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime.launcher import Prepared

_turns = itertools.count()


@cache
def _peaks_of(site_id: str, layer: int, device: torch.device) -> Tensor:
    """Kept for good, since a CUDA graph may go on writing there."""
    with torch.inference_mode(False), outside_graph_pool(device):
        return allocate([PEAKS], device)[0].fill_(-math.inf)


class Watches(dict[int, Watch]):
    """By the layer's place in a step. Each is made at its first use."""

    def __init__(self, spec: SiteSpec, site_id: str) -> None:
        self._spec, self._site_id, self._turn = spec, site_id, next(_turns)

    def __missing__(self, layer: int) -> Watch:
        with unseen_by_modes():
            peaks = _peaks_of(self._site_id, layer, self._spec.device)
            if not (peaks.is_cuda and is_capturing()):  # or each replay would clear those of the earlier ones
                peaks.fill_(-math.inf)
        return self.setdefault(layer, Watch(layer, peaks, lambda *tensors: self._sending([*tensors]), self._turn))

    @cached_property
    def _sending(self) -> Prepared:
        device = self._spec.device
        return Prepared(lowerings.bind_sending(device, has_kernels=not self._spec.on_library), [], device)
