"""Decompositions of the operators behind SDPA and `varlen_attn`, for code that calls them directly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace.decompositions import attend, with_strides
from inductor_ext.patterns.trace.graph import info, opaque
from inductor_ext.patterns.trace.recorder import Recorder

_TOP_LEFT, _LOWER_RIGHT = 1, 2  # values of `custom_mask_type`


def _hidden_by_diagonal(query: Tensor, key: Tensor, corner: int) -> Tensor | None:
    if not corner:
        return None
    rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
    return columns > (rows + (key.shape[-2] - query.shape[-2]) if corner == _LOWER_RIGHT else rows)[:, None]


def _results(
    recorder: Recorder,
    operands: tuple[Tensor, Tensor, Tensor],
    hidden: Tensor | None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    to_output: Callable[[Tensor], Tensor] = lambda out: out,
) -> tuple[Any, ...]:
    """`operands` have their heads first. The other results count as uses of the scores that no site serves."""
    output, *others = recorder.origin.meta["example_value"]
    with torch.autocast(output.device.type, enabled=False):
        query, key, value = (each.to(output.dtype) for each in operands)
        found, scores = attend(recorder, query, key, value, bias, hidden, dropout_p, scale, is_grouped=True)
        found = with_strides(recorder, to_output(found), output.stride())

    def stand_in(like: Any) -> Any:
        if isinstance(like, Tensor):
            with recorder.paused():
                like = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            recorder.bind(like, opaque, (recorder.read(scores),))
        return like

    return found, *map(stand_in, others)


def flash(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Unlike the others, its causal mask ends in the lower right corner."""
    hidden = _hidden_by_diagonal(query, key, _LOWER_RIGHT * is_causal)
    return _results(recorder, (query, key, value), hidden, None, dropout_p, scale)


def flash_for_cpu(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Any, ...]:
    hidden = _hidden_by_diagonal(query, key, _TOP_LEFT * is_causal)
    return _results(recorder, (query, key, value), hidden, attn_mask, dropout_p, scale)


def efficient_or_cudnn(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    return flash_for_cpu(recorder, query, key, value, dropout_p, is_causal, attn_mask=attn_bias, scale=scale)


def efficient_forward(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    if any(each is not None for each in (cu_seqlens_q, cu_seqlens_k, seqlen_k, window_size)):
        raise Decline("it gives lengths or a window to a private operator of torch", advice="call `varlen_attn`")
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    hidden = _hidden_by_diagonal(query, key, custom_mask_type)
    return _results(recorder, (query, key, value), hidden, bias, dropout_p, scale, lambda out: out.transpose(1, 2))


def varlen(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
) -> tuple[Any, ...]:
    """One attention over all the packed sequences, in which each query sees a range of keys."""
    left, right = (math.inf if side < 0 else side for side in window_size or (-1, -1))
    right = 0 if is_causal else right
    rows, columns = (torch.arange(each.shape[0], device=query.device, dtype=cu_seq_q.dtype) for each in (query, key))
    ends = cu_seq_q[1:]
    # Not `searchsorted`: on a card, Inductor in torch 2.11 reads a view of the boundaries without its offset.
    starts_here = ends.new_zeros(query.shape[0] + 1).index_add(0, ends[:-1], torch.ones_like(ends[:-1]))
    sequence = starts_here.cumsum(0)[:-1]
    start, end = cu_seq_k[sequence], cu_seq_k[sequence + 1]
    diagonal = rows + end - ends[sequence]  # it ends in each sequence's lower right corner
    start = start if left == math.inf else start.maximum(diagonal - left)
    end = end if right == math.inf else end.minimum(diagonal + right + 1)
    end = torch.where(rows < ends[-1], end, 0)  # padding after the last sequence
    for bound in (start, end):
        info(recorder.read(bound)).must_materialize = True
    hidden = (columns < start[:, None]) | (columns >= end[:, None])
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    return _results(recorder, (query, key, value), hidden, scale=scale, to_output=lambda out: out.transpose(0, 1))


# By name, since each can be called as a function, as an operator or as its overload.
OPERATORS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_for_cpu": flash_for_cpu,
    "_scaled_dot_product_efficient_attention": efficient_or_cudnn,
    "_scaled_dot_product_cudnn_attention": efficient_or_cudnn,
    "_efficient_attention_forward": efficient_forward,
    "_varlen_attn": varlen,
}
