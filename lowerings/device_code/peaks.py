"""Raises the running peaks of `ir.peaks`. No CTA waits for the result."""

import math

import triton
import triton.language as tl

from inductor_ext.ir import peaks as layout
from inductor_ext.lowerings.device_code.static import constant

INFINITY, HALF = constant(math.inf), constant(layout.HALF)
LOGIT, OUTPUT, QUERY = (constant(layout.PLACES[name]) for name in ("logit", "output", "query"))


@triton.jit
def raise_peaks(peaks: tl.tensor, first: tl.constexpr, found: tl.tuple) -> None:
    """With up to four scalars, for the peaks from `first` on. Inf stands for any number that is not finite."""
    lanes = tl.arange(0, 4)
    values = tl.full([4], -INFINITY, tl.float32)
    for n in tl.static_range(len(found)):
        values = tl.where(lanes == n, found[n], values)
    places = first + lanes + tl.where(values == INFINITY, HALF, 0)
    tl.atomic_max(peaks + places, values, mask=values > -INFINITY, sem="relaxed")


@triton.jit
def logit_range(row_max: tl.tensor, counts: tl.tensor, unit: tl.constexpr) -> tl.tuple:
    """The logit and the depth, among the rows that count. Each is multiplied by `unit`."""
    return tl.max(tl.where(counts, row_max, -INFINITY)) * unit, tl.min(tl.where(counts, row_max, INFINITY)) * -unit


@triton.jit
def largest_size(tile: tl.tuple, counts: tl.tensor) -> tl.tensor:
    """Among the elements that count. A NaN is taken for inf."""
    largest = 0.0
    for n in tl.static_range(len(tile)):
        x = tile[n].to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.where(counts, tl.where(x == x, tl.abs(x), INFINITY), 0.0)))
    return largest
