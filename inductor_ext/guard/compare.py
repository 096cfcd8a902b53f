"""Lines up a kernel's outputs and gradients with the references, on one sample."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inductor_ext.guard import positions, sample
from inductor_ext.guard.policy import Comparison
from inductor_ext.guard.positions import Position
from inductor_ext.guard.reference import Reference
from inductor_ext.guard.replay import Original, isolated
from inductor_ext.guard.sample import Sample
from inductor_ext.ir.attention import Attention

Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A loss scale that overflows is brought down by this much at a time.
_RELIEF = 2.0**-6
# The error of `dP - delta` in float32, in units of dP.
_CANCELLATION = 16 * torch.finfo(torch.float32).eps


def _precision(attention: Attention, dtype: torch.dtype) -> torch.dtype:
    types = [attention.query.dtype, attention.value.dtype, dtype, *[torch.float16] * attention.tf32]
    return max(types, key=lambda each: torch.finfo(each).eps)


def _row_peaks(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf, dim=-1)


def _draw(
    attention: Attention, original: Original, signals: list[Tensor], row_max: Tensor | None, chance: random.Random
) -> Sample:
    if row_max is not None:
        signals += [row_max, -row_max]  # the largest logits, and rows that are wholly masked
    signals.append(_row_peaks(original.geometry.views(original.leaves)[0]))
    return sample.draw(original.geometry, max(attention.key.width, attention.value.width), signals, chance)


def _places(original: Original, drawn: Sample, count: int) -> list[Position]:
    return [drawn.in_output(original.geometry)] + [drawn.in_statistics(original.geometry) for _ in range(count - 1)]


def _kept(original: Original, drawn: Sample) -> Tensor | None:
    return original.kept(drawn.positions, drawn.rows) if original.dropout else None


def outputs(
    attention: Attention, original: Original, fused: Sequence[Tensor], row_max: Tensor | None, chance: random.Random
) -> list[Comparison]:
    with isolated(fused[0].device):
        drawn = _draw(attention, original, [_row_peaks(original.geometry.out(fused[0]))], row_max, chance)
        kept, places = _kept(original, drawn), _places(original, drawn, len(fused))
        eager, truth = (
            [reference.at(ref, place).double() for ref, place in zip(original.program.outputs, places, strict=True)]
            for reference in (Reference(original, kept, exact) for exact in (False, True))
        )
        found = []
        for name, tensor, place, *others in zip(
            ("output", "lse", "row_max"), fused, places, eager, truth, strict=False
        ):
            values = torch.broadcast_tensors(tensor[place].double(), *others)
            # Statistics are in float32 whatever the operands are, but may lie near zero by cancellation.
            precision = _precision(attention, tensor.dtype) if name == "output" or attention.tf32 else torch.float32
            terms = None if name == "output" else torch.ones_like(values[0])
            found.append(Comparison(name, values[0], values[1], values[2], precision, tensor.dtype, terms))
        return found


class _Gradients:
    """The references' gradients for the sampled rows, as sums over the leaves' elements that those rows read."""

    def __init__(
        self, original: Original, drawn: Sample, wanted: Sequence[int], places: list[Position], cotangents: list[Tensor]
    ) -> None:
        self.original = original
        kept = _kept(original, drawn)
        with torch.enable_grad():
            reference = Reference(original, kept, False, frozenset(wanted))
            self.reads = [
                (read.leaf, read.position, read.values.shape) for read in self._run(reference, places, cotangents)
            ]
            self.eager = self._grads
            reference = Reference(original, kept, True, frozenset(wanted))
            self._run(reference, places, cotangents)
            self.truth, self.noise = self._grads, self._noise(reference)

    def _run(self, reference: Reference, places: list[Position], cotangents: list[Tensor]) -> list:  # type: ignore[type-arg]
        results = [reference.at(ref, place) for ref, place in zip(self.original.program.outputs, places, strict=False)]
        loss = sum((result * grad.to(result.dtype)).sum() for result, grad in zip(results, cotangents, strict=True))
        assert isinstance(loss, Tensor) and reference.weights is not None
        inputs = [read.values for read in reference.reads] + [reference.weights] * reference.weights.requires_grad
        grads = torch.autograd.grad(loss, inputs, retain_graph=reference.exact, materialize_grads=True)
        self._grads, self._weight_grad = list(grads[: len(reference.reads)]), grads[-1]
        return reference.reads

    def _noise(self, reference: Reference) -> list[Tensor]:
        """What becomes of errors in the scores' gradient, which is a difference of two larger numbers."""
        values, logits, weights = [read.values for read in reference.reads], reference.logits[0], reference.weights
        assert weights is not None
        if not logits.requires_grad:
            return [torch.zeros_like(each) for each in values]
        error = (weights * self._weight_grad).detach().nan_to_num(0, 0, 0) * _CANCELLATION
        error = torch.nn.functional.pad(error, (0, max(0, logits.shape[2] - error.shape[2])))
        return list(torch.autograd.grad(logits, values, error.sum_to_size(logits.shape), materialize_grads=True))

    def of(self, leaf: int) -> tuple[Tensor, list[Tensor]]:
        """Row-major offsets into the leaf, and there: eager, the truth, the size of its terms, and noise."""
        own = [number for number, read in enumerate(self.reads) if read[0] == leaf]
        tensor = self.original.leaves[leaf]
        zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=tensor.device)
        # Uses of one element are summed by broadcasting first, which leaves little to sort.
        flats = [positions.ravel(self.reads[n][1], tensor.shape, zero) for n in own]
        offsets, inverse = torch.cat([flat.flatten() for flat in flats] or [zero.flatten()]).unique(return_inverse=True)

        def total(grads: list[Tensor], power: int = 1) -> Tensor:
            parts = [_reduced(grads[n].double() ** power, flat.shape) for n, flat in zip(own, flats, strict=True)]
            sums = torch.zeros(offsets.shape, dtype=torch.float64, device=tensor.device)
            return sums.index_add_(0, inverse, torch.cat(parts)) if parts else sums

        eager = total(self.eager).to(tensor.dtype).double()
        return offsets, [eager, total(self.truth), total(self.truth, 2).sqrt(), total(self.noise, 2).sqrt()]


