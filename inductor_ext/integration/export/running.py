"""Runs a stored site with what this process has: our kernels, PyTorch's fused attention, or the original operations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.errors import InductorExtError
from inductor_ext.flags import Settings
from inductor_ext.integration import ops
from inductor_ext.integration.fuse_attention import why_no_library
from inductor_ext.ir.shapes import allocate, resolve
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.ir.stored import StoredSite, parse_stored
from inductor_ext.runtime import registry


def why_excluded(spec: SiteSpec) -> str | None:
    pattern = spec.settings.excludes(spec.origin.source, spec.origin.module)
    return None if pattern is None else f"excluded by the pattern {pattern!r}"


def why_unfused(spec: SiteSpec, limit: str) -> str | None:
    """Why a site that is past a `limit` of our kernels cannot run on PyTorch's fused attention either, if so."""
    origin, binding = spec.origin, spec.binding
    device = torch.device(origin.device)
    reason = why_no_library(origin.kind, spec.attention, binding, device, spec.settings, binding.fp32_output)
    return reason and f"{limit}; PyTorch's fused attention {reason}"


def local_spec(site: StoredSite, device: torch.device, wanted: Sequence[int] = ()) -> tuple[SiteSpec, str | None]:
    """The site under this process's flags, and the reason if it has to run its original operations."""
    spec = site.spec(device, site.settings(), wanted)
    limit = lowerings.unsupported(spec.attention, device)
    declined = why_excluded(spec) or (limit and why_unfused(spec, limit))
    return replace(spec, on_library=bool(limit or declined)), declined


@functools.cache
def _started(text: str, device: torch.device, wanted: tuple[int, ...], resets: int) -> SiteSpec:
    """The flags are read at the first call, and again after a `reset`."""
    spec, declined = local_spec(parse_stored(text), device, wanted)
    if declined is not None:
        registry.runner_for(spec.json).decline(declined, is_excluded=why_excluded(spec) is not None)
    return spec


def _prepare(
    text: str, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None, wanted: Sequence[int] = ()
) -> tuple[SiteSpec, tuple[Any, ...]]:
    """The spec, and the arguments of `attention_forward`."""
    device, inputs = tensors[0].device, parse_stored(text).inputs
    spec, blocks = _started(text, device, tuple(wanted), registry.resets()), None
    tensors = [each.to(inputs[number].dtype) if number in inputs else each for number, each in enumerate(tensors)]
    if not spec.on_library and (mask := lowerings.mask_of(spec.attention)) is not None:
        read = [tensors[number] for number in spec.binding.aux_inputs(mask.slots)]
        blocks = ops.block_mask(spec.json, read, sizes, device)
    return spec, (spec.json, tensors, sizes, seed, blocks)


def _require_as_fused(site: StoredSite, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
    """A program checks neither the types of its inputs nor all of their sizes. `_prepare` undoes autocast."""
    for number, node in site.inputs.items():
        tensor, shape = tensors[number], resolve(node.shape, sizes)
        if tensor.shape != shape or not (tensor.dtype == node.dtype or torch.is_autocast_enabled(tensor.device.type)):
            raise InductorExtError(
                f"the attention at {site.origin.source} needs a tensor of {node.dtype} and shape {list(shape)}, and "
                f"got one of {tensor.dtype} and shape {list(tensor.shape)}. Export and fuse the model with the types "
                "that it is to run in, and with size 1 wherever an input is broadcast."
            )


def forward(text: str, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None) -> list[Tensor]:
    _require_as_fused(parse_stored(text), tensors, sizes)
    spec, arguments = _prepare(text, tensors, sizes, seed)
    return list(ops.forward(*arguments)[: spec.num_outputs])


def backward(
    text: str,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    seed: Tensor | None,
    grads: Sequence[Tensor],
    wanted: Sequence[int],
) -> list[Tensor]:
    spec, arguments = _prepare(text, tensors, sizes, seed, wanted)
    found = ops.backward(*arguments, ops.forward(*arguments)[spec.num_outputs :], grads)
    return [grad.to(tensors[number].dtype) for number, grad in zip(wanted, found, strict=True)]


def fake_forward(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None) -> list[Tensor]:
    device = tensors[0].device
    return allocate(parse_stored(text).spec(device, Settings()).output_layouts(sizes), device)


def fake_backward(text: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    device, wanted = tensors[0].device, rest[-1]
    return allocate(parse_stored(text).spec(device, Settings(), wanted).gradient_layouts(tensors), device)
