"""The short way through rows whose keys all have one logit: see `analysis.flat_rows`.

With N keys, the mean `m` of the values, and sums over those rows `i` or over all keys `j`:

| Result | Is |
|---|---|
| out_i | m |
| dV_j | sum(dO_i) / N |
| dK_j | slope * (v_j - m) @ sum(dO_i.T @ q_i) / N |
| dQ_i | slope * dO_i @ sum((v_j - m).T @ k_j) / N |
"""

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Matrix,
    Operands,
    accumulate,
    added,
    as_factor,
    load_rows,
    load_tile,
    matrix_at,
    operand_at,
    rounded_factor,
    row_products,
    scaled,
    store_rows,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Queries
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.block_mask.lookup import (
    BLOCK,
    BLOCKS,
    NUM_LIVE,
    NUM_PARTIAL,
    record_of,
    row_list,
    row_states,
)
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.static import constant

FLAT = constant(float("-inf"))  # what the forward leaves as such a row's sum
_EMPTY = constant(layout.EMPTY)
_LARGEST_SQUARE = constant(2.0**40)  # of a scaled query whose scores any mask swallows


@triton.jit
def find_flat_rows(
    config: tl.constexpr, problem: DeviceProblem, operands: Operands, queries: Queries, closure: tl.tuple, ok: tl.tensor
) -> tl.tensor:
    """Among those of a tile where `ok` holds."""
    size: tl.constexpr = config.careful.size
    q = load_rows(operand_at(operands.q, config.q, queries.b), config.q, queries.i, queries.ok)  # while the rest loads
    record, line = record_of(problem, queries.b), queries.i0 // BLOCK
    listed = row_list(problem, record, line)
    count = tl.load(listed + NUM_LIVE)
    may_have = count == tl.load(listed + NUM_PARTIAL)
    if config.flat.needs_filled_blocks:
        for first in range(0, tl.cdiv(problem.seqlen_k, BLOCK), 128):
            blocks = first + tl.arange(0, 128)
            states = tl.load(row_states(problem, record, line) + blocks, blocks * BLOCK < problem.seqlen_k, _EMPTY + 1)
            may_have &= tl.max((states == _EMPTY).to(tl.int32)) == 0
    slope = config.flat.slope(closure)
    is_flat = ok & may_have & (row_products(q, q) * (slope * slope) < _LARGEST_SQUARE)
    for n in range(0, tl.where(may_have, count * (BLOCK // size), 0)):
        j0 = tl.load(listed + BLOCKS + n // (BLOCK // size)) * BLOCK + n % (BLOCK // size) * size
        j = j0 + tl.arange(0, size)[None, :]
        x, _ = config.careful.score_mod(tl.zeros([config.block, size], tl.float32), (j0, j), closure)
        is_flat &= tl.min(((x == config.flat.logit) | (j >= problem.seqlen_k)).to(tl.int32), 1, keep_dims=True) > 0
    return is_flat


@triton.jit
def _per_key(problem: DeviceProblem) -> tl.tensor:
    return tl.div_rn(1.0, tl.cast(problem.seqlen_k, tl.float32))


@triton.jit
def mean_value(problem: DeviceProblem, values: Matrix, head: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    """As a tile of one row. One CTA reads them all, so it keeps many loads in flight."""
    sums = zeros(size, head)
    for start in tl.range(0, problem.seqlen_k, size, num_stages=5):
        tile = load_tile(values, head, start, size, problem.seqlen_k)
        sums = added(sums, scaled([chunk.to(tl.float32) for chunk in tile], _per_key(problem)))
    return [tl.sum(chunk, 0, keep_dims=True) for chunk in sums]


@triton.jit
def _flat_range(problem: DeviceProblem, row_sums: tl.tensor) -> tl.tuple:
    """A range of rows that holds all the flat ones of a batch position."""
    start, end = problem.seqlen_q + tl.program_id(0) * 0, tl.program_id(0) * 0
    for first in range(0, problem.seqlen_q, 2048):
        i = first + tl.arange(0, 2048)
        is_flat = tl.load(row_sums + i, mask=i < problem.seqlen_q, other=0.0) == FLAT
        start = tl.minimum(start, tl.min(tl.where(is_flat, i, problem.seqlen_q)))
        end = tl.maximum(end, tl.max(tl.where(is_flat, i + 1, 0)))
    return start, end


@triton.jit
def _member(
    config: tl.constexpr, problem: DeviceProblem, row_sum: tl.tensor, b: tl.tuple, number: tl.tensor
) -> tl.tuple:
    """One of the batch positions that share the CTA's keys, and its rows' sums."""
    own = unflatten(b, tl.program_id(0) * 0 + number, problem.batch, config.shared_axes)
    return own, row_sum + flatten(own, problem.batch).to(tl.int64) * problem.seqlen_q


@triton.jit
def _where_flat(matrix: Matrix, head: tl.constexpr, i: tl.tensor, end: tl.tensor, is_flat: tl.tensor) -> tl.tuple:
    """A load that waited for `is_flat` could not be pipelined."""
    return [tl.where(is_flat, chunk, tl.zeros_like(chunk)) for chunk in load_rows(matrix, head, i, i < end)]


@triton.jit
def _upstream(
    config: tl.constexpr, operands: Operands, b: tl.tuple, row_sums: tl.tensor, i0: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """A tile's rows, which of them are flat, and the DO of those."""
    i = i0 + tl.arange(0, config.block)[:, None]
    is_flat = tl.load(row_sums + i, mask=i < end, other=0.0) == FLAT
    return i, is_flat, _where_flat(matrix_at(operands.do, b), config.v, i, end, is_flat)[0].to(tl.float32)


@triton.jit
def _centred(config: tl.constexpr, problem: DeviceProblem, values: Matrix, mean: tl.tensor, j0: tl.tensor) -> tl.tensor:
    """A tile of `(v_j - m) / N`."""
    v = load_tile(values, config.v, j0, config.block, problem.seqlen_k)[0].to(tl.float32)
    is_real = j0 + tl.arange(0, config.block)[:, None] < problem.seqlen_k
    return tl.where(is_real, (v - mean) * _per_key(problem), 0.0)


@triton.jit
def _store_dq(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    row_sum: tl.tensor,
    dq: Matrices,
    b: tl.tuple,
    members: tl.tensor,
    mean: tl.tensor,
    slope: tl.tensor,
) -> None:
    """The fast path has left zeros in these rows."""
    keys, values, moments = matrix_at(operands.k, b), matrix_at(operands.v, b), zeros(config.v.chunks[0], config.k)
    for j0 in tl.range(0, problem.seqlen_k, config.block, num_stages=config.stages):
        k = load_tile(keys, config.k, j0, config.block, problem.seqlen_k)
        centred = tl.trans(_centred(config, problem, values, mean, j0) * config.dq_unit)
        moments = accumulate(moments, centred, rounded_factor(k, config.sums), config.sums)
    factor = rounded_factor(moments, config.sums)
    for number in range(0, members):
        own, row_sums = _member(config, problem, row_sum, b, number)
        start, end = _flat_range(problem, row_sums)
        for i0 in tl.range(start, end, config.block, num_stages=config.stages):
            i, is_flat, do = _upstream(config, operands, own, row_sums, i0, end)
            part = accumulate(zeros(config.block, config.q), do, factor, config.sums)
            store_rows(matrix_at(dq, own), config.q, i, scaled(part, slope * config.dq_scale), is_flat)


@triton.jit
def backward_flat_rows(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    row_sum: tl.tensor,
    members: tl.tensor,
    dq: Matrices,
    dk: Matrices,
    dv: Matrices,
) -> None:
    """Adds their part to the gradients. A CTA owns one matrix of keys, and its heads have one chunk."""
    b = unflatten(origin(problem.batch), tl.program_id(0), problem.batch, config.axes)
    total, moments = zeros(config.block, config.v)[0], zeros(config.v.chunks[0], config.k)
    has_gradient = tl.zeros([config.block, config.v.chunks[0]], tl.int1)
    for number in range(0, members):
        own, row_sums = _member(config, problem, row_sum, b, number)
        start, end = _flat_range(problem, row_sums)
        for i0 in tl.range(start, end, config.block, num_stages=config.stages):
            i, is_flat, do = _upstream(config, operands, own, row_sums, i0, end)
            total, has_gradient = total + do * _per_key(problem), has_gradient | (do != 0)
            if config.has_dk:
                q = as_factor(_where_flat(matrix_at(operands.q, own), config.q, i, end, is_flat), config.q)
                moments = accumulate(moments, tl.trans(do * config.dk_unit), q, config.q)
    if tl.max(has_gradient.to(tl.int32)) > 0:  # padding seldom has any
        slope = config.slope(config.hoist(b, (0, 0, 0), problem.aux))
        values, share = matrix_at(operands.v, b), tl.sum(total, 0, keep_dims=True) + tl.zeros_like(total)
        if config.has_dq or config.has_dk:
            mean = mean_value(problem, values, config.v, config.mean_rows)[0]
            factor = rounded_factor(moments, config.sums)
        for j0 in tl.range(0, problem.seqlen_k, config.block, num_stages=config.stages):
            j = j0 + tl.arange(0, config.block)[:, None]
            ok = j < problem.seqlen_k
            if config.has_dv:
                store_rows(matrix_at(dv, b), config.v, j, (share,), ok, adds=ok)
            if config.has_dk:
                centred = _centred(config, problem, values, mean, j0)
                part = accumulate(zeros(config.block, config.k), centred, factor, config.sums)
                part = scaled(part, slope * config.dk_scale)
                store_rows(matrix_at(dk, b), config.k, j, part, ok, adds=ok)
        if config.has_dq:
            _store_dq(config, problem, operands, row_sum, dq, b, members, mean, slope)
