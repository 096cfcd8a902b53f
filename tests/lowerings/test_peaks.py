"""The range of logits and the largest output of a call, by our kernel and by torch's operations."""

import math

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.ir.shapes import allocate
from tests.attention import DEVICE

each_way = pytest.mark.parametrize("has_kernels", [True, False], ids=["kernel", "torch"])


def peaks_of(row_max, out, has_kernels):
    (peaks,) = allocate([lowerings.PEAKS], out.device)
    views = (lowerings.Placement.whole([each], 0) for each in (row_max, out))
    lowerings.bind_peaks(*views, out.device, has_kernels)([row_max, out, peaks.fill_(math.nan)])
    return peaks.amax(1).tolist()


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (2, 3, 900, 72), (30, 512)])
def test_peaks_are_those_of_all_logits_and_of_every_seventh_output(shape, dtype, has_kernels):
    torch.manual_seed(0)
    row_max = torch.randn(shape[:-1], device=DEVICE) - 9
    by_rows = torch.randn(shape, device=DEVICE, dtype=dtype)
    for out in (by_rows, by_rows.mT.contiguous().mT):
        expected = row_max.max(), -row_max.min(), out[..., ::7, :].abs().max()
        assert peaks_of(row_max, out, has_kernels) == [each.item() for each in expected]


@each_way
def test_masked_and_non_finite_logits_are_left_out_and_such_an_output_is_infinite(has_kernels):
    row_max = torch.tensor([[math.nan, math.inf, -math.inf, -1e4, 3.0]], device=DEVICE)
    out = torch.ones(1, 5, 16, device=DEVICE)
    out[0, 0, 15] = math.nan
    assert peaks_of(row_max, out, has_kernels) == [3.0, 0.0, math.inf]
