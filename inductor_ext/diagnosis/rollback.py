"""Undoes a call: what it can reach through its arguments, and the random generators, are put back as they were."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn, optim
from torch.nn.modules.lazy import LazyModuleMixin

# Plain objects in a row: a cache and its layers. Further ones are not the model's state, but its trainer's.
_MAX_OBJECTS = 2
# The objects of torch and of Python that hold a user's state.
_STATEFUL = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, SimpleNamespace)


def _same(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _stored(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded view, which cannot be written to."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    if not torch.equal(tensor, saved) and not ((tensor == saved) | ((tensor != tensor) & (saved != saved))).all():
        with torch.inference_mode():
            tensor.copy_(saved)


def _restore_tensor(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _restore_dict(items: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(items, saved) and _same(items.values(), saved.values())):
        for key in [key for key in items if key not in saved]:
            del items[key]
        for key, value in saved.items():
            items[key] = value


def _restore_items(items: Any, saved: list[Any]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)


def _named_by(function: Any) -> list[object]:
    """The variables that a function reads from outside."""
    names, cells = function.__code__.co_names, []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            cells.append(cell.cell_contents)
    return [*cells, *(function.__globals__[name] for name in names if name in function.__globals__)]


def reached_by(fn: Any) -> list[object]:
    """What a callable has at hand, apart from its arguments."""
    if isinstance(fn, functools.partial):
        return [*reached_by(fn.func), *fn.args, *fn.keywords.values()]
    if isinstance(fn, MethodType):
        return [fn.__self__]
    if isinstance(fn, FunctionType):
        return _named_by(fn) if (wrapped := inspect.unwrap(fn)) is fn else reached_by(wrapped)
    return [fn]


class _UndoLog:
    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()
        self._seen: dict[int, object] = {}

    def add(self, item: Any, objects: int = 0) -> None:
        if id(item) not in self._seen and not isinstance(item, (type, ModuleType, str, int, float)):
            self._seen[id(item)] = item
            is_plain = not isinstance(item, (Tensor, nn.Module, dict, list, deque, tuple))
            if not is_plain or objects < _MAX_OBJECTS:
                for part in self._save(item):
                    self.add(part, 0 if isinstance(item, nn.Module) else objects + is_plain)

    def _save(self, item: Any) -> Iterable[object]:
        """Returns its parts."""
        if isinstance(item, Tensor):
            return self._save_tensor(item)
        if isinstance(item, dict):
            self.undo.callback(_restore_dict, item, dict(item))
            return list(item.values())
        if isinstance(item, (list, deque, set)):
            self.undo.callback(_restore_items, item, list(item))
        if isinstance(item, (list, deque, tuple)):
            return list(item)
        if type(item) is numpy.ndarray and item.flags.writeable:  # not a memmap, which may be a whole data set
            self.undo.callback(numpy.copyto, item, item.copy())
        if isinstance(item, torch.Generator):
            self.undo.callback(item.set_state, item.get_state())
        if isinstance(item, nn.Module) and isinstance(item, LazyModuleMixin):  # its first call sets it up for good
            return item.children()
        is_machinery = type(item).__module__.partition(".")[0] in ("torch", *sys.stdlib_module_names)
        is_state = isinstance(item, _STATEFUL) or not is_machinery
        return [vars(item)] if is_state and hasattr(item, "__dict__") else []

    def _save_tensor(self, tensor: Tensor) -> list[Tensor | None]:
        grad = tensor.grad if tensor.is_leaf else None
        if hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor
            return [*(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]), grad]
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return []
        data = tensor.data
        self.undo.callback(_restore_tensor, tensor, data, grad)
        # On the host, since a model may fill its card.
        self.undo.callback(_restore_values, _stored(data), _stored(data).to("cpu", copy=True))
        return [grad]


@contextlib.contextmanager
def rolled_back(fn: Callable[..., Any], *arguments: object) -> Iterator[None]:
    log = _UndoLog()
    log.add((reached_by(fn), arguments))
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with log.undo as undo, torch.random.fork_rng(cards, device_type="cuda"):
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
