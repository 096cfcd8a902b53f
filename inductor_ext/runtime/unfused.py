"""A site's original operations in place of its kernels: whole as in eager, or in blocks where that would be large."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from inductor_ext.guard import blockwise
from inductor_ext.guard.reference import eager
from inductor_ext.ir.shapes import Geometry, allocate
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime.launcher import Arguments

SMALL = 2**22  # elements


def original_of(spec: SiteSpec, arguments: Arguments) -> eager.Original:
    geometry, attention = Geometry(spec.binding, arguments.sizes), spec.attention
    return eager.Original(
        spec.reference, geometry, arguments.inputs, attention.dropout, arguments.seed, attention.reads_masked
    )


def block_size(spec: SiteSpec, arguments: Arguments) -> int | None:
    """In scores, or None if the whole is no larger. A block takes about as much memory as the kernels' own results."""
    original = original_of(spec, arguments)
    geometry = original.geometry
    room = max(SMALL, 2 * math.prod(geometry.out_shape))
    scores = math.prod(geometry.batch) * geometry.queries * geometry.keys
    # SDPA keeps its scores to itself, unless it runs as MATH, which a bias with a gradient may force.
    as_math = spec.attention.exact or any(each.needs_grad for each in spec.attention.aux)
    return room if scores > room and (as_math or eager.largest_result(original) > 2 * room) else None


def forward(spec: SiteSpec, arguments: Arguments, outputs: Sequence[Tensor], scores: int | None) -> None:
    """Writes the outputs. `scores` is the block size."""
    original, fp32_output = original_of(spec, arguments), spec.binding.fp32_output
    eager.write_caches(original)
    if scores:
        blockwise.forward(original, outputs, scores, fp32_output)
    else:
        for output, found in zip(outputs, eager.forward(original, fp32_output), strict=True):
            output.copy_(found)


def backward(spec: SiteSpec, arguments: Arguments, grads: Sequence[Tensor], scores: int | None) -> list[Tensor]:
    original = original_of(spec, arguments)
    if scores:
        found = blockwise.backward(original, spec.grad_inputs, grads, scores)
    else:
        found = eager.backward(original, spec.grad_inputs, grads)
    results = allocate(spec.gradient_layouts(arguments.inputs), arguments.inputs[0].device)
    return [result.copy_(grad) for result, grad in zip(results, found, strict=True)]
