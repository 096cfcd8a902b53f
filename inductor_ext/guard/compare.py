"""Lines up a kernel's outputs and gradients with the references, on one sample."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from inductor_ext.guard import positions, sample
from inductor_ext.guard.gradients import Expected, Gradients
from inductor_ext.guard.policy import Comparison
from inductor_ext.guard.positions import Position
from inductor_ext.guard.reference import Reference
from inductor_ext.guard.replay import Original, isolated
from inductor_ext.guard.sample import Sample
from inductor_ext.ir.attention import Attention
from inductor_ext.lowerings.kept import row_sizes

Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A loss scale that overflows is brought down by this much at a time.
_RELIEF = 2.0**-6


def _precision(attention: Attention, dtype: torch.dtype) -> torch.dtype:
    types = [attention.query.dtype, attention.value.dtype, dtype, *[torch.float16] * attention.tf32]
    return max(types, key=lambda each: torch.finfo(each).eps)


def _row_peaks(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf, dim=-1)


def _draw(
    attention: Attention, original: Original, signals: list[Tensor], row_max: Tensor | None, chance: random.Random
) -> Sample:
    """`signals` are the results' sizes. They lead only where they are not finite."""
    ranked = [signals[0].nan_to_num(math.inf)] if not _is_finite(signals[0]) else []
    if row_max is not None:
        row_max = row_max.nan_to_num(0.0, -math.inf, -math.inf)  # rows that see nothing may be marked with +inf
        ranked += [row_max, -row_max]  # the largest logits, and rows that are wholly masked
    signals = [*ranked, _row_peaks(original.geometry.views(original.leaves)[0]), *signals]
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
        references = [Reference(original, kept, exact) for exact in (False, True)]
        eager, truth = (
            [reference.at(ref, place).double() for ref, place in zip(original.program.outputs, places, strict=True)]
            for reference in references
        )
        logit = references[1].largest_logit()
        found = []
        for name, tensor, place, *others in zip(
            ("output", "lse", "row_max"), fused, places, eager, truth, strict=False
        ):
            values = torch.broadcast_tensors(tensor[place].double(), *others)
            # Statistics are in float32 whatever the operands are, but may lie near zero by cancellation.
            precision = _precision(attention, tensor.dtype) if name == "output" or attention.tf32 else torch.float32
            terms = None if name == "output" else torch.ones_like(values[0])
            found.append(Comparison(name, values[0], values[1], values[2], precision, tensor.dtype, terms, None, logit))
        return found


def gradients(
    attention: Attention,
    original: Original,
    names: dict[int, str],
    grads: Sequence[Tensor],
    fused: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
    chance: random.Random,
) -> Iterator[Comparison]:
    """One at a time, to spare memory. There are none if the incoming gradient is zero or has overflowed.

    A key's gradient sums over all rows. So the kernel runs again with the incoming gradient zeroed outside the
    sample, and then all that it returns has a reference.
    """
    device = grads[0].device
    with isolated(device, grad=True), torch.no_grad():
        peaks = torch.stack([torch.linalg.vector_norm(grad, math.inf).float() for grad in grads])
        if not 0 < float(peaks.max()) < math.inf:
            return
        results = row_sizes(saved)
        drawn = _draw(attention, original, [results, _row_peaks(original.geometry.out(grads[0]))], saved[1], chance)
        places, kept = _places(original, drawn, len(grads)), _kept(original, drawn)
        for relief in (1.0, _RELIEF, _RELIEF**2):
            cotangents = [grad[place] * relief for grad, place in zip(grads, places, strict=True)]
            expected = Gradients(original, kept, list(names), places, cotangents)
            if not expected.eager_overflows():
                break
        spoiled = expected.spoiled
        faulty = [False] * len(names)
        if not spoiled and not all(map(_is_finite, fused)):
            # An overflow goes away with a smaller incoming gradient. A fault does not.
            faulty = [not _is_finite(again) for again in backward([grad * _RELIEF**2 for grad in grads])]
        sampled = zip(grads, places, cotangents, strict=True)
        probes = list(backward([torch.zeros_like(grad).index_put_(place, part) for grad, place, part in sampled]))
    for (leaf, name), is_faulty in zip(names.items(), faulty, strict=True):
        found = _line_up(attention, name, probes.pop(0), expected.of(leaf), spoiled)
        if is_faulty:
            found.fused.fill_(math.nan)
        yield found
        del found


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(torch.linalg.vector_norm(tensor, math.inf))


def _line_up(attention: Attention, name: str, probe: Tensor, expected: Expected, spoiled: bool) -> Comparison:
    place = tuple(positions.unravel(expected.offsets, probe.shape))
    values = probe[place].flatten().clone()
    # Every other element must be zero: the largest of them is compared too, in the spare last place.
    rest = probe.index_put_(place, probe.new_zeros(())) if place else probe.zero_()
    stray = torch.linalg.vector_norm(rest.nan_to_num_(0, 0, 0) if spoiled else rest, math.inf)
    values = torch.cat([values, stray.view(1)])
    if spoiled:
        values = torch.where(values.isfinite() | ~expected.eager.isfinite(), values, expected.truth)
    precision = _precision(attention, probe.dtype)
    return Comparison(
        name,
        values,
        expected.eager,
        expected.truth,
        precision,
        probe.dtype,
        expected.terms,
        expected.noise,
        expected.logit,
    )
