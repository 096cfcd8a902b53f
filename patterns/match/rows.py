"""How a site's batch axes and query run through the rows of the user's softmax."""

from __future__ import annotations

from collections.abc import Hashable

import sympy

from inductor_ext.ir.index import QUERY
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.score import ScoreBuilder
from inductor_ext.patterns.trace.axes import ONE, ZERO, flatten, product, same_size
from inductor_ext.patterns.trace.graph import shape


def _strides(builder: ScoreBuilder) -> list[tuple[sympy.Expr, sympy.Expr]] | None:
    """The size and the stride of each batch axis and of the query, in rows counted through all dimensions."""
    softmax, space, position = builder.chain.softmax, builder.space, builder.logits_at
    assert position is not None
    sizes, dim, axes = shape(softmax.logits), softmax.dim, (*space.outer, QUERY)
    terms = space.indexer().terms(flatten(position[:dim] + position[dim + 1 :], sizes[:dim] + sizes[dim + 1 :]))
    return [(space.sizes[axis], terms.get(axis, ZERO)) for axis in axes] if terms.keys() <= set(axes) else None


def row_order(builder: ScoreBuilder) -> tuple[int, ...]:
    """The numbers of those axes, from outermost to innermost. Declines unless they reach each row once."""
    softmax, zeros = builder.chain.softmax, builder.space.zeros
    problem = Decline("the rows of its statistics are rearranged or repeated", softmax.probs)
    if (strides := _strides(builder)) is None:
        raise problem
    order, reached = [axis for axis, (size, _) in enumerate(strides) if size == 1], ONE
    while len(order) < len(strides):
        fitting = (axis for axis, (_, stride) in enumerate(strides) if same_size(stride, reached, zeros))
        if (axis := next((each for each in fitting if each not in order), None)) is None:
            raise problem
        order.insert(0, axis)
        reached = sympy.expand(reached * strides[axis][0])
    if not same_size(sympy.expand(reached * shape(softmax.logits)[softmax.dim]), product(shape(softmax.logits)), zeros):
        raise problem
    return tuple(order)


def numbering(builder: ScoreBuilder) -> Hashable:
    """Equal for two sites of one softmax if each row has the same flat batch position and query in both."""
    if (strides := _strides(builder)) is None:
        return None
    *batch, query = strides
    merged: list[tuple[sympy.Expr, sympy.Expr]] = []
    for size, stride in batch:
        if merged and merged[-1][1] == sympy.expand(size * stride):
            size = sympy.expand(size * merged.pop()[0])
        merged.append((size, stride))
    return *merged, query
