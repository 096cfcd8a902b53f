"""The fallback order: what a site runs next when the guard rejects its kernels."""

from __future__ import annotations

from enum import Enum, auto

import torch

from inductor_ext.ir.spec import SiteSpec


class Tier(Enum):
    """The ways to run a site, from the fastest to the most faithful."""

    LIBRARY = auto()  # PyTorch's kernel, where we have none
    FP32_LIBRARY = auto()  # the same, on float32 operands
    TUNED = auto()  # the tuner's choice, which may be one of PyTorch's kernels
    OWN_KERNELS = auto()
    FP32_MATMUL = auto()  # the portable kernels with float32 products
    EAGER = auto()  # the original operations


def fallback_order(spec: SiteSpec) -> list[Tier]:
    """The tiers of a site. It starts at the first, and the last is always `EAGER`."""
    if spec.on_library:
        is_narrow = torch.float32 not in (spec.attention.query.dtype, spec.attention.value.dtype)
        widened = [Tier.FP32_LIBRARY] if is_narrow and spec.settings.guard == "accuracy" else []
        return [Tier.LIBRARY, *widened, Tier.EAGER]
    tiers = []
    if spec.settings.kernel == "auto" and not spec.binding.fp32_output:
        tiers.append(Tier.TUNED)
    tiers.append(Tier.OWN_KERNELS)
    if spec.settings.guard == "accuracy" and not spec.attention.exact:
        tiers.append(Tier.FP32_MATMUL)
    tiers.append(Tier.EAGER)
    return tiers


def next_tier(spec: SiteSpec, failed: Tier, used_library: bool) -> Tier:
    """The first later tier that does not run the same kernels again."""
    order = fallback_order(spec)
    later = order[order.index(failed) + 1 :]
    return next(tier for tier in later if used_library or tier is not Tier.OWN_KERNELS)
