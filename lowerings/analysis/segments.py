"""Keys that are joined along the head from tensors in memory, as latent attention's are."""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.ir import KEY, Expr, Operand, batch_axis
from inductor_ext.ir.expr import index
from inductor_ext.ir.index import COLUMN


@dataclass(frozen=True)
class Segment:
    """Columns of the keys that are those of one source of their mod."""

    slot: int
    axes: tuple[int, ...]  # the batch axis of each of the source's first dimensions
    column: int  # of the source, at which it starts
    width: int


def _segment(key: Operand, read: Expr, start: int, end: int) -> Segment | None:
    assert key.mod is not None
    if read.op != "load" or len(read.args) < 2 or key.mod.sources[read.value].dtype != key.dtype:
        return None
    *batch, row, column = read.args
    axes = {index(batch_axis(axis)): axis for axis in range(len(key.spans))}
    if key.mod.sources[read.value].computed or row != index(KEY) or column.op != "index":
        return None
    offset = column.value - COLUMN + start
    return Segment(read.value, tuple(axes[at] for at in batch), int(offset), end - start) if offset.is_Integer else None


def key_segments(key: Operand) -> tuple[Segment, ...]:
    """The two that the key's mod joins. Empty if it does anything else."""
    if key.mod is None or key.mod.expr.op != "where":
        return ()
    condition, left, right = key.mod.expr.args
    if condition.op != "lt" or condition.args[0] != index(COLUMN) or condition.args[1].symbols:
        return ()
    cut = int(condition.args[1].value)
    first, second = _segment(key, left, 0, cut), _segment(key, right, cut, key.head_dim)
    return (first, second) if first and second else ()
