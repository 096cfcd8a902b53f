"""Lines up a kernel's outputs and gradients with the references, on one sample."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inductor_ext.guard import sampling
from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original, isolated
from inductor_ext.guard.reference.gradients import Expected, Gradients
from inductor_ext.guard.reference.indexing import Position
from inductor_ext.guard.reference.sampled import Reference
from inductor_ext.guard.sampling import Sample
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.ir.attention import ROLES, Attention

Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A loss scale that overflows is brought down by this much at a time.
_RELIEF = 2.0**-6


def _precision(attention: Attention, dtype: torch.dtype) -> torch.dtype:
    """The coarsest type that goes into a result. TF32 has float16's precision."""
    types = [attention.query.dtype, attention.value.dtype, dtype]
    if attention.tf32:
        types.append(torch.float16)
    return max(types, key=lambda each: torch.finfo(each).eps)


def _row_peaks(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf, dim=-1)


def _draw(
    attention: Attention, original: Original, signals: list[Tensor], row_max: Tensor | None, rng: random.Random
) -> Sample:
    """The sample for one check. `signals` are the results' sizes by row, and rank first only if not finite."""
    ranked = [signals[0].nan_to_num(math.inf)] if not _is_finite(signals[0]) else []
    if row_max is not None:
        row_max = row_max.nan_to_num(0.0, -math.inf, -math.inf)  # rows that see nothing may be marked with +inf
        ranked += [row_max, -row_max]  # the largest logits, and rows that are wholly masked
    geometry = original.geometry
    if attention.query.mod is None:
        (use,) = geometry.binding.reads[0]
        ranked.append(_row_peaks(geometry.read(use, original.inputs[use.input])))
    return sampling.draw(geometry, max(attention.key.head_dim, attention.value.head_dim), [*ranked, *signals], rng)


def _is_spared(fused: Tensor, truth: Tensor) -> Tensor:
    """Where the original operations spread a NaN that the kernel may not have read, since its key is masked.

    There the kernel is held to the result for finite keys and values, which it has only if those keys do not count.
    """
    return fused.isfinite() & ~truth.isfinite()


def _expected_outputs(
    original: Original, keep_mask: Tensor | None, places: list[Position], cleaned: bool
) -> tuple[list[Tensor], list[Tensor], float]:
    """Eager's, the truth, and the size of the largest logits."""
    references = [Reference(original, keep_mask, exact, cleaned=cleaned) for exact in (False, True)]
    eager, truth = (
        [reference.at(ref, place).double() for ref, place in zip(original.graph.outputs, places, strict=True)]
        for reference in references
    )
    return eager, truth, references[1].largest_logit()


def outputs(
    attention: Attention, original: Original, fused: Sequence[Tensor], row_max: Tensor | None, rng: random.Random
) -> list[Comparison]:
    """A comparison for the output, and for the statistics if the site returns them."""
    with isolated(fused[0].device):
        sample = _draw(attention, original, [_row_peaks(original.geometry.out(fused[0]))], row_max, rng)
        keep_mask, places = sample.keep_mask(original), sample.places(original.geometry, len(fused))
        sampled = [tensor[place].double() for tensor, place in zip(fused, places, strict=True)]
        eager, truth, logit = _expected_outputs(original, keep_mask, places, cleaned=False)
        if any(_is_spared(*pair).any() for pair in zip(sampled, truth, strict=True)):
            *cleaned, _ = _expected_outputs(original, keep_mask, places, cleaned=True)
            spared = list(map(_is_spared, sampled, truth))
            eager, truth = ([*map(torch.where, spared, *pair)] for pair in zip(cleaned, (eager, truth), strict=True))
        found = []
        for name, tensor, *three in zip(("output", "lse", "row_max"), fused, sampled, eager, truth, strict=False):
            values = torch.broadcast_tensors(*three)
            # A library's statistics are in float32 whatever the operands are. Any may lie near zero by cancellation.
            is_wide = name != "output" and not attention.tf32 and original.graph.operand_dtype is not None
            precision = torch.float32 if is_wide else _precision(attention, tensor.dtype)
            terms = None if name == "output" else torch.ones_like(values[0])
            found.append(Comparison(name, values[0], values[1], values[2], precision, tensor.dtype, terms, None, logit))
        return found + list(_new_rows(attention, original))


