"""C++ that picks one of several plans for a call, and runs it. It builds on `launch.h`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources

import torch

from inductor_ext.compat import triton
from inductor_ext.errors import KernelBuildError
from inductor_ext.ir.digest import digest
from inductor_ext.lowerings.call import ALIGNMENT, Call
from inductor_ext.lowerings.cpp.expressions import printed, variable
from inductor_ext.lowerings.executor import CompiledPlan
from inductor_ext.lowerings.plan import Argument, Launch, Pointer, TensorMap
from inductor_ext.lowerings.sizes import Conditions, Int, Size, product, smallest

_INTEGERS = {"i32": "int32_t", "i64": "int64_t"}
# Each byte within a string literal. An escape has all three digits, since a digit may follow it.
_BYTES = [chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in range(256)]


@dataclass(frozen=True)
class Variant:
    """A plan, and the shape bucket that it was made for."""

    compiled: CompiledPlan
    bucket: tuple[int, ...]


@dataclass(frozen=True)
class SymbolicTensor:
    """Stands for a tensor where a `Call` is made, so that the call's sizes come out as expressions."""

    address: str  # in C++
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[Int, ...]:
        return self.strides

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return 0


@dataclass
class FunctionWriter:
    """A C++ function of tensors and integers, while it is written. Its arguments come in the order of the asking."""

    definitions: dict[str, str] = field(default_factory=dict)  # of what it needs, by name
    _parameters: list[str] = field(default_factory=list)
    _lines: list[str] = field(default_factory=list)

    def integer(self, like: int) -> Size:
        name = f"argument{len(self._parameters)}"
        self._parameters.append(f"int64_t {variable(name)}")
        return Size(name, like, Conditions())

    def tensor(self, like: torch.Tensor) -> SymbolicTensor:
        """The first one says which card to run on."""
        name = f"argument{len(self._parameters)}"
        if not self._lines:
            self._lines.append(f"const Card card({name}_handle);")
        self._parameters.append(f"AtenTensorHandle {name}_handle")
        self._lines.append(f"const Tensor {name}({name}_handle);")

        def read(kind: str, hints: Sequence[int]) -> tuple[Size, ...]:
            sizes = tuple(Size(f"{name}_{kind}{dim}", hint, Conditions()) for dim, hint in enumerate(hints))
            self._lines += (f"const int64_t {printed(size)} = {name}.{kind}[{n}];" for n, size in enumerate(sizes))
            return sizes

        shape, strides = read("sizes", like.shape), read("strides", like.stride())
        return SymbolicTensor(f"{name}.data", shape, strides, like.dtype, like.device)

    def vector(self, name: str, length: Int, dtype: torch.dtype, device: torch.device) -> SymbolicTensor:
        """Memory that lasts until the function returns."""
        self._lines.append(f"const Workspace<1> {name}(card, {{{printed(length * dtype.itemsize)}}});")
        return SymbolicTensor(f"{name}[0]", (length,), (1,), dtype, device)

    def return_if_zero(self, size: Int) -> None:
        self._lines.append(f"if ({printed(size)} == 0) return;")

    def run(
        self, call: Call, tensors: Sequence[SymbolicTensor], variants: Sequence[Variant], general: CompiledPlan
    ) -> None:
        """Runs the nearest variant that is right for the call, or else the general plan."""
        # Of two with one bucket, that with more preconditions takes more shortcuts.
        variants = sorted(variants, key=lambda variant: -len(variant.compiled.plan.preconditions))
        values = call.named(lambda size, stride: stride * smallest(abs(size - 1), 1))
        lines = [f"const int64_t {variable(name)} = {printed(value)};" for name, value in values.items()]
        for name, view in call.views.items():
            offset = printed(view.offset * view.dtype.itemsize)
            lines.append(f"char* const {_address(name)} = {tensors[view.base].address} + {offset};")
        lengths = f"{variable('NQ')}, {variable('NK')}"
        lines.append(f"Nearest nearest({printed(product(call.batch))}, {lengths});")
        for number, variant in enumerate(variants):
            bucket = _list(map(str, variant.bucket))
            is_right = _is_right(variant.compiled, call)
            lines.append(f"if (nearest.is_nearer({bucket}) && {is_right}) nearest.take({number}, {bucket});")
        for number, variant in enumerate(variants):
            lines += _block(f"if (nearest.plan == {number})", self._launches(variant.compiled))
        refusal = f"if (!({_is_right(general, call)})) refuse({lengths});"
        lines += _block("if (nearest.plan < 0)", [refusal, *self._launches(general)])
        self._lines += _block("", lines)

    def _launches(self, compiled: CompiledPlan) -> Iterator[str]:
        buffers, launches = compiled.plan.buffers, [node for node in compiled.plan.nodes if isinstance(node, Launch)]
        if len(launches) < len(compiled.plan.nodes):
            raise KernelBuildError("its plan calls torch's own operations")
        if buffers:
            sizes = _list(printed(product(buffer.shape) * buffer.dtype.itemsize) for buffer in buffers)
            yield f"const Workspace<{len(buffers)}> workspace(card, {sizes});"
            yield from (f"char* const {_address(buffer.name)} = workspace[{n}];" for n, buffer in enumerate(buffers))
        for launch, binary in zip(launches, compiled.binaries, strict=True):
            image = triton.image_of(binary.kernel)
            yield f"{self._kernel(image)}.launch(card, {printed(launch.grid)}, {', '.join(_arguments(launch, image))});"

    def _kernel(self, image: triton.Image) -> str:
        name = f"{image.name}_{digest(image.cubin)}"
        if name not in self.definitions:
            self.definitions[name] = _in_namespace(
                f'alignas(16) const char {name}_cubin[] = "{"".join(map(_BYTES.__getitem__, image.cubin))}";',
                f'Kernel {name}("{image.name}", {name}_cubin, {image.threads}, {image.shared_memory});',
            )
        return name

    def finish(self) -> tuple[str, dict[str, str]]:
        """Its name, and by their names all definitions in order. Functions may share any of them."""
        name = f"attention_{digest(repr((self._parameters, self._lines)).encode())}"
        own = _in_namespace(*_block(f"void {name}({', '.join(self._parameters)})", self._lines))
        header = resources.files(__package__).joinpath("launch.h").read_text()
        return f"inductor_ext::{name}", {"launch.h": header, **self.definitions, name: own}


