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
from inductor_ext.ir.expr.simplify import ONE, ZERO
from inductor_ext.ir.index import KEY, QUERY
from inductor_ext.lowerings.analysis.score import HIGHEST_PRECISE_MAX, LOWEST_MAX, ScoreAnalysis
from inductor_ext.lowerings.library_only import careful
from inductor_ext.lowerings.library_only.bias import Additive
from inductor_ext.lowerings.library_only.causal import rules_out_later_keys
from inductor_ext.lowerings.library_only.libraries import DeviceLibrary
from inductor_ext.lowerings.library_only.peaks import raise_by_sample, raise_by_search
from inductor_ext.lowerings.library_only.region import Region

_OUTSIZED = 64  # a key's norm, over the median of its head's


@dataclass(frozen=True)
class Recipe:
    """How one call is put to the library."""

    analysis: ScoreAnalysis
    library: DeviceLibrary
    score: Additive
    causal: bool  # by the library's own switch, which the bias then leaves out
    dtype: torch.dtype
    width: int  # to which heads are padded with zeros

    def __str__(self) -> str:
        mask = "causal" if self.causal else "no bias" if self.score.bias == ZERO else "with a bias"
        return f"{self.library.name} in {self.dtype}, {mask}"

    def scale(self, whole: Region) -> float:
        factor = self.score.factor
        return self.score.scale if factor == ONE else self.score.scale * float(whole.evaluate(factor))

    def pieces(self, whole: Region) -> Iterator[tuple[Region, Tensor | None]]:
        """Parts of the call, each with its bias. Eager need not have built the sum of its masks for every head."""
        bias, (*batch, queries, keys) = self.score.bias, whole.shape
        matrix = (queries if QUERY in bias.symbols else 1) * (keys if KEY in bias.symbols else 1)
        # The CPU's backward gives each thread whole heads.
        room = max(self.library.bias_elements // matrix, torch.get_num_threads() if whole.device.type == "cpu" else 1)
        for region in whole.split([axis for axis in range(len(batch)) if batch_axis(axis) in bias.symbols], room):
            yield region, None if bias == ZERO else _bias_as_heads(region.evaluate(bias), region.batch)

    def skips_later_keys(self, query: Tensor, key: Tensor, bias: Tensor | None, scale: float) -> bool:
        """The library's causal switch, for one of the `pieces`."""
        if bias is None or key.shape[-2] < self.library.skips_from:
            return self.causal
        return rules_out_later_keys(bias, query, key, scale)

    def as_heads(self, tensor: Tensor, region: Region) -> Tensor:
        """The region's part of a `[*batch, length, head size]`, as the library takes it."""
        tensor = region.of(tensor)
        if tensor.dtype != self.dtype:
            tensor = tensor.to(self.dtype)
        if tensor.shape[-1] != self.width:
            tensor = F.pad(tensor, (0, self.width - tensor.shape[-1]))
        return _as_heads(tensor if tensor.stride(-1) == 1 else tensor.contiguous(), region.batch)


def _as_heads(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if len(batch) == 2 and tensor.shape[:2] == batch:
        return tensor
    return tensor.expand(*batch, -1, -1).reshape(math.prod(batch[:1]), math.prod(batch[1:]), *tensor.shape[-2:])


def _bias_as_heads(bias: Tensor, batch: tuple[int, ...]) -> Tensor:
    own = bias.shape[:-2]
    return _as_heads(bias, (*own[:1], *batch[1:]) if math.prod(own[1:]) > 1 else own)


def _from_heads(tensor: Tensor, region: Region, width: int) -> Tensor:
    if tensor.shape[-1] != width:
        tensor = tensor[..., :width]
    return tensor if len(region.batch) == 2 else tensor.reshape(*region.batch, *tensor.shape[-2:])


def _are_finite(*tensors: Tensor) -> bool:
    return all(math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in tensors)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _library_forward(recipe: Recipe, whole: Region, operands: Sequence[Tensor], out: Tensor, lse: Tensor) -> bool:
    """Returns whether it met only finite numbers, and a scale that libraries take."""
    if not 0 < (scale := recipe.scale(whole)) < math.inf:
        return False
    for region, bias in recipe.pieces(whole):
        q, k, v = (recipe.as_heads(each, region) for each in operands)
        found, sums = recipe.library.forward(q, k, v, bias, recipe.skips_later_keys(q, k, bias, scale), scale)
        region.of(out).copy_(_from_heads(found, region, out.shape[-1]))
        region.of(lse).copy_(sums.reshape(*region.batch, -1))
    # A key that a causal kernel skips may still be a NaN to eager.
    return _are_finite(out, operands[1]) if recipe.causal else _are_finite(out)


def _hard_rows(lse: Tensor, least: float, most: float) -> Tensor | None:
    """Those that are hard in any head, if there are any. For a row that sees no key, some libraries give exactly 0."""
    if least >= LOWEST_MAX and most <= HIGHEST_PRECISE_MAX and (least > 0 or lse.all()):
        return None
    hard = (lse.clamp(LOWEST_MAX, HIGHEST_PRECISE_MAX) != lse) | (lse == 0)
    heads = tuple(range(1, lse.dim() - 1))
    return hard.any(heads, keepdim=True) if heads else hard


def library_forward(
    operands: Sequence[Tensor],
    aux: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    saved: Sequence[Tensor],
    params: Sequence[int],
    recipe: Recipe,
    peaks: Tensor | None = None,
) -> None:
    """`saved`, if any, gets the output, the log-sum-exp in place of the maximum, and a sum of 1, or 0 in hard rows."""
    whole = Region((*out.shape[:-1], operands[1].shape[-2]), aux, params, out.device)
    if 0 in whole.shape:
        for each in (out, *saved):
            each.zero_()
        return
    result = saved[0] if saved else out
    is_usable = not _is_capturing(out) and _library_forward(recipe, whole, operands, result, lse)
    hard = None
    if is_usable:
        least, most = map(float, lse.aminmax())
        hard = _hard_rows(lse, least, most)
        if peaks is not None:
            raise_by_sample(peaks, operands, lse, least, most)
    if not is_usable or hard is not None:
        careful.forward(recipe.analysis, whole, hard, operands, result)
    if not is_usable and peaks is not None and not _is_capturing(out):
        raise_by_search(peaks, operands, result)
    if saved:
        out.copy_(result)
        saved[2].copy_(saved[2].new_full((), is_usable) if hard is None else ~hard)


def _total(gradient: Tensor | None, operand: Tensor) -> Tensor:
    """Where an operand's gradient is added up in float32."""
    if gradient is not None and gradient.dtype == torch.float32:
        return gradient
    return torch.empty_like(operand, dtype=torch.float32)


def _zero(totals: Sequence[Tensor]) -> None:
    for total in totals:
        total.zero_()


def _library_backward(
    recipe: Recipe, whole: Region, given: Sequence[Tensor], lse: Tensor, totals: Sequence[Tensor]
) -> bool:
    """Fills `totals`, and returns whether they are finite. `given` are the incoming gradient, operands and output."""
    scale = recipe.scale(whole)
    for number, (region, bias) in enumerate(recipe.pieces(whole)):
        if region is not whole and number == 0:
            _zero(totals)
        do, q, k, v, out = (recipe.as_heads(each, region) for each in given)
        sums = region.of(lse).reshape(out.shape[:-1])
        found = recipe.library.backward(do, q, k, v, bias, out, sums, recipe.skips_later_keys(q, k, bias, scale), scale)
        for total, part in zip(map(region.of, totals), found, strict=True):
            enter = total.copy_ if region is whole else total.add_
            enter(_from_heads(part, region, total.shape[-1]).sum_to_size(total.shape))
    return _are_finite(*totals)


def _has_outsized_key(key: Tensor) -> bool:
    """Where one key takes a row's whole weight, `dP - delta` is 0 in eager, and a rounding error in the library.

    The query's gradient gets that error times the key. Keys of zeros, as in an empty cache, do not count.
    """
    norms = torch.linalg.vector_norm(key, dim=-1, dtype=torch.float32)
    least, most = map(float, norms.aminmax())
    if most <= _OUTSIZED * least:
        return False
    norms = norms.cpu()  # a card's median raises under `use_deterministic_algorithms`
    return bool((norms.amax(-1) > _OUTSIZED * norms.where(norms > 0, math.nan).nanmedian(-1).values).any())


def _fill_totals(
    recipe: Recipe,
    whole: Region,
    operands: Sequence[Tensor],
    incoming: Tensor,
    saved: Sequence[Tensor],
    totals: Sequence[Tensor],
) -> None:
    out, lse, sums = saved
    is_usable = not (_is_capturing(out) or _has_outsized_key(operands[1]))
    easy, hard = int(torch.count_nonzero(sums)) if is_usable else 0, None
    if 0 < easy < sums.numel():  # an infinite sum leaves the library no weights in the hard rows
        hard = sums == 0
        out, lse = out.masked_fill(hard[..., None], 0), lse.masked_fill(hard, math.inf)
    if not (easy and _library_backward(recipe, whole, (incoming, *operands, out), lse, totals)):
        easy, hard = 0, None
        _zero(totals)
    if easy < sums.numel():
        careful.backward(recipe.analysis, whole, hard, operands, incoming, totals)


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
    whole = Region((*incoming.shape[:-1], operands[1].shape[-2]), aux, params, incoming.device)
    totals = list(map(_total, (dq, dk, dv), operands))
    if 0 in whole.shape:
        _zero(totals)
    else:
        _fill_totals(recipe, whole, operands, incoming, saved, totals)
    for target, total in zip((dq, dk, dv), totals, strict=True):
        if target is not None and target is not total:
            target.copy_(total)
