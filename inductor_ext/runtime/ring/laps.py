"""A lap shows a rank each shard that it wants: first its own, then those of the ranks before it.

A shard is the keys and values of one rank, as tensors whose first dimension is the sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from inductor_ext.compat import collectives
from inductor_ext.ir.spec import Ring
from inductor_ext.runtime.guarding.bad_batch import is_finite

# From a shard's owner and its tensors, to a gradient for each of the lap's `with_gradient`.
Visit = Callable[[int, Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Lap:
    ring: Ring
    wanted: Sequence[bool]  # by owner
    hides_no_nan: bool = False  # whether all shards are wanted if any is not finite
    with_gradient: Sequence[int] = ()  # among a shard's tensors

    def in_place(self, wholes: Sequence[Tensor], visit: Visit) -> list[Tensor]:
        """Over gathered tensors, with no communication. Returns this rank's terms of their gradients."""
        ring, wants_all = self.ring, self._is_spoilt(wholes)
        totals = [wholes[number].new_zeros(wholes[number].shape) for number in self.with_gradient]
        for owner in ((ring.rank - hop) % ring.size for hop in range(ring.size)):
            if wants_all or self.wanted[owner]:
                grads = visit(owner, [each.chunk(ring.size)[owner] for each in wholes])
                for total, grad in zip(totals, grads, strict=True):
                    total.chunk(ring.size)[owner].copy_(grad)
        return totals

    def between_ranks(self, own: Sequence[Tensor], visit: Visit) -> list[Tensor]:
        """All ranks must call this. Returns the gradients of `own` from all of them, in float32.

        At hop `s`, each shard goes from its owner to the rank `s` after it, and its gradient comes back. The next
        shard and the last gradient travel while a rank works.
        """
        rank, size, group = self.ring.rank, self.ring.size, self.ring.group
        told = collectives.all_gather_numbers([*self.wanted, self._is_spoilt(own)], own[0].device, size, group)
        is_spoilt = any(row[-1] for row in told)
        wants = [[bool(each or is_spoilt) for each in row[:-1]] for row in told]  # by reader, then by owner
        hops = [hop for hop in range(1, size) if any(row[reader - hop] for reader, row in enumerate(wants))]

        def peers(hop: int) -> tuple[int | None, int | None]:
            """The reader of this rank's shard, and the owner of the one that it reads."""
            reader, owner = (rank + hop) % size, (rank - hop) % size
            return reader if wants[reader][rank] else None, owner if wants[rank][owner] else None

        def fetch(hop: int) -> list[Tensor]:
            return [collectives.start_sending(each, *peers(hop), size, group) for each in own]

        arriving = fetch(hops[0]) if hops else []
        totals = [grad.float() for grad in visit(rank, own)] if wants[rank][rank] else []
        returning: list[Tensor] = []
        for hop, following in zip(hops, [*hops[1:], None], strict=False):
            shard, (reader, owner) = list(map(collectives.wait, arriving)), peers(hop)
            arriving = fetch(following) if following else []
            grads = [own[number] for number in self.with_gradient] if owner is None else visit(owner, shard)
            _add(totals, returning)
            returning = [collectives.start_sending(each, owner, reader, size, group) for each in grads]
            del shard, grads
        _add(totals, returning)
        return totals

    def _is_spoilt(self, tensors: Sequence[Tensor]) -> bool:
        return self.hides_no_nan and not all(map(is_finite, tensors))


def _add(totals: Sequence[Tensor], returning: Sequence[Tensor]) -> None:
    for total, grad in zip(totals, map(collectives.wait, returning), strict=False):
        if len(grad):
            total.add_(grad)
