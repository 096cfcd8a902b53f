"""The forward's careful path: hard rows over all keys, in base e and with eager's roundings."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import (
    Matrices,
    Operands,
    accumulate,
    added,
    as_factor,
    dense,
    load_rows,
    load_seen,
    load_tile,
    matrix_at,
    operand_at,
    scaled,
    scores,
    store_rows,
    zero_if_finite,
    zeros,
)
from inductor_ext.lowerings.backends.portable.kernels.tiles import Queries
from inductor_ext.lowerings.block_mask.lookup import BLOCK, BLOCKS, NUM_LIVE, record_of, row_list
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.peaks import INFINITY, LOGIT, largest_size, logit_range, raise_peaks
from inductor_ext.lowerings.device_code.softmax import RowOutputs, relative


class Outputs(NamedTuple):
    out: Matrices
    out32: tl.tensor  # the contiguous float32 copy for a backward
    rows: RowOutputs
    aux: tl.tuple = None  # the arguments of the output's mod
    peaks: tl.tensor = None


class _Sums(NamedTuple):
    # In units of a power of two above the total, so that it overflows only where the output does.
    acc: tl.tuple
    unit: tl.tensor
    top: tl.tensor
    total: tl.tensor
    exact_total: tl.tensor
    # If there is a `prob_mod`: each row's sum of what it makes of NaNs, and each column's sum of the values times 0.
    spoiled: tl.tensor
    blanks: tl.tuple


@triton.jit
def store_output(config: tl.constexpr, outputs: Outputs, queries: Queries, out: tl.tuple, ok: tl.tensor) -> None:
    result = out
    if config.output.mod is not None:
        result = config.output.mod(out, queries.i, ok, config.output.hoist(queries.b, outputs.aux))
    store_rows(matrix_at(outputs.out, queries.b), config.v, queries.i, result, ok)
    if outputs.out32 is not None:
        store_rows(dense(outputs.out32, config.v.size), config.v, queries.row, out, ok)


@triton.jit
def _accumulate_seen(acc: tl.tuple, weights: tl.tensor, counts: tl.tensor, v: tl.tuple, head: tl.constexpr) -> tl.tuple:
    """A value that is not finite reaches only the rows in which its key `counts`. A product would spoil them all."""
    size: tl.constexpr = weights.shape[1]
    keys = tl.arange(0, size)
    finite = [tl.where(tl.abs(chunk.to(tl.float32)) < float("inf"), chunk, 0.0).to(chunk.dtype) for chunk in v]
    total = accumulate(acc, weights, as_factor(finite, head), head)
    is_spoiled = zero_if_finite(v) != 0
    for key in range(tl.min(tl.where(is_spoiled, keys[:, None], size)), tl.max(is_spoiled * (keys[:, None] + 1))):
        weight = tl.sum(tl.where(keys[None, :] == key, weights, 0.0), 1, keep_dims=True)
        is_seen = tl.max((counts & (keys[None, :] == key)).to(tl.int32), 1, keep_dims=True) != 0
        terms = ()
        for n in tl.static_range(len(v)):
            rest = tl.where(keys[:, None] == key, v[n].to(tl.float32) - finite[n].to(tl.float32), 0.0)
            terms += (tl.where(is_seen, weight * tl.sum(rest, 0, keep_dims=True), 0.0),)
        total = added(total, terms)
    return total


@triton.jit
def _step(
    sums: _Sums,
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    queries: Queries,
    q: tl.tuple,
    closure: tl.tuple,
    j0: tl.tensor,
) -> _Sums:
    mods: tl.constexpr = config.careful
    j = j0 + tl.arange(0, mods.size)[None, :]
    k = load_tile(operand_at(operands.k, config.k, queries.b), config.k, j0, mods.size, problem.seqlen_k)
    x, closure = mods.score_mod(scores(mods, q, as_factor(k, config.k)), (j0, j), closure)
    x = tl.where(j < problem.seqlen_k, x, float("-inf"))
    if config.reads_masked:
        v = load_tile(operand_at(operands.v, config.v, queries.b), config.v, j0, mods.size, problem.seqlen_k)
    else:
        counts = queries.ok & (j < problem.seqlen_k) & (x != float("-inf"))
        v = load_seen(operand_at(operands.v, config.v, queries.b), config.v, j0, counts)
    top = tl.maximum(sums.top, tl.max(x, 1, keep_dims=True))
    p, rescale = relative(x, top), relative(sums.top, top)
    weights, counted, closure = mods.prob_mod(p, closure)
    total = sums.total * rescale + tl.sum(counted, 1, keep_dims=True)
    exact_total, unit, spoiled, blanks = sums.exact_total, sums.unit, sums.spoiled, sums.blanks
    if config.has_exact_sum:
        exact_total = exact_total * rescale + tl.sum(p, 1, keep_dims=True)
    if config.values_may_overflow:
        bits = (total.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        per_unit = (0x7F000000 - bits).to(tl.float32, bitcast=True)
        rescale *= unit * per_unit
        unit = bits.to(tl.float32, bitcast=True)
        weights *= per_unit
    if config.reads_masked:
        acc = accumulate(scaled(sums.acc, rescale), weights, as_factor(v, config.v), config.v)
    else:
        acc = _accumulate_seen(scaled(sums.acc, rescale), weights, counts, v, config.v)
    if mods.of_nan is not None:
        spoiled += tl.sum(tl.zeros_like(p) + mods.of_nan(closure), 1, keep_dims=True)
        blanks = added(blanks, [tl.sum(chunk.to(tl.float32) * 0.0, 0, keep_dims=True) for chunk in v])
    return _Sums(acc, unit, top, total, exact_total, spoiled, blanks)


@triton.jit
def _sums(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    queries: Queries,
    closure: tl.tuple,
    sink: tl.tensor,
    is_tainted: tl.tensor,
) -> _Sums:
    size: tl.constexpr = config.careful.size
    q = as_factor(load_rows(operand_at(operands.q, config.q, queries.b), config.q, queries.i, queries.ok), config.q)
    zero = tl.zeros([config.block, 1], tl.float32)
    top, total = zero + float("-inf"), zero
    if sink is not None:
        top = zero + sink
        total = tl.where(top == top, 1.0, top)
    blanks = () if config.careful.of_nan is None else zeros(1, config.v)
    sums = _Sums(zeros(config.block, config.v), zero + 1.0, top, total, total, zero, blanks)
    if config.skips_empty_blocks:
        listed = row_list(problem, record_of(problem, queries.b), queries.i0 // BLOCK)
        count = tl.load(listed + NUM_LIVE)
        if is_tainted is not None:
            count = tl.where(is_tainted, tl.cdiv(problem.seqlen_k, BLOCK), count)
        for n in tl.range(0, count * (BLOCK // size), num_stages=config.careful.stages):
            block = tl.load(listed + BLOCKS + n // (BLOCK // size))
            if is_tainted is not None:
                block = tl.where(is_tainted, n // (BLOCK // size), block)
            j0 = block * BLOCK + n % (BLOCK // size) * size
            sums = _step(sums, config, problem, operands, queries, q, closure, j0)
    else:
        for start in tl.range(0, problem.seqlen_k, size, num_stages=config.careful.stages):
            j0 = tl.multiple_of(start, size)
            sums = _step(sums, config, problem, operands, queries, q, closure, j0)
    return sums


@triton.jit
def redo_hard_rows(
    config: tl.constexpr,
    problem: DeviceProblem,
    operands: Operands,
    outputs: Outputs,
    queries: Queries,
    closure: tl.tuple,
    sink: tl.tensor,
    hard: tl.tensor,
    is_tainted: tl.tensor = None,
) -> tl.tensor:
    """Leaves their sums negated, by which the backward knows them. A tainted batch position skips no block.

    Returns whether a row that sees a key has an output that is not finite.
    """
    sums = _sums(config, problem, operands, queries, closure, sink, is_tainted)
    acc, unit, top, total, exact_total, spoiled, blanks = sums
    is_dead = (top == float("-inf")) & (total == total)
    if outputs.rows.lse is not None:
        lse = top + tl.log(exact_total if config.has_exact_sum else total)
        tl.store(outputs.rows.top + queries.row, tl.where(total == total, top, total), mask=hard)
        tl.store(outputs.rows.lse + queries.row, lse, mask=hard)
    total = tl.where(tl.abs(top) == float("inf"), float("nan"), total)
    out = scaled(acc, config.keep_scale * unit / total)
    if config.careful.of_nan is not None:
        chosen = ()
        for n in tl.static_range(len(out)):
            chosen += (tl.where(total == total, out[n], spoiled + blanks[n]),)
        out = chosen
    if config.zero_dead_rows:
        kept = ()
        for n in tl.static_range(len(out)):
            kept += (tl.where(is_dead, acc[n] - acc[n] if config.reads_masked else 0.0, out[n]),)
        out = kept
    store_output(config, outputs, queries, out, hard)
    size = largest_size(out, hard & (is_dead == 0))
    if outputs.peaks is not None:
        logits, depths = logit_range(top, hard & (top > config.floor) & (top < INFINITY))
        raise_peaks(outputs.peaks, LOGIT, (tl.max(logits), tl.max(depths), size))
    if config.zero_dead_rows:
        # With these the backward's fast path gives such a row no weight, and its careful path has nothing to do.
        top, total = tl.where(is_dead, float("inf"), top), tl.where(is_dead, -1.0, total)
    tl.store(outputs.rows.max + queries.row, top, mask=hard)
    if outputs.out32 is not None:
        tl.store(outputs.rows.sum + queries.row, -total, mask=hard)
    return size == INFINITY
