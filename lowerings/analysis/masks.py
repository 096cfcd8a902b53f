"""Finds the mask inside a score expression: where it rules a key out, and where it has no effect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import sympy
import torch

from inductor_ext.ir import KEY, QUERY, Attention, Expr, batch_axis
from inductor_ext.ir.expr import COMPARISONS, FLOAT, apply, const, simplify
from inductor_ext.ir.expr.row_tables import as_row_table
from inductor_ext.ir.expr.simplify import FALSE, ROUNDINGS, TRUE, ZERO, both, either, negate, number
from inductor_ext.ir.index import is_param

# A final logit at or below this has no weight in any row that the fast path keeps (see `score.LOWEST_MAX`).
NEGLIGIBLE = -4096.0
# A term at or below this stays negligible whatever score or bias is added to it.
OVERWHELMING = -1e30
# A term at or below SOFT stays negligible if it is added to a score no larger than SOFT_SCORE.
SOFT, SOFT_SCORE = -8192.0, 4096.0
HALF_MIN = torch.finfo(torch.float16).min


@dataclass(frozen=True)
class Mask:
    """What a block mask is built from. Layers that share a mask get equal values."""

    masked: Expr  # true where the key cannot count
    clear: Expr  # true where the mask leaves the score as it is
    dtypes: tuple[torch.dtype, ...]  # of the tensors that these read, in their own numbering
    batch_rank: int
    slots: tuple[int, ...] = field(compare=False, repr=False)  # of those tensors, in `Attention.aux`
    has_bits: bool = False  # whether the map also holds `clear`, as a bit for each pair of positions
    filled: Expr | None = None  # if set, empty blocks in all of which it holds get a state of their own
    is_pruned: bool = False  # it stands for the blocks that `lowerings.pruning` leaves, which go by the operands

    def in_site(self, condition: Expr) -> Expr:
        """One of its conditions, with the slots of the site."""
        return _renumbered(condition, dict(enumerate(self.slots)))

    @cached_property
    def per_head(self) -> bool:
        """Whether it varies along more than the first batch axis, as biases do and true masks seldom."""
        return any(self.axes)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The batch axes along which the mask varies."""
        symbols = self.masked.symbols | self.clear.symbols
        return tuple(axis for axis in range(self.batch_rank) if self.is_pruned or batch_axis(axis) in symbols)


@dataclass(frozen=True)
class Band:
    """Keys count where `j - i` is at least every one of `lows` and at most every one of `highs`."""

    lows: tuple[sympy.Expr, ...]
    highs: tuple[sympy.Expr, ...]


@dataclass(frozen=True)
class Split:
    masked: Expr
    clear: Expr
    plain: Expr  # equals the whole expression wherever `clear` holds


def conjuncts(node: Expr) -> list[Expr]:
    if node.op == "not" and node.args[0].op == "or":
        return [term for arg in node.args[0].args for term in conjuncts(negate(arg))]
    return [term for arg in node.args for term in conjuncts(arg)] if node.op == "and" else [node]


def _kept_where(keep: Expr, inner: Split, fill: Expr) -> Split:
    """`inner` where `keep` holds, and elsewhere a fill that rules the key out."""
    masked, terms, plain = either(negate(keep), inner.masked), conjuncts(keep), inner.plain
    if plain.varies or fill.op != "const" or plain.symbols & {QUERY, KEY} != {KEY}:
        return Split(masked, both(keep, inner.clear), plain)
    # Full tiles add a bias per key anyway, so conditions on the key alone can ride along in it, as top-k's do.
    riders = [term for term in terms if QUERY not in term.symbols]
    others = [term for term in terms if QUERY in term.symbols]
    return Split(masked, both(*others, inner.clear), simplify.where(both(*riders), plain, fill))


def overwhelming(attention: Attention) -> float:
    """Half-precision scores end at -HALF_MIN, so there that value is as strong as a mask can be."""
    return HALF_MIN if attention.query.dtype == torch.float16 else OVERWHELMING


