"""Each kernel's config and arguments. A `box` has a side for each axis of the grid."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

import sympy

from inductor_ext.ir import KEY, QUERY
from inductor_ext.ir.expr import index
from inductor_ext.ir.index import INT32_POSITIONS
from inductor_ext.lowerings.analysis.grids import Grid
from inductor_ext.lowerings.backends.portable.calls import backward_mods, forward_outputs
from inductor_ext.lowerings.backends.portable.context import Context
from inductor_ext.lowerings.backends.portable.launches import ARGUMENT_TYPES
from inductor_ext.lowerings.block_mask.intervals import POSITIONS
from inductor_ext.lowerings.codegen.mods import LoopCode, Position, batch_position
from inductor_ext.lowerings.codegen.module import CLOSURE, Body, Code, Config, Function, KernelCall, calling, tuple_of
from inductor_ext.lowerings.codegen.printer import Printer

KERNELS = f"{__package__}.kernels"
Box = tuple[int, ...]


def _loop_code(context: Context, grid: Grid, outer: Position) -> LoopCode:
    """Its mods are given each step's coordinates, and so need not divide them out of the positions."""
    code = context.loop_code(outer)
    names = [f"coordinate{axis}" for axis in range(len(grid.strides))]
    code.positions += "".join(f", {name}" for name in names)
    indices = (node.value for node in context.analysis.logits["partial"].walk() if node.op == "index")
    for value in (part for each in indices for part in sympy.preorder_traversal(each)):
        if value.has(KEY if outer == "i" else QUERY) and (axis := grid.axis_of(value)) is not None:
            code.printer.names[index(value)], code.printer.sizes[names[axis]] = names[axis], INT32_POSITIONS
    return code


def _grid_config(context: Context, code: LoopCode, grid: Grid, box: Box) -> tuple[Config, str]:
    """And the arguments of its functions."""
    start, axes = Function({"b": batch_position(len(context.axes))}, [], [CLOSURE]), {}
    for number, (stride, side, near) in enumerate(zip(grid.strides, grid.sides, grid.near, strict=True)):
        printer = Printer(code.printer.dialect, [])
        name, sizes = printer.emit(near), {"box": box[number], "lane_stride": math.prod(box[:number])}
        is_near = start.then(POSITIONS, printer.take(), name)
        axes[f"axis{number}"] = {"stride": stride, "side": side, **sizes, "near": is_near}
    return {"rank": len(axes), "start": start, **axes, "grid": Code(tuple_of(axes))}, tuple_of(start.needs)


def _body(
    context: Context, function: str, code: LoopCode, grid: Grid, box: Box, own: Config, **arguments: object
) -> Body:
    (described, aux), tiling = _grid_config(context, code, grid, box), context.tiling
    config = context.config(**described, keep_scale=context.analysis.keep_scale, hoist=code.hoist, **own)
    arguments |= {"problem": context.problem(code, skips=False), "boxes": "BOXES", "aux": aux}
    body = calling(f"grid_{function}", [KernelCall(KERNELS, function, config, arguments)], ARGUMENT_TYPES)
    return replace(body, num_warps=tiling.warps, num_stages=tiling.stages, max_registers=tiling.registers)


@lru_cache(maxsize=256)
def forward(context: Context, grid: Grid, box: Box) -> Body:
    analysis, code = context.analysis, _loop_code(context, grid, "i")
    tile = code.tile("partial", checks_bounds=True)
    mods = {"factor": tile.factor, "score_mod": tile.score_mod(), "prob_mod": tile.prob_mod(analysis.rounds_weights)}
    config = {name: getattr(analysis, name) for name in ("floor", "ceiling", "has_exact_sum")}
    config |= {"mods": mods, "output": context.mod_config("output")}
    arguments = {"operands": context.operands("Q", "K", "V"), "outputs": forward_outputs(context, has_fixup=True)}
    return _body(context, "forward", code, grid, box, config, **arguments)


@lru_cache(maxsize=256)
def backward(context: Context, grid: Grid, box: Box, gradients: tuple[str, ...]) -> Body:
    """`gradients` are DQ, or else DK and DV."""
    code = _loop_code(context, grid, "i" if gradients == ("DQ",) else "j")
    mods = {"kind": "partial", **backward_mods(code, "partial", [], checks_bounds=True)}
    config = {"precise": False, "score_scale": context.analysis.score_scale, "mods": mods}
    arguments = {"operands": context.operands("Q", "K", "V", "DO"), "stats": context.statistics}
    targets = {name.lower(): context.matrices(context.target(name)) for name in gradients}
    return _body(context, f"backward_{''.join(targets)}", code, grid, box, config, **arguments, **targets)
