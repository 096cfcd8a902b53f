"""Faults planted in the kernels are rejected, and the caller still gets the right values."""

import math

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import FusionRejectedError, FusionRejectedWarning
from inductor_ext.ir.expr import apply
from inductor_ext.patterns.trace import views
from inductor_ext.records import NoteKind
from inductor_ext.runtime.launcher import Launcher
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    sites,
    statuses,
)
from tests.faults import WRONG_SCALE

BF16 = torch.bfloat16
PER_KEY_GRADIENT = r"(tl.store\(pointers, )total(?=, mask=ok\))"


def causal(q, k, v):
    i, j = grid(q.shape[-2])
    return (q @ k.mT / 4).masked_fill(j > i, -math.inf).softmax(-1) @ v


def assert_rejected(fn, args, tensor):
    with pytest.warns(FusionRejectedWarning) as caught:
        got = evaluate(compiled(fn, kernel="template"), args)
    (site,) = sites()
    assert site.status == "rejected" and site.reason.startswith(tensor), site.reason
    assert sum(each.category is FusionRejectedWarning for each in caught) == 1
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))
    return next(str(each.message) for each in caught if each.category is FusionRejectedWarning)


@pytest.mark.slow
def test_bfloat16_accumulation(plant):
    plant(r"scaled\(softmax.acc,", "scaled([x.to(tl.bfloat16).to(tl.float32) for x in softmax.acc],")
    # Rounding adds up over a long, growing sum. On a card: enough queries that the keys are not split, and a head
    # size that only this template takes.
    heads, queries, keys = (66, 512, 16384) if DEVICE == "cuda" else (4, 8, 8192)
    q, k, v = (rand(1, heads, n, 20, dtype=BF16, mean=m, grad=False) for n, m in ((queries, 0), (keys, 0), (keys, 1)))
    assert_rejected(plain, (q, k, v), "output")


def test_dropped_tile(plant):
    plant(r"tl.exp2\(shifted\(x, mods.factor, row_max\)\)", r"tl.where(j0 == 128, 0.0, \g<0>)")
    assert_rejected(plain, qkv(1, 2, 300, 16, dtype=BF16), "output")


def test_causal_edge_off_by_one(plant):
    plant(r"j = j0 \+ tl.arange\(0, mods.size\)\[None, :\]", r"\g<0> - 1", only="OUT")
    assert_rejected(causal, qkv(1, 2, 150, 16, dtype=BF16), "output")


def test_wrong_scale_and_the_wording_of_the_warning(plant):
    plant(*WRONG_SCALE)
    message = assert_rejected(plain, qkv(1, 2, 40, 16), "output")
    check = sites()[0].worst["output"]
    for part in (
        sites()[0].source,
        "output",
        "error_factor",
        *(f"{n:.3g}" for n in (check.error, check.eager_error, check.limit)),
    ):
        assert part in message


def test_delta_from_a_rounded_output(plant):
    plant(r"row_products\(do, (load_sums\(.*\))\)", r"row_products(do, [x.to(tl.bfloat16) for x in \1])")
    args = rand(1, 1, 512, 64, dtype=BF16, std=0.5), *(rand(1, 1, 512, 64, dtype=BF16, mean=8) for _ in range(2))
    assert_rejected(plain, args, "grad_")


def test_infinity_in_a_bias_gradient(plant):
    plant(PER_KEY_GRADIENT, r"\1tl.where(j == 3, float('inf'), total)")
    assert_rejected(biased, (*qkv(2, 2, 40, 16), rand(2, 2, 1, 40)), "grad_t0 has NaN or infinity")


def test_a_nan_that_comes_and_goes_costs_the_kernel_its_place(monkeypatch):
    def spoiled_at_first(*args):
        results, used = backward(*args)
        results[1][0, 0, 0, 0] += next(faults, 0)
        return results, used

    backward, faults = Launcher.backward, iter([0, math.nan])  # the second launch is the check's own
    monkeypatch.setattr(Launcher, "backward", spoiled_at_first)
    args = qkv(1, 2, 40, 16, dtype=BF16)
    assert_agrees(evaluate(compiled(plain), args), evaluate(plain, args), evaluate(plain, args, wide=True))
    (site,) = sites()
    assert site.status == "fused" and len(site.notes) == 1
    assert site.notes[0].kind is NoteKind.FELL_BACK and "grad_key has NaN" in site.notes[0]


def test_another_dropout_mask_in_the_backward(plant):
    plant(r"tl.load\(SEED\)", "(tl.load(SEED) + 1)", only="DO")

    def fn(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.3) @ v

    # With the identity for values, the output is the dropped weights, and their transpose is the values' gradient.
    q, k, _ = qkv(1, 2, 32, 16)
    eye, grad = torch.eye(32, device=DEVICE).repeat(1, 2, 1, 1).requires_grad_(), rand(1, 2, 32, 32, grad=False)
    out = compiled(fn, kernel="template")(q, k, eye)
    assert statuses() == ["fused"]
    with pytest.warns(FusionRejectedWarning):
        got = torch.autograd.grad(out, (q, k, eye), grad)
    assert statuses() == ["rejected"]
    same_mask = ((q @ k.mT / 4).softmax(-1) * (out != 0) / 0.7) @ eye
    torch.testing.assert_close(got, torch.autograd.grad(same_mask, (q, k, eye), grad))


