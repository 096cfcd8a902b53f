"""Compiles and launches rendered kernels. All use of Triton's compiler interface is here."""

from __future__ import annotations

import contextlib
import copy
import math
import re
import textwrap
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch

from inductor_ext.compat import interpreter
from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.negation import compile_safely
from inductor_ext.lowerings.codegen.sass_check import audit
from inductor_ext.lowerings.problem import Card, ceil_div
from inductor_ext.lowerings.steps import Chain, Launch, Run, Scratch, Tensors

T = TypeVar("T")
ELEMENTS = {
    **{torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"},
    **{torch.bool: "u8", torch.uint8: "u8", torch.int8: "i8"},
    **{torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
}
PARAMETER = re.compile(r"(?<![\w.])(?:[A-Z][A-Z0-9_]*(?:_[sn]\d+)?|p\d+)\b")

_compiled: dict[Hashable, Any] = {}
_building: dict[Hashable, threading.Lock] = {}


@dataclass(frozen=True)
class Kernel:
    """A kernel's body. Its parameters are the upper-case names, and `p0`, `p1`..."""

    name: str
    body: str
    warps: int = 4
    stages: int = 1
    registers: int | None = None

    @cached_property
    def parameters(self) -> list[str]:
        return sorted(set(PARAMETER.findall(self.body)))

    @lru_cache(maxsize=1024)  # noqa: B019 (kernels are few and long-lived)
    def text(self, parameters: tuple[str, ...]) -> str:
        names = textwrap.fill(", ".join(parameters), 116, initial_indent="    ", subsequent_indent="    ")
        body = textwrap.indent(self.body, "    ")
        return f"import triton\nimport triton.language as tl\n\n\n@triton.jit\ndef {self.name}(\n{names},\n):\n{body}"


@dataclass(frozen=True)
class Target:
    device: torch.device
    card: Card
    wide: bool
    # Whether to compile apart for key counts that are multiples of 8, which lets loads along the keys be vectors.
    vector_keys: bool = False


def _integer_kind(name: str, value: int, target: Target, unit: str) -> tuple[str, int]:
    """An integer's type and known divisor. Sizes get none, so that builds stay few when shapes change."""
    is_stride = bool(re.search(r"_s\d+$|STRIDE$|^PLANE$", name))
    if is_stride and value == 1 and re.fullmatch(unit, name):
        return "constexpr", 1
    is_long = name.endswith(("STRIDE", "PLANE")) or abs(value) >= 2**31 or (target.wide and name[0] == "p")
    hinted = is_stride or (name == "NK" and target.vector_keys)
    return "i64" if is_long else "i32", 8 if hinted and value % 8 == 0 else 1


def _compile(text: str, kernel: Kernel, kinds: Mapping[str, tuple[str, int]], target: Target) -> Any:
    from triton.compiler import ASTSource

    signature = {name: kind for name, (kind, _) in kinds.items()}
    constants = {name: 1 for name, kind in signature.items() if kind == "constexpr"}
    hints = {(n,): [["tt.divisibility", by]] for n, (_, by) in enumerate(kinds.values()) if by > 1}
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "maxnreg": kernel.registers}
    compiled = compile_safely(
        ASTSource(getattr(source.load(text), kernel.name), signature, constants, hints),
        target.card.capability,
        {**options, "enable_fp_fusion": True},
    )
    if compiled.metadata.shared > target.card.shared_memory:
        needs, has = compiled.metadata.shared, target.card.shared_memory
        raise KernelBuildError(f"{kernel.name} needs {needs} bytes of shared memory; the card has {has}")
    if (getattr(compiled.metadata, "tmem_size", None) or 0) > 512:
        raise KernelBuildError(f"{kernel.name} needs more tensor memory than the card has")
    audit(compiled)
    if target.device.type == "cuda":
        with torch.cuda.device(target.device):
            compiled[1, 1, 1]  # loads the binary
    return compiled


def _compile_once(text: str, kernel: Kernel, kinds: Mapping[str, tuple[str, int]], target: Target) -> Any:
    key = (kernel, tuple(kinds.values()), target.device, target.card)
    with _building.setdefault(key, threading.Lock()):
        if key not in _compiled:
            try:
                _compiled[key] = _compile(text, kernel, kinds, target)
            except Exception as error:
                _compiled[key] = f"{type(error).__name__}: {error}"
    if isinstance(_compiled[key], str):
        raise KernelBuildError(_compiled[key])
    return _compiled[key]


def starter(run: Any, compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A function of (grid, stream, *fixed, *the kernel's arguments) that launches, and `fixed`.

    Where Triton's launcher only passes its arguments on to compiled code, that code is called directly.
    """
    fixed = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
    if run.global_scratch_size or run.profile_scratch_size:
        return run, fixed
    spy, passed, marker = copy.copy(run), list[Any](), object()
    spy.launch = lambda *arguments: passed.extend(arguments)
    spy(1, 1, 1, 0, *fixed, marker)
    return (run.launch, tuple(passed[4:-1])) if passed[-1] is marker else (run, fixed)


class _Compiled(Launch):
    def __init__(self, compiled: Any, programs: int, names: Sequence[str], values: Sequence[int], index: int) -> None:
        self.names, self._programs, self._values, self._index = names, programs, values, index
        self.kernel = compiled
        self._launch, self._fixed = starter(compiled.run, compiled)

    def start(self, addresses: Sequence[int]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        self._launch(self._programs, 1, 1, stream, *self._fixed, *addresses, *self._values)


class _Interpreted(Launch):
    def __init__(self, function: Any, programs: int, types: Mapping[str, torch.dtype], values: Sequence[int]) -> None:
        self.names, self._types, self._values = list(types), list(types.values()), values
        self.kernel, self._programs = function, programs

    def _run(self, tensors: Iterable[torch.Tensor]) -> None:
        with interpreter.session():
            self.kernel[(self._programs,)](*tensors, *self._values)

    def start(self, addresses: Sequence[int]) -> None:
        self._run(map(interpreter.tensor_at, addresses, self._types))

    def __call__(self, tensors: Tensors) -> None:
        self._run(tensors[name].detach() for name in self.names)


def bind(kernel: Kernel, programs: int, tensors: Tensors, scalars: Mapping[str, int], target: Target) -> Run:
    """The kernel, compiled for tensors laid out like these. Pointers that `tensors` lacks are float32 scratch."""
    pointers = [name for name in kernel.parameters if name not in scalars]
    integers = [name for name in kernel.parameters if name in scalars]
    values = [scalars[name] for name in integers]
    text = kernel.text((*pointers, *integers))
    types = {name: tensors[name].dtype if name in tensors else torch.float32 for name in pointers}
    if target.card.capability == 0:
        return _Interpreted(getattr(source.load(text), kernel.name), programs, types, values)

    misaligned = {name for name in types.keys() & tensors.keys() if tensors[name].data_ptr() % 16}
    kinds = {name: (f"*{ELEMENTS[dtype]}", 1 if name in misaligned else 16) for name, dtype in types.items()}
    rank = tensors["Q"].dim() if "Q" in tensors else 0
    unit = rf"(D?T\d+|TABLES)_s\d+|[A-Z]+_s{rank - 1}"
    kinds.update({name: _integer_kind(name, scalars[name], target, unit) for name in integers})
    compiled = _compile_once(text, kernel, kinds, target)
    if target.device.type != "cuda":  # compiled ahead of time, with no card to run on
        return lambda tensors: None
    return _Compiled(compiled, programs, pointers, values, target.device.index)


def zeroed(shapes: Mapping[str, Sequence[int]], target: Target) -> Run:
    """Allocates float32 scratch, and fills all of it with zeros in one launch."""
    counts = {f"{name}_STRIDE": math.prod(shape) for name, shape in shapes.items()}
    body = "at = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)\n"
    body += "".join(f"tl.store({name} + at, 0.0, mask=at < {name}_STRIDE)\n" for name in shapes)
    fill = bind(Kernel("attention_zeros", body), ceil_div(max(counts.values()), 4096), {}, counts, target)
    return Chain([Scratch(target.device, shapes), fill])


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Whatever goes wrong while kernels are made costs the site its fusion, and not the user their run."""
    try:
        yield
    except (KernelBuildError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelBuildError(f"{type(error).__name__}: {error}") from error


def in_parallel(jobs: Sequence[Callable[[], T]], device: torch.device) -> list[T | Exception]:
    """Each job's result or exception. Most of a compile runs outside the interpreter lock."""

    def attempt(job: Callable[[], T]) -> T | Exception:
        try:
            if device.type != "cuda":
                return job()
            with torch.cuda.device(device):
                return job()
        except Exception as error:
            return error

    if len(jobs) < 2 or device.type != "cuda":
        return [attempt(job) for job in jobs]
    with ThreadPoolExecutor(min(len(jobs), 8)) as pool:
        return list(pool.map(attempt, jobs))


def build_all(builders: Sequence[Callable[[], Run]], device: torch.device) -> list[Run]:
    runs = in_parallel(builders, device)
    for run in runs:
        if isinstance(run, Exception):
            raise run
    return [run for run in runs if not isinstance(run, Exception)]


def chain(runs: Sequence[Run]) -> Run:
    return Chain(runs)


def compiled_kernels() -> list[Any]:
    """Every kernel that this process has compiled."""
    return [kernel for kernel in _compiled.values() if not isinstance(kernel, str)]


def clear() -> None:
    _compiled.clear()
