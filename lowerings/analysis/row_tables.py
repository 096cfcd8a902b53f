"""Finds row tables: biases such as `by_row[b, h, i, j // width]`, where each key looks up one of a query's numbers.

The relative positions of SAM, ViTDet and MViT are two of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from inductor_ext.ir import KEY, QUERY, Attention, Expr
from inductor_ext.ir.expr import FLOAT, index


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


def row_tables_in(attention: Attention, logit: Expr) -> list[RowTable]:
    """Those of 16-bit floats."""
    found = []
    for node in logit.walk():
        if node.op == "load" and node.dtype == FLOAT and attention.aux[node.value].dtype.itemsize == 2:
            dims = [dim for dim, arg in enumerate(node.args) if KEY in arg.symbols]
            if len(dims) == 1 and QUERY in node.symbols and not node.varies:
                table = RowTable(node, dims[0])
                found += [table] if QUERY not in table.column.symbols and table.column != index(KEY) else []
    return found
