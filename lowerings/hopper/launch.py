"""Compiles rendered source and launches it with little work on the host, through Triton's private interfaces."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from inductor_ext.lowerings import source
from inductor_ext.lowerings.hopper.tiles import ALIGNMENT, Tiles
from inductor_ext.lowerings.launch import ELEMENTS
from inductor_ext.lowerings.problem import Tensors


class _View:
    """What Triton's launcher reads of a tensor descriptor. Its own class checks everything anew on each call."""

    __slots__ = ("base", "shape", "strides")
    padding, round_f32_to_tf32 = "zero", False

    def __init__(self, base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.base, self.shape, self.strides = base, shape, strides


def _descriptor_type(tiles: Tiles) -> str:
    rank = len(tiles.shape)
    block = [1] * (rank - len(tiles.block)) + list(tiles.block)
    layout = NVMMASharedLayout(tiles.swizzle, 8 * tiles.dtype.itemsize, rank)
    return f"tensordesc<{ELEMENTS[tiles.dtype]}{block},{layout!r}>"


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
    return triton.compile(GluonASTSource(function, signature, {}, attributes), GPUTarget("cuda", 90, 32), settings)


class Launcher:
    """A kernel with everything fixed but its tensors' addresses. Its parameters are tiles, pointers, then integers."""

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
        self._views = [(each.tensor, each.shape, each.strides) for each in tiles.values()]
        self._pointers, self._scalars = list(pointers), list(scalars.values())
        if device.type == "cuda":
            self._run = self.kernel.run  # loads the kernel, or raises if it does not fit

    def __call__(self, tensors: Tensors) -> None:
        kernel = self.kernel
        self._run(
            *(self.grid, 1, 1, torch._C._cuda_getCurrentRawStream(self._device)),
            *(kernel.function, kernel.packed_metadata, None, None, None),
            *[_View(tensors[name], shape, strides) for name, shape, strides in self._views],
            *[tensors[name].data_ptr() if name in tensors else 0 for name in self._pointers],
            *self._scalars,
        )
