"""For attention on plain tensors whose sequence is sharded, as under torch's `context_parallel`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from inductor_ext.compat import collectives

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["gather_sequence"]


def gather_sequence(shard: Tensor, mesh: DeviceMesh | None, dim: int) -> Tensor:
    """All ranks' keys, values or positions, joined along `dim` in the order of the ranks. Without a mesh, `shard`.

    The shards must have one shape. Each gets the sum of all ranks' gradients. A graph with a fused site saves only the
    shard, and gathers again in the backward.
    """
    if mesh is None:
        return shard
    if mesh.ndim != 1:
        raise ValueError(f'gather_sequence needs a mesh of 1 dimension, such as mesh["cp"], but this has {mesh.ndim}')
    if hasattr(shard, "device_mesh"):
        raise TypeError("gather_sequence takes plain tensors. Attention on DTensors is gathered without it")
    whole: Tensor = collectives.all_gather(shard, dim, mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name)
    return whole
