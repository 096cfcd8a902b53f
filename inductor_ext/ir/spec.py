"""All that a site's operators need to know, as one frozen value."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.flags import Settings
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.reference import ReferenceGraph


@dataclass(frozen=True)
class Tuning:
    """What Inductor's own switches say about the choice of kernels."""

    max_autotune: bool = False
    deterministic: bool = False


@dataclass(frozen=True)
class SiteSpec:
    attention: Attention
    binding: Binding
    reference: ReferenceGraph
    settings: Settings
    tuning: Tuning
