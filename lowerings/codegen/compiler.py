"""The one way from a launch to a binary, for Triton and Gluon alike."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from inductor_ext.compat import artifacts, inductor, triton
from inductor_ext.errors import KernelBuildError
from inductor_ext.ir.digest import digest, package_digest
from inductor_ext.lowerings.call import ALIGNMENT
from inductor_ext.lowerings.codegen import negation, sass_check, source
from inductor_ext.lowerings.device import Device
from inductor_ext.lowerings.driver import LoadedKernel
from inductor_ext.lowerings.plan import ELEMENTS, Argument, Kernel, Launch, LaunchPlan, Pointer, Scalar

T = TypeVar("T")
_SCALAR_SIZES = {"i32": (4,), "i64": (8,), "constexpr": ()}
_PATIENCE = 300  # seconds, after which a build that a worker has not finished is done here


@dataclass(frozen=True, eq=False)
class Binary:
    kernel: Any  # Triton's compiled kernel, or its interpreted function
    loaded: LoadedKernel | None = None  # on a card


@dataclass(frozen=True)
class _Parameter:
    """All that the compiler is told of an argument."""

    name: str
    type: str
    sizes: tuple[int, ...]  # in bytes, of the parameters that stand for it in the binary
    divisor: int = 1
    constant: int | None = None


_binaries: dict[Hashable, Binary | str] = {}  # or why there is none
_locks: dict[Hashable, threading.Lock] = {}
_started: dict[Hashable, Future[None]] = {}  # in Inductor's workers


def _parameter(argument: Argument) -> _Parameter:
    if isinstance(argument, Pointer):
        return _Parameter(argument.name, f"*{ELEMENTS[argument.dtype]}", (8,), ALIGNMENT if argument.aligned else 1)
    if isinstance(argument, Scalar):
        constant = argument.value if argument.type == "constexpr" else None
        return _Parameter(argument.name, argument.type, _SCALAR_SIZES[argument.type], argument.divisor, constant)
    block = (1,) * (len(argument.shape) - len(argument.block)) + argument.block
    element, itemsize = ELEMENTS[argument.dtype], argument.dtype.itemsize
    sizes = (128, *[4] * len(block), *[8] * len(block))  # the descriptor, its shape and its strides
    return _Parameter(argument.name, triton.descriptor_type(element, itemsize, block, argument.swizzle), sizes)


def _check_parameters(image: triton.Image, parameters: Sequence[_Parameter]) -> None:
    """Against the kernel's own declaration, since Triton may change how it passes them."""
    sizes = tuple(size for each in parameters for size in each.sizes)
    if image.parameters != sizes + (8,) * (len(image.parameters) - len(sizes)):
        raise KernelBuildError(f"this Triton gives {image.name} other parameters than we know how to pass")


def _build(function: Any, *description: Any) -> Any:
    """Triton's compiled kernel, from and for the artifacts that `torch.compiler` saves and loads."""
    if artifacts.caches_are_disabled():
        return triton.compile_function(function, *description, afresh=True)
    name = f"kernel_{digest(repr(description).encode())}"
    if (entry := artifacts.loaded(name)) is not None:
        triton.unpack(entry)
    compiled = triton.compile_function(function, *description)
    artifacts.record(name, triton.pack(compiled))
    return compiled


def _compile(kernel: Kernel, parameters: Sequence[_Parameter], device: Device) -> Binary:
    if device.is_card:
        inductor.triton_cache(device.torch_device.index)  # so that it does not move between two builds
    module = source.load(source.finish(kernel.source))
    function = getattr(module, kernel.name)
    if device.capability is None:
        return Binary(function)
    signature = {each.name: each.type for each in parameters}
    constants = {each.name: each.constant for each in parameters if each.constant is not None}
    divisors = {position: each.divisor for position, each in enumerate(parameters) if each.divisor > 1}
    options = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages, "maxnreg": kernel.max_registers}
    options["enable_fp_fusion"] = True  # whatever the environment says
    if kernel.asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    identity = f"{package_digest()} {module.__name__}"  # a module is named after the hash of its text
    build = partial(_build, function, identity, signature, constants, divisors, device.capability)
    compiled = build(options)
    if path := negation.respelled_file(compiled):
        compiled = build({**options, "ir_override": path})
    if compiled.metadata.shared > device.shared_memory:
        needs, has = compiled.metadata.shared, device.shared_memory
        raise KernelBuildError(f"{kernel.name} needs {needs} bytes of shared memory; the card has {has}")
    if (getattr(compiled.metadata, "tmem_size", None) or 0) > 512:
        raise KernelBuildError(f"{kernel.name} needs more tensor memory than the card has")
    if hasattr(module, "looked_up") or hasattr(module, "sums_by_column"):  # it multiplies row tables
        sass_check.require_one_swizzle(compiled)
    sass_check.audit(compiled)
    _check_parameters(image := triton.image_of(compiled), parameters)
    if not device.is_card:
        return Binary(compiled)
    with torch.cuda.device(device.torch_device):
        return Binary(compiled, LoadedKernel(image, device.torch_device.index))


