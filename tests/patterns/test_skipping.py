"""Masks as people spell them reach the block mask, and their empty tiles are skipped."""

import math

import pytest
import torch

from tests.attention import DEVICE, check, grid, qkv, rand

LENGTH, VISIBLE = 140, 100  # two blocks each way, of which the second holds only padding
FLOAT = torch.float32

# Each takes the scores and a mask of ones and zeros, in the type given.
PADDINGS = {
    "one_minus": (lambda s, keep: s + (1.0 - keep) * -1e4, None),
    "integers": (lambda s, keep: s + (1.0 - keep.to(s.dtype)) * -1e9, torch.int64),
    "inverted": (lambda s, keep: s + (~keep).to(s.dtype) * -1e9, torch.bool),
    "where": (lambda s, keep: s + torch.where(keep, 0.0, -1e9).to(s.dtype), torch.bool),
    "subtracted": (lambda s, keep: s - 1e9 * (1 - keep), None),
    "minus_one": (lambda s, keep: s + 1e9 * (keep - 1), None),
    "filled": (lambda s, keep: s.masked_fill(keep == 0, -1e9), torch.int64),
    "lowest": (lambda s, keep: s + (1.0 - keep) * torch.finfo(torch.bfloat16).min, None),
    "logarithm": (lambda s, keep: s + keep.log(), None),
}


def padding(dtype, *lengths):
    return (grid(LENGTH)[1] < torch.tensor(lengths, device=DEVICE)[:, None]).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PADDINGS)
def test_padding(name, dtype):
    apply, stored = PADDINGS[name]

    def fn(q, k, v, keep):
        return apply(q @ k.mT / 4, keep[:, None, None]).softmax(-1) @ v

    args = qkv(1, 1, LENGTH, 16, dtype=dtype, grad=dtype == FLOAT)
    site = check(fn, *args, padding(stored or dtype, VISIBLE), guard="off")
    assert (site.tiles["empty"], site.tiles["partial"]) == (2, 2)


def soft(q, k, v, keep, bias=None):
    scores = q @ k.mT / 4 + (1.0 - keep[:, None, None]) * -1e4
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def test_a_score_that_outweighs_a_soft_mask_still_counts():
    q, k, v = qkv(1, 1, LENGTH, 16, grad=False)
    q[0, 0, 3], k[0, 0, -1] = 60.0, 60.0
    assert math.isclose(soft(q, k, v, padding(FLOAT, VISIBLE))[0, 0, 3, 0], v[0, 0, -1, 0], rel_tol=1e-6)
    assert check(soft, q, k, v, padding(FLOAT, VISIBLE), guard="off").tiles["empty"] == 2


def test_a_sequence_that_is_all_soft_padding():
    check(soft, *qkv(2, 1, LENGTH, 16), padding(FLOAT, VISIBLE, 0), guard="off")


def test_beside_a_bias_a_soft_mask_is_read_as_a_tensor():
    site = check(soft, *qkv(1, 1, 12, 16), padding(FLOAT, 8)[:, :12], rand(12, 12), guard="off")
    assert "10000" not in site.formula["score"]
