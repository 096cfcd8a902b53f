"""A stand-in for the CUDA driver, with which a package's C++ runs where there is no card."""

import ctypes
import os
import subprocess
import traceback
from pathlib import Path

import triton

HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
# What AOTInductor declares only in a package for a card.
CUDA_H = f"""#include "{HEADERS}/cuda.h"
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, void**);
"""
_HANDLER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def build(folder):
    """Puts the driver into the folder, beside a `cuda.h` for the code that is to call it."""
    source, library = Path(__file__).with_name("driver.c"), folder / "libcuda.so.1"
    options = "-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{library.name}"
    subprocess.run(["gcc", *options, source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    (folder / "cuda.h").write_text(CUDA_H)


class Driver:
    """It can be loaded once in a process, and calls `on_launch(image, grid, threads, shared, stream, parameters)`.

    `images` are the kernels that it knows. Each parameter comes as its bytes.
    """

    def __init__(self, folder, images, on_launch):
        def launch(address, grid, threads, shared, stream, parameters):
            try:
                near = (each for each in images if each.cubin.startswith(ctypes.string_at(address, 64)))
                image = next(each for each in near if ctypes.string_at(address, len(each.cubin)) == each.cubin)
                values = [ctypes.string_at(parameters[n], size) for n, size in enumerate(image.parameters)]
                on_launch(image, grid, threads, shared, stream, values)
            except BaseException:
                traceback.print_exc()
                return 1
            return 0

        self._library, self._handler = ctypes.CDLL(folder / "libcuda.so.1", os.RTLD_GLOBAL), _HANDLER(launch)
        ctypes.c_void_p.in_dll(self._library, "on_launch").value = ctypes.cast(self._handler, ctypes.c_void_p).value
