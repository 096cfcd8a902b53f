"""Scores of which a slice is written over. Each is fused and agrees with float64."""

import pytest
import torch

from tests.attention import check, check_declined, qkv, rand, scores
from tests.patterns.spellings import INF, D, T

B, H = 2, 2


@pytest.mark.slow
@pytest.mark.core
def test_decomposed_positions_beside_a_class_token():
    def fn(q, k, v, table):
        s, patches = scores(q, k), q[:, :, 1:].unflatten(2, (3, 4))
        down = torch.einsum("bnhwc,hkc->bnhwk", patches, table[:3, :2])
        across = torch.einsum("bnhwc,wkc->bnhwk", patches, table[:, 2:])
        grid = s[:, :, 1:, 1:].view(B, H, 3, 4, 2, 3) + down[..., None] + across[..., None, :]
        s[:, :, 1:, 1:] = grid.view(B, H, 12, 6)
        return s.softmax(-1) @ v

    check(fn, rand(B, H, 13, D), rand(B, H, 7, D), rand(B, H, 7, D), rand(4, 5, D, std=0.2))


def added_in_place(s, bias):
    s[..., :-2, :-3] += bias[:-2, :-3]


def one_column_hidden(s, bias):
    s[..., 0] = -INF
    s[:, 1] *= bias


def rows_replaced(s, bias):
    s[:, :, 2:5] = bias[:3]


def through_a_view(s, bias):
    s[..., -4:].masked_fill_(bias[:, :4] > 0, -INF).add_(bias[0, :4])


def by_block_and_by_head(s, bias):
    s[..., -T:, -T:] += bias
    s[:, :, 1:, 1:] += bias[1:, 1:]
    s[:, :, 0] -= bias[0]
    s[:, 0, :, 5:] = -INF
    s[:, 1, :, 8:] = -INF


def rearranged_and_indexed(s, bias):
    s.view(H, T, T).mT[:, 2:, :3].add_(bias[2:, :3])
    s.diagonal(dim1=-2, dim2=-1).fill_(-INF)
    s[:, :, [0, -1, 0], [2, 1, 2]] = 3.0
    s[..., 4].zero_()


SLOW = added_in_place, one_column_hidden, through_a_view, by_block_and_by_head, rearranged_and_indexed


@pytest.mark.parametrize("fn", [rows_replaced, *(pytest.param(fn, marks=pytest.mark.slow) for fn in SLOW)])
def test_assignments(fn):
    def attend(q, k, v, bias):
        fn(s := scores(q, k), bias)
        return s.softmax(-1) @ v

    check(attend, *qkv(1, H, T, D), rand(T, T), dynamic=fn is added_in_place)


@pytest.mark.slow
def test_a_slice_from_the_end_whose_length_is_dynamic():
    def fn(q, k, v, bias):
        s, last = scores(q, k), q.shape[2] - 4
        s[..., -last:, -last:] += bias[:last, :last]
        return s.softmax(-1) @ v

    check(fn, *qkv(1, H, T, D), rand(3 * T, 3 * T), dynamic=True)


@pytest.mark.slow
def test_a_slice_with_steps_is_declined():
    def fn(q, k, v):
        s = scores(q, k)
        s[..., ::2] += 1
        return s.softmax(-1) @ v

    check_declined(fn, *qkv(B, H, T, D), reason="a slice with steps")
