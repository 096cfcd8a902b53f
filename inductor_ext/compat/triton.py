"""Triton's compiler, below `@triton.jit`: compiling for a given signature, and what a launcher needs of the result.

Triton is imported on first use, since a machine that declines every site need not have it.
"""

from __future__ import annotations

import base64
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

_lock = threading.Lock()
_holders: Counter[str] = Counter()
_own_settings: dict[str, dict[str, Any]] = {}


@contextmanager
def _switched(owner: object, name: str, value: Any) -> Iterator[None]:
    """Overrides one of the compiler's switches. They are global, so the last thread to leave restores it."""
    settings = vars(owner)  # an assignment would change the environment too
    with _lock:
        if not _holders[name]:
            _own_settings[name] = {name: settings[name]} if name in settings else {}
        _holders[name] += 1
        settings[name] = value
    try:
        yield
    finally:
        with _lock:
            _holders[name] -= 1
            if not _holders[name]:
                del settings[name]
                settings.update(_own_settings.pop(name))


@cache
def _ptxas_version() -> Callable[..., str]:
    """Triton's function, without its memory of the first ptxas that this process ran."""
    from triton.backends.nvidia.compiler import get_ptxas_version

    return cache(get_ptxas_version.__wrapped__)


@contextmanager
def _with_one_ptxas() -> Iterator[None]:
    """Triton's own, unless the user has named another.

    Inductor names torch's once it has compiled a kernel in this process. A cold start, a warm one and a worker would
    then build other code, and miss each other's entries in the cache.
    """
    from triton import knobs
    from triton.backends.nvidia import compiler

    named = os.environ.get("TRITON_PTXAS_PATH")
    is_torchs = named is not None and Path(named) == Path(torch.__file__).absolute().parent / "bin" / "ptxas"
    path = None if is_torchs else named
    with _switched(knobs.nvidia, "ptxas", path), _switched(compiler, "get_ptxas_version", _ptxas_version()):
        yield


def compile_function(
    function: Any,
    identity: str,
    signature: Mapping[str, str],
    constants: Mapping[str, int],
    divisors: Mapping[int, int],
    capability: int,
    options: Mapping[str, Any],
    *,
    afresh: bool = False,
) -> Any:
    """A Triton or Gluon function for a card that need not be there. `divisors` go by the argument's position.

    `identity` stands for the code of the function and of all that it calls, in Triton's cache. Triton's own hash of
    those misses builtins and named tuples, and in 3.6 depends on what the process has compiled before.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source
    hints = {(position,): [["tt.divisibility", divisor]] for position, divisor in divisors.items()}
    source = Source(function, dict(signature), dict(constants), hints)
    source.hash = lambda: repr((identity, signature, constants, divisors))
    with _with_one_ptxas(), ExitStack() as stack:
        # Our checks for the faults of ptxas read the stages before the binary.
        stack.enter_context(_switched(triton.knobs.compilation, "store_binary_only", False))
        if afresh:
            stack.enter_context(_switched(triton.knobs.compilation, "always_compile", True))
        return triton.compile(source, GPUTarget("cuda", capability, 32), dict(options))


def pack(compiled: Any) -> dict[str, Any]:
    """The kernel's entry in Triton's cache, as JSON, without the stages that nothing reads again."""
    kept = (name for name in compiled.metadata_group if name.endswith((".json", ".cubin", ".ptx", ".ttgir")))
    files = {name: base64.b64encode(Path(compiled.metadata_group[name]).read_bytes()).decode() for name in kept}
    return {"hash": compiled.hash, "files": files}


def unpack(entry: Mapping[str, Any]) -> None:
    """Puts what `pack` made into Triton's cache, unless that has it."""
    from triton.runtime.cache import get_cache_manager

    folder, files = get_cache_manager(entry["hash"]), entry["files"]
    (index,) = (name for name in files if name.endswith(".json"))
    if not folder.get_group(index):
        folder.put_group(index, {name: folder.put(base64.b64decode(text), name) for name, text in files.items()})


def files_beside(compiled: Any) -> Any:
    """The kernel's folder in Triton's cache, with `get_file(name)` and `put(text, name, binary=False)`."""
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(compiled.hash)


def cubin_path(compiled: Any) -> str:
    return next(str(path) for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))


def descriptor_type(element: str, itemsize: int, block: Sequence[int], swizzle: int) -> str:
    """A TMA descriptor's type in a Gluon kernel's signature."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    return f"tensordesc<{element}{list(block)},{NVMMASharedLayout(swizzle, 8 * itemsize, len(block))!r}>"


@dataclass(frozen=True)
class Encoding:
    """What `cuTensorMapEncodeTiled` takes for a descriptor, apart from its address and sizes."""

    element: int  # a `CUtensorMapDataType`
    swizzle: int  # a `CUtensorMapSwizzle`
    box: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    """A compiled kernel, as the CUDA driver needs it."""

    name: str
    cubin: bytes
    threads: int
    shared_memory: int
    parameters: tuple[int, ...]  # the bytes of each, with the pointers to scratch memory that Triton adds at the end
    encodings: tuple[Encoding, ...]


def image_of(compiled: Any) -> Image:
    """Raises if it needs more of a launch than its parameters, threads and shared memory."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    facts = compiled.metadata
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
    if facts.num_ctas != 1 or any(getattr(facts, name) for name in needs):
        raise ValueError(f"{facts.name} needs scratch memory or a special launch")
    declared = compiled.asm["ptx"].partition(f".entry {facts.name}(")[2].partition(")")[0]
    types = re.findall(r"\.param .*?\.[bsuf](\d+) .*?(?:\[(\d+)\])?,?$", declared, re.MULTILINE)
    parameters = tuple(int(bits) // 8 * int(count or 1) for bits, count in types)
    encodings = tuple(
        Encoding(TMA_DTYPE_DEVICE_TO_HOST[each["elem_type"]], each["swizzle"], tuple(each["block_size"]))
        for each in getattr(facts, "tensordesc_meta", None) or ()
    )
    return Image(facts.name, compiled.asm["cubin"], 32 * facts.num_warps, facts.shared, parameters, encodings)
