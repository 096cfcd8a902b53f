"""What Inductor is told about our operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch._inductor import ir
from torch._inductor.lowering import clone, fallback_handler, register_lowering
from torch._inductor.virtualized import V

from inductor_ext import lowerings
from inductor_ext.integration import cpp_wrapper, ops
from inductor_ext.integration.ahead import build_ahead
from inductor_ext.integration.site_call import SiteCall
from inductor_ext.ir.binding import Input
from inductor_ext.ir.spec import parse_spec
from inductor_ext.runtime.runner import SiteRunner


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


def laid_out_inputs(tensors: Sequence[Any], inputs: Sequence[Input]) -> list[Any]:
    return [_laid_out(tensor, each.order, each.needs_order) for tensor, each in zip(tensors, inputs, strict=True)]


def _call(op: Any, spec: str, *args: Any) -> Any:
    if not V.graph.cpp_wrapper:
        return SiteCall.lower(op, spec, *args)
    earlier = len(V.graph.operations)
    results = fallback_handler(op, add_to_fallback_set=False)(spec, *args)
    for kernel in V.graph.operations[earlier:]:
        if isinstance(kernel, ir.FallbackKernel) and kernel.op_overload is op:
            cpp_wrapper.mend_call(kernel, spec)
    return results


@register_lowering(ops.forward, type_promotion_kind=None)
def _lower_forward(spec: str, tensors: Sequence[Any], *rest: Any) -> Any:
    build_ahead(SiteRunner.build_ahead)
    return _call(ops.forward, spec, laid_out_inputs(tensors, parse_spec(spec).binding.inputs), *rest)


@register_lowering(ops.decode_step, type_promotion_kind=None)
def _lower_decode_step(spec: str, tensors: Sequence[Any], *rest: Any) -> Any:
    site = parse_spec(spec)
    build_ahead(partial(ops.with_caches, SiteRunner.build_ahead))
    return _call(ops.decode_step, spec, laid_out_inputs(tensors, site.without_caches(site.binding.inputs)), *rest)


@register_lowering(ops.backward, type_promotion_kind=None)
def _lower_backward(spec: str, tensors: Sequence[Any], *rest: Any) -> Any:
    binding, (grad, *others) = parse_spec(spec).binding, rest[-1]
    grads = [_laid_out(grad, binding.out_order), *others]
    build_ahead(SiteRunner.build_ahead)
    return _call(ops.backward, spec, laid_out_inputs(tensors, binding.inputs), *rest[:-1], grads)


@register_lowering(ops.block_mask, type_promotion_kind=None)
def _lower_block_mask(spec: str, tensors: Sequence[Any], *rest: Any) -> Any:
    site = parse_spec(spec)
    mask = lowerings.mask_of(site.attention)
    assert mask is not None
    inputs = [site.binding.inputs[number] for number in site.binding.aux_inputs(mask.slots)]
    build_ahead(SiteRunner.build_classifier_ahead)
    return _call(ops.block_mask, spec, laid_out_inputs(tensors, inputs), *rest)


@register_lowering(ops.kept_copy, type_promotion_kind=None)
def _lower_kept_copy(tensor: Any) -> Any:
    return clone(tensor)
