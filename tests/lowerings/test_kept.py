"""The 16-bit copy of a bfloat16 output that the forward keeps for the backward."""

import math

import pytest
import torch

from inductor_ext import lowerings
from tests.lowerings.harness import BF16, Site


def saved_by(site, compact):
    attention, outputs = site.describe(), site.outputs()
    shapes = lowerings.saved_shapes(attention, site.batch, *site.lengths, compact)
    outputs.saved = [site.value.new_empty(shape, dtype=dtype) for shape, dtype in shapes]
    lowerings.Kernels(attention, library=False, thorough=False).forward(site.inputs(), outputs)
    return outputs.saved


VALUES = {
    "plain": lambda v: v,
    "offset": lambda v: v + 8,
    "outlier": lambda v: v * torch.tensor([1000.0] + [1.0] * 15).to(v),
    "just under a power of two": lambda v: torch.full_like(v, 2.0).index_fill(2, torch.tensor(0).to(v.device), 1.992),
    "huge": lambda v: v * 1e36,
    "tiny": lambda v: v * 1e-30,
    "zero": lambda v: v * 0,
}


@pytest.mark.parametrize("values", VALUES)
def test_it_is_within_fifteen_bits_of_its_rows_largest_element(device, values):
    site = Site.random(device, queries=40, keys=300, dtype=BF16)
    site.value = VALUES[values](site.value.detach())
    (multiples, *_, unit), wide = saved_by(site, True), saved_by(site, False)[0].double()
    errors = (multiples.double() * unit[..., None] - wide).abs()
    assert multiples.dtype == torch.int16 and (errors <= wide.abs().amax(-1, keepdim=True) * 2**-15 * 1.001).all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_has_no_finite_unit(device, value):
    site = Site.random(device, queries=5, dtype=BF16)
    site.value.detach()[0, 1, 2, 3] = value
    assert saved_by(site, True)[-1].isfinite().tolist() == [[[True] * 5, [False] * 5]]
