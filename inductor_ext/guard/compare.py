"""Lines up a kernel's outputs and gradients with the references, on one sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from inductor_ext.guard import sampling
from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original, isolated
from inductor_ext.guard.reference.gradients import Gradients
from inductor_ext.guard.reference.indexing import Position
from inductor_ext.guard.reference.replay import Tapes
from inductor_ext.guard.reference.sampled import Reference, surveyed
from inductor_ext.guard.sampling import Sample
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.ir.attention import ROLES, Attention

Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A loss scale that overflows is brought down by this much at a time.
_RELIEF = 2.0**-6


@dataclass
class Memory:
    """What goes from one check of a site to the next."""

    tapes: Tapes = field(default_factory=Tapes)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


def _precision(attention: Attention, dtype: torch.dtype) -> torch.dtype:
    """The coarsest type that goes into a result. TF32 has float16's precision."""
    types = [attention.query.dtype, attention.value.dtype, dtype]
    if attention.tf32:
        types.append(torch.float16)
    return max(types, key=lambda each: torch.finfo(each).eps)


def _row_peaks(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf, dim=-1)


def _draw(
    attention: Attention, original: Original, signals: list[Tensor], row_max: Tensor | None, rng: np.random.Generator
) -> Sample:
    """The sample for one check. `signals` are the results' sizes by row, and rank first only if not finite."""
    ranked = []
    if row_max is not None:
        lowest = torch.finfo(row_max.dtype).min
        row_max = row_max.nan_to_num(0.0, lowest, lowest)  # rows that see nothing may be marked with +inf
        ranked += [row_max, -row_max]  # the largest logits, and rows that are wholly masked
    geometry = original.geometry
    if attention.query.mod is None:
        (use,) = geometry.binding.reads[0]
        ranked.append(_row_peaks(geometry.read(use, original.inputs[use.input])))
    return sampling.draw(geometry, max(attention.key.head_dim, attention.value.head_dim), [*ranked, *signals], rng)


def _sparing(table: Tensor, cleaned: Tensor) -> Tensor:
    """Where the original operations spread a NaN that the kernel may not have read, since its key is masked.

    There the kernel is held to the result for finite keys and values, which it has only if those keys do not count.
    """
    table[1:] = torch.where(table[0].isfinite() & ~table[2].isfinite(), cleaned[1:], table[1:])
    return table


def _table(fused: Tensor, eager: Tensor, truth: Tensor, least_terms: float = 0.0) -> Tensor:
    """A `Comparison`'s, for values that are not sums."""
    fused, eager, truth = fused.double(), eager.double(), truth.double()
    rows = torch.broadcast_tensors(fused, eager, truth, truth.abs().clamp_(min=least_terms), truth.new_zeros(()))
    return torch.stack(rows).reshape(5, -1)


def _output_tables(
    original: Original, keep_mask: Tensor | None, places: list[Position], sampled: list[Tensor], cleaned: bool
) -> tuple[list[Tensor], Tensor]:
    """One for each output, and a survey of the truth."""
    eager = Reference(original, keep_mask, cleaned=cleaned)
    wide, wanted = eager.in_float64(), list(zip(original.graph.outputs, places, strict=True))
    rounded = [eager.at(*each) for each in wanted]
    del eager
    truths = [wide.at(*each) for each in wanted]
    least_terms = (0.0, 1.0, 1.0)  # the statistics may lie near zero by cancellation
    return [*map(_table, sampled, rounded, truths, least_terms)], wide.survey(truths)


def outputs(
    attention: Attention, original: Original, fused: Sequence[Tensor], row_max: Tensor | None, memory: Memory
) -> list[Comparison]:
    """A comparison for the output, and for the statistics if the site returns them."""
    with isolated(fused[0].device):
        sample = _draw(attention, original, [_row_peaks(original.geometry.out(fused[0]))], row_max, memory.rng)
        keep_mask, places = sample.keep_mask(original), sample.places(original.geometry, len(fused))
        sampled = [tensor[place] for tensor, place in zip(fused, places, strict=True)]
        tables, survey = memory.tapes.run(_output_tables, original, keep_mask, places, sampled, False)
        is_finite, logit = surveyed(survey)
        if not is_finite:
            tables = [*map(_sparing, tables, _output_tables(original, keep_mask, places, sampled, cleaned=True)[0])]
        found = []
        for name, tensor, table in zip(("output", "lse", "row_max"), fused, tables, strict=False):
            # A library's statistics are in float32 whatever the operands are.
            is_wide = name != "output" and not attention.tf32 and original.graph.operand_dtype is not None
            precision = torch.float32 if is_wide else _precision(attention, tensor.dtype)
            found.append(Comparison(name, table, precision, tensor.dtype, logit))
        return found + list(_new_rows(attention, original))


