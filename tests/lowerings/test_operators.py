"""The table of operators: each entry, its printed code and its derivative, against torch's."""

import math
import operator
from dataclasses import replace

import pytest
import torch

from inductor_ext.ir import KEY, QUERY, SCORE, Expr
from inductor_ext.ir.expr import BOOL, FLOAT, INT, apply, const, index, load, simplify
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.constants import constant_value, fold_constants
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.expr.operators import DIVISIONS, FLAT, OPERATORS, Operator, Result
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.module import Body
from inductor_ext.lowerings.codegen.printer import Dialect, Printer
from inductor_ext.lowerings.device import device_of
from tests.lowerings.harness import COL, ROW, Site, check, op, run_alone, shapes_of

FLOATS = [0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.0, 3.0, 0.3, -0.7, 1e-4, -1e-6, 7.25, -9.5, 20.0]
SPECIAL = [*FLOATS[:13], math.inf, -math.inf, math.nan]
INTS = [1, -1, 2, -2, 3, -3, 5, 7, -7, 8, 11, -12, 13, 30, 2**33, -(2**33)]
VALUES = {FLOAT: FLOATS[1:], INT: INTS[:14], BOOL: [True, False]}
# Where torch has another name for the function, or none.
TORCH_NAMES = {name: f"bitwise_{name}" for name in ("not", "and", "or", "xor")}
TORCH_NAMES |= {"shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift"}
NOT_IN_TORCH = {"cast", "round_to", "round_if_masked", "wrap", "trunc_divide"}
PYTHON_SIGNS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "&": "and_"}
PYTHON_SIGNS |= {"|": "or_", "^": "xor", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
POINTWISE = {name: entry for name, entry in OPERATORS.items() if entry.function is not None}


def taking(dtype):
    """The operators that need nothing but one or two operands of this type."""
    plain = (name for name, entry in POINTWISE.items() if entry.result is not Result.OWN and not entry.narrows)
    return {name for name in plain if name != "where" and dtype in OPERATORS[name].takes}


def node_of(name, operands):
    """Any pointwise operator on the first of two operands, or on both."""
    entry, dtype = OPERATORS[name], operands[0].dtype
    if name == "where":
        return apply(name, apply("lt", ROW, COL), *operands)
    if name == "cast":
        return Expr(name, FLOAT, (operands[0],))
    if entry.narrows:
        return Expr(name, dtype, (operands[0],), torch.bfloat16 if dtype == FLOAT else torch.int8)
    return apply(name, *operands[: entry.arity])


@pytest.mark.parametrize("name", POINTWISE)
def test_an_entry_agrees_with_torch(name):
    entry = OPERATORS[name]
    assert name in NOT_IN_TORCH or entry.function is getattr(torch, TORCH_NAMES.get(name, name))
    assert entry.derivative is not None
    for dtype in (dtype for dtype in entry.takes if name in taking(dtype)):
        operands = torch.cartesian_prod(*[torch.tensor(VALUES[dtype], dtype=dtype)] * 2).unbind(1)[: entry.arity]
        want = entry.function(*operands)
        assert applied([name], dtype)[0].dtype == want.dtype
        if entry.infix:
            assert torch.equal(getattr(operator, PYTHON_SIGNS[entry.infix.sign])(*operands), want)
        if dtype == BOOL and entry.on_bools:
            assert torch.equal(OPERATORS[entry.on_bools].function(*operands), want)


@pytest.mark.parametrize("name", sorted(POINTWISE.keys() - {"where"}))
def test_constants_fold_to_what_is_evaluated(name):
    for dtype in OPERATORS[name].takes:
        for pair in {FLOAT: [(-5000.3, 2.0), (0.3, 1.5)], INT: [(300, 3)], BOOL: [(True, False)]}[dtype]:
            node = node_of(name, [const(value) for value in pair])
            want, value = evaluate(node, {}, (), "cpu"), constant_value(fold_constants(node))
            if value is None and dtype == INT and name in DIVISIONS:
                continue  # left to the kernel, where a divisor of zero raises no error
            got = torch.tensor(value)
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_rounding_keeps_the_sign_of_a_zero():
    assert fold_constants(node_of("round_to", [const(-0.0)])) == const(-0.0) != const(0.0)


@pytest.mark.parametrize("interpreted", [False, True])
def test_every_operator_can_be_printed(interpreted):
    for name, entry in POINTWISE.items():
        for dtype in entry.takes:
            printer = Printer(Dialect(interpreted=interpreted), [dtype, dtype])
            printer.emit(node_of(name, [load(0, dtype, ROW), load(1, dtype, COL)]))


def test_an_operator_without_a_spelling_is_an_error(monkeypatch):
    monkeypatch.setitem(OPERATORS, "lgamma", Operator(1, (FLOAT,), torch.lgamma, FLAT))
    with pytest.raises(NotImplementedError, match="lgamma"):
        Printer(Dialect(), []).emit(apply("lgamma", SCORE))


def test_a_missing_derivative_is_an_error(monkeypatch):
    monkeypatch.setitem(OPERATORS, "tanh", replace(OPERATORS["tanh"], derivative=None))
    with pytest.raises(NotImplementedError, match="tanh"):
        gradients(op.mul(op.tanh(SCORE), 2.0), simplify.ONE)


def printed(exprs, tensors, device):
    """Each expression over a 16 x 16 tile, from one kernel, with torch's result beside it."""
    device = tensors[0].device
    printer = Printer(Dialect(interpreted=device_of(device).interpreted), [tensor.dtype for tensor in tensors])
    named = {f"T{slot}": tensor for slot, tensor in enumerate(tensors)}
    printer.lines += ["i = tl.arange(0, 16)[:, None]", "j = tl.arange(0, 16)[None, :]"]
    for n, expr in enumerate(exprs):
        named[f"R{n}"] = torch.empty(16, 16, dtype=FLOAT if expr.dtype == FLOAT else INT, device=device)
        value = printer.emit(expr)
        printer.lines.append(f"tl.store(R{n} + i * 16 + j, {value})")
    loads = {node.value: node for expr in exprs for node in expr.walk() if node.op == "load"}
    run_alone(launch(shapes_of(named, loads), Body("operators", "\n".join(printer.take()) + "\n"), 1), named)
    names = positions((), *[torch.arange(16, device=device)] * 2)
    for n, expr in enumerate(exprs):
        yield named[f"R{n}"], evaluate(expr, names, tensors, device).expand(16, 16).to(named[f"R{n}"].dtype)


def applied(names, dtype):
    a, b = load(0, dtype, ROW), load(1, dtype, COL)
    return [apply(name, *((a,) if OPERATORS[name].arity == 1 else (a, b))) for name in names]


@pytest.mark.parametrize("values", [FLOATS, SPECIAL], ids=["finite", "special"])
def test_float_operators(device, values):
    names = sorted(taking(FLOAT) - ({"pow", *DIVISIONS} if values is SPECIAL else set()))
    a = torch.tensor(values, device=device)
    b = a if values is SPECIAL else torch.tensor([1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, 1.5] * 2, device=device)
    for name, (got, want) in zip(names, printed(applied(names, FLOAT), [a, b], device), strict=True):
        torch.testing.assert_close(
            got, want, rtol=4e-6, atol=1e-12, equal_nan=True, msg=lambda text, name=name: name + text
        )


@pytest.mark.gpu
def test_the_hardwares_logarithm_of_a_score(device):
    edges = [0.0, -0.0, 1e-40, 1e-30, 0.999999, 1.0, 1.000001, 3e38, math.inf, -math.inf, -1.0, math.nan]
    scores = torch.cat([torch.tensor(edges), torch.logspace(-6, 6, 256 - len(edges))]).to(device)
    named, printer = {"S": scores, "R": torch.empty_like(scores)}, Printer(Dialect(approximates=True), [])
    value = printer.emit(op.log(SCORE))
    lines = ["s = tl.load(S + tl.arange(0, 256))", *printer.take(), f"tl.store(R + tl.arange(0, 256), {value})"]
    run_alone(launch(shapes_of(named), Body("logarithm", "\n".join(lines) + "\n"), 1), named)
    assert "lg2.approx" in lines[1]
    torch.testing.assert_close(named["R"].double(), scores.double().log(), rtol=2**-21, atol=2**-22, equal_nan=True)


def test_integer_operators(device):
    names, a = sorted(taking(INT) - {"pow", "shift_left", "shift_right"}), torch.tensor(INTS, device=device)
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


def test_boolean_operators(device):
    names, a = sorted(taking(BOOL)), torch.arange(16, device=device) % 3 == 0
    for name, (got, want) in zip(names, printed(applied(names, BOOL), [a, a], device), strict=True):
        assert torch.equal(got, want), name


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


@pytest.mark.parametrize("name", sorted(taking(FLOAT) | {"where", "round_to", "round_if_masked"}))
def test_derivatives_follow_autograd(name):
    """Ties and kinks included."""
    grid = torch.tensor(FLOATS, dtype=torch.float64)
    tensors = [x.clone().requires_grad_() for x in torch.meshgrid(grid, grid, indexing="ij")]
    leaves = [load(slot, FLOAT, ROW, COL) for slot in range(min(OPERATORS[name].arity, 2))]
    expr, names = node_of(name, leaves), positions((), torch.arange(16), torch.arange(16))
    result = evaluate(expr, names, tensors, "cpu", torch.float64)
    if name == "floor_divide" or not result.requires_grad:  # autograd has no formula, or no gradient to give
        assert OPERATORS[name].derivative is FLAT
        return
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
