"""Undoes a call: what it can reach, and the random generators, are put back as they were."""

from __future__ import annotations

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from inductor_ext.compat.torch import base_of
from inductor_ext.diagnosis.reach import filled_slots, reachable, stored_items


def _same(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _stored(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded view, which cannot be written to. Packed types have no operations."""
    once = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    return once.view(torch.uint8) if tensor.dtype.itemsize == 1 else once


def _has_memory(tensor: Tensor) -> bool:
    """FSDP and offloading free a tensor's storage, and keep its shape."""
    return tensor.untyped_storage().nbytes() > 0


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not _has_memory(tensor):
        return
    saved = saved.to(tensor.device)
    if not torch.equal(tensor, saved) and not ((tensor == saved) | ((tensor != tensor) & (saved != saved))).all():
        with torch.inference_mode():
            tensor.copy_(saved)


def _restore_tensor(tensor: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _restore_leaf(tensor: Tensor) -> None:
    """Writing to it may have given it a history, through which a later backward would go too."""
    if not tensor.is_leaf:
        tensor.detach_()


def _restore_dict(items: dict[Any, Any], saved: dict[Any, Any]) -> None:
    now = stored_items(items)
    if not (_same(now, saved) and _same(now.values(), saved.values())):
        for key in now.keys() - saved.keys():
            del items[key]
        for key, value in saved.items():
            items[key] = value
        if list(stored_items(items)) != list(saved):
            for key in saved:
                items[key] = items.pop(key)


def _restore_slots(item: object, saved: dict[Any, object]) -> None:
    for slot in filled_slots(item).keys() - saved.keys():
        slot.__delete__(item)
    for slot, value in saved.items():
        slot.__set__(item, value)


def _restore_items(items: Any, saved: list[Any]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)


def _reset_statistics(norm: Any) -> None:
    """A lazy one stays initialised, and had none to save."""
    if not any(map(nn.parameter.is_lazy, norm.buffers())):
        norm.reset_running_stats()


def _save_tensor(tensor: Tensor, undo: contextlib.ExitStack) -> None:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if is_dense and not (tensor.is_meta or nn.parameter.is_lazy(tensor) or hasattr(tensor, "__tensor_flatten__")):
        data = tensor.data
        undo.callback(_restore_tensor, tensor, data, tensor.grad if tensor.is_leaf else None, tensor.requires_grad)
        if (base := base_of(tensor)).is_leaf:
            undo.callback(_restore_leaf, base)
        if _has_memory(data):  # the copy is on the host, since a model may fill its card
            undo.callback(_restore_values, _stored(data), _stored(data).to("cpu", copy=True))


def _save(item: Any, undo: contextlib.ExitStack) -> None:
    if isinstance(item, Tensor):
        _save_tensor(item, undo)
    elif isinstance(item, dict):
        undo.callback(_restore_dict, item, stored_items(item))
    elif isinstance(item, (list, deque, set)):
        undo.callback(_restore_items, item, list(item))
    elif type(item) is numpy.ndarray and item.flags.writeable:  # not a memmap, which may be a whole data set
        undo.callback(numpy.copyto, item, item.copy())
    elif isinstance(item, torch.Generator):
        undo.callback(item.set_state, item.get_state())
    elif isinstance(item, numpy.random.RandomState):
        undo.callback(item.set_state, item.get_state())
    elif isinstance(item, numpy.random.Generator):
        undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
    elif type(item) is random.Random:  # a `SystemRandom` has no state
        undo.callback(item.setstate, item.getstate())
    elif isinstance(item, LazyModuleMixin) and hasattr(item, "reset_running_stats"):
        if item.has_uninitialized_params():  # type: ignore[misc]
            undo.callback(_reset_statistics, item)
    elif slots := filled_slots(item):
        undo.callback(_restore_slots, item, slots)


def _stand_in(tensor: Tensor) -> Tensor:
    found = tensor.detach().requires_grad_(tensor.requires_grad)
    with torch.enable_grad():
        found = found if tensor.is_leaf else found.clone()
    vars(found).update(vars(tensor))  # such as its dynamic dimensions
    return found


def with_own_histories(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with stand-ins for views and results. What it adds to their histories cannot be undone."""
    tensors = (each for each in (*args, *kwargs.values()) if type(each) is Tensor)
    others = {id(each): _stand_in(each) for each in tensors if not each.is_leaf or base_of(each) is not each}
    return [others.get(id(each), each) for each in args], {key: others.get(id(x), x) for key, x in kwargs.items()}


@contextlib.contextmanager
def rolled_back(fn: Callable[..., Any], arguments: object) -> Iterator[None]:
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as undo, torch.random.fork_rng(cards, device_type="cuda"):
        for item in reachable(fn, arguments):
            _save(item, undo)
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
