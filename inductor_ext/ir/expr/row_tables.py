"""Finds row tables: biases such as `by_row[b, h, i, j // width]`, where each key looks up one of a query's numbers.

The relative positions of SAM, ViTDet and MViT are two of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.ir.expr import FLOAT, Expr, index
from inductor_ext.ir.index import KEY, QUERY

WIDEST_TABLE = 64  # columns, up to which kernels read one by a product. A wider one's costs more than the attention's


@dataclass(frozen=True)
class RowTable:
    load: Expr
    dim: int  # along which keys look up

    @property
    def slot(self) -> int:
        return int(self.load.value)

    @property
    def column(self) -> Expr:
        """The index of each key."""
        return self.load.args[self.dim]

    def at(self, column: Expr) -> Expr:
        """The load, with another index along `dim`."""
        args = self.load.args
        return Expr("load", FLOAT, (*args[: self.dim], column, *args[self.dim + 1 :]), self.slot)


def as_row_table(node: Expr) -> RowTable | None:
    if node.op != "load" or node.dtype != FLOAT or QUERY not in node.symbols:
        return None
    tables = [RowTable(node, dim) for dim, arg in enumerate(node.args) if KEY in arg.symbols]
    if len(tables) != 1 or QUERY in tables[0].column.symbols or tables[0].column == index(KEY):
        return None
    return tables[0]
