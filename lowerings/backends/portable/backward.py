"""The portable template's backward: a pass over queries for dQ, then one over keys for dK and dV."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.backends.portable.configs import Tiling, padded_widths, repair_tiling, spares, tilings
from inductor_ext.lowerings.backends.portable.context import bind, bind_repairs, variant_for
from inductor_ext.lowerings.backends.portable.forward import schedule
from inductor_ext.lowerings.backends.portable.reduction import layout, summed
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Candidate, Run, ceil_div, strides, sum_stride
from inductor_ext.lowerings.steps import Scratch


def plane_size(call: Call) -> dict[str, int]:
    return {"PLANE": call.positions * ceil_div(call.queries, BLOCK) * BLOCK}


class _Targets:
    """Where a pass puts operand gradients: in place, or in float32 shares that are summed afterwards."""

    def __init__(self, call: Call, names: Sequence[str], batch: Sequence[int], splits: int = 1) -> None:
        self.call = call
        self.names: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.scalars: dict[str, int] = {}
        for name in (name for name in names if name in call.tensors):
            shape = (splits, *batch, *call.tensors[name].shape[-2:])
            if math.prod(shape) != call.tensors[name].numel():
                name = f"P{name[1]}"
                self.shapes[name] = shape
                self.scalars.update(strides(name, layout(*shape[1:])))
                self.scalars[f"{name}_STRIDE"] = math.prod(shape[1:])
            self.names.append(name)

    def around(self, kernel: Run) -> Run:
        call, sums = self.call, []
        for name, shape in self.shapes.items():
            sums.append(summed(call, name, layout(*shape), f"D{name[1]}", call.tensors[f"D{name[1]}"]))
        return compiler.chain([Scratch(call.device, self.shapes), kernel, *sums]) if sums else kernel


def build_queries(call: Call, tiling: Tiling, stage: str = "whole", accumulates: bool = False) -> Run:
    targets = _Targets(call, ["DQ"] if stage != "prepare" else [], call.batch)
    variant = variant_for(
        call, "backward_queries", stage, tiling, targets=tuple(targets.names), accumulates=accumulates
    )
    scalars = {**schedule(call, call.positions, ("K", "V")), **plane_size(call), **targets.scalars}
    scalars["DQ32_s0"] = sum_stride(call)
    return targets.around(bind(call, variant, call.positions * ceil_div(call.queries, tiling.outer), scalars))


def shared_axes(call: Call) -> tuple[int, ...]:
    """The batch axes along which both keys and values are the same."""
    attention = call.analysis.attention
    return tuple(n for n in range(len(call.batch)) if not (attention.key.spans[n] or attention.value.spans[n]))


def build_keys(call: Call, tiling: Tiling) -> Run:
    """If the sums for dK and dV do not fit the registers together, each gets a launch."""
    wanted, attention = [name for name in ("DK", "DV") if name in call.tensors], call.analysis.attention
    if not (wanted or call.analysis.key_slots):
        return compiler.chain([])
    each_thread = tiling.outer * sum(padded_widths(attention)) // (32 * tiling.warps)
    groups = [[name] for name in wanted] if wanted and each_thread > 192 else [wanted]
    return compiler.chain(
        compiler.build_all([partial(_build_keys, call, tiling, names) for names in groups], call.device)
    )


def _build_keys(call: Call, tiling: Tiling, names: Sequence[str]) -> Run:
    shared = shared_axes(call)
    members = math.prod(call.batch[axis] for axis in shared)
    positions = call.positions // members
    programs = positions * ceil_div(call.keys, tiling.outer)
    # Few long programs leave the card idle, more so when a mask makes them uneven.
    wanted = call.processors * (4 if call.analysis.mask or call.analysis.band else 1) * (128 // max(tiling.outer, 64))
    splits = min(members, 1 << max(wanted // programs, 1).bit_length() - 1)
    kept = [1 if axis in shared else size for axis, size in enumerate(call.batch)]
    targets = _Targets(call, names, kept, splits)
    variant = variant_for(call, "backward_keys", "whole", tiling, shared=shared, targets=tuple(targets.names))
    scalars = {**schedule(call, positions, ("Q", "DO")), **plane_size(call), "SHARED": members, "SPLITS": splits}
    return targets.around(bind(call, variant, programs * splits, {**scalars, **targets.scalars}))


def pass_candidates(call: Call, name: str) -> tuple[list[Candidate], list[Candidate]]:
    """For the pass over "queries" or "keys": those worth timing, and spares."""
    build, length = (build_queries, call.queries) if name == "queries" else (build_keys, call.keys)

    def candidate(tiling: Tiling) -> Candidate:
        return Candidate(f"triton {tiling}", partial(build, call, tiling))

    options = tilings(call, name, length)
    return [*map(candidate, options)], [*map(candidate, spares(options[0]))]


def joined(call: Call, queries: Candidate, keys: Candidate) -> Candidate:
    name = f"{queries.name} + {keys.name.removeprefix('triton ')}"
    return Candidate(name, lambda: compiler.chain(compiler.build_all([queries.build, keys.build], call.device)))


def can_repair(call: Call) -> bool:
    """Whether each gradient has one writer in the repair, which adds to it in place."""
    attention = call.analysis.attention
    return attention.key.spans == attention.value.spans and call.tensors["Q"].shape[:-2] == call.batch


def build_repair(call: Call, keys_only: bool = False) -> Run:
    """Adds the hard rows' share to the gradients that a fast path has stored."""
    shared, tiles = shared_axes(call), {}
    members = math.prod(call.batch[axis] for axis in shared)
    for name, length, positions, wanted in (
        ("queries", call.queries, call.positions, ("DQ",)),
        ("keys", call.keys, call.positions // members, ("DK", "DV")),
    )[keys_only:]:
        tiling, targets = repair_tiling(call, name, length), tuple(x for x in wanted if x in call.tensors)
        variant = variant_for(call, f"backward_{name}", "repair", tiling, shared=shared, targets=targets)
        tiles[variant] = positions * ceil_div(length, tiling.outer)
    return bind_repairs(call, tiles, {**plane_size(call), "SHARED": members, "SPLITS": 1})


def around_fast_path(call: Call, fast: Candidate) -> Candidate:
    """A backward that has only the fast path, between this template's preparation and its repair."""
    if fast.keys_only:
        passes: list[Callable[[], Run]] = [
            pass_candidates(call, "queries")[0][0].build,
            fast.build,
            partial(build_repair, call, True),
        ]
        return Candidate(fast.name, lambda: compiler.chain(compiler.build_all(passes, call.device)), keys_only=True)
    stride = sum_stride(call)
    spare = "DQ32" if stride == call.tensors["KEPT"].shape[-1] else None
    first = [Scratch(call.device, {"DQ32": (call.positions, call.queries, stride)}, spare)] if fast.accumulates else []
    prepare = partial(build_queries, call, Tiling(32, 16, 4, 1), "prepare", fast.accumulates)
    builders: list[Callable[[], Run]] = [prepare, fast.build, partial(build_repair, call)]
    return Candidate(fast.name, lambda: compiler.chain([*first, *compiler.build_all(builders, call.device)]))
