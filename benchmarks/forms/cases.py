"""Each form as people write it, at a real size. All are causal, but for the bias on a slice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from benchmarks.workloads import BF16, grid, is_causal, qkv, scores

Outputs = tuple[Tensor, ...]
Function = Callable[..., Outputs]


@dataclass(frozen=True)
class Size:
    device: str
    batch: int = 4
    heads: int = 16
    length: int = 2048
    width: int = 64

    def operands(self) -> list[Tensor]:
        return qkv(self.device, self.batch, self.heads, self.length, self.width)


@dataclass(frozen=True)
class Form:
    args: list[Tensor]
    plain: Function
    bare: Function | None = None  # the same site without its statistics
    exact: Function | None = None  # for float64, if `plain` does not take that
    train: bool = True
    needs_card: bool = False  # under stock Inductor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _causal_scores(q: Tensor, k: Tensor) -> Tensor:
    i, j = grid(q.device, q.shape[-2])
    return _wide(scores(q, k)).masked_fill(i < j, -math.inf)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
    return (_causal_scores(q, k).softmax(-1).to(v.dtype) @ v,)


def _with_reader(read: Callable[[Tensor, Tensor], Tensor], size: Size) -> Form:
    """`read` gets the scores and the weights."""

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        s = _causal_scores(q, k)
        p = s.softmax(-1).to(v.dtype)
        return p @ v, read(s, p)

    return Form(size.operands(), plain, bare=_causal)


def flex_lse(size: Size) -> Form:
    blocks = create_block_mask(is_causal, None, None, size.length, size.length, size.device)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        results: Any = flex_attention(q, k, v, block_mask=blocks, return_aux=AuxRequest(lse=True))
        return (results[1].lse,)

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        return (_causal_scores(q, k).logsumexp(-1),)

    return Form([each.detach() for each in size.operands()], plain, exact=exact, train=False, needs_card=True)


def two_values(size: Size) -> Form:
    def plain(q: Tensor, k: Tensor, v: Tensor, other: Tensor) -> Outputs:
        p = _causal_scores(q, k).softmax(-1).to(v.dtype)
        return p @ v, p @ other

    return Form([*size.operands(), size.operands()[0]], plain)


def nan_to_num(size: Size) -> Form:
    """Left padding leaves rows with no key."""
    padding = torch.arange(size.length, device=size.device) < size.length // 8

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        return (_causal_scores(q, k).masked_fill(padding, -math.inf).softmax(-1).nan_to_num().to(v.dtype) @ v,)

    return Form(size.operands(), plain)


def slice_bias(size: Size) -> Form:
    """A class token takes no position bias."""

    def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Outputs:
        s = scores(q, k)
        s[:, :, 1:, 1:] += bias
        return (s.softmax(-1) @ v,)

    bias = torch.randn(size.heads, size.length - 1, size.length - 1, device=size.device, dtype=BF16)
    return Form([*size.operands(), bias.requires_grad_()], plain)


def packed(size: Size, is_jagged: bool) -> Form:
    """Each row of the batch is cut into sequences of an eighth, a quarter and five eighths."""
    lengths = [size.length * eighths // 8 for eighths in (1, 2, 5)] * size.batch
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=size.device, dtype=torch.int32)
    least, most = min(lengths), max(lengths)

    def jagged(*args: Tensor) -> Outputs:
        nested = (torch.nested.nested_tensor_from_jagged(x, offsets, min_seqlen=least, max_seqlen=most) for x in args)
        q, k, v = (each.transpose(1, 2) for each in nested)
        return (F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).values(),)

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        return (varlen_attn(q, k, v, offsets, offsets, most, most, window_size=(-1, 0)),)  # type: ignore[return-value]

    def exact(*args: Tensor) -> Outputs:
        sequences = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in args), strict=True)
        return (torch.cat([_causal(*each)[0] for each in sequences], 2)[0].transpose(0, 1),)

    rows = [each.detach().transpose(1, 2).flatten(0, 1).contiguous().requires_grad_() for each in size.operands()]
    return Form(rows, jagged if is_jagged else varlen, exact=exact, needs_card=True)


def lower_right(size: Size) -> Form:
    """The last quarter of a prompt, against all of its keys."""
    queries = size.length // 4
    bias = causal_lower_right(queries, size.length)
    args = qkv(size.device, size.batch, size.heads, queries, size.width, sk=size.length)
    return Form(args, lambda q, k, v: (F.scaled_dot_product_attention(q, k, v, bias),))


def exported(size: Size) -> Form:
    class Block(torch.nn.Module):
        def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Outputs:
            return (F.scaled_dot_product_attention(q, k, v, is_causal=True),)

    args = size.operands()
    return Form(args, torch.export.export(Block(), tuple(args)).run_decompositions().module(), exact=_causal)


FORMS: dict[str, Callable[[Size], Form]] = {
    "lse": partial(_with_reader, lambda s, p: s.logsumexp(-1)),
    "row_max": partial(_with_reader, lambda s, p: s.detach().amax(-1)),
    "z_loss": partial(_with_reader, lambda s, p: s.logsumexp(-1).square().mean()),
    "largest_logit": partial(_with_reader, lambda s, p: s.detach().amax((0, 2, 3))),
    "key_sums": partial(_with_reader, lambda s, p: p.detach().sum(-2)),
    "entropy": partial(_with_reader, lambda s, p: torch.special.entr(p.detach()).sum(-1)),
    "mean_weights": partial(_with_reader, lambda s, p: p.mean(1)),
    "weights": partial(_with_reader, lambda s, p: p),
    "flex_lse": flex_lse,
    "two_values": two_values,
    "nan_to_num": nan_to_num,
    "slice_bias": slice_bias,
    "jagged": partial(packed, is_jagged=True),
    "varlen": partial(packed, is_jagged=False),
    "lower_right": lower_right,
    "exported": exported,
}