def _list(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _in_namespace(*lines: str) -> str:
    return "\n".join(["namespace inductor_ext { namespace {", *lines, "} }", ""])


def _address(tensor: str) -> str:
    return f"at_{tensor}"


def _is_right(compiled: CompiledPlan, call: Call) -> str:
    """The plan's preconditions, and the alignments that it was built for. Its limits do not count here."""
    arguments = (each for node in compiled.plan.nodes if isinstance(node, Launch) for each in node.arguments)
    aligned = {x.tensor for x in arguments if isinstance(x, TensorMap) or (isinstance(x, Pointer) and x.aligned)}
    alignments = (f"is_aligned({_address(name)}, {ALIGNMENT})" for name in call.views if name in aligned)
    return " && ".join([*alignments, *map(printed, compiled.plan.preconditions)])


def _integer(value: Int, kind: str) -> str:
    return f"{_INTEGERS[kind]}({printed(value)})"


def _parameters(argument: Argument, encodings: Iterator[triton.Encoding]) -> Iterator[str]:
    """The kernel's parameters that stand for one argument."""
    if isinstance(argument, Pointer):
        yield _address(argument.tensor)
    elif isinstance(argument, TensorMap):
        encoding, rank = next(encodings), len(argument.shape)
        sizes = (_list(map(printed, each)) for each in (encoding.box, argument.shape, argument.strides))
        facts = _address(argument.tensor), encoding.element, argument.dtype.itemsize, encoding.swizzle, *sizes
        yield f"tensor_map<{rank}>({', '.join(map(str, facts))})"
        yield from (_integer(size, "i32") for size in argument.shape)
        yield from (_integer(stride, "i64") for stride in argument.strides)
    elif argument.type != "constexpr":
        yield _integer(argument.value, argument.type)


def _arguments(launch: Launch, image: triton.Image) -> list[str]:
    encodings = iter(image.encodings)
    parameters = [each for argument in launch.arguments for each in _parameters(argument, encodings)]
    return parameters + ["nullptr"] * (len(image.parameters) - len(parameters))  # it uses no scratch memory
