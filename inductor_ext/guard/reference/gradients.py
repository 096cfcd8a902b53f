"""The references' gradients, for an incoming gradient that is zero outside a sample of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.reference.indexing import Position
from inductor_ext.guard.reference.sampled import Reference

# The error of `dP - delta` in float32, in units of dP.
_CANCELLATION = 16 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Expected:
    """One input's reference gradients at the elements that the sample reads, then a zero. See `Comparison`."""

    offsets: Tensor  # row-major
    eager: Tensor
    truth: Tensor
    terms: Tensor
    noise: Tensor
    logit: float

    def taking(self, other: Expected, where: Tensor) -> Expected:
        """With the other's numbers at some places."""
        pairs = (
            (other.eager, self.eager),
            (other.truth, self.truth),
            (other.terms, self.terms),
            (other.noise, self.noise),
        )
        eager, truth, terms, noise = (torch.where(where, *pair) for pair in pairs)
        return Expected(self.offsets, eager, truth, terms, noise, self.logit)


def _differentiate(
    reference: Reference, places: list[Position], cotangents: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The output; and the gradient of each read, then that of the weights if they have one."""
    outputs = reference.original.graph.outputs
    results = [reference.at(ref, place) for ref, place in zip(outputs, places, strict=False)]
    loss = sum((result * grad.to(result.dtype)).sum() for result, grad in zip(results, cotangents, strict=True))
    assert isinstance(loss, Tensor) and reference.weights is not None
    inputs = [read.values for read in reference.reads]
    if reference.weights.requires_grad:
        inputs.append(reference.weights)
    reference.forget()
    grads = torch.autograd.grad(loss, inputs, retain_graph=reference.exact, materialize_grads=True)
    return results[0].detach(), list(grads)


def _noise(reference: Reference, weight_grad: Tensor) -> list[Tensor]:
    """What becomes of errors in the scores' gradient, which is a difference of two larger numbers."""
    values, logits, weights = [read.values for read in reference.reads], reference.logits[0], reference.weights
    assert weights is not None
    if not logits.requires_grad:
        return [torch.zeros_like(each) for each in values]
    error = (weights * weight_grad).detach().nan_to_num_(0, 0, 0).mul_(_CANCELLATION)
    error = torch.nn.functional.pad(error, (0, max(0, logits.shape[2] - error.shape[2])))  # a sink's column
    return list(torch.autograd.grad(logits, values, error.sum_to_size(logits.shape), materialize_grads=True))


class Gradients:
    """Eager's and the float64 gradients. Both runs read the same elements in one order, so they line up by read."""

    def __init__(
        self,
        original: Original,
        keep_mask: Tensor | None,
        wanted: Sequence[int],
        places: list[Position],
        cotangents: list[Tensor],
        cleaned: bool = False,
    ) -> None:
        self.original = original
        with torch.enable_grad():
            reference = partial(Reference, original, keep_mask, wanted=frozenset(wanted), cleaned=cleaned)
            out, eager = _differentiate(reference(exact=False), places, cotangents)
            exact = reference(exact=True)
            _, truth = _differentiate(exact, places, cotangents)
            self.noise = _noise(exact, truth[-1])
        # The model's own operations give NaNs, even in float64 where nothing overflows.
        self.spoiled = not all(bool(each.isfinite().all()) for each in (out, *truth[: len(exact.reads)]))
        self.logit = exact.largest_logit()
        self.reads = [(read.input, read.position) for read in exact.reads]
        self.eager, self.truth = eager[: len(self.reads)], truth[: len(self.reads)]

    def eager_overflows(self) -> bool:
        """Whether a float16 gradient of eager's is infinite where the truth is not."""
        has_fp16 = any(node.dtype == torch.float16 for node in self.original.graph.nodes)
        sums = map(self.of, {number for number, _ in self.reads} if has_fp16 else ())
        return any(bool((~each.eager.isfinite() & each.truth.isfinite()).any()) for each in sums)

    def of(self, site_input: int) -> Expected:
        own = [number for number, read in enumerate(self.reads) if read[0] == site_input]
        tensor = self.original.inputs[site_input]
        zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=tensor.device)
        flats = [indexing.ravel(self.reads[n][1], tensor.shape, zero) for n in own]
        offsets, inverse = torch.cat([flat.flatten() for flat in flats] or [zero.flatten()]).unique(return_inverse=True)

        def total(grads: list[Tensor], power: int = 1) -> Tensor:
            # Uses of one element are summed by broadcasting first, which leaves little to scatter.
            parts = [(grads[n].double() ** power).sum_to_size(flat.shape) for n, flat in zip(own, flats, strict=True)]
            sums = torch.zeros(len(offsets) + 1, dtype=torch.float64, device=tensor.device)
            return sums.index_add_(0, inverse, torch.cat([part.flatten() for part in parts])) if parts else sums

        eager = total(self.eager).to(tensor.dtype)
        terms, noise = total(self.truth, 2).sqrt_(), total(self.noise, 2).sqrt_()
        return Expected(offsets, eager, total(self.truth), terms, noise, self.logit)
