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
from inductor_ext.ir.expr import FLOAT, MASKED_BELOW
from inductor_ext.ir.index import FloorDiv, Mod

INDEX_FUNCTIONS: dict[Any, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
}
RENAMED: dict[str, Callable[..., Tensor]] = {
    "not": torch.bitwise_not,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}


def positions(batch: Sequence[int], rows: Tensor, cols: Tensor, params: Sequence[int] = ()) -> dict[str, Tensor | int]:
    """Every position by name, shaped to broadcast to `[*batch, rows, cols]`."""
    found: dict[str, Tensor | int] = {"i": rows[:, None], "j": cols, **{f"p{n}": p for n, p in enumerate(params)}}
    for axis, size in enumerate(batch):
        found[f"b{axis}"] = torch.arange(size, device=rows.device).view(-1, *[1] * (len(batch) - axis + 1))
    return found


def _index(value: sympy.Expr, names: Mapping[str, Tensor | int]) -> Tensor | int:
    if value.is_Integer:
        return int(value)
    if value.is_Symbol:
        return names[value.name]
    return reduce(INDEX_FUNCTIONS[value.func], (_index(arg, names) for arg in value.args))


def evaluate(
    expr: Expr,
    names: Mapping[str, Tensor | int],
    aux: Sequence[Tensor],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`names` holds the positions, and "score" or "prob" if they are read. Floats are computed in `dtype`."""
    done: dict[Expr, Tensor] = {}
    for node in expr.walk():
        args, kind = [done[arg] for arg in node.args], dtype if node.dtype == FLOAT else node.dtype
        result: Tensor | float
        if node.op in ("score", "prob"):
            result = names[node.op]
        elif node.op in ("const", "index"):
            result = node.value if node.op == "const" else _index(node.value, names)
        elif node.op == "load":
            tensor = aux[node.value]
            inside = (arg.clamp(0, size - 1)[None] for arg, size in zip(args, tensor.shape, strict=True))
            result = tensor[tuple(position[0] if position.dim() > 1 else position for position in inside)]
        elif node.op in ("cast", "wrap"):
            result = args[0].to(node.value or kind)
        elif node.op in ("round_to", "round_if_masked"):
            x = args[0].detach()
            nearest = x.to(node.value).to(kind)
            moved = torch.where(x.isfinite(), args[0] - x, 0.0) + nearest  # the gradient passes
            result = moved if node.op == "round_to" else torch.where(x <= MASKED_BELOW, moved, args[0])
        elif node.op in ("clamp_min", "clamp_max") and node.args[1].op == "const":
            result = getattr(torch, node.op)(args[0], node.args[1].value)  # its gradient at a tie may differ
        else:
            result = (RENAMED.get(node.op) or getattr(torch, node.op))(*args)
        done[node] = (
            result.to(kind) if isinstance(result, Tensor) else torch.full((), result, dtype=kind, device=device)
        )
    return done[expr]
