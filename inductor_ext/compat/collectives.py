"""Collectives with gradients, as operators that a graph can hold. `group` names a process group of `size` ranks."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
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


def gather(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    """The dimension becomes the outermost in memory, so the shards arrive in place."""
    return wait(_c10d.all_gather_into_tensor(shard.movedim(dim, 0).contiguous(), size, group)).movedim(0, dim)


def reduce_scatter(whole: Tensor, dim: int, size: int, group: str) -> Tensor:
    return wait(_c10d.reduce_scatter_tensor(whole.movedim(dim, 0).contiguous(), "sum", size, group)).movedim(0, dim)


def all_gather_numbers(own: Sequence[int], device: torch.device, size: int, group: str) -> list[list[int]]:
    """Those of each rank. Waits for the device."""
    return gather(torch.tensor([own], dtype=torch.int64, device=device), 0, size, group).tolist()


def start_sending(tensor: Tensor, target: int | None, source: int | None, size: int, group: str) -> Tensor:
    """Sends it to `target`, if any. Returns a tensor to `wait` for: one like it from `source`, or an empty one."""
    sent, received = ([len(tensor) * (rank == peer) for rank in range(size)] for peer in (target, source))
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
class Context:
    """How `context_parallel` has sharded its buffers."""

    length: int  # of the whole sequence
    is_balanced: bool
    rank: int
    size: int
    group: str


def context() -> Context | None:
    """The one that is open. Torch keeps the length only in its suspended generator, which takes a while to find."""
    if (mesh := context_mesh()) is None:
        return None
    for holder in filter(inspect.isgenerator, gc.get_referrers(mesh)):
        if holder.__name__ == "context_parallel" and holder.gi_frame is not None:
            length = holder.gi_frame.f_locals["seq_length"]
            return Context(length, ring_is_balanced(), mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name)
    return None
