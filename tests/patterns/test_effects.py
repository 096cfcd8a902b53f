"""What a replaced call does beside giving its result, and who can still see that. PYTEST_DONT_REWRITE"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.attention import (
    DEVICE,
    assert_fused,
    check,
    close,
    compiled,
    plain,
    qkv,
    rand,
    scores,
    without_codegen,
)

pytestmark = pytest.mark.core

H, T, D = 2, 8, 16


@pytest.mark.slow
def test_an_assertion_sees_the_writes_to_the_scores():
    def fn(q, k, v):
        s = scores(q, k)
        s.clamp_(-1, 1)
        assert (s.abs() <= 1).all()
        return s.softmax(-1) @ v

    check(fn, *qkv(1, H, T, D, std=3, grad=False), codegen=True)


def test_a_lookup_of_keys_that_renormalises_its_table():
    def fn(q, table, v):
        return plain(q, F.embedding(torch.arange(H * T, device=DEVICE).view(H, T), table, max_norm=1.0), v)

    q, table, v = (rand(*shape, grad=False) for shape in ((H, 4, D), (H * T, D), (H, T, D)))
    with without_codegen():
        got = compiled(fn)(q, ours := table.clone(), v)
    assert_fused()
    close((got, ours), (fn(q, table, v), table))


def test_an_output_with_a_view_is_transposed_in_place():
    def fn(q, k, v):
        out = plain(q, k, v)
        view = out[:]
        out.transpose_(1, 2)
        return out * 1, view * 1

    check(fn, *qkv(2, H, T, D))


def test_an_operand_that_is_detached_afterwards():
    def fn(x, k, v):
        out = plain(q := checkpoint(torch.sin, x, use_reentrant=False), k, v)
        q.detach_()
        return out

    check(fn, *qkv(1, H, T, D))


def test_a_write_reaches_the_other_results_of_a_checkpoint():
    def projected(x):
        return (whole := x * 2), whole.transpose(1, 2)

    def fn(q, x, table, v):
        whole, keys = checkpoint(projected, x, use_reentrant=False)
        joined = torch.cat([keys[..., : D // 2], table], -1)
        whole[..., 1] = 0.5
        return plain(q, joined, v)

    check(fn, *(rand(1, *shape, grad=False) for shape in ((H, T, D), (T, H, D), (H, T, D // 2), (H, T, D))))


def test_keys_that_are_joined_and_then_looked_up():
    def fn(q, past, new, v, chosen):
        return plain(q, torch.cat([past, new], 2).index_select(2, chosen), v)

    check(
        fn, *(rand(1, H, length, D, grad=False) for length in (1, 7, 1, 4)), torch.tensor([0, 2, 5, 7], device=DEVICE)
    )
