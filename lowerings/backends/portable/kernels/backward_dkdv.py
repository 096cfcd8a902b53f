"""The backward kernels whose CTAs own a tile of keys: dK, dV, and the gradients of aux tensors for each key.

Their tiles are transposed. A CTA sums over its split of the group of batch positions that share its keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import (
    GROUP,
    Statistics,
    add_row_sums,
    any_flagged,
    flags_of,
    load_row_stats,
    tile_gradients,
)
from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Matrix,
    Operands,
    accumulate,
    as_factor,
    dot_rows,
    load_rows,
    load_sums,
    load_tile,
    matrix_at,
    scaled,
    scores,
    store_rows,
    zero_if_finite,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Runs, live_tiles, over_live_tiles, own_run, own_tile
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.scheduling import Order


class Gradients(NamedTuple):
    """The first batch axis of `dk` and `dv` is the split."""

    dk: Matrices
    dv: Matrices
    aux: tl.tuple


class _Sums(NamedTuple):
    dk: tl.tuple
    dv: tl.tuple
    aux: tl.tuple


@triton.jit
def _step(
    sums: _Sums,
    config: tl.constexpr,
    mods: tl.constexpr,
    problem: DeviceProblem,
    i0: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    queries: Matrix,
    upstream: Matrix,
    stats: Statistics,
    bi: tl.tensor,
    closure: tl.tuple,
    takes_all: tl.tensor = None,
) -> _Sums:
    i, length = i0 + tl.arange(0, mods.size)[None, :], problem.seqlen_q if mods.checks_bounds else None
    ok = i < problem.seqlen_q if mods.checks_bounds else None
    q = as_factor(load_tile(queries, config.q, i0, mods.size, length), config.q)
    do = as_factor(load_tile(upstream, config.v, i0, mods.size, length), config.v)
    rows = load_row_stats(config, mods, problem, stats, bi, i, ok, takes_all)
    s, dp = scores(mods, k, q, mirrored=True), dot_rows(v, do, mirrored=True)
    _, weights, ds, aux_grads = tile_gradients(config, mods, s, dp, rows, (i0, i), closure, ok)
    dv = accumulate(sums.dv, weights, do, config.v) if config.has_dv else sums.dv
    dk = accumulate(sums.dk, ds, q, config.k) if config.has_dk else sums.dk
    return _Sums(dk, dv, add_row_sums(sums.aux, aux_grads))


@triton.jit
def _hard_range(problem: DeviceProblem, stats: Statistics, bi: tl.tensor) -> tl.tuple:
    """A range of rows that holds all the hard ones of a batch position. It ends at 0 if there is none."""
    flags, start, end = flags_of(problem, stats, bi), problem.seqlen_q, problem.seqlen_q * 0
    for first in range(0, tl.cdiv(problem.seqlen_q, GROUP), 256):
        groups = first + tl.arange(0, 256)
        is_flagged = tl.load(flags + groups, mask=groups * GROUP < problem.seqlen_q, other=0.0) > 0
        found = tl.max(tl.where(is_flagged, groups * GROUP + GROUP, 0))
        if found > 0:
            start, end = tl.minimum(start, tl.min(tl.where(is_flagged, groups * GROUP, problem.seqlen_q))), found
    return start, end


@triton.jit
def _add_member(
    dk: tl.tuple,
    dv: tl.tuple,
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    stats: Statistics,
    aux_grads: tl.tuple,
    b: tl.tuple,
    j0: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    takes_all: tl.tensor,
) -> tl.tuple:
    """The part of one batch position. A fix-up has no fast path, and adds to the aux tensors' gradients."""
    careful: tl.constexpr = config.careful
    bi, j = flatten(b, problem.batch), j0 + tl.arange(0, config.block)[:, None]
    closure = config.hoist(b, (bi, j0, j), problem.aux)
    fixed = k, v, matrix_at(operands.q, b), matrix_at(operands.do, b), stats, bi, closure
    sums = _Sums(dk, dv, (tl.zeros([config.block, 1], tl.float32),) * len(aux_grads))
    hard_start, hard_end = _hard_range(problem, stats, bi)
    if takes_all is not None:
        hard_start, hard_end = tl.where(takes_all, 0, hard_start), tl.where(takes_all, problem.seqlen_q, hard_end)
    if config.full is not None:
        live = live_tiles(problem, b, j0, tl.minimum(j0 + config.block, problem.seqlen_k), config.full.size, True)
        sums = over_live_tiles(_step, sums, config, problem, live, 0, live.num_live, fixed)
    for n in tl.range(hard_start // careful.size, tl.cdiv(hard_end, careful.size), num_stages=careful.stages):
        i0 = n * careful.size
        sums = _step(sums, config, careful, problem, i0, *fixed, takes_all)
    for slot in tl.static_range(len(aux_grads)):
        pointers, ok = aux_grads[slot] + bi.to(tl.int64) * problem.seqlen_k + j, j < problem.seqlen_k
        total = sums.aux[slot] + tl.load(pointers, mask=ok) if config.full is None else sums.aux[slot]
        tl.store(pointers, total, mask=ok)
    return sums.dk, sums.dv


@triton.jit
def _sum_members(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    stats: Statistics,
    gradients: Gradients,
    b: tl.tuple,
    j0: tl.tensor,
    split: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    takes_all: tl.tensor = None,
) -> None:
    """Stores the gradients' sums over the members in `[first, end)`. A fix-up adds them, unless it `takes_all` rows."""
    j = j0 + tl.arange(0, config.block)[:, None]
    ok = j < problem.seqlen_k
    k = as_factor(load_rows(matrix_at(operands.k, b), config.k, j, ok), config.k)
    v = as_factor(load_rows(matrix_at(operands.v, b), config.v, j, ok), config.v)
    dk, dv = zeros(config.block, config.k), zeros(config.block, config.v)
    if len(config.shared_axes) == 0:
        dk, dv = _add_member(dk, dv, config, problem, operands, stats, gradients.aux, b, j0, k, v, takes_all)
    else:
        for offset in range(0, end - first):
            member = unflatten(b, first + offset, problem.batch, config.shared_axes)
            dk, dv = _add_member(dk, dv, config, problem, operands, stats, gradients.aux, member, j0, k, v, takes_all)
    adds = None
    if config.full is None:
        adds = ok if takes_all is None else ok & (takes_all == 0)
    if config.has_dk:
        store_rows(matrix_at(gradients.dk, (split,) + b), config.k, j, scaled(dk, config.score_scale), ok, adds)
    if config.has_dv:
        store_rows(matrix_at(gradients.dv, (split,) + b), config.v, j, scaled(dv, config.keep_scale), ok, adds)


@triton.jit
def _own_keys(config: tl.constexpr, problem: DeviceProblem, number: tl.tensor, order: Order) -> tl.tuple:
    """The group's first batch position, and the tile's first key."""
    matrix, tile = own_tile(number, tl.cdiv(problem.seqlen_k, config.block), order, False)
    return unflatten(origin(problem.batch), matrix, problem.batch, config.axes), tile * config.block


@triton.jit
def backward_dkdv(
    config: tl.constexpr,
    problem: DeviceProblem,
    order: Order,
    operands: Operands,
    stats: Statistics,
    gradients: Gradients,
    members: tl.tensor,
    num_splits: tl.tensor,
) -> None:
    split = tl.program_id(0) % num_splits
    b, j0 = _own_keys(config, problem, tl.program_id(0) // num_splits, order)
    first, end = members * split // num_splits, members * (split + 1) // num_splits
    _sum_members(config, problem, operands, stats, gradients, b, j0, split, first, end)


@triton.jit
def _member_of(config: tl.constexpr, problem: DeviceProblem, b: tl.tuple, member: tl.tensor) -> tl.tensor:
    return flatten(unflatten(b, member, problem.batch, config.shared_axes), problem.batch)


@triton.jit
def _is_spoiled(
    config: tl.constexpr, problem: DeviceProblem, gradients: Gradients, place: tl.tuple, j0: tl.tensor
) -> tl.tensor:
    """Whether a stored tile is not finite, as it is where a hard row's score has overflowed on the fast path."""
    j, found = j0 + tl.arange(0, config.block)[:, None], tl.zeros([config.block, 1], tl.float32)
    if config.has_dk:
        found += zero_if_finite(load_sums(matrix_at(gradients.dk, place), config.k, j, j < problem.seqlen_k))
    if config.has_dv:
        found += zero_if_finite(load_sums(matrix_at(gradients.dv, place), config.v, j, j < problem.seqlen_k))
    return tl.sum(found) != 0


@triton.jit
def backward_dkdv_fixup(
    config: tl.constexpr,
    problem: DeviceProblem,
    runs: Runs,
    operands: Operands,
    stats: Statistics,
    gradients: Gradients,
    members: tl.tensor,
) -> None:
    """Adds the hard rows' part to what another kernel has stored."""
    first, end = own_run(runs)
    if first < end:
        zero = first * 0
        lowest = _member_of(config, problem, _own_keys(config, problem, first, None)[0], zero)
        highest = _member_of(config, problem, _own_keys(config, problem, end - 1, None)[0], members - 1)
        for offset in range(0, tl.where(any_flagged(problem, stats, lowest, highest), end - first, 0)):
            b, j0 = _own_keys(config, problem, first + offset, None)
            hard_ends = zero
            for member in range(0, members):
                hard_ends |= _hard_range(problem, stats, _member_of(config, problem, b, zero + member))[1]
            if hard_ends != 0:
                takes_all = _is_spoiled(config, problem, gradients, (zero,) + b, j0) if config.mends_overflow else None
                _sum_members(config, problem, operands, stats, gradients, b, j0, zero, zero, members, takes_all)
