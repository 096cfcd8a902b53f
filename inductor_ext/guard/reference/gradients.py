"""The references' gradients, for an incoming gradient that is zero outside a sample of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.indexing import Position
from inductor_ext.guard.reference.replay import Tapes
from inductor_ext.guard.reference.sampled import Reference, surveyed

# The error of `dP - delta` in float32, in units of dP.
_CANCELLATION = 16 * torch.finfo(torch.float32).eps

# The number of an input, row-major offsets into it, and for those elements eager's gradient, the truth and the noise.
_ReadGradients = tuple[Any, ...]


def _differentiate(
    reference: Reference, places: list[Position], cotangents: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The output; and the gradient of each read, then that of the weights if they have one."""
    outputs = reference.original.graph.outputs
    results = [reference.at(ref, place) for ref, place in zip(outputs, places, strict=False)]
    pairs = zip(results, cotangents, strict=True)
    live = [torch.broadcast_tensors(result, grad.to(result.dtype)) for result, grad in pairs if result.requires_grad]
    assert reference.weights is not None
    inputs = [read.values for read in reference.reads]
    if reference.weights.requires_grad:
        inputs.append(reference.weights)
    reference.forget()
    roots, incoming = zip(*live, strict=True)
    grads = torch.autograd.grad(roots, inputs, incoming, retain_graph=reference.is_float64, materialize_grads=True)
    return results[0].detach(), list(grads)


def _noise(reference: Reference, weight_grad: Tensor) -> list[Tensor]:
    """What becomes of errors in the scores' gradient, which is a difference of two larger numbers."""
    values, logits, weights = [read.values for read in reference.reads], reference.logits[0], reference.weights
    assert weights is not None
    if not logits.requires_grad:
        return [torch.zeros_like(each) for each in values]
    error = (weights * weight_grad).detach().nan_to_num_(0, 0, 0).mul_(_CANCELLATION)
    if logits.shape[2] > error.shape[2]:  # a sink's column
        error = torch.nn.functional.pad(error, (0, logits.shape[2] - error.shape[2]))
    return list(torch.autograd.grad(logits, values, error.sum_to_size(logits.shape), materialize_grads=True))


def _by_read(
    original: Original,
    keep_mask: Tensor | None,
    wanted: Sequence[int],
    places: list[Position],
    cotangents: list[Tensor],
    cleaned: bool,
) -> tuple[list[_ReadGradients], Tensor]:
    """And a survey of the truth. Both runs read the same elements in one order."""
    with torch.enable_grad():
        rounded = Reference(original, keep_mask, frozenset(wanted), cleaned)
        wide = rounded.in_float64()
        out, eager = _differentiate(rounded, places, cotangents)
        del rounded
        _, truth = _differentiate(wide, places, cotangents)
        noise = _noise(wide, truth[-1])
    reads = [
        (read.input, indexing.ravel(read.position, original.inputs[read.input].shape, wide.zero), *grads)
        for read, *grads in zip(wide.reads, eager, truth, noise, strict=False)
    ]
    return reads, wide.survey([out, *truth[: len(reads)]])


class Gradients:
    """Eager's and the float64 gradients."""

    def __init__(
        self,
        tapes: Tapes,
        original: Original,
        keep_mask: Tensor | None,
        wanted: Sequence[int],
        places: list[Position],
        cotangents: list[Tensor],
        cleaned: bool = False,
    ) -> None:
        self.original = original
        self._reads, survey = tapes.run(_by_read, original, keep_mask, wanted, places, cotangents, cleaned)
        is_finite, self.logit = surveyed(survey)
        self.spoiled = not is_finite  # the model's own operations give NaNs, even in float64 where nothing overflows

    def eager_overflows(self) -> bool:
        """Whether a float16 gradient of eager's is infinite where the truth is not."""
        has_fp16 = any(node.dtype == torch.float16 for node in self.original.graph.nodes)
        tables = (self.of(number)[1] for number in {read[0] for read in self._reads if has_fp16})
        return any(bool((~table[1].isfinite() & table[2].isfinite()).any()) for table in tables)

    def of(self, site_input: int) -> tuple[Tensor, Tensor]:
        """The row-major offsets of an input's elements that the sample reads, and a `Comparison`'s table for them.

        The table has a spare last column. That and its first row are zero.
        """
        tensor, own = self.original.inputs[site_input], [read for read in self._reads if read[0] == site_input]
        flats = [read[1] for read in own] or [tensor.new_zeros(1, dtype=torch.int64)]
        offsets, inverse = torch.cat([flat.flatten() for flat in flats]).unique(return_inverse=True)
        table = torch.zeros(5, len(offsets) + 1, dtype=torch.float64, device=tensor.device)
        places = inverse.split([flat.numel() for flat in flats])
        for (_, flat, eager, truth, noise), columns in zip(own, places, strict=False):
            parts = torch.stack([eager, truth, truth, noise])
            parts[2:].square_()
            # Uses of one element are summed by broadcasting first, which leaves little to scatter.
            table[1:].index_add_(1, columns, parts.sum_to_size(4, *flat.shape).flatten(1))
            del parts
        table[3:].sqrt_()
        _, eager, truth, terms, _ = table.unbind()
        eager.copy_(eager.to(tensor.dtype))
        torch.maximum(terms, truth.abs(), out=terms)
        return offsets, table