class _Finder:
    """Walks from the logit towards the score, tracking how low a term must be to rule its key out."""

    def __init__(self, attention: Attention, biases_may_mask: bool) -> None:
        self.attention, self.biases_may_mask = attention, biases_may_mask
        self.overwhelming = overwhelming(attention)
        # Several row tables are relative positions along a grid's sides. A single one may select blocks of keys.
        tables = {node.value for node in attention.score_mod.walk() if as_row_table(node)}
        self.position_slots = tables if len(tables) > 1 else set()
        self.done: dict[tuple[Expr, float], Split] = {}

    def split(self, node: Expr, limit: float) -> Split:
        if (node, limit) not in self.done:
            self.done[node, limit] = self._split(node, limit) or Split(FALSE, TRUE, node)
        return self.done[node, limit]

    def _split(self, node: Expr, limit: float) -> Split | None:
        if (value := number(node)) is not None:
            return Split(const(value <= limit), TRUE, node if value else ZERO)  # `0 * -1e9` is -0
        if node.op == "where" and not node.args[0].varies:
            return self._select(node, limit)
        if node.op == "add":
            a, b = (self.split(arg, min(limit, self.overwhelming)) for arg in node.args)
            return Split(either(a.masked, b.masked), both(a.clear, b.clear), simplify.add(a.plain, b.plain))
        if node.op in (*ROUNDINGS, "detach"):
            return self._through(node, limit)
        if self._may_be_mask(node, limit):
            return Split(apply("le", node, const(limit)), apply("eq", node, ZERO), ZERO)
        if node.op == "sub":
            value = number(node.args[1])
            return self._through(node, min(limit, self.overwhelming) if value is None else limit + min(value, 0.0))
        if node.op == "mul" and (value := number(node.args[1])) is not None and value > 0:
            return self._through(node, limit / value)
        if node.op in ("maximum", "clamp_min") and (value := number(node.args[1])) is not None and value <= limit:
            return self._through(node, limit)
        if node.op in ("minimum", "clamp_max"):
            return self._through(node, limit)
        return None

    def _through(self, node: Expr, limit: float) -> Split:
        inner = self.split(node.args[0], limit)
        plain = Expr(node.op, node.dtype, (inner.plain, *node.args[1:]), node.value)
        return Split(inner.masked, inner.clear, simplify.fold(plain))

    def _select(self, node: Expr, limit: float) -> Split:
        condition = node.args[0]
        a, b = (self.split(arg, limit) for arg in node.args[1:])
        if a.masked == TRUE:
            return _kept_where(negate(condition), b, node.args[1])
        if b.masked == TRUE:
            return _kept_where(condition, a, node.args[2])
        masked = either(both(condition, a.masked), both(negate(condition), b.masked))
        return Split(masked, both(a.clear, b.clear), simplify.where(condition, a.plain, b.plain))

    def _may_be_mask(self, node: Expr, limit: float) -> bool:
        """Whether a term's values are worth a look at run time: a stored tensor, or a multiple of a huge constant."""
        if node.varies or node.dtype != FLOAT or KEY not in node.symbols:
            return False
        loads = [part for part in node.walk() if part.op == "load"]
        if any(self.attention.aux[part.value].needs_grad for part in loads):
            return False
        if node.op == "mul":
            return abs(number(node.args[1]) or 0.0) >= -limit
        if (
            node.op != "load"
            or node.value in self.position_slots
            or any(simplify.on_both_axes(arg) for arg in node.args)
        ):
            return False
        per_head = any(batch_axis(axis) in node.symbols for axis in range(1, self.attention.batch_rank))
        return self.biases_may_mask or not per_head


def split_score(attention: Attention, score: Expr, limit: float = NEGLIGIBLE) -> Split:
    """A tensor added per head is taken for a bias if the site has another mask."""
    for biases_may_mask in (False, True):
        found = _Finder(attention, biases_may_mask).split(score, limit)
        if found.masked != FALSE:
            return found
    return Split(FALSE, TRUE, score)


def _signed_loads(node: Expr, sign: int) -> set[tuple[int, int]]:
    """The slots of a term's float tensors that vary with the key, each with the sign that it is added with."""
    if node.op == "load":
        return {(node.value, sign)} if node.dtype == FLOAT and KEY in node.symbols else set()
    is_negated = node.op == "neg" or (node.op == "mul" and (number(node.args[1]) or 0.0) < 0)
    signs = (sign, -sign) if node.op == "sub" else (-sign if is_negated else sign,) * len(node.args)
    terms = (pair for pair in zip(node.args, signs, strict=True) if pair[0].dtype == FLOAT)
    return {found for arg, own in terms for found in _signed_loads(arg, own)}


