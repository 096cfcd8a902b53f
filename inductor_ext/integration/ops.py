"""The operators that stand for fused sites in a graph. `site` is the id under which the registry knows one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from inductor_ext import lowerings
from inductor_ext.ir.shapes import resolve
from inductor_ext.runtime import registry
from inductor_ext.runtime.launcher import allocate

_library = torch.library.Library("inductor_ext", "DEF")
_ARGUMENTS = "str site, Tensor[] tensors, SymInt[] sizes, Tensor? seed, Tensor? block_map"


def _unobserved(real: Callable[..., Any]) -> Callable[..., Any]:
    """Selective checkpointing counts and caches the operations that it sees, and ours differ from call to call."""
    active_modes = torch._C._len_torch_dispatch_stack

    def call(*arguments: Any) -> Any:
        if not active_modes():
            return real(*arguments)
        with _disable_current_modes():
            return real(*arguments)

    return call


def _define(schema: str, real: Any, fake: Any) -> Any:
    """An operator without a gradient of its own, which takes its tensors with any strides."""
    name = schema.split("(")[0]
    _library.define(schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"inductor_ext::{name}", fake, lib=_library)
    op = getattr(torch.ops.inductor_ext, name).default
    op.direct = _unobserved(real)  # what Inductor's generated code calls, to spare the dispatcher's time
    return op


def _define_composite(schema: str, function: Any) -> Any:
    name = schema.split("(")[0]
    _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.inductor_ext, name).default


def _fake_forward(site: str, tensors: Sequence[Tensor], sizes: Sequence[Any], *rest: Any) -> list[Tensor]:
    return allocate(registry.fused(site).launcher.result_layouts(sizes), tensors[0].device)


def _fake_backward(site: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    layouts = registry.fused(site).launcher.gradient_layouts([t.shape for t in tensors], [t.dtype for t in tensors])
    return allocate(layouts.values(), tensors[0].device)


def _fake_block_map(site: str, tensors: Sequence[Tensor], sizes: Sequence[Any], device: torch.device) -> Tensor:
    fused = registry.fused(site)
    binding = fused.launcher.binding
    assert fused.mask is not None
    size = lowerings.block_map_size(
        fused.mask, resolve(binding.batch, sizes), *resolve((binding.queries, binding.keys), sizes)
    )
    return torch.empty((size,), dtype=torch.int32, device=device)


forward = _define(
    f"attention_forward({_ARGUMENTS}) -> Tensor[]",
    lambda site, *arguments: registry.fused(site).forward(*arguments),
    _fake_forward,
)
backward = _define(
    f"attention_backward({_ARGUMENTS}, Tensor[] saved, Tensor[] grads) -> Tensor[]",
    lambda site, *arguments: registry.fused(site).backward(*arguments),
    _fake_backward,
)
block_map = _define(
    "block_map(str site, Tensor[] tensors, SymInt[] sizes, Device device) -> Tensor",
    lambda site, *arguments: registry.fused(site).block_map(*arguments),
    _fake_block_map,
)
barrier = _define("barrier(Tensor tensor) -> Tensor", Tensor.clone, torch.empty_like)
# A copy that is not dropped as needless, as `clone` is.
kept_copy = _define("kept_copy(Tensor tensor) -> Tensor", Tensor.clone, torch.empty_like)


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Any:
        stored = tensor
        for dim, stride in enumerate(tensor.stride()):
            if statically_known_true(stride == 0):  # an expanded view is not copied at its full size
                stored = stored.narrow(dim, 0, 1)
        return kept_copy(stored).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad


snapshot = _define_composite("snapshot(Tensor tensor) -> Tensor", _Snapshot.apply)


class _Attention(torch.autograd.Function):
    """The output is not saved, so the model may go on to change it in place."""

    @staticmethod
    def forward(
        ctx: Any, site: str, sizes: Sequence[Any], seed: Tensor | None, blocks: Tensor | None, *tensors: Tensor
    ) -> Any:
        visible = registry.fused(site).launcher.visible
        results = forward(site, tensors, sizes, seed, blocks)
        ctx.site, ctx.sizes, ctx.count = site, sizes, len(tensors)
        ctx.save_for_backward(seed, blocks, *tensors, *results[visible:])
        ctx.mark_non_differentiable(*results[2:visible])
        return tuple(results[:visible])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        seed, blocks, *rest = ctx.saved_tensors
        results = backward(ctx.site, rest[: ctx.count], ctx.sizes, seed, blocks, rest[ctx.count :], grads[:2])
        found = dict(zip(registry.fused(ctx.site).launcher.wanted, results, strict=True))
        return None, None, None, None, *map(found.get, range(ctx.count))


def _attention(
    site: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None, blocks: Tensor | None
) -> list[Tensor]:
    leaves = registry.fused(site).launcher.binding.inputs
    tensors = [
        t.detach() if t.requires_grad and not leaf.needs_grad else t for t, leaf in zip(tensors, leaves, strict=True)
    ]
    return list(_Attention.apply(site, sizes, seed, blocks, *tensors))


# What goes into the Dynamo graph. It is traced away into the operators above.
attention = _define_composite(f"attention({_ARGUMENTS}) -> Tensor[]", _attention)
