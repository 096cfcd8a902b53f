"""Infers a chain's axes: the iteration space is refined until the expressions and the operands agree on it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from inductor_ext.ir.expr import SCORE
from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.ir.index import COLUMN, FEW_QUERIES, KEY, QUERY, FloorDiv
from inductor_ext.patterns.arithmetic import NARROW
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.around.cache_writes import with_write
from inductor_ext.patterns.match.around.surroundings import Surroundings
from inductor_ext.patterns.match.facts import differentiated, has_one_term
from inductor_ext.patterns.match.matmuls import factors
from inductor_ext.patterns.match.operands import OperandSource, find_result, find_source, join_sources
from inductor_ext.patterns.match.score import Chain, ScoreBuilder, as_operand
from inductor_ext.patterns.trace.axes import (
    MAX_BATCH_AXES,
    ONE,
    ZERO,
    Index,
    IterationSpace,
    SplitAxis,
    ratio,
    symbols,
)
from inductor_ext.patterns.trace.graph import info, name, origin, packet, shape, value
from inductor_ext.patterns.trace.symints import fixed, guarded_zeros, size_of, typical_size

aten = torch.ops.aten

_RESHUFFLED = "rows of the scores are reshuffled or cut before the softmax"
_RESHUFFLED_ADVICE = "rearrange the queries and keys before their product, or add the shifted term as a bias"


@dataclass(frozen=True)
class Solution:
    """A chain's expressions, operands and output, all in one iteration space."""

    builder: ScoreBuilder
    query: OperandSource
    key: OperandSource
    value: OperandSource
    result: OperandSource


class _Retry(Exception):
    """Start again in another iteration space."""

    def __init__(self, space: IterationSpace) -> None:
        self.space = space


def solve(chain: Chain, stops: set[fx.Node], taken: Collection[fx.Node] | None = None) -> Solution:
    """The solution for a chain. It does not look through `stops`, which must be read as they are.

    If it is told which nodes other sites have `taken`, it also takes in the work around the attention.
    """
    for product in (chain.qk, chain.pv):
        if value(product).dtype not in (*NARROW, torch.float32):
            raise Decline(f"it runs in {type_name(value(product).dtype)}", product, "use float32 or a 16-bit type")
    if packet(chain.pv) not in (aten.bmm, aten.mm):
        reason = f"the product with the values is `{name(chain.pv)}`, which can also scale and add"
        raise Decline(reason, chain.pv, "use `@`, and scale or add after it")
    if origin(chain.pv).kwargs.get("out") is not None:
        raise Decline("the product with the values is written to `out`", chain.pv, "copy its result there")
    # Kernels are built per head size, so it cannot stay dynamic.
    left, right = factors(chain.qk)
    for node, dim in ((left, -1), (right, -2), (chain.pv, -1 if chain.weights_first else -2)):
        fixed(value(node).shape[dim], "head size")
    *batch, rows, keys = shape(chain.weights)
    rows, keys = (rows, keys) if chain.weights_first else (keys, rows)
    row_sizes, query = ((), None) if rows == 1 else ((rows,), 0)
    space = IterationSpace(tuple(size for size in batch if size != 1), row_sizes, query, keys, guarded_zeros())
    if 0 in (*batch, rows, keys):
        raise Decline("it has no elements", chain.pv)
    stops = set(stops)
    while True:
        try:
            found = _attempt(chain, space, stops)
            found = found if taken is None or found.builder.is_detached else _with_surroundings(found, stops, taken)
        except SplitAxis as split:
            space = space.split(split.axis, split.inner)
            space = _likeliest_query(space) if split.axis == QUERY else space
        except _Retry as retry:
            space = retry.space
        else:
            # Beside other terms a soft mask rules out no tile, so it is better read than computed.
            unhelpful = set() if has_one_term(found.builder.score_mod) else found.builder.inliner.soft_masks
            if not (conflicts := (_conflicts(found) | unhelpful) - stops):
                return found
            stops |= conflicts


