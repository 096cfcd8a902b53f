"""When compaction is worth a try, and the launches around a compacted pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from inductor_ext.ir import KEY, QUERY, batch_axis
from inductor_ext.ir.expr import simplify
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.backends.portable.configs import rows_in
from inductor_ext.lowerings.backends.portable.launches import ARGUMENT_TYPES
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.block_mask.builder import plan_lists
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.mods import LoopCode, dialect_for, problem_argument
from inductor_ext.lowerings.codegen.module import Config, KernelCall, call, calling, tuple_of
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import aux_strides
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, product

SHORTEST = 512  # with fewer queries the copies cost as much as the attention, and fewer keys fill too few blocks
_KERNELS = f"{__package__}.kernels"


def _key_slots(analysis: ScoreAnalysis) -> list[int]:
    return [slot for slot, read in analysis.loads.items() if KEY in read.symbols]


def _is_order_free(analysis: ScoreAnalysis, mask: Mask) -> bool:
    """Whether the score knows a key only by tensors that have one element for it in each record of the mask."""
    axes, slots = {KEY.name, *(batch_axis(axis).name for axis in mask.axes)}, _key_slots(analysis)
    if any({*filter(None, analysis.direct_axes(slot) or ())} != axes for slot in slots):
        return False
    unread = {analysis.loads[slot]: simplify.variable(f"t{slot}", analysis.loads[slot].dtype) for slot in slots}
    return all(KEY not in expr.rewrite(lambda node: unread.get(node, node)).symbols for expr in analysis.expressions)


def may_pay(problem: Problem) -> bool:
    """Whether it does depends on the mask, so it is left to the tuner."""
    analysis, attention, mask = problem.analysis, problem.attention, problem.analysis.mask
    if mask is None or problem.is_general or problem.int64_index or min(map(hint, problem.lengths)) < SHORTEST:
        return False
    if attention.dropout or analysis.key_slots or attention.key.mod or attention.value.mod or attention.value_in_key:
        return False
    has_own_keys = attention.key.spans == attention.value.spans and all(attention.key.spans[x] for x in mask.axes)
    is_on_keys = (mask.masked.symbols | mask.clear.symbols) & {QUERY, KEY} == {KEY}
    return has_own_keys and is_on_keys and _is_order_free(analysis, mask)


class Compaction:
    """`sorted` is the pass over the copies."""

    def __init__(self, problem: Problem) -> None:
        analysis, mask = problem.analysis, problem.analysis.mask
        assert mask is not None
        self.problem, self.mask, self.records = problem, mask, layout.records(mask, problem.batch)
        self.gradients = [name for name in ("DK", "DV") if name in problem.tensors]
        # The position along each dimension of the tensors that are copied.
        self.axes = {aux_name(slot): analysis.direct_axes(slot) or () for slot in _key_slots(analysis)}
        self.aux = [*self.axes]
        batch = [batch_axis(axis).name if spans else None for axis, spans in enumerate(problem.attention.key.spans)]
        self.axes |= dict.fromkeys(("K", "V", *self.gradients), (*batch, KEY.name))
        self.copies = {name: self._copy(name) for name in self.axes}
        self.sorted = problem.with_contiguous({name: copy.shape for name, copy in self.copies.items()})
        self.places = Buffer("PLACES", (self.records, problem.seqlen_k), dtype=torch.int32)
        shape = self.records, layout.record_size(*problem.lengths)
        self.block_mask = Buffer("SORTED_BLOCK_MASK", shape, dtype=torch.int32)

    def _copy(self, name: str) -> Buffer:
        tensor, sizes = self.problem.tensors[name], (self.problem.extents.get(x or "", 1) for x in self.axes[name])
        return Buffer(f"SORTED_{name}", (*sizes, *tensor.shape[len(self.axes[name]) :]), dtype=tensor.dtype)

    def _matrices(self, name: str, tensor: str) -> str:
        """Of `name` or of its copy, with a row for each key."""
        stride = {axis: f"{tensor}_s{dim}" for dim, axis in enumerate(self.axes[name])}
        batch = tuple_of(stride.get(batch_axis(axis).name) for axis in range(len(self.problem.batch)))
        columns = stride[KEY.name] if name in self.aux else f"{tensor}_s{len(self.axes[name])}"
        return call("Matrices", tensor, batch, stride[KEY.name], columns)

    def _launch(
        self, function: str, config: Config, names: Sequence[str], grid: Int, aux: str | None = None, **arguments: str
    ) -> LaunchPlan:
        problem, copies = self.problem, {name: self.copies[name] for name in names}
        pairs = (tuple_of(self._matrices(name, x) for x in (name, copy.name)) for name, copy in copies.items())
        arguments |= {"problem": problem_argument(len(problem.batch), seqlen_k="NK", aux=aux)}
        arguments |= {"places": self.places.name, "pairs": tuple_of(pairs)}
        kernel = KernelCall(_KERNELS, function, {"mask_axes": self.mask.axes, **config}, arguments)
        integers = problem.side_integers()
        for name, copy in copies.items():
            integers |= aux_strides(copy.name, self.sorted.tensors[name])
        buffers = {each.name: each for each in (self.places, self.block_mask, *copies.values())}
        return launch(problem, calling(f"compaction_{function}", [kernel], ARGUMENT_TYPES), grid, integers, buffers)

    def _plan_sort(self) -> LaunchPlan:
        problem, analysis = self.problem, self.problem.analysis
        code = LoopCode(analysis, dialect_for(analysis, "tl", problem.device.interpreted), "j", ["j"])
        conditions = {name: code.invariant(self.mask.in_site(getattr(self.mask, name))) for name in ("masked", "clear")}
        config = {"run": 1024, "num_pairs": len(self.aux), "hoist": code.hoist, **conditions}
        return self._launch("sort_keys", config, self.aux, self.records, code.aux, block_mask=self.block_mask.name)

    def _plan_move(self, names: Sequence[str], goes_back: bool, **arguments: str) -> LaunchPlan:
        problem = self.problem
        head_dims = tuple(hint(problem.tensors[name].shape[-1]) for name in names)
        axes = tuple(axis for axis, spans in enumerate(problem.attention.key.spans) if spans)
        block = max(rows_in(4096, max(head_dims)), 1)
        config = {"block": block, "axes": axes, "head_dims": head_dims, "goes_back": goes_back}
        grid = product(problem.batch[axis] for axis in axes) * ceil_div(problem.seqlen_k, block)
        return self._launch("move_keys", config, names, grid, **arguments)

    def around(self, plan: LaunchPlan) -> LaunchPlan:
        """A plan for `sorted`, as one for the problem itself."""
        problem = self.problem
        # A forward in the keys' own order may have read a masked NaN, and so left it to this backward to spread.
        marks = {"block_mask": self.block_mask.name} if problem.direction == "backward" else {}
        lines = self.records * sum(ceil_div(length, BLOCK) for length in problem.lengths)
        moves = self._plan_sort() + self._plan_move(("K", "V"), goes_back=False, **marks)
        before = moves + plan_lists(problem, lines, self.block_mask)
        after = self._plan_move(self.gradients, goes_back=True) if self.gradients else LaunchPlan()
        return before + plan.redirected({**self.copies, "BLOCK_MASK": self.block_mask}) + after
