"""Triton's compiler and launcher, below `@triton.jit`: compiling for a given signature, and launching from addresses.

Triton is imported on first use, since a machine that declines every site need not have it.
"""

from __future__ import annotations

import base64
import copy
import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_lock = threading.Lock()
_holders: Counter[str] = Counter()
_own_settings: dict[str, dict[str, bool]] = {}


@contextmanager
def _switched(name: str, value: bool) -> Iterator[None]:
    """Overrides one of the compiler's switches. They are global, so the last thread to leave restores it."""
    from triton import knobs

    settings = vars(knobs.compilation)  # an assignment would change the environment too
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
    # Our checks for the faults of ptxas read the stages before the binary.
    with _switched("store_binary_only", False), _switched("always_compile", True) if afresh else nullcontext():
        return triton.compile(source, GPUTarget("cuda", capability, 32), dict(options))


def pack(compiled: Any) -> dict[str, Any]:
    """The kernel's entry in Triton's cache, as JSON, without the stages that nothing reads again."""
    kept = (name for name in compiled.metadata_group if name.endswith((".json", ".cubin", ".ptx", ".ttgir")))
    files = {name: base64.b64encode(Path(compiled.metadata_group[name]).read_bytes()).decode() for name in kept}
    return {"hash": compiled.hash, "files": files}


def unpack(entry: Mapping[str, Any]) -> None:
    """Puts what `pack` made into Triton's cache, unless that has it."""
    from triton.runtime.cache import get_cache_manager

    cache, files = get_cache_manager(entry["hash"]), entry["files"]
    (index,) = (name for name in files if name.endswith(".json"))
    if not cache.get_group(index):
        cache.put_group(index, {name: cache.put(base64.b64decode(text), name) for name, text in files.items()})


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


def descriptor_encodings(compiled: Any) -> Sequence[Any]:
    """Each descriptor's block and layout, as the compiler decided them."""
    return getattr(compiled.metadata, "tensordesc_meta", None) or ()


def encode_descriptor(encoding: Any, address: int, shape: Sequence[int], strides: Sequence[int]) -> list[Any]:
    """The kernel arguments that stand for one descriptor."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    base = SimpleNamespace(data_ptr=lambda: address)
    descriptor = SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # newer Tritons have a third parameter
    return list(make_tensordesc_arg(descriptor, encoding, *unused))


@dataclass(frozen=True)
class Encoding:
    """What `cuTensorMapEncodeTiled` takes for a descriptor, apart from its address and sizes."""

    element: int  # a `CUtensorMapDataType`
    swizzle: int  # a `CUtensorMapSwizzle`
    box: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    """A compiled kernel, as a launcher other than Triton's needs it."""

    name: str
    cubin: bytes
    threads: int
    shared_memory: int
    parameters: tuple[int, ...]  # the bytes of each, with the pointers to scratch memory that Triton adds at the end
    encodings: tuple[Encoding, ...]


def image_of(compiled: Any) -> Image:
    """Raises if a plain `cuLaunchKernel` would not do."""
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
        for each in descriptor_encodings(compiled)
    )
    return Image(facts.name, compiled.asm["cubin"], 32 * facts.num_warps, facts.shared, parameters, encodings)


def load(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Loads the kernel on the current card, or raises if it does not fit. Returns `launch` and `fixed`.

    `launch(x, y, z, stream, *fixed, *arguments)` takes addresses for pointers, and descriptors that are encoded.
    """
    run = compiled.run
    if descriptor_encodings(compiled):  # Triton's own launcher would encode them again at each launch
        run = copy.copy(run)
        run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    fixed = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return run, fixed
    # Where the launcher only passes its arguments on to compiled code, that code is called directly.
    spy, passed, marker = copy.copy(run), list[Any](), object()
    spy.launch = lambda *arguments: passed.extend(arguments)
    spy(1, 1, 1, 0, *fixed, marker)
    bare, between = run.launch, tuple(passed[4:-1])
    if passed[-1] is marker:
        return bare, between
    if passed[-1] == (marker,):  # from Triton 3.7 on
        return lambda x, y, z, stream, *arguments: bare(x, y, z, stream, *between, arguments), ()
    return run, fixed
