"""For each portable kernel that works on tiles: the config that it is compiled for, and its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from inductor_ext.ir import PROB, Attention
from inductor_ext.ir.expr.simplify import ZERO
from inductor_ext.lowerings.backends.portable.configs import (
    head_chunks,
    padded,
    padded_widths,
    reads_key_as_value,
    rows_in,
)
from inductor_ext.lowerings.backends.portable.context import KERNELS, BiasTarget, Context
from inductor_ext.lowerings.call import aux_grad_name, output_name
from inductor_ext.lowerings.codegen.mods import LoopCode, problem_argument
from inductor_ext.lowerings.codegen.module import Config, KernelCall, call, tuple_of

ORDER = "Order(MATRICES, SECTION)"
COMBINED_AT_ONCE = 64  # numbers that a thread loads from the splits before it needs the first
TAINT = {"taint": "TAINT", "probes": "PROBES"}


def partial_size(attention: Attention) -> int:
    """Of what a split leaves for each row: its accumulator, and room for its statistics."""
    return padded_widths(attention)[1] + 4


def _forward_mods(context: Context, code: LoopCode, kind: str) -> Config:
    tile = code.tile(kind, context.checks_bounds(kind))
    mods = {"score_mod": tile.score_mod(), "prob_mod": tile.prob_mod(rounds=context.analysis.rounds_weights)}
    return {**context.steps(kind), **mods, **tile.constants, **({"of_nan": tile.of_nan()} if kind == "careful" else {})}


def _forward_config(context: Context, code: LoopCode, kinds: Sequence[str], finishes: bool = True) -> Config:
    """A kernel that `finishes` rows has the careful path too, unless it leaves that to a fix-up."""
    analysis, attention = context.analysis, context.analysis.attention
    config: dict[str, object] = {"gqa_axis": context.gqa_axis, "floor": analysis.floor}
    config |= {"has_exact_sum": analysis.has_exact_sum, "value_in_key": reads_key_as_value(attention)}
    config |= {"hoist": code.hoist, "partial": None, **{kind: _forward_mods(context, code, kind) for kind in kinds}}
    if kinds:
        config |= {"key_range": code.key_range(), "writes_caches": bool(attention.writes)}
    if finishes:
        config |= {"ceiling": analysis.ceiling, "score_limit": analysis.score_limit, "keep_scale": analysis.keep_scale}
        config |= {"sink": code.sink(), "output": context.mod_config("output")}
    if finishes and (context.is_fixup or not context.spreads):
        config |= {
            "careful": _forward_mods(context, code, "careful"),
            "reads_masked": attention.reads_masked,
            "zero_dead_rows": attention.zero_dead_rows,
            "values_may_overflow": torch.finfo(attention.value.dtype).max > 1e30,
            "skips_empty_blocks": bool(analysis.mask and analysis.skips_minus_infinity and analysis.weight == PROB),
        }
        if context.has_peaks:
            config |= {"samples": context.samples, "has_bias": analysis.has_bias}
    return context.config(**config)


def forward_outputs(context: Context, has_fixup: bool) -> str:
    """An `Outputs`. The rows' sums are for a backward, or for a fix-up."""
    attention = context.analysis.attention
    rows = {"sum": "SUM"} if attention.needs_grad or has_fixup else {}
    rows |= {"lse": "LSE", "top": "TOP"} if attention.returns_lse else {}
    row_outputs = call("RowOutputs", "MAX", **rows, **(TAINT if context.spreads else {}))
    mod = {"aux": context.row_mods["output"][0].aux} if attention.output_mod else {}
    out, peaks = context.matrices(output_name(attention)), {"peaks": "PEAKS"} if context.has_peaks else {}
    return call("Outputs", out, "OUT32" if attention.needs_grad else None, row_outputs, **mod, **peaks)


def _forward_outputs(context: Context) -> dict[str, object]:
    outputs = forward_outputs(context, context.spreads or context.is_fixup)
    return {"outputs": outputs, **({"norms": "Flags(NORMS, NUM_NORMS)"} if context.analysis.score_limit else {})}


