"""The site-specific statements of a kernel: logits, weights and their gradients, for one tile at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from inductor_ext.ir import PROB, Expr
from inductor_ext.ir.expr import BOOL, apply, const, simplify
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.simplify import ZERO, variable
from inductor_ext.lowerings.analysis.masks import without_fill
from inductor_ext.lowerings.analysis.score import LOG2E, ScoreAnalysis, plain_axis
from inductor_ext.lowerings.codegen import dropout
from inductor_ext.lowerings.codegen.printer import Dialect, Printer, names_in

KEEP = variable("keep")


def load_arguments(loads: Mapping[int, Expr]) -> list[str]:
    """The kernel parameters through which these loads read their tensors."""
    names = []
    for slot, node in sorted(loads.items()):
        names.append(f"T{slot}")
        for dim, arg in enumerate(node.args):
            names.append(f"T{slot}_s{dim}")
            if not plain_axis(arg):
                names.append(f"T{slot}_n{dim}")
    return names


class TileCode:
    """The code of one loop over tiles. `outer` is the position, "i" or "j", that the loop holds fixed."""

    def __init__(
        self,
        analysis: ScoreAnalysis,
        ns: str = "tl",
        wide: bool = False,
        outer: str = "i",
        ok: str | None = None,
        interpreted: bool = False,
    ) -> None:
        self.analysis, self.outer, self.inner = analysis, outer, "j" if outer == "i" else "i"
        dialect = Dialect(ns, interpreted, wide, fast_tanh=not (analysis.precise or interpreted))
        self.printer = Printer(dialect, [tensor.dtype for tensor in analysis.attention.aux]).fork(**{outer: ok})
        self.random: tuple[str, str] | None = None

    @property
    def arguments(self) -> list[str]:
        attention = self.analysis.attention
        names = load_arguments(self.analysis.loads) + [f"p{n}" for n in range(attention.params)]
        if attention.dropout:
            names.append("SEED")
        if self.analysis.mask:
            names += ["MAP", *(f"MAP_s{axis}" for axis in range(attention.batch_rank))]
        return names

    def map_base(self) -> str:
        """The block mask's record for this batch position."""
        assert self.analysis.mask is not None
        cast = f".to({self.printer.dialect.ns}.int64)" if self.printer.dialect.wide else ""
        return " + ".join(["MAP", *(f"b{axis}{cast} * MAP_s{axis}" for axis in self.analysis.mask.axes)])

    def _hoist(self, changing: set[str]) -> None:
        for expr in (self.analysis.logits["partial"], self.analysis.weight):
            for node in expr.walk():
                if node.op not in ("const", "index") and not node.varies and not changing & names_in(node):
                    self.printer.emit(node)

    def invariants(self) -> str:
        """Terms that the loop does not change."""
        self._hoist({self.inner, f"{self.inner}0"})
        if self.analysis.attention.dropout:
            self.random = dropout.print_outer(self.printer, self.outer)
        return self.printer.take()

    def invariants_of_pairs(self, axes: Sequence[int], ok: str) -> str:
        """Likewise for a loop that keeps one tile and runs over these batch axes."""
        self.printer = self.printer.fork(**{self.inner: ok})
        self._hoist({f"b{axis}" for axis in axes})
        return self.printer.take()

    def destination(self, slot: int, base: str, ok: str) -> tuple[str, str, str]:
        """Statements, pointers and their condition, to address the tensor `base` as `slot` is read."""
        scope = self.printer.fork(**{self.inner: ok})
        pointer, real = scope.address(self.analysis.loads[slot], base)
        return scope.take(), pointer, real

    def sink(self) -> str:
        """Defines `z`, the sink's logit."""
        assert self.analysis.sink is not None
        scope = self.printer.fork()
        scope.define("z", self.analysis.sink)
        return scope.take()

    def sink_gradients(self) -> str:
        """Reads `dz`. Defines `g{slot}` for the sink's tensors."""
        assert self.analysis.sink is not None
        scope, found = self.printer.fork(), gradients(self.analysis.sink, variable("dz"))
        for slot in self.analysis.sink_slots:
            scope.define(f"g{slot}", found.get(self.analysis.loads[slot], ZERO))
        return scope.take()

    def tile(self, kind: str, ok: str | None = None, loaded: Mapping[int, str] | None = None) -> Tile:
        scope = self.printer.fork(**{self.inner: ok})
        scope.names.update({self.analysis.loads[slot]: name for slot, name in (loaded or {}).items()})
        return Tile(self, kind, scope)


