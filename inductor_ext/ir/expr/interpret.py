"""Evaluates expressions with torch's own operators, on broadcastable index tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor

from inductor_ext.ir import Expr
from inductor_ext.ir.expr import FLOAT
from inductor_ext.ir.expr.operators import OPERATORS
from inductor_ext.ir.index import FloorDiv, Mod

INDEX_FUNCTIONS: dict[Any, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
}


def positions(batch: Sequence[int], rows: Tensor, cols: Tensor, params: Sequence[int] = ()) -> dict[str, Tensor | int]:
    """Every position by name, shaped to broadcast to `[*batch, rows, cols]`."""
    found: dict[str, Tensor | int] = {"i": rows[:, None], "j": cols, **{f"p{n}": p for n, p in enumerate(params)}}
    for axis, size in enumerate(batch):
        found[f"b{axis}"] = torch.arange(size, device=rows.device).view(-1, *[1] * (len(batch) - axis + 1))
    return found


def index_value(value: sympy.Expr, names: Mapping[str, Tensor | int]) -> Tensor | int:
    if value.is_Integer:
        return int(value)
    if value.is_Symbol:
        return names[value.name]
    return reduce(INDEX_FUNCTIONS[value.func], (index_value(arg, names) for arg in value.args))


def _load(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    inside = (at.clamp(0, size - 1)[None] for at, size in zip(indices, tensor.shape, strict=True))
    return tensor[tuple(position[0] if position.dim() > 1 else position for position in inside)]


def evaluate(
    expr: Expr,
    names: Mapping[str, Tensor | int],
    aux: Sequence[Tensor],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The value of `expr`, with floats in `dtype`. `names` holds the positions, variables, "score" and "prob"."""
    done: dict[Expr, Tensor] = {}
    for node in expr.walk():
        args, kind = [done[arg] for arg in node.args], dtype if node.dtype == FLOAT else node.dtype
        result: Tensor | float
        entry = OPERATORS[node.op]
        if node.op in ("score", "prob", "variable"):
            result = names[node.value or node.op]
        elif node.op in ("const", "index"):
            result = node.value if node.op == "const" else index_value(node.value, names)
        elif node.op == "load":
            result = _load(aux[node.value], args)
        elif entry.function is None:
            raise NotImplementedError(f"the operator `{node.op}` is not pointwise")
        elif entry.narrows:
            result = entry.function(*args, node.value)
        elif node.op in ("clamp_min", "clamp_max") and node.dtype == FLOAT and node.args[1].op == "const":
            result = entry.function(args[0], node.args[1].value)  # with a number, the gradient at a tie may differ
        else:
            result = entry.function(*args)
        done[node] = (
            result.to(kind) if isinstance(result, Tensor) else torch.full((), result, dtype=kind, device=device)
        )
    return done[expr]
