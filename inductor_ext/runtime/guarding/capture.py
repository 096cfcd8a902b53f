"""What the CUDA graphs of one compiled graph hold of a site. No Python runs in a replay, so that never changes."""

from __future__ import annotations

import torch

from inductor_ext.ir.shapes import allocate
from inductor_ext.lowerings import PEAKS
from inductor_ext.runtime.guarding.fallback import Tier


class Capture:
    """It must be made outside Inductor's memory pool, and live as long as the graphs, which write to it."""

    def __init__(self, device: str) -> None:
        self.tier: Tier | None = None  # once it is captured
        self.has_forward = False  # a site that differentiates another runs only in the backward
        with torch.inference_mode(False):
            (self.peaks,) = allocate([PEAKS], torch.device(device))  # of the latest replay, if it is watched
        self.is_watched = self.uses_library = False
