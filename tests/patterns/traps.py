"""Small inputs on which attention fusions go wrong, for `test_traps.py`.

`CASES[name](device)` gives a function and its arguments; what eager makes of them is right. Builders are seeded,
so call one again for a second copy: `clone()` would lose the odd strides that some cases are about. If the function
has `later_calls`, those arguments go to the same compiled function afterwards.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tests.attention import biased, plain

CASES = {}
INF = float("inf")


def case(build):
    CASES[build.__name__] = build
    return build


class Rand:
    """Seeded tensors, with the same values on every device."""

    def __init__(self, device, dtype=torch.float32):
        self.device, self.dtype, self.gen = device, dtype, torch.Generator().manual_seed(7)

    def __call__(self, *shape, std=1.0, mean=0.0, grad=True):
        x = torch.randn(shape, generator=self.gen) * std + mean
        return x.to(self.device, self.dtype).requires_grad_(grad)

    def qkv(self, *shape, **kw):
        return tuple(self(*shape, **kw) for _ in range(3))


def calls(fn, first, *later):
    def wrapped(*args):
        return fn(*args)

    wrapped.later_calls = later
    return wrapped, first


# ---------------------------------------------------------------- what the matcher takes for attention


@case
def key_permuted_once(device):
    """K goes (B,T,H,D)->(B,H,D,T) in one permute; with T == H a misread permute still fits."""

    def fn(q, k, v):
        q, v = q.transpose(1, 2), v.transpose(1, 2)
        return ((q @ k.permute(0, 2, 3, 1)) * 0.25).softmax(-1) @ v

    return fn, Rand(device).qkv(1, 4, 4, 16)  # batch 1: no clone appears in the graph


@case
def softmax_over_queries(device):
    """Slot-attention style: the softmax runs over the query axis of a square score matrix."""

    def fn(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-2) @ v

    return fn, Rand(device).qkv(2, 2, 8, 16)


@case
def learned_scale(device):
    """The divisor is a 0-d tensor that wants a gradient and changes value (and sign) between calls."""
    r = Rand(device)

    def fn(q, k, v, bias, temp):
        return (q @ k.transpose(-2, -1) / temp + bias).softmax(-1) @ v

    def args(t):
        return (*r.qkv(2, 2, 8, 16), r(8, 8, grad=False), r(std=0.0, mean=t))

    return calls(fn, args(3.0), args(-5.0))


@case
def unusual_constant_scale(device):
    """GPT-2 spelling with a divisor other than sqrt(head_dim), which a rewrite may assume."""

    def fn(q, k, v, keep):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        s = q @ k.transpose(-1, -2) / torch.full((), 1.5, device=q.device)
        s = torch.where(keep, s, torch.full((), torch.finfo(s.dtype).min, device=q.device))
        return F.dropout(s.softmax(-1), 0.1, training=False) @ v, k, v

    keep = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=device).tril()
    return fn, (*Rand(device).qkv(2, 8, 2, 16), keep)


@case
def bool_added_as_number(device):
    """A bool tensor ADDED to the scores means +1 or +0, not keep or drop."""

    def fn(q, k, v, flag):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        return biased(q, k, v, flag)

    flag = torch.ones(2, 1, 8, 8, dtype=torch.bool, device=device).tril()
    return fn, (*Rand(device).qkv(2, 8, 2, 16), flag)


@case
def mild_fill_value(device):
    """masked_fill with -2: the filled keys keep real weight, so this is no hard mask."""

    def fn(q, k, v, present):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        s = q @ k.transpose(-2, -1) / 4.0
        gone = (present == 0).view(2, 1, 1, 8).expand_as(s)
        return s.masked_fill(gone, torch.full((), -2.0, device=s.device)).softmax(-1) @ v

    present = torch.ones(2, 8, device=device)
    present[0, 5:] = present[1, 3:] = 0
    return fn, (*Rand(device).qkv(2, 8, 2, 16), present)


@case
def weights_used_twice(device):
    """The probabilities are also an output, so a second gradient flows into the softmax."""

    def fn(q, k, v):
        p = (q @ k.transpose(-2, -1) / 4.0).softmax(-1)
        return p @ v, p.mean(1)

    return fn, Rand(device).qkv(2, 2, 8, 16)


@case
def strided_operands(device):
    """Packed QKV with last-dim stride 3, a transposed bias, and a view that needs eager's layout."""
    r = Rand(device)

    def fn(packed, bias):
        q, k, v = packed.transpose(1, 2).unbind(-1)
        return biased(q, k, v, bias.transpose(-1, -2)).view(4, -1)

    return fn, (r(2, 9, 2, 16, 3), r(1, 2, 9, 9))


@case
def only_bias_needs_grad(device):
    """Frozen Q/K/V and a learned broadcast bias: softmax statistics must be saved all the same."""
    r = Rand(device)

    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)

    return fn, (*r.qkv(2, 2, 9, 16, grad=False), r(1, 2, 9, 9))


@case
def dropout_invariants(device):
    """Dropout, by facts no RNG changes: rate, rescaling, fresh masks, same mask in the backward."""
    r = Rand(device)

    def attend(q, k, v):
        return F.dropout((q @ k.transpose(-2, -1) / 4.0).softmax(-1), 0.25, training=True) @ v

    def fn(q, k, eye, gain):
        a, b = attend(q, k, eye * gain), attend(q, k, eye * gain).detach()
        a0 = a.detach()  # V is the identity, so this is the dropped probability matrix
        facts = torch.stack(
            [(a0 == 0).float().mean(), a0.sum(-1).mean(), ((a0 == 0) != (b == 0)).float().mean()]
        )  # 1/4, 1, 3/8
        # a is linear in gain (== 1): the first two terms cancel, in the gradient too, iff masks agree
        return (facts * 8).round(), a - a0 * gain + gain

    eye = torch.eye(32, device=device).repeat(2, 2, 1, 1)
    q, k = (r(2, 2, 32, 32, std=0.3, grad=False) for _ in range(2))
    return fn, (q, k, eye, r(2, 2, 1, 32, std=0.0, mean=1.0))