def _likeliest_query(space: IterationSpace, barred: frozenset[sympy.Symbol] = frozenset()) -> IterationSpace:
    """The space with the query chosen among rows that hold heads too: a dynamic axis, or else the longest."""
    free = [at for at, axis in enumerate(space.row_axes) if axis not in barred]
    best = max(reversed(free), key=lambda at: space.rows[at] if space.rows[at].is_Integer else sympy.oo, default=None)
    return replace(space, query=best)


def _attempt(chain: Chain, space: IterationSpace, stops: set[fx.Node]) -> Solution:
    builder = ScoreBuilder(chain, space, stops)
    if builder.qk_at is None or not builder.score_mod.varies:
        raise Decline("the softmax does not depend on the product of queries and keys", chain.softmax.probs)
    if value(chain.qk).requires_grad and SCORE not in differentiated(builder.score_mod):
        if value(chain.pv).requires_grad:  # a site would give them zeros, where eager gives none
            raise Decline("the product of queries and keys is only compared", chain.qk, "detach the queries and keys")
        builder.is_detached = True
    batch, row, column, keys_last = _roles(chain, space, builder.qk_at)
    narrow = chain.softmax.spelling.operand_dtype or value(chain.pv).dtype
    qk_dtype = value(chain.qk).dtype
    left, right = factors(chain.qk)
    queries, keys = (left, right) if keys_last else (right, left)
    head_dim = shape(left)[-1]
    inner = COLUMN if head_dim != 1 else ZERO
    query_at = as_operand(queries, batch, row, inner, plain=keys_last)
    key_at = as_operand(keys, batch, inner, column, plain=keys_last)

    def qk_source(node: fx.Node, at: Index, length: sympy.Symbol, dtype: torch.dtype) -> OperandSource | None:
        axes, slices_in = (*space.outer, length, COLUMN), chain.aten_graph if chain.others else None
        return find_source(node, at, axes, space.indexer(head_dim), dtype, stops, fold_scale=True, slices_in=slices_in)

    query = key = None
    if qk_dtype == torch.float32:  # 16-bit operands need not be widened first: the kernel accumulates in float32
        query, key = qk_source(queries, query_at, QUERY, narrow), qk_source(keys, key_at, KEY, narrow)
    if query is None or key is None:
        query, key = qk_source(queries, query_at, QUERY, qk_dtype), qk_source(keys, key_at, KEY, qk_dtype)
    values, result = _pv_sources(chain, space, narrow, stops)
    if query is None or key is None or values is None or result is None:
        raise Decline(_RESHUFFLED, chain.softmax.logits, _RESHUFFLED_ADVICE)
    return Solution(builder, query, key, values, result)


def _with_surroundings(found: Solution, stops: set[fx.Node], taken: Collection[fx.Node]) -> Solution:
    chain, space = found.builder.chain, found.builder.space
    is_inference = not value(chain.pv).requires_grad
    is_decoding = is_inference and space.has_few_queries
    around = Surroundings(chain.aten_graph, space, stops, taken, looks_up=is_decoding)
    query, key, values, result = found.query, found.key, found.value, found.result
    if all(moves or size == 1 for moves, size in zip(query.view.moves, result.view.sizes, strict=True)):
        query = around.of_operand(query, QUERY)
    if is_inference and typical_size(space.sizes[QUERY]) <= FEW_QUERIES:
        key, values = (replace(around, looks_up=True).of_operand(each, KEY) for each in (key, values))
    elif is_inference:
        key = around.of_joined_keys(key)
    if not chain.statistics and not info(chain.softmax.probs).late_division:
        result = around.of_output(result)
    if is_decoding and not chain.statistics:
        key, values = (with_write(around, each, result.node) for each in (key, values))
    query, key, values = join_sources([query, key, values], space, stops)
    return Solution(found.builder, query, key, values, result)


