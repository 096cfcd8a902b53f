"""The portable template's ways to run a forward."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from inductor_ext.ir import batch_axis
from inductor_ext.lowerings.backends.portable.configs import Tiling, padded_widths, repair_tiling, spares, tilings
from inductor_ext.lowerings.backends.portable.context import bind, bind_repairs, variant_for
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import DECODE_QUERIES, Call, Candidate, Run, ceil_div
from inductor_ext.lowerings.steps import Scratch

L2_SHARE = 16 * 2**20  # bytes of streamed operands that programs running together should stay within


def schedule(call: Call, positions: int, streamed: tuple[str, str]) -> dict[str, int]:
    """The scalars of the templates' `schedule`. Without a mask all tiles are equally long."""
    section = 1
    if call.analysis.mask or call.analysis.band:
        total = sum(call.tensors[name].numel() * call.tensors[name].element_size() for name in streamed)
        section = ceil_div(positions, ceil_div(max(total, 1), L2_SHARE))
    return {"POSITIONS": positions, "SECTION": section}


def _packed_axis(call: Call) -> int | None:
    """A batch axis along which keys, values and the mask are all the same."""
    attention, mask = call.analysis.attention, call.analysis.mask
    if call.queries > DECODE_QUERIES:
        return None
    for axis in reversed(range(len(call.batch))):
        is_masked = mask is not None and batch_axis(axis) in mask.masked.symbols | mask.clear.symbols
        if call.batch[axis] > 1 and not (attention.key.spans[axis] or attention.value.spans[axis] or is_masked):
            return axis
    return None


def _splits(call: Call, programs: int, tiling: Tiling) -> int:
    """Into how many shares to cut the keys, so that few queries still fill the card."""
    wanted = call.processors * (8 if tiling.outer <= 32 else 1) // programs
    return max(1, min(wanted, call.keys // 256, 64))


def _screens(call: Call) -> dict[str, int]:
    return {"SCREENS": min(4 * call.processors, 512) if call.capability else 2}


def build_screen(call: Call) -> Run:
    """Bounds the scores, for a site with a `score_limit`."""
    scalars, rows = _screens(call), min(128, 8192 // padded_widths(call.analysis.attention)[0])
    kernel = bind(
        call, variant_for(call, "operand_norms", "screen", Tiling(rows, 16, 4, 1)), scalars["SCREENS"], scalars
    )
    return compiler.chain([Scratch(call.device, {"NORMS": [2 * scalars["SCREENS"]]}), kernel])


def build(call: Call, tiling: Tiling, packed: int | None = None, splits: int = 1) -> Run:
    group = 1 if packed is None else call.batch[packed]
    positions = call.positions // group
    scalars = {**schedule(call, positions, ("K", "V")), **_screens(call), "SPLITS": splits, "PROBES": call.probes}

    def stage(name: str, tiling: Tiling, copies: int = 1) -> Run:
        programs = positions * ceil_div(call.queries * group, tiling.outer) * copies
        return bind(call, variant_for(call, "forward", name, tiling, packed=packed), programs, scalars)

    if splits == 1:
        return stage("whole", tiling)
    small = Tiling(16, min(tiling.inner, 32), 4, 1)
    steps = compiler.build_all([partial(stage, "split", tiling, splits), partial(stage, "merge", small)], call.device)
    size = call.positions * call.queries * splits * (padded_widths(call.analysis.attention)[1] + 4)
    return compiler.chain([Scratch(call.device, {"PARTS": [size]}), *steps])


def candidates(call: Call) -> tuple[list[Candidate], list[Candidate]]:
    """Those worth timing, best guess first, and smaller ones in case none of them fits."""
    packed = _packed_axis(call)
    group = 1 if packed is None else call.batch[packed]
    rows = call.queries * group

    def candidate(tiling: Tiling) -> Candidate:
        splits = _splits(call, call.positions // group * ceil_div(rows, tiling.outer), tiling)
        name = f"triton {tiling}" + (" packed" if group > 1 else "") + (" split" if splits > 1 else "")
        whole = Candidate(name, partial(build, call, tiling, packed, splits))
        return around_fast_path(call, whole) if call.spreads else whole

    options = tilings(call, "decode" if rows <= DECODE_QUERIES else "forward", rows)
    return [*map(candidate, options)], [*map(candidate, spares(options[0]))]


def build_repair(call: Call) -> Run:
    """Redoes the hard rows after a kernel that has only the fast path."""
    tiling = repair_tiling(call, "forward", call.queries)
    variant = variant_for(call, "forward", "repair", tiling)
    tiles = call.positions * ceil_div(call.queries, tiling.outer)
    return bind_repairs(call, {variant: tiles}, {**_screens(call), "PROBES": call.probes})


def _build_probes(call: Call) -> Run:
    rows = min(128, 8192 // max(padded_widths(call.analysis.attention)))
    variant = variant_for(call, "unread_keys", "whole", Tiling(rows, 16, 4, 1))
    return bind(call, variant, call.positions * call.probes, {"PROBES": call.probes})


def around_fast_path(call: Call, fast: Candidate) -> Candidate:
    """A forward that has only the fast path, with the search of unread keys before it and the repair after it."""
    shapes = {} if call.analysis.attention.needs_grad else {"SUM": (*call.batch, call.queries)}
    builders: list[Callable[[], Run]] = [fast.build, partial(build_repair, call)]
    if call.spreads:
        shapes["TAINT"] = (call.positions, call.queries + call.probes)
    if call.probes:
        shapes["NEXT"] = (1,)
        builders.insert(0, partial(_build_probes, call))
    scratch = Scratch(call.device, shapes)
    return Candidate(fast.name, lambda: compiler.chain([scratch, *compiler.build_all(builders, call.device)]))
