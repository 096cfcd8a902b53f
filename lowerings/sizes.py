"""Symbolic sizes, with which one plan serves many calls.

A `Size` is an integer expression over a call's named values, such as `(NQ + 127) // 128`, beside its value in the call
that is being planned. Comparing one gives that call's answer, and records it as a precondition of the plan. So a plan
cannot depend on a fact that it does not state. A choice that only affects speed goes by `hint`, which records nothing,
or is recorded as a preference: a call that does not meet it has a better plan, but may borrow this one.

Torch's `SymInt` works alike, but takes milliseconds to record a condition, and a plan has about a hundred.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly a text binds
_ARITHMETIC = {
    "+": (operator.add, _SUM),
    "-": (operator.sub, _SUM),
    "*": (operator.mul, _PRODUCT),
    "//": (operator.floordiv, _PRODUCT),
    "%": (operator.mod, _PRODUCT),
}
# Each comparison's function, and its opposite.
_COMPARISONS = {
    "==": (operator.eq, "!="),
    "!=": (operator.ne, "=="),
    "<": (operator.lt, ">="),
    "<=": (operator.le, ">"),
    ">": (operator.gt, "<="),
    ">=": (operator.ge, "<"),
}
_FUNCTIONS: dict[str, Callable[..., int]] = {"abs": abs, "min": min, "max": max}


class Conditions:
    """What planning has asked of sizes: Python expressions, in the order in which they were met."""

    def __init__(self, takes_shortcuts: bool = True) -> None:
        self.takes_shortcuts = takes_shortcuts
        self.preconditions: dict[str, None] = {}
        self.limits: dict[str, None] = {}
        self.preferences: dict[str, None] = {}
        self._current = self.preconditions

    def add(self, condition: str) -> None:
        self._current[condition] = None

    def for_speed(self) -> contextlib.AbstractContextManager[None]:
        """Comparisons meanwhile are preferences. The plan must be right whichever way they come out."""
        return self._recording_in(self.preferences)

    def as_limits(self) -> contextlib.AbstractContextManager[None]:
        """The same, but what would be a precondition is worth a new plan, where one can be made."""
        return self._recording_in(self.limits if self._current is self.preconditions else self._current)

    @contextlib.contextmanager
    def _recording_in(self, conditions: dict[str, None]) -> Iterator[None]:
        before, self._current = self._current, conditions
        try:
            yield
        finally:
            self._current = before


def _arithmetic(sign: str, reflected: bool = False) -> Callable[[Size, Int], Int]:
    function, level = _ARITHMETIC[sign]

    def method(self: Size, other: Int) -> Int:
        if isinstance(other, int) and (sign in "+*" or not reflected):
            if (sign, other) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
                return self
            if (sign, other) in (("*", 0), ("%", 1)):
                return 0
        left, right = (other, self) if reflected else (self, other)
        text = f"{_operand(left, level)} {sign} {_operand(right, level + 1)}"
        return Size(text, function(hint(left), hint(right)), self.conditions, level)

    return method


def _comparison(sign: str) -> Callable[[Size, object], bool]:
    function, opposite = _COMPARISONS[sign]

    def method(self: Size, other: object) -> bool:
        if not isinstance(other, (int, Size)):
            return NotImplemented
        holds = bool(function(self.hint, hint(other)))
        if self.text != repr(other):
            self.conditions.add(f"{self} {sign if holds else opposite} {other}")
        return holds

    return method


class Size:
    __slots__ = ("text", "hint", "conditions", "level")

    def __init__(self, text: str, hint: int, conditions: Conditions, level: int = _ATOM) -> None:
        self.text, self.hint, self.conditions, self.level = text, hint, conditions, level

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __neg__(self) -> Int:
        return Size(f"-{_operand(self, _ATOM)}", -self.hint, self.conditions, _PRODUCT)

    def __pow__(self, exponent: int) -> Int:
        return product([self] * exponent)

    def __abs__(self) -> Int:
        return _called("abs", [self])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Int, ...], kwargs: Any = None) -> Int:
        return {torch.sym_max: largest, torch.sym_min: smallest}[function](*args)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


# An int or a `Size`. Type checkers cannot follow arithmetic on their union.
Int = Any


def _operand(size: Int, level: int) -> str:
    return f"({size})" if isinstance(size, Size) and size.level < level else repr(size)


def _called(name: str, sizes: list[Int]) -> Int:
    value = _FUNCTIONS[name](*map(hint, sizes))
    symbolic = next((size for size in sizes if isinstance(size, Size)), None)
    return value if symbolic is None else Size(f"{name}({', '.join(map(repr, sizes))})", value, symbolic.conditions)


def hint(size: Int) -> int:
    """The value in the call that is being planned."""
    return size.hint if isinstance(size, Size) else int(size)


def fixed(size: Int) -> int:
    """The same, and the plan is only for calls with that value."""
    if isinstance(size, Size):
        size.conditions.add(f"{size} == {size.hint}")
    return hint(size)


def allows(size: Int, test: Callable[[Int], bool]) -> bool:
    """Whether it allows a shortcut. The longer way is right for any size, so a no is only a preference."""
    if isinstance(size, Size) and not size.conditions.takes_shortcuts:
        return False
    if not isinstance(size, Size) or test(size.hint):
        return test(size)
    with size.conditions.for_speed():
        return test(size)


def is_multiple(size: Int, of: int) -> bool:
    return allows(size, lambda size: size % of == 0)


def smallest(first: Int, *others: Int) -> Int:
    """`min`, without a precondition on which it is."""
    return _called("min", [first, *others]) if others else first


def largest(first: Int, *others: Int) -> Int:
    return _called("max", [first, *others]) if others else first


def product(sizes: Iterable[Int]) -> Int:
    total: Int = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def evaluator(expression: str) -> Callable[[Mapping[str, int]], Any]:
    """An expression of sizes, or the `repr` of containers that hold them, as a function of a call's named values."""
    code = compile(expression, "<sizes>", "eval")
    return lambda values: eval(code, {"__builtins__": _FUNCTIONS}, values)
