"""Attention operators that are called directly, graphs that torch.export decomposed, and what is only reported."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

import inductor_ext
from tests.attention import (
    DEVICE,
    assert_fused,
    check,
    close,
    compiled,
    grid,
    qkv,
    rand,
    scores,
    without_codegen,
)

aten = torch.ops.aten
B, H, T, D = 2, 2, 12, 16
# A card has real kernels for these operators, in 16 bits alone. Elsewhere only their fake ones run.
DTYPE = torch.bfloat16


def masked(hidden):
    def reference(q, k, v):
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
        return aten._safe_softmax(scores(q, k).masked_fill(hidden, -math.inf), -1) @ v

    return reference


def lower_right_by_flash(q, k, v):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal=True, scale=0.25)[0]


def lower_right_by_efficient(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return aten._efficient_attention_forward(q, k, v, None, None, None, None, None, 0.0, 2, True)[0].transpose(1, 2)


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "offset"),
    [
        (lower_right_by_flash, 8),
        pytest.param(lower_right_by_efficient, 8, marks=pytest.mark.slow),
        pytest.param(
            lambda *args: torch._scaled_dot_product_efficient_attention(*args, None, True, is_causal=True)[0],
            0,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["flash", "efficient_forward", "efficient"],
)
def test_the_operators_behind_causal_lower_right(fn, offset):
    i, j = grid(T, 20)
    check(fn, *(rand(1, H, length, D, dtype=DTYPE) for length in (T, 20, 20)), reference=masked(j > i + offset))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "count", "codegen"),
    [((-1, 0), 4, True), ((2, 1), 4, False), ((-1, 0), 1, False), pytest.param((2, 1), 4, True, marks=pytest.mark.gpu)],
)
def test_varlen(window, count, codegen):
    """Inductor's own code finds each query's keys, where the guard does not look."""
    queries, keys = (3, 0, 9, 4)[:count], (5, 2, 9, 6)[:count]
    ends = [torch.tensor((0, *each), device=DEVICE).cumsum(0).int() for each in (queries, keys)]
    left, right = (math.inf if side < 0 else side for side in window)
    offsets = [j - i - (m - n) for n, m in zip(queries, keys) for i, j in [grid(n, m)]]
    seen = torch.block_diag(*((each >= -left) & (each <= right) for each in offsets))

    def reference(*args):
        return masked(~seen)(*(each.transpose(0, 1) for each in args)).transpose(0, 1)

    def attend(*args):
        return varlen_attn(*args, *ends, 9, 9, window_size=window)

    args = (rand(sum(lengths), H, D, dtype=DTYPE) for lengths in (queries, keys, keys))
    check(attend, *args, reference=reference, codegen=codegen)


@pytest.mark.slow
@pytest.mark.core
def test_a_graph_that_export_decomposed():
    class Block(torch.nn.Module):
        def forward(self, q, k, v, seen):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return F.scaled_dot_product_attention(out, k, v, seen)

    args = *qkv(B, H, T, D, grad=False), grid(T)[0] > grid(T)[1]  # the first row sees no key
    module = torch.export.export(Block(), args).run_decompositions().module()
    with without_codegen():
        close(compiled(module)(*args), Block()(*args))
    assert_fused(2)


@pytest.mark.slow
@pytest.mark.core
def test_dropout_an_assignment_and_a_logsumexp_that_export_decomposed():
    class Block(torch.nn.Module):
        def forward(self, q, k, v):
            s = scores(q, k)
            s[..., 1:, 1:] += 1
            return F.dropout(s.softmax(-1), 0.4) @ v, s.logsumexp(-1)

    # These values show the weights.
    args = *qkv(1, H, T, D, grad=False)[:2], torch.eye(T, device=DEVICE).expand(1, H, T, T)
    with without_codegen():
        dropped, lse = compiled(torch.export.export(Block(), args).run_decompositions().module())(*args)
    assert_fused()
    s = scores(*args[:2]) + F.pad(torch.ones(T - 1, T - 1, device=DEVICE), (1, 0, 1, 0))
    close((dropped, lse), (s.softmax(-1) * (dropped != 0) / 0.6, s.logsumexp(-1)))
    assert 0.25 < (dropped == 0).float().mean() < 0.55


@torch.library.custom_op("other_library::flash_attn_forward", mutates_args=())
def other_kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v).contiguous()


other_kernel.register_fake(lambda q, k, v: q.new_empty(q.shape))


def unused(q, k, v):
    F.scaled_dot_product_attention(q, k, v)
    return q + 1


def in_base_two(q, k, v):
    e = scores(q, k).exp2()
    return e / e.sum(-1, keepdim=True) @ v


ENERGY = torch.nn.Linear(D, 1, device=DEVICE)
REPORTED = {
    "other_library": (other_kernel, "`flash_attn_forward` runs as it is"),
    "math_operator": (lambda *args: aten._scaled_dot_product_attention_math(*args)[0], None),
    "unused": (unused, "not used"),
    "in_base_two": (in_base_two, "`exp2`"),
    "normalized": (lambda q, k, v: F.normalize(scores(q, k).exp(), 1, -1) @ v, "row sum"),
    "distances": (lambda q, k, v: (-torch.cdist(q, k)).softmax(-1) @ v, "`cdist`"),
    "summed_pairs": (lambda q, k, v: (q[..., None, :] * k[..., None, :, :]).sum(-1).softmax(-1) @ v, "`sum`"),
    "additive": (
        lambda q, k, v: ENERGY((q[..., None, :] + k[..., None, :, :]).tanh())[..., 0].softmax(-1) @ v,
        "`linear`",
    ),
    "keys_as_a_weight": (lambda q, k, v: F.linear(q, k[0, 0]).softmax(-1) @ v, "`linear`"),
}


@pytest.mark.parametrize("name", REPORTED)
def test_attention_that_is_left_alone_is_reported(name):
    fn, reason = REPORTED[name]
    (site,) = inductor_ext.explain(fn, *qkv(B, H, T, D, grad=False)).sites
    assert site.status == "matched" if reason is None else site.status == "declined" and reason in site.reason, site


def test_the_lse_of_an_operator_is_declined():
    def fn(*args):
        return aten._scaled_dot_product_flash_attention_for_cpu(*args)

    (site,) = inductor_ext.explain(fn, *(torch.randn(B, H, T, D) for _ in range(3))).sites
    assert site.status == "declined" and "used twice" in site.reason
