"""A call as a planner sees it: types, symbolic shapes and strides, and the integers that kernels may name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from inductor_ext.ir import Expr
from inductor_ext.ir.expr.simplify import on_both_axes
from inductor_ext.ir.index import BLOCK, INT32_POSITIONS
from inductor_ext.lowerings.analysis.score import plain_axis
from inductor_ext.lowerings.call import Call, aux_name
from inductor_ext.lowerings.device import Device
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, Scalar
from inductor_ext.lowerings.sizes import Conditions, Int, Size, allows, hint, is_multiple, product


def contiguous_strides(shape: Sequence[Int]) -> tuple[Int, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class TensorMeta:
    dtype: torch.dtype
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]  # 0 along a dimension of size 1
    aligned: bool = True

    @classmethod
    def contiguous(cls, shape: Sequence[Int], dtype: torch.dtype = torch.float32) -> TensorMeta:
        strides = (0 if size == 1 else stride for size, stride in zip(shape, contiguous_strides(shape), strict=True))
        return cls(dtype, tuple(shape), tuple(strides))

    @property
    def numel(self) -> Int:
        return product(self.shape)

    @property
    def nbytes(self) -> Int:
        return self.numel * self.dtype.itemsize

    def reach(self, dims: slice = slice(None)) -> Int:
        """A bound on the offsets along these dimensions."""
        return sum(size * stride for size, stride in zip(self.shape[dims], self.strides[dims], strict=True))


@dataclass(frozen=True)
class Integer:
    """An integer that a kernel may name, and how far a kernel is specialised on it. By default not at all."""

    value: Int
    long: bool = False  # int64, whatever its size
    aligns: bool = False  # a multiple of 8 gets a kernel of its own, whose loads can be vectors
    unit: bool = False  # 1 is compiled in

    def scalar(self, name: str) -> Scalar:
        if self.unit and allows(self.value, lambda value: value == 1):
            return Scalar(name, 1, "constexpr")
        is_long = self.long or not allows(abs(self.value), lambda value: value < 2**31)
        divisor = 8 if self.aligns and is_multiple(self.value, 8) else 1
        return Scalar(name, self.value, "i64" if is_long else "i32", divisor)


def long_stride(value: Int) -> Integer:
    """The distance between whole matrices or planes."""
    return Integer(value, long=True, aligns=True)


def matrix_strides(name: str, tensor: TensorMeta) -> dict[str, Integer]:
    """Of `[*batch, length, head size]`, whose last stride is nearly always 1."""
    last = len(tensor.strides) - 1
    return {
        f"{name}_s{dim}": Integer(stride, aligns=True, unit=dim == last) for dim, stride in enumerate(tensor.strides)
    }


def aux_strides(name: str, tensor: TensorMeta) -> dict[str, Integer]:
    return {f"{name}_s{dim}": Integer(stride, aligns=True, unit=True) for dim, stride in enumerate(tensor.strides)}


def bucket(*sizes: int) -> tuple[int, ...]:
    """Sizes up to the same power of two share a plan, its tuning and its checks."""
    return tuple((size - 1).bit_length() for size in sizes)


class Shapes:
    """`loads` are the expressions that read the aux tensors, by slot. Planning records its `conditions` here."""

    def __init__(self, call: Call, device: Device, loads: Mapping[int, Expr]) -> None:
        self.device, self._call, self._loads = device, call, loads
        self.is_general, self.conditions = call.is_general, Conditions(takes_shortcuts=not call.is_general)
        self.seqlen_q, self.seqlen_k = self.size("NQ"), self.size("NK")
        self.lengths = self.seqlen_q, self.seqlen_k
        self.batch = tuple(self.size(f"B{axis}") for axis in range(len(call.batch)))
        self.params = tuple(self.size(f"p{number}") for number in range(len(call.params)))
        self.batch_heads = product(self.batch)
        self.is_empty = 0 in (*self.batch, self.seqlen_q, self.seqlen_k)
        self.bucket = self._within_bucket(self.batch_heads, self.seqlen_q, self.seqlen_k)
        self.tensors = {name: self._tensor(name) for name in call.views}
        self.workspace: dict[str, Buffer] = {}  # buffers that any kernel may name
        self.int64_index = False  # whether some offset or position needs more than 32 bits
        self.integers = {"NQ": Integer(self.seqlen_q), "NK": Integer(self.seqlen_k)}
        self.integers.update({f"B{axis}": Integer(size) for axis, size in enumerate(self.batch)})
        for slot, load in loads.items():
            self._add_aux(aux_name(slot), load)

    def size(self, name: str) -> Size:
        return Size(name, self._call.values[name], self.conditions)

    def _within_bucket(self, *sizes: Int) -> tuple[int, ...]:
        """Choices that go by hints are good only for sizes near them. Far above, they would take too much memory."""
        found = bucket(*map(hint, sizes))
        for size, bits in () if self.is_empty else zip(sizes, found, strict=True):
            self.conditions.limits[f"{size} <= {2 * 2**bits}"] = None
            with self.conditions.for_speed():
                self.conditions.add(f"{2**bits // 2} < {size} <= {2**bits}")
        return found

    def _tensor(self, name: str) -> TensorMeta:
        view = self._call.views[name]
        shape, strides = (tuple(self.size(f"{name}_{kind}{dim}") for dim in range(len(view.shape))) for kind in "ns")
        return TensorMeta(view.dtype, shape, strides, view.aligned and not self.is_general)

    def _add_aux(self, name: str, load: Expr) -> None:
        tensor = self.tensors[name]
        self.integers.update(aux_strides(name, tensor))
        for dim, (size, index) in enumerate(zip(tensor.shape, load.args, strict=True)):
            self.integers[f"{name}_n{dim}"] = Integer(size)
            # Kernels check no bounds along a plain position.
            if (axis := plain_axis(index)) and not self.is_empty:
                self.conditions.add(f"({size} >= {self.extents[axis]} or {size} == 1)")
                if (last := hint(self.extents[axis]) - 1) >= hint(size) != 1:
                    raise IndexError(f"index {last} is out of bounds for dimension {dim} with size {hint(size)}")

    def side_integers(self) -> dict[str, Integer]:
        """For a kernel beside the main ones, in which only a tile of pairs is worth a build for its alignment."""
        if any(map(on_both_axes, self._loads.values())):
            return {"NK": Integer(self.seqlen_k, aligns=True)}
        strides = (
            pair for slot in self._loads for pair in aux_strides(aux_name(slot), self.tensors[aux_name(slot)]).items()
        )
        return {"NK": Integer(self.seqlen_k), **{name: replace(stride, aligns=False) for name, stride in strides}}

    @property
    def extents(self) -> dict[str, Int]:
        """By the name of each position."""
        return {**{f"b{axis}": size for axis, size in enumerate(self.batch)}, "i": self.seqlen_q, "j": self.seqlen_k}

    def choose_index_type(self, reaches: Sequence[Int]) -> None:
        """Given a bound on each kind of offset that kernels work out in the index type."""
        positions = (*map(abs, self.params), self.seqlen_q, self.seqlen_k, *self.batch)
        is_far = self.is_general or any(each >= 2**31 for each in reaches)
        self.int64_index = is_far or any(each >= INT32_POSITIONS - BLOCK for each in positions)
        self.integers.update({f"p{n}": Integer(value, long=self.int64_index) for n, value in enumerate(self.params)})

    def finish(self, plan: LaunchPlan) -> LaunchPlan:
        """The plan, with all that planning has relied on."""
        needed, limits, preferred = self.conditions.preconditions, self.conditions.limits, self.conditions.preferences
        preferences = tuple(each for each in preferred if each not in needed)
        return replace(plan, preconditions=tuple(needed), limits=tuple(limits), preferences=preferences)
