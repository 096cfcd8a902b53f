"""Rows that a mod makes and a kernel stores: in a pass apart from the attention, or into a decode step's caches."""

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, Operands, matrix_at, store_rows
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, unflatten
from inductor_ext.lowerings.device_code.floats import widen


@triton.jit
def row_pass(config: tl.constexpr, problem: DeviceProblem, length: tl.tensor) -> None:
    """`config.stores` gives the pointers, the values and the mask of each store for one tile of rows."""
    tiles = tl.cdiv(length, config.block)
    matrix, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    b = unflatten(origin(problem.batch), matrix, problem.batch, config.axes)
    rows = tile * config.block + tl.arange(0, config.block)[:, None]
    stores = config.stores(b, tile, rows, rows < length, problem.aux)
    for n in tl.static_range(len(stores)):
        tl.store(stores[n][0], stores[n][1], mask=stores[n][2])


@triton.jit
def check_indices(head: tl.constexpr, aux: tl.tuple, b: tl.tuple, rows: tl.tensor, ok: tl.tensor) -> None:
    """Those that a mod looks up for these rows. Not in a loop over tiles, which Triton would then not pipeline."""
    if head.mod is not None:
        if head.in_range is not None:
            in_range = head.in_range(rows, ok, head.hoist(b, aux))
            assert tl.min(in_range.to(tl.int32)) > 0, "index out of bounds in a lookup beside attention"


@triton.jit
def check_key_indices(config: tl.constexpr, operands: Operands, b: tl.tuple, begin: tl.tensor, end: tl.tensor) -> None:
    if config.k.mod is not None or config.v.mod is not None:
        for start in range(begin, end, 1024):
            j = start + tl.arange(0, 1024)[:, None]
            check_indices(config.k, operands.k, b, j, j < end)
            check_indices(config.v, operands.v, b, j, j < end)


@triton.jit
def check_keys(config: tl.constexpr, problem: DeviceProblem, operands: Operands) -> None:
    """For keys and values whose mods are applied apart."""
    b = unflatten(origin(problem.batch), tl.program_id(0), problem.batch, config.axes)
    check_key_indices(config, operands, b, 0, problem.seqlen_k)


@triton.jit
def _write(
    write: tl.constexpr, problem: DeviceProblem, cache: Matrices, head: tl.constexpr, b: tl.tuple, aux: tl.tuple
) -> None:
    i = tl.arange(0, write.rows)[:, None]
    ok, closure = i < problem.seqlen_q, write.hoist(b, aux)
    j = tl.where(ok, write.position(i, ok, closure), 0)
    is_inside = (j >= 0) & (j < problem.seqlen_k)
    tile = [widen(chunk) for chunk in write.mod(i, i, ok, closure)]
    store_rows(matrix_at(cache, b), head, j, tile, ok & is_inside)
    assert tl.min(is_inside.to(tl.int32)) > 0, "index out of bounds: a new key or value lies outside its cache"
    check_indices(write, aux, b, i, ok)


@triton.jit
def write_new_rows(
    config: tl.constexpr, problem: DeviceProblem, operands: Operands, b: tl.tuple, new_rows: tl.tuple
) -> None:
    """Each CTA writes all those of its own matrices before it reads any, so it need not wait for another."""
    if config.new_key is not None:
        _write(config.new_key, problem, operands.k, config.k, b, new_rows[0])
    if config.new_value is not None:
        _write(config.new_value, problem, operands.v, config.v, b, new_rows[1])
    tl.debug_barrier()


@triton.jit
def write_caches(config: tl.constexpr, problem: DeviceProblem, operands: Operands, new_rows: tl.tuple) -> None:
    b = unflatten(origin(problem.batch), tl.program_id(0), problem.batch, config.axes)
    write_new_rows(config, problem, operands, b, new_rows)