# ---------------------------------------------------------------- masks and numerics


def left_padded(device, fill):
    bias = torch.full((2, 1, 8, 8), fill, device=device).triu(1)
    bias[1, :, :, :3] = fill  # queries 0..2 of the second sequence now see nothing
    return bias


@case
def dead_rows_inf(device):
    """Rows masked wholly with -inf are NaN by hand but 0 in SDPA; the first call has no such row."""
    r = Rand(device)
    return calls(
        biased,
        (*r.qkv(2, 2, 8, 16), torch.zeros(2, 1, 8, 8, device=device)),
        (*r.qkv(2, 2, 8, 16), left_padded(device, -INF)),
    )


@case
def dead_rows_finfo_min(device):
    """Rows wholly at finfo.min are uniform; max + log(sum) loses log(n), so a saved LSE is wrong."""
    bias = left_padded(device, torch.finfo(torch.float32).min)
    return biased, (*Rand(device).qkv(2, 2, 8, 16), bias)


@case
def fp32_bias_half_inputs(device):
    """fp16 Q/K/V with an fp32 bias of -1e9: casting the bias to fp16 turns it into -inf."""

    def fn(q, k, v, bias):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        p = (q @ k.transpose(-2, -1) / 4.0 + bias).softmax(-1)
        return F.dropout(p, 0.1, training=False).to(v.dtype) @ v

    return fn, (*Rand(device, torch.float16).qkv(2, 8, 2, 16), left_padded(device, -1e9))


@case
def huge_logits(device):
    """One-hot logits near 1e10: fma(s, scale, -max) is far from 0 at the top; dQ and dK must be 0."""
    r = Rand(device)

    def fn(q, k, v):
        return (q @ k.transpose(-2, -1) * 0.3).softmax(-1) @ v

    return fn, (r(1, 2, 8, 16, std=1e5), r(1, 2, 8, 16, std=1e5), r(1, 2, 8, 16))


@case
def nan_query_row(device):
    """A NaN in one query must come out as NaN in that row, not be mistaken for a masked row."""
    q, k, v = Rand(device).qkv(1, 2, 8, 16, grad=False)
    q[0, 0, 3, 5] = float("nan")
    return plain, (q, k, v)


@case
def bf16_delta_native(device):
    """All-bf16 attention with tied scores: eager's dS sums to 0 per row, a rounded-O delta's does not."""
    r = Rand(device, torch.bfloat16)
    k = r(1, 2, 32, 16, grad=False)
    k[..., 0] = 64.0  # shared by all keys, so the true dQ is 0 in this channel
    return plain, (r(1, 2, 32, 16, std=0.0), k.requires_grad_(), r(1, 2, 32, 16, mean=32.0))


# ---------------------------------------------------------------- flex_attention


def causal(b, h, i, j):
    return i >= j


@case
def flex_ragged_tail(device):
    """Length 131 with a mask, a table of just that size, and a score_mod that explodes on padding."""
    r = Rand(device)
    blocks = create_block_mask(causal, None, None, 131, 131, device=device)

    def fn(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j] + (i - j), blocks)

    return fn, (*r.qkv(1, 1, 131, 16), r(131, grad=False))


@case
def flex_odd_wide_heads(device):
    """Head sizes 24 (QK) and 264 (V) in fp32: unequal, not powers of two, hard on shared memory."""
    r = Rand(device)

    def fn(q, k, v):
        return flex_attention(q, k, v)

    return fn, (r(1, 2, 20, 24), r(1, 2, 20, 24), r(1, 2, 20, 264))


@case
def flex_captured_grads(device):
    """Gradients into a captured per-head gain and a relative-position table hit by many (i, j) pairs."""
    r = Rand(device)

    def fn(q, k, v, gain, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s * gain[h] + table[h, i - j + 19])

    return fn, (*r.qkv(2, 2, 20, 16), r(2, std=0.1, mean=0.7), r(2, 39))


@case
def flex_offsets_past_int32(device):
    """Tiny K, but its rows lie 2**27 elements apart (4.3 GiB: untouched on CPU, real on CUDA)."""
    r = Rand(device, torch.bfloat16)
    q, small, v = r.qkv(1, 1, 18, 16)
    k = torch.empty_strided(small.shape, (16, 16, 2**27, 1), dtype=small.dtype, device=device)
    k.copy_(small.detach())

    def fn(q, k, v):
        return flex_attention(q, k, v)

    return fn, (q, k.requires_grad_(), v)


@case
def flex_lse_merge(device):
    """Two halves of the keys merged by their LSEs: needs natural-log units and a gradient via LSE."""

    def fn(q, k, v):
        (a, x), (b, y) = (
            flex_attention(q, k[:, :, s], v[:, :, s], return_aux=AuxRequest(lse=True))
            for s in (slice(0, 9), slice(9, None))
        )
        w = torch.sigmoid(x.lse - y.lse).unsqueeze(-1)
        return w * a + (1 - w) * b, x.lse

    return fn, Rand(device).qkv(1, 2, 20, 16)


@case
def flex_changing_shapes(device):
    """Batch and length change between calls, and the score_mod closes over the symbolic length."""
    r = Rand(device)

    def fn(q, k, v):
        n = k.size(2)
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j < n // 2, s, s - 1.0))

    return calls(fn, r.qkv(2, 2, 32, 16), r.qkv(3, 2, 48, 16), r.qkv(4, 2, 37, 16))
