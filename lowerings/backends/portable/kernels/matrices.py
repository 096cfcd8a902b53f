"""Loads, stores and products of tiles.

A `head` is `config.q`, `config.k` or `config.v`. Triton's shapes are powers of two, so a tile is a tuple of chunks of
columns, such as 512 and 64. A factor is a tile whose chunks are each cut into parts for the tensor cores.
"""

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
def operand_at(operand: Matrices, head: tl.constexpr, b: tl.tuple) -> Matrix:
    """An operand with a mod is given as that mod's arguments, and its matrix is the mod's closure."""
    return matrix_at(operand, b) if head.mod is None else head.hoist(b, operand)


@triton.jit
def dense(base: tl.tensor, row_stride: tl.tensor) -> Matrix:
    """A contiguous tensor, with the rows of all batch positions one after another."""
    return Matrix(base, row_stride, 1)


@triton.jit
def columns(head: tl.constexpr, chunk: tl.constexpr) -> tl.tensor:
    return tl.arange(head.starts[chunk], head.starts[chunk] + head.chunks[chunk])[None, :]


@triton.jit
def _offsets(matrix: Matrix, head: tl.constexpr, chunk: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    return rows * matrix.row_stride + columns(head, chunk) * matrix.column_stride


@triton.jit
def _within(head: tl.constexpr, chunk: tl.constexpr, ok: tl.tensor) -> tl.tensor:
    """`ok`, and that the column is not padding."""
    return ok & (columns(head, chunk) < head.size) if head.starts[chunk] + head.chunks[chunk] > head.size else ok


@triton.jit
def _load(matrix: Matrix, head: tl.constexpr, rows: tl.tensor, ok: tl.tensor) -> tl.tuple:
    tile = ()
    for chunk in tl.static_range(len(head.chunks)):
        pointers = matrix.base + _offsets(matrix, head, chunk, rows)
        if ok is not None:
            tile += (tl.load(pointers, mask=_within(head, chunk, ok), other=0.0),)
        elif head.starts[chunk] + head.chunks[chunk] > head.size:
            tile += (tl.load(pointers, mask=columns(head, chunk) < head.size, other=0.0),)
        else:
            tile += (tl.load(pointers),)
    return tile


@triton.jit
def _held(tile: tl.tuple, head: tl.constexpr) -> tl.tuple:
    return [widen(chunk) for chunk in tile] if INTERPRETED or head.dtype == tl.float32 else tile


@triton.jit
def load_rows(matrix: Matrix, head: tl.constexpr, rows: tl.tensor, ok: tl.tensor) -> tl.tuple:
    """In the type that products take, with zeros where `ok` fails."""
    return _held(_load(matrix, head, rows, ok) if head.mod is None else head.mod(rows, rows, ok, matrix), head)


@triton.jit
def load_tile(matrix: Matrix, head: tl.constexpr, start: tl.tensor, size: tl.constexpr, length: tl.tensor) -> tl.tuple:
    """Likewise for `size` rows from `start`, which are checked against `length` unless it is None."""
    rows = tl.arange(0, size)[:, None]
    if head.mod is None:
        first = Matrix(matrix.base + start * matrix.row_stride, matrix.row_stride, matrix.column_stride)
        return _held(_load(first, head, rows, None if length is None else rows < length - start), head)
    else:
        return _held(
            head.mod(start + rows, start, rows >= 0 if length is None else rows < length - start, matrix), head
        )


@triton.jit
def load_seen(matrix: Matrix, head: tl.constexpr, j0: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The tile of keys or values at `j0`, with zeros for the keys that count in no row."""
    is_seen = tl.max(counts.to(tl.int32), 0)[:, None] != 0
    return load_rows(matrix, head, j0 + tl.arange(0, counts.shape[1])[:, None], is_seen)


@triton.jit
def load_sums(matrix: Matrix, head: tl.constexpr, rows: tl.tensor, ok: tl.tensor) -> tl.tuple:
    """What a kernel has stored, as float32."""
    return [widen(chunk) for chunk in _load(matrix, head, rows, ok)]


@triton.jit
def store_rows(
    matrix: Matrix, head: tl.constexpr, rows: tl.tensor, tile: tl.tuple, ok: tl.tensor, adds: tl.tensor = None
) -> None:
    """Rounds a float32 tile into the matrix. In the rows where it `adds`, that is its sum with what is there."""
    if adds is not None:
        tile = added(tile, load_sums(matrix, head, rows, adds))
    for chunk in tl.static_range(len(tile)):
        rounded = narrow(tile[chunk], matrix.base.dtype.element_ty)
        tl.store(matrix.base + _offsets(matrix, head, chunk, rows), rounded, mask=_within(head, chunk, ok))


@triton.jit
def zeros(rows: tl.constexpr, head: tl.constexpr) -> tl.tuple:
    tile = ()
    for chunk in tl.static_range(len(head.chunks)):
        tile += (tl.zeros([rows, head.chunks[chunk]], tl.float32),)
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in tile]


@triton.jit
def added(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    tile = ()
    for chunk in tl.static_range(len(a)):
        tile += (a[chunk] + b[chunk],)
    return tile


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """For each row, the sum of its products in float32."""
    total = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1, keep_dims=True)
    for chunk in tl.static_range(1, len(a)):
        total += tl.sum(a[chunk].to(tl.float32) * b[chunk].to(tl.float32), 1, keep_dims=True)
    return total


@triton.jit
def zero_if_finite(tile: tl.tuple) -> tl.tensor:
    """For each row: 0 if all its elements are finite, and else NaN."""
    return row_products(tile, [tl.zeros_like(chunk) for chunk in tile])


@triton.jit
def _parts(x: tl.tensor, head: tl.constexpr) -> tl.tuple:
    """That add up to a chunk: itself, or bfloat16 parts of a float32 one."""
    if head.parts == 2:
        return tl.inline_asm_elementwise(_IN_TWO, "=r,=r,f,f", [x], (tl.bfloat16, tl.bfloat16), True, 2)
    elif head.parts == 3:
        return tl.inline_asm_elementwise(_IN_THREE, "=r,=r,=r,f,f", [x], (tl.bfloat16,) * 3, True, 2)
    else:
        return (x,)


@triton.jit
def as_factor(tile: tl.tuple, head: tl.constexpr) -> tl.tuple:
    return [_parts(chunk, head) for chunk in tile]


@triton.jit
def load_factor(matrices: Matrices, head: tl.constexpr, b: tl.tuple, rows: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Any rows of one matrix, with zeros for those from `length` on."""
    return as_factor(load_rows(matrix_at(matrices, b), head, rows, rows < length), head)


@triton.jit
def rounded_factor(tile: tl.tuple, head: tl.constexpr) -> tl.tuple:
    """Of a tile of any type."""
    return as_factor(_held([narrow(chunk.to(tl.float32), head.dtype) for chunk in tile], head), head)


@triton.jit
def _product(a: tl.tuple, b: tl.tuple, transposes: tl.constexpr, mirrored: tl.constexpr) -> tl.tensor:
    """Small terms come first. `mirrored` keeps their order, and so every bit, when the factors swap places."""
    total = None
    for order in tl.static_range(len(a[0]) - 1, -1, -1):
        for n in tl.static_range(order + 1):
            for chunk in tl.static_range(len(a)):
                right = b[chunk][n if mirrored else order - n]
                total = tl.dot(a[chunk][order - n if mirrored else n], tl.trans(right) if transposes else right, total)
    return total


@triton.jit
def dot_rows(a: tl.tuple, b: tl.tuple, mirrored: tl.constexpr = False) -> tl.tensor:
    """`a @ b.T`, of two factors."""
    if INTERPRETED:  # BLAS sums in an order that depends on the shapes, and huge logits must repeat exactly
        total = tl.dot(a[0][0].to(tl.float64), tl.trans(b[0][0]).to(tl.float64))
        for chunk in tl.static_range(1, len(a)):
            total += tl.dot(a[chunk][0].to(tl.float64), tl.trans(b[chunk][0]).to(tl.float64))
        return total.to(tl.float32)
    else:
        return _product(a, b, True, mirrored)


@triton.jit
def _shrunk(parts: tl.tuple, factor: tl.constexpr) -> tl.tuple:
    """In float32, since Triton keeps only six decimal places of a bfloat16 constant."""
    return [(part.to(tl.float32) * factor).to(part.dtype) for part in parts]


@triton.jit
def scores(mods: tl.constexpr, a: tl.tuple, b: tl.tuple, mirrored: tl.constexpr = False) -> tl.tensor:
    """`dot_rows`, as the `score_mod` of these mods takes it. `a` should be the factor that a loop holds."""
    left = a
    if mods.kind == "careful" and mods.shrink != 1:
        left = [_shrunk(parts, mods.shrink) for parts in a]
    return dot_rows(left, b, mirrored)


@triton.jit
def accumulate(total: tl.tuple, a: tl.tensor, b: tl.tuple, head: tl.constexpr) -> tl.tuple:
    """`total + a @ b`, of numbers that are rounded for the product, and a factor."""
    left, tile = _parts(a, head) if head.parts > 1 else narrow(a, head.dtype), ()
    for chunk in tl.static_range(len(total)):
        if head.parts > 1:  # tensor cores truncate as they add, which a long sum would show
            tile += (total[chunk] + _product((left,), (b[chunk],), False, False),)
        elif INTERPRETED:
            tile += (tl.dot(widen(left), b[chunk][0], total[chunk], input_precision="ieee"),)
        else:
            tile += (tl.dot(left, b[chunk][0], total[chunk]),)
    return tile
