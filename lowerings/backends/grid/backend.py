"""Which calls the kernels for grids take, and their plans."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from inductor_ext.lowerings.analysis.grids import Grid, grid_of
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.grid import calls
from inductor_ext.lowerings.backends.portable import backward
from inductor_ext.lowerings.backends.portable.configs import UNROLLED_OPERATIONS, Tiling, padded_widths, why_not_simple
from inductor_ext.lowerings.backends.portable.forward import with_fixup
from inductor_ext.lowerings.backends.portable.launches import context_for
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.plan import LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, product

CELLS = 64  # of a box
SHORTEST = 257  # with fewer positions, other kernels' tiles are few anyway
TILING = Tiling(CELLS, CELLS, 4, 3)
NARROW_REGISTERS = 128  # so that four CTAs of a forward share an SM


@dataclass(frozen=True)
class _Boxes:
    problem: Problem
    grid: Grid

    @property
    def _sides(self) -> list[Int]:
        return [side or ceil_div(self.problem.seqlen_q, self.grid.strides[-1]) for side in self.grid.sides]

    @property
    def box(self) -> calls.Box:
        """As near a cube as the grid allows, since that has the least surface."""
        box, sides = [1] * len(self.grid.strides), [hint(side) for side in self._sides]
        for _ in range(CELLS.bit_length() - 1):
            box[min(range(len(box)), key=lambda axis: (box[axis] >= sides[axis], box[axis]))] *= 2
        return tuple(box)

    @property
    def _count(self) -> Int:
        return product(ceil_div(side, size) for side, size in zip(self._sides, self.box, strict=True))

    def plan_forward(self) -> LaunchPlan:
        problem, is_narrow = self.problem, max(padded_widths(self.problem.attention)) <= 64
        context = context_for(problem, replace(TILING, registers=NARROW_REGISTERS if is_narrow else None))
        body = calls.forward(context, self.grid, self.box)
        return launch(problem, body, problem.batch_heads * self._count, {"BOXES": self._count})

    def plan_backward(self) -> LaunchPlan:
        problem, plan = self.problem, backward.plan_preprocess(self.problem)
        for gradients in (("DQ",), ("DK", "DV")):
            targets = backward.Targets(problem, gradients, problem.batch)
            if targets.names:
                context = context_for(problem, replace(TILING, stages=2), targets=tuple(targets.names))
                body, integers = calls.backward(context, self.grid, self.box, gradients), {"BOXES": self._count}
                grid = problem.batch_heads * self._count
                plan += launch(problem, body, grid, integers | targets.integers, targets.buffers) + targets.sums
        return plan + backward.plan_fixup(problem)


def _grid(problem: Problem) -> Grid | None:
    return None if problem.analysis.mask is None else grid_of(problem.analysis.mask)


class OnGrids:
    name, kind = "grid", Kind.NATIVE

    def unsupported(self, problem: Problem) -> str | None:
        analysis, attention = problem.analysis, problem.attention
        if _grid(problem) is None:
            return "the mask's arithmetic shows no grid"
        if problem.seqlen_q != problem.seqlen_k or problem.seqlen_q < SHORTEST or problem.int64_index:
            return f"the lengths differ, or are below {SHORTEST}, or offsets need 64 bits"
        if reason := why_not_simple(analysis):
            return reason
        if TILING.scores_per_thread * analysis.operations > UNROLLED_OPERATIONS:
            return "the score is too long for a box"
        if problem.direction == "forward":
            return None
        if analysis.row_slots or analysis.key_slots:
            return "a tensor that varies with only the query or only the key needs a gradient"
        if not attention.reads_masked:
            return "a box may hold keys of blocks that must not be read"
        return backward.why_no_fixup(problem)

    def choices(self, problem: Problem) -> list[Choice]:
        grid = _grid(problem)
        assert grid is not None
        boxes = _Boxes(problem, grid)
        choice = partial(Choice, f"grid {'x'.join(map(str, reversed(boxes.box)))}", kind=self.kind)
        is_forward = problem.direction == "forward"
        return [with_fixup(problem, choice(boxes.plan_forward)) if is_forward else choice(boxes.plan_backward)]


BACKEND = OnGrids()
