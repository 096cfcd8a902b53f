"""Has packages hold interpreted kernels. Each one's cubin is a name, by which the stand-in driver finds it again."""

import contextlib
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from inductor_ext import lowerings
from inductor_ext.compat import interpreter, triton
from inductor_ext.integration.export.aoti import ladder, site
from inductor_ext.lowerings.codegen import compiler

IMAGES = {}  # the kernel of each
_TYPES = {"i32": np.int32, "i64": np.int64}


class _Kernel:
    def __init__(self, name, function, parameters):
        self.function, self.parameters = function, parameters
        sizes = (4 if each.type == "i32" else 8 for each in parameters if each.constant is None)
        self.image = triton.Image(name, f"{len(IMAGES):064}".encode(), 128, 0, (*sizes, 8, 8), ())
        IMAGES[self.image] = self

    def __getitem__(self, grid):
        return self.function[grid]


def run(image, grid, threads, shared, stream, values):
    """As a card does, it takes each parameter in its declared type, and relies on its divisor."""
    kernel, arguments = IMAGES[image], []
    for parameter in kernel.parameters:
        if parameter.constant is not None:
            arguments.append(parameter.constant)
            continue
        value = np.frombuffer(values.pop(0), _TYPES.get(parameter.type, np.uint64)).copy()
        kind = tl.str_to_ty(parameter.type, None)
        assert int(value[0]) % parameter.divisor == 0, parameter
        arguments.append(tl.tensor(TensorHandle(value, kind), kind))
    with interpreter.session():
        kernel.function[(grid,)](*arguments)


@contextlib.contextmanager
def packaging(batches=(2,), lengths=(40,)):
    """With a short ladder, since the interpreter is slow."""
    build = compiler._compile

    def named(kernel, parameters, device):
        return compiler.Binary(_Kernel(kernel.name, build(kernel, parameters, device).kernel, parameters))

    with (
        mock.patch.object(compiler, "_compile", named),
        mock.patch.object(triton, "image_of", lambda kernel: kernel.image),
        mock.patch.object(site, "has_binaries", lambda device: True),
        mock.patch.multiple(ladder, BATCHES=batches, LENGTHS=lengths),
    ):
        lowerings.clear_caches()
        try:
            yield
        finally:
            lowerings.clear_caches()