def _fill_cache(kernel: Kernel, parameters: Sequence[_Parameter], device: Device, folder: str) -> None:
    """In a worker, which must not open a context on the card."""
    os.environ["TRITON_CACHE_DIR"] = folder
    _compile(kernel, parameters, replace(device, torch_device=torch.device("cpu")))


def _key(launch: Launch, device: Device) -> tuple[Kernel, tuple[_Parameter, ...], Device]:
    return launch.kernel, tuple(map(_parameter, launch.arguments)), device


def can_build_ahead(device: Device) -> bool:
    return not (device.interpreted or artifacts.caches_are_disabled()) and inductor.has_workers()


def build_ahead(plans: Iterable[LaunchPlan], device: Device) -> list[Future[None]]:
    """Has Inductor's workers build the plans' kernels into Triton's cache. Returns the builds that are not finished.

    A thread would hold the interpreter's lock for much of a build, and slow every step meanwhile.
    """
    if not can_build_ahead(device):
        return []
    keys = dict.fromkeys(_key(node, device) for plan in plans for node in plan.nodes if isinstance(node, Launch))
    for key in keys:
        if key not in _binaries and key not in _started:
            folder = inductor.triton_cache(device.torch_device.index or 0)
            with contextlib.suppress(RuntimeError, OSError):  # the workers have been shut down
                _started[key] = inductor.in_worker(_fill_cache, *key, folder)
    return [build for key in keys if (build := _started.get(key)) and not build.done()]


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it, with that function's source."""
    return _root_cause(error.__cause__) if error.__cause__ else f"{type(error).__name__}: {error}"


def binary_of(launch: Launch, device: Device) -> Binary:
    """Compiled once in a process. Raises if it does not build or does not fit the card."""
    key = _key(launch, device)
    with _locks.setdefault(key, threading.Lock()):
        if (binary := _binaries.get(key)) is None:
            if (build := _started.pop(key, None)) is not None and inductor.workers_are_up():
                wait([build], _PATIENCE)  # one that fails there fails again here, with its error
            try:
                binary = _compile(*key)
            except (OSError, MemoryError) as error:  # a full disk may pass, so it is not remembered
                raise KernelBuildError(f"{type(error).__name__}: {error}") from error
            except Exception as error:
                binary = _root_cause(error)
            _binaries[key] = binary
    if isinstance(binary, str):
        raise KernelBuildError(binary)
    return binary


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Whatever goes wrong while kernels are made costs the site its fusion, and not the user their run."""
    try:
        yield
    except (KernelBuildError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelBuildError(f"{type(error).__name__}: {error}") from error


def in_parallel(jobs: Sequence[Callable[[], T]], device: Device) -> list[T | Exception]:
    """Each job's result or exception. Most of a compile runs outside the interpreter lock."""

    def attempt(job: Callable[[], T]) -> T | Exception:
        try:
            with torch.cuda.device(device.torch_device if device.is_card else -1):
                return job()
        except Exception as error:
            return error

    if len(jobs) < 2 or not device.is_card:
        return [attempt(job) for job in jobs]
    with ThreadPoolExecutor(min(len(jobs), 8)) as pool:
        return list(pool.map(attempt, jobs))


def binaries() -> list[Binary]:
    """All that this process has built."""
    return [binary for binary in _binaries.values() if isinstance(binary, Binary)]


def clear() -> None:
    _binaries.clear()
    _started.clear()
