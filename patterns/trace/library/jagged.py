"""SDPA on jagged nested tensors, as one attention over their packed rows in which each query sees a range of keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets_lengths

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace.decompositions import DECOMPOSITIONS, attend, autocast_once, sdpa, with_strides
from inductor_ext.patterns.trace.graph import Value, info, opaque
from inductor_ext.patterns.trace.recorder import Recorder
from inductor_ext.patterns.trace.symints import expression_of

_ROLES = ("query", "key", "value")
SHAPE_ADVICE = "make them `[batch, heads, ragged, width]`"


def is_jagged(tensor: Any) -> bool:
    return isinstance(tensor, NestedTensor)


def operands(call: fx.Node) -> list[Any]:
    """The example values of the query, key and value, if it is a call of SDPA on three jagged tensors."""
    if call.op != "call_function" or DECOMPOSITIONS.get(call.target) is not sdpa:
        return []
    given: dict[str, Any] = {**dict(zip(_ROLES, call.args, strict=False)), **call.kwargs}
    found = [getattr(given.get(role), "meta", {}).get("example_value") for role in _ROLES]
    return found if all(map(is_jagged, found)) else []


def packed(tensor: Any) -> Tensor:
    """The dense tensor that holds its rows, outside autograd."""
    return tensor._values  # type: ignore[no-any-return]


def _shape(tensor: Any) -> tuple[Any, ...]:
    """Asking for its `shape` or `dim` would be an operation, which the recorder would see."""
    return tuple(tensor._size)


def has_ragged_rows(*tensors: Any) -> bool:
    """Whether each is `[batch, heads, ragged, width]`."""
    return all(len(_shape(each)) == 4 and each._ragged_idx == 2 for each in tensors)


def example_result(query: Any, key: Any, value: Any) -> Tensor:
    """Like SDPA's result, for fake tensors with ragged rows."""
    with autocast_once(*(each.values() for each in (query, key, value))) as (rows, keys, values):
        depends_on_all = (rows.sum() + keys.sum() + values.sum()).to(rows.dtype)
    shape = rows.shape[1], rows.shape[0], values.shape[2]
    return nested_like(depends_on_all.expand(shape).contiguous(), query).transpose(1, 2)


def _spans(tensor: Any) -> tuple[Tensor, Tensor]:
    """Where each sequence starts and ends among the packed rows."""
    offsets, lengths = tensor.offsets().long(), tensor.lengths()
    return offsets[:-1], offsets[1:] if lengths is None else offsets[:-1] + lengths


def _owners(tensor: Any) -> Tensor:
    """For each packed row, the number of its sequence counted from 1, or 0 if it is in none."""
    starts, ends = _spans(tensor)
    numbers = torch.arange(1, starts.shape[0] + 1, device=starts.device)
    changes = starts.new_zeros(packed(tensor).shape[1] + 1)
    return changes.index_add(0, starts, numbers).index_add(0, ends, -numbers).cumsum(0)[:-1]


def rows_of(tensor: Any) -> Tensor:
    """As a node's target: the packed rows. Holes may hold anything, and a kernel's tiles reach into them."""
    rows: Tensor = tensor.values()
    if tensor.lengths() is None or not has_ragged_rows(tensor):
        return rows
    return torch.where(_owners(tensor)[:, None] > 0, rows, 0.0)


def key_ranges(query: Any, key: Any, is_causal: bool) -> Tensor:
    """As a node's target: for each packed query, its first key and the one after its last."""
    owners = _owners(query)
    start, end = (torch.constant_pad_nd(each, (1, 0))[owners] for each in _spans(key))
    if is_causal:
        end = end.minimum(torch.arange(1, owners.shape[0] + 1, device=end.device))
    return torch.stack((start, end)).int()


def nested_like(rows: Tensor, like: Any) -> Tensor:
    """The rows as the sequences of `like`, with the ragged dimension first."""
    extremes = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
    found: Tensor = nested_view_from_values_offsets_lengths(rows, like.offsets(), like.lengths(), **extremes)
    return found


def known_extremes(tensor: Any) -> frozenset[str]:
    """Which of its shortest and longest length it has cached."""
    return frozenset(tensor._metadata_cache)


