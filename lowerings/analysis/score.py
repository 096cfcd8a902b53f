"""Everything that kernels derive from a site's description before they know its sizes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from inductor_ext.ir import KEY, QUERY, Attention, Expr
from inductor_ext.ir.expr import BOOL, INT, const, index, simplify
from inductor_ext.ir.expr.row_tables import RowTable, as_row_table
from inductor_ext.ir.index import evaluator, is_param
from inductor_ext.lowerings.analysis import masks
from inductor_ext.lowerings.analysis.flat_rows import FlatRows, flat_rows_of
from inductor_ext.lowerings.analysis.key_range import KeyRange, key_range_of
from inductor_ext.lowerings.sizes import Int, largest, smallest

LOG2E = math.log2(math.e)
# The fast path keeps a row only if its largest logit lies between these. Below, a mask may have swallowed the
# scores and skipped tiles may count. Above, `logit * log2(e) - max` is too coarse for the operands' precision.
LOWEST_MAX = -1024.0
FLOOR = round(LOWEST_MAX * LOG2E)  # the same in base 2, as the fast path has its logits
HIGHEST_MAX, HIGHEST_PRECISE_MAX = 16384.0, 4096.0
SMALLEST_SCALE = 2.0**-16  # that a scale in a tensor is taken to have


@dataclass(frozen=True, eq=False)
class ScoreAnalysis:
    attention: Attention
    fp32_matmul: bool
    # By kind of tile: "careful" is the score as described, "partial" its fast form, "full" that without the mask.
    # With a bit-packed mask there is also "bits": the fast form, which reads the variable `bit` in place of the mask.
    logits: dict[str, Expr]
    # At most one of these is set.
    mask: masks.Mask | None = None
    band: masks.Band | None = None
    key_range: KeyRange | None = None  # only in decoding, where a launch for a block mask would cost most
    # If set, skipping is safe only while no |q| * |k| exceeds it. Otherwise all rows are hard.
    score_limit: float | None = None
    flat_rows: FlatRows | None = None  # only with a `mask`

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(repr((self.attention, self.fp32_matmul)).encode(), digest_size=12).hexdigest()

    @cached_property
    def pruned(self) -> ScoreAnalysis:
        """For kernels that take a pruned block mask in place of the site's own mask or band."""
        mask = masks.Mask(simplify.FALSE, simplify.TRUE, (), self.attention.batch_rank, (), is_pruned=True)
        return replace(self, mask=mask, band=None, flat_rows=None)

    @cached_property
    def forward(self) -> ScoreAnalysis:
        """For that pass, which need not read factors that are ones."""
        attention = self.attention
        ones = {node: simplify.ONE for slot, node in self.loads.items() if attention.aux[slot].is_ones}
        if not ones:
            return self
        return replace(self, attention=replace(attention, prob_mod=simplify.substitute(attention.prob_mod, ones)))

    @property
    def is_pruned(self) -> bool:
        return self.mask is not None and self.mask.is_pruned

    @cached_property
    def loads(self) -> dict[int, Expr]:
        """The node that reads each captured slot."""
        return {node.value: node for expr in self.expressions for node in expr.walk() if node.op == "load"}

    @cached_property
    def weight(self) -> Expr:
        return simplify.fold(self.attention.prob_mod)

    @cached_property
    def sink(self) -> Expr | None:
        return None if self.attention.sink is None else simplify.fold(self.attention.sink)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.logits["careful"], self.weight, *([] if self.sink is None else [self.sink]))

    @property
    def precise(self) -> bool:
        """Whether results must be at float32's rounding level."""
        return self.fp32_matmul or self.attention.query.dtype == torch.float32

    @property
    def rounds_weights(self) -> bool:
        """Whether a row's sum is taken over its weights as they are rounded for the product with the values.

        Only then do the weights behind the kept output add up to 1. If they do not, an offset that all values share
        leaks into the backward's delta, and from there into dQ.
        """
        return self.attention.needs_grad and not self.fp32_matmul and self.attention.value.dtype != torch.float32

    @property
    def has_exact_sum(self) -> bool:
        """Whether the log-sum-exp needs a second sum, of the probabilities before they are rounded."""
        return self.rounds_weights and self.attention.returns_lse

    @property
    def floor(self) -> float:
        return float(FLOOR)

    @property
    def ceiling(self) -> float:
        return float(round((HIGHEST_PRECISE_MAX if self.precise else HIGHEST_MAX) * LOG2E))

    @property
    def has_bias(self) -> bool:
        """Whether the logits read floats other than the scores."""
        slots = (node.value for node in self.logits["careful"].walk() if node.op == "load")
        return any(self.attention.aux[slot].dtype.is_floating_point for slot in slots)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.attention.dropout) if self.attention.dropout < 1 else 0.0

    @cached_property
    def skips_minus_infinity(self) -> bool:
        """Whether all that the mask rules out is at -inf, and so counts for nothing in hard rows either."""
        limits = (-math.inf, masks.NEGLIGIBLE)
        strict, loose = (masks.split_score(self.attention, self.logits["partial"], limit).masked for limit in limits)
        return strict == loose and self.score_limit is None and not self.is_pruned

    @cached_property
    def masked_biases(self) -> tuple[tuple[int, int], ...]:
        return masks.masked_biases(self.attention, self.logits["partial"])

    @cached_property
    def row_tables(self) -> list[RowTable]:
        """Those of 16-bit floats."""
        tables = filter(None, map(as_row_table, self.logits["partial"].walk()))
        return [table for table in tables if self.attention.aux[table.slot].dtype.itemsize == 2]

    @cached_property
    def operations(self) -> int:
        """How many are done for each score of a partial tile."""
        nodes = {node for expr in (self.logits["partial"], self.weight) for node in expr.walk()}
        return sum(node.varies or simplify.on_both_axes(node) for node in nodes)

    @cached_property
    def computes_bias(self) -> bool:
        """Whether every tile has a term that is worked out from both positions, as ALiBi's is."""
        terms = (node for node in self.logits["full"].walk() if node.op != "index" and not node.varies)
        return any(simplify.on_both_axes(node) and node.op != "load" for node in terms)

    @cached_property
    def early_scale(self) -> float:
        """The power of two in the scale that score gradients hold, so that their sums overflow no sooner than eager's.

        The fast path gets its delta multiplied by it. In float16 no sum comes near, and small gradients would be lost.
        """
        scale = abs(simplify.scaled_score(self.logits["careful"])[1])
        is_needed = 0 < scale < 1 and self.attention.query.dtype != torch.float16
        return 2.0 ** math.floor(math.log2(scale)) if is_needed else 1.0

    @cached_property
    def score_scale(self) -> float:
        """The rest, which score gradients leave out, to be applied once to dQ and dK."""
        return simplify.scaled_score(self.logits["careful"])[1] / self.early_scale

    @cached_property
    def shrink(self) -> float:
        """The power of two by which the careful path multiplies an operand before it forms the scores.

        A model may scale its queries first, and then has finite logits where the raw scores overflow.
        """
        careful = self.logits["careful"]
        is_constant = simplify.product_with_score(careful) == simplify.scaled_score(careful)[0]
        return self.early_scale if is_constant or self.attention.query.dtype == torch.float16 else SMALLEST_SCALE

    def from_shrunk(self, expr: Expr) -> Expr:
        """The careful logit, or a part of it, for scores that come multiplied by `shrink`."""
        product = simplify.product_with_score(self.logits["careful"])
        return simplify.substitute(expr, {product: simplify.mul(product, const(1 / self.shrink))})

    def _learned(self, *exprs: Expr) -> list[int]:
        read = {node.value for expr in exprs for node in expr.walk() if node.op == "load"}
        return sorted(slot for slot in read if self.attention.aux[slot].needs_grad)

    @cached_property
    def row_slots(self) -> tuple[int, ...]:
        """Captured tensors of the score or the weight that need a gradient and do not vary with the key."""
        return tuple(slot for slot in self._learned(*self.expressions[:2]) if KEY not in self.loads[slot].symbols)

    @cached_property
    def key_slots(self) -> tuple[int, ...]:
        """Those that vary with the key but not with the query."""
        learned = self._learned(*self.expressions[:2])
        return tuple(slot for slot in learned if self.loads[slot].symbols & {QUERY, KEY} == {KEY})

    @cached_property
    def tile_slots(self) -> tuple[int, ...]:
        """Those that vary with both."""
        return tuple(slot for slot in self._learned(*self.expressions[:2]) if simplify.on_both_axes(self.loads[slot]))

    @property
    def has_learned_tensors(self) -> bool:
        return bool(self.row_slots or self.key_slots or self.tile_slots)

    @cached_property
    def sink_slots(self) -> tuple[int, ...]:
        return tuple(self._learned(*self.expressions[2:]))

    def band_limits(self, params: Sequence[Int], seqlen_q: Int, seqlen_k: Int) -> tuple[Int, Int]:
        """The least and the greatest `j - i` at which a key counts."""
        band = self.band or masks.Band((), ())
        lows, highs = ([evaluator(limit)(params) for limit in side] for side in (band.lows, band.highs))
        low = smallest(largest(-seqlen_q, *lows), seqlen_k) if lows else -seqlen_q
        return low, largest(smallest(seqlen_k, *highs), -seqlen_q) if highs else seqlen_k

    def slots(self, kind: str) -> tuple[int, ...]:
        """The slots that the code of one kind of tile loads."""
        nodes = (node for expr in (self.logits[kind], self.weight) for node in expr.walk())
        return tuple(sorted({node.value for node in nodes if node.op == "load"}))

    def direct_axes(self, slot: int) -> tuple[str | None, ...] | None:
        return direct_axes(self.loads[slot])


