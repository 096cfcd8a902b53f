"""The axes of a site, and index arithmetic over them.

A tensor's position is one sympy expression per dimension. A view that cuts a dimension in two, as from
`batch * heads` to `batch, heads`, splits that axis, so that operands stay plain strided views.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import sympy

from inductor_ext.ir.index import COLUMN, FEW_QUERIES, KEY, QUERY, FloorDiv, Mod, batch_axis

Index = tuple[sympy.Expr, ...]
Sizes = tuple[tuple[sympy.Symbol, sympy.Expr], ...]

ZERO, ONE = sympy.S.Zero, sympy.S.One
MAX_BATCH_AXES = 5


class SplitAxis(Exception):
    """Start again with `axis` cut in two, the inner part having size `inner`."""

    def __init__(self, axis: sympy.Symbol, inner: sympy.Expr) -> None:
        self.axis, self.inner = axis, inner


@dataclass(frozen=True)
class IterationSpace:
    """A site's axes: the dimensions of `weights @ values`, each factored. One of the rows' axes is the query."""

    batch: tuple[sympy.Expr, ...]
    rows: tuple[sympy.Expr, ...]
    query: int | None  # which of `rows`; None if there is one query per batch position
    keys: sympy.Expr
    zeros: frozenset[sympy.Expr] = frozenset()  # see `same_size`

    @cached_property
    def batch_axes(self) -> tuple[sympy.Symbol, ...]:
        return tuple(batch_axis(number) for number in range(len(self.batch)))

    @cached_property
    def row_axes(self) -> tuple[sympy.Symbol, ...]:
        numbers = iter(range(len(self.batch), len(self.batch) + len(self.rows)))
        return tuple(QUERY if at == self.query else batch_axis(next(numbers)) for at in range(len(self.rows)))

    @cached_property
    def outer(self) -> tuple[sympy.Symbol, ...]:
        """The batch axes of the site's `Attention`: all but the query and the key."""
        return tuple(axis for axis in self.batch_axes + self.row_axes if axis != QUERY)

    @property
    def axes(self) -> tuple[sympy.Symbol, ...]:
        return (*self.outer, QUERY, KEY)

    @cached_property
    def sizes(self) -> dict[sympy.Symbol, sympy.Expr]:
        return {
            QUERY: ONE,
            **dict(zip(self.batch_axes + self.row_axes, self.batch + self.rows, strict=True)),
            KEY: self.keys,
        }

    @cached_property
    def position(self) -> tuple[sympy.Expr, sympy.Expr, sympy.Expr]:
        """The batch, row and key position in the weights."""
        return flatten(self.batch_axes, self.batch), flatten(self.row_axes, self.rows), KEY if self.keys != 1 else ZERO

    def split(self, axis: sympy.Symbol, inner: sympy.Expr) -> IterationSpace:
        parts = (ratio(self.sizes[axis], inner), inner)
        if axis in self.batch_axes:
            at = self.batch_axes.index(axis)
            return replace(self, batch=(*self.batch[:at], *parts, *self.batch[at + 1 :]))
        at = self.row_axes.index(axis)
        query = self.query if self.query is None or self.query < at else self.query + 1
        return replace(self, rows=(*self.rows[:at], *parts, *self.rows[at + 1 :]), query=query)

    @property
    def has_few_queries(self) -> bool:
        """Whether they always fit one tile."""
        return bool(self.sizes[QUERY].is_Integer and self.sizes[QUERY] <= FEW_QUERIES)

    def indexer(self, head_dim: sympy.Expr = ONE, rows: bool = False) -> Indexer:
        splittable = self.outer + ((QUERY,) if rows else ())
        room = len(self.outer) < MAX_BATCH_AXES
        return Indexer((*self.sizes.items(), (COLUMN, head_dim)), frozenset(splittable if room else ()), self.zeros)


def flatten(positions: Index, sizes: Index) -> sympy.Expr:
    total = ZERO
    for position, size in zip(positions, sizes, strict=True):
        total = total * size + position
    return _rejoin(sympy.expand(total))


def _rejoin(total: sympy.Expr) -> sympy.Expr:
    """Simplifies `x // c * c + x % c` to `x`."""
    for remainder in total.atoms(Mod):
        whole, size = remainder.args
        quotient, factor = FloorDiv(whole, size), total.coeff(remainder)
        if factor != 0 and sympy.expand(total.coeff(quotient) - factor * size) == 0:
            return _rejoin(sympy.expand(total + factor * (whole - remainder - size * quotient)))
    return total