def masked_biases(attention: Attention, score: Expr) -> tuple[tuple[int, int], ...]:
    """The slots and signs of the tensors that a mask is added to. One that replaces the score has none."""
    found = set()
    for node in score.walk():
        if node.op in ("add", "sub"):
            signs = (1, 1 if node.op == "add" else -1)
            for own, other in ((0, 1), (1, 0)) if node.op == "add" else ((0, 1),):
                if split_score(attention, node.args[own], overwhelming(attention)).masked != FALSE:
                    found |= _signed_loads(node.args[other], signs[other])
    return tuple(sorted(found))


def has_soft_constant(attention: Attention, score: Expr) -> bool:
    sizes = (abs(number(node) or 0.0) for node in score.walk())
    return any(-SOFT <= size < -overwhelming(attention) for size in sizes)


def split_soft(attention: Attention, score: Expr) -> Split | None:
    """For a scaled score plus a mask of huge but not overwhelming constants. It holds for scores within SOFT_SCORE."""
    scaled = simplify.scaled_score(score)[0]
    if score.op != "add" or scaled not in score.args:
        return None
    found = _Finder(attention, False).split(score.args[score.args[0] == scaled], SOFT)
    return Split(found.masked, found.clear, scaled) if found.masked != FALSE and found.plain == ZERO else None


def without_fill(score: Expr) -> Expr:
    """Drops a last fill whose keys have probability 0 on the fast path, which already zeroes their gradient."""
    if score.op == "where":
        for fill, other in (score.args[1:], score.args[:0:-1]):
            if (number(fill) or 0.0) <= NEGLIGIBLE:
                return without_fill(other)
    return score


def _inequalities(node: Expr, holds: bool) -> list[sympy.Expr] | None:
    """Values that are all non-negative exactly where `node == holds`, if the condition is of that form."""
    if node.op == "not":
        return _inequalities(node.args[0], not holds)
    if node.op == ("and" if holds else "or"):
        a, b = (_inequalities(arg, holds) for arg in node.args)
        return None if a is None or b is None else a + b
    if node.op not in COMPARISONS - {"eq", "ne"}:
        return None
    left, right = node.args
    greater, strict = (node.op in ("gt", "ge")) == holds, (node.op in ("gt", "lt")) == holds
    if left.op == "abs" and left.args[0].op == right.op == "index" and not greater:
        return [right.value - sign * left.args[0].value - int(strict) for sign in (1, -1)]
    if left.op == right.op == "index":
        return [(left.value - right.value) * (1 if greater else -1) - int(strict)]
    return None


def band_of(split: Split) -> Band | None:
    """The mask as a diagonal band, whose tiles a kernel works out for itself."""
    live = _inequalities(split.masked, False)
    if live is None or set(live) != set(_inequalities(split.clear, True) or ()):
        return None
    lows, highs = [], []
    for value in map(sympy.expand, live):
        sign = value.coeff(KEY)
        rest = sympy.expand(value - sign * (KEY - QUERY))
        if sign not in (1, -1) or not all(map(is_param, rest.free_symbols)):
            return None
        if sign == 1:
            lows.append(-rest)
        else:
            highs.append(rest)
    return Band(tuple(lows), tuple(highs))


def _renumbered(expr: Expr, slots: Mapping[int, int]) -> Expr:
    return expr.rewrite(lambda x: Expr("load", x.dtype, x.args, slots[x.value]) if x.op == "load" else x)


def mask_from(attention: Attention, split: Split, filled: Expr | None) -> Mask:
    loads = (node for expr in (split.masked, split.clear, filled or TRUE) for node in expr.walk() if node.op == "load")
    slots = tuple(dict.fromkeys(node.value for node in loads))
    dtypes, numbers = tuple(attention.aux[slot].dtype for slot in slots), {slot: n for n, slot in enumerate(slots)}
    masked, clear = _renumbered(split.masked, numbers), _renumbered(split.clear, numbers)
    return Mask(masked, clear, dtypes, attention.batch_rank, slots, filled=filled and _renumbered(filled, numbers))
