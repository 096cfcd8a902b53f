"""The device functions that are generated for a site: its mods and their gradients, for one tile at a time.

| Function | Takes | Returns |
|---|---|---|
| `hoist` | `b`, and the other positions that a loop holds fixed | a closure with the loop's invariants |
| `score_mod` | the scores `s`, and the step's `positions` | the logits, which times `factor` are in base 2; a closure |
| `prob_mod` | the probabilities `p` | the values' weights; what the row's sum counts; a closure |
| `score_grad` | `dp`, `delta`, and for careful tiles `dlse` | the scores' gradient; those of aux tensors |
| `key_range` | nothing | each query's first and last key |
| `sink`, `sink_grad` | nothing; the sink's gradient | the sink's logit; the gradients of aux tensors |

Each but the first also takes the closure of the one above it, and the last three that of `hoist`.
Careful tiles take their scores times `ScoreAnalysis.shrink`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from inductor_ext.ir import PROB, SCORE, Expr
from inductor_ext.ir.expr import BOOL, INT, apply, const, simplify
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.ir.expr.row_tables import RowTable
from inductor_ext.ir.expr.simplify import ZERO, variable
from inductor_ext.lowerings.analysis.masks import without_fill
from inductor_ext.lowerings.analysis.score import LOG2E, ScoreAnalysis
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen import dropout
from inductor_ext.lowerings.codegen.module import CLOSURE, Function, call, tuple_of
from inductor_ext.lowerings.codegen.printer import Dialect, Printer, names_in

Position = Literal["i", "j"]
IS_REAL = {"i": "i < NQ", "j": "j < NK"}
KEEP = variable("keep")
# PTX that rounds two float32 numbers, and gives them both packed and widened again.
_ROUND_PAIR = {
    torch.bfloat16: "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;",
    torch.float16: "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $0, $4, $3; mov.b32 {a, b}, $0; "
    "cvt.f32.f16 $1, a; cvt.f32.f16 $2, b; }",
}


def batch_position(rank: int) -> str:
    return tuple_of(f"b{axis}" for axis in range(rank))


def problem_argument(rank: int, **fields: object) -> str:
    """A `device_code.addressing.DeviceProblem`."""
    return call("DeviceProblem", tuple_of(f"B{axis}" for axis in range(rank)), "NQ", **fields)


def mask_arguments(analysis: ScoreAnalysis) -> dict[str, str]:
    """The fields of such a problem by which a kernel skips tiles, if it can."""
    if analysis.mask is None:
        return {} if analysis.band is None else {"band": "(LOW, HIGH)"}
    axes = range(analysis.attention.batch_rank)
    strides = tuple_of(f"BLOCK_MASK_s{axis}" if axis in analysis.mask.axes else None for axis in axes)
    return {"block_mask": "BLOCK_MASK", "block_mask_strides": strides}


class LoopCode:
    """The functions of one kernel, whose CTAs own a tile of the position `outer`.

    Its loop runs over tiles of the other position, or else with one tile of that over the `batch_axes`. Loads along a
    position in `checked` are masked by its length. The integers in `ones` are known to be 1.
    Each of the row `tables` comes with a power of two that its width does not exceed. Their gradients are summed by
    column, and if it `multiplies`, the fast path reads them by products.
    """

    def __init__(
        self,
        analysis: ScoreAnalysis,
        dialect: Dialect,
        outer: Position = "i",
        checked: Sequence[Position] = (),
        batch_axes: Sequence[int] | None = None,
        ones: Sequence[str] = (),
        tables: Sequence[tuple[RowTable, int]] = (),
        multiplies: bool = False,
    ) -> None:
        self.analysis, self.outer, self.inner = analysis, outer, "j" if outer == "i" else "i"
        attention, b = analysis.attention, batch_position(analysis.attention.batch_rank)
        bounds = {position: IS_REAL[position] for position in checked}
        self.printer = Printer(dialect, [tensor.dtype for tensor in attention.aux]).fork(**bounds)
        self.printer.lines += [f"{name} = 1" for name in ones]
        self.random: tuple[str, str] | None = None
        if batch_axes is None:
            fixed, self.positions = f"bi, {outer}0, {outer}", f"{self.inner}0, {self.inner}"
            self._hoist({self.inner, f"{self.inner}0"})
            self.random = dropout.print_outer(self.printer, outer) if attention.dropout else None
        else:
            fixed, self.positions = (
                "i0, i, j0, j",
                tuple_of([*(f"b{axis}" for axis in range(attention.batch_rank)), "bi"]),
            )
            self._hoist({f"b{axis}" for axis in batch_axes})
        self.tables = dict(tables)
        self.held_factors = {x: self.table_factor(self.printer, x, outer) for x in self.tables if multiplies}
        self.hoist = Function({"b": b, "fixed": fixed}, self.printer.take(), [CLOSURE])

    def _hoist(self, changing: set[str]) -> None:
        for expr in (self.analysis.logits["partial"], self.analysis.weight):
            for node in expr.walk():
                if node.op not in ("const", "index") and not node.varies and not changing & names_in(node):
                    self.printer.emit(node)

    def table_factor(self, scope: Printer, table: RowTable, position: str) -> str:
        """Of the two whose product is the table's tile, the one that varies with `position`."""
        width, along = self.tables[table], "None, :" if position == self.outer else ":, None"
        columns = scope.let(f"table_columns({width})[{along}]", width)
        if position == "j":
            return scope.let(f"one_hot({scope.emit(table.column)}, {columns})")
        pointers, is_real = scope.address(table.at(variable(columns, INT)), aux_name(table.slot))
        return scope.let(call("entry_bytes", pointers, is_real, position != self.outer))

    @property
    def aux(self) -> str:
        """The argument of `hoist`. Ask only once all functions are made."""
        return tuple_of(self.hoist.needs)

    def destination(self, slot: int, base: str) -> Function:
        """Returns the pointers, and their condition, that address the tensor `base` as `slot` is read."""
        scope = self.printer.fork()
        pointers, is_real = scope.address(self.analysis.loads[slot], base)
        return self.hoist.then({}, scope.take(), pointers, is_real)

    def key_range(self) -> Function | None:
        if (found := self.analysis.key_range) is None:
            return None
        scope = self.printer.fork()
        first, last = scope.emit(found.first), scope.emit(found.last)
        return self.hoist.then({}, scope.take(), first, last)

    def invariant(self, expr: Expr) -> Function:
        """Returns something that does not vary along the loop."""
        scope = self.printer.fork()
        name = scope.emit(expr)
        return self.hoist.then({}, scope.take(), name)

    def sink(self) -> Function | None:
        return None if self.analysis.sink is None else self.invariant(self.analysis.sink)

    def sink_grad(self, slots: Sequence[int]) -> Function | None:
        if self.analysis.sink is None or not self.analysis.sink_slots:
            return None
        scope, found = self.printer.fork(), gradients(self.analysis.sink, variable("dz"))
        names = [scope.emit(found.get(self.analysis.loads[slot], ZERO)) for slot in slots]
        return self.hoist.then({"dz": "dz"}, scope.take(), tuple_of(names))

    def tile(self, kind: str, checks_bounds: bool = False) -> TileCode:
        return TileCode(self, kind, checks_bounds)


