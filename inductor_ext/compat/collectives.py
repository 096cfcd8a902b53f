"""Collectives with gradients, as operators that a graph can hold. `group` names a process group of `size` ranks."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

GATHERS_AGAIN = "inductor_ext.gathers_again"  # annotates what the backward is to repeat, so that only shards are saved

_library = torch.library.Library("inductor_ext", "FRAGMENT")
_c10d = torch.ops._c10d_functional


def wait(arriving: Tensor) -> Tensor:
    arrived: Tensor = _c10d.wait_tensor(arriving)
    return arrived


def _ranks(group: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]


def gather(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    """The dimension becomes the outermost in memory, so the shards arrive in place."""
    own = shard.movedim(dim, 0).contiguous()
    if own.is_cuda and torch.distributed.get_backend(_ranks(group)) == "gloo":  # which would crash on a card's memory
        own = own.cpu()
    return wait(_c10d.all_gather_into_tensor(own, size, group)).to(shard.device).movedim(0, dim)


def reduce_scatter(whole: Tensor, dim: int, size: int, group: str) -> Tensor:
    return wait(_c10d.reduce_scatter_tensor(whole.movedim(dim, 0).contiguous(), "sum", size, group)).movedim(0, dim)


def all_gather_numbers(own: Sequence[int], device: torch.device, size: int, group: str) -> list[list[int]]:
    """Those of each rank. Waits for the device."""
    return gather(torch.tensor([own], dtype=torch.int64, device=device), 0, size, group).tolist()


def start_sending(tensor: Tensor, target: int | None, source: int | None, size: int, group: str) -> Tensor:
    """Sends it to `target`, if any. Returns a tensor to `wait` for: one like it from `source`, or an empty one."""
    sent, received = ([len(tensor) if rank == peer else 0 for rank in range(size)] for peer in (target, source))
    arriving: Tensor = _c10d.all_to_all_single(tensor[: sum(sent)], received, sent, group)
    return arriving


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, dim: int, size: int, group: str) -> Any:
        ctx.arguments = dim, size, group
        # What needs no gradient is saved whole: it may be a buffer that is refilled before the backward.
        with fx.traceback.annotate({GATHERS_AGAIN: True}) if shard.requires_grad else contextlib.nullcontext():
            return gather(shard, dim, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return reduce_scatter(grad, *ctx.arguments), None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, dim: int, size: int, group: str) -> Any:
        ctx.arguments = dim, size, group
        return reduce_scatter(terms, dim, size, group).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return gather(grad, *ctx.arguments), None, None, None


def _swap(shard: Tensor, joined: int, cut: int, size: int, group: str) -> Tensor:
    parts = shard.unflatten(cut, (size, -1)).movedim(cut, 0).contiguous()
    received = wait(_c10d.all_to_all_single(parts, [1] * size, [1] * size, group))
    return received.movedim(0, joined).flatten(joined, joined + 1).contiguous()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, joined: int, cut: int, size: int, group: str) -> Any:
        ctx.back = cut, joined, size, group
        return _swap(shard, joined, cut, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _swap(grad, *ctx.back), None, None, None, None


def _define(schema: str, function: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.inductor_ext, name).default


# Each rank goes on to compute a different part of the result, so the gradients are summed. `rank` is for dropout.
all_gather = _define(
    "gather_shards(Tensor shard, int dim, int rank, int size, str group) -> Tensor",
    lambda shard, dim, rank, size, group: _AllGather.apply(shard, dim, size, group),
)
# This rank's shard of the sum of all ranks' terms.
sum_to_shard = _define("sum_to_shard(Tensor terms, int dim, int size, str group) -> Tensor", _ReduceScatter.apply)
# From a shard of the dimension `joined` to one of `cut`.
all_to_all = _define("swap_shards(Tensor shard, int joined, int cut, int size, str group) -> Tensor", _AllToAll.apply)


def ring_operators() -> set[Any]:
    """SDPA's kernels that run as a ring on DTensors now. There are none outside `context_parallel`."""
    api = sys.modules.get("torch.distributed.tensor")
    handled = api.DTensor._op_dispatcher._custom_op_handlers if api else ()
    return {op for op in handled if "scaled_dot_product" in str(op)}


def ring_is_balanced() -> bool:
    """Whether the ring takes each shard for two chunks of the sequence: the rank's own from the start and the end."""
    from torch.distributed.tensor.experimental._attention import _cp_options

    return bool(_cp_options.enable_load_balance)


def context_mesh() -> Any:
    """That of the `context_parallel` which is open, if any. Its replacement for SDPA holds it."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    cells = dict(zip(sdpa.__code__.co_freevars, sdpa.__closure__ or ())) if inspect.isfunction(sdpa) else {}
    return cells["device_mesh"].cell_contents if "device_mesh" in cells else None


@dataclass(frozen=True)
class ContextShards:
    """How `context_parallel` has sharded its buffers."""

    length: int  # of the whole sequence
    is_balanced: bool
    rank: int
    size: int
    group: str

    @property
    def shard_length(self) -> int:
        return self.length // self.size


def context() -> ContextShards | None:
    """The one that is open."""
    if (mesh := context_mesh()) is None or (length := context_length()) is None:
        return None
    return ContextShards(length, ring_is_balanced(), mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name)


# Of the sequence, by the replacement for SDPA that each `context_parallel` makes.
_lengths: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def context_length() -> int | None:
    """Torch keeps it only in its suspended generator. That takes a while to find, so later contexts note theirs."""
    if (mesh := context_mesh()) is None:
        return None
    if (sdpa := torch.nn.functional.scaled_dot_product_attention) not in _lengths:
        _note_later_lengths()
        # Before Python 3.11 it is the generator's frame that holds the mesh.
        holders = (each.gi_frame if inspect.isgenerator(each) else each for each in gc.get_referrers(mesh))
        opened = (each for each in holders if inspect.isframe(each) and each.f_code.co_name == "context_parallel")
        _lengths[sdpa] = next((each.f_locals.get("seq_length") for each in opened), None)
    return _lengths[sdpa]


@functools.cache
def _note_later_lengths() -> None:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    enable = _attention._enable_context_parallel_dispatcher_impl

    def enable_and_note(*args: Any, **kwargs: Any) -> None:
        enable(*args, **kwargs)
        if context_mesh() is not None and (length := sys._getframe(1).f_locals.get("seq_length")) is not None:
            _lengths[torch.nn.functional.scaled_dot_product_attention] = length

    _attention._enable_context_parallel_dispatcher_impl = enable_and_note


def first_to_say(group: str, subject: str, said: str) -> str:
    """What the first rank to get here has said of the subject. It waits for none, so ranks need not all call it."""
    c10d, ranks = torch.distributed.distributed_c10d, _ranks(group)
    if c10d.get_backend(ranks) == "fake":
        return said
    return str(c10d._get_process_group_store(ranks).compare_set(f"inductor_ext/{subject}", "", said).decode())
