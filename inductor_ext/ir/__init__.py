"""The site description: what `patterns` produces and `lowerings` consumes."""

from inductor_ext.ir.attention import Attention, AuxTensor, Operand, RowMod
from inductor_ext.ir.expr import PROB, SCORE, Expr
from inductor_ext.ir.index import KEY, QUERY, batch_axis, param

__all__ = [
    "KEY",
    "PROB",
    "QUERY",
    "SCORE",
    "Attention",
    "AuxTensor",
    "Expr",
    "Operand",
    "RowMod",
    "batch_axis",
    "param",
]
