"""How Inductor's C++ wrapper calls a site's operator.

It calls back into Python, with two faults. It pastes a string argument between quotes as it is, and it takes a list
of one tensor for a tensor.
"""

from __future__ import annotations

import base64
import functools
import sys
import zlib
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V


def _pack(spec: str) -> str:
    """In letters that need no escape. The wrapper copies and hashes the text in each call, so it is also made short."""
    return base64.b64encode(zlib.compress(spec.encode())).decode()


@functools.cache
def _unpack(packed: str) -> str:
    return sys.intern(zlib.decompress(base64.b64decode(packed)).decode())


def add_entry(op: Any) -> None:
    """Gives the operator the attribute `from_cpp`, which the wrapper finds by its name."""

    def from_cpp(packed: str, *arguments: Any) -> Any:
        results = op.direct(_unpack(packed), *arguments)
        return results[0] if isinstance(results, list) and len(results) == 1 else results

    from_cpp._schema = op._schema  # type: ignore[attr-defined]
    op.from_cpp = from_cpp


def call_entry(kernel: ir.FallbackKernel, spec: str) -> None:
    """Has the wrapper call `from_cpp`."""
    arguments, codegen = kernel.export_extern_kernel_node, kernel.codegen

    def codegen_call(wrapper: Any) -> None:
        # On a card Inductor may first run a Python wrapper, on made-up tensors. That one goes through the dispatcher.
        kernel.python_kernel_name = f"torch.ops.{kernel.op_overload}" + (".from_cpp" if V.graph.cpp_wrapper else "")
        codegen(wrapper)

    kernel.export_extern_kernel_node = lambda: [_pack(spec), *arguments()[1:]]  # type: ignore[method-assign]
    kernel.codegen = codegen_call  # type: ignore[method-assign]
