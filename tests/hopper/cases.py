"""Sites for the Hopper kernels, each as a description and as plain torch code."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from inductor_ext.ir import KEY, PROB, QUERY, SCORE, Attention, Captured, Expr, Operand, batch_axis
from inductor_ext.ir.expr import FLOAT, apply, const, index, load
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs

ROW, COLUMN, BATCH, HEAD = index(QUERY), index(KEY), index(batch_axis(0)), index(batch_axis(1))
HIDDEN = const(-math.inf)


@dataclass(frozen=True)
class Sizes:
    batch: int = 2
    heads: int = 3
    group: int = 1  # query heads for each key head
    queries: int = 384
    keys: int = 384
    width: int = 64
    value_width: int = 0  # 0: the same
    dtype: torch.dtype = torch.bfloat16
    interleaved: bool = False  # heads inside positions, as after a projection
    device: str = "cpu"

    def random(self, *shape, grad=False):
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=grad)


@dataclass
class Site:
    """`score` and `plain` take the scaled score. `plain(s, i, j, *captured)` works on `[b, h, g, i, j]`."""

    score: Callable[[Expr], Expr] = lambda s: s
    plain: Callable = lambda s, i, j: s
    captured: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    weigh: Callable = lambda p, *captured: p


def read(slot, tensor, *indices):
    return load(slot, tensor.dtype, *indices)


def hide_unless(keep, s):
    return apply("where", keep, s, HIDDEN)


def add_mask(s, mask, dtype):
    return Expr("absorb", FLOAT, (apply("add", s, mask),), dtype)


def additive(keep, z):
    return torch.zeros(keep.shape, device=z.device, dtype=z.dtype).masked_fill(~keep, torch.finfo(z.dtype).min)


def plus_mask(s, mask):
    """In the operands' type the lowest number swallows the score."""
    return torch.where(mask < -4096, s - s.detach() + mask, s + mask)


def grid(z):
    return torch.arange(z.queries, device=z.device)[:, None], torch.arange(z.keys, device=z.device)


def dense(z):
    return Site()


def causal(z, **options):
    shift = max(z.keys - z.queries, 0)
    return Site(
        lambda s: hide_unless(apply("le", COLUMN, index(QUERY + shift)), s),
        lambda s, i, j: s.masked_fill(j > i + shift, -math.inf),
        options=options,
    )


def causal_dropout(z):
    return causal(z, dropout=0.1)


def with_lse(z):
    return causal(z, returns_lse=True)


def window(z):
    """With more queries than keys, the last rows see nothing."""
    return Site(
        lambda s: hide_unless(apply("le", apply("abs", index(QUERY - KEY)), index(70)), s),
        lambda s, i, j: s.masked_fill((i - j).abs() > 70, -math.inf),
        options={"zero_dead_rows": True},
    )


