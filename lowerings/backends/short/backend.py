"""Which calls the kernels for few keys take, and their plans."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from inductor_ext.ir import batch_axis
from inductor_ext.ir.expr.simplify import on_both_axes
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.portable import aux_grads, backward
from inductor_ext.lowerings.backends.portable.configs import (
    UNROLLED_OPERATIONS,
    Tiling,
    padded,
    padded_widths,
    why_not_simple,
)
from inductor_ext.lowerings.backends.portable.forward import with_fixup
from inductor_ext.lowerings.backends.portable.launches import context_for
from inductor_ext.lowerings.backends.short import calls
from inductor_ext.lowerings.call import aux_grad_name
from inductor_ext.lowerings.codegen.launches import launch, zeroing
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta, aux_strides
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, product

MIN_QUERIES, TILE_QUERIES, MAX_KEYS = 8, 64, 128
RUN_LENGTHS = (16, 8)  # steps of a CTA. Long runs load least, and short ones even out best
MOST_HELD = 2**14  # numbers in the registers of one warpgroup
FEW_SHARERS = 4  # batch positions, below which a bias is not worth holding


def _takes_parts(problem: Problem) -> bool:
    """Each multiple of 16 keys then has its own kernel, so a site whose lengths change would wait for many builds."""
    return problem.options.fixed_keys and problem.seqlen_q > TILE_QUERIES


def _most_keys(problem: Problem) -> int:
    """Their scores must fit the registers beside the output."""
    is_narrow = max(padded_widths(problem.attention)) <= 64
    return MAX_KEYS * (2 if is_narrow and problem.direction == "forward" and _takes_parts(problem) else 1)


def _key_parts(problem: Problem) -> tuple[int, ...]:
    """The sides of the tiles that hold all keys. Only the last has padding."""
    keys = hint(problem.seqlen_k)
    parts = [padded(keys)]
    if _takes_parts(problem):
        whole, rest = divmod(ceil_div(keys, 16) * 16, MAX_KEYS)
        parts = [MAX_KEYS] * whole + [size for size in (64, 32, 16) if rest & size]
        problem.conditions.add(f"{problem.seqlen_k} >= {sum(parts[:-1])}")
    problem.conditions.add(f"{problem.seqlen_k} <= {sum(parts)}")
    return tuple(parts)


def _tiling(problem: Problem) -> Tiling:
    queries, keys = min(padded(hint(problem.seqlen_q)), TILE_QUERIES), sum(_key_parts(problem))
    if queries < TILE_QUERIES:
        problem.conditions.add(f"{problem.seqlen_q} <= {queries}")
    # A backward holds two tiles of scores, and for each key two rows of gradients.
    held = keys * (2 * queries + sum(padded_widths(problem.attention))) if problem.direction == "backward" else 0
    if held > MOST_HELD and problem.seqlen_q > TILE_QUERIES:  # two warpgroups share those rows
        queries *= 2
    return Tiling(queries, keys, queries // 16, 3 if problem.direction == "forward" else 2)


def _step_axes(problem: Problem) -> tuple[int, ...]:
    """The batch axes that steps go over: those that share all biases, or else all. None, for many queries."""
    if problem.seqlen_q > TILE_QUERIES:
        return ()
    axes = tuple(range(len(problem.batch)))
    read = {symbol for load in problem.analysis.loads.values() if on_both_axes(load) for symbol in load.symbols}
    shared = tuple(axis for axis in axes if batch_axis(axis) not in read)
    return shared if hint(product(problem.batch[axis] for axis in shared)) >= FEW_SHARERS else axes


@dataclass(frozen=True)
class _Steps:
    axes: tuple[int, ...]
    groups: Int
    count: Int
    splits: int

    @classmethod
    def of(cls, problem: Problem, run_length: int) -> _Steps:
        axes = _step_axes(problem)
        groups = product(size for axis, size in enumerate(problem.batch) if axis not in axes)
        tiles = ceil_div(problem.seqlen_q, _tiling(problem).outer)
        count = product(problem.batch[axis] for axis in axes) if axes else tiles
        return cls(axes, groups, count, ceil_div(hint(count), run_length))

    @property
    def integers(self) -> dict[str, Int]:
        return {"GROUPS": self.groups, "STEPS": self.count, "SPLITS": self.splits}


def _dbias_slot(problem: Problem) -> int | None:
    """Of a learned bias that all steps of a run share. Runs add their sums in no fixed order."""
    axes, analysis = {batch_axis(axis) for axis in _step_axes(problem)}, problem.analysis
    if not axes or problem.options.deterministic:
        return None
    learned = (slot for slot in analysis.tile_slots if aux_grad_name(slot) in problem.tensors)
    return next((slot for slot in learned if axes.isdisjoint(analysis.loads[slot].symbols)), None)


def plan_forward(problem: Problem, steps: _Steps) -> LaunchPlan:
    body = calls.forward(context_for(problem, _tiling(problem), shared=steps.axes), _key_parts(problem))
    return launch(problem, body, steps.groups * steps.splits, steps.integers)


def plan_backward(problem: Problem, steps: _Steps, slot: int | None) -> LaunchPlan:
    by_key = backward.Targets(problem, ("DK", "DV"), problem.batch, 1 if steps.axes else steps.splits)
    targets = (*(name for name in ("DQ",) if name in problem.tensors), *by_key.names)
    own_delta = set(problem.analysis.tile_slots) <= {slot}  # the kernel for any other bias needs it in STATS
    fields = {"shared": steps.axes, "targets": targets, "slot": slot, "own_delta": own_delta}
    body = calls.backward(context_for(problem, _tiling(problem), None, **fields), _key_parts(problem))
    integers, buffers, before, after = (
        steps.integers | by_key.integers,
        dict(by_key.buffers),
        LaunchPlan(),
        LaunchPlan(),
    )
    if slot is not None:
        buffers["TABLES"] = aux_grads.dbias_tables(problem, slot)
        integers |= aux_strides("TABLES", TensorMeta.contiguous(problem.tensors[aux_grad_name(slot)].shape))
        before, after = zeroing(problem, [buffers["TABLES"]]), aux_grads.plan_dbias_fixup(problem, slot)
    own = launch(problem, body, steps.groups * steps.splits, integers, buffers) + by_key.sums
    before += backward.plan_preprocess(problem, own_delta=own_delta)
    return before + own + backward.plan_fixup(problem) + after


class Short:
    name, kind = "short", Kind.NATIVE

    def unsupported(self, problem: Problem) -> str | None:
        analysis, attention = problem.analysis, problem.attention
        if problem.seqlen_k > (most := _most_keys(problem)) or problem.seqlen_q < MIN_QUERIES:
            return f"there are more than {most} keys, or fewer than {MIN_QUERIES} queries"
        if reason := why_not_simple(analysis):
            return reason
        if analysis.key_range or (analysis.mask and not attention.reads_masked):
            return "its masked keys must not be read"
        if _tiling(problem).scores_per_thread * analysis.operations > UNROLLED_OPERATIONS:
            return "the score is too long for a tile of all keys"
        if problem.direction == "forward":
            return None
        if analysis.row_slots or analysis.key_slots:
            return "a tensor that varies with only the query or only the key needs a gradient"
        return backward.why_no_fixup(problem)

    def choices(self, problem: Problem) -> list[Choice]:
        """They differ only in their grids, and so share one build."""
        found, tiling = [], _tiling(problem)
        for length in RUN_LENGTHS:
            name, steps = f"short {tiling.outer}x{tiling.inner} by {length}", _Steps.of(problem, length)
            if problem.direction == "forward":
                fast = Choice(name, partial(plan_forward, problem, steps), self.kind, contested=True)
                found.append(with_fixup(problem, fast))
            else:
                slot = _dbias_slot(problem)
                plan = partial(plan_backward, problem, steps, slot)
                found.append(Choice(name, plan, self.kind, contested=True, dbias_slots=() if slot is None else (slot,)))
        return found


BACKEND = Short()
