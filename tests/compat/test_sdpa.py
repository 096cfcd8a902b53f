"""What `compat/sdpa.py` takes for granted."""

import pytest
import torch

from inductor_ext.compat import sdpa

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", ["cudnn", "flash"])
def test_the_libraries_operators_take_our_arguments(name):
    q = torch.empty(2, 3, 128, 64, dtype=torch.bfloat16, device="meta")
    out, lse = getattr(sdpa, name)(q, q, q, True, 0.125)
    assert (out.shape, lse.numel()) == (q.shape, 2 * 3 * 128)
    gradients = getattr(sdpa, f"{name}_backward")(q, q, q, q, out, lse.view(2, 3, 128), True, 0.125)
    assert [each.shape for each in gradients] == [q.shape] * 3


@pytest.mark.parametrize(("name", "device"), [("flash_cpu", "cpu"), ("efficient", "meta")])
def test_the_operators_that_take_a_bias_take_our_arguments(name, device):
    q, bias = torch.randn(2, 3, 5, 8, device=device), torch.randn(2, 1, 1, 5, device=device)
    out, lse = getattr(sdpa, name)(q, q, q, bias, False, 0.125)
    assert (out.shape, lse.shape) == (q.shape, (2, 3, 5))
    gradients = getattr(sdpa, f"{name}_backward")(q, q, q, q, bias, out, lse, False, 0.125)
    assert [each.shape for each in gradients] == [q.shape] * 3
