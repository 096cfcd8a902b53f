"""Raises the running peaks of `ir.peaks`. No CTA waits for the result."""

import math

import triton
import triton.language as tl

from inductor_ext.ir import peaks as layout
from inductor_ext.lowerings.device_code.static import INTERPRETED, constant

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
def _larger(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor, g: tl.tensor, h: tl.tensor
) -> tl.tuple:
    return tl.maximum(a, e), tl.maximum(b, f), tl.maximum(c, g), tl.maximum(d, h)


@triton.jit
def raise_by_rows(peaks: tl.tensor, logits: tl.tuple, sizes: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """With `logit_range` and the outputs' sizes, for each row. Returns whether a row is flagged.

    The caller needs that anyway, and one reduction of all four waits for the other warps only once.
    """
    rows = logits[0], logits[1], sizes, flags.to(tl.float32)
    if INTERPRETED:  # which would call `_larger` for each element
        logit, depth, size, flag = [tl.max(each) for each in rows]
    else:
        logit, depth, size, flag = tl.reduce(rows, None, _larger)
    raise_peaks(peaks, LOGIT, (logit, depth, size))
    return flag > 0


@triton.jit
def logit_range(logits: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The logit and the depth of each row that counts, from its largest logit."""
    return tl.where(counts, logits, -INFINITY), tl.where(counts, -logits, -INFINITY)


@triton.jit
def largest_size(tile: tl.tuple, counts: tl.tensor, by_row: tl.constexpr = False) -> tl.tensor:
    """Among the elements that count, with inf for a NaN. As integers NaNs rank highest, and warps reduce at once."""
    largest = 0
    for n in tl.static_range(len(tile)):
        bits = tl.where(counts, tile[n].to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        largest = tl.maximum(largest, tl.max(bits, 1, keep_dims=True) if by_row else tl.max(bits))
    return tl.minimum(largest, 0x7F800000).to(tl.float32, bitcast=True)
