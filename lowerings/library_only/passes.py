"""A site's forward and backward: the library first, and then the careful path for what it cannot do as eager does.

The library gives zeros for a row at -inf, loses the sum of a row at `finfo.min`, and has its own ways with NaNs. Such
rows show in its results. Looking at those waits for the device, so a CUDA graph gets the careful path for all rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.ir import batch_axis
from inductor_ext.ir.expr.simplify import ZERO
from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.lowerings.analysis.score import HIGHEST_PRECISE_MAX, LOWEST_MAX, ScoreAnalysis
from inductor_ext.lowerings.library_only import careful
from inductor_ext.lowerings.library_only.bias import Additive
from inductor_ext.lowerings.library_only.libraries import Library
from inductor_ext.lowerings.library_only.region import Region


@dataclass(frozen=True)
class Recipe:
    """How one call is put to the library."""

    analysis: ScoreAnalysis
    library: Library
    score: Additive
    causal: bool  # by the library's own switch, which the bias then leaves out
    dtype: torch.dtype
    width: int  # to which heads are padded with zeros

    def __str__(self) -> str:
        mask = "causal" if self.causal else "no bias" if self.score.bias == ZERO else "with a bias"
        return f"{self.library.name} in {self.dtype}, {mask}"

    def pieces(self, whole: Region) -> Iterator[tuple[Region, Tensor | None]]:
        """Parts of the call, each with its bias. Eager need not have built the sum of its masks for every head."""
        bias, (*batch, queries, keys) = self.score.bias, whole.shape
        matrix = (queries if QUERY in bias.symbols else 1) * (keys if KEY in bias.symbols else 1)
        # The CPU's backward gives each thread whole heads.
        room = max(self.library.bias_elements // matrix, torch.get_num_threads() if whole.device.type == "cpu" else 1)
        for region in whole.split([axis for axis in range(len(batch)) if batch_axis(axis) in bias.symbols], room):
            yield region, None if bias == ZERO else region.evaluate(bias)

    def as_heads(self, tensor: Tensor, batch: Sequence[int]) -> Tensor:
        tensor = tensor.to(self.dtype)
        if tensor.shape[-1] != self.width:
            tensor = F.pad(tensor, (0, self.width - tensor.shape[-1]))
        return _as_heads(tensor if tensor.stride(-1) == 1 else tensor.contiguous(), batch)


def _as_heads(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    return tensor.expand(*batch, -1, -1).reshape(math.prod(batch[:1]), math.prod(batch[1:]), *tensor.shape[-2:])


def _bias_as_heads(bias: Tensor | None, batch: Sequence[int]) -> Tensor | None:
    if bias is None:
        return None
    own = bias.shape[:-2]
    return _as_heads(bias, (*own[:1], *batch[1:]) if math.prod(own[1:]) > 1 else own)


def _are_finite(*tensors: Tensor) -> bool:
    return math.isfinite(sum(tensor.sum(dtype=torch.float32) for tensor in tensors))


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _library_forward(recipe: Recipe, whole: Region, operands: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    for region, bias in recipe.pieces(whole):
        own_out, own_lse = region.of(out), region.of(lse)
        batch = own_out.shape[:-2]
        heads = [recipe.as_heads(region.of(each), batch) for each in operands]
        found, sums = recipe.library.forward(*heads, _bias_as_heads(bias, batch), recipe.causal, recipe.score.scale)
        own_out.copy_(found[..., : out.shape[-1]].reshape(own_out.shape))
        own_lse.copy_(sums.reshape(own_lse.shape))


def _hard_rows(lse: Tensor) -> Tensor:
    """Those that are hard in any head. For a row that sees no key, some libraries give exactly 0."""
    hard = ~((lse > LOWEST_MAX) & (lse < HIGHEST_PRECISE_MAX) & (lse != 0))
    heads = tuple(range(1, lse.dim() - 1))
    return hard.any(heads, keepdim=True) if heads else hard


def library_forward(
    operands: Sequence[Tensor],
    aux: Sequence[Tensor],
    out: Tensor,
    saved: Sequence[Tensor],
    params: Sequence[int],
    recipe: Recipe,
) -> None:
    """`saved`, if any, gets the output, the log-sum-exp in place of the maximum, and a sum of 1, or 0 in hard rows."""
    whole = Region((*out.shape[:-1], operands[1].shape[-2]), aux, params, out.device)
    result, lse = saved[:2] if saved else (out, out.new_empty(out.shape[:-1], dtype=torch.float32))
    hard = None  # all rows
    if 0 in whole.shape or _is_capturing(out):
        result.zero_(), lse.zero_()
    else:
        _library_forward(recipe, whole, operands, result, lse)
        # A key that a causal kernel skips may still be a NaN to eager.
        if _are_finite(result) and (not recipe.causal or _are_finite(operands[1])):
            hard = _hard_rows(lse)
    if 0 not in whole.shape and (hard is None or hard.any()):
        with torch.autocast(out.device.type, enabled=False):
            careful.forward(recipe.analysis, whole, hard, operands, result)
    if saved:
        out.copy_(result)
        saved[2].zero_() if hard is None else saved[2].copy_(~hard)


def _zero_total(gradient: Tensor | None, operand: Tensor) -> Tensor:
    """Where an operand's gradient is added up in float32."""
    if gradient is not None and gradient.dtype == torch.float32:
        return gradient.zero_()
    return torch.zeros_like(operand, dtype=torch.float32)


def _library_backward(
    recipe: Recipe,
    whole: Region,
    operands: Sequence[Tensor],
    incoming: Tensor,
    out: Tensor,
    lse: Tensor,
    totals: Sequence[Tensor],
) -> None:
    for region, bias in recipe.pieces(whole):
        batch = region.of(out).shape[:-2]
        *heads, result = (recipe.as_heads(region.of(each), batch) for each in (incoming, *operands, out))
        rest = _bias_as_heads(bias, batch), result, region.of(lse).reshape(result.shape[:-1])
        found = recipe.library.backward(*heads, *rest, recipe.causal, recipe.score.scale)
        for total, part in zip(map(region.of, totals), found, strict=True):
            total += part[..., : total.shape[-1]].reshape(*batch, *total.shape[-2:]).sum_to_size(total.shape)


def library_backward(
    operands: Sequence[Tensor],
    aux: Sequence[Tensor],
    incoming: Tensor,
    saved: Sequence[Tensor],
    params: Sequence[int],
    recipe: Recipe,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> None:
    whole, (out, lse, sums) = Region((*incoming.shape[:-1], operands[1].shape[-2]), aux, params, incoming.device), saved
    totals, hard = list(map(_zero_total, (dq, dk, dv), operands)), sums == 0
    count = sums.numel() if _is_capturing(out) else int(torch.count_nonzero(hard))
    if 0 not in whole.shape and count < sums.numel():
        if count:  # an infinite sum leaves the library no weights in these rows
            out, lse = out.masked_fill(hard[..., None], 0), lse.masked_fill(hard, math.inf)
        _library_backward(recipe, whole, operands, incoming, out, lse, totals)
        if not _are_finite(*totals):
            count, totals = sums.numel(), [total.zero_() for total in totals]
    if 0 not in whole.shape and count:
        with torch.autocast(out.device.type, enabled=False):
            careful.backward(recipe.analysis, whole, hard if count < sums.numel() else None, operands, incoming, totals)
    for target, total in zip((dq, dk, dv), totals, strict=True):
        if target is not None and target is not total:
            target.copy_(total)
