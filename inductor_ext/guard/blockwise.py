"""Runs a site's original operations on one block of query rows at a time, so that memory stays linear."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from inductor_ext.guard.reference import indexing
from inductor_ext.guard.reference.eager import Original, isolated, without_masked
from inductor_ext.guard.reference.sampled import Reference
from inductor_ext.guard.sampling import Sample
from inductor_ext.ir.reference import Ref


class _Block(Reference):
    """Multiplies as `eager.run` does."""

    fp32_output = False

    def _multiply(self, ref: Ref, left: Tensor, right: Tensor, weights_first: bool) -> Tensor:
        is_values = ref == self.original.graph.product
        if is_values and self.fp32_output:
            left, right = left.float(), right.float()
        if self.original.reads_masked:
            return torch.bmm(left, right)
        if is_values and not weights_first:
            return without_masked(True, right.mT, left.mT).mT
        return without_masked(is_values, left, right)


def _blocks(original: Original, scores: int) -> Iterator[Sample]:
    """All rows, in blocks of about so many scores."""
    geometry, device = original.geometry, original.inputs[0].device
    rows = max(1, scores // geometry.keys)
    # Each batch position of a block also has a copy of its keys.
    positions = max(1, rows // max(geometry.queries, geometry.out.shape[-1]))
    all_positions, all_rows = np.arange(math.prod(geometry.batch))[:, None, None], np.arange(geometry.queries)
    for first in range(0, len(all_positions), positions):
        for top in range(0, len(all_rows), rows):
            yield Sample(all_positions[first : first + positions], all_rows[None, top : top + rows, None], device)


def forward(original: Original, outputs: Sequence[Tensor], scores: int, fp32_output: bool) -> None:
    """Writes the outputs."""
    with isolated(outputs[0].device):
        for sample in _blocks(original, scores):
            block = _Block(original, sample.keep_mask(original))
            block.fp32_output = fp32_output
            places = sample.places(original.geometry, len(outputs))
            for output, ref, place in zip(outputs, original.graph.outputs, places, strict=True):
                output[place] = block.at(ref, place).to(output.dtype)


def backward(original: Original, wanted: Sequence[int], grads: Sequence[Tensor], scores: int) -> list[Tensor]:
    """The gradients of the inputs numbered in `wanted`, in float32."""
    totals = {n: original.inputs[n].new_zeros(original.inputs[n].shape, dtype=torch.float32) for n in wanted}
    with isolated(grads[0].device, grad=True):
        for sample in _blocks(original, scores):
            block = _Block(original, sample.keep_mask(original), wanted=frozenset(wanted))
            parts = zip(original.graph.outputs, sample.places(original.geometry, len(grads)), grads, strict=False)
            loss = torch.stack([(block.at(ref, place) * grad[place]).sum().float() for ref, place, grad in parts])
            block.forget()
            found = torch.autograd.grad(loss.sum(), [read.values for read in block.reads], materialize_grads=True)
            for read, grad in zip(block.reads, found, strict=True):
                offsets = indexing.ravel(read.position, totals[read.input].shape, block.zero)
                part = grad.float().sum_to_size(offsets.shape)
                totals[read.input].view(-1).index_add_(0, offsets.flatten(), part.flatten())
    return list(totals.values())
