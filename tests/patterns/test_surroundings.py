"""What goes on around a site keeps its meaning: writes, aliases, gradient modes and other sites.

The guard is off, and would not help: it sees only the tensors that the matcher hands it.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.attention import (
    DEVICE,
    Triple,
    assert_agrees,
    assert_fused,
    biased,
    cases,
    check,
    check_declined,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    scores,
    sites,
    statuses,
    without_codegen,
)

B, H, T, D = 1, 2, 8, 8


def agrees(fn, *args, **options):
    """Whichever sites are fused."""
    with without_codegen():
        got = evaluate(compiled(fn, guard="off", **options), args)
    assert_agrees(got, evaluate(fn, args), evaluate(fn, args, wide=True))


def rotated_as_complex_numbers(q, k, v):
    turn = torch.polar(torch.ones(T, D // 2, device=DEVICE), grid(T, D // 2)[0] * 0.3 + grid(T, D // 2)[1])
    q, k = (torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turn).flatten(-2) for t in (q, k))
    return plain(q, k, v)


def output_written_through_a_view(q, k, v):
    out = plain(q, k, v)
    out.view(-1).add_(1)
    return out


def output_filled_behind_a_view(q, k, v):
    out = plain(q, k, v)
    turned = out.transpose(1, 2)
    out.fill_(2)
    return turned + q.transpose(1, 2)


def output_assigned_into_a_buffer(q, k, v):
    buffer = q.new_zeros(3, H, T, D)
    buffer[1] = plain(q, k, v)
    return buffer


def query_written_through_a_detached_alias(q, k, v):
    q = q + 1
    q.detach().mul_(2)
    return plain(q, k, v)


def query_written_without_gradients(q, k, v):
    q = q + 1
    with torch.no_grad():
        q.view(-1).clamp_(-1, 1)
    return plain(q, k, v)


def bias_written_without_gradients_in_mid_attention(q, k, v):
    bias = v + 1
    weights = (scores(q, k) + bias).softmax(-1)
    with torch.no_grad():
        bias.mul_(2)
    return weights @ v + bias


def bias_from_inference_mode(q, k, v):
    with torch.inference_mode():
        bias = v * 2
    return biased(q, k, v, bias)


def scores_added_into_the_bias(q, k, v):
    bias = v * 2
    bias += scores(q, k)
    return bias.softmax(-1) @ v


def operands_turned_in_place(q, k, v):
    k = k + 1
    k.transpose_(-1, -2)
    return (q @ k).softmax(-1) @ v


def hooks_before_and_after(q, k, v):
    q, k = q * 0.5, k * 0.5
    q.register_hook(lambda grad: grad * 3)
    out = plain(q, k, v)
    k.register_hook(lambda grad: -grad)
    return out


def custom_gradients_on_every_side(q, k, v):
    return Triple.apply(biased(Triple.apply(q), k, v, Triple.apply(v * 2)))


@pytest.mark.core
@cases(
    rotated_as_complex_numbers,
    output_written_through_a_view,
    output_filled_behind_a_view,
    output_assigned_into_a_buffer,
    query_written_through_a_detached_alias,
    query_written_without_gradients,
    bias_written_without_gradients_in_mid_attention,
    scores_added_into_the_bias,
    operands_turned_in_place,
    custom_gradients_on_every_side,
)
def test_one_site(fn):
    check(fn, *qkv(B, H, T, D), guard="off")


@cases(hooks_before_and_after, bias_from_inference_mode)
def test_what_may_break_the_graph(fn):
    agrees(fn, *qkv(B, H, T, D), fullgraph=False)
    assert_fused()


@pytest.mark.core
def test_inputs_that_are_parts_of_one_buffer():
    def fn(q, k, v, keys, values):
        keys.copy_(k)
        values.copy_(v)
        return plain(q, keys, values)

    args = qkv(B, H, T, D, grad=False)
    with without_codegen():
        got = compiled(fn, guard="off")(*args, *torch.zeros(2, B, H, T, D, device=DEVICE))
    assert_fused()
    torch.testing.assert_close(got, plain(*args))


def finished_in_reverse(q, k, v):
    hidden = q[..., 0].unsqueeze(-2) > 1
    first, second = (scores(a, k).masked_fill(hidden, -math.inf).softmax(-1) for a in (q, v))
    return second @ v, first @ v


def first_output_overwritten(q, k, v):
    out = plain(q, k, v)
    weights = (scores(q, k) + out).softmax(-1)
    out *= 3
    return weights @ v + out


def first_output_as_a_bias(q, k, v):
    s = scores(q, k)
    s.masked_fill_(grid(T)[1] > grid(T)[0], -math.inf)
    return (s.softmax(-1) @ v + scores(v, k)).softmax(-1) @ v


@pytest.mark.core
@cases(finished_in_reverse, first_output_overwritten, first_output_as_a_bias)
def test_two_sites(fn):
    check(fn, *qkv(B, H, T, D), count=2, guard="off")


def test_a_softmax_of_a_sites_output():
    def fn(q, k, v):
        s = scores(q, k)
        s *= 3
        return (s.softmax(-1) @ v).softmax(-1) @ v

    agrees(fn, *qkv(B, H, T, D))
    assert statuses()[0] == "fused"


def test_dropout_on_only_part_of_the_weights():
    def fn(q, k, v):
        weights = scores(q, k).softmax(-1)
        return (F.dropout(weights * 2, 1.0) + weights) @ v

    check_declined(fn, *qkv(B, H, T, D), reason="dropout")


@pytest.mark.parametrize(
    "drop",
    [F.dropout2d, lambda p, rate: p * (torch.rand_like(p[..., :1, :1]) > rate) * 2],
    ids=["dropout2d", "by_hand"],
)
def test_dropout_of_whole_heads(drop):
    q, k, v = qkv(4, 4, T, D, grad=False)
    with without_codegen():
        got = compiled(lambda q, k, v: drop(scores(q, k).softmax(-1), 0.5) @ v, guard="off")(q, k, v)
    kept = got.abs().sum((2, 3), keepdim=True) > 0
    assert sites() and 0 < kept.sum() < 16
    torch.testing.assert_close(got, plain(q, k, v) * kept * 2)


def test_dropout_in_place():
    def fn(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.5, inplace=True) @ v

    q, k, _ = qkv(B, H, T, D, grad=False)
    with without_codegen():
        got = compiled(fn, guard="off")(q, k, torch.eye(T, device=DEVICE).expand(B, H, T, T))
    assert_fused()
    assert 0.25 < (got == 0).float().mean() < 0.75
    torch.testing.assert_close(got, scores(q, k).softmax(-1) * (got != 0) * 2)


def test_in_the_branches_of_a_cond():
    def fn(q, k, v):
        return torch.cond(q.sum() > 0, plain, lambda q, k, v: plain(k, q, v), (q, k, v))

    agrees(fn, *qkv(B, H, T, D))
    assert sorted(statuses()) == ["fused", "matched"]


def test_in_a_loop_whose_state_comes_to_need_a_gradient():
    from torch._higher_order_ops.scan import scan

    def step(state, k):
        return plain(state, k, k), k.sum()

    def reference(keys):
        return plain(plain(torch.ones_like(keys[0]), keys[0], keys[0]), keys[1], keys[1])

    def fn(keys):
        return scan(step, torch.ones_like(keys[0]), keys)[0]

    keys = rand(2, H, T, D)
    if not torch.allclose(evaluate(fn, [keys])[1], evaluate(reference, [keys])[1], atol=1e-4):
        pytest.skip("this torch's own scan loses the gradient")
    torch._dynamo.reset()
    check(fn, keys, reference=reference, guard="off")


def test_a_checkpoint_under_autocast_with_a_mask_from_outside():
    def fn(q, k, v):
        bias = torch.full((T, T), -math.inf, device=DEVICE).triu(1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=q.dtype != torch.float64):
            return checkpoint(biased, q, k, v, bias, use_reentrant=False)

    check(fn, *qkv(B, H, T, D), guard="off")


def test_wholly_in_inference_mode():
    with torch.inference_mode():
        check(plain, *qkv(B, H, T, D, grad=False), guard="off")


def test_plain_tensors_under_a_transform():
    def fn(q, k, v):
        return torch.vmap(lambda row: plain(q, k, v) * row)(v[0, 0])

    check_declined(fn, *qkv(B, H, T, D), reason="torch.func")


def test_forward_mode_derivatives():
    from torch.autograd import forward_ad

    def fn(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(plain(forward_ad.make_dual(q, v), k, v)).tangent

    check_declined(fn, *qkv(B, H, T, D, grad=False), reason="torch.func")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda s, x: s * x,
        lambda s, x: (s / x).tanh() * x,
        lambda s, x: s.clamp(max=x),
        lambda s, x: s.masked_fill(s < 0, x) / math.sqrt(s.shape[-1]),
    ],
    ids=["scale", "soft_cap", "clamp", "fill"],
)
def test_floats_and_sizes_that_change_between_calls(change):
    def fn(q, k, v, x):
        return change(q @ k.mT, x).softmax(-1) @ v

    with without_codegen():
        run = compiled(fn, dynamic=True, guard="off")
        for length, x in ((5, 0.5), (9, 1.5)):
            args = (*qkv(3, H, length, D), x)
            assert_agrees(evaluate(run, args), evaluate(fn, args), evaluate(fn, args, wide=True))
    assert set(statuses()) == {"fused"}


def test_a_length_that_the_data_decides():
    def fn(q, k, v, keep):
        return plain(q, k[:, :, keep], v[:, :, keep])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), without_codegen():
        run = compiled(fn, guard="off")
        for count in (5, 1, 0):
            args = (*qkv(B, H, T, D), torch.arange(T, device=DEVICE) < count)
            torch.testing.assert_close(evaluate(run, args), evaluate(fn, args))
    assert_fused()


def test_a_scale_that_the_data_decides():
    def fn(q, k, v, scale):
        return (q @ k.mT * scale.item()).softmax(-1) @ v

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(fn, *qkv(B, H, T, D), rand(grad=False), guard="off")
