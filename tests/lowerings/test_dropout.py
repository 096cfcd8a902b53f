"""The dropout hash. That kernels draw the same mask is checked wherever a variant has dropout."""

import pytest
import torch

from inductor_ext.ir.dropout import keep_mask
from tests.lowerings.harness import Site, check


def mask(p, seed=5):
    at = torch.arange(512)
    return keep_mask(torch.tensor([seed]), p, at[:8, None, None], at[:, None], at).double()


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.999])
def test_rate(p):
    keep = mask(p)
    assert abs(keep.mean() - (1 - p)) < 4 * (p * (1 - p) / keep.numel()) ** 0.5


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_sums_along_each_axis_have_the_binomial_variance(dim):
    keep = mask(0.25)
    assert keep.sum(dim).var() / (keep.shape[dim] * 0.25 * 0.75) == pytest.approx(1, abs=0.1)


def test_neighbours_and_seeds_are_uncorrelated():
    signs = 2 * mask(0.5) - 1
    others = [signs.roll(step, dim) for dim in range(3) for step in (1, 2, 7)]
    others += [2 * mask(0.5, seed) - 1 for seed in (6, 5 + 2**32, -5)] + [signs.transpose(1, 2)]
    others.append(signs.roll(1, 1) * signs.roll(1, 2) * signs.roll((1, 1), (1, 2)))
    for other in others:
        assert abs((signs * other).mean()) < 4e-3


def test_two_rows_or_columns_are_rarely_alike():
    """Among 512 random 30-bit words two are in a small ratio for 0.3% of seeds. A weak mix makes that 9%."""
    at, alike = torch.arange(512), 0
    for seed in torch.randint(2**63 - 1, (100, 1)):
        signs = 2 * keep_mask(seed, 0.5, at[0], at[:, None], at).float() - 1
        alike += any((x @ x.t() / 512 - torch.eye(512)).abs().max() > 0.27 for x in (signs, signs.t()))
    assert alike <= 2


@pytest.mark.parametrize("p", [0.999, 1.0])
def test_rates_at_the_top(device, p):
    site = Site.random(device, queries=64)
    site.options["dropout"] = p
    assert check(site)["out"].any() == (p < 1)
