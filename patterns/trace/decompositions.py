"""Decompositions of SDPA, flex, dropout and `nn.MultiheadAttention`, so that the same rules match them."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves, tree_map

from inductor_ext.compat import collectives
from inductor_ext.ir import reference
from inductor_ext.ir.index import BLOCK
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import LibraryCall, SoftmaxSpelling, info, value
from inductor_ext.patterns.trace.library import sdpa_backends
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.recorder import Recorder
from inductor_ext.patterns.trace.symints import fixed, surely

aten = torch.ops.aten

EMPTY, PARTIAL, FULL = 0, 1, 2
_COMPARED_COLUMNS = 64  # of blocks. Up to here, comparing each with a whole list beats the launches of a scatter
_PADDING_MASK = 1  # the kind of mask that is `[batch, keys]`


def dropout(recorder: Recorder, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or float(p) == 0:
        return input
    source = recorder.operand(input)
    with recorder.paused():
        result = input if inplace else torch.empty_like(input)
    node = recorder.bind(result, reference.dropout, (source, float(p)))
    if inplace:
        value(node).visible = value(source).visible
        recorder.note_write(result, node)
    return result


def _aten_dropout(recorder: Recorder, input: Tensor, p: float, train: bool, inplace: bool = False) -> Tensor:
    return dropout(recorder, input, p, train, inplace)


def _native_dropout(recorder: Recorder, input: Tensor, p: float, train: bool | None) -> Any:
    """As exported graphs call it. It stays as it is if they read its mask."""
    if train is False or float(p) == 0 or any(user.users and user.args[1:] != (0,) for user in recorder.origin.users):
        return aten.native_dropout(input, p, train)
    return dropout(recorder, input, p), None


@contextlib.contextmanager
def autocast_once(*tensors: Tensor | None) -> Iterator[list[Any]]:
    """Cast the arguments as autocast does for a library call, and keep it off the operations inside."""
    device = next(t for t in tensors if t is not None).device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        yield list(tensors)
        return
    narrow, eligible = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    with torch.autocast(device, enabled=False):
        yield [t.to(narrow) if t is not None and t.dtype in eligible else t for t in tensors]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(fixed(query.shape[-1], "head size"))


def _per_head(tensor: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, repeated for each query head."""
    *batch, groups, length, head_dim = tensor.shape
    if surely(groups == heads):
        return tensor
    # A symbolic ratio would hide that it divides the head count.
    repeats = fixed(heads, "number of heads") // fixed(groups, "number of heads")
    return (
        tensor.unsqueeze(-3).expand(*batch, groups, repeats, length, head_dim).reshape(*batch, heads, length, head_dim)
    )


def _batched_product(left: Tensor, right: Tensor) -> Tensor:
    """A matmul that is always a `bmm`: `matmul` may fold the batch into the rows, and so mix queries with heads."""
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (t.expand(*batch, *t.shape[-2:]).reshape(math.prod(batch), *t.shape[-2:]) for t in (left, right))
    return torch.bmm(left, right).view(*batch, left.shape[-2], right.shape[-1])


def _softmax(recorder: Recorder, scores: Tensor, spelling: SoftmaxSpelling) -> Tensor:
    with recorder.paused():
        weights = torch.empty_like(scores)
    node = recorder.bind(weights, aten._safe_softmax.default, (recorder.operand(scores), -1))
    info(node).spelling = spelling
    return weights


def with_strides(recorder: Recorder, tensor: Tensor, strides: Any) -> Tensor:
    """A copy with the strides that eager's kernel gives, since views that follow may rely on them."""
    with recorder.paused():
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    recorder.bind(copy, aten.clone.default, (recorder.operand(tensor),))
    return copy


