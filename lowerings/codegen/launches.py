"""A kernel's body as a launch, with a typed argument for each name that the body leaves free."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from inductor_ext.lowerings.codegen.module import Body
from inductor_ext.lowerings.plan import Argument, Buffer, Kernel, Launch, LaunchPlan, Pointer, TensorMap
from inductor_ext.lowerings.shapes import Integer, Shapes, long_stride
from inductor_ext.lowerings.sizes import Int, ceil_div, largest, product


@lru_cache(maxsize=1024)
def kernel_of(body: Body, parameters: tuple[str, ...]) -> Kernel:
    source = body.source(parameters)
    return Kernel(body.name, source, body.language, body.num_warps, body.num_stages, body.max_registers, body.asserts)


def launch(
    shapes: Shapes,
    body: Body,
    grid: Int,
    integers: Mapping[str, Integer | Int] | None = None,
    buffers: Mapping[str, Buffer] | None = None,
    tensor_maps: Iterable[TensorMap] = (),
) -> LaunchPlan:
    """The body may name the call's tensors, workspace and integers, and all that is given here, which comes first."""
    known_integers, known_buffers = {**shapes.integers, **(integers or {})}, {**shapes.workspace, **(buffers or {})}
    known_maps = {each.name: each for each in tensor_maps}
    maps: list[Argument] = []
    pointers: list[Argument] = []
    scalars: list[Argument] = []
    for name in body.free_names:
        if name in known_maps:
            maps.append(known_maps[name])
        elif name in known_buffers:
            pointers.append(Pointer(name, known_buffers[name].name, known_buffers[name].dtype))
        elif name in shapes.tensors:
            pointers.append(Pointer(name, name, shapes.tensors[name].dtype, shapes.tensors[name].aligned))
        elif name in known_integers:
            integer = known_integers[name]
            scalars.append((integer if isinstance(integer, Integer) else Integer(integer)).scalar(name))
        else:
            raise NameError(f"{body.name} uses `{name}`, which it does not define and is not given")
    arguments = (*maps, *pointers, *scalars)
    kernel = kernel_of(body, tuple(argument.name for argument in arguments))
    used = tuple(known_buffers[name] for name in body.free_names if name in known_buffers)
    return LaunchPlan((Launch(kernel, grid, arguments),), used)


def zeroing(shapes: Shapes, buffers: Iterable[Buffer]) -> LaunchPlan:
    """Fills the buffers with zeros, in one launch."""
    named = {f"BUFFER{number}": buffer for number, buffer in enumerate(buffers)}
    counts = {name: product(buffer.shape) for name, buffer in named.items()}
    text = "at = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)\n"
    text += "".join(f"tl.store({name} + at, 0.0, mask=at < {name}_SIZE)\n" for name in named)
    sizes = {f"{name}_SIZE": long_stride(count) for name, count in counts.items()}
    return launch(shapes, Body("attention_zeros", text), ceil_div(largest(*counts.values()), 4096), sizes, named)