def _forward_call(context: Context, function: str, kinds: Sequence[str], **arguments: object) -> KernelCall:
    code = context.loop_code()
    config = _forward_config(context, code, kinds, finishes="outputs" in arguments)
    if "splits" in arguments:
        config = {**config, "partial_size": partial_size(context.analysis.attention)}
    if context.is_fixup:
        config = {**config, "flat": _flat_rows(context, code)}
    if kinds and context.analysis.attention.writes:
        writes, arguments["new_rows"] = context.writes()
        config = {**config, **writes}
    common = {"problem": context.problem(code), "operands": context.operands("Q", "K", "V")}
    return KernelCall(f"{KERNELS}.forward", function, config, common | arguments)


def forward(context: Context) -> KernelCall:
    return _forward_call(context, "forward", context.fast_kinds, order=ORDER, **_forward_outputs(context))


def forward_split(context: Context) -> KernelCall:
    return _forward_call(context, "forward_split", context.fast_kinds, order=ORDER, splits="Splits(PARTS, SPLITS)")


def forward_combine(context: Context) -> KernelCall:
    arguments = {"order": ORDER, "splits": "Splits(PARTS, SPLITS)", **_forward_outputs(context)}
    combine = _forward_call(context, "forward_combine", (), **arguments)
    each_thread = context.tiling.outer * padded_widths(context.analysis.attention)[1] // (32 * context.tiling.warps)
    at_once = min(max(COMBINED_AT_ONCE // each_thread, 1), 8)
    return replace(combine, config={**(combine.config or {}), "splits_at_once": at_once})


def _mean_rows(context: Context) -> int:
    """Of the values that their mean takes in each step."""
    attention = context.analysis.attention
    return rows_in(2**14 // attention.value.dtype.itemsize, padded_widths(attention)[1])


def _flat_rows(context: Context, code: LoopCode) -> Config | None:
    if (flat := context.analysis.flat_rows) is None or not context.spreads:
        return None
    described = {"logit": flat.logit, "needs_filled_blocks": bool(flat.filled), "mean_rows": _mean_rows(context)}
    return {**described, "slope": code.invariant(flat.slope)}


def forward_fixup(context: Context) -> KernelCall:
    arguments = {"runs": "Runs(QUERY_TILES, QUERY_RUN)", **_forward_outputs(context)}
    if context.spreads and context.analysis.masked_biases:
        arguments["bias_flags"] = "Flags(BIAS_FLAGS, NUM_FLAGS)"
    return _forward_call(context, "forward_fixup", (), **arguments)


def write_caches(context: Context) -> KernelCall:
    writes, new_rows = context.writes()
    arguments = {"problem": context.problem(skips=False), "operands": context.operands("Q", "K", "V")}
    return KernelCall(f"{KERNELS}.rows", "write_caches", context.config(**writes), {**arguments, "new_rows": new_rows})


def check_keys(context: Context) -> KernelCall:
    arguments = {"problem": context.problem(skips=False), "operands": context.operands("Q", "K", "V")}
    return KernelCall(f"{KERNELS}.rows", "check_keys", context.config(), arguments)


def score_bound(context: Context) -> KernelCall:
    config = context.config(query_axes=context.spanned("Q"), key_axes=context.spanned("K"))
    operands = {"q": context.matrices("Q"), "k": context.matrices("K")}
    return KernelCall(
        f"{KERNELS}.scans",
        "score_bound",
        config,
        {"problem": context.problem(skips=False), **operands, "norms": "NORMS"},
    )


def unread_keys(context: Context) -> KernelCall:
    arguments = {"problem": context.problem(), "k": context.matrices("K"), "v": context.matrices("V")}
    arguments |= {"rows": call("RowOutputs", None, **TAINT), "counter": "COUNTER"}
    return KernelCall(f"{KERNELS}.scans", "unread_keys", context.config(), arguments)


def library_rows(context: Context) -> KernelCall:
    rows = call("RowOutputs", None, "SUM", **(TAINT if context.spreads else {}))
    arguments = {"problem": problem_argument(len(context.axes)), "out": context.matrices("OUT"), "rows": rows}
    return KernelCall(f"{KERNELS}.scans", "library_rows", context.config(), arguments)


def surrogate_output(context: Context) -> KernelCall:
    arguments = {"problem": problem_argument(len(context.axes)), "do": context.matrices("DO")}
    arguments |= {"stats": "Statistics(STATS, STATS_STRIDE)", "out": context.matrices("DQ"), "lse": "LSE"}
    query = context.analysis.attention.query
    head = context.head(query, (padded(query.head_dim),))
    early = {"early_scale": context.analysis.early_scale, "early_bits": -math.log2(context.analysis.early_scale)}
    config = context.config(largest=torch.finfo(query.dtype).max, **early, q=head, v=head)
    return KernelCall(f"{KERNELS}.backward_dq", "surrogate_output", config, arguments)


def backward_mods(
    code: LoopCode, kind: str, slots: Sequence[int], checks_bounds: bool, takes_empty: bool = False
) -> dict[str, object]:
    tile = code.tile(kind, checks_bounds)
    functions = {"score_mod": tile.score_mod(clamps=True), "prob_mod": tile.prob_mod()}
    return {
        **tile.constants,
        **functions,
        "score_grad": tile.score_grad(slots, takes_empty or code.analysis.attention.computes_all_blocks),
    }


def _backward_loops(context: Context, code: LoopCode, slots: Sequence[int]) -> dict[str, object]:
    loops = {
        kind: context.steps(kind) | backward_mods(code, kind, slots, context.checks_bounds(kind))
        for kind in (*context.fast_kinds, "careful")
    }
    return {"score_scale": context.analysis.score_scale, "full": None, "partial": None, **loops}


def _aux_grads(slots: Sequence[int]) -> str:
    return tuple_of(f"G{slot}" for slot in slots)


def _preprocessing(context: Context, code: LoopCode) -> tuple[dict[str, object], dict[str, object]]:
    """Its part of a config, and of the arguments."""
    analysis = context.analysis
    slots = list(dict.fromkeys((*analysis.row_slots, *context.learned_tables, *analysis.sink_slots)))
    widths = tuple(context.learned_tables.get(slot, 1) for slot in slots)
    config: dict[str, object] = {"precise": analysis.precise, "aux_widths": widths, "hoist": code.hoist}
    config["early_scale"] = analysis.early_scale
    config |= {"sink": code.sink() if analysis.sink_slots else None, "sink_grad": code.sink_grad(slots)}
    return config, {"order": ORDER, "out32": "OUT32", "stats": context.statistics, "aux_grads": _aux_grads(slots)}


def backward_preprocess(context: Context) -> KernelCall:
    code = context.loop_code()
    config, arguments = _preprocessing(context, code)
    arguments |= {"do": context.matrices("DO"), "counter": "COUNTER"}
    config["own_delta"] = context.own_delta
    if context.has_deltas:
        arguments["deltas"] = "DELTAS"
    if context.zeroes_dq:
        arguments |= {"dq32": "DQ32", "dq32_stride": "DQ32_s0"}
    problem = problem_argument(len(context.axes), aux=code.aux)
    return KernelCall(
        f"{KERNELS}.backward_dq", "backward_preprocess", context.config(**config), {"problem": problem, **arguments}
    )


def backward_dq(context: Context) -> KernelCall:
    analysis, code, target = context.analysis, context.loop_code(), context.target("DQ")
    if context.is_fixup:
        config: dict[str, object] = {"precise": analysis.precise, "hoist": code.hoist}
        arguments: dict[str, object] = {"runs": "Runs(QUERY_TILES, QUERY_RUN)", "stats": context.statistics}
        arguments["aux_grads"] = _aux_grads(analysis.row_slots)
    else:
        config, arguments = _preprocessing(context, code)
    slots = (*analysis.row_slots, *context.learned_tables)
    config |= _backward_loops(context, code, slots) if target or slots or context.is_fixup else {"full": None}
    config |= {"has_dq": target is not None, "reads_masked": analysis.attention.reads_masked}
    if context.adds_to_dq32:
        config["score_scale"] = 1.0
    arguments |= {"operands": context.operands("Q", "K", "V", "DO"), "dq": context.matrices(target)}
    problem = context.problem(code, skips=not context.is_fixup)
    function = "backward_dq_fixup" if context.is_fixup else "backward_dq"
    return KernelCall(f"{KERNELS}.backward_dq", function, context.config(**config), {"problem": problem, **arguments})


def backward_dkdv(context: Context) -> KernelCall:
    analysis, code, (dk, dv) = context.analysis, context.loop_code("j"), map(context.target, ("DK", "DV"))
    config = {"shared_axes": context.shared, "has_dk": dk is not None, "has_dv": dv is not None}
    config |= {"precise": analysis.precise, "keep_scale": analysis.keep_scale, "hoist": code.hoist}
    config |= _backward_loops(context, code, analysis.key_slots)
    if context.is_fixup:
        config["mends_overflow"] = context.mends_overflow
    gradients = (context.matrices(name, split=True) for name in (dk, dv))
    arguments = {
        "problem": context.problem(code, skips=not context.is_fixup),
        **({"runs": "Runs(KEY_TILES, KEY_RUN)"} if context.is_fixup else {"order": ORDER, "num_splits": "SPLITS"}),
        "operands": context.operands("Q", "K", "V", "DO"),
        "stats": context.statistics,
        "gradients": call("Gradients", *gradients, _aux_grads(analysis.key_slots)),
        "members": "MEMBERS",
    }
    function = "backward_dkdv_fixup" if context.is_fixup else "backward_dkdv"
    return KernelCall(f"{KERNELS}.backward_dkdv", function, context.config(**config), arguments)


def backward_flat_rows(context: Context) -> KernelCall:
    analysis, key, code = context.analysis, context.analysis.attention.key, context.loop_code()
    assert analysis.flat_rows is not None
    slope, sums = analysis.flat_rows.slope, context.head(key, head_chunks(analysis.attention)[0])
    if key.dtype == torch.float16:  # whose range sums may leave
        sums |= {"dtype": torch.float32, "parts": 1 if context.interpreted else 2}
    # The keys' moments are not yet divided by their number, so they are kept further from overflow.
    units = {"dq_unit": analysis.early_scale, "dk_unit": 1.0 if key.dtype == torch.float16 else 2.0**-16}
    dq_scale = 1 / units["dq_unit"] / (analysis.score_scale if context.adds_to_dq32 else 1.0)
    scales = {**units, "dq_scale": dq_scale, "dk_scale": 1 / units["dk_unit"], "slope": code.invariant(slope)}
    targets = {x.lower(): context.target(x) if slope != ZERO or x == "DV" else None for x in ("DQ", "DK", "DV")}
    wanted = {f"has_{name}": target is not None for name, target in targets.items()}
    config = context.config(shared_axes=context.shared, sums=sums, **scales, **wanted)
    config = {**config, "mean_rows": _mean_rows(context), "stages": context.tiling.stages, "hoist": code.hoist}
    arguments: dict[str, object] = {"problem": context.problem(code, False), "row_sum": "SUM", "members": "MEMBERS"}
    arguments["operands"] = context.operands("Q", "K", "V", "DO")
    arguments |= {name: context.matrices(target) for name, target in targets.items()}
    return KernelCall(f"{KERNELS}.flat_rows", "backward_flat_rows", config, arguments)


def backward_dbias(context: Context) -> KernelCall:
    analysis, code = context.analysis, context.loop_code(batch_axes=context.shared)
    assert context.slot is not None
    config = {"shared_axes": context.shared, "precise": analysis.precise, "hoist": code.hoist, "partial": None}
    # Only a loop that names its depth has its small loads fetched ahead too.
    depths = {"partial": context.tiling.stages, "careful": min(context.tiling.stages, 2)}
    for kind in ["careful"] if context.is_fixup else depths:
        steps = {"kind": kind, "size": context.tiling.inner, "stages": depths[kind]}
        config[kind] = steps | backward_mods(code, kind, [context.slot], checks_bounds=False)
    arguments: dict[str, object] = {"grid": "BiasGrid(MATRICES, MEMBERS, SPLITS, FIRST_ROW, NUM_ROWS)"}
    arguments |= {"operands": context.operands("Q", "K", "V", "DO"), "stats": context.statistics}
    if context.bias_target is BiasTarget.DENSE:
        arguments["dense"] = "DBIAS"
    elif context.bias_target is BiasTarget.ATOMIC:
        config["destination"], arguments["copies"] = code.destination(context.slot, "TABLES"), "(COPIES, COPY_STRIDE)"
    else:
        config["destination"] = code.destination(context.slot, aux_grad_name(context.slot))
    varies_in_group = analysis.mask is not None and bool(set(analysis.mask.axes) & set(context.shared))
    problem = context.problem(code, skips=not (varies_in_group or context.is_fixup))
    return KernelCall(
        f"{KERNELS}.aux_grads", "backward_dbias", context.config(**config), {"problem": problem, **arguments}
    )
