"""Undoes a call: what it can reach through its arguments, and the random generators, are put back as they were."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

# Plain objects in a row: a cache and its layers. Further ones are not the model's state, but its trainer's.
_MAX_OBJECTS = 2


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


def _restore_list(items: list[Any], saved: list[Any]) -> None:
    if not _same(items, saved):
        items[:] = saved


def _named_by(function: Any) -> list[object]:
    """The variables that a function reads from outside."""
    names, cells = function.__code__.co_names, []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            cells.append(cell.cell_contents)
    return [*cells, *(function.__globals__[name] for name in names if name in function.__globals__)]


class _Snapshot:
    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()
        self._seen: dict[int, object] = {}

    def add_callable(self, fn: Any) -> None:
        fn = inspect.unwrap(fn) if isinstance(fn, FunctionType) else fn
        if isinstance(fn, functools.partial):
            self.add_callable(fn.func)
            self.add([fn.args, fn.keywords])
        elif isinstance(fn, MethodType):
            self.add(fn.__self__)
        else:
            self.add(_named_by(fn) if isinstance(fn, FunctionType) else fn)

    def add(self, item: Any, objects: int = 0) -> None:
        if id(item) not in self._seen and not isinstance(item, (type, ModuleType, str, int, float)):
            self._seen[id(item)] = item
            is_plain = not isinstance(item, (Tensor, nn.Module, dict, list, tuple))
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
        if isinstance(item, list):
            self.undo.callback(_restore_list, item, list(item))
        if isinstance(item, (list, tuple)):
            return list(item)
        if isinstance(item, torch.Generator):
            self.undo.callback(item.set_state, item.get_state())
        if isinstance(item, nn.Module) and isinstance(item, LazyModuleMixin):  # its first call sets it up for good
            return item.children()
        is_machinery = type(item).__module__.partition(".")[0] in ("torch", *sys.stdlib_module_names)
        is_state = isinstance(item, (nn.Module, torch.optim.Optimizer)) or not is_machinery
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
    snapshot = _Snapshot()
    snapshot.add_callable(fn)
    snapshot.add(arguments)
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with snapshot.undo as undo, torch.random.fork_rng(cards, device_type="cuda"):
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
