"""Whether one tensor of a fused site is within tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_ext.flags import Settings
from inductor_ext.records import Check

_EPS = torch.finfo(torch.float32).eps
# What rounding alone may add, relative to the tensor's norm and to its largest element. A 16-bit result
# is rounded once; a float32 one carries the error of its exponentials and of long sums.
FLOORS = {
    torch.bfloat16: (2.0**-9, 2.0**-7),
    torch.float16: (2.0**-12, 2.0**-10),
    torch.float32: (16 * _EPS, 48 * _EPS),
}
# Under parity: `rtol`, and `atol` relative to the largest element.
PARITY = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
NO_TOLERANCE = "`atol` and `rtol` are 0, and only eager's own operations give eager's bits in every row"


def allows_no_difference(settings: Settings) -> bool:
    return settings.guard == "parity" and settings.atol == 0 and settings.rtol == 0


@dataclass(frozen=True)
class Comparison:
    """The same elements three ways, and two sizes for their tolerance, as rows of one float64 table.

    The rows are the fused values, eager's, the truth, the terms and the noise. For a sum that cancels, the terms are
    the root of its terms' squares, and never less than the truth's size. The noise is what float32 leaves in any
    kernel.
    """

    tensor: str
    table: Tensor
    precision: torch.dtype  # the coarsest type that went into the tensor
    dtype: torch.dtype
    # The size of the largest logits. Their last bit is a relative error of that size in the weights.
    logit: float = 0.0

    @property
    def fused(self) -> Tensor:
        return self.table[0]

    @property
    def eager(self) -> Tensor:
        return self.table[1]

    @property
    def truth(self) -> Tensor:
        return self.table[2]


def parity_unit(found: Comparison) -> float:
    """What the errors of a check under parity are shares of: eager's largest element."""
    return float(found.eager.where(found.table[:3].isfinite().all(0), 0).abs().max()) or 1.0


def judge(found: Comparison, settings: Settings, step: int) -> Check:
    def checked(measure: str, error: float, eager_error: float, limit: float) -> Check:
        return Check(step, found.tensor, settings.guard, measure, error, eager_error, limit, error <= limit)

    table, count = found.table, found.table.shape[1]
    norms, peaks = _sizes(table)
    if not all(map(math.isfinite, norms + peaks)):
        if _strays(found):
            return checked("non-finite", math.inf, 0.0, 0.0)
        table = torch.where(table[:3].isfinite().all(0), table, 0).nan_to_num_(0, 0, 0)
        norms, peaks = _sizes(table)
    if settings.guard == "parity":
        tolerance = PARITY[found.precision]
        atol = tolerance * peaks[3] + peaks[4] if settings.atol is None else settings.atol
        rtol = tolerance if settings.rtol is None else settings.rtol
        unit = parity_unit(found)
        return checked("max", *(each / unit for each in _parity(table[0], table[1], table[2], atol, rtol)))
    # The norm of a few elements is as much a matter of luck as their maximum.
    few = 1 + 4 / math.sqrt(max(1, count))
    smallest = torch.finfo(found.dtype).smallest_normal * torch.finfo(found.dtype).eps
    checks = []
    for measure, (error, eagers, size, terms, noise), floor, grain in (
        ("norm", norms, FLOORS[found.precision][0] * few, smallest * math.sqrt(count)),
        ("max", peaks, FLOORS[found.precision][1], smallest),
    ):
        limit = max(settings.error_factor, 1.0) * eagers  # what is closer to the truth than eager always passes
        limit, size = limit + (floor + _EPS * found.logit) * terms + noise + grain, size or 1.0
        checks.append(checked(measure, error / size, eagers / size, limit / size))
    return max(checks, key=Check.severity)


def _sizes(table: Tensor) -> tuple[list[float], list[float]]:
    """The norms and the peaks of the kernel's error, of eager's, and of the other three rows."""
    parts = table[:2] - table[2], table[2:]
    sizes = torch.cat([torch.linalg.vector_norm(part, order, 1) for order in (2, math.inf) for part in parts]).tolist()
    return sizes[:5], sizes[5:]


def _strays(found: Comparison) -> int:
    """NaNs and infinities that only one side has. At the very top of the type's range either may overflow."""
    differs = found.fused.isfinite() != found.eager.isfinite()
    marginal = found.truth.isfinite() & (found.truth.abs() > 0.98 * torch.finfo(found.dtype).max)
    return int((differs & ~marginal).sum())


def _parity(fused: Tensor, eager: Tensor, truth: Tensor, atol: float, rtol: float) -> tuple[float, float, float]:
    """The difference, eager's error and the limit, at the element that is furthest over its limit."""
    limits = atol + rtol * eager.abs()
    errors = (fused - eager).abs()
    worst = torch.where(errors > 0, errors / limits, 0).argmax()
    error, eagers, limit = (float(each[worst]) for each in (errors, (eager - truth).abs(), limits))
    return error, eagers, limit
