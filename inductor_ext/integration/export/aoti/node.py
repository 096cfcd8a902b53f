"""The node of Inductor's IR that calls a site's C++ function, on buffers that Inductor plans and reuses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, register_lowering
from torch._inductor.virtualized import V

from inductor_ext.integration.export import running
from inductor_ext.integration.export.aoti.kernels import CppFunction
from inductor_ext.integration.lowering import laid_out_inputs
from inductor_ext.ir.stored import parse_stored

# Of the package that is being compiled, by name. They are too long to be arguments in a graph.
_functions: ContextVar[dict[str, CppFunction]] = ContextVar("functions")


@contextlib.contextmanager
def defining(functions: Iterable[CppFunction]) -> Iterator[None]:
    token = _functions.set({function.name: function for function in functions})
    try:
        yield
    finally:
        _functions.reset(token)


# The tag keeps it out of the graph of constants, which has no header of its own.
@torch.library.custom_op("inductor_ext::packaged_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def packaged_attention(
    function: str, site: str, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None
) -> list[Tensor]:
    """It runs only where Inductor is told to tune its own kernels on real inputs."""
    return running.forward(site, tensors, sizes, seed)


@packaged_attention.register_fake
def _(function: str, *arguments: Any) -> list[Tensor]:
    return running.fake_forward(*arguments)


class _Launch(ir.ExternKernelOut):
    """Its own buffer is the output. It writes the statistics, if there are any, into the last of its inputs."""

    def __init__(self, function: str, site: str, layout: Any, inputs: list[Any], written: list[Any], sizes: Any):
        super().__init__(layout, [*inputs, *written], [sympy.sympify(size) for size in sizes])
        self._function, self._site, self._read = function, site, len(inputs)
        nowhere = ir.NoneLayout(device=layout.device)
        self.mutation_outputs = [ir.MutationOutput(nowhere, each, self) for each in self.inputs[self._read :]]  # type: ignore[arg-type]

    def codegen(self, wrapper: Any) -> None:
        tensors = [each.codegen_reference() for each in self.inputs]  # type: ignore[union-attr]
        inputs, outputs = tensors[: self._read], [self.codegen_reference(), *tensors[self._read :]]
        sizes = [wrapper.codegen_sizevar(size) for size in self.constant_args]
        if V.graph.cpp_wrapper:
            _define(wrapper, _functions.get()[self._function])
            wrapper.writeline(f"{self._function}({', '.join([*inputs, *outputs, *sizes])});")
            return
        # Without `autotune_at_compile_time`, Inductor first runs the graph from Python.
        seed = inputs.pop() if parse_stored(self._site).attention.dropout else None
        arguments = f"{self._function!r}, {self._site!r}, [{', '.join(inputs)}], [{', '.join(sizes)}], {seed}"
        wrapper.writeline(
            f"torch._foreach_copy_([{', '.join(outputs)}], torch.ops.inductor_ext.packaged_attention({arguments}))"
        )


def _define(wrapper: Any, function: CppFunction) -> None:
    defined = vars(wrapper).setdefault("inductor_ext_definitions", set())
    for name, text in function.definitions.items():
        if name not in defined:
            defined.add(name)
            wrapper.header.writeline(text)


@register_lowering(torch.ops.inductor_ext.packaged_attention.default, type_promotion_kind=None)
def _lower(function: str, site: str, tensors: Sequence[Any], sizes: Sequence[Any], seed: Any) -> list[Any]:
    given = [*laid_out_inputs(tensors, parse_stored(site).binding.inputs), *([] if seed is None else [seed])]
    output, *statistics = V.graph.current_node.meta["val"]
    written = [empty_strided(*_sizes_and_strides(each), dtype=each.dtype, device=each.device) for each in statistics]
    layout = ir.FixedLayout(output.device, output.dtype, *_sizes_and_strides(output))
    launch = _Launch(function, site, layout, [*map(ir.ExternKernel.realize_input, given)], written, sizes)
    return [ir.TensorBox.create(launch), *written]


def _sizes_and_strides(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    return ir.convert_shape_to_inductor(tensor.shape), ir.convert_shape_to_inductor(tensor.stride())
