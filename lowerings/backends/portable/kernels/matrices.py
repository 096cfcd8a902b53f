"""Loads, stores and products of tiles. A `head` is `config.qk` or `config.v`."""

from typing import NamedTuple

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.addressing import batch_offset
from inductor_ext.lowerings.device_code.floats import narrow, widen
from inductor_ext.lowerings.device_code.static import INTERPRETED, constant


class Matrices(NamedTuple):
    """A tensor of shape `[*batch, length, head size]`. Offsets within a matrix have the type of its strides."""

    base: tl.tensor
    batch_strides: tl.tuple
    row_stride: tl.tensor
    column_stride: tl.tensor


class Matrix(NamedTuple):
    base: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


class Operands(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    do: Matrices = None


def _split_assembly(count: int) -> str:
    """PTX that cuts two float32 numbers into `count` pairs of bfloat16 ones, each the rounded rest.

    All but the last saturate. So a number near float32's largest stays finite, and an infinity lands in the last part
    alone. That part meets only the other factor's first, which has its sign, and it comes first in the sum.
    """
    steps = [f".reg .b32 x, y, u, w; mov.b32 x, ${count}; mov.b32 y, ${count + 1};"]
    for n in range(count):
        steps.append(f"cvt.rn{'.satfinite' if n < count - 1 else ''}.bf16x2.f32 ${n}, y, x;")
        if n < count - 1:
            steps.append(f"shl.b32 u, ${n}, 16; and.b32 w, ${n}, 0xffff0000; sub.f32 x, x, u; sub.f32 y, y, w;")
    return f"{{ {' '.join(steps)} }}"


_IN_TWO, _IN_THREE = constant(_split_assembly(2)), constant(_split_assembly(3))


@triton.jit
def matrix_at(matrices: Matrices, b: tl.tuple) -> Matrix:
    return Matrix(matrices.base + batch_offset(b, matrices.batch_strides), matrices.row_stride, matrices.column_stride)


@triton.jit
def columns(head: tl.constexpr) -> tl.tensor:
    return tl.arange(0, head.padded)[None, :]


@triton.jit
def within(head: tl.constexpr, ok: tl.tensor) -> tl.tensor:
    """`ok`, and that the column is not padding."""
    return ok & (columns(head) < head.size) if head.size < head.padded else ok


@triton.jit
def _offsets(matrix: Matrix, head: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    return rows * matrix.row_stride + columns(head) * matrix.column_stride


@triton.jit
def _load(pointers: tl.tensor, head: tl.constexpr, ok: tl.tensor) -> tl.tensor:
    if ok is not None:
        tile = tl.load(pointers, mask=within(head, ok), other=0.0)
    elif head.size < head.padded:
        tile = tl.load(pointers, mask=columns(head) < head.size, other=0.0)
    else:
        tile = tl.load(pointers)
    return widen(tile) if INTERPRETED or head.dtype == tl.float32 else tile


@triton.jit
def load_rows(matrix: Matrix, head: tl.constexpr, rows: tl.tensor, ok: tl.tensor) -> tl.tensor:
    """In the type that products take, with zeros where `ok` fails."""
    return _load(matrix.base + _offsets(matrix, head, rows), head, ok)


@triton.jit
def load_tile(matrix: Matrix, head: tl.constexpr, start: tl.tensor, size: tl.constexpr, length: tl.tensor) -> tl.tensor:
    """Likewise for `size` rows from `start`, which are checked against `length` unless it is None."""
    rows = tl.arange(0, size)[:, None]
    pointers = matrix.base + start * matrix.row_stride + _offsets(matrix, head, rows)
    return _load(pointers, head, None if length is None else rows < length - start)


@triton.jit
def load_seen(matrix: Matrix, head: tl.constexpr, j0: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """The tile of keys or values at `j0`, with zeros for the keys that count in no row."""
    is_seen = tl.max(counts.to(tl.int32), 0)[:, None] != 0
    return load_rows(matrix, head, j0 + tl.arange(0, counts.shape[1])[:, None], is_seen)


@triton.jit
def store_rows(
    matrix: Matrix, head: tl.constexpr, rows: tl.tensor, values: tl.tensor, ok: tl.tensor, adds: tl.constexpr = False
) -> None:
    """Rounds float32 values into the matrix, or their sums with what is there."""
    pointers, mask = matrix.base + _offsets(matrix, head, rows), within(head, ok)
    if adds:
        values += widen(tl.load(pointers, mask=mask))
    tl.store(pointers, narrow(values, matrix.base.dtype.element_ty), mask=mask)


@triton.jit
def zero_if_finite(tile: tl.tensor) -> tl.tensor:
    """For each row: 0 if all its elements are finite, and else NaN."""
    return tl.sum(tile * 0.0, 1, keep_dims=True)


@triton.jit
def as_factor(tile: tl.tensor, head: tl.constexpr) -> tl.tuple:
    """The parts that add up to a tile, for the tensor cores: itself, or bfloat16 parts of a float32 one."""
    if head.parts == 2:
        return tl.inline_asm_elementwise(_IN_TWO, "=r,=r,f,f", [tile], (tl.bfloat16, tl.bfloat16), True, 2)
    elif head.parts == 3:
        return tl.inline_asm_elementwise(
            _IN_THREE, "=r,=r,=r,f,f", [tile], (tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2
        )
    else:
        return (tile,)


@triton.jit
def _product(a: tl.tuple, b: tl.tuple, transposes: tl.constexpr, mirrored: tl.constexpr) -> tl.tensor:
    """Small terms come first. `mirrored` keeps their order, and so every bit, when the factors swap places."""
    total = None
    for order in tl.static_range(len(a) - 1, -1, -1):
        for n in tl.static_range(order + 1):
            left, right = a[order - n if mirrored else n], b[n if mirrored else order - n]
            total = tl.dot(left, tl.trans(right) if transposes else right, total)
    return total


@triton.jit
def dot_rows(a: tl.tuple, b: tl.tuple, mirrored: tl.constexpr = False) -> tl.tensor:
    """`a @ b.T`, of two factors."""
    if INTERPRETED:  # BLAS sums in an order that depends on the shapes, and huge logits must repeat exactly
        return tl.dot(a[0].to(tl.float64), tl.trans(b[0]).to(tl.float64)).to(tl.float32)
    else:
        return _product(a, b, True, mirrored)


@triton.jit
def accumulate(total: tl.tensor, a: tl.tensor, b: tl.tuple, head: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, of a tile that is rounded for the product, and a factor."""
    if head.parts > 1:  # tensor cores truncate as they add, which a long sum would show
        return total + _product(as_factor(a, head), b, False, False)
    elif INTERPRETED:
        return tl.dot(widen(narrow(a, head.dtype)), b[0], total, input_precision="ieee")
    else:
        return tl.dot(narrow(a, head.dtype), b[0], total)
