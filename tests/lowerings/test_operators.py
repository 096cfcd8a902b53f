"""Each operator's printed code and derivative, against torch's."""

import math

import pytest
import torch

from inductor_ext.ir import KEY, QUERY, Expr
from inductor_ext.ir.expr import BINARY, BOOL, COMPARISONS, FLOAT, INT, UNARY, apply, index, load, simplify
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings import problem
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.codegen.printer import Dialect, Printer
from tests.lowerings.harness import COL, ROW, Site, check, op

FLOATS = [0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.0, 3.0, 0.3, -0.7, 1e-4, -1e-6, 7.25, -9.5, 20.0]
SPECIAL = [*FLOATS[:13], math.inf, -math.inf, math.nan]
INTS = [1, -1, 2, -2, 3, -3, 5, 7, -7, 8, 11, -12, 13, 30, 2**33, -(2**33)]
BITWISE = {"not", "and", "or", "xor", "shift_left", "shift_right"}
ON_INTS = BITWISE | COMPARISONS | {"neg", "abs", "sign", "floor", "add", "sub", "mul", "maximum", "clamp_max"}
ON_INTS |= {"floor_divide", "trunc_divide", "remainder", "fmod"}
DIVISIONS = {"floor_divide", "trunc_divide", "remainder", "fmod"}


def printed(exprs, tensors, device):
    """Each expression over a 16 x 16 tile, from one kernel, with torch's result beside it."""
    device, card = tensors[0].device, problem.card_of(tensors[0].device)
    printer = Printer(Dialect(interpreted=card.capability == 0), [tensor.dtype for tensor in tensors])
    named = {f"T{slot}": tensor for slot, tensor in enumerate(tensors)}
    printer.lines += ["i = tl.arange(0, 16)[:, None]", "j = tl.arange(0, 16)[None, :]"]
    for n, expr in enumerate(exprs):
        named[f"R{n}"] = torch.empty(16, 16, dtype=FLOAT if expr.dtype == FLOAT else INT, device=device)
        value = printer.emit(expr)
        printer.lines.append(f"tl.store(R{n} + i * 16 + j, {value})")
    loads = {node.value: node for expr in exprs for node in expr.walk() if node.op == "load"}
    scalars = problem.common_scalars(loads, named, (), (), 16, 16)
    kernel = compiler.Kernel("operators", printer.take() + "\n")
    compiler.bind(kernel, 1, named, scalars, compiler.Target(device, card, wide=False))(named)
    names = positions((), *[torch.arange(16, device=device)] * 2)
    for n, expr in enumerate(exprs):
        yield named[f"R{n}"], evaluate(expr, names, tensors, device).expand(16, 16).to(named[f"R{n}"].dtype)


def applied(names, dtype):
    a, b = load(0, dtype, ROW), load(1, dtype, COL)
    return [apply(name, *((a,) if name in UNARY else (a, b))) for name in names]


@pytest.mark.parametrize("values", [FLOATS, SPECIAL], ids=["finite", "special"])
def test_float_operators(device, values):
    skipped = BITWISE | ({"pow", *DIVISIONS} if values is SPECIAL else set())
    names = sorted((UNARY | BINARY | COMPARISONS) - skipped)
    a = torch.tensor(values, device=device)
    b = a if values is SPECIAL else torch.tensor([1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, 1.5] * 2, device=device)
    for name, (got, want) in zip(names, printed(applied(names, FLOAT), [a, b], device), strict=True):
        torch.testing.assert_close(
            got, want, rtol=4e-6, atol=1e-12, equal_nan=True, msg=lambda text, name=name: name + text
        )


def test_integer_operators(device):
    names, a = sorted(ON_INTS - {"shift_left", "shift_right"}), torch.tensor(INTS, device=device)
    exprs = applied(names, INT)
    small = load(2, torch.int8, COL)
    exprs += [apply(name, load(0, INT, ROW), small) for name in ("shift_left", "shift_right")]
    exprs += [
        op.pow(op.sub(ROW, 5), small),
        op.mul(op.mul(ROW, 2**30), COL),
        Expr("wrap", INT, (op.mul(ROW, 37),), torch.int8),
    ]
    exprs += [index(f(QUERY - KEY, n)) for f in (FloorDiv, Mod) for n in (3, -3)] + [index(QUERY**2 - 7 * QUERY * KEY)]
    for expr, (got, want) in zip(
        exprs, printed(exprs, [a, a, torch.arange(16, device=device).to(torch.int8)], device), strict=True
    ):
        assert torch.equal(got, want), expr.op


def test_selections_and_conversions(device):
    x, y, n = load(0, FLOAT, ROW), load(1, FLOAT, COL), load(2, INT, COL)
    conditions = [op.ne(x, y), op.not_(op.le(x, y)), op.or_(op.gt(n, ROW), op.xor(op.lt(x, y), op.eq(ROW, 3)))]
    conditions.append(
        op.and_(op.gt(load(3, FLOAT), 0.5), op.not_(op.and_(op.ge(ROW, COL), op.lt(load(3, FLOAT), 2.0))))
    )
    exprs = [op.where(condition, x, y) for condition in conditions]
    exprs += [
        Expr(name, FLOAT, (op.mul(x, 4999.3),), dtype)
        for name in ("round_to", "round_if_masked")
        for dtype in (torch.bfloat16, torch.half)
    ]
    exprs += [Expr("cast", BOOL, (x,)), Expr("cast", FLOAT, (index(KEY - QUERY),)), Expr("cast", INT, (op.gt(x, y),))]
    a = torch.tensor(SPECIAL, device=device)
    for got, want in printed(exprs, [a, a, torch.tensor(INTS, device=device), a[1]], device):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", sorted((UNARY | BINARY) - BITWISE - {"floor_divide"}))
def test_derivatives_follow_autograd(name):
    """Ties and kinks included."""
    grid = torch.tensor(FLOATS, dtype=torch.float64)
    tensors = [x.clone().requires_grad_() for x in torch.meshgrid(grid, grid, indexing="ij")]
    leaves = [load(slot, FLOAT, ROW, COL) for slot in range(1 if name in UNARY else 2)]
    expr, names = apply(name, *leaves), positions((), torch.arange(16), torch.arange(16))
    result = evaluate(expr, names, tensors, "cpu", torch.float64)
    wanted = torch.autograd.grad(result.sum(), tensors[: len(leaves)], materialize_grads=True)
    found = gradients(expr, simplify.ONE)
    for leaf, want in zip(leaves, wanted, strict=True):
        got = evaluate(found.get(leaf, simplify.ZERO), names, tensors, "cpu", torch.float64).expand(16, 16)
        defined = result.isfinite() & want.isfinite()
        assert defined.sum() > 100
        torch.testing.assert_close(got[defined], want[defined])


@pytest.mark.parametrize("clamp", [op.clamp_min, op.clamp_max])
def test_a_score_at_a_constant_bound(device, clamp):
    site = Site.random(device, batch=(1,), queries=5)
    site.query.detach()[0, 2] = 0
    site.score = clamp(site.score, 0.0)
    with torch.inference_mode():
        gradients(site.score, simplify.ONE)
    check(site)
