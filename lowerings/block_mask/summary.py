"""A call's blocks as the tuner and the report see them. Reading a block mask waits for the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.key_range import KeyRange
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.block_mask.direct_mask import DirectMask
from inductor_ext.lowerings.block_mask.layout import EMPTY, FULL, PARTIAL, block_mask_size, parts_of
from inductor_ext.lowerings.call import Call, aux_name
from inductor_ext.lowerings.sizes import ceil_div


def band_states(low: int, high: int, seqlen_q: int, seqlen_k: int) -> Tensor:
    """`[1, row blocks, key blocks]`, for the band `low <= j - i <= high`."""
    i0, j0 = (torch.arange(0, length, BLOCK, device="cpu") for length in (seqlen_q, seqlen_k))
    least = j0 - (i0[:, None] + BLOCK).clamp(max=seqlen_q) + 1
    most = (j0 + BLOCK).clamp(max=seqlen_k) - 1 - i0[:, None]
    live = (most >= low) & (least <= high) & (low <= high)
    return (live.int() + ((least >= low) & (most <= high)).int())[None]


def _range_states(analysis: ScoreAnalysis, key_range: KeyRange, call: Call, tensors: Sequence[Tensor]) -> Tensor:
    aux = [call.views[aux_name(slot)].of(tensors) for slot in range(len(analysis.attention.aux))]
    rows = torch.arange(call.seqlen_q, device=call.device)
    names = positions(call.batch, rows, rows[:0], call.params)
    limits = (evaluate(limit, names, aux, call.device) for limit in (key_range.first, key_range.last))
    first, last = (
        each.reshape(-1, call.seqlen_q, 1).cpu() for each in torch.broadcast_tensors(*limits, names["i"])[:2]
    )
    j0 = torch.arange(0, call.seqlen_k, BLOCK, device="cpu")
    j1 = (j0 + BLOCK).clamp(max=call.seqlen_k) - 1
    live, full = (j1 >= first) & (j0 <= last) & (first <= last), (j0 >= first) & (j1 <= last)
    return live.any(1, keepdim=True).int() + full.all(1, keepdim=True).int()


def _made_by_torch(mask: Mask, call: Call, tensors: Sequence[Tensor]) -> Tensor:
    """The block mask that a tiny site does without."""
    sizes = call.batch, call.seqlen_q, call.seqlen_k
    block_mask = torch.empty(block_mask_size(mask, *sizes), dtype=torch.int32, device=call.device)
    DirectMask(mask, [call.views[aux_name(slot)].of(tensors) for slot in mask.slots], call.params, *sizes).fill(
        block_mask
    )
    return block_mask


def states_of(analysis: ScoreAnalysis, call: Call, tensors: Sequence[Tensor]) -> Tensor:
    """`[records, row blocks, key blocks]`, on the CPU."""
    lengths = call.seqlen_q, call.seqlen_k
    if analysis.key_range is not None:
        return _range_states(analysis, analysis.key_range, call, tensors)
    if analysis.mask is None:
        return band_states(*analysis.band_limits(call.params, *lengths), *lengths)
    if "BLOCK_MASK" in call.views:
        block_mask = call.views["BLOCK_MASK"].of(tensors)
    else:
        block_mask = _made_by_torch(analysis.mask, call, tensors)
    return parts_of(block_mask, analysis.mask, *lengths).states.cpu().clamp(min=EMPTY)


def density(states: Tensor) -> tuple[int, int]:
    """The fractions of live and of partial blocks, in quarters."""
    live, partial = int((states != EMPTY).sum()), int((states == PARTIAL).sum())
    return math.ceil(4 * live / states.numel()), math.ceil(4 * partial / max(live, 1))


def describe(states: Tensor, side: int = 64) -> tuple[dict[str, int], list[str]]:
    """Counts over all records, and a picture of the first."""
    kinds = {"empty": EMPTY, "partial": PARTIAL, "full": FULL}
    counts = {name: int((states == state).sum()) for name, state in kinds.items()}
    first, pool = states[:1].float(), [ceil_div(size, side) for size in states.shape[1:]]
    most, least = (sign * torch.max_pool2d(sign * first, pool, ceil_mode=True)[0] for sign in (1, -1))
    cells = torch.where(most == least, most, PARTIAL).int().tolist()
    return {**counts, "tile_rows": BLOCK, "tile_cols": BLOCK}, ["".join(".+#"[n] for n in row) for row in cells]