def plain_axis(node: Expr) -> str | None:
    """The name of the position that an index is, if it is just that."""
    is_position = node.op == "index" and node.value.is_Symbol and not is_param(node.value)
    return node.value.name if is_position else None


def direct_axes(load: Expr) -> tuple[str | None, ...] | None:
    """The distinct position along each dimension of a load (None for index 0), or None if it gathers."""
    if not all(plain_axis(arg) or (arg.op == "index" and arg.value == 0) for arg in load.args):
        return None
    axes = tuple(plain_axis(arg) for arg in load.args)
    named = [axis for axis in axes if axis]
    return axes if len(set(named)) == len(named) else None


def analyse(attention: Attention, fp32_matmul: bool = False) -> ScoreAnalysis:
    """Equal descriptions get the same object, and with it the same kernels."""
    return _analyse(attention, fp32_matmul or attention.exact)


def mask_of(attention: Attention) -> masks.Mask | None:
    """What the site's block mask depends on; None if it has no mask, or kernels work out its tiles themselves."""
    return analyse(attention).mask


@lru_cache(maxsize=1024)
def _analyse(attention: Attention, fp32_matmul: bool) -> ScoreAnalysis:
    score = simplify.fold(attention.score_mod)
    fast = simplify.without_rounding(score)
    if attention.computes_all_blocks:
        return ScoreAnalysis(attention, fp32_matmul, {"careful": score, "partial": fast, "full": fast})
    split = masks.split_score(attention, fast)
    may_be_soft = split.masked == simplify.FALSE or masks.has_soft_constant(attention, fast)
    soft = masks.split_soft(attention, fast) if may_be_soft else None
    split = soft or split
    logits = {"careful": score, "partial": fast, "full": split.plain}
    if split.masked == simplify.FALSE:
        return ScoreAnalysis(attention, fp32_matmul, logits)
    band = masks.band_of(split)
    limit = masks.SOFT_SCORE / abs(simplify.scaled_score(fast)[1]) if soft else None
    key_range = key_range_of(split.masked) if attention.is_decoding and not (band or attention.needs_grad) else None
    flat_rows = None if band or key_range or soft else flat_rows_of(attention, score, split, fp32_matmul)
    mask = None if band or key_range else masks.mask_from(attention, split, flat_rows.filled if flat_rows else None)
    if mask and (by_bits := _with_bits(fast, split, mask)):
        logits["bits"], mask = by_bits, replace(mask, has_bits=True)
    return ScoreAnalysis(attention, fp32_matmul, logits, mask, band, key_range, limit, flat_rows)


def _with_bits(score: Expr, split: masks.Split, mask: masks.Mask) -> Expr | None:
    """The score in terms of `bit`, if its mask is one condition on a stored tensor that is no smaller than the bits."""
    needed = {"i", "j", *(f"b{axis}" for axis in mask.axes)}
    stored = {node for node in split.clear.walk() if node.op == "load" and needed <= set(direct_axes(node) or ())}
    if not stored or mask.per_head:
        return None
    is_clear = Expr("ne", BOOL, (simplify.variable("bit", INT), index(0)))
    by_bits = simplify.substitute(
        score, {split.clear: is_clear, simplify.negate(split.clear): simplify.negate(is_clear)}
    )
    return by_bits if stored.isdisjoint(by_bits.walk()) else None