def _new_rows(attention: Attention, original: Original) -> Iterator[Comparison]:
    """What the kernel has written into each cache. One key among thousands would not show in the output."""
    for role, write in zip(attention.writes, original.graph.writes, strict=True):
        references = [Reference(original, None, exact) for exact in (False, True)]
        cache, positions = original.inputs[write.input], references[0].whole(write.positions)
        if (positions % cache.shape[write.dim]).unique().numel() == positions.numel():  # else eager's is any of them
            eager, truth = (reference.whole(write.rows).double() for reference in references)
            yield Comparison(role, cache[write.place(positions)].double(), eager, truth, cache.dtype, cache.dtype)


def gradients(
    attention: Attention,
    original: Original,
    names: dict[int, str],
    grads: Sequence[Tensor],
    fused: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
    rng: random.Random,
) -> Iterator[Comparison]:
    """A comparison for each gradient, made one at a time to spare memory.

    There are none if the incoming gradient is zero or has overflowed.

    A key's gradient sums over all rows. So the kernel runs again with the incoming gradient zeroed outside the
    sample, and then all that it returns has a reference.
    """
    device = grads[0].device
    with isolated(device, grad=True), torch.no_grad():
        peaks = torch.stack([torch.linalg.vector_norm(grad, math.inf).float() for grad in grads])
        if not 0 < float(peaks.max()) < math.inf:
            return
        results = _row_peaks(saved[0])
        sample = _draw(attention, original, [results, _row_peaks(original.geometry.out(grads[0]))], saved[1], rng)
        places, keep_mask = sample.places(original.geometry, len(grads)), sample.keep_mask(original)
        for relief in (1.0, _RELIEF, _RELIEF**2):
            cotangents = [grad[place] * relief for grad, place in zip(grads, places, strict=True)]
            expected = Gradients(original, keep_mask, list(names), places, cotangents)
            if not expected.eager_overflows():
                break
        spoiled = expected.spoiled
        cleaned = Gradients(original, keep_mask, list(names), places, cotangents, cleaned=True) if spoiled else None
        faulty = [False] * len(names)
        if not spoiled and not all(map(_is_finite, fused)):
            # An overflow goes away with a smaller incoming gradient. A fault does not.
            faulty = [not _is_finite(again) for again in backward([grad * _RELIEF**2 for grad in grads])]
        sampled = zip(grads, places, cotangents, strict=True)
        probes = list(backward([torch.zeros_like(grad).index_put_(place, part) for grad, place, part in sampled]))
    for (number, name), is_faulty in zip(names.items(), faulty, strict=True):
        own = expected.of(number)
        found, offsets = (
            _line_up(attention, name, probes.pop(0), own, cleaned.of(number) if cleaned else None),
            own.offsets,
        )
        if is_faulty:
            found.fused.fill_(math.nan)
        yield from _by_role(found, original, number, offsets)
        del found, own


def _by_role(whole: Comparison, original: Original, number: int, offsets: Tensor) -> Iterator[Comparison]:
    """The parts of a packed tensor's gradient are judged apart, since their sizes differ."""
    geometry, tensor = original.geometry, original.inputs[number]
    if not geometry.binding.inputs[number].is_packed:
        yield whole
        return
    reads = zip(ROLES, geometry.binding.reads, strict=True)
    for role, use in ((role, use) for role, uses in reads for use in uses if use.input == number):
        is_own = tensor.new_zeros(tensor.shape, dtype=torch.bool)
        geometry.read(use, is_own).fill_(True)
        chosen = torch.cat([is_own.view(-1)[offsets], is_own.new_ones(1)])  # the last place is for strays
        fields = ("fused", "eager", "truth", "terms", "noise")
        yield replace(whole, tensor=f"grad_{role}", **{name: getattr(whole, name)[chosen] for name in fields})


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(torch.linalg.vector_norm(tensor, math.inf))


def _line_up(
    attention: Attention, name: str, probe: Tensor, expected: Expected, cleaned: Expected | None
) -> Comparison:
    """The comparison for one gradient. `cleaned` is given if the original operations give NaNs."""
    place = tuple(indexing.unravel(expected.offsets, probe.shape))
    values = probe[place].flatten().clone()
    # Every other element must be zero: the largest of them is compared too, in the spare last place.
    rest = probe.index_put_(place, probe.new_zeros(())) if place else probe.zero_()
    stray = torch.linalg.vector_norm(rest.nan_to_num_(0, 0, 0) if cleaned else rest, math.inf)
    values = torch.cat([values, stray.view(1)])
    if cleaned:
        expected = expected.taking(cleaned, _is_spared(values, expected.truth))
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
