"""The one kernel here that is in plain Triton."""

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.addressing import strided_offset


@triton.jit
def postprocess(
    config: tl.constexpr,
    sums: tl.tensor,
    padded_length: tl.tensor,
    gradient: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
) -> None:
    """Scales a gradient's float32 sum and rounds it into the gradient, of which it takes all sizes but the last."""
    rank: tl.constexpr = len(shape) - 1
    blocks = tl.cdiv(shape[rank], config.rows)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last blocks are the likeliest to be in L2
    matrix, start = (block // blocks).to(tl.int64), block % blocks * config.rows
    source = sums + (matrix * padded_length + start) * config.row_stride
    target = gradient + start * strides[rank]
    if rank > 0:
        target += strided_offset(block // blocks, shape[:rank], [stride.to(tl.int64) for stride in strides[:rank]])
    rows, columns = tl.arange(0, config.rows)[:, None], tl.arange(0, config.columns)[None, :]
    is_real = (rows < shape[rank] - start) & (columns < config.head_dim)
    values = tl.load(source + (rows * config.row_stride + columns), mask=is_real)
    tl.store(target + rows * strides[rank] + columns, values * config.scale, mask=is_real)