def _pv_sources(
    chain: Chain, space: IterationSpace, dtype: torch.dtype, stops: set[fx.Node]
) -> tuple[OperandSource | None, OperandSource | None]:
    """The tensors behind the values and the output."""
    values = factors(chain.pv)[1 if chain.weights_first else 0]
    head_dim = size_of(value(chain.pv).shape[-1 if chain.weights_first else -2])
    inner, indexer = COLUMN if head_dim != 1 else ZERO, space.indexer(head_dim)
    batch, row, column = space.position
    value_at = as_operand(values, batch, column, inner, plain=chain.weights_first)
    result_at = as_operand(chain.pv, batch, row, inner, plain=chain.weights_first)
    return (
        find_source(values, value_at, (*space.outer, KEY, COLUMN), indexer, dtype, stops, fold_scale=False),
        find_result(chain.aten_graph, chain.pv, result_at, (*space.outer, QUERY, COLUMN), indexer, dtype),
    )


def _roles(chain: Chain, space: IterationSpace, position: Index) -> tuple[sympy.Expr, sympy.Expr, sympy.Expr, bool]:
    """The batch, query and key positions in the product of queries and keys, and whether its columns are the keys.

    The last two may hold batch axes too: `einsum` folds in those that only one factor has.
    """
    batch, row, column = (ZERO, *position)[-3:]
    keys_last = KEY in column.free_symbols if space.keys != 1 else shape(chain.qk)[-1] == ONE
    row, column = (row, column) if keys_last else (column, row)
    if QUERY in column.free_symbols or KEY in symbols((batch, row)):
        raise Decline(_RESHUFFLED, chain.softmax.logits, _RESHUFFLED_ADVICE)
    if space.sizes[QUERY] != 1 and QUERY not in symbols((batch, row)):
        reason = "the scores of one query are broadcast over several rows"
        raise Decline(reason, chain.softmax.logits, "expand the query before its product with the keys")
    if QUERY in batch.free_symbols:
        # The keys change along the rows of the second product, so part of those rows is a batch axis.
        cuts = (each.args[1] for each in batch.atoms(FloorDiv) if each.args[0] == QUERY)
        inner = next((cut for cut in cuts if ratio(space.sizes[QUERY], cut) not in (None, 1)), None)
        if len(space.outer) >= MAX_BATCH_AXES:
            raise Decline(f"it has more than {MAX_BATCH_AXES} batch axes", chain.qk, "flatten some of them")
        if inner is not None:
            raise _Retry(space.split(QUERY, inner))
        raise _Retry(_likeliest_query(space, frozenset(batch.free_symbols)))
    return batch, row, column, keys_last


def _conflicts(found: Solution) -> set[fx.Node]:
    """Nodes to stop at, so that the original operations can be run from the op's tensors alone.

    A tensor that one role reads must not be looked through by another, or be read in another type.
    """
    sources = (found.query, found.key, found.value)
    inliner = found.builder.inliner
    mods = [mod for source in (*sources, found.result) for mod in source.mods]
    loaded = [each.node for each in found.builder.used_loads()] + [each.node for mod in mods for each in mod.sources]
    read = [(x.node, x.dtype) for x in sources if not x.mod] + [(node, value(node).dtype) for node in loaded]
    passed = inliner.inlined.union(*(source.passed for source in sources), *(mod.inlined for mod in mods))
    conflicts = {node for node, _ in read if node in passed and value(node).requires_grad}
    for source in sources:
        if source.is_packed and sum(node is source.node for node, _ in read) > sum(
            x.node is source.node and x.is_packed for x in sources
        ):
            conflicts.add(source.passed[-1])  # another role would write over the parts' gradients
        if (
            not source.mod
            and source.dtype != value(source.node).dtype
            and any(n is source.node and t != source.dtype for n, t in read)
        ):
            conflicts.update(node for node in source.passed if packet(node) is aten._to_copy)
    return conflicts
