"""Symbolic sizes, with which one plan serves many calls.

A `Size` is an integer expression over a call's named values, such as `(NQ + 127) // 128`, beside its value in the call
that is being planned. Comparing one gives that call's answer, and records it as a precondition of the plan. So a plan
cannot depend on a fact that it does not state. A choice that only affects speed goes by `hint`, which records nothing.

Torch's `SymInt` works alike, but takes milliseconds to record a condition, and a plan has about a hundred.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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

Preconditions = dict[str, None]  # Python expressions, in the order in which they were met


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
        return Size(text, function(hint(left), hint(right)), self.preconditions, level)

    return method


def _comparison(sign: str) -> Callable[[Size, object], bool]:
    function, opposite = _COMPARISONS[sign]

    def method(self: Size, other: object) -> bool:
        if not isinstance(other, (int, Size)):
            return NotImplemented
        holds = bool(function(self.hint, hint(other)))
        if self.text != repr(other):
            self.preconditions[f"{self} {sign if holds else opposite} {other}"] = None
        return holds

    return method


class Size:
    __slots__ = ("text", "hint", "preconditions", "level")

    def __init__(self, text: str, hint: int, preconditions: Preconditions, level: int = _ATOM) -> None:
        self.text, self.hint, self.preconditions, self.level = text, hint, preconditions, level

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __neg__(self) -> Int:
        return Size(f"-{_operand(self, _ATOM)}", -self.hint, self.preconditions, _PRODUCT)

    def __pow__(self, exponent: int) -> Int:
        return product([self] * exponent)

    def __abs__(self) -> Int:
        return _called("abs", [self])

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
    return value if symbolic is None else Size(f"{name}({', '.join(map(repr, sizes))})", value, symbolic.preconditions)


def hint(size: Int) -> int:
    """The value in the call that is being planned."""
    return size.hint if isinstance(size, Size) else int(size)


def fixed(size: Int) -> int:
    """The same, and the plan is only for calls with that value."""
    if isinstance(size, Size):
        size.preconditions[f"{size} == {size.hint}"] = None
    return hint(size)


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
