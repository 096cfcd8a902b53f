"""What Inductor is told about our operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.lowering import clone, fallback_handler, register_lowering
from torch._inductor.virtualized import V

from inductor_ext.integration import ops
from inductor_ext.ir.binding import Input
from inductor_ext.runtime import registry


def _laid_out(tensor: Any, order: Sequence[int], insist: bool = False) -> Any:
    """A tensor that is yet to be computed gets the layout it has in eager. One that exists is taken as it is."""
    data = tensor.data.data if isinstance(tensor.data, ir.StorageBox) else None
    undecided = isinstance(data, ir.Loops) or (
        isinstance(data, ir.ComputedBuffer) and isinstance(data.layout, ir.FlexibleLayout)
    )
    if len(order) < 2 or not (undecided or insist):
        return tensor
    return ir.ExternKernel.require_stride_order(
        tensor, [len(order) - 1 - order.index(dim) for dim in range(len(order))]
    )


def _leaves(tensors: Sequence[Any], leaves: Sequence[Input]) -> list[Any]:
    return [_laid_out(tensor, leaf.order, leaf.needs_order) for tensor, leaf in zip(tensors, leaves, strict=True)]


def _call(op: Any, *args: Any) -> Any:
    earlier = len(V.graph.operations)
    results = fallback_handler(op, add_to_fallback_set=False)(*args)
    for kernel in V.graph.operations[earlier:]:
        if isinstance(kernel, ir.FallbackKernel) and kernel.op_overload is op:
            kernel.python_kernel_name = f"torch.ops.{op}.direct"
    return results


@register_lowering(ops.forward, type_promotion_kind=None)
def _lower_forward(site: str, tensors: Sequence[Any], *rest: Any) -> Any:
    return _call(ops.forward, site, _leaves(tensors, registry.fused(site).launcher.binding.inputs), *rest)


@register_lowering(ops.backward, type_promotion_kind=None)
def _lower_backward(site: str, tensors: Sequence[Any], *rest: Any) -> Any:
    binding, (grad, *others) = registry.fused(site).launcher.binding, rest[-1]
    grads = [_laid_out(grad, binding.out_order), *others]
    return _call(ops.backward, site, _leaves(tensors, binding.inputs), *rest[:-1], grads)


@register_lowering(ops.block_map, type_promotion_kind=None)
def _lower_block_map(site: str, tensors: Sequence[Any], *rest: Any) -> Any:
    fused = registry.fused(site)
    binding = fused.launcher.binding
    leaves = [binding.inputs[binding.aux[slot].input] for slot in (fused.mask.slots if fused.mask else ())]
    return _call(ops.block_map, site, _leaves(tensors, leaves), *rest)


@register_lowering(ops.kept_copy, type_promotion_kind=None)
def _lower_kept_copy(tensor: Any) -> Any:
    return clone(tensor)
