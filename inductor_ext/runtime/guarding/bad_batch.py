"""Tells the data's faults from the kernel's: NaNs and infinities among a call's inputs, and the call without them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.ir.spec import SiteSpec


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or math.isfinite(torch.linalg.vector_norm(tensor, math.inf))


def _may_be_mask(spec: SiteSpec, number: int) -> bool:
    """Whether -inf is an ordinary value of this input."""
    return any(use.input == number for use in spec.binding.aux)


def spoilt_inputs(spec: SiteSpec, inputs: Sequence[Tensor]) -> dict[int, str]:
    """The numbers of those that hold a NaN or an infinity, each with the name of its first role."""
    found: dict[int, str] = {}
    for name, use in spec.uses.items():
        tensor = inputs[use.input]
        if use.input not in found and tensor.is_floating_point() and tensor.numel():
            if not (float(tensor.amax()) < math.inf if _may_be_mask(spec, use.input) else is_finite(tensor)):
                found[use.input] = name
    return found


def cleaned(spec: SiteSpec, inputs: Sequence[Tensor], spoilt: dict[int, str]) -> list[Tensor]:
    """With zeros in their place. Caches are copied, since the call writes to them."""
    found = list(inputs)
    for write in spec.reference.writes:
        found[write.input] = found[write.input].clone()
    for number in spoilt:
        found[number] = inputs[number].nan_to_num(0.0, 0.0, -math.inf if _may_be_mask(spec, number) else 0.0)
    return found
