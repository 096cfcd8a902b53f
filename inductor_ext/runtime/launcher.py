"""One call of a site's kernels, from the op's tensors to the op's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.shapes import Geometry, dense_strides, resolve
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs
from inductor_ext.runtime.shortcut import Pair, Traced

Layout = tuple[tuple[Any, ...], tuple[Any, ...], torch.dtype]  # shape, strides, type


def _contiguous(shape: Sequence[Any], dtype: torch.dtype) -> Layout:
    return tuple(shape), dense_strides(shape, range(len(shape))), dtype


def allocate(layouts: Iterable[Layout], device: torch.device) -> list[Tensor]:
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]


@dataclass(slots=True)
class Call:
    leaves: Sequence[Tensor]
    geometry: Geometry
    layouts: list[Layout]
    gradients: dict[int, Layout]  # filled by the first backward at these sizes
    inputs: Inputs


def _input_pairs(call: Call) -> list[Pair]:
    inputs = call.inputs
    views = (inputs.query, inputs.key, inputs.value, *inputs.aux)
    pairs: list[Pair] = [(view, call.leaves[leaf]) for view, (leaf, _) in zip(views, call.geometry.uses, strict=True)]
    return [*pairs, (inputs.seed, inputs.seed), (inputs.block_map, inputs.block_map)]


class Launcher:
    """The forward's results are the output, the statistics if the site returns them, then what the backward needs."""

    def __init__(self, attention: Attention, binding: Binding) -> None:
        self.attention, self.binding = attention, binding
        self.visible = 3 if attention.returns_lse else 1
        self.wanted = [number for number, leaf in enumerate(binding.inputs) if leaf.needs_grad]
        used = {use.input for use in (binding.query, binding.key, binding.value, *binding.aux)}
        self._unused = [number for number in self.wanted if number not in used]
        self._plan: Callable[[tuple[int, ...]], Any] = functools.lru_cache(maxsize=64)(
            lambda sizes: (Geometry(binding, sizes), self.result_layouts(sizes), {})
        )

    def geometry(self, sizes: Sequence[int]) -> Geometry:
        found: Geometry = self._plan(tuple(sizes))[0]
        return found

    def result_layouts(self, sizes: Sequence[Any]) -> list[Layout]:
        binding, shape = self.binding, resolve(self.binding.out_shape, sizes)
        dtype = torch.float32 if binding.fp32_output else self.attention.value.dtype
        layouts = [(shape, dense_strides(shape, binding.out_order), dtype)]
        layouts += [_contiguous(resolve(binding.lse_shape, sizes), torch.float32)] * (self.visible - 1)
        if self.attention.needs_grad:
            *batch, queries = resolve((*binding.batch, binding.queries), sizes)
            layouts += [_contiguous(*each) for each in lowerings.saved_shapes(self.attention, batch, queries)]
        return layouts

    def gradient_layouts(self, shapes: Sequence[Sequence[Any]], types: Sequence[torch.dtype]) -> dict[int, Layout]:
        """By leaf, from each leaf's shape and type."""
        leaves = self.binding.inputs
        return {n: (tuple(shapes[n]), dense_strides(shapes[n], leaves[n].order), types[n]) for n in self.wanted}

    def new_gradients(self, call: Call) -> dict[int, Tensor]:
        if not call.gradients:
            leaves = call.leaves
            call.gradients.update(self.gradient_layouts([t.shape for t in leaves], [t.dtype for t in leaves]))
        return dict(zip(self.wanted, allocate(call.gradients.values(), call.leaves[0].device), strict=True))

    def call(
        self, leaves: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None, block_map: Tensor | None
    ) -> Call:
        geometry, layouts, gradients = self._plan(tuple(sizes))
        query, key, value, *captured = geometry.views(leaves)
        return Call(
            leaves,
            geometry,
            layouts,
            gradients,
            Inputs(geometry.batch, query, key, value, captured, geometry.params, seed, block_map),
        )

    def _outputs(self, call: Call, results: Sequence[Tensor]) -> Outputs:
        outputs = Outputs(call.geometry.out(results[0]), results[self.visible :])
        if self.visible > 1:
            outputs.lse, outputs.row_max = (
                each.view(*call.geometry.batch, call.geometry.queries) for each in results[1:3]
            )
        return outputs

    def forward(self, kernels: lowerings.Kernels, call: Call) -> tuple[list[Tensor], Tensor | None]:
        """The results, and each row's largest score if the kernel keeps it."""
        results = allocate(call.layouts, call.leaves[0].device)
        outputs = self._outputs(call, results)
        out, wide = outputs.out, self.binding.fp32_output
        if wide:
            outputs.out = torch.empty_like(outputs.saved[0], dtype=self.attention.value.dtype)
        row_max = kernels.forward(call.inputs, outputs)
        if wide:
            out.copy_(outputs.saved[0])
        return results, row_max

    def save_again(self, kernels: lowerings.Kernels, call: Call) -> list[Tensor]:
        """What the backward needs, from a new forward."""
        return self.forward(kernels, call)[0][self.visible :]

    def _gradients(
        self, call: Call, grads: Sequence[Tensor], totals: dict[int, Tensor]
    ) -> tuple[Gradients, list[tuple[int, Tensor]]]:
        """Also the tensors that take a leaf's further roles."""
        geometry, unwritten, views, extras = call.geometry, dict(totals), [], []
        for number, window in geometry.uses:
            grad = unwritten.pop(number, None)
            if grad is None and number in totals:
                extras.append((number, grad := torch.empty_like(totals[number])))
            views.append(window(grad) if window and grad is not None else grad)
        lse = grads[1].contiguous().view(*geometry.batch, geometry.queries) if len(grads) > 1 else None
        return Gradients(geometry.out(grads[0]), lse, views[0], views[1], views[2], views[3:]), extras

    def backward(
        self,
        kernels: lowerings.Kernels,
        call: Call,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        donate: bool = False,
    ) -> list[Tensor]:
        """The gradient of each leaf that needs one. A leaf with several roles gets their sum."""
        totals = self.new_gradients(call)
        gradients, extras = self._gradients(call, grads, totals)
        kernels.backward(call.inputs, saved, gradients, donate)
        for number, extra in extras:
            totals[number] += extra
        for number in self._unused:
            totals[number].zero_()
        return list(totals.values())

    def trace_forward(self, kernels: lowerings.Kernels, call: Call, results: Sequence[Tensor]) -> Traced:
        outputs = self._outputs(call, results)
        views = [outputs.out, *[outputs.lse, outputs.row_max][: self.visible - 1], *outputs.saved]
        job = None if self.binding.fp32_output else kernels.forward_job(call.inputs, outputs)
        return job, [*_input_pairs(call), *zip(views, results, strict=True)]

    def trace_backward(
        self,
        kernels: lowerings.Kernels,
        call: Call,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        donate: bool,
        results: Sequence[Tensor],
    ) -> Traced:
        totals = dict(zip(self.wanted, results, strict=True))
        found, extras = self._gradients(call, grads, totals)
        if extras or self._unused or self.binding.fp32_output:
            return None, ()
        views = (found.query, found.key, found.value, *found.aux)
        pairs = [(view, totals.get(leaf)) for view, (leaf, _) in zip(views, call.geometry.uses, strict=True)]
        pairs += [*_input_pairs(call), *zip(saved, saved), *zip((found.out, found.lse), grads)]
        return kernels.backward_job(call.inputs, saved, found, donate), pairs

    def gradient_names(self) -> dict[int, str]:
        binding = self.binding
        roles = {"query": binding.query, "key": binding.key, "value": binding.value}
        roles.update({f"t{slot}": use for slot, use in enumerate(binding.aux)})
        return {
            n: "grad_" + next((name for name, use in roles.items() if use.input == n), f"input{n}") for n in self.wanted
        }
