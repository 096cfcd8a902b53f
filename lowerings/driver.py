"""Loads and launches compiled kernels through the CUDA driver, as `cpp/launch.h` does in a package.

Triton's own launcher needs a C compiler's run for each signature, and converts all arguments at each launch. Here a
launch keeps its parameters laid out for the driver, and a call writes only its addresses.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from inductor_ext.compat.torch import current_stream
from inductor_ext.compat.triton import Encoding, Image

# From cuda.h.
_PREFER_SHARED, _MAX_DYNAMIC_SHARED_SIZE, _L2_PROMOTION_128B = 1, 8, 2
_STATIC_SHARED_MEMORY = 48 * 1024  # bytes; a kernel must ask for more
_SLOT, _TENSOR_MAP = 8, 128  # bytes

Place = tuple[int, int]  # the number of one of a call's tensors, and bytes from its address


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((name, c_uint * 3) for name in ("grid", "block")),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("num_attributes", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'').decode()}, in inductor_ext's {doing}")


def _opened_context(card: int) -> bool:
    """A new thread has no context yet. Gives it the card's, and says whether it had to."""
    driver, context, device = _library(), c_void_p(), c_int()
    _check(driver.cuCtxGetCurrent(byref(context)), "search for the context")
    if context:
        return False
    _check(driver.cuDeviceGet(byref(device), card), "search for the card")
    _check(driver.cuDevicePrimaryCtxRetain(byref(context), device), "opening of the context")
    _check(driver.cuCtxSetCurrent(context), "opening of the context")
    return True


def _retry(status: int, function: Any, arguments: Sequence[Any], card: int, doing: str) -> None:
    """Asks for the context only after a failure, which spares all other calls the time."""
    _check(function(*arguments) if _opened_context(card) else status, doing)


class LoadedKernel:
    """On the current card, for good: a CUDA graph may hold it."""

    def __init__(self, image: Image, card: int) -> None:
        driver, module, doing = _library(), c_void_p(), f"loading of {image.name}"
        self.image, self.card, self.function = image, card, c_void_p()
        _opened_context(card)
        _check(driver.cuModuleLoadData(byref(module), image.cubin), doing)
        _check(driver.cuModuleGetFunction(byref(self.function), module, image.name.encode()), doing)
        if image.shared_memory > _STATIC_SHARED_MEMORY:
            _check(driver.cuFuncSetCacheConfig(self.function, _PREFER_SHARED), doing)
            _check(driver.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_SIZE, image.shared_memory), doing)


@dataclass(frozen=True)
class Tiled:
    """A tensor that TMA reads or writes. Sizes come outermost first, and strides are in elements."""

    place: Place
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]


@cache
def _mislabels_small_tensors() -> bool:
    """Drivers up to CUDA 13.1 set a bit of the descriptor that is wrong for tensors under 128 KiB."""
    version = c_int()
    _check(_library().cuDriverGetVersion(byref(version)), "reading of the driver's version")
    return version.value <= 13010


class _Descriptor:
    def __init__(self, tensor: Tiled, encoding: Encoding, card: int) -> None:
        memory, rank = ctypes.create_string_buffer(2 * _TENSOR_MAP), len(tensor.shape)
        self.words = (c_uint64 * 16).from_buffer(memory, -ctypes.addressof(memory) % _TENSOR_MAP)
        self.address, self._wanted, self._card = -1, c_uint64(), card
        byte_strides = [stride * tensor.itemsize for stride in tensor.strides]
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, byte_strides, strict=True)) + 1
        self._is_mislabelled = reach < 128 * 1024 and _mislabels_small_tensors()
        sizes = ((c_uint64 * rank)(*each) for each in (reversed(tensor.shape), reversed(byte_strides[:-1])))
        box, steps = ((c_uint32 * rank)(*each) for each in (reversed(encoding.box), [1] * rank))
        options = 0, encoding.swizzle, _L2_PROMOTION_128B, 0  # not interleaved, and zeros past the edges
        self._arguments = self.words, encoding.element, rank, self._wanted, *sizes, box, steps, *options

    def point_at(self, address: int) -> None:
        self.address, self._wanted.value = -1, address
        if status := (encode := _library().cuTensorMapEncodeTiled)(*self._arguments):
            _retry(status, encode, self._arguments, self._card, "description of a tensor for TMA")
        self.address = address
        if self._is_mislabelled:
            self.words[1] &= ~(1 << 21)


class BoundLaunch:
    """A kernel with its grid and all its parameters but the addresses."""

    def __init__(
        self,
        kernel: LoadedKernel,
        grid: int,
        tiled: Sequence[Tiled],
        pointers: Sequence[Place],
        integers: Sequence[int],
    ) -> None:
        image, self._card, self._name = kernel.image, kernel.card, f"launch of {kernel.image.name}"
        self._pointers, self._descriptors, self._lock = pointers, list[tuple[_Descriptor, int, int]](), threading.Lock()
        self._addresses: Sequence[int] = ()
        # The addresses come first, so that one step writes them all. A 32-bit integer is the first half of its slot.
        self._slots = (ctypes.c_int64 * (len(pointers) + len(image.parameters)))()
        self._write = struct.Struct(f"{len(pointers)}Q").pack_into
        first, free = ctypes.addressof(self._slots), iter(range(len(pointers), len(self._slots)))

        def stored(value: int) -> int:
            self._slots[slot := next(free)] = value
            return first + _SLOT * slot

        parameters: list[int] = []  # where each one lies
        for tensor, encoding in zip(tiled, image.encodings, strict=True):
            descriptor = _Descriptor(tensor, encoding, kernel.card)
            self._descriptors.append((descriptor, *tensor.place))
            parameters += [ctypes.addressof(descriptor.words), *map(stored, (*tensor.shape, *tensor.strides))]
        parameters += [*(first + _SLOT * slot for slot in range(len(pointers))), *map(stored, integers)]
        parameters += [stored(0) for _ in image.parameters[len(parameters) :]]  # it uses no scratch memory
        self._config = _LaunchConfig((grid, 1, 1), (image.threads, 1, 1), image.shared_memory)
        self._arguments = byref(self._config), kernel.function, (c_void_p * len(parameters))(*parameters), None
        self._launch = _library().cuLaunchKernelEx if grid else lambda *_: 0

    def _point_at(self, addresses: Sequence[int]) -> None:
        self._addresses = ()  # in case this fails halfway
        for descriptor, base, offset in self._descriptors:
            if descriptor.address != (address := addresses[base] + offset):
                descriptor.point_at(address)
        self._write(self._slots, 0, *[addresses[base] + offset for base, offset in self._pointers])
        self._addresses = addresses

    def start(self, tensors: object, addresses: Sequence[int]) -> None:
        """On the current stream. The driver has copied the parameters when it returns."""
        with self._lock:
            if addresses != self._addresses:  # they recur from step to step
                self._point_at(addresses)
            self._config.stream = current_stream(self._card)
            if status := self._launch(*self._arguments):
                _retry(status, self._launch, self._arguments, self._card, self._name)
