"""The rules for composed functions give torch's values and slopes, at their kinks and ends too."""

import itertools
import math

import pytest
import torch

from inductor_ext.ir.expr import FLOAT, PROB, SCORE, const, index, load
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.interpret import evaluate
from inductor_ext.ir.index import KEY, param
from inductor_ext.patterns.pointwise import GRADIENT_RULES, RULES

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


LEVELS = [-math.inf, 0.0, 1.0, 2.0, math.inf, math.nan]
aten = torch.ops.aten


def compare_exactly(op, operands, tensors, arguments, names=None):
    """Also where the result is NaN, since the gradient that comes back is then NaN and spoils whatever it reaches."""
    expr, want = (GRADIENT_RULES.get(op) or RULES[op.overloadpacket])(*operands), op(*arguments)
    names, slopes = {"j": torch.arange(len(want)), **(names or {})}, gradients(expr, const(1.0))
    slopes = [slopes.get(each, const(0.0)) for each in operands if each.op == "load"]
    got = [evaluate(each, names, tensors, want.device).expand_as(want) for each in (expr, *slopes)]
    torch.testing.assert_close(got, [want, *torch.autograd.grad(want.sum(), tensors)], atol=0, rtol=0, equal_nan=True)


def every_order(count):
    """`count` tensors whose elements stand in every order, and expressions that read them."""
    # Strided, since at a NaN the CPU's vectorised `hardtanh` has another gradient than its plain one and a card's.
    columns = torch.tensor(list(itertools.product(*[LEVELS] * count, [0.0]))).unbind(1)[:count]
    return [load(slot, FLOAT, index(KEY)) for slot in range(count)], [each.requires_grad_() for each in columns]


@pytest.mark.parametrize(("op", "count"), [(aten.clamp, 3), (aten.clamp, 2), (aten.clamp_min, 2), (aten.clamp_max, 2)])
def test_a_clamp_by_tensors_that_tie_meet_cross_or_are_nan(op, count):
    operands, tensors = every_order(count)
    compare_exactly(op.Tensor, operands, tensors, tensors)


@pytest.mark.parametrize("bound", [1.0, math.nan])
def test_a_clamp_by_a_constant_tensor(bound):
    (x, learned), tensors = every_order(2)
    fixed = torch.tensor(bound)
    compare_exactly(aten.clamp.Tensor, [x, const(bound), learned], tensors, [tensors[0], fixed, tensors[1]])
    compare_exactly(aten.clamp.Tensor, [x, learned, const(bound)], tensors, [*tensors, fixed])
    compare_exactly(aten.clamp_min.Tensor, [x, const(bound)], tensors[:1], [tensors[0], fixed])


@pytest.mark.parametrize("op", [aten.clamp.default, aten.hardtanh.default], ids=str)
def test_a_clamp_by_numbers(op):
    (x,), tensors = every_order(1)
    for bounds in [(0.0, 2.0), (1.0, 1.0), (2.0, 0.0), (math.nan, 1.0), (1.0, math.nan)]:
        compare_exactly(op, [x, *map(const, bounds)], tensors, [*tensors, *bounds])


def test_a_clamp_by_a_dynamic_size():
    (x,), tensors = every_order(1)
    compare_exactly(aten.clamp_max.default, [x, index(param(0))], tensors, [*tensors, 1], {"p0": 1})
