"""The layouts of the operators' results that depend on the kernels' needs. They follow from a spec and sizes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from inductor_ext import lowerings
from inductor_ext.ir.shapes import Layout, contiguous, resolve
from inductor_ext.ir.spec import SiteSpec


def forward_layouts(spec: SiteSpec, sizes: Sequence[Any]) -> list[Layout]:
    """The site's outputs, then what the forward saves for the backward."""
    layouts, binding = spec.output_layouts(sizes), spec.binding
    if spec.attention.needs_grad:
        *batch, queries = resolve((*binding.batch, binding.queries), sizes)
        layouts += [contiguous(*each) for each in lowerings.saved_shapes(spec.attention, batch, queries)]
    return layouts


def block_mask_layout(spec: SiteSpec, sizes: Sequence[Any]) -> Layout:
    mask, binding = lowerings.mask_of(spec.attention), spec.binding
    assert mask is not None
    *batch, queries, keys = resolve((*binding.batch, binding.queries, binding.keys), sizes)
    return contiguous((lowerings.block_mask_size(mask, batch, queries, keys),), torch.int32)
