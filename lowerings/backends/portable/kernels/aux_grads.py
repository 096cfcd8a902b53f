"""The kernels that finish gradients: that of a tensor which varies with both the query and the key, and sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import (
    GROUP,
    Statistics,
    flags_of,
    load_row_stats,
    tile_gradients,
)
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Operands,
    as_factor,
    dot_rows,
    load_tile,
    matrix_at,
    scores,
)
from inductor_ext.lowerings.block_mask.lookup import BLOCK, record_of, row_states
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, strided_offset, unflatten
from inductor_ext.lowerings.device_code.floats import narrow


class BiasGrid(NamedTuple):
    """CTAs go by split, matrix, tile of queries and tile of keys."""

    matrices: tl.tensor  # batch positions with elements of their own
    members: tl.tensor  # of the group of batch positions that share each matrix
    num_splits: tl.tensor  # of that group
    first_row: tl.tensor
    rows: tl.tensor


class Dims(NamedTuple):
    count: tl.tensor
    sizes: tl.tuple
    strides: tl.tuple


@triton.jit
def _member_gradient(
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    stats: Statistics,
    b: tl.tuple,
    i0: tl.tensor,
    j0: tl.tensor,
    closure: tl.tuple,
) -> tl.tensor:
    bi, i = flatten(b, problem.batch), i0 + tl.arange(0, config.block)[:, None]
    q = as_factor(load_tile(matrix_at(operands.q, b), config.q, i0, config.block, problem.seqlen_q), config.q)
    k = as_factor(load_tile(matrix_at(operands.k, b), config.k, j0, mods.size, problem.seqlen_k), config.k)
    do = as_factor(load_tile(matrix_at(operands.do, b), config.v, i0, config.block, problem.seqlen_q), config.v)
    v = as_factor(load_tile(matrix_at(operands.v, b), config.v, j0, mods.size, problem.seqlen_k), config.v)
    rows = load_row_stats(config, mods, problem, stats, bi, i, i < problem.seqlen_q)
    s, dp = scores(mods, q, k), dot_rows(do, v)
    # Nothing is summed across lanes, so only the loads need to know where the keys end.
    _, _, _, aux_grads = tile_gradients(config, mods, s, dp, rows, b + (bi,), closure, None)
    return aux_grads[0]


@triton.jit
def _is_live(config: tl.constexpr, problem: DeviceProblem, b: tl.tuple, i0: tl.tensor, j0: tl.tensor) -> tl.tensor:
    """Whether the tile can count for any member of its group."""
    is_real = i0 < problem.seqlen_q
    if problem.band is not None:
        low, high = problem.band
        return is_real & (j0 + (config.partial.size - 1) - i0 >= low) & (j0 - i0 - (config.block - 1) <= high)
    elif problem.block_mask is not None:
        state = row_states(problem, record_of(problem, b), i0 // BLOCK) + j0 // BLOCK
        return tl.load(state, mask=is_real, other=0) != 0
    else:
        return is_real


@triton.jit
def _any_hard(
    config: tl.constexpr,
    problem: DeviceProblem,
    stats: Statistics,
    b: tl.tuple,
    i0: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    found = first * 0
    for start in range(first, end, 64):
        members = start + tl.arange(0, 64)[:, None]
        bi = flatten(unflatten(b, members, problem.batch, config.shared_axes), problem.batch)
        groups = i0 // GROUP + tl.arange(0, config.block // GROUP)[None, :] + members * 0
        is_real = (members < end) & (groups * GROUP < problem.seqlen_q)
        found += tl.max(tl.load(flags_of(problem, stats, bi) + groups, mask=is_real, other=0.0)).to(tl.int32)
    return found > 0


@triton.jit
def backward_dbias(
    config: tl.constexpr,
    problem: DeviceProblem,
    grid: BiasGrid,
    operands: Operands,
    stats: Statistics,
    dense: tl.tensor = None,
    copies: tl.tuple = None,
) -> None:
    """One tile of a bias's gradient, summed on chip over the batch positions that share it.

    It goes into `dense`, float32 `[splits, matrices, rows, keys]`. Or else it goes where `config.destination` says: by
    atomics if there are `copies`, a count and a stride. A fix-up has no fast path.
    """
    size: tl.constexpr = config.careful.size
    key_tiles, query_tiles = tl.cdiv(problem.seqlen_k, size), grid.rows // config.block
    j0, number = tl.program_id(0) % key_tiles * size, tl.program_id(0) // key_tiles
    i0, number = (grid.first_row // config.block + number % query_tiles) * config.block, number // query_tiles
    split, b = (
        number // grid.matrices,
        unflatten(origin(problem.batch), number % grid.matrices, problem.batch, config.axes),
    )
    i, j = i0 + tl.arange(0, config.block)[:, None], j0 + tl.arange(0, size)[None, :]
    closure = config.hoist(b, (i0, i, j0, j), problem.aux)
    first, end = grid.members * split // grid.num_splits, grid.members * (split + 1) // grid.num_splits
    total = tl.zeros([config.block, size], tl.float32)
    if config.partial is not None:
        count = tl.where(_is_live(config, problem, b, i0, j0), end - first, 0)
        for offset in tl.range(0, count, num_stages=config.partial.stages):
            member = unflatten(b, first + offset, problem.batch, config.shared_axes)
            total += _member_gradient(config, config.partial, problem, operands, stats, member, i0, j0, closure)
    count = tl.where(_any_hard(config, problem, stats, b, i0, first, end), end - first, 0)
    for offset in tl.range(0, count, num_stages=config.careful.stages):
        member = unflatten(b, first + offset, problem.batch, config.shared_axes)
        total += _member_gradient(config, config.careful, problem, operands, stats, member, i0, j0, closure)
    if dense is not None:
        pointers = dense + (number.to(tl.int64) * grid.rows + i - grid.first_row) * problem.seqlen_k + j
        tl.store(pointers, total, mask=(i < problem.seqlen_q) & (j < problem.seqlen_k))
    elif copies is None:
        pointers, ok = config.destination(closure)
        tl.store(pointers, narrow(total, pointers.dtype.element_ty), mask=ok)
    else:
        pointers, ok = config.destination(closure)
        copy = (tl.program_id(0) % copies[0]).to(tl.int64) * copies[1]
        tl.atomic_add(pointers + copy + 0 * (i + j), total, mask=ok & (total != 0), sem="relaxed")


@triton.jit
def sums(
    config: tl.constexpr,
    source: tl.tensor,
    results: Dims,
    terms: Dims,
    each: tl.tensor,
    target: tl.tensor,
    target_strides: tl.tuple,
) -> None:
    """Sums float32 terms into each result. If a CTA takes only `each` of them, the parts' results lie in turn."""
    number, blocks = tl.program_id(0).to(config.index_type), tl.cdiv(results.count, config.results)
    part, result = number // blocks, number % blocks * config.results + tl.arange(0, config.results)[None, :]
    offsets = strided_offset(result, results.sizes, results.strides)
    totals = tl.zeros([config.terms, config.results], tl.float32)
    for start in range(part * each, tl.minimum((part + 1) * each, terms.count), config.terms):
        term = start + tl.arange(0, config.terms)[:, None].to(config.index_type)
        pointers = source + (strided_offset(term, terms.sizes, terms.strides) + offsets)
        totals += tl.load(pointers, mask=(term < terms.count) & (result < results.count), other=0.0)
    total = narrow(tl.sum(totals, 0, keep_dims=True), target.dtype.element_ty)
    pointers = target + (part * results.count + strided_offset(result, results.sizes, target_strides))
    tl.store(pointers, total, mask=result < results.count)
