"""What speeds up Triton's interpreter changes no result, and leaves Triton as it was."""

import operator

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from inductor_ext.compat import interpreter
from tests.attention import DEVICE, assert_fused, compiled, evaluate, qkv, rand, scores

pytestmark = [pytest.mark.core, pytest.mark.skipif(DEVICE == "cuda", reason="a card does not use the interpreter")]


def use_stock_interpreter(monkeypatch):
    monkeypatch.setattr(interpreter, "_patches", lambda: interpreter._language() | interpreter._corrections())


@triton.jit
def store_twice(out, left, right, function: tl.constexpr, number: tl.constexpr):
    """The first use of an operator on a pair of types takes the stock path, and the second the direct one."""
    index = tl.arange(0, 4)
    column, row = tl.load(left + index)[:, None], tl.load(right + 3 + -index)[None, :]
    for turn in range(2):
        result = function(column, row if number is None else number)
        tl.store(out + turn * 16 + index[:, None] * 4 + index[None, :], result.to(tl.float64))


EXTREMES = {
    "int32": torch.tensor([-(2**31), -3, 7, 2**31 - 1], dtype=torch.int32),
    "int64": torch.tensor([-(2**40), -3, 7, 2**31]),
    "float32": torch.tensor([-torch.inf, 0.1, 7, torch.nan]),
}


@pytest.mark.parametrize("left", EXTREMES)
@pytest.mark.parametrize("right", [*EXTREMES, -3, 2**31 - 1])
def test_operators_wrap_and_promote_as_the_stock_ones(left, right, monkeypatch):
    names = ["add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"]
    names += [] if "float32" in (left, right) else ["and_", "or_"]
    row, number = (EXTREMES[right], None) if right in EXTREMES else (EXTREMES[left], right)

    def results():
        found = {name: torch.zeros(32, dtype=torch.float64) for name in names}
        for name, out in found.items():
            with interpreter.session():
                store_twice[(1,)](out, EXTREMES[left], row, getattr(operator, name), number)
        return found

    ours = results()
    use_stock_interpreter(monkeypatch)
    torch.testing.assert_close(ours, results(), atol=0, rtol=0, equal_nan=True)


def test_a_site_gives_the_stock_interpreters_bits(quick, monkeypatch):
    def fn(q, k, v, bias, hidden):
        return F.dropout((scores(q, k) + bias).masked_fill(hidden, -torch.inf).softmax(-1), 0.2) @ v

    step = compiled(fn, guard="off")
    args = *qkv(1, 2, 20, 16, dtype=torch.bfloat16), rand(20, dtype=torch.bfloat16), rand(20, 20, grad=False) > 0.5

    def results():
        torch.manual_seed(1)
        return evaluate(step, args)

    ours = results()
    use_stock_interpreter(monkeypatch)
    torch.testing.assert_close(ours, results(), atol=0, rtol=0)
    assert_fused()


def test_a_failed_launch_leaves_the_language_as_it_was():
    def language():
        return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.block_type)]

    before = language()
    with pytest.raises(Exception, match="unexpected type"), interpreter.session():
        store_twice[(1,)](torch.zeros(32), EXTREMES["float32"], EXTREMES["float32"], operator.floordiv, None)
    assert language() == before
