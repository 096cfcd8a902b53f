"""What the CUDA graphs of one compiled graph hold of a site. No Python runs in a replay, so that never changes."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.runtime.guarding.fallback import Tier


@dataclass
class Capture:
    tier: Tier | None = None  # once it is captured
    has_forward: bool = False  # a site that differentiates another runs only in the backward
