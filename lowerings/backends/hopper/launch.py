"""Compiles rendered source and launches it with little work on the host, through Triton's private interfaces."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings.backends.hopper.tiles import ALIGNMENT, Tiles
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.compiler import ELEMENTS, starter
from inductor_ext.lowerings.codegen.negation import compile_safely
from inductor_ext.lowerings.codegen.sass_check import audit
from inductor_ext.lowerings.steps import Launch


@dataclass(frozen=True, eq=False)
class _View:
    """A tensor descriptor without its address."""

    tiles: Tiles
    encoding: dict[str, Any]  # the block and its layout, as the compiler decided them
    device: int


@lru_cache(maxsize=8192)
def _encoded(view: _View, address: int) -> list[Any]:
    """A descriptor's kernel arguments. Encoding them is most of a launch, and addresses recur from step to step."""
    torch.cuda.set_device(view.device)  # a new thread has no CUDA context yet
    base, tiles = SimpleNamespace(data_ptr=lambda: address), view.tiles
    descriptor = SimpleNamespace(
        base=base, shape=tiles.shape, strides=tiles.strides, padding="zero", round_f32_to_tf32=False
    )
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # newer Tritons have a third parameter
    return make_tensordesc_arg(descriptor, view.encoding, *unused)


def without_encoding(run: Any) -> Any:
    """Triton's launcher, taking descriptors that are already encoded."""
    bare = copy.copy(run)
    bare.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    return bare


def _descriptor_type(tiles: Tiles) -> str:
    rank = len(tiles.shape)
    block = [1] * (rank - len(tiles.block)) + list(tiles.block)
    layout = NVMMASharedLayout(tiles.swizzle, 8 * tiles.dtype.itemsize, rank)
    return f"tensordesc<{ELEMENTS[tiles.dtype]}{block},{layout!r}>"


def idle_barriers(ir: str) -> list[str]:
    """The barriers in a kernel's TTGIR that no partition is given.

    Triton hands their memory to other buffers without invalidating them. The card may still write a barrier's state
    back there, as it does when it switches between processes.
    """
    passed = re.findall(r"%[\w.]+", " ".join(re.findall(r"ttg\.warp_specialize\((.*?)\)", ir)))
    return [name for name in re.findall(r"(%[\w.]+) = ttg\.local_alloc .*x1xi64", ir) if name not in passed]


@lru_cache(maxsize=512)
def compiled(
    text: str,
    entry: str,
    types: tuple[str, ...],
    aligned: tuple[int, ...],
    options: tuple[tuple[str, int], ...],
    device: torch.device,
) -> Any:
    """A kernel is loaded on one device, so each device has its own."""
    function = getattr(source.load(text), entry)
    attributes = {(number,): [["tt.divisibility", 16]] for number in aligned}
    settings = {"enable_fp_fusion": True, **dict(options)}
    signature = dict(zip(function.arg_names, types, strict=True))
    kernel = compile_safely(GluonASTSource(function, signature, {}, attributes), 90, settings)
    if idle_barriers(kernel.asm["ttgir"]):
        raise KernelBuildError(f"{entry} sets up a barrier that it does not use")
    audit(kernel)
    return kernel


class Launcher(Launch):
    """The kernel's parameters are tiles, pointers, then integers."""

    def __init__(
        self,
        text: str,
        entry: str,
        tiles: Mapping[str, Tiles],
        pointers: Mapping[str, Tensor],
        scalars: Mapping[str, int],
        options: Mapping[str, int],
        grid: int,
        device: torch.device,
    ) -> None:
        types = [_descriptor_type(each) for each in tiles.values()]
        types += [f"*{ELEMENTS[tensor.dtype]}" for tensor in pointers.values()]
        types += ["i32" if abs(value) < 2**31 else "i64" for value in scalars.values()]
        aligned = [n for n, tensor in enumerate(pointers.values(), len(tiles)) if tensor.data_ptr() % ALIGNMENT == 0]
        self.kernel = compiled(text, entry, tuple(types), tuple(aligned), tuple(options.items()), device)
        self.grid, self._device = grid, device.index
        self.names, self._scalars = [*(each.tensor for each in tiles.values()), *pointers], list(scalars.values())
        encodings = zip(tiles.values(), self.kernel.metadata.tensordesc_meta, strict=True)
        self._views = [_View(each, encoding, device.index) for each, encoding in encodings]
        if device.type == "cuda":  # `run` loads the kernel, or raises if it does not fit
            self._launch, self._fixed = starter(without_encoding(self.kernel.run), self.kernel)

    def start(self, addresses: Sequence[int]) -> None:
        arguments = [self.grid, 1, 1, torch._C._cuda_getCurrentRawStream(self._device), *self._fixed]
        for encoded in map(_encoded, self._views, addresses):
            arguments += encoded
        self._launch(*arguments, *addresses[len(self._views) :], *self._scalars)
