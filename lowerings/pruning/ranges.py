"""The generated function that bounds a block's logits, by interval arithmetic."""

from __future__ import annotations

from functools import lru_cache, partial, reduce

from inductor_ext.ir import KEY, SCORE, Expr
from inductor_ext.ir.expr import FLOAT, INT, apply, const
from inductor_ext.ir.expr.simplify import both, variable, where
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.block_mask.intervals import POSITIONS, Ranges, Span, of_sums
from inductor_ext.lowerings.codegen.module import Function
from inductor_ext.lowerings.codegen.printer import Dialect, names_in

_RISING = {"detach", "round_to", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "erf"}


class LogitRanges(Ranges):
    """A NaN or an infinity in a stored term makes the range NaN, which prunes nothing."""

    def __init__(self, analysis: ScoreAnalysis, dialect: Dialect) -> None:
        attention = analysis.attention
        super().__init__([tensor.dtype for tensor in attention.aux], attention.batch_rank, dialect)
        self._logit, bound = analysis.logits["full"], variable("bound")
        self.spans[SCORE] = apply("neg", bound), bound

    def function(self) -> Function | None:
        """Takes a `bound` on the size of each block's scores, and returns its least and its greatest logit."""
        if (span := self.span(self._logit)) is None:
            return None
        names = [self.printer.emit(where(both(*self.no_wrap), each, const(float("nan")))) for each in span]
        return self.start.then({**POSITIONS, "bound": "bound"}, self.printer.take(), *names)

    def of_floats(self, node: Expr) -> Span | None:
        axes = names_in(node) & {"i", "j"}
        if not node.varies and len(axes) < 2:
            return self._over_lanes(node) if axes else (node, node)
        spans = [self.span(arg) for arg in node.args] if node.op != "load" else [None]
        known = [span for span in spans if span]
        if len(known) < len(spans):
            return None
        if node.op in _RISING or (node.op == "cast" and node.args[0].dtype in (INT, FLOAT)):
            low, high = (Expr(node.op, FLOAT, (end,), node.value) for end in known[0])
            return low, high
        if node.op == "mul" or (node.op == "div" and known[1][0] == known[1][1]):
            corners = dict.fromkeys(apply(node.op, x, y) for x in known[0] for y in known[1])
            return reduce(partial(apply, "minimum"), corners), reduce(partial(apply, "maximum"), corners)
        return of_sums(node.op, *known) if len(known) <= 2 else None

    def _over_lanes(self, node: Expr) -> Span:
        name = self.printer.emit(node)
        poison = self.printer.let(f"tl.sum({name} * 0.0, 1, keep_dims=True)")
        low, high = (self.printer.let(f"tl.{end}({name}, 1, keep_dims=True) + {poison}") for end in ("min", "max"))
        return variable(low), variable(high)


@lru_cache(maxsize=1024)
def has_range(analysis: ScoreAnalysis) -> bool:
    """Whether the logits' range can be worked out, and has a term that varies with the key."""
    return KEY in analysis.logits["full"].symbols and LogitRanges(analysis, Dialect()).function() is not None
