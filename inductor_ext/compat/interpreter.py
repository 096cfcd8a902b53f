"""Running kernels in Triton's interpreter. All use of its private parts is here."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

_lock = threading.Lock()  # the interpreter patches Triton's language while it runs


def tensor_at(address: int, dtype: torch.dtype) -> torch.Tensor:
    """One element of host memory, which the interpreter takes for a pointer."""
    if not address:  # of a tensor without elements
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


@contextmanager
def session() -> Iterator[None]:
    """For the length of one launch."""
    import numpy as np
    from triton.language import int1
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with _lock, np.errstate(all="ignore"):
        options, patch = builder.options, interpreter._patch_lang_tensor

        def patch_index_too(tensor: Any, scope: Any) -> None:
            # Triton 3.6 turns loop bounds into ints in a way that numpy 2.4 refuses.
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        def splat(shape: Any, scalar: Any) -> Any:
            # A comparison of scalars keeps its operands' type, which masks and `&` then refuse.
            is_truth = scalar.data.dtype == np.bool_
            return type(builder).create_splat(builder, shape, replace(scalar, dtype=int1) if is_truth else scalar)

        builder.create_splat = splat
        # The overflow checks take a third of the time, and report nothing outside debug mode.
        builder.options, interpreter._patch_lang_tensor = replace(options, sanitize_overflow=False), patch_index_too
        try:
            yield
        finally:
            builder.options, interpreter._patch_lang_tensor = options, patch
            del builder.create_splat
