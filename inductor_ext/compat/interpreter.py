"""Running kernels in Triton's interpreter. All use of its private parts is here.

The stock interpreter spends little of its time on arithmetic. It derives each operation's type anew, and patches the
whole language again at each call of a device function. `session` remembers both, and changes no result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

Patches = dict[tuple[Any, str], Any]  # new values, by owner and attribute

_ABSENT = object()
_lock = threading.Lock()  # the interpreter patches Triton's language while it runs


@contextmanager
def session() -> Iterator[None]:
    """For the length of one launch."""
    import numpy as np

    with _lock, np.errstate(all="ignore"), _applied(_patches()):
        yield


@contextmanager
def _applied(patches: Patches) -> Iterator[None]:
    originals = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in patches}
    for (owner, name), value in patches.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for (owner, name), value in originals.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@cache
def _patches() -> Patches:
    language = _language()
    with _applied(language):
        return language | _corrections() | _remembered_types() | _direct_operators() | _shorter_paths()


def _language() -> Patches:
    """The interpreter's own patches of `triton.language`, recorded once. Its later requests for them do nothing."""
    import triton.language as tl
    from triton.runtime import interpreter

    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    return patches | {(interpreter, "_patch_lang"): lambda function: scope}


def _corrections() -> Patches:
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder as builder

    def splat(shape: Any, scalar: Any) -> Any:
        # A comparison of scalars keeps its operands' type, which masks and `&` then refuse.
        is_truth = scalar.data.dtype == np.bool_
        return type(builder).create_splat(builder, shape, replace(scalar, dtype=tl.int1) if is_truth else scalar)

    return {
        (builder, "create_splat"): splat,
        # Triton 3.6 turns loop bounds into ints in a way that numpy 2.4 refuses.
        (tl.tensor, "__index__"): lambda self: int(self.handle.data.item()),
        # The overflow checks take a third of the time, and report nothing outside debug mode.
        (builder, "options"): replace(builder.options, sanitize_overflow=False),
    }


def _remembered_types() -> Patches:
    """Whatever follows from a type alone is worked out once. A type's name tells it from all others."""
    import triton.language as tl
    from triton.runtime import interpreter

    init_block, init_tensor, find_numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[getattr(side, "value", side) for side in shape])
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def numpy_type(type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = find_numpy_type(type)
        return numpy_types[type.name]

    return {
        (tl.block_type, "__init__"): block,
        (tl.tensor, "__init__"): tensor,
        (interpreter, "_get_np_dtype"): numpy_type,
    }


def _direct_operators() -> Patches:
    """Operators go straight to numpy, for the operands that numpy promotes as Triton does."""
    import numpy as np
    import triton.language as tl

    integers = {(left, right) for left in ("int32", "int64") for right in ("int32", "int64", "int")}
    numbers = {*integers, ("fp32", "fp32")}
    bits = {*integers, ("int1", "int1")}
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    orders = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    equalities = {"eq": np.equal, "ne": np.not_equal}
    table: list[tuple[dict[str, Any], set[tuple[str, str]]]] = [
        (arithmetic | orders, numbers),
        (equalities, integers),
        ({"and": np.bitwise_and, "or": np.bitwise_or}, bits),
    ]
    return {
        (tl.tensor, f"__{name}__"): _direct(getattr(tl.tensor, f"__{name}__"), function, operands)
        for functions, operands in table
        for name, function in functions.items()
    }


def _direct(stock: Callable[..., Any], function: Any, operands: set[tuple[str, str]]) -> Callable[..., Any]:
    """`stock` checks the first operands of each pair of types, and gives the type of all later results."""
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    known: dict[tuple[str, str], tuple[Any, Any]] = {}

    def formula(left: Any, right: str) -> Any:
        if left.is_ptr() and right in ("int32", "int64", "int") and function is np.add:
            size = max(1, left.element_ty.primitive_bitwidth // 8)
            return lambda address, offset: address + size * np.atleast_1d(offset).astype(np.uint64)
        return function if (left.name, right) in operands else None

    def operator(left: Any, right: Any, **keywords: Any) -> Any:
        if type(right) is tl.tensor:
            kind, values = right.type.name, right.handle.data
        elif type(right) is int and -(2**31) <= right < 2**31:
            kind, values = "int", right
        else:
            return stock(left, right)
        compute, result_type = known.get((left.type.name, kind), (None, None))
        if compute is not None:
            return tl.tensor(TensorHandle(compute(left.handle.data, values), result_type.scalar), result_type)
        result = stock(left, right)
        if result_type is None:
            known[left.type.name, kind] = formula(left.dtype, kind if kind == "int" else right.dtype.name), result.type
        return result

    return operator


def _shorter_paths() -> Patches:
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import FunctionRewriter, ReduceOps

    stock_reduce = ReduceOps.apply_impl

    def reduce(self: Any, inputs: Any) -> Any:
        # The stock `reduce_or` calls a device function for each element.
        if self.combine_fn is not tl.standard._or_combine:
            return stock_reduce(self, inputs)
        bits = np.bitwise_or.reduce(inputs[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(bits, inputs[0].dtype)

    def position(self: Any) -> tuple[str, int]:
        # For tracebacks: the line after `@triton.jit`. The stock method tokenizes the kernel once more to find it.
        return self.fn.__code__.co_filename, self.fn.__code__.co_firstlineno + 1

    return {(ReduceOps, "apply_impl"): reduce, (FunctionRewriter, "_get_jit_fn_file_line"): position}
