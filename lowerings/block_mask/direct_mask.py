"""A block mask from the mask itself, evaluated by torch. It checks a compiled classifier, or stands in for one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from inductor_ext.ir.expr.interpret import evaluate
from inductor_ext.ir.expr.simplify import FALSE
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.block_mask.layout import EMPTY, FILLED, FULL, PARTIAL, parts_of, records
from inductor_ext.lowerings.sizes import ceil_div

CHUNK_BLOCKS = 128  # evaluated at once
# A check takes all the blocks of 32,768 x 32,768 positions, and a sample of this many from a larger mask.
CHECKED_BLOCKS = 2**16


def _lists(states: Tensor, length: int) -> Tensor:
    """The list of each line of states that runs along `length` positions, with zeros past its live blocks."""
    blocks = torch.arange(states.shape[-1], device=states.device)
    states = states.clamp(min=EMPTY)
    # Loops over full blocks check no bounds.
    states = torch.where((blocks + 1) * BLOCK > length, states.clamp(max=PARTIAL), states)
    partial, live = ((states == PARTIAL).sum(-1, keepdim=True), (states != EMPTY).sum(-1, keepdim=True))
    order = torch.where(states == EMPTY, FULL + 1, states).sort(dim=-1, stable=True).indices
    return torch.cat([partial, live, torch.where(blocks < live, order, 0), torch.zeros_like(live)], -1).int()


def _lists_agree(found: Tensor, states: Tensor, length: int) -> Tensor:
    wanted = _lists(states, length)
    is_read = torch.arange(wanted.shape[-1], device=wanted.device) <= wanted[..., 1:2] + 2
    return ((found == wanted) | ~is_read).all()


@dataclass(frozen=True)
class DirectMask:
    mask: Mask
    tensors: Sequence[Tensor]  # in the order of `mask.slots`
    params: Sequence[int]
    batch: Sequence[int]
    seqlen_q: int
    seqlen_k: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """Records, row blocks and key blocks."""
        return records(self.mask, self.batch), ceil_div(self.seqlen_q, BLOCK), ceil_div(self.seqlen_k, BLOCK)

    def _evaluated(self, numbers: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For chunks of the numbered blocks: their numbers, their key positions, `masked`, `clear` and `filled`."""
        _, rows, columns = self.shape
        device, lanes = numbers.device, torch.arange(BLOCK, device=numbers.device)
        for chunk in numbers.split(CHUNK_BLOCKS):
            number = chunk[:, None, None]
            i, j = number // columns % rows * BLOCK + lanes[: self.seqlen_q, None], number % columns * BLOCK + lanes
            # Positions past the end repeat the last one, which changes no block's state.
            names: dict[str, Tensor | int] = {"i": i.clamp(max=self.seqlen_q - 1), "j": j.clamp(max=self.seqlen_k - 1)}
            names.update({f"p{n}": int(value) for n, value in enumerate(self.params)})
            record = number // (rows * columns)
            for axis in reversed(self.mask.axes):
                names[f"b{axis}"], record = record % self.batch[axis], record // self.batch[axis]
            values = (
                evaluate(expr, names, self.tensors, device).expand(len(chunk), i.shape[1], BLOCK)
                for expr in (self.mask.masked, self.mask.clear, self.mask.filled or FALSE)
            )
            yield chunk, j, *values

    def fill(self, block_mask: Tensor) -> None:
        """Does not wait for the device."""
        parts = parts_of(block_mask, self.mask, self.seqlen_q, self.seqlen_k)
        states = parts.states.new_empty(parts.states.numel())
        for chunk, j, masked, clear, filled in self._evaluated(torch.arange(len(states), device=block_mask.device)):
            live_state = torch.where(clear.flatten(1).all(1), FULL, PARTIAL)
            empty_state = torch.where(filled.flatten(1).all(1), FILLED, EMPTY)
            states[chunk] = torch.where(masked.flatten(1).all(1), empty_state, live_state).int()
            if self.mask.has_bits:
                parts.bits[chunk, : clear.shape[1]] = _words(clear, j)
        parts.states.copy_(states.view(self.shape))
        parts.row_lists.copy_(_lists(parts.states, self.seqlen_k))
        parts.column_lists.copy_(_lists(parts.states.mT, self.seqlen_q))

    def agrees_with(self, block_mask: Tensor) -> bool:
        """Whether kernels may go by that one. One that calls an empty block live is only slower."""
        parts, device = parts_of(block_mask, self.mask, self.seqlen_q, self.seqlen_k), block_mask.device
        states = parts.states.flatten()
        holds = ((states == FILLED) | ((states >= EMPTY) & (states <= FULL))).all()
        holds &= _lists_agree(parts.row_lists, parts.states, self.seqlen_k)
        holds &= _lists_agree(parts.column_lists, parts.states.mT, self.seqlen_q)
        if len(states) <= CHECKED_BLOCKS:
            numbers = torch.arange(len(states), device=device)
        else:
            numbers = torch.randint(len(states), (CHECKED_BLOCKS,), generator=torch.Generator(), device="cpu").to(
                device
            )
        for chunk, j, masked, clear, filled in self._evaluated(numbers):
            state = states[chunk, None, None]
            holds &= ((masked | (state > EMPTY)) & (clear | (state != FULL)) & (filled | (state != FILLED))).all()
            if self.mask.has_bits:
                rows = (chunk[:, None, None] // self.shape[2] % self.shape[1]) * BLOCK
                rows = rows + torch.arange(clear.shape[1], device=device)[:, None]
                differing = (parts.bits[chunk, : clear.shape[1]] ^ _words(clear, j)) & _words(j < self.seqlen_k, j)
                holds &= ((differing == 0) | (state <= EMPTY) | (rows >= self.seqlen_q)).all()
        return bool(holds)


def _words(bits: Tensor, keys: Tensor) -> Tensor:
    """Each row of 128 bits as four words."""
    return (bits.long() << keys % 32).unflatten(-1, (-1, 32)).sum(-1).int()