def _new_rows(attention: Attention, original: Original) -> Iterator[Comparison]:
    """What the kernel has written into each cache. One key among thousands would not show in the output."""
    for role, write in zip(attention.writes, original.graph.writes, strict=True):
        eager = Reference(original, None)
        cache, positions = original.inputs[write.input], eager.whole(write.positions)
        if (positions % cache.shape[write.dim]).unique().numel() == positions.numel():  # else eager's is any of them
            rows = cache[write.place(positions)], eager.whole(write.rows), eager.in_float64().whole(write.rows)
            yield Comparison(role, _table(*rows), cache.dtype, cache.dtype)


def gradients(
    attention: Attention,
    original: Original,
    names: dict[int, str],
    grads: Sequence[Tensor],
    fused: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
    memory: Memory,
) -> Iterator[Comparison]:
    """A comparison for each gradient, made one at a time to spare memory.

    There are none if the incoming gradient is zero or has overflowed.

    A key's gradient sums over all rows. So the kernel runs again with the incoming gradient zeroed outside the
    sample, and then all that it returns has a reference.
    """
    device = grads[0].device
    with isolated(device, grad=True), torch.no_grad():
        incoming, results = _row_peaks(original.geometry.out(grads[0])), [*map(_peak, fused)]
        sizes = [*map(_peak, (incoming, *grads[1:]))]  # which are read once the sample has waited for the device
        sample = _draw(attention, original, [_row_peaks(saved[0]), incoming], saved[1], memory.rng)
        if not 0 < sum(map(float, sizes)) < math.inf:
            return
        places, keep_mask = sample.places(original.geometry, len(grads)), sample.keep_mask(original)
        sampled = [grad[place] for grad, place in zip(grads, places, strict=True)]
        references = partial(Gradients, memory.tapes, original, keep_mask, list(names), places)
        for relief in (1.0, _RELIEF, _RELIEF**2):
            cotangents = [part * relief for part in sampled]
            expected = references(cotangents)
            if not expected.eager_overflows():
                break
        spoiled = expected.spoiled
        cleaned = references(cotangents, cleaned=True) if spoiled else None
        faulty = [False] * len(names)
        if not spoiled and not all(map(math.isfinite, results)):
            # An overflow goes away with a smaller incoming gradient. A fault does not.
            faulty = [not math.isfinite(_peak(again)) for again in backward([grad * _RELIEF**2 for grad in grads])]
        parts = zip(grads, places, cotangents, strict=True)
        probes = list(backward([torch.zeros_like(grad).index_put_(place, part) for grad, place, part in parts]))
    for (number, name), is_faulty in zip(names.items(), faulty, strict=True):
        (offsets, table), dtype = expected.of(number), probes[0].dtype
        _line_up(table, offsets, probes.pop(0), cleaned.of(number)[1] if cleaned else None)
        if is_faulty:
            table[0] = math.nan
        found = Comparison(name, table, _precision(attention, dtype), dtype, expected.logit)
        yield from _by_role(found, original, number, offsets)
        del found, table, offsets


def _by_role(whole: Comparison, original: Original, number: int, offsets: Tensor) -> Iterator[Comparison]:
    """The parts of a packed tensor's gradient are judged apart, since their sizes differ."""
    geometry, tensor = original.geometry, original.inputs[number]
    if not geometry.binding.inputs[number].is_packed:
        yield whole
        return
    reads = zip(ROLES, geometry.binding.reads, strict=True)
    parts = [(role, use) for role, uses in reads for use in uses if use.input == number]
    owners = tensor.new_zeros(tensor.shape, dtype=torch.int8)
    for bit, (_, use) in enumerate(parts):
        geometry.read(use, owners).fill_(1 << bit)
    owners = torch.cat([owners.view(-1)[offsets], owners.new_full((1,), -1)])  # strays count against every part
    for bit, (role, _) in enumerate(parts):
        yield replace(whole, tensor=f"grad_{role}", table=whole.table[:, (owners & 1 << bit).nonzero()[:, 0]])


def _peak(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf)


def _line_up(table: Tensor, offsets: Tensor, probe: Tensor, cleaned: Tensor | None) -> None:
    """Enters the kernel's gradient. `cleaned` is a second table, given if the original operations give NaNs."""
    probe = probe.view(-1) if probe.is_contiguous() else probe
    place = tuple(indexing.unravel(offsets, probe.shape))
    table[0, :-1] = probe[place]
    # Every other element must be zero: the largest of them is compared too, in the spare last place.
    probe.index_put_(place, probe.new_zeros(()))
    table[0, -1] = _peak(probe if cleaned is None else probe.nan_to_num_(0, 0, 0))
    if cleaned is not None:
        fused, eager, truth = _sparing(table, cleaned)[:3]
        table[0] = torch.where(fused.isfinite() | ~eager.isfinite(), fused, truth)
