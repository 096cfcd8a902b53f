"""Builds a block mask on the device: which 128 x 128 blocks are empty, partial or full.

A classifier that a compiler got wrong would skip live blocks without a trace. So each is held to the mask itself on its
first use in a shape bucket, whatever the guard's setting.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from inductor_ext import progress
from inductor_ext.compat.torch import without_dispatch_modes
from inductor_ext.errors import InductorExtWarning, KernelBuildError
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings import caches
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.block_mask.direct_mask import DirectMask
from inductor_ext.lowerings.block_mask.intervals import ClassifierCode, is_dense, loads_of, stored_loads
from inductor_ext.lowerings.call import Call, aux_name
from inductor_ext.lowerings.codegen.compiler import build_ahead, building, can_build_ahead
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.mods import problem_argument
from inductor_ext.lowerings.codegen.module import Body, KernelCall, calling, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.device import Device, device_of
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.plan import AtenCall, Buffer, LaunchPlan
from inductor_ext.lowerings.shapes import Shapes
from inductor_ext.lowerings.sizes import Int, ceil_div, hint

_KERNELS = f"{__package__}.classify"
# By mask and signature: the plans whose classifiers have agreed with the mask.
_plans: caches.BoundedCache[list[CompiledPlan]] = caches.BoundedCache()
# Masks and their kind of classifier, exhaustive or not, that did not build or did not agree.
_given_up: set[tuple[Mask, bool]] = set()


def _group(mask: Mask) -> int:
    """Blocks for each CTA. Reading a dense mask takes all the CTAs there can be."""
    return 1 if is_dense(mask) else 8


@lru_cache(maxsize=256)
def _states_body(mask: Mask, rank: int, dialect: Dialect, warps: int, exhaustive: bool) -> Body:
    code, group = ClassifierCode(mask, rank, dialect), _group(mask)
    # A sample settles a block only if it is partial, which few blocks of a true mask are and all of a bias.
    samples = not exhaustive and (mask.per_head or not is_dense(mask))
    config = {
        "axes": tuple(mask.axes),
        "group": group,
        "rows": (8 if group == 1 else 4) * warps,  # of a block, that are evaluated at once
        "has_bits": mask.has_bits,
        "has_fill": mask.filled is not None,
        "start": code.start,
        "ranges": None if exhaustive else code.ranges(),
        "sample": code.elements(checks_bounds=False) if samples else None,
        "stored": code.stored() if stored_loads(mask) and not exhaustive else None,
        "whole_block": code.elements(checks_bounds=True),
    }
    problem = problem_argument(rank, seqlen_k="NK", aux=tuple_of(code.start.needs))
    classify = KernelCall(_KERNELS, "classify_blocks", config, {"problem": problem, "block_mask": "BLOCK_MASK"})
    return replace(calling("block_mask_states", [classify]), num_warps=warps)


@lru_cache(maxsize=1)
def _lists_body() -> Body:
    arguments = {"problem": problem_argument(0, seqlen_k="NK"), "block_mask": "BLOCK_MASK"}
    return replace(calling("block_mask_lists", [KernelCall(_KERNELS, "list_blocks", None, arguments)]), num_warps=1)


def plan_lists(shapes: Shapes, lines: Int, buffer: Buffer | None = None) -> LaunchPlan:
    """Completes BLOCK_MASK, or a buffer in its place, once it has its states. `lines` counts its rows and columns."""
    return launch(shapes, _lists_body(), lines, {"NK": shapes.seqlen_k}, {"BLOCK_MASK": buffer} if buffer else {})


def _aux_names(mask: Mask) -> tuple[str, ...]:
    return tuple(aux_name(slot) for slot in range(len(mask.dtypes)))


def plan_classifier(mask: Mask, call: Call, device: Device, exhaustive: bool = False) -> LaunchPlan:
    """An exhaustive classifier evaluates every block whole, with no value ranges."""
    shapes = Shapes(call, device, loads_of(mask))
    shapes.choose_index_type([tensor.reach() for tensor in shapes.tensors.values()])
    count, rows, columns = layout.records(mask, shapes.batch), *(ceil_div(n, BLOCK) for n in shapes.lengths)
    groups = count * rows * ceil_div(columns, _group(mask))
    # One warp reduces fastest, but is slow to evaluate a whole block. That shows only if CTAs are few.
    warps = 1 if not (is_dense(mask) or exhaustive) and hint(groups) >= 32 * device.num_sms else 4
    warps = 8 if stored_loads(mask) else warps  # so many can hold a whole block in their registers
    dialect = Dialect("tl", device.interpreted, shapes.int64_index, streaming=True)
    states = _states_body(mask, len(shapes.batch), dialect, warps, exhaustive)
    plan = launch(shapes, states, groups, shapes.side_integers())
    return shapes.finish(plan + plan_lists(shapes, count * (rows + columns)))


def evaluate_mask(
    block_mask: Tensor,
    aux: list[Tensor],
    mask: Mask,
    params: Sequence[int],
    batch: Sequence[int],
    lengths: Sequence[int],
) -> None:
    if math.prod((*batch, *lengths)):
        DirectMask(mask, aux, params, batch, *lengths).fill(block_mask)
    else:
        block_mask.zero_()


def _by_torch(mask: Mask, call: Call, device: Device) -> CompiledPlan:
    shapes = Shapes(call, device, {})
    sizes = {"params": shapes.params, "batch": shapes.batch, "lengths": shapes.lengths}
    node = AtenCall(evaluate_mask, {"block_mask": "BLOCK_MASK", "aux": _aux_names(mask)}, sizes, {"mask": mask})
    return CompiledPlan(LaunchPlan((node,)), device)


def _give_up(mask: Mask, exhaustive: bool, reason: str) -> None:
    _given_up.add((mask, exhaustive))
    caches.clear_all()
    successor = "torch's own operations" if exhaustive else "one that evaluates every block"
    message = f"inductor_ext: the kernel that classifies a mask's blocks {reason}. It gives way to {successor}."
    warnings.warn(message, InductorExtWarning, stacklevel=1)


def build_classifier_ahead(mask: Mask, call: Call) -> bool:
    """Returns whether that is still going on."""
    device = device_of(call.device)
    return can_build_ahead(device) and bool(build_ahead([plan_classifier(mask, call, device)], device))


def _checked_classifier(
    mask: Mask, call: Call, tensors: Sequence[Tensor], device: Device, borrowable: Sequence[CompiledPlan]
) -> CompiledPlan | None:
    """The quickest one that agrees with the mask on this call, if any does. One is borrowed while that is built."""
    aux = [call.views[name].of(tensors) for name in _aux_names(mask)]
    direct = DirectMask(mask, aux, call.params, call.batch, call.seqlen_q, call.seqlen_k)

    def agrees(compiled: CompiledPlan) -> bool:
        BoundPlan(compiled, call, len(tensors))([*tensors])
        return direct.agrees_with(call.views["BLOCK_MASK"].of(tensors))

    borrowed = next((each for each in borrowable if each.is_right_for(call)), None)
    if borrowed is not None and build_classifier_ahead(mask, call) and agrees(borrowed):
        return borrowed
    for exhaustive in (False, True):
        if (mask, exhaustive) in _given_up:
            continue
        try:
            with progress.task("making the kernel that classifies a mask's blocks"), building():
                compiled = CompiledPlan(plan_classifier(mask, call, device, exhaustive), device)
        except KernelBuildError as error:
            _give_up(mask, exhaustive, f"did not build ({error})")
            continue
        if agrees(compiled):
            return compiled
        _give_up(mask, exhaustive, "disagrees with the mask")
    return None


def bind_block_mask(
    mask: Mask, call: Call, tensors: Sequence[Tensor], may_borrow: bool = False
) -> tuple[BoundPlan, bool]:
    """What fills BLOCK_MASK from the mask's own aux tensors, and whether later calls like this one may use it too."""
    key: Hashable = (mask, call.signature)
    device, known, is_final = device_of(call.device), _plans.get(key) or [], True
    compiled = next((each for each in known if each.serves(call)), None)
    if compiled is None and device.is_capturing():  # a check would wait for the card
        is_final = False
    elif compiled is None and 0 not in (*call.batch, call.seqlen_q, call.seqlen_k):
        with without_dispatch_modes():
            compiled = _checked_classifier(mask, call, tensors, device, known if may_borrow else ())
        if compiled is not None and compiled not in known:
            _plans.add(key, [*(_plans.get(key) or ()), compiled])
    return BoundPlan(compiled or _by_torch(mask, call, device), call, len(tensors)), is_final


def forget_failures() -> None:
    _given_up.clear()
