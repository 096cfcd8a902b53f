"""When pruning is worth a try, and the launches that come before a pruned pass."""

from __future__ import annotations

from functools import lru_cache

from inductor_ext.ir import PROB
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.backends.portable.configs import Tiling, padded_widths, rows_in
from inductor_ext.lowerings.backends.portable.context import Context
from inductor_ext.lowerings.backends.portable.launches import context_for, launch_kernel
from inductor_ext.lowerings.block_mask.builder import plan_lists
from inductor_ext.lowerings.block_mask.layout import record_size
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.mods import mask_arguments, problem_argument
from inductor_ext.lowerings.codegen.module import Body, KernelCall, calling, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.pruning.ranges import LogitRanges, has_range
from inductor_ext.lowerings.sizes import ceil_div, hint

# With fewer queries or keys, reading them for their norms costs about as much as could be saved.
SHORTEST = 1025
_KERNELS = f"{__package__}.kernels"


def may_pay(problem: Problem) -> bool:
    """Whether it does depends on the data, so it is left to the tuner."""
    analysis, lengths = problem.analysis, [hint(each) for each in problem.lengths]
    if problem.is_general or min(lengths) < SHORTEST or analysis.weight != PROB or analysis.key_range:
        return False
    query = problem.attention.query
    mask_bytes, query_bytes = 4 * record_size(*lengths), lengths[0] * query.head_dim * query.dtype.itemsize
    return bool(mask_bytes <= query_bytes) and has_range(analysis)  # so that memory stays linear


def _block_norms(context: Context) -> KernelCall:
    # Where NaNs do not spread from skipped tiles, a block of values that holds one must not be skipped.
    config = context.config(reads_values=not context.analysis.attention.reads_masked)
    arguments = {"problem": context.problem(skips=False), "operands": context.operands("Q", "K", "V")}
    return KernelCall(_KERNELS, "block_norms", config, {**arguments, "norms": "BLOCK_NORMS"})


@lru_cache(maxsize=256)
def _pruning_body(analysis: ScoreAnalysis, dialect: Dialect) -> Body:
    code, rank = LogitRanges(analysis, dialect), analysis.attention.batch_rank
    config = {"axes": tuple(range(rank)), "group": 32, "start": code.start, "ranges": code.function()}
    problem = problem_argument(rank, seqlen_k="NK", **mask_arguments(analysis), aux=tuple_of(code.start.needs))
    arguments = {"problem": problem, "norms": "BLOCK_NORMS", "pruned": "PRUNED"}
    return calling("block_mask_pruning", [KernelCall(_KERNELS, "prune_blocks", config, arguments)])


def plan_pruning(problem: Problem) -> LaunchPlan:
    """Fills the block mask of `problem.pruned()`."""
    rows, columns = (ceil_div(length, BLOCK) for length in problem.lengths)
    lines, pruned = problem.batch_heads * (rows + columns), problem.pruned_block_mask
    buffers = {"BLOCK_NORMS": Buffer("BLOCK_NORMS", (lines,)), "PRUNED": pruned}
    context = context_for(problem, Tiling(rows_in(8192, max(padded_widths(problem.attention))), 16, 4, 1))
    body = _pruning_body(problem.analysis, Dialect("tl", problem.device.interpreted, problem.int64_index))
    return (
        launch_kernel(problem, _block_norms, context, lines, {"NK": problem.seqlen_k}, buffers)
        + launch(problem, body, problem.batch_heads * rows, problem.side_integers(), buffers)
        + plan_lists(problem, lines, pruned)
    )
