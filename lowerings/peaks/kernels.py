"""The kernel that finds a call's peaks."""

import math

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.addressing import strided_offset
from inductor_ext.lowerings.device_code.floats import widen
from inductor_ext.lowerings.device_code.static import constant

INFINITY = constant(math.inf)


@triton.jit
def _logit_range(config: tl.constexpr, row_max: tl.tensor, rows: tl.tensor) -> tl.tuple:
    largest, deepest = tl.full([config.tile], -INFINITY, tl.float32), tl.zeros([config.tile], tl.float32)
    for first in range(tl.program_id(0).to(tl.int64) * config.tile, rows, config.ctas * config.tile):
        at = first + tl.arange(0, config.tile)
        logits = tl.load(row_max + at, mask=at < rows, other=-INFINITY)
        largest = tl.maximum(largest, tl.where(logits < INFINITY, logits, -INFINITY))
        deepest = tl.maximum(deepest, tl.where(logits > config.floor, -logits, 0.0))
    return tl.max(largest), tl.max(deepest)


@triton.jit
def _largest_output(
    config: tl.constexpr, out: tl.tensor, rows: tl.tensor, sizes: tl.tuple, strides: tl.tuple, column_stride: tl.tensor
) -> tl.tensor:
    block: tl.constexpr = config.tile // config.width
    columns = tl.arange(0, config.width)[None, :]
    largest = tl.zeros([block, config.width], tl.float32)
    for first in range(tl.program_id(0).to(tl.int64) * block, rows, config.ctas * block):
        row = first + tl.arange(0, block)[:, None]
        at = strided_offset(row, sizes, strides) + columns.to(tl.int64) * column_stride
        values = widen(tl.load(out + at, mask=(row < rows) & (columns < config.head_dim), other=0.0))
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), INFINITY))
    return tl.max(largest)


@triton.jit
def find_peaks(config: tl.constexpr, logits: tl.tuple, outputs: tl.tuple, peaks: tl.tensor) -> None:
    """Each CTA fills its own columns of `peaks`, so that nothing has to clear them first."""
    own: tl.constexpr = config.parts // config.ctas
    columns = tl.program_id(0) * own + tl.arange(0, own)
    largest, deepest = _logit_range(config, *logits)
    tl.store(peaks + columns, largest)
    tl.store(peaks + config.parts + columns, deepest)
    tl.store(peaks + 2 * config.parts + columns, _largest_output(config, *outputs))