def _reduced(grad: Tensor, shape: torch.Size) -> Tensor:
    return grad.sum_to_size(shape).flatten()


def gradients(
    attention: Attention,
    original: Original,
    names: dict[int, str],
    grads: Sequence[Tensor],
    fused: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
    chance: random.Random,
) -> list[Comparison] | None:
    """None if this call can show nothing, since its incoming gradient is zero or has overflowed.

    A key's gradient sums over all rows. So the kernel runs again with the incoming gradient zeroed outside the
    sample, and then all that it returns has a reference.
    """
    with isolated(grads[0].device, grad=True), torch.no_grad():
        geometry = original.geometry
        incoming = _row_peaks(geometry.out(grads[0]))
        if not all(grad.isfinite().all() for grad in grads) or not any(grad.any() for grad in grads):
            return None
        results = _row_peaks(saved[0])
        spoiled = not bool(results.isfinite().all())  # NaNs of the forward, which its own check compares
        drawn = _draw(attention, original, [results, incoming], saved[1], chance)
        places = _places(original, drawn, len(grads))
        for relief in (1.0, _RELIEF, _RELIEF**2):
            cotangents = [grad[place] * relief for grad, place in zip(grads, places, strict=True)]
            expected = _Gradients(original, drawn, list(names), places, cotangents)
            sums = [expected.of(leaf) for leaf in names]
            if not any(bool((~eager.isfinite() & truth.isfinite()).any()) for _, (eager, truth, *_) in sums):
                break
        del expected
        probes = backward(
            [torch.zeros_like(g).index_put_(p, c) for g, p, c in zip(grads, places, cotangents, strict=True)]
        )
        found = [
            _line_up(attention, name, probe, *each, spoiled)
            for name, probe, each in zip(names.values(), probes, sums, strict=True)
        ]
        del probes
        if not spoiled and not all(grad.isfinite().all() for grad in fused):
            # An overflow goes away with a smaller incoming gradient. A fault does not.
            smaller = backward([grad * _RELIEF**2 for grad in grads])
            found = [
                each if again.isfinite().all() else replace(each, fused=torch.full_like(each.fused, math.nan))
                for each, again in zip(found, smaller, strict=True)
            ]
        return found


def _line_up(
    attention: Attention, name: str, probe: Tensor, offsets: Tensor, sums: list[Tensor], spoiled: bool
) -> Comparison:
    place = tuple(positions.unravel(offsets, probe.shape))
    values = probe[place].double().flatten()
    # Every other element must be zero: the largest of them is compared too.
    rest = probe.index_put_(place, probe.new_zeros(())) if place else probe.zero_()
    stray = torch.linalg.vector_norm(rest.nan_to_num_(0, 0, 0) if spoiled else rest, math.inf).double()
    values = torch.cat([values, stray.view(1)])
    eager, truth, terms, noise = (torch.nn.functional.pad(each, (0, 1)) for each in sums)
    if spoiled:
        values = torch.where(values.isfinite() | ~eager.isfinite(), values, truth)
    return Comparison(name, values, eager, truth, _precision(attention, probe.dtype), probe.dtype, terms, noise)
