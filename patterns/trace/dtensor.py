"""DTensor support. The ATen graph holds what one rank does with its own shards, so the usual rules match it.

A site is fused if no rank needs another's data between its tensors and its result, once `sequence/` has gathered what
it can. Every rank must come to the same answer, since the collectives depend on it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.ir.shapes import dense_strides
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace.symints import typical

ADVICE = "redistribute the tensors first: replicate them, or shard them evenly over the batch, heads or sequence"
COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor")  # namespaces of operators
# Their gradients do not follow from what they do to the shards. Dynamo may put "prim" before a name.
CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")


def _api() -> Any:
    """The DTensor module, or None if it is not loaded. It is slow to import, and loaded wherever a DTensor is."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor_type(kind: type) -> bool:
    return kind is getattr(_api(), "DTensor", None)


def is_dtensor(tensor: Any) -> bool:
    return is_dtensor_type(type(tensor))


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor. Anything else is returned as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def placed_like(example: Any, shard: Tensor) -> Tensor:
    return _api().DTensor(shard, example._spec, requires_grad=False) if is_dtensor(example) else shard


def placements(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.placements) if is_dtensor(tensor) else ()


def has_state(tensor: Any) -> bool:
    """Whether a placement keeps state that a second run would upset, as that of a sharded embedding does."""
    return any(each.is_partial() and type(each) is not _api().Partial for each in placements(tensor))


def replicate() -> Any:
    return _api().Replicate()


def shard_dim(placement: Any) -> int | None:
    """The dimension that it cuts into consecutive parts, if any."""
    return placement.dim if type(placement) is _api().Shard else None


def shard_axes(tensor: Any) -> list[int]:
    """The dimensions of the mesh that do so."""
    return [axis for axis, each in enumerate(placements(tensor)) if shard_dim(each) is not None]


def row_axes(tensor: Any) -> list[int]:
    """Those that cut the last dimension but one: the sequence of an operand, or the queries of the scores."""
    return [axis for axis in shard_axes(tensor) if tensor.placements[axis].dim == tensor.dim() - 2]


def first_position(tensor: Any, dim: int) -> Any:
    """Where this rank's shard begins along that dimension, if the shards are even. A plain tensor begins at 0."""
    number = 0
    for axis in (axis for axis in shard_axes(tensor) if tensor.placements[axis].dim == dim):
        number = number * tensor.device_mesh.size(axis) + tensor.device_mesh.get_local_rank(axis)
    return number and number * local(tensor).shape[dim]


def shard_order(tensor: Any) -> tuple[int, ...]:
    """The dimensions of this rank's shard, from outermost to innermost."""
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -typical(local(tensor).stride(dim))))


def _spec(tensor: Any, placed: Sequence[Any]) -> Any:
    return type(tensor._spec)(tensor.device_mesh, tuple(placed), tensor_meta=tensor._spec.tensor_meta)


def placed_as(example: Any, placed: Sequence[Any], shard: Tensor) -> Any:
    """As `placed_like`, with other placements."""
    return _api().DTensor(shard, _spec(example, placed), requires_grad=False)