class TileCode:
    """The functions for tiles of one kind: "full", "partial", "bits" or "careful". Ask for them in their order."""

    def __init__(self, loop: LoopCode, kind: str, checks_bounds: bool) -> None:
        self.loop, self.analysis, self.kind = loop, loop.analysis, kind
        self.is_real = IS_REAL[loop.inner] if checks_bounds else None
        self.printer = loop.printer.fork(**({loop.inner: self.is_real} if self.is_real else {}))
        self.score = self.analysis.logits[kind]
        self.unscaled, factor = (self.score, 1.0) if kind == "careful" else simplify.peel_factor(self.score)
        self.factor = factor * LOG2E
        self._last = loop.hoist

    @property
    def constants(self) -> dict[str, float]:
        """What a kernel must know to call these functions."""
        return {"shrink": self.analysis.shrink} if self.kind == "careful" else {"factor": self.factor}

    def _function(self, parameters: Mapping[str, str], *results: str) -> Function:
        self._last = self._last.then(parameters, self.printer.take(), *results)
        return self._last

    def _name_shrunk_score(self) -> None:
        """Its product with its factors is made from the argument `s`, and never from the score, which may overflow."""
        printer, analysis, shrunk = self.printer, self.analysis, variable("s")
        product = simplify.product_with_score(self.score)
        printer.names[product] = printer.emit(simplify.substitute(analysis.from_shrunk(product), {SCORE: shrunk}))
        printer.sealed = product
        if analysis.has_learned_tensors:  # the gradient of a factor is the score times a number that may be 0
            self._clamp_score(printer.emit(simplify.mul(shrunk, const(1 / analysis.shrink))))
        else:
            printer.names[SCORE] = f"(s * {1 / analysis.shrink})"

    def _clamp_score(self, name: str) -> None:
        self.printer.names[SCORE] = self.printer.let(self.printer.dialect.finite(name))

    def _look_up(self, table: RowTable) -> None:
        loop, dtype = self.loop, self.analysis.attention.aux[table.slot].dtype
        factors = loop.held_factors[table], loop.table_factor(self.printer, table, loop.inner)
        self.printer.names[table.load] = self.printer.held(call("looked_up", *factors, f"tl.{type_name(dtype)}"), dtype)

    def score_mod(self, loaded: Sequence[int] | None = None, clamps: bool = False) -> Function:
        """A kernel that loads the tiles of some slots itself passes them, and the mask's bits if it has any.

        If a fast path `clamps`, an overflowed score counts as the largest float, which a hard row's shift rules out.
        """
        parameters = {"s": "s", "positions": self.loop.positions}
        if loaded is not None:
            parameters |= {"tiles": tuple_of(f"tile{slot}" for slot in loaded), "bit": "bit"}
            self.printer.sizes["bit"] = 2**25
        for slot in loaded or ():
            dtype = self.analysis.attention.aux[slot].dtype
            self.printer.names[self.analysis.loads[slot]] = self.printer.held(f"tile{slot}", dtype)
        for table in () if self.kind == "careful" else self.loop.held_factors:
            self._look_up(table)
        if self.analysis.shrink != 1 and self.kind == "careful":
            self._name_shrunk_score()
        elif self.analysis.shrink != 1 and clamps:
            self._clamp_score("s")
        logits = self.printer.emit(self.unscaled)
        if not any(node.op == "score" for node in self.unscaled.walk()):
            logits = self.printer.let(f"{logits} + {self.printer.dialect.ns}.zeros_like(s)")
        return self._function(parameters, logits, CLOSURE)

    def _dropped(self, x: Expr) -> Expr:
        rate = self.analysis.attention.dropout
        if not rate:
            return x
        if KEEP not in self.printer.names:
            shared = self.loop.random or dropout.print_outer(self.printer, self.loop.outer)
            self.printer.names[KEEP] = dropout.print_keep(self.printer, rate, self.loop.inner, shared)
        return simplify.mul(x, KEEP)

    def _real(self, node: Expr, could_poison: bool) -> str:
        """Padding lanes hold whatever the expression makes of zeros, so sums must not see them."""
        value, ns = self.printer.emit(node), self.printer.dialect.ns
        return self.printer.let(f"{ns}.where({self.is_real}, {value}, 0.0)") if self.is_real and could_poison else value

    def prob_mod(self, rounds: bool = False) -> Function:
        """If it `rounds`, the weights are those of the values' type. Without a `score_mod` it takes `positions` too."""
        parameters = {"p": "p", "positions": self.loop.positions} if self._last is self.loop.hoist else {"p": "p"}
        weight = self.analysis.weight
        weights, counted = (
            self._rounded_weights() if rounds else (self._real(self._dropped(weight), weight != PROB), "p")
        )
        return self._function(parameters, weights, counted, CLOSURE)

    def _rounded_weights(self) -> tuple[str, str]:
        """And the probabilities that they then stand for."""
        printer, weight, attention = self.printer, self.analysis.weight, self.analysis.attention
        dtype, dialect = attention.value.dtype, printer.dialect
        if weight == PROB and not (attention.dropout or dialect.interpreted or self.kind == "careful"):
            types = f"({dialect.ns}.{type_name(dtype)}, {dialect.ns}.float32)"
            arguments = f'"{_ROUND_PAIR[dtype]}", "=r,=f,=f,f,f", [p], {types}, True, 2'
            printer.lines.append(f"weights, counted = {dialect.ns}.inline_asm_elementwise({arguments})")
            return "weights", "counted"
        counted = nearest = variable(printer.let(dialect.nearest(printer.emit(weight), dtype)))
        if weight != PROB:
            size, limits = apply("abs", weight), torch.finfo(dtype)
            is_normal = simplify.both(apply("ge", size, const(limits.tiny)), apply("le", size, const(limits.max)))
            counted = simplify.where(is_normal, simplify.mul(PROB, simplify.div(nearest, weight)), PROB)
        name = printer.emit(counted)
        return self._real(self._dropped(nearest), weight != PROB), name

    def of_nan(self) -> Function | None:
        """Returns the weights that NaN probabilities would get, if there is a `prob_mod` that could hide them."""
        if self.analysis.weight == PROB:
            return None
        return self._function({}, self._real(simplify.substitute(self.analysis.weight, {PROB: const(torch.nan)}), True))

    def score_grad(self, slots: Sequence[int] = (), takes_empty: bool = False) -> Function:
        """The scores' gradient leaves out `analysis.score_scale`. That of a row table is summed by its columns.

        A kernel that `takes_empty` blocks applies the mask here too, or a NaN in a head that is wholly masked would
        reach gradients that are 0 in eager.
        """
        analysis, early = self.analysis, self.analysis.early_scale
        dp = simplify.mul(self._dropped(variable("dp")), const(analysis.keep_scale * early))
        factor = const(early if self.kind == "careful" else 1.0)
        delta, dlse = (simplify.mul(variable(name), factor) for name in ("delta", "dlse"))
        of_weight = gradients(analysis.weight, dp)
        excess = simplify.sub(of_weight.get(PROB, ZERO), delta)
        if self.kind == "careful":
            # Where one key has all the weight the two terms are equal, but they were summed in different orders.
            alone = Expr("eq", BOOL, (PROB, simplify.ONE))
            excess = simplify.add(simplify.where(alone, simplify.mul(excess, ZERO), excess), dlse)
        upstream = simplify.mul(PROB, excess)
        score = self.score if self.kind == "careful" or takes_empty else without_fill(self.score)
        of_score, (scaled, scale) = gradients(score, upstream), simplify.scaled_score(score)
        ds = simplify.mul(of_score.get(scaled, ZERO), const(scale / early / analysis.score_scale))
        if ds == ZERO:
            ds = simplify.mul(PROB, ZERO)
        name, aux_grads = self._real(ds, ds != upstream or analysis.weight != PROB), []
        for slot in slots:
            total = simplify.add(*(found.get(analysis.loads[slot], ZERO) for found in (of_score, of_weight)))
            total = simplify.mul(PROB, ZERO) if total == ZERO else simplify.mul(total, const(1 / early))
            aux_grads.append(self._summed_if_table(self._real(total, True), slot))
        return self._function({each: each for each in ("dp", "delta", "dlse")}, name, tuple_of(aux_grads))

    def _summed_if_table(self, tile: str, slot: int) -> str:
        for table, width in self.loop.tables.items():
            if table.slot == slot:
                return self.printer.let(call("sums_by_column", tile, self.printer.emit(table.column), width))
        return tile


def dialect_for(analysis: ScoreAnalysis, ns: str, interpreted: bool = False, int64_index: bool = False) -> Dialect:
    return Dialect(ns, interpreted, int64_index, approximates=not (analysis.precise or interpreted))
