"""The kernel that sums a buffer into a gradient, against torch."""

import math
import random

import pytest
import torch

from inductor_ext.lowerings.backends.portable.reduction import summed
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from tests.lowerings.harness import BF16, FP16, FP32, run_alone, shapes_of


def assert_sums(values, gradient):
    """Whole numbers, so that every order of summing gives the same bits. Returns the number of launches."""
    named = {"VALUES": values, "GRADIENT": gradient}
    shapes = shapes_of(named)
    plan = summed(shapes, Buffer("VALUES", ()), shapes.tensors["VALUES"], "GRADIENT", shapes.tensors["GRADIENT"])
    run_alone(LaunchPlan(plan.nodes, tuple(each for each in plan.buffers if each.name != "VALUES")), named)
    assert torch.equal(gradient, values.sum_to_size(gradient.shape).to(gradient.dtype))
    return len(plan.nodes)


def numbers(device, *shape):
    return torch.randint(-300, 301, shape, device=device, dtype=FP32)


@pytest.mark.core
@pytest.mark.parametrize("seed", range(12))
def test_random_layouts(device, seed):
    chance = random.Random(seed)
    shape = [chance.choice((1, 2, 3, 7, 11)) for _ in range(chance.randint(1, 5))]
    values = numbers(device, *(size + chance.randint(0, 1) for size in shape))[tuple(map(slice, shape))]
    kept = [chance.choice((1, size)) for size in shape][chance.randint(0, 1) :]
    order, dtype = chance.sample(range(len(kept)), len(kept)), chance.choice((FP32, FP16, BF16, torch.float64))
    assert_sums(values, torch.empty_permuted(kept, order, dtype=dtype, device=device).fill_(math.nan))


@pytest.mark.parametrize(("shape", "kept"), [((3, 2, 13001), (2, 1)), ((40001,), ()), ((301, 5, 7), (5, 7))], ids=str)
def test_a_few_long_sums_are_cut_into_parts(device, shape, kept):
    gradient = torch.empty_permuted(kept, list(range(len(kept)))[::-1], device=device).fill_(math.nan)
    assert assert_sums(numbers(device, *shape), gradient) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("kept", [(2**15 + 1, 1), (2**16,)], ids=str)
def test_more_values_than_int32_counts(device, kept):
    values = torch.zeros(2**15 + 1, 2**16, device=device)
    values[-3:] = numbers(device, 3, 2**16)
    assert_sums(values, torch.full(kept, math.nan, device=device))