def attend(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    hidden: Tensor | None,
    dropout_p: float,
    scale: float | None,
    is_grouped: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the scores of one of SDPA's kernels. It need not read the keys that are `hidden`."""
    if is_grouped:
        key, value = _per_head(key, query.shape[-3]), _per_head(value, query.shape[-3])
    scores = _batched_product(_wide(query), _wide(key).transpose(-2, -1))
    scores = scores * (_default_scale(query) if scale is None else scale)
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    if mask is not None:
        # A boolean mask is added too, so that a NaN among the scores stays.
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    spelling = SoftmaxSpelling("sdpa", query.dtype, reads_masked=hidden is None)
    weights = dropout(recorder, _softmax(recorder, scores, spelling), dropout_p)
    return _batched_product(weights, _wide(value)).to(query.dtype), scores


def sdpa(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    example: Tensor | None = None,
    positions: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """For shards, `example` is like the result, and `positions` has those of the queries and keys for `is_causal`."""
    options: dict[str, Any] = {"is_causal": bool(is_causal), "enable_gqa": enable_gqa}
    example = recorder.origin.meta["example_value"] if example is None else example
    if not isinstance(example, Tensor):
        with recorder.paused():
            example = aten.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, scale=scale, **options)
    with autocast_once(query, key, value, attn_mask) as (query, key, value, attn_mask):
        given = [t if t is None else recorder.operand(t) for t in (query, key, value, attn_mask)]
        rows, columns = positions or (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
        hidden = columns > rows[:, None] if is_causal else None
        out, _ = attend(recorder, query, key, value, attn_mask, hidden, dropout_p, scale, enable_gqa)
        out = with_strides(recorder, out, example.stride())
    if not isinstance(scale, torch.SymFloat) and positions is None:
        options |= {"dropout_p": float(dropout_p)} if float(dropout_p) else {}
        options = {"scale": scale, "backends": sdpa_backends.allowed(), **options}
        info(recorder.read(out)).library_call = LibraryCall(reference.sdpa, tuple(given), options)
    return out


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Which blocks of each row a `BlockMask` lists."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if surely(columns <= _COMPARED_COLUMNS):
        is_listed = indices[..., None, :] == torch.arange(columns, device=indices.device)[:, None]
        return (is_listed & used[..., None, :]).any(-1)
    # Unused entries go to a spare column.
    # Not booleans: Inductor's rewrite of a scatter with one index for each row turns them into integers.
    found = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.int32, device=indices.device)
    return found.scatter(-1, torch.where(used, indices.long(), columns).clamp(0, columns), 1)[..., :-1] > 0


def _block_states(recorder: Recorder, block_mask: Any, keys: int) -> Tensor:
    """EMPTY, PARTIAL or FULL for each block. Layers that share a mask share this table."""
    lists, size = block_mask[2:6], block_mask[-2]
    known = info(recorder.read(lists[0])).block_states
    source = (*(t if t is None else recorder.read(t) for t in lists), str(keys), str(size))
    if source not in known:
        columns = (keys + size - 1) // size
        states = _listed(lists[0], lists[1], columns).to(torch.uint8)
        if lists[2] is not None:
            states = states.masked_fill(_listed(lists[2], lists[3], columns), FULL)
        known[source] = states
        info(recorder.read(states)).must_materialize = True
    return known[source]


def _over_positions(function: Callable[..., Tensor], leading: tuple[int, ...], num_aux: int) -> Callable[..., Tensor]:
    """A function of one (batch, head, query, key), applied to all of them, as in eager."""
    for axis in (3, 2, 1, 0):
        mapped = tuple(0 if position == axis else None for position in range(4))
        function = torch.vmap(function, in_dims=(*leading, *mapped, *[None] * num_aux))
    return function


class _Lookups(TransformGetItemToIndex):
    """Indexing under `vmap`. It takes integers first, since `vmap` fails on one after a tensor: `table[i, 0]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            tensors = tuple(each for each in indices if isinstance(each, Tensor))
            numbers = [(dim, each) for dim, each in enumerate(indices) if isinstance(each, (int, torch.SymInt))]
            if tensors and len(tensors) + len(numbers) == len(indices):
                for dim, number in reversed(numbers):
                    table = table.select(dim, number)
                args = table, tensors
        return super().__torch_function__(func, types, args, kwargs)


def _at_heads(table: Tensor, batch: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
    """Where a `BlockMask`'s table has these batch entries and heads."""
    first, second = (at if surely(n == at.shape[0]) else at % n for at, n in zip((batch, heads), table.shape))
    return first, second


def _listed_keys(key: Tensor, query: Tensor, states: Tensor, size: int) -> Tensor:
    """Keys or values, with zeros in the blocks that no query may see. Those may hold anything, as in a new cache."""
    batch, heads = _at_heads(states, *(torch.arange(n, device=key.device) for n in query.shape[:2]))
    columns = torch.arange(key.shape[2], device=key.device) // size
    listed = (states != EMPTY).any(2)[batch[:, None, None], heads[:, None], columns]
    listed = listed.unflatten(1, (key.shape[1], -1)).any(2)
    return torch.where((listed.any(0, keepdim=True) if surely(key.shape[0] == 1) else listed)[..., None], key, 0.0)


def _statistics_unit(kernel_options: dict[str, Any]) -> float:
    """The unit of the flex operator's statistics: base 2, or natural for the FLASH backend of newer torch."""
    inner = (each for each in flex_attention.__code__.co_consts if isinstance(each, types.CodeType))
    tells_apart = any("stats_are_log2" in code.co_varnames for code in inner)
    return 1.0 if tells_apart and kernel_options.get("BACKEND") == "FLASH" else math.log(2)


def flex(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Any,
    scale: float,
    kernel_options: dict[str, Any],
    score_captures: Any = (),
    mask_captures: Any = (),
) -> tuple[Tensor, Tensor, Tensor]:
    example = recorder.origin.meta["example_value"][0]
    with autocast_once(query, key, value) as (query, key, value):
        # Without a `BlockMask`, flex passes one block of 2**30 rows and columns.
        states = None if surely(block_mask[-2] >= 2**30) else _block_states(recorder, block_mask, key.shape[2])
        # The backward has no fix-up for a tile that reaches into a block that is left out.
        if states is not None and example.requires_grad and not surely(block_mask[-2] % BLOCK == 0):
            key, value = (_listed_keys(each, query, states, block_mask[-2]) for each in (key, value))
        key, value = _per_head(key, query.shape[1]), _per_head(value, query.shape[1])
        scores = _batched_product(_wide(query), _wide(key).transpose(-2, -1)) * scale
        positions = [torch.arange(size, device=query.device) for size in scores.shape]
        with _Lookups():
            visible = _over_positions(block_mask[-1], (), len(mask_captures))(*positions, *mask_captures)
        if states is not None:
            batch, head = _at_heads(states, *positions[:2])
            rows, columns = positions[2] // block_mask[-3], positions[3] // block_mask[-2]
            state = states[batch[:, None, None, None], head[:, None, None], rows[:, None], columns]
            visible = (state == FULL) | ((state == PARTIAL) & visible)
        if torch.is_grad_enabled():  # flex masks the gradient after the mod's derivative, which may not be finite
            scores = torch.where(visible, scores, 0.0)
        with _Lookups():
            changed = _over_positions(score_mod, (0,), len(score_captures))(scores, *positions, *score_captures)
        scores = torch.where(visible, changed.to(scores.dtype), -math.inf)
        spelling = SoftmaxSpelling("flex", query.dtype, reads_masked=False)
        weights = _softmax(recorder, scores, spelling)
        out = with_strides(recorder, _batched_product(weights, _wide(value)).to(query.dtype), example.stride())
        info(recorder.read(weights)).is_root = True  # its statistics may be all that is used
        unit = _statistics_unit(kernel_options)
        return out, scores.logsumexp(-1) / unit, scores.detach().amax(-1) / unit


def _may_be_a_ring(*args: Any, **kwargs: Any) -> None:
    reason = "under `context_parallel`, the SDPA inside it may be torch's ring attention"
    raise Decline(reason, advice="call scaled_dot_product_attention")


def multi_head_attention(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    """Torch's own function, with its calls to dropout and SDPA going to the ones above."""
    original = F.multi_head_attention_forward
    ours: dict[str, Callable[..., Any]] = {"dropout": dropout, "scaled_dot_product_attention": sdpa}
    if collectives.ring_operators():
        ours["scaled_dot_product_attention"] = _may_be_a_ring
    scope = {**original.__globals__, **{name: functools.partial(f, recorder) for name, f in ours.items()}}
    # Without gradients, a projection of a transposed input would be recorded as a product per position.
    dense = {id(tensor): tensor.contiguous() for tensor in {id(each): each for each in args[:3]}.values()}
    args = (*(dense[id(tensor)] for tensor in args[:3]), *args[3:])
    return types.FunctionType(original.__code__, scope, argdefs=original.__defaults__)(*args, **kwargs)


def _self_attention(x: Tensor, heads: int, weights: Sequence[Tensor], mask: Tensor | None, kind: int | None) -> Any:
    """What the inference kernels of `nn.MultiheadAttention` do. To them a mask is boolean, whatever its type."""
    packed = F.linear(x.contiguous(), weights[0], weights[1])
    query, key, value = packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    scores = _batched_product(query * _default_scale(query), key.mT)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if kind == _PADDING_MASK else mask).bool(), -math.inf)
    probs = scores.softmax(-1)
    return F.linear(_batched_product(probs, value).transpose(1, 2).flatten(2), weights[2], weights[3]), probs


