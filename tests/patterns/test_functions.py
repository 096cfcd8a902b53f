"""The rules for composed functions give torch's values and slopes, at their kinks and ends too."""

import math

import pytest
import torch

from inductor_ext.ir.expr import PROB, SCORE, const
from inductor_ext.lowerings.derivative import gradients
from inductor_ext.lowerings.evaluate import evaluate
from inductor_ext.patterns.pointwise import RULES

pytestmark = pytest.mark.core

SIZES = [0, 1e-6, 0.25, 0.5, 0.999, 1, 1.001, 2.5, 3, 7, 30, 100, 1e30, math.inf]
POINTS = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan])
UNARY = [
    *[(name,) for name in ("asin", "acos", "acosh", "atan", "logit", "celu", "mish", "hardsigmoid", "hardswish")],
    *[("hardshrink",), ("softshrink",), ("logit", 0.25), ("celu", 0.5), ("threshold", 0.5, -2.0)],
]


def compare(name, tensors, numbers=()):
    operands = [SCORE, PROB][: len(tensors)]
    names = {operand.op: tensor for operand, tensor in zip(operands, tensors, strict=True)}
    op, tensors = getattr(torch.ops.aten, name), [tensor.double().requires_grad_() for tensor in tensors]
    expr, want = RULES[op](*operands, *map(const, numbers)), op(*tensors, *numbers)
    got = evaluate(expr, names, (), want.device)
    torch.testing.assert_close(got, want.float(), rtol=1e-5, atol=1e-7, equal_nan=True)
    slopes = gradients(expr, const(1.0))
    for operand, slope in zip(operands, torch.autograd.grad(want.sum(), tensors), strict=True):
        defined = want.isfinite() & slope.isfinite() & ~sum(tensors).isnan()
        got = evaluate(slopes[operand], names, (), want.device)
        torch.testing.assert_close(got[defined], slope[defined], rtol=1e-4, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("call", UNARY, ids=str)
def test_functions_of_one_tensor(call):
    compare(call[0], [POINTS], call[1:])


@pytest.mark.parametrize("name", ["logaddexp", "logaddexp2", "fmax", "fmin", "_prelu_kernel"])
def test_functions_of_two_tensors(name):
    compare(name, torch.cartesian_prod(POINTS, POINTS).unbind(1))
