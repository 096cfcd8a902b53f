"""Torch's symbolic sizes, as plain sympy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy import functions

from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace.axes import ratio

_FUNCTIONS: dict[type, Any] = {
    functions.FloorDiv: FloorDiv,
    functions.CleanDiv: FloorDiv,
    functions.Mod: Mod,
    functions.PythonMod: Mod,
    functions.Max: sympy.Max,
    functions.Min: sympy.Min,
    **{same: same for same in (sympy.Add, sympy.Mul, sympy.Pow, sympy.Max, sympy.Min)},
}


@functools.lru_cache(maxsize=4096)
def _plain(expr: sympy.Expr) -> sympy.Expr:
    if expr.is_Integer or expr.is_Symbol:
        return expr
    if expr.func not in _FUNCTIONS:
        raise Decline(f"a size is computed in a way that is not supported: {expr}", advice="compile with dynamic=False")
    function, args = _FUNCTIONS[expr.func], list(map(_plain, expr.args))
    # Torch leaves `s**2 // s` as it is, which a view makes where the batch and the heads have one symbol.
    if function is FloorDiv and (quotient := ratio(*args)) is not None:
        return quotient
    return sympy.expand(function(*args))


def size_of(size: int | torch.SymInt) -> sympy.Expr:
    return _plain(size.node.expr) if isinstance(size, torch.SymInt) else sympy.Integer(size)


def guarded_zeros() -> frozenset[sympy.Expr]:
    """What the graph's guards hold at zero. Torch keeps both spellings of such a size, as `4 * (s0 // 4)` and `s0`."""
    mode, found = torch._guards.detect_fake_mode(), set()
    guards = mode.shape_env.guards if mode and mode.shape_env else ()
    for condition in (each for guard in guards for each in sympy.And.make_args(guard.expr)):
        if isinstance(condition, sympy.Eq):
            with contextlib.suppress(Decline):
                zero = _plain(condition.lhs) - _plain(condition.rhs)
                found.add(zero.replace(Mod, lambda whole, part: whole - part * FloorDiv(whole, part)))
    return frozenset(found)


def expression_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Expr:
    return number.node.expr


def is_data_dependent(value: Any) -> bool:
    """Whether a fake value has a size that only its data decides."""
    return bool(symbolic_shapes.free_unbacked_symbols(value))


def typical(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled. For choices that affect speed alone: it sets no guard."""
    if isinstance(size, int):
        return size
    return int(size.node.hint) if size.node.hint is not None else 1024


def typical_size(size: sympy.Expr) -> int:
    """The same for a size as `size_of` gives it."""
    mode = torch._guards.detect_fake_mode()
    if size.is_Integer or mode is None or mode.shape_env is None:
        return int(size) if size.is_Integer else 1024
    return int(
        size.xreplace(
            {symbol: mode.shape_env.size_hint(symbol, allow_none=True) or 1024 for symbol in size.free_symbols}
        )
    )


def surely(condition: bool | torch.SymBool) -> bool:
    """True only if it holds for every size. Sets no guard."""
    return bool(symbolic_shapes.statically_known_true(condition))


def fixed(size: int | torch.SymInt, what: str) -> int:
    """Specialises the graph on a size. Each of its symbols is, since `s // 4 == 16` would leave `s // 4` in shapes."""
    if isinstance(size, torch.SymInt) and (symbols := expression_of(size).free_symbols):
        if is_data_dependent(size) or symbols & _marked_dynamic(size.node.shape_env):
            raise Decline(
                f"its {what} must stay dynamic, and kernels are built for one", advice="do not mark it dynamic"
            )
        for symbol in sorted(symbols, key=str):
            size.node.shape_env.evaluate_expr(symbol)
    return int(size)


def equate(sizes: Iterable[int | torch.SymInt]) -> bool:
    """Makes one symbol of sizes that are equal in this call, with a guard. Returns whether there were several."""
    symbolic = {expression_of(x): x for x in sizes if isinstance(x, torch.SymInt) and not is_data_dependent(x)}
    symbols = [size for expr, size in symbolic.items() if expr.is_Symbol]
    for size in symbols[1:]:
        torch._check(size == symbols[0])
    return len(symbols) > 1


def _marked_dynamic(shape_env: Any) -> set[sympy.Symbol]:
    """The symbols of `mark_dynamic`. Dynamo fails the compile if one is specialised."""
    found: set[sympy.Symbol] = set()
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(size, torch.SymInt) and constraint is not None and not constraint.warn_only:
                found |= expression_of(size).free_symbols
    return found