def test_a_wrong_match_is_caught(monkeypatch):
    monkeypatch.setitem(
        inductor_ext.patterns.pointwise.RULES, torch.ops.aten.add, lambda x, y, alpha=None: apply("add", x, y)
    )
    assert_rejected(
        lambda q, k, v, b: torch.add(q @ k.mT, b, alpha=0.5).softmax(-1) @ v, (*qkv(2, 2, 9, 16), rand(9, 9)), "output"
    )


def test_a_wrong_layout_is_caught(monkeypatch):
    monkeypatch.setitem(views._RULES, torch.ops.aten.flip, lambda node, index, indexer: index)
    assert_rejected(lambda q, k, v: plain(q, k.flip(1), v), qkv(2, 2, 9, 16), "output")


def test_a_fault_that_starts_at_step_50_is_caught_by_the_next_check(plant):
    fn, args = compiled(plain, check_every=20, kernel="template", on_reject="ignore"), qkv(1, 1, 8, 16, grad=False)
    for step in range(1, 63):
        if step == 50:
            plant(*WRONG_SCALE)
        out = fn(*args)
        assert statuses() == ["fused" if step < 61 else "rejected"]
    assert sorted({check.step for check in sites()[0].history}) == [1, 21, 41, 61]
    assert torch.equal(out, plain(*args))


def test_on_reject_raise(plant):
    plant(*WRONG_SCALE)
    with pytest.raises(FusionRejectedError, match="attention.py"):
        compiled(plain, on_reject="raise", kernel="template")(*qkv(1, 2, 16, 16))


def test_a_more_exact_kernel_is_tried_first():
    """Keys that share a large offset need the float32 gradient of the scores that this spelling has in eager."""

    def fn(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        return (q.to(wide) @ k.to(wide).mT).softmax(-1).to(v.dtype) @ v

    args = (
        rand(1, 2, 64, 16, dtype=BF16, std=0.2),
        rand(1, 2, 64, 16, dtype=BF16, mean=30),
        rand(1, 2, 64, 16, dtype=BF16),
    )
    got = evaluate(compiled(fn, kernel="template"), args)
    assert statuses() == ["fused"] and "for a more exact kernel: grad_query" in sites()[0].notes[-1]
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))


@pytest.mark.parametrize("guard", ["accuracy", "off"])
def test_one_value_channel_far_above_the_others(guard):
    scale = torch.tensor([4096.0] + [1.0] * 15, device=DEVICE, dtype=BF16)

    def fn(q, k, v):
        return plain(q, k, v * scale) / scale

    args = qkv(1, 2, 64, 16, dtype=BF16)
    got = evaluate(compiled(fn, kernel="template", guard=guard), args)
    assert_fused()
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))


def test_a_kernel_that_does_not_build_falls_back(monkeypatch):
    def broken(self, *args, **options):
        raise inductor_ext.KernelBuildError("out of shared memory")

    monkeypatch.setattr(inductor_ext.lowerings.Kernels, "bind", broken)
    args = qkv(1, 2, 16, 16)
    with pytest.warns(inductor_ext.InductorExtWarning, match="out of shared memory"):
        got = evaluate(compiled(plain), args)
    assert statuses() == ["declined"]
    assert all(map(torch.equal, got, evaluate(plain, args)))


def two_layers_with_one_mask(q, k, v, keep):
    for _ in range(2):
        q = (q @ k.mT / 4 + (1 - keep) * -1e9).softmax(-1) @ v
    return q


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("block_mask_states", "fused"),
        ("block_mask_lists", "fused"),
        ("score_bound", "declined"),
        ("backward_dkdv", "declined"),
    ],
)
def test_any_of_a_sites_kernels_may_fail_to_build(plant, kernel, status):
    plant(r"import triton\n", "import no_such_compiler\n", only=kernel)
    keep = (torch.arange(20, device=DEVICE) < 15).float()
    fn, args = compiled(two_layers_with_one_mask), (*qkv(1, 2, 20, 16), keep)
    with pytest.warns(inductor_ext.InductorExtWarning, match="no_such_compiler"):
        results = [evaluate(fn, args) for _ in range(3)]
    assert statuses() == [status] * 2
    for got in results:
        assert_agrees(got, *(evaluate(two_layers_with_one_mask, args, wide) for wide in (False, True)))


def test_a_nan_in_what_the_forward_saves(plant):
    plant(r"queries.row, out,", "queries.row, scaled(out, tl.where(queries.i == 3, float('nan'), 1.0)),")
    assert_rejected(plain, qkv(1, 2, 16, 16), "grad_")


def test_an_overflow_that_only_the_kernel_has(plant):
    plant(PER_KEY_GRADIENT, r"\1tl.where(tl.abs(total) > 4200, float('inf'), total)")
    args = (*qkv(1, 2, 32, 16, dtype=torch.float16), rand(1, 2, 1, 32, dtype=torch.float16))
    with pytest.warns(FusionRejectedWarning, match="grad_t0 has NaN or infinity"):
        grads = torch.autograd.grad(compiled(biased, kernel="template")(*args), args, torch.full_like(args[0], 1000))
    assert all(grad.isfinite().all() for grad in grads)


def test_a_rejected_forward_keeps_its_backward_across_a_reset(plant):
    plant(*WRONG_SCALE)
    fn, args = compiled(plain, kernel="template", on_reject="ignore"), qkv(1, 2, 16, 16)
    pending = fn(*args)
    assert statuses() == ["rejected"]
    plant("no such text", "")
    inductor_ext.reset()
    fn(*args).sum().backward()
    assert statuses() == ["fused"]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), args) for out in (pending, plain(*args))))