def empty_shard(example: Any, placed: Sequence[Any] = ()) -> Tensor:
    """Like the example's own shard, or like the one that it would have if it were evenly `placed`."""
    own = local(example)
    if tuple(placed) in ((), placements(example)):
        return torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=own.device)
    shape = list(example.shape)
    for placement, size in zip(placed, example.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            shape[placement.dim] //= size
    return torch.empty_strided(shape, dense_strides(shape, shard_order(example)), dtype=own.dtype, device=own.device)


def placements_for_attention(tensor: Tensor, result: Any, has_rows: bool) -> tuple[Any, ...]:
    """Those of an argument of SDPA, so that this rank's shard of the result follows from its own."""
    wanted = []
    for placement in result.placements:
        dim = -1 if placement.is_replicate() else placement.dim - result.dim() + tensor.dim()
        is_cut = dim >= 0 and tensor.shape[dim] != 1 and (has_rows or dim < tensor.dim() - 2)
        wanted.append(_api().Shard(dim) if is_cut else replicate())
    return tuple(wanted)


def shard_of(tensor: Any, mesh: Any, wanted: tuple[Any, ...]) -> Any:
    """This rank's shard under those placements. A plain tensor counts as replicated."""
    if not is_dtensor(tensor):
        tensor = _api().DTensor.from_local(tensor, mesh, run_check=False)
    if wanted == placements(tensor):
        return local(tensor)
    require_even(tensor.shape, mesh, wanted)
    return _api()._redistribute.redistribute_local_tensor(local(tensor), tensor._spec, _spec(tensor, wanted))


def exchanges(call: str, node: fx.Node | None = None) -> Decline:
    return Decline(f"ranks exchange parts of its DTensors inside `{call}`", node, ADVICE)


def require_even(shape: Any, mesh: Any, placed: Iterable[Any]) -> None:
    """Declines shards of different sizes, with which ranks might not all fuse."""
    cuts = [(each, size) for each, size in zip(placed, mesh.shape, strict=True) if hasattr(each, "dim")]
    for dim, length in enumerate(shape):
        parts = math.prod(size * getattr(each, "split_factor", 1) for each, size in cuts if each.dim == dim)
        if length % parts != 0:
            reason = f"a DTensor is sharded unevenly: a dimension of {length} is cut into {parts}"
            raise Decline(reason, advice="make that dimension a multiple of the number of ranks")


def require_consecutive(tensor: Any) -> None:
    """Declines a DTensor for which `first_position` does not hold."""
    if not all(each.is_replicate() or shard_dim(each) is not None for each in tensor.placements):
        raise Decline(f"one of its DTensors is placed as {tensor.placements}", advice=ADVICE)
    require_even(tensor.shape, tensor.device_mesh, tensor.placements)


@dataclass(frozen=True)
class Sharding:
    """How a site's result lies on its mesh."""

    mesh: Any
    placements: tuple[Any, ...]

    @property
    def cut(self) -> tuple[bool, ...]:
        """For each dimension of the mesh, whether its ranks compute different parts of the result."""
        return tuple(not each.is_replicate() for each in self.placements)

    @property
    def has_replicas(self) -> bool:
        return any(size > 1 and not cut for size, cut in zip(self.mesh.shape, self.cut, strict=True))

    def position(self, without: Collection[str] = ()) -> int:
        """This rank's number in the mesh, leaving out the dimensions whose groups have these names."""
        number = 0
        for axis, at in enumerate(self.mesh.get_coordinate()):
            if not (without and self.mesh.get_group(axis).group_name in without):
                number = number * self.mesh.size(axis) + at
        return number

    def require(self, tensor: Any) -> None:
        """Declines unless the site can read or write this DTensor through its shard."""
        if tensor.device_mesh != self.mesh:
            raise Decline("its DTensors are on different meshes, which torch does not allow")
        for placement, cut, size in zip(tensor.placements, self.cut, self.mesh.shape, strict=True):
            if placement.is_partial() or not (cut or size == 1 or placement.is_replicate()):
                raise Decline(f"one of its DTensors is placed as {placement!r}", advice=ADVICE)
        require_even(tensor.shape, self.mesh, tensor.placements)

    @property
    def name(self) -> str:
        """What stands for it among a node's arguments, which cannot hold a mesh. It is the same in every process."""
        name = f"{self.placements} on {self.mesh!r} of {self.mesh.mesh.tolist()}"
        _NAMED[name] = self
        return name


_NAMED: dict[str, Sharding] = {}


def to_local(tensor: Any, sharding: str) -> Any:
    """As a node's target: a site's input. `sharding` is the name of its result's."""
    # Where ranks compute different parts from one replicated tensor, each has a term of its gradient.
    pairs = zip(tensor.placements, _NAMED[sharding].cut, strict=True)
    grads = tuple(_api().Partial() if cut and each.is_replicate() else each for each, cut in pairs)
    return tensor.to_local(grad_placements=grads)


class _Averaged(torch.autograd.Function):
    """A term of a mean over ranks. `DTensor.from_local` would give it the gradient of a term of a sum."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, count: int) -> Any:
        ctx.count = count
        return shard.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad / ctx.count, None


def _joined(shard: Tensor, placed: Sharding, **whole: Any) -> Any:
    pairs = zip(placed.placements, placed.mesh.shape, strict=True)
    if (count := math.prod(size for each, size in pairs if each.is_partial("avg"))) > 1:
        shard = _Averaged.apply(shard, count)  # type: ignore[no-untyped-call]
    return _api().DTensor.from_local(shard, placed.mesh, placed.placements, run_check=False, **whole)


def from_local(shard: Tensor, sharding: str, shape: Any, stride: Any) -> Any:
    """As a node's target: a site's result."""
    return _joined(shard, _NAMED[sharding], shape=torch.Size(shape), stride=tuple(stride))


def redistribution(traced: Any, example: Any) -> tuple[str, str, tuple[int, ...]] | None:
    """The further arguments of `redistributed` that make the first like the second. None if it is already."""
    if traced.placements == example.placements and shard_order(traced) == shard_order(example):
        return None
    ours, theirs = (Sharding(each.device_mesh, placements(each)).name for each in (traced, example))
    return ours, theirs, shard_order(example)


def redistributed(shard: Tensor, ours: str, theirs: str, order: Sequence[int]) -> Tensor:
    """As a node's target: a site's result, from the sharding it is computed in to the one that DTensor gives it."""
    own, wanted = _NAMED[ours], _NAMED[theirs].placements
    # Between zeros a shard is a term of the whole, so a `Partial` result takes no communication.
    kept = [mine if each.is_partial() else each for mine, each in zip(own.placements, wanted, strict=True)]
    if own.placements != wanted:
        if any(each.is_partial() for each in kept):
            raise Decline(f"its result is a DTensor placed as {wanted}", advice=ADVICE)
        shard = _joined(shard, own).redistribute(own.mesh, kept).to_local()
    for axis in (axis for axis in reversed(range(len(wanted))) if wanted[axis] != kept[axis]):
        dim, inner = shard_dim(kept[axis]), [getattr(each, "dim", None) for each in wanted[axis + 1 :]]
        if dim is None or dim in inner or wanted[axis] != _api().Partial():
            raise Decline(f"its result is a DTensor placed as {wanted}", advice=ADVICE)
        before = own.mesh.get_coordinate()[axis]
        padding = [count * shard.shape[dim] for count in (before, own.mesh.size(axis) - 1 - before)]
        shard = torch.constant_pad_nd(shard, [0, 0] * (shard.dim() - 1 - dim) + padding)
    laid_out = shard.permute(list(order)).clone(memory_format=torch.contiguous_format)
    return laid_out.permute([list(order).index(dim) for dim in range(shard.dim())])


def sharding(tensor: Any) -> Sharding | None:
    return Sharding(tensor.device_mesh, placements(tensor)) if is_dtensor(tensor) else None


def sharding_of(call: fx.Node) -> Sharding | None:
    """The sharding of the call's result, or None if that is no DTensor."""
    return sharding(call.meta.get("example_value"))


def is_cut_further(operand: Any, result: Any) -> bool:
    """Whether ranks that hold the same operand compute different parts of the result."""
    before, after = sharding(operand), sharding(result)
    if before is None or after is None:
        return False
    return any(now and not then for then, now in zip(before.cut, after.cut, strict=False))
