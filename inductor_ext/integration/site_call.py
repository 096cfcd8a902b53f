"""The node of Inductor's IR that runs one pass of a site from the Python wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext.ir.digest import digest


def _defined_once(name: str, *lines: str) -> str:
    """The name of a constant that these lines define at the top of the generated module, and so not in each call."""
    wrapper = V.graph.wrapper_code
    while (parent := getattr(wrapper, "parent_wrapper", None)) is not None:  # of a subgraph or a partition
        wrapper = parent
    defined = vars(wrapper).setdefault("inductor_ext_constants", set())
    if name not in defined:
        defined.add(name)
        wrapper.header.writelines(lines)
    return name


def _spec_constant(spec: str) -> str:
    name = f"site_{digest(spec.encode())}"
    return _defined_once(name, "import sys", f"{name} = sys.intern({spec!r})")


def _device_constant(device: torch.device) -> str:
    name = f"device_{device.type}{device.index or 0}"
    return _defined_once(name, f"{name} = torch.{device!r}")


class SiteCall(ir.FallbackKernel):
    """It skips the dispatcher, and hands the site buffers for its results, which Inductor plans and reuses.

    The results still come back from the call, since a site that falls back makes its own.
    """

    spec: str
    results: Sequence[ir.Buffer]

    @classmethod
    def lower(cls, op: Any, spec: str, *arguments: Any) -> Any:
        results: Any = cls.create(op, spec, *arguments)
        outputs = results if isinstance(results, (list, tuple)) else [results]
        call = results if isinstance(results, cls) else outputs[0].inputs[0]  # a newer torch has it be its one result
        call.spec, call.results, call.python_kernel_name = spec, outputs, f"torch.ops.{op}.direct"
        for output in outputs:
            output.should_allocate = lambda: True
            # Fake and real results come from the same layouts, and are aligned whatever the inputs are.
            output.skip_size_stride_alignment_checks = True
            V.graph.unaligned_buffers.discard(output.get_name())
        boxes = [ir.TensorBox.create(output) for output in outputs]
        return boxes if outputs is results else boxes[0]

    def codegen_args(self) -> list[str]:
        names = (output.get_name() for output in self.results)
        buffers = ", ".join("None" if name in V.graph.removed_buffers else name for name in names)
        device = self.results[0].get_device_or_error()
        rest = [_device_constant(device) if text == repr(device) else text for text in super().codegen_args()[1:]]
        return [_spec_constant(self.spec), *rest, f"[{buffers}]"]

    def codegen(self, wrapper: Any) -> None:
        for output in self.results:
            wrapper.codegen_allocation(output)
        super().codegen(wrapper)