def with_extremes(tensor: Any, names: frozenset[str]) -> Any:
    """The tensor, with only these of its cached lengths."""
    if known_extremes(tensor) <= names:
        return tensor
    kept = {name: tensor._metadata_cache[name].shape[0] for name in names}
    parts = tensor.values(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx
    return nested_view_from_values_offsets_lengths(*parts, **kept)


def result_of(rows: Tensor, query: Any) -> Tensor:
    """As a node's target: SDPA's jagged result."""
    return nested_like(rows, query).transpose(1, 2) if has_ragged_rows(query) else nested_like(rows, query)


TARGETS = rows_of, key_ranges, result_of


def _sequences(tensor: Any) -> object:
    """Equal for tensors whose sequences lie in the same rows. With holes, the ragged size stands for the lengths."""
    return expression_of(_shape(tensor)[tensor._ragged_idx]), tensor.lengths() is None or id(tensor.offsets())


def _lie_alike(one: Any, other: Any) -> bool:
    """Each input of a graph has a ragged size of its own. Dynamo guards that their offsets stay one tensor."""
    is_shared = one.offsets() is other.offsets() and one.lengths() is other.lengths()
    return is_shared or _sequences(one) == _sequences(other)


def _require_sequences(examples: list[Any], is_causal: bool) -> None:
    query, key, value = examples
    if not has_ragged_rows(query, key, value):
        raise Decline("its jagged tensors have no heads before their ragged dimension", advice=SHAPE_ADVICE)
    if any(_shape(each)[:2] != _shape(query)[:2] for each in (key, value)):
        raise Decline("its jagged tensors differ in batch size or heads, which torch does not allow")
    if is_causal and not _lie_alike(query, key):
        reason = (
            "its jagged queries and keys have offsets of their own, and torch's kernels differ on `is_causal` there"
        )
        raise Decline(reason, advice="make the queries and keys from one nested tensor, or with one tensor of offsets")
    if not _lie_alike(key, value) and any(each.lengths() is not None for each in (key, value)):
        advice = "make both with the same tensors of offsets and lengths"
        raise Decline("its jagged keys and values have holes of their own", advice=advice)


class JaggedCalls:
    """Records SDPA on jagged tensors. Only their packed rows are tensors of the trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._ranges: dict[object, tuple[Tensor, Tensor]] = {}  # layers share them, and with them a block mask

    def _nested(self, source: fx.Node) -> fx.Node:
        """The node for a jagged tensor of the Dynamo graph."""
        example, aten_graph = source.meta["example_value"], self.recorder.aten_graph
        rows, storage = packed(example), -aten_graph.count - 1
        requires_grad = example.requires_grad and self.recorder.grad_enabled
        known = Value(tuple(rows.shape), rows.stride(), rows.dtype, rows.device, requires_grad, storage, source)
        return aten_graph.add(opaque, (), {}, self.recorder.origin, known)

    def _call(self, target: Callable[..., Tensor], args: Any, shape: Any, stride: Any, **kind: Any) -> Tensor:
        with self.recorder.paused():
            tensor = torch.empty_strided(shape, stride, **kind)
        info(self.recorder.bind(tensor, target, args)).must_materialize = True
        return tensor

    def _like(self, example: Tensor, target: Callable[..., Tensor], *args: Any) -> Tensor:
        rows = packed(example)
        return self._call(target, args, rows.shape, rows.stride(), dtype=rows.dtype, device=rows.device)

    def _rows(self, source: fx.Node) -> Tensor:
        return self._like(source.meta["example_value"], rows_of, self._nested(source))

    def _hidden(self, query: fx.Node, key: fx.Node, is_causal: bool) -> Tensor:
        examples = [each.meta["example_value"] for each in (query, key)]
        queries, keys = (packed(each).shape[1] for each in examples)
        device, source = packed(examples[0]).device, (*map(_sequences, examples), str(queries), is_causal)
        if source not in self._ranges:
            args = self._nested(query), self._nested(key), is_causal
            both = self._call(key_ranges, args, (2, queries), (queries, 1), dtype=torch.int32, device=device)
            self._ranges[source] = both[0], both[1]
        start, end = self._ranges[source]
        for bound in (start, end):
            info(self.recorder.read(bound)).must_materialize = True
        columns = torch.arange(keys, dtype=torch.int32, device=device)
        return (columns < start[:, None]) | (columns >= end[:, None])

    def sdpa(
        self,
        query: fx.Node,
        key: fx.Node,
        value: fx.Node,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Takes the Dynamo nodes of the jagged tensors, and gives what stands for the jagged result."""
        recorder, examples = self.recorder, operands(self.recorder.origin)
        result = recorder.origin.meta["example_value"]
        if attn_mask is not None:
            raise Decline("it has a mask beside jagged tensors, which torch does not allow")
        with autocast_once(*map(self._rows, (query, key, value))) as (q, k, v):
            if len({(each.dtype, each.device) for each in (q, k, v)}) > 1:
                raise Decline("its jagged tensors differ in type or device, which torch does not allow")
            if all(len(_shape(each)) > 3 and each._ragged_idx == 1 for each in examples):  # only the batch is ragged
                out = sdpa(recorder, q, k, v, None, dropout_p, is_causal, scale=scale, example=packed(result))
            else:
                _require_sequences(examples, is_causal)
                hidden = self._hidden(query, key, bool(is_causal))
                out = attend(recorder, q, k, v, None, hidden, dropout_p, scale, is_grouped=False)[0].transpose(0, 1)
                out = with_strides(recorder, out, (out.shape[1] * out.shape[2], out.shape[2], 1))
        return self._like(result, result_of, recorder.read(out), self._nested(query))
