"""Each kernel's config and arguments. A context's `shared` axes are those that the steps go over, if any."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from inductor_ext.ir import SCORE
from inductor_ext.ir.expr import simplify
from inductor_ext.lowerings.backends.portable.calls import backward_mods, forward_outputs
from inductor_ext.lowerings.backends.portable.context import Context
from inductor_ext.lowerings.backends.portable.launches import ARGUMENT_TYPES
from inductor_ext.lowerings.codegen.mods import LoopCode
from inductor_ext.lowerings.codegen.module import Body, Config, KernelCall, calling

KERNELS = f"{__package__}.kernels"


def _code(context: Context) -> LoopCode:
    return context.loop_code(batch_axes=context.shared) if context.shared else context.loop_code("j")


def _body(
    context: Context, function: str, code: LoopCode, own: Config, keys: tuple[int, ...], **arguments: object
) -> Body:
    tiling = context.tiling
    steps = {"over_batch": bool(context.shared), "step_axes": context.shared, "stages": tiling.stages}
    parts = {"keys": keys, "key_starts": (0, *accumulate(keys[:-1]))}
    config = context.config(**steps, **parts, keep_scale=context.analysis.keep_scale, hoist=code.hoist, **own)
    arguments |= {"problem": context.problem(code, skips=False), "steps": "Steps(GROUPS, STEPS, SPLITS)"}
    types = {**ARGUMENT_TYPES, KERNELS: ["Steps"]}
    body = calling(f"short_{function}", [KernelCall(KERNELS, function, config, arguments)], types)
    return replace(body, num_warps=tiling.warps, num_stages=tiling.stages)


@lru_cache(maxsize=256)
def forward(context: Context, keys: tuple[int, ...]) -> Body:
    analysis, code = context.analysis, _code(context)
    tile = code.tile("partial", checks_bounds=not context.shared)
    mods = {"factor": tile.factor, "score_mod": tile.score_mod(), "prob_mod": tile.prob_mod(analysis.rounds_weights)}
    config = {name: getattr(analysis, name) for name in ("floor", "ceiling", "has_exact_sum")}
    config |= {"mods": mods, "output": context.mod_config("output")}
    outputs = forward_outputs(context, has_fixup=True)
    return _body(context, "forward", code, config, keys, operands=context.operands("Q", "K", "V"), outputs=outputs)


@lru_cache(maxsize=256)
def backward(context: Context, keys: tuple[int, ...]) -> Body:
    code, slots = _code(context), [] if context.slot is None else [context.slot]
    dq, dk, dv = map(context.target, ("DQ", "DK", "DV"))
    config = {
        "precise": False,
        "own_delta": context.own_delta,
        "is_plain": simplify.peel_factor(context.analysis.logits["partial"])[0] == SCORE,
        "early_scale": context.analysis.early_scale,
        "score_scale": context.analysis.score_scale,
        "has_dq": dq is not None,
        "has_dk": dk is not None,
        "has_dv": dv is not None,
        "mods": {"kind": "partial", **backward_mods(code, "partial", slots, not context.shared, takes_empty=True)},
        "destination": None if context.slot is None else code.destination(context.slot, "TABLES"),
    }
    targets = {"dq": context.matrices(dq), "dk": context.matrices(dk, True), "dv": context.matrices(dv, True)}
    operands = context.operands("Q", "K", "V", "DO")
    return _body(context, "backward", code, config, keys, operands=operands, stats=context.statistics, **targets)
