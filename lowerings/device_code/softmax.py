"""Each row's statistics in an online softmax, in base 2, and how a forward leaves them."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.floats import LN2, LOG2E


class RowStats(NamedTuple):
    max: tl.tensor  # of the logits
    sum: tl.tensor  # of the weights as they are rounded for the product with the values
    exact_sum: tl.tensor  # of the probabilities; kept only if `config.has_exact_sum`


class RowOutputs(NamedTuple):
    """Contiguous tensors with a number for each row."""

    max: tl.tensor
    sum: tl.tensor = None
    lse: tl.tensor = None  # in base e, like the next
    top: tl.tensor = None  # the largest logit
    # For each batch position its rows' sums, or NaN where a row's like must not be skipped, and then `probes` flags.
    taint: tl.tensor = None
    probes: tl.tensor = None


@triton.jit
def shifted(x: tl.tensor, factor: tl.constexpr, shift: tl.tensor) -> tl.tensor:
    """The fast path's logits in base 2, less a shift, in one operation."""
    return tl.fma(x, tl.full(x.shape, factor, tl.float32), tl.broadcast_to(shift * -1.0, x.shape))


@triton.jit
def relative(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The careful path's `exp(x - top)`. The comparison keeps the difference at 0 where it is fused with a product."""
    return tl.exp(tl.where(x >= top, 0.0, x - top))


@triton.jit
def with_sink(stats: RowStats, sink: tl.tensor) -> tl.tuple:
    """The statistics with one more logit, in base e, and the factor by which the earlier sums have fallen."""
    row_max = tl.maximum(stats.max, sink * LOG2E)
    alpha, weight = tl.exp2(stats.max - row_max), tl.exp2(sink * LOG2E - row_max)
    return RowStats(row_max, stats.sum * alpha + weight, stats.exact_sum * alpha + weight), alpha


@triton.jit
def taint_of(outputs: RowOutputs, bi: tl.tensor, seqlen_q: tl.tensor) -> tl.tensor:
    return outputs.taint + bi.to(tl.int64) * (seqlen_q + outputs.probes)


@triton.jit
def store_row_stats(
    config: tl.constexpr,
    outputs: RowOutputs,
    stats: RowStats,
    bi: tl.tensor,
    i: tl.tensor,
    seqlen_q: tl.tensor,
    ok: tl.tensor,
) -> None:
    """What the fast path of any backend leaves for the fix-up, the backward and the model."""
    row = bi.to(tl.int64) * seqlen_q + i
    tl.store(outputs.max + row, stats.max, mask=ok)
    if outputs.sum is not None:
        tl.store(outputs.sum + row, stats.sum, mask=ok)
    if outputs.taint is not None:
        tl.store(taint_of(outputs, bi, seqlen_q) + i, tl.where(stats.max < config.ceiling, stats.sum, float("nan")), ok)
    if outputs.lse is not None:
        total = stats.exact_sum if config.has_exact_sum else stats.sum
        tl.store(outputs.lse + row, (stats.max + tl.log2(total)) * LN2, mask=ok)
    if outputs.top is not None:
        tl.store(outputs.top + row, stats.max * LN2, mask=ok)
