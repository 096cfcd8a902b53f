"""Launches plans for sm_90 from their C++, from Python and through Triton's launcher, on the stand-in driver.

Run it without the interpreter, on a folder to work in. It prints, for each plan, what the driver was handed by each.
"""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from inductor_ext.compat import triton as compat
from inductor_ext.lowerings import Call, Options, Placement, executor
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.codegen.compiler import Binary
from inductor_ext.lowerings.cpp.plans import FunctionWriter, Variant
from inductor_ext.lowerings.driver import LoadedKernel
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.plan import Scalar
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import bucket
from tests.export import driver
from tests.golden.lowered import FirstChoice
from tests.lowerings.harness import BF16, CARDS, Site
from tests.lowerings.variants import VARIANTS

# Batch size, queries and keys, by the backend.
MADE_FOR = {"hopper": (4, 2048, 2048), "triton": (1, 1, 4096), "short": (512, 48, 48)}
CALLED_WITH = {"hopper": (3, 1536, 1536), "triton": (2, 1, 3072), "short": (700, 40, 40), "general": (1, 33, 77)}
STREAM = 7  # the stand-in's
WORKSPACE = torch.empty(2**22)  # both get this one, so that their addresses can be compared
# As much of AOTInductor's C interface as `launch.h` uses.
INTERFACE = f"""#include <cstdint>
#define AOTI_TORCH_ERROR_CODE_CHECK(call) call
struct Handle {{ void* data; int64_t sizes[8], strides[8]; }} workspace{{(void*){WORKSPACE.data_ptr()}}};
using AtenTensorHandle = Handle*;
void aoti_torch_get_data_ptr(Handle* x, void** to) {{ *to = x->data; }}
void aoti_torch_get_sizes(Handle* x, int64_t** to) {{ *to = x->sizes; }}
void aoti_torch_get_strides(Handle* x, int64_t** to) {{ *to = x->strides; }}
void aoti_torch_get_device_type(Handle*, int32_t* to) {{ *to = 1; }}
void aoti_torch_get_device_index(Handle*, int32_t* to) {{ *to = 0; }}
void aoti_torch_empty_strided(int, int64_t*, const int64_t*, int, int, int, Handle** to) {{ *to = &workspace; }}
void aoti_torch_delete_tensor_object(Handle*) {{}}
int aoti_torch_dtype_uint8() {{ return 0; }}
"""


class Handle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("sizes", ctypes.c_int64 * 8), ("strides", ctypes.c_int64 * 8)]


def tensors_of(batch, queries, keys):
    site = Site.random("cpu", batch=(batch, 8), queries=queries, keys=keys, width=64, dtype=BF16).frozen()
    site = VARIANTS["causal"](site)
    return site, site.inputs(classified=False) | site.outputs()


def call_of(named, is_general=False):
    tensors = list(named.values())
    views = {name: Placement.whole(tensors, base) for base, name in enumerate(named)}
    *batch, queries, _ = named["Q"].shape
    return Call(tuple(batch), queries, named["K"].shape[2], (), views, tensors[0].device, is_general)


def compiled_plan(sizes, backend, is_general=False):
    site, named = tensors_of(*sizes)
    call = call_of(named, is_general)
    problem = Problem(analyse(site.describe()), "forward", call, CARDS[90], Options(backend=backend))
    return executor.CompiledPlan(lower(problem, FirstChoice(), trial=None).plan, CARDS[90])


def in_cpp(folder, variants, general):
    function, (_, named) = FunctionWriter(), tensors_of(2, 4, 4)
    symbolic = {name: function.tensor(tensor) for name, tensor in named.items()}
    function.run(call_of(symbolic), list(symbolic.values()), variants, general)
    name, definitions = function.finish()
    arguments = ", ".join(f"handles + {number}" for number in range(len(named)))
    entry = f'extern "C" void run(Handle* handles) {{ {name}({arguments}); }}'
    (folder / "plans.cpp").write_text("\n".join([INTERFACE, *definitions.values(), entry]))
    options = "-std=c++17 -shared -fPIC -Wall -Wno-unused-variable -Werror -I. -L. -lcuda".split()
    subprocess.run(["g++", "plans.cpp", "-o", "plans.so", *options], cwd=folder, check=True)
    run = ctypes.CDLL(folder / "plans.so").run
    return lambda tensors: run((Handle * len(tensors))(*((x.data_ptr(), x.shape, x.stride()) for x in tensors)))


def bound(plan, named, make_start=executor._on_card):
    loaded = executor.CompiledPlan.__new__(executor.CompiledPlan)
    loaded.plan, loaded.device = plan.plan, plan.device
    loaded.binaries = [Binary(each.kernel, LoadedKernel(compat.image_of(each.kernel), 0)) for each in plan.binaries]
    with mock.patch.multiple(executor, allocator=lambda _: lambda *_: WORKSPACE, _on_card=make_start):
        return executor.BoundPlan(loaded, call_of(named), len(named))


def from_python(plan, named):
    """After a call on other tensors, and in a thread that has no context yet."""
    run = bound(plan, named)
    with ThreadPoolExecutor(1) as thread:
        run([tensor.clone() for tensor in named.values()])
        thread.submit(run, list(named.values())).result()


def through_triton(node, binary, views, sizes):
    (grid, layouts, scalars), kernel = sizes, binary.kernel

    def start(tensors, addresses):
        bases = [views[each.tensor].of(tensors) for each in node.arguments if not isinstance(each, Scalar)]
        options = {"padding": "zero", "round_f32_to_tf32": False}
        maps = [SimpleNamespace(base=x, shape=each[0], strides=each[1], **options) for x, each in zip(bases, layouts)]
        kernel[grid, 1, 1](*maps, *(base.data_ptr() for base in bases[len(maps) :]), *scalars, stream=STREAM)

    return start


def main(folder):
    driver.build(folder)
    triton.knobs.nvidia.libcuda_path = str(folder)
    plans = {backend: compiled_plan(sizes, backend) for backend, sizes in MADE_FOR.items()}
    variants = [Variant(plans[backend], bucket(8 * sizes[0], *sizes[1:])) for backend, sizes in MADE_FOR.items()]
    plans["general"] = compiled_plan((2, 100, 100), None, is_general=True)
    images = [compat.image_of(binary.kernel) for plan in plans.values() for binary in plan.binaries]

    launched = []
    card = driver.Driver(folder, images, lambda image, *rest: launched.append((image.name, repr(rest))))
    active = SimpleNamespace(utils=CudaUtils(), launcher_cls=CudaLauncher, get_current_device=lambda: 0)
    active.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(active)
    cpp, found = in_cpp(folder, variants, plans["general"]), {}
    for name, sizes in CALLED_WITH.items():
        named = tensors_of(*sizes)[1]
        cpp(list(named.values()))
        count = len(launched)
        with mock.patch("inductor_ext.lowerings.driver.current_stream", lambda _: STREAM):
            from_python(plans[name], named)
        bound(plans[name], named, through_triton)(list(named.values()))
        found[name] = launched[:count], launched[2 * count : 3 * count], launched[3 * count :]
        launched.clear()
    del card
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # newer Tritons list their bindings' leaks at exit