def padding_dropout(z):
    lengths = torch.randint(z.keys // 4, z.keys + 1, (z.batch, 1), device=z.device)
    mask = additive(grid(z)[1] < lengths, z)
    return Site(
        lambda s: add_mask(s, read(0, mask, BATCH, COLUMN), z.dtype),
        lambda s, i, j, mask: plus_mask(s, mask[:, None, None, None]),
        [mask],
        {"dropout": 0.1},
    )


def stored_mask(z, keep=None):
    i, j = grid(z)
    mask = additive(((j <= i) & (i - j < z.keys // 4 + z.queries - z.keys) if keep is None else keep), z)
    mask = mask.expand(z.batch, z.queries, z.keys).contiguous()
    return Site(
        lambda s: add_mask(s, read(0, mask, BATCH, ROW, COLUMN), z.dtype),
        lambda s, i, j, mask: plus_mask(s, mask[:, None, None]),
        [mask],
    )


def left_padding(z):
    """The first rows are wholly at the lowest number, and attend to all keys alike."""
    i, j = grid(z)
    return stored_mask(z, (j <= i) & (j >= torch.arange(z.batch, device=z.device)[:, None, None] * 150))


def boolean_mask(z):
    i, j = grid(z)
    keep = (j <= i) & (torch.rand(z.queries, z.keys, device=z.device) < 0.7) | (j == 0)
    return Site(
        lambda s: hide_unless(read(0, keep, ROW, COLUMN), s),
        lambda s, i, j, keep: s.masked_fill(~keep, -math.inf),
        [keep],
    )


def softcap(z):
    i, j = grid(z)
    mask = additive(j <= i, z)

    def score(s):
        capped = apply("mul", apply("tanh", apply("mul", s, const(1 / 50))), const(50.0))
        return add_mask(capped, read(0, mask, ROW, COLUMN), z.dtype)

    return Site(score, lambda s, i, j, mask: plus_mask(torch.tanh(s / 50) * 50, mask), [mask])


def alibi(z):
    slopes = torch.exp2(-torch.arange(1, z.heads + 1, device=z.device) / 2)
    bias = apply("mul", read(0, slopes, HEAD), Expr("cast", FLOAT, (index(KEY - QUERY),)))
    return Site(
        lambda s: hide_unless(apply("le", COLUMN, ROW), apply("add", s, bias)),
        lambda s, i, j, slopes: (s + slopes[:, None, None, None] * (j - i)).masked_fill(j > i, -math.inf),
        [slopes],
    )


def learned_bias(z):
    bias = z.random(z.heads, z.queries, z.keys, grad=True)
    return Site(
        lambda s: apply("add", s, read(0, bias, HEAD, ROW, COLUMN)), lambda s, i, j, bias: s + bias[:, None], [bias]
    )


def pair_bias(z):
    pair = z.random(z.heads, z.queries, z.keys, grad=True)
    pad = (-1e9 * (torch.rand(z.batch, z.keys, device=z.device) < 0.1)).to(z.dtype)
    return Site(
        lambda s: apply("add", apply("add", s, read(0, pad, BATCH, COLUMN)), read(1, pair, HEAD, ROW, COLUMN)),
        lambda s, i, j, pad, pair: s + pad[:, None, None, None] + pair[:, None],
        [pad, pair],
    )


def relative_table(z):
    table = z.random(z.queries + z.keys)
    return Site(
        lambda s: apply("add", s, read(0, table, index(KEY - QUERY + z.queries))),
        lambda s, i, j, table: s + table[j - i + z.queries],
        [table],
    )


def documents(z):
    length = max(z.queries, z.keys)
    ids = (torch.rand(z.batch, length, device=z.device) < 8 / length).cumsum(-1)
    same = apply("eq", read(0, ids, BATCH, ROW), read(1, ids, BATCH, COLUMN))

    def plain(s, i, j, ids, _):
        return s.masked_fill((ids[:, i] != ids[:, None, j])[:, None, None] | (j > i), -math.inf)

    site = Site(lambda s: hide_unless(apply("and", same, apply("le", COLUMN, ROW)), s), plain, [ids, ids])
    site.options["zero_dead_rows"] = True
    return site


def top_k(z):
    bias = z.random(z.batch, z.heads, z.keys, grad=True)
    kept = torch.rand(bias.shape, device=z.device) < 0.5
    kept[..., 0] = True
    keep = apply("and", read(1, kept, BATCH, HEAD, COLUMN), apply("le", COLUMN, ROW))
    lowest = torch.finfo(z.dtype).min

    def plain(s, i, j, bias, kept):
        return plus_mask(s, torch.where(kept[:, :, None, None] & (j <= i), bias[:, :, None, None], lowest))

    mask = apply("where", keep, read(0, bias, BATCH, HEAD, COLUMN), const(lowest))
    return Site(lambda s: add_mask(s, mask, z.dtype), plain, [bias, kept])


def sinks(z):
    site, sink = stored_mask(z, torch.ge(*grid(z))), z.random(z.heads, grad=True)

    def plain(s, i, j, mask, sink):
        return torch.cat([site.plain(s, i, j, mask), sink.view(-1, 1, 1, 1).expand(*s.shape[:-1], 1)], -1)

    options = {"sink": read(1, sink, HEAD)}
    return Site(site.score, plain, [*site.captured, sink], options, lambda p, *captured: p[..., :-1])


def head_mask(z):
    gate = z.random(z.heads)
    options = {"weight": apply("mul", PROB, read(0, gate, HEAD))}
    return Site(lambda s: s, lambda s, i, j, gate: s, [gate], options, lambda p, gate: p * gate.view(-1, 1, 1, 1))


def operand(z, group, length, width):
    if z.interleaved:
        return z.random(z.batch, length, z.heads, group, width).permute(0, 2, 3, 1, 4)
    return z.random(z.batch, z.heads, group, length, width)


def describe(site, z, trained="qkv"):
    """The description and the inputs of a site, without a block map."""
    value_width = z.value_width or z.width
    spans = (True, True, z.group == 1)
    attention = Attention(
        Operand(z.dtype, z.width, (True, True, True), "q" in trained),
        Operand(z.dtype, z.width, spans, "k" in trained),
        Operand(z.dtype, value_width, spans, "v" in trained),
        site.score(apply("mul", SCORE, const(z.width**-0.5))),
        captured=tuple(Captured(each.dtype, each.dim(), each.requires_grad) for each in site.captured),
        **site.options,
    )
    query = operand(z, z.group, z.queries, z.width)
    key, value = operand(z, 1, z.keys, z.width), operand(z, 1, z.keys, value_width)
    seed = torch.randint(2**62, (1,), device=z.device) if attention.dropout else None
    captured = [each.detach() for each in site.captured]
    return attention, Inputs((z.batch, z.heads, z.group), query, key, value, captured, (), seed)


def allocate(attention, inputs, z):
    """Outputs and gradients, full of NaN so that an element which is never written shows."""
    out = operand(z, z.group, z.queries, attention.value.width)
    shapes = [out.shape, out.shape[:-1], out.shape[:-1]]
    saved = [torch.full(shape, math.nan, device=z.device) for shape in shapes]
    lse, row_max = (torch.full_like(saved[1], math.nan) if attention.returns_lse else None for _ in range(2))
    outputs = Outputs(torch.full_like(out, math.nan), saved, lse, row_max)

    parts = [attention.query, attention.key, attention.value, *attention.captured]
    tensors = [inputs.query, inputs.key, inputs.value, *inputs.captured]
    found = [torch.full_like(each, math.nan) if part.needs_grad else None for part, each in zip(parts, tensors)]
    upstream_lse = torch.randn_like(lse) if attention.returns_lse else None
    return outputs, Gradients(out, upstream_lse, *found[:3], found[3:])
