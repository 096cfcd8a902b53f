"""The node of Inductor's IR that runs one pass of a site from the Python wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext.ir.digest import digest


def _defined_once(spec: str) -> str:
    """The name of a constant at the top of the generated module, which holds the spec."""
    wrapper, name = V.graph.wrapper_code, f"site_{digest(spec.encode())}"
    while (parent := getattr(wrapper, "parent_wrapper", None)) is not None:  # of a subgraph or a partition
        wrapper = parent
    defined = vars(wrapper).setdefault("inductor_ext_specs", set())
    if name not in defined:
        defined.add(name)
        wrapper.header.writelines(["import sys", f"{name} = sys.intern({spec!r})"])
    return name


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
        return [_defined_once(self.spec), *super().codegen_args()[1:], f"[{buffers}]"]

    def codegen(self, wrapper: Any) -> None:
        for output in self.results:
            wrapper.codegen_allocation(output)
        super().codegen(wrapper)
