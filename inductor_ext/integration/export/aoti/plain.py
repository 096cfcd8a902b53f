"""A site in PyTorch's own operators, for a package, which cannot call back into Python.

AOTInductor traces these functions once for all sizes. So nothing here may branch on a tensor's contents, or on a size
unless the answer is the same for all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext.guard.reference import eager
from inductor_ext.integration import ops
from inductor_ext.ir import reference
from inductor_ext.ir.expr import Expr
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.expr.simplify import ONE, ZERO
from inductor_ext.ir.index import evaluator
from inductor_ext.ir.shapes import Geometry, StridedView
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings.analysis.score import HIGHEST_PRECISE_MAX, LOWEST_MAX, analyse
from inductor_ext.lowerings.library_only.bias import additive, is_only_banded
from inductor_ext.lowerings.library_only.libraries import LIBRARIES
from inductor_ext.patterns.trace.symints import surely, typical

aten = torch.ops.aten


def _unpermuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute([order.index(dim) for dim in range(len(order))])


def _in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """With eager's strides, on which later views may rely."""
    return _unpermuted(tensor.permute(list(order)).contiguous(), order)


def original_call(spec: SiteSpec, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> eager.Original:
    """Dropout is torch's own here."""
    nodes = tuple(
        replace(node, target=aten.dropout.default, args=(*node.args, True))
        if node.target is reference.dropout
        else node
        for node in spec.reference.nodes
    )
    graph, geometry = replace(spec.reference, nodes=nodes), Geometry(spec.binding, sizes)
    return eager.Original(graph, geometry, tensors, 0.0, None, spec.attention.reads_masked)


def original_operations(spec: SiteSpec, tensors: Sequence[Tensor], sizes: Sequence[Any], apart: bool) -> list[Tensor]:
    """`apart` keeps Inductor from rewriting them to the very kernel that the guard has rejected."""
    original = original_call(spec, tensors, sizes)
    if apart:
        nodes, number = list(original.graph.nodes), original.graph.product.node
        product = nodes[number].target
        nodes[number] = replace(nodes[number], target=lambda *factors: product(*map(ops.barrier, factors)))
        original = replace(original, graph=replace(original.graph, nodes=tuple(nodes)))
    with torch.autocast(tensors[0].device.type, enabled=False):
        output, *statistics = eager.run(original, tensors, spec.binding.fp32_output)
    output = _in_order(output.to(spec.output_layouts(sizes)[0][2]), spec.binding.out_order)
    return [output, *(each.float().contiguous() for each in statistics)]


def _nesting(view: StridedView) -> list[int]:
    """The dimensions of a view that covers its tensor once, in the order in which a reshape of the tensor has them."""
    places = [[(dim, -typical(amount)) for dim, amount in move] for move in view.moves]
    return sorted(range(len(places)), key=places.__getitem__)


def _read(tensor: Tensor, view: StridedView | None) -> Tensor:
    """The view, with size 1 where it does not move. Not `as_strided`, since Inductor chooses the tensor's strides."""
    if view is None:
        return tensor
    shape = [size if move else 1 for size, move in zip(view.shape, view.moves, strict=True)]
    if _is_reshape(tensor, view):
        order = _nesting(view)
        return _unpermuted(tensor.reshape([shape[dim] for dim in order]), order)
    indices = [torch.zeros([1] * len(shape), dtype=torch.int64, device=tensor.device)] * tensor.dim()
    for dim, amount in view.start:
        indices[dim] = indices[dim] + amount
    for number, move in enumerate(view.moves):
        along = torch.arange(shape[number], device=tensor.device).view(-1, *[1] * (len(shape) - number - 1))
        for dim, amount in move:
            indices[dim] = indices[dim] + along * amount
    return tensor[tuple(indices)] if indices else tensor.reshape(shape)


def _is_reshape(tensor: Tensor, view: StridedView) -> bool:
    """Whether the view only splits and permutes the tensor's dimensions."""
    covered: list[Any] = [1] * tensor.dim()
    for number in reversed(_nesting(view)):
        for dim, amount in view.moves[number]:
            if len(view.moves[number]) > 1 or not surely(amount == covered[dim]):
                return False
            covered[dim] = covered[dim] * view.shape[number]
    return all(surely(part == whole) for part, whole in zip(covered, tensor.shape, strict=True))


class _Call:
    """One call of a site whose score is `q.k * scale + bias`. Its tensors are `[*batch, length, width]`."""

    def __init__(self, spec: SiteSpec, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> None:
        self.analysis, self.geometry, self.device = analyse(spec.attention), Geometry(spec.binding, sizes), spec.device
        score, shrink = additive(self.analysis), self.analysis.shrink
        assert score is not None
        uses = (*(uses[0] for uses in spec.binding.reads[:3]), *spec.binding.aux)
        self.query, self.key, self.value, *self.aux = (_read(tensors[x.input], self.geometry.view(x)) for x in uses)
        self.query = self.query.expand(*self.geometry.batch, -1, -1)
        # A score is the product of `scaled` with a key, times the scale. SDPA cannot take that from a tensor.
        if score.factor == ONE:
            self.scaled, self.score = self.query * shrink, replace(score, scale=score.scale / shrink)
        else:
            factor = self._evaluate(score.factor, torch.arange(1, device=self.device))
            self.scaled, self.score = self.query * factor.reshape(()), score

    def _evaluate(self, expr: Expr, rows: Tensor, **given: Tensor) -> Tensor:
        geometry = self.geometry
        names = positions(geometry.batch, rows, torch.arange(geometry.keys, device=self.device), geometry.params)
        found = evaluate(expr, names | given, self.aux, self.device)
        return found[(None,) * (len(geometry.batch) + 2 - found.dim())]

    @property
    def _is_causal(self) -> bool:
        band, geometry = self.analysis.band, self.geometry
        if band is None or band.lows or not band.highs or not is_only_banded(self.analysis):
            return False
        on_diagonal = all(surely(evaluator(high)(geometry.params) == 0) for high in band.highs)
        return on_diagonal and surely(geometry.queries == geometry.keys)

    def _as_heads(self, tensor: Tensor, batch: Sequence[Any]) -> Tensor:
        rows = tensor.shape[-2:]
        return tensor.expand(*batch, *rows).reshape(math.prod(batch[:1]), math.prod(batch[1:]), *rows)

    def _sdpa(self, bias: Tensor | None, causal: bool, dtype: torch.dtype) -> Tensor:
        batch, alignment = self.geometry.batch, LIBRARIES[self.device.type].alignment
        width = math.ceil(max(self.query.shape[-1], self.value.shape[-1]) / alignment) * alignment
        padded = (F.pad(x.to(dtype), (0, width - x.shape[-1])) for x in (self.scaled, self.key, self.value))
        q, k, v = (self._as_heads(x if surely(x.stride(-1) == 1) else x.contiguous(), batch) for x in padded)
        if bias is not None:
            is_shared = all(surely(size == 1) for size in bias.shape[1:-2])
            bias = self._as_heads(bias.to(dtype), bias.shape[:-2] if is_shared else (*bias.shape[:1], *batch[1:]))
        with sdpa_kernel([getattr(SDPBackend, name) for name in self.analysis.attention.backends]):
            out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, is_causal=causal, scale=self.score.scale)
        return out[..., : self.value.shape[-1]].reshape(*batch, self.geometry.queries, self.value.shape[-1])

    def _scores_with(self, keys: Tensor) -> Tensor:
        """Of each query with one key."""
        return (self.scaled.float() * keys.float()).sum(-1, keepdim=True) * self.score.scale

    def _redo(self, out: Tensor, easy: Tensor) -> Tensor:
        """Works out the rows that are not easy in every head, with the score as described. Waits for the device."""
        easy = easy & self.query.isfinite().all(-1, keepdim=True) & out.isfinite().all(-1, keepdim=True)
        easy = easy & self.key.isfinite().all() & self.value.isfinite().all()
        rows = (~easy).movedim(-2, 0).flatten(1).any(1).nonzero()[:, 0]
        rows = F.pad(rows, (0, 2))  # row 0 too, twice: Inductor must know that a product has more than one row
        scores = self.query.index_select(-2, rows).float() * self.analysis.shrink @ self.key.float().mT
        logits = self._evaluate(self.analysis.from_shrunk(self.analysis.logits["careful"]), rows, score=scores)
        weights = aten._safe_softmax(logits, -1) if self.analysis.attention.zero_dead_rows else logits.softmax(-1)
        return out.index_copy(-2, rows, (weights @ self.value.float()).to(out.dtype))

    def _unmasked(self, dtype: torch.dtype) -> Tensor:
        """Here SDPA differs only in rows where eager gives NaN. Those show without a wait for the device."""
        out, query = self._sdpa(None, False, dtype), self.scaled.float()
        extremes = self.key.amax(-2, keepdim=True), self.key.amin(-2, keepdim=True)
        # A score is NaN or +inf if one of its terms is.
        is_nan = ~(torch.maximum(query * extremes[0], query * extremes[1]) < math.inf).all(-1, keepdim=True)
        if not self.analysis.attention.zero_dead_rows:
            is_nan |= (self._scores_with(self.key[..., :1, :]) == -math.inf) & (out == 0).all(-1, keepdim=True)
        return out.masked_fill(is_nan, math.nan)

    def run(self, dtype: torch.dtype) -> Tensor:
        if all(node.op in ("score", "const", "mul") for node in self.analysis.logits["partial"].walk()):
            return self._unmasked(dtype)
        if self._is_causal or self.score.bias == ZERO:
            out = self._sdpa(None, self._is_causal, dtype)
            return self._redo(out, self._scores_with(self.key[..., :1, :]) > LOWEST_MAX)
        bias = self._evaluate(self.score.bias, torch.arange(self.geometry.queries, device=self.device))
        top, at = (bias := bias.expand(*bias.shape[:-1], self.geometry.keys)).max(-1, keepdim=True)
        # SDPA takes the bias in the operands' type. Less its row's largest, it is small wherever it counts.
        out = self._sdpa(bias - top, False, dtype)
        # Any one logit is a lower bound of its row's largest. That of the key with the largest bias is a good one.
        batch = self.geometry.batch
        favoured = self.key.expand(*batch, -1, -1).gather(-2, at.expand(*batch, -1, self.key.shape[-1]))
        return self._redo(out, (top.abs() < HIGHEST_PRECISE_MAX) & (self._scores_with(favoured) + top > LOWEST_MAX))


def on_sdpa(spec: SiteSpec, tensors: Sequence[Tensor], sizes: Sequence[Any], fp32_matmul: bool) -> list[Tensor]:
    """SDPA, and a second look at the rows where it may differ from eager. `fp32_matmul` gives it float32 operands."""
    attention = spec.attention
    dtype = torch.float32 if fp32_matmul else torch.promote_types(attention.query.dtype, attention.value.dtype)
    with torch.autocast(spec.device.type, enabled=False):
        call = _Call(spec, tensors, sizes)
        out = call.run(dtype).to(attention.output_dtype)
    out = out.permute(_nesting(call.geometry.out)).reshape(call.geometry.out_shape)
    return [_in_order(out, spec.binding.out_order)]