@functools.lru_cache(maxsize=4096)
def ratio(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """`whole / part`, if that is an integer for all sizes."""
    if part == 0:
        return None
    quotient = whole / part if part.is_Integer else sympy.cancel(whole / part)
    quotient = sympy.expand(quotient)
    return quotient if quotient.is_integer else None


def product(sizes: Index) -> sympy.Expr:
    return sympy.expand(math.prod(sizes, start=ONE))


@functools.lru_cache(maxsize=4096)
def _terms_of_zero(expr: sympy.Expr) -> dict[sympy.Expr, sympy.Expr]:
    """Coefficients by term, without the common factors that cannot be zero."""
    factors = sympy.Mul.make_args(sympy.factor_terms(sympy.expand(expr)))
    return dict(product(tuple(each for each in factors if not each.is_positive)).as_coefficients_dict())


@functools.lru_cache(maxsize=4096)
def same_size(a: sympy.Expr, b: sympy.Expr, zeros: frozenset[sympy.Expr]) -> bool:
    """Whether two sizes are equal, or differ by multiples of `zeros`, which are zero in every call of the graph."""
    if a == b or not zeros or (a - b).is_number:
        return bool(a == b)
    rows = list(map(_terms_of_zero, (*zeros, a - b)))
    matrix = sympy.Matrix([[row.get(term, 0) for row in rows] for term in set().union(*rows)])
    return bool(matrix[:, :-1].rank() == matrix.rank())


@dataclass(frozen=True)
class Indexer:
    """Arithmetic on positions that knows each axis's size. It raises `SplitAxis` where a view cuts an axis."""

    sizes: Sizes
    splittable: frozenset[sympy.Symbol]
    zeros: frozenset[sympy.Expr] = frozenset()

    @cached_property
    def size(self) -> dict[sympy.Symbol, sympy.Expr]:
        return dict(self.sizes)

    def terms(self, position: sympy.Expr) -> dict[sympy.Expr, sympy.Expr]:
        """Coefficients, by what they multiply: an axis, a function of axes, or 1."""
        found: dict[sympy.Expr, sympy.Expr] = {}
        moving = [s for s in position.free_symbols if s in self.size or isinstance(s, sympy.Dummy)]
        for term in sympy.Add.make_args(sympy.expand(position)) if position != 0 else ():
            coefficient, part = term.as_independent(*moving, as_Add=False) if moving else (term, ONE)
            found[part] = found.get(part, ZERO) + coefficient
        return found

    def extent(self, part: sympy.Expr) -> sympy.Expr | None:
        """One more than the largest value of a part that is never negative."""
        if isinstance(part, Mod):
            return part.args[1]
        if isinstance(part, FloorDiv) and (top := self.largest(part.args[0])) is not None:
            return ratio(top + 1, part.args[1]) or FloorDiv(top, part.args[1]) + 1
        return sympy.Integer(2) if part == 1 else self.size.get(part)

    def largest(self, position: sympy.Expr) -> sympy.Expr | None:
        """A position's largest value. None if that is unknown, or if the position may be negative."""
        total = ZERO
        for part, coefficient in self.terms(position).items():
            if (extent := self.extent(part)) is None or not coefficient.is_nonnegative:
                return None
            total += coefficient * (extent - 1)
        return sympy.expand(total)

    def within(self, position: sympy.Expr, size: sympy.Expr) -> bool:
        top = self.largest(position)
        return top is not None and bool(sympy.expand(size - 1 - top).is_nonnegative)

    def divmod(self, position: sympy.Expr, size: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        quotient, rest = ZERO, ZERO
        for part, coefficient in self.terms(position).items():
            if (times := ratio(coefficient, size)) is not None:
                quotient += times * part
                continue
            rest += coefficient * part
            inner = ratio(size, coefficient) if part in self.splittable else None
            if inner is not None and inner.is_positive and ratio(self.size[part], inner) not in (None, 1):
                raise SplitAxis(part, inner)
        if self.within(rest, size):
            return quotient, rest
        return quotient + FloorDiv(rest, size), Mod(rest, size)

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (layers repeat the same views; indexers are small values)
    def reshape(self, index: Index, old: Index, new: Index) -> Index:
        """The position in shape `new` of the element that is at `index` in shape `old`."""
        result = [ZERO] * len(new)
        for sources, targets in _groups(old, new, self.zeros):
            flat = flatten(tuple(index[d] for d in sources), tuple(old[d] for d in sources))
            for dim in reversed(targets[1:]):
                flat, result[dim] = self.divmod(flat, new[dim])
            if targets:
                result[targets[0]] = flat
        return tuple(result)


def _groups(old: Index, new: Index, zeros: frozenset[sympy.Expr]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    left, right = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (old, new))
    groups = []
    while left or right:
        cuts = ((a, b) for a in range(1, len(left) + 1) for b in range(1, len(right) + 1))
        same = (
            (a, b)
            for a, b in cuts
            if same_size(product(tuple(old[d] for d in left[:a])), product(tuple(new[d] for d in right[:b])), zeros)
        )
        a, b = next(same, (len(left), len(right)))
        groups.append((left[:a], right[:b]))
        left, right = left[a:], right[b:]
    return groups


def broadcast(index: Index, sizes: Index) -> Index:
    """The position in an operand of shape `sizes` that broadcasts to `index`."""
    return tuple(ZERO if size == 1 else at for at, size in zip(index[len(index) - len(sizes) :], sizes, strict=True))


def symbols(index: Index) -> set[sympy.Symbol]:
    return {symbol for position in index for symbol in position.free_symbols}
