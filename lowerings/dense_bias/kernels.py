"""The kernels that fill a dense bias, and that take its gradient back. A CTA owns one tile."""

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, matrix_at
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, unflatten
from inductor_ext.lowerings.device_code.floats import narrow, widen


@triton.jit
def _own_tile(config: tl.constexpr, problem: DeviceProblem, dense: Matrices) -> tl.tuple:
    """Its pointers, which of them are real, and its closure."""
    key_tiles, query_tiles = tl.cdiv(problem.seqlen_k, config.keys), tl.cdiv(problem.seqlen_q, config.queries)
    j0, number = tl.program_id(0) % key_tiles * config.keys, tl.program_id(0) // key_tiles
    i0 = number % query_tiles * config.queries
    b = unflatten(origin(problem.batch), number // query_tiles, problem.batch, config.axes)
    i, j = i0 + tl.arange(0, config.queries)[:, None], j0 + tl.arange(0, config.keys)[None, :]
    pointers = matrix_at(dense, b).base + (i * dense.row_stride + j)
    return pointers, (i < problem.seqlen_q) & (j < problem.seqlen_k), config.hoist(b, (i0, i, j0, j), problem.aux)


@triton.jit
def fill(config: tl.constexpr, problem: DeviceProblem, dense: Matrices) -> None:
    pointers, ok, closure = _own_tile(config, problem, dense)
    tl.store(pointers, narrow(config.element(closure), dense.base.dtype.element_ty), mask=ok)


@triton.jit
def take_back(config: tl.constexpr, problem: DeviceProblem, dense: Matrices) -> None:
    """Into the gradient itself, or if it `adds` into zeros of float32."""
    pointers, ok, closure = _own_tile(config, problem, dense)
    gradient = tl.load(pointers, mask=ok)
    targets, is_read = config.destination(closure)
    if config.adds:
        tl.atomic_add(targets, widen(gradient), mask=is_read, sem="relaxed")
    else:
        tl.store(targets, gradient, mask=is_read)
