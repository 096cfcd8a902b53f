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
from inductor_ext.ir.geometry import Geometry, dense_strides, resolve
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs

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


class Launcher:
    """The forward's results are the output, the statistics if the site returns them, then what the backward needs."""

    def __init__(self, attention: Attention, binding: Binding) -> None:
        self.attention, self.binding = attention, binding
        self.visible = 3 if attention.returns_lse else 1
        self.wanted = [number for number, leaf in enumerate(binding.leaves) if leaf.needs_grad]
        self._plan: Callable[[tuple[int, ...]], Any] = functools.lru_cache(maxsize=64)(
            lambda sizes: (Geometry(binding, sizes), self.result_layouts(sizes), {})
        )

    def geometry(self, sizes: Sequence[int]) -> Geometry:
        found: Geometry = self._plan(tuple(sizes))[0]
        return found

    def result_layouts(self, sizes: Sequence[Any]) -> list[Layout]:
        binding, shape = self.binding, resolve(self.binding.out_shape, sizes)
        dtype = torch.float32 if binding.wide_output else self.attention.value.dtype
        layouts = [(shape, dense_strides(shape, binding.out_order), dtype)]
        layouts += [_contiguous(resolve(binding.lse_shape, sizes), torch.float32)] * (self.visible - 1)
        if self.attention.needs_grad:
            lengths = resolve((binding.queries, binding.keys), sizes)
            layouts += [
                _contiguous(*each)
                for each in lowerings.saved_shapes(self.attention, resolve(binding.batch, sizes), *lengths)
            ]
        return layouts

    def gradient_layouts(self, shapes: Sequence[Sequence[Any]], types: Sequence[torch.dtype]) -> dict[int, Layout]:
        """By leaf, from each leaf's shape and type."""
        leaves = self.binding.leaves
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

    def forward(self, kernels: lowerings.Kernels, call: Call) -> tuple[list[Tensor], Tensor | None]:
        """The results, and each row's largest score if the kernel keeps it."""
        results = allocate(call.layouts, call.leaves[0].device)
        out, saved, wide = call.geometry.out(results[0]), results[self.visible :], self.binding.wide_output
        outputs = Outputs(torch.empty_like(saved[0], dtype=self.attention.value.dtype) if wide else out, saved)
        if self.visible > 1:
            outputs.lse, outputs.row_max = (
                each.view(*call.geometry.batch, call.geometry.queries) for each in results[1:3]
            )
        row_max = kernels.forward(call.inputs, outputs)
        if wide:
            out.copy_(saved[0])
        return results, row_max

    def backward(
        self, kernels: lowerings.Kernels, call: Call, saved: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> list[Tensor]:
        """The gradient of each leaf that needs one. A leaf with several roles gets their sum."""
        geometry, totals = call.geometry, self.new_gradients(call)
        unwritten, views, extras = dict(totals), [], []
        for number, window in geometry.uses:
            grad = unwritten.pop(number, None)
            if grad is None and number in totals:
                extras.append((number, grad := torch.empty_like(totals[number])))
            views.append(window(grad) if window and grad is not None else grad)
        lse = grads[1].contiguous().view(*geometry.batch, geometry.queries) if len(grads) > 1 else None
        gradients = Gradients(geometry.out(grads[0]), lse, views[0], views[1], views[2], views[3:])
        kernels.backward(call.inputs, saved, gradients)
        for number, extra in extras:
            totals[number] += extra
        for grad in unwritten.values():
            grad.zero_()
        return list(totals.values())

    def gradient_names(self) -> dict[int, str]:
        binding = self.binding
        roles = {"query": binding.query, "key": binding.key, "value": binding.value}
        roles.update({f"t{slot}": use for slot, use in enumerate(binding.captured)})
        return {
            n: "grad_" + next((name for name, use in roles.items() if use.leaf == n), f"input{n}") for n in self.wanted
        }
