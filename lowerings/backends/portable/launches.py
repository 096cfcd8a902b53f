"""From a portable kernel and its context to a launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.score import ScoreAnalysis, analyse
from inductor_ext.lowerings.backends.portable import calls
from inductor_ext.lowerings.backends.portable.configs import Tiling
from inductor_ext.lowerings.backends.portable.context import KERNELS, Context
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.launches import kernel_of, launch
from inductor_ext.lowerings.codegen.module import Body, KernelCall, calling
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, is_multiple

Caller = Callable[[Context], KernelCall]  # one of `calls`

# The named tuples that kernels take, by module.
ARGUMENT_TYPES = {
    f"{KERNELS}.aux_grads": ["BiasGrid", "Dims"],
    f"{KERNELS}.backward": ["Statistics"],
    f"{KERNELS}.backward_dkdv": ["Gradients"],
    f"{KERNELS}.careful": ["Outputs"],
    f"{KERNELS}.forward": ["Splits"],
    f"{KERNELS}.matrices": ["Matrices", "Operands"],
    f"{KERNELS}.scans": ["Flags"],
    f"{KERNELS}.tiles": ["Runs"],
}


def context_for(problem: Problem, tiling: Tiling, inner_length: Int | None = None, **fields: Any) -> Context:
    """`inner_length` is that along which the kernel's fast path loops, if it has one."""
    # With a block mask, tiles past the end of the last block are visited too.
    size = BLOCK if problem.analysis.mask else tiling.inner
    return Context(
        problem.analysis,
        tiling,
        interpreted=problem.device.interpreted,
        int64_index=problem.int64_index,
        uneven=inner_length is not None and not is_multiple(inner_length, size),
        has_dlse="DLSE" in problem.tensors,
        spreads=problem.direction == "forward" and problem.spreads,
        **fields,
    )


def body_of(kernel_calls: Sequence[KernelCall], name: str | None = None) -> Body:
    """A kernel that makes these calls. It is named after the first, unless it has a `name`."""
    return calling(f"attention_{name or kernel_calls[0].function}", kernel_calls, ARGUMENT_TYPES)


@lru_cache(maxsize=2048)
def _body(passes: tuple[tuple[Caller, Context], ...], name: str | None = None) -> Body:
    tiling = max((context.tiling for _, context in passes), key=lambda tiling: tiling.warps)
    body = body_of([caller(context) for caller, context in passes], name)
    body = replace(body, asserts=passes[0][1].analysis.attention.has_user_indices)
    return replace(body, num_warps=tiling.warps, num_stages=tiling.stages, max_registers=tiling.registers)


def launch_kernel(
    problem: Problem,
    caller: Caller,
    context: Context,
    grid: Int,
    integers: Mapping[str, Int] | None = None,
    buffers: Mapping[str, Buffer] | None = None,
) -> LaunchPlan:
    return launch(problem, _body(((caller, context),)), grid, integers, buffers)


def launch_fixups(
    problem: Problem,
    passes: Mapping[str, tuple[Caller, Context, Int]],
    integers: Mapping[str, Int],
    buffers: Mapping[str, Buffer] | None = None,
    spare: int = 0,
) -> LaunchPlan:
    """One launch of few CTAs, each with a run of each pass's tiles. Nearly always it finds nothing to do.

    The passes go by what their tiles are of, "QUERY" or "KEY", and end with their number. `spare` CTAs have no run.
    """
    grid = min(max(problem.device.num_sms - spare, 1), max(hint(tiles) for *_, tiles in passes.values()))
    counts = {**problem.side_integers(), **integers}
    for position, (*_, tiles) in passes.items():
        counts |= {f"{position}_TILES": tiles, f"{position}_RUN": ceil_div(tiles, grid)}
    body = _body(tuple((caller, context) for caller, context, _ in passes.values()), f"{problem.direction}_fixup")
    return launch(problem, body, grid + spare, counts, buffers)


def typical_source(analysis: ScoreAnalysis) -> str:
    """The site's main kernels, at a typical tile shape. Needs no GPU."""
    context = Context(analysis, Tiling(64, 64, 4, 3))
    passes: list[tuple[Caller, Context]] = [(calls.forward, context)]
    if analysis.attention.needs_grad:
        context = replace(context, analysis=analyse(analysis.attention.without_mods(), analysis.fp32_matmul))
        over_keys = replace(context, shared=analysis.attention.shared_kv_axes, targets=("DK", "DV"))
        passes += [(calls.backward_dq, replace(context, targets=("DQ",))), (calls.backward_dkdv, over_keys)]
    bodies = (_body((each,)) for each in passes)
    return "\n\n".join(source.finish(kernel_of(body, tuple(body.free_names)).source) for body in bodies)
