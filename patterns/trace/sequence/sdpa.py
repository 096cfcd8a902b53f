"""SDPA on DTensors, as a call on this rank's part of them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from inductor_ext.compat import collectives
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.decompositions import sdpa
from inductor_ext.patterns.trace.sequence.moves import Mover, Rehearsal

_TENSORS = ("query", "key", "value", "attn_mask")
_PARAMETERS = (*_TENSORS, "dropout_p", "is_causal")


def sdpa_on_shards(mover: Mover, *args: Any, **kwargs: Any) -> Any:
    """The result is placed as the site computes it."""
    recorder, call = mover.recorder, mover.recorder.origin
    given, sources = (dict(zip(_PARAMETERS, a)) | dict(k) for a, k in ((args, kwargs), (call.args, call.kwargs)))
    tensors = {name: given[name] for name in _TENSORS if given.get(name) is not None}
    axes = {axis for name in _TENSORS[:3] for axis in dtensor.row_axes(given[name])}
    result = _result(call.meta["example_value"], tensors)
    rows = [axis for axis in dtensor.row_axes(result) if axis in axes]
    for placement in (each for axis, each in enumerate(result.placements) if axis not in rows):
        if not placement.is_replicate() and dtensor.shard_dim(placement) not in range(result.dim() - 2):
            raise Decline(f"its result is a DTensor placed as {placement!r}", advice=dtensor.ADVICE)
    dtensor.require_even(result.shape, result.device_mesh, result.placements)
    is_ring = bool(rows) and _runs_as_ring(given)
    if is_ring and "attn_mask" in tensors:
        reason = "torch's ring attention gives its mask to every shard of the keys"
        raise Decline(reason, advice="gather the keys and values, and write the attention out")
    shards = {}
    for name, tensor in tensors.items():
        wanted = dtensor.placements_for_attention(tensor, result, has_rows=name in ("query", "attn_mask"))
        whole = mover.gathered(sources[name], [axis for axis in axes if wanted[axis].is_replicate()])
        tensor = mover.moved(whole, wanted, axes)
        with recorder:
            shards[name] = dtensor.shard_of(tensor, result.device_mesh, wanted)
    with recorder:
        positions = None
        if rows and given.get("is_causal"):
            positions = _positions(shards["query"], shards["key"], result, rows, is_ring)
        shard = sdpa(recorder, **given | shards, example=dtensor.local(result), positions=positions)
    return dtensor.placed_like(result, shard)


def _result(example: Any, tensors: dict[str, Any]) -> Any:
    """An empty DTensor. Where DTensor trades a sharded sequence for heads or batch, so does the site."""
    mesh, placed = example.device_mesh, list(example.placements)
    for axis in dtensor.row_axes(tensors["query"]):
        dim = dtensor.shard_dim(placed[axis])
        if dim is None or dim >= example.dim() - 2 or not _divides(mesh.size(axis), tensors, dim - example.dim()):
            placed[axis] = tensors["query"].placements[axis]
    return dtensor.placed_as(example, placed, dtensor.empty_shard(example, placed))


def _divides(parts: int, tensors: dict[str, Any], dim: int) -> bool:
    return all(each.dim() < -dim or each.shape[dim] == 1 or each.shape[dim] % parts == 0 for each in tensors.values())


def _runs_as_ring(given: dict[str, Any]) -> bool:
    if not (ring := collectives.ring_operators()):
        return False
    with Rehearsal() as rehearsal:
        torch.ops.aten.scaled_dot_product_attention(**given)
    return bool(ring & rehearsal.operators)


def _positions(query: Tensor, key: Tensor, result: Any, axes: list[int], is_ring: bool) -> tuple[Tensor, Tensor]:
    """Those of this rank's queries and of the gathered keys, in the whole sequence."""
    mesh, length, rank = result.device_mesh, query.shape[-2], 0
    for axis in axes:
        rank = rank * mesh.size(axis) + mesh.get_local_rank(axis)
    rows = torch.arange(rank * length, (rank + 1) * length, device=query.device)
    columns = torch.arange(key.shape[-2], device=query.device)
    if not (is_ring and collectives.ring_is_balanced()):
        return rows, columns
    ranks = math.prod(map(mesh.size, axes))
    return balanced_positions(rows, length, ranks), balanced_positions(columns, length, ranks)


def balanced_positions(places: Any, length: Any, ranks: int) -> Any:
    """From places among the joined shards of this length, to positions in the sequence. Takes tensors or proxies."""
    half, owner, offset = length // 2, places // length, places % length
    return offset + torch.where(offset < half, owner * half, (ranks - 1) * length - owner * half)
