"""Finds the objects that a call can get at: through its arguments, its variables, and the user's own helpers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import site
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.modules.lazy import LazyModuleMixin

# Plain objects in a row: a pair of caches, one of them, and its layers. Further ones are a trainer's, not the model's.
_MAX_OBJECTS = 3
# The objects of torch and of Python that hold a user's state.
_STATEFUL = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, SimpleNamespace)
_CALLABLES = (FunctionType, MethodType, functools.partial)
# A library's globals are its registries and caches, which are no user's state.
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), "<frozen")


def _is_users(file: object) -> bool:
    return isinstance(file, str) and not file.startswith(_LIBRARIES)


def _names(code: CodeType) -> set[str]:
    """Of its globals and attributes, with those in its comprehensions and inner functions."""
    return {*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))}


def _variables(function: FunctionType, owner: object) -> Iterator[object]:
    """What a function reads from outside. Of a method, `owner` is the object whose class's attributes it may use."""
    names = sorted(_names(function.__code__))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for found in (function.__globals__[name] for name in names if name in function.__globals__):
        yield found
        if isinstance(found, ModuleType) and _is_users(vars(found).get("__file__")):
            yield from (vars(found)[name] for name in names if name in vars(found))
    for name in names if owner is not None else ():
        if isinstance(found := inspect.getattr_static(type(owner), name, None), FunctionType):
            yield MethodType(found, owner)
        elif isinstance(found, (Tensor, dict, list, deque, set)):
            yield found


def _used_by(fn: Any, is_called: bool = False) -> list[object]:
    """A library's function is looked into only if it is the one that `is_called`."""
    if isinstance(fn, functools.partial):
        return [fn.func, *(_used_by(fn.func, True) if is_called else ()), *fn.args, *fn.keywords.values()]
    owner, function = (fn.__self__, fn.__func__) if isinstance(fn, MethodType) else (None, fn)
    if isinstance(function, FunctionType) and isinstance(function := inspect.unwrap(function), FunctionType):
        if is_called or _is_users(function.__code__.co_filename):
            return [owner, *_variables(function, owner)]
        return [owner]
    return [owner, function]


def stored_items(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A copy. A subclass's own methods may load things, as transformers' registries do."""
    return dict(OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping))


def filled_slots(item: object) -> dict[MemberDescriptorType, object]:
    classes = (each for each in type(item).__mro__ if "__slots__" in vars(each) and not _is_machinery(each))
    filled = {}
    for slot in (each for kind in classes for each in vars(kind).values() if isinstance(each, MemberDescriptorType)):
        with contextlib.suppress(AttributeError):
            filled[slot] = slot.__get__(item)
    return filled


def _is_machinery(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", *sys.stdlib_module_names)


def _parts(item: Any) -> Iterable[object]:
    if isinstance(item, _CALLABLES):
        return _used_by(item)
    if nn.parameter.is_lazy(item):
        return []
    if isinstance(item, Tensor):
        inner = item.__tensor_flatten__()[0] if hasattr(item, "__tensor_flatten__") else ()  # as of a DTensor
        return [*(getattr(item, name) for name in inner), item.grad if item.is_leaf else None]
    if isinstance(item, (dict, list, deque, tuple)):
        return list(stored_items(item).values() if isinstance(item, dict) else item)
    if isinstance(item, nn.Module) and isinstance(item, LazyModuleMixin):  # its first call sets it up for good
        return [*item.children(), *item.parameters(recurse=False), *item.buffers(recurse=False)]
    if _is_machinery(type(item)) and not isinstance(item, _STATEFUL):
        return []
    parts = [*filled_slots(item).values()]
    with contextlib.suppress(AttributeError):
        parts.append(object.__getattribute__(item, "__dict__"))  # past any `__getattr__`
    entry = inspect.getattr_static(type(item), "forward" if isinstance(item, nn.Module) else "__call__", None)
    return [*parts, MethodType(entry, item)] if isinstance(entry, FunctionType) else parts


def _holds_no_state(item: object) -> bool:
    """What is imported stays so."""
    is_namespace = item is sys.modules or (type(item) is dict and "__builtins__" in item)
    return is_namespace or item is None or isinstance(item, (type, ModuleType, str, int, float))


def reachable(fn: Callable[..., Any], arguments: object, enters_modules: bool = True) -> list[object]:
    found: dict[object, object] = {}
    fewest: dict[object, int] = {}  # plain objects in a row on the way to each
    queue = deque((root, 0) for root in (*_used_by(fn, is_called=True), arguments))
    while queue:
        item, objects = queue.popleft()
        key = (id(item.__func__), id(item.__self__)) if isinstance(item, MethodType) else id(item)
        is_module = isinstance(item, nn.Module)
        is_plain = not (is_module or isinstance(item, (Tensor, dict, list, deque, tuple, *_CALLABLES)))
        objects = 0 if is_module else objects + is_plain
        if objects < fewest.get(key, _MAX_OBJECTS + 1) and not _holds_no_state(item):
            found[key], fewest[key] = item, objects
            queue.extend((part, objects) for part in (_parts(item) if enters_modules or not is_module else ()))
    return list(found.values())