class Tile:
    """One place in a kernel where a tile of one kind ("full", "partial" or "careful") is worked on."""

    def __init__(self, code: TileCode, kind: str, printer: Printer) -> None:
        self.code, self.analysis, self.kind, self.printer = code, code.analysis, kind, printer
        self.ok = printer.bounds.get(code.inner)
        self.score = self.analysis.logits[kind]
        self.unscaled, factor = (self.score, 1.0) if kind == "careful" else simplify.peel_factor(self.score)
        self.factor = factor * LOG2E

    def logits(self) -> str:
        """Reads `s`. Defines `x`: times `factor`, it is the logit in log2 units."""
        x = self.printer.emit(self.unscaled)
        reads_score = any(node.op == "score" for node in self.unscaled.walk())
        self.printer.lines.append(f"x = {x}" if reads_score else f"x = {x} + {self.printer.dialect.ns}.zeros_like(s)")
        return self.printer.take()

    def _dropped(self, x: Expr) -> Expr:
        rate = self.analysis.attention.dropout
        if not rate:
            return x
        if KEEP not in self.printer.names:
            shared = self.code.random or dropout.print_outer(self.printer, self.code.outer)
            self.printer.names[KEEP] = dropout.print_keep(self.printer, rate, self.code.inner, shared)
        return simplify.mul(x, KEEP)

    def _define_real(self, name: str, node: Expr, could_poison: bool) -> None:
        """Padding lanes hold whatever the expression makes of zeros, so sums must not see them."""
        value = self.printer.emit(node)
        text = f"{self.printer.dialect.ns}.where({self.ok}, {value}, 0.0)" if self.ok and could_poison else value
        self.printer.lines.append(f"{name} = {text}")

    def weights(self) -> str:
        """Reads `p`. Defines `pw`, which multiplies the values."""
        self._define_real("pw", self._dropped(self.analysis.weight), self.analysis.weight != PROB)
        return self.printer.take()

    def rounded_weights(self) -> str:
        """Likewise, rounded to the values' type. Also defines `counted`: the probability that `pw` now stands for."""
        weight, dtype = self.analysis.weight, self.analysis.attention.value.dtype
        counted = nearest = variable(self.printer.let(self.printer.dialect.nearest(self.printer.emit(weight), dtype)))
        if weight != PROB:
            size, limits = apply("abs", weight), torch.finfo(dtype)
            is_normal = simplify.both(apply("ge", size, const(limits.tiny)), apply("le", size, const(limits.max)))
            counted = simplify.where(is_normal, simplify.mul(PROB, simplify.div(nearest, weight)), PROB)
        self.printer.define("counted", counted)
        self._define_real("pw", self._dropped(nearest), weight != PROB)
        return self.printer.take()

    def spoiled(self) -> str:
        """Defines `bad`: what `pw` would be if the probability were NaN."""
        self._define_real("bad", simplify.substitute(self.analysis.weight, {PROB: const(torch.nan)}), True)
        return self.printer.take()

    def gradients(self, slots: Sequence[int] = ()) -> str:
        """Reads `p`, `dp` and `delta`, and in careful tiles `dlse`. Defines `pw`, `ds` and `g{slot}`."""
        analysis, weights = self.analysis, self.weights()
        of_weight = gradients(analysis.weight, simplify.mul(self._dropped(variable("dp")), const(analysis.keep_scale)))
        excess = simplify.sub(of_weight.get(PROB, ZERO), variable("delta"))
        if self.kind == "careful":
            # Where one key has all the weight the two terms are equal, but they were summed in different orders.
            alone = Expr("eq", BOOL, (PROB, simplify.ONE))
            excess = simplify.add(simplify.where(alone, simplify.mul(excess, ZERO), excess), variable("dlse"))
        upstream = simplify.mul(PROB, excess)
        score = self.score if self.kind == "careful" else without_fill(self.score)
        of_score, (scaled, scale) = gradients(score, upstream), simplify.scaled_score(score)
        ds = simplify.mul(of_score.get(scaled, ZERO), const(scale / analysis.score_scale))
        if ds == ZERO:
            ds = simplify.mul(PROB, ZERO)
        self._define_real("ds", ds, ds != upstream or analysis.weight != PROB)
        for slot in slots:
            load = analysis.loads[slot]
            total = simplify.add(of_score.get(load, ZERO), of_weight.get(load, ZERO))
            self._define_real(f"g{slot}", simplify.mul(PROB, ZERO) if total == ZERO else total, True)
        return f"{weights}\n{self.printer.take()}"