def native_multi_head_attention(
    recorder: Recorder, query: Tensor, key: Tensor, value: Tensor, embed_dim: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    *weights, mask, need_weights, average, kind = rest
    if not (query is key is value):
        raise NotImplementedError("only self-attention takes this path in `nn.MultiheadAttention`")
    out, probs = _self_attention(query, heads, weights, mask, kind)
    return out, (probs.mean(1) if average else probs) if need_weights else query.new_empty(0)


def native_encoder_layer(recorder: Recorder, x: Tensor, embed_dim: int, heads: int, *rest: Any) -> Tensor:
    """The inference kernel of `nn.TransformerEncoderLayer`."""
    projections, (gelu, norm_first, eps), (mask, kind) = rest[:4], rest[4:7], rest[15:17]
    first_norm, second_norm, up, down = rest[7:9], rest[9:11], rest[11:13], rest[13:15]  # each a weight and a bias

    def residual(x: Tensor, norm: Any, block: Callable[[Tensor], Tensor]) -> Tensor:
        normalise = functools.partial(F.layer_norm, normalized_shape=[embed_dim], weight=norm[0], bias=norm[1], eps=eps)
        return x + block(normalise(x)) if norm_first else normalise(x + block(x))

    x = residual(x.contiguous(), first_norm, lambda x: _self_attention(x, heads, projections, mask, kind)[0])
    # On a card, eager leaves the activation to cuBLAS, whose GELU is the approximate one.
    activate = functools.partial(F.gelu, approximate="tanh" if x.is_cuda else "none") if gelu else F.relu
    return residual(x, second_norm, lambda x: F.linear(activate(F.linear(x, *up)), *down))


def on_shards(function: Callable[..., Any], recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    """One of the functions above but `sdpa`, for a call on DTensors."""
    example = recorder.origin.meta["example_value"]
    if not dtensor.is_dtensor(example) or "dropout" not in call_name(recorder.origin):
        raise Decline("it is given DTensors", advice="call scaled_dot_product_attention, or pass local tensors")
    given = next(filter(dtensor.is_dtensor, tree_leaves((args, kwargs))))
    if any(each.is_partial() for each in given.placements):
        raise dtensor.exchanges("dropout")
    args, kwargs = tree_map(dtensor.local, (args, kwargs))
    return dtensor.placed_like(given, function(recorder, *args, **kwargs))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    F.dropout: dropout,
    **dict.fromkeys((torch.dropout, aten.dropout, aten.dropout.default), _aten_dropout),
    **dict.fromkeys((torch.native_dropout, aten.native_dropout, aten.native_dropout.default), _native_dropout),
    torch.dropout_: functools.partial(_aten_dropout, inplace=True),
    torch._C._nn.scaled_dot_product_attention: sdpa,  # not by its name in `F`, which libraries wrap
    aten.scaled_dot_product_attention: sdpa,
    aten.scaled_dot_product_attention.default: sdpa,
    torch.ops.higher_order.flex_attention: flex,
    F.multi_head_attention_forward: multi_head_attention,
    torch._native_multi_head_attention: native_multi_head_attention,
    torch._transformer_encoder_layer_fwd: native_encoder_layer,
}
