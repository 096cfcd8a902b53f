"""DTensor support. The ATen graph holds what one rank does with its own shards, so the usual rules match it.

A site is fused if no rank needs another's data between its tensors and its result. Every rank must come to the same
answer, since the backward's collectives depend on it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.patterns.decline import Decline

ADVICE = "redistribute the tensors first, so that they are sharded over heads or batch, or replicated"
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


def shard_for_attention(tensor: Any, result: Any) -> Any:
    """The part of an argument of SDPA from which this rank's shard of the result follows."""
    if not isinstance(tensor, Tensor):
        return tensor
    api, wanted = _api(), []
    if not is_dtensor(tensor):
        tensor = api.DTensor.from_local(tensor, result.device_mesh, run_check=False)
    for placement in result.placements:
        if not placement.is_replicate() and (type(placement) is not api.Shard or placement.dim >= result.dim() - 2):
            raise Decline(f"its result is a DTensor placed as {placement!r}", advice=ADVICE)
        dim = -1 if placement.is_replicate() else placement.dim - result.dim() + tensor.dim()
        wanted.append(api.Shard(dim) if dim >= 0 and tensor.shape[dim] != 1 else api.Replicate())
    if tuple(wanted) == placements(tensor):
        return local(tensor)
    spec = type(tensor._spec)(tensor.device_mesh, tuple(wanted), tensor_meta=tensor._spec.tensor_meta)
    _require_even(tensor.shape, spec.mesh, wanted)
    return api._redistribute.redistribute_local_tensor(local(tensor), tensor._spec, spec)


def exchanges(call: str, node: fx.Node | None = None) -> Decline:
    return Decline(f"ranks exchange parts of its DTensors inside `{call}`", node, ADVICE)


def _require_even(shape: Any, mesh: Any, placed: Iterable[Any]) -> None:
    """Declines shards of different sizes, with which ranks might not all fuse."""
    cuts = [(each, size) for each, size in zip(placed, mesh.shape, strict=True) if not each.is_replicate()]
    for dim, length in enumerate(shape):
        parts = math.prod(size * getattr(each, "split_factor", 1) for each, size in cuts if each.dim == dim)
        if length % parts != 0:
            reason = f"a DTensor is sharded unevenly: a dimension of {length} is cut into {parts}"
            raise Decline(reason, advice="make the heads or the batch a multiple of the number of ranks")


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

    @property
    def position(self) -> int:
        """This rank's number in the mesh."""
        number = 0
        for size, at in zip(self.mesh.shape, self.mesh.get_coordinate(), strict=True):
            number = number * size + at
        return number

    def require(self, tensor: Any) -> None:
        """Declines unless the site can read or write this DTensor through its shard."""
        if tensor.device_mesh != self.mesh:
            raise Decline("its DTensors are on different meshes", advice="put them on one mesh")
        for placement, cut, size in zip(tensor.placements, self.cut, self.mesh.shape, strict=True):
            if placement.is_partial() or not (cut or size == 1 or placement.is_replicate()):
                raise Decline(f"one of its DTensors is placed as {placement!r}", advice=ADVICE)
        _require_even(tensor.shape, self.mesh, tensor.placements)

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


def from_local(shard: Tensor, sharding: str, shape: Any, stride: Any) -> Any:
    """As a node's target: a site's result."""
    placed, whole = _NAMED[sharding], {"shape": torch.Size(shape), "stride": tuple(stride)}
    return _api().DTensor.from_local(shard, placed.mesh, placed.placements, run_check=False, **whole)


def sharding_of(call: fx.Node) -> Sharding | None:
    """The sharding of the call's result, or None if that is no DTensor."""
    example = call.meta.get("example_value")
    return Sharding(example.device_mesh, placements(example)) if is_dtensor(example) else None  # type: ignore[union-attr]


def is_cut_further(operand: fx.Node, call: fx.Node) -> bool:
    """Whether ranks that hold the same operand compute different parts of the call's result."""
    before, after = sharding_of(operand), sharding_of(call)
    if before is None or after is None:
        return False
    return any(now and not then for then, now in zip(before.cut, after.cut, strict=False))
