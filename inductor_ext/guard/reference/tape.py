"""Records the ATen operations of one call of a function, and makes a flat function that repeats them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inductor_ext.compat.torch import (
    DispatchMode,
    OpOverload,
    bare_operator,
    in_this_thread,
    is_alias_of,
    writes_arguments,
)

aten = torch.ops.aten

_KEPT_BYTES = 2**16  # of a result that depends on no argument, and so is worked out once


class Diverged(Exception):
    """These tensors would have taken the function another way than the recorded ones did."""


@dataclass(eq=False)
class _Value:
    """A tensor of the recorded call."""

    name: str
    memory: _Value | None = None  # the one that it is a view of
    is_written: bool = False  # after it was made

    @property
    def owner(self) -> _Value:
        return self.memory or self


@dataclass
class _Operation:
    target: Any
    args: Any  # with values in place of tensors, like the next two
    kwargs: dict[str, Any]
    result: Any
    is_small: bool


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)([_mapped(function, each) for each in item])
    return function(item)


def _leaves(item: Any, kind: type) -> list[Any]:
    if type(item) in (list, tuple):
        return [leaf for each in item for leaf in _leaves(each, kind)]
    return [item] if isinstance(item, kind) else []


def _varies(target: Any, args: Sequence[Any]) -> bool:
    """Whether its results are random, or have sizes that depend on the data."""
    if target is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in target.tags or torch.Tag.nondeterministic_seeded in target.tags


def _is_same_view(result: Any, source: Any) -> bool:
    """As most results of `detach` and `expand` are."""
    return isinstance(result, Tensor) and is_alias_of(result, source) and signature(result) == signature(source)


class _Recorder(DispatchMode):
    """Tensors carry their values as attributes, so that recording keeps none of them alive."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[_Operation] = []
        self.is_faithful, self._count, self._mark = True, 0, object()
        self.arguments = [self._new(tensor, ()) for tensor in arguments]

    def _new(self, tensor: Tensor, sources: Sequence[Tensor]) -> _Value:
        base = next((each for each in sources if is_alias_of(tensor, each)), None)
        self._count += 1
        value = _Value(f"v{self._count}", None if base is None else self.value_of(base).owner)
        vars(tensor)["_taped"] = self._mark, value
        return value

    def value_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        mark, value = vars(item).get("_taped", (None, _Value("unknown")))
        self.is_faithful &= mark is self._mark
        return value

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = target(*args, **kwargs)
        if target.is_view and _is_same_view(result, args[0]):
            vars(result)["_taped"] = self._mark, self.value_of(args[0])
            return result
        sources, made = _leaves([args, *kwargs.values()], Tensor), _leaves(result, Tensor)
        self.is_faithful &= (bool(made) or target is aten.equal.default) and not _varies(target, args)
        given = _mapped(self.value_of, args), {key: _mapped(self.value_of, each) for key, each in kwargs.items()}
        values = _mapped(lambda each: self._new(each, sources) if isinstance(each, Tensor) else each, result)
        for value in _leaves(values, _Value) if writes_arguments(target) else ():
            value.owner.is_written = True
        self.operations.append(_Operation(target, *given, values, all(each.nbytes <= _KEPT_BYTES for each in made)))
        return result


class _Writer:
    """Writes the flat function. Whatever is not a tensor is named in its globals, and never spelled out."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {"Diverged": Diverged, "tensors_among": partial(_leaves, kind=Tensor)}
        self._names: dict[str, str] = {}
        self._calls: dict[str, Any] = {}
        self._lines: list[tuple[str, list[str], list[str], bool]] = []  # text, made, read, whether it may be dropped
        self._conditions: list[_Operation] = []

    def _text(self, item: Any) -> str:
        if type(item) in (list, tuple):
            inner = "".join(f"{self._text(each)}, " for each in item)
            return f"[{inner}]" if type(item) is list else f"({inner})"
        if isinstance(item, _Value):
            return item.name
        name = self._names.setdefault(repr(item), f"c{len(self._names)}")
        self.scope[name] = bare_operator(item) if isinstance(item, OpOverload) else item
        return name

    def _call(self, operation: _Operation) -> tuple[str, list[_Value]]:
        options = (f"{key}={self._text(each)}" for key, each in operation.kwargs.items())
        text = f"{self._text(operation.target)}({', '.join([*map(self._text, operation.args), *options])})"
        return text, _leaves([operation.args, *operation.kwargs.values()], _Value)

    def add(self, operation: _Operation) -> None:
        (call, read), made = self._call(operation), _leaves(operation.result, _Value)
        is_pure = not any(each.owner.is_written for each in (*read, *made))
        if is_pure and call in self._calls:
            for value, earlier in zip(made, self._calls[call], strict=True):
                value.name = earlier.name
            return
        if is_pure:
            self._calls[call] = made
        if not made:
            (self._conditions.append if is_pure else self._add_condition)(operation)
            return
        line = f"{self._text(_mapped(lambda each: each or _Value('_'), operation.result))} = {call}"
        if is_pure and operation.is_small and all(each.name in self.scope for each in read):  # a constant
            exec(line, self.scope)
        else:
            self._lines.append((line, [each.name for each in made], [each.name for each in read], is_pure))

    def _add_condition(self, operation: _Operation) -> None:
        call, read = self._call(operation)
        self._lines.append((f"if {call} != {operation.result}: raise Diverged", [], [x.name for x in read], False))

    def finish(self, arguments: Sequence[_Value], results: Any) -> Callable[..., Any]:
        """Conditions come last, since each waits for the device. Each tensor is freed after its last use."""
        for operation in self._conditions:
            self._add_condition(operation)
        body, needed = [f"return {self._text(results)}"], {each.name for each in _leaves(results, _Value)}
        for line, made, read, is_pure in reversed(self._lines):
            if not is_pure or needed.intersection(made):
                body += [f"del {name}" for name in sorted({*made, *read} - needed - self.scope.keys())] + [line]
                needed.update(read)
        body.append(f"{self._text(list(arguments))} = tensors_among(arguments)")
        exec("\n    ".join(["def replay(arguments):", *reversed(body)]), self.scope)
        replay: Callable[..., Any] = self.scope.pop("replay")
        return replay


def signature(item: Any) -> Hashable:
    """All that a tape takes for granted of its arguments."""
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.storage_offset(), item.dtype, item.device
    found: Hashable = tuple([signature(each) for each in item]) if type(item) in (list, tuple) else item
    return found


def record(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Callable[[Any], Any] | None]:
    """`function(*arguments)`, and its replay for others of their signature. Tensors may lie in lists and tuples.

    Autograd's operations are recorded too, so the replay needs no autograd. There is none if the function reads other
    tensors, or looks at numbers by anything but `torch.equal`. It must not use `tolist`, which no recorder can see.
    """
    own = _mapped(lambda each: each.detach() if isinstance(each, Tensor) else each, arguments)
    with in_this_thread(recorder := _Recorder(_leaves(own, Tensor))):
        results = function(*own)
    values, writer = _mapped(recorder.value_of, results), _Writer()
    if not recorder.is_faithful:
        return results, None
    for operation in recorder.operations:
        writer.add(operation)
    return results, writer.finish(recorder.arguments, values)
