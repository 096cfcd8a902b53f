"""The IR's values as canonical JSON: equal values give equal text in every process.

A tuple is an array, and whatever else JSON lacks is an object with one key, which names its type. Reading only looks
names up in the tables here, or among torch's operators and types, and evaluates no text.
"""

from __future__ import annotations

import dataclasses
import json
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import sympy
import torch

from inductor_ext.compat.torch import OpOverload
from inductor_ext.ir import reference
from inductor_ext.ir.expr import Expr
from inductor_ext.ir.index import FOLDS, symbol_named

_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (operator.getitem, reference.site_input, reference.dropout, reference.sdpa)
}
_SYMPY_FUNCTIONS = {function.__name__: function for function in (*FOLDS, sympy.Rational)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# What `loads` raises on text that `dumps` did not write.
UNREADABLE = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def dumps(value: object) -> str:
    """The value as one line of ASCII. A type that has no encoding is a `TypeError`."""
    text = json.dumps(_encode(value), separators=(",", ":"), allow_nan=False)
    # The text ends up in generated code, where FX takes some comments for its own markers, even inside a string.
    return text.replace("#", r"\u0023")


def loads(text: str, classes: Iterable[type]) -> Any:
    """The value that `dumps` was given. It may hold dataclasses of `classes`."""
    known = {each.__name__: each for each in classes}

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(decode, item))
        if not isinstance(item, dict):
            return item
        ((tag, content),) = item.items()
        if tag in known:
            return known[tag](**{name: decode(value) for name, value in content.items()})
        return _DECODERS[tag](decode(content))

    return decode(json.loads(text))


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, sympy.Expr):
        return {"sympy": _encode_sympy(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": _encode((value.real, value.imag))}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, OpOverload):
        return {"op": str(value)}
    if isinstance(value, Expr):
        return {"expr": _encode_expr(value)}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: _encode_fields(value)}
    if callable(value) and value in _FUNCTIONS.values():
        return {"function": value.__name__}
    raise TypeError(f"a site's spec cannot hold {value!r}")


def _encode_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass, except flags and options that are off by default and still are."""
    fields = {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        if not ((item is None or item is False) and item is field.default):
            fields[field.name] = _encode(item)
    return fields


def _encode_expr(root: Expr) -> list[Any]:
    """Its distinct nodes, the root last, each with its operands' numbers. As a tree it could be exponentially long."""
    numbers = {node: number for number, node in enumerate(root.walk())}
    return [
        [node.op, _encode(node.dtype), [numbers[arg] for arg in node.args], _encode(node.value)] for node in numbers
    ]


def _decode_expr(rows: tuple[Any, ...]) -> Expr:
    nodes: list[Expr] = []
    for op, dtype, args, value in rows:
        nodes.append(Expr(op, dtype, tuple(nodes[number] for number in args), value))
    return nodes[-1]


@lru_cache(maxsize=4096)
def _encode_sympy(value: sympy.Expr) -> Any:
    """An integer, a symbol's name, or a function's name and its arguments."""
    if value.is_Integer:
        return int(value)
    if value.is_Rational:
        return ("Rational", value.p, value.q)
    if value.is_Symbol and value == symbol_named(value.name):
        return value.name
    if value.func in FOLDS:
        return (value.func.__name__, *map(_encode_sympy, value.args))
    raise TypeError(f"a site's spec cannot hold {sympy.srepr(value)}")


@lru_cache(maxsize=4096)
def _decode_sympy(item: Any) -> sympy.Expr:
    if isinstance(item, int):
        return sympy.Integer(item)
    if isinstance(item, str):
        return symbol_named(item)
    name, *args = item
    return _SYMPY_FUNCTIONS[name](*map(_decode_sympy, args))


def _attribute(owner: object, path: str, kinds: Any) -> Any:
    found = operator.attrgetter(path)(owner)
    if not isinstance(found, kinds):
        raise ValueError(f"{path!r} names no operator or type of torch")
    return found


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "sympy": _decode_sympy,
    "expr": _decode_expr,
    "float": float,
    "complex": lambda parts: complex(*parts),
    "torch": lambda name: _attribute(torch, name, _TORCH_CONSTANTS),
    "device": torch.device,
    "op": lambda name: _attribute(torch.ops, name, OpOverload),
    "function": _FUNCTIONS.__getitem__,
}
