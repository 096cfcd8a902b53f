"""How Inductor's C++ wrapper calls a site's operator.

In torch 2.11 it has two faults. It pastes a string argument between quotes as it is, and it takes a list of one tensor
for a tensor.
"""

from __future__ import annotations

import base64
import functools
import sys
import zlib
from typing import Any

from torch._inductor import ir

_PACKED = "zlib:"


def _pack(spec: str) -> str:
    """In letters that need no escape. The wrapper copies and hashes the text in each call, so it is also made short."""
    return _PACKED + base64.b64encode(zlib.compress(spec.encode())).decode()


@functools.cache
def _unpack(text: str) -> str:
    return sys.intern(zlib.decompress(base64.b64decode(text.removeprefix(_PACKED))).decode())


def spec_of(text: str) -> str:
    """The spec's JSON, from an operator's first argument."""
    return _unpack(text) if text.startswith(_PACKED) else text


def mend_call(kernel: ir.FallbackKernel, spec: str) -> None:
    arguments, codegen, outputs = kernel.export_extern_kernel_node, kernel.codegen, kernel.outputs
    is_list_of_one = len(outputs) == 1 and str(kernel.op_overload._schema.returns[0].type) == "List[Tensor]"  # type: ignore[union-attr]

    def codegen_call(wrapper: Any) -> None:
        # Newer wrappers call the dispatcher themselves, and know a list.
        if is_list_of_one and not hasattr(wrapper, "generate_fallback_kernel_with_runtime_lookup_boxed"):
            kernel.outputs = [*outputs, None]
        codegen(wrapper)
        kernel.outputs = outputs

    kernel.export_extern_kernel_node = lambda: [_pack(spec), *arguments()[1:]]  # type: ignore[method-assign]
    kernel.codegen = codegen_call  # type: ignore[method-assign]
