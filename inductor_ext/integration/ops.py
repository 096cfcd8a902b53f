"""The operators that stand for fused sites in a graph. `spec` is a `SiteSpec` as JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.compat.torch import num_dispatch_modes, without_dispatch_modes
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import parse_spec
from inductor_ext.runtime.layouts import block_mask_layout, forward_layouts
from inductor_ext.runtime.registry import runner_for

_library = torch.library.Library("inductor_ext", "DEF")
_ARGUMENTS = "str spec, Tensor[] tensors, SymInt[] sizes, Tensor? seed, Tensor? block_mask"


def _unobserved(real: Callable[..., Any]) -> Callable[..., Any]:
    """`real`, hidden from dispatch modes.

    Selective checkpointing counts and caches the operations that it sees, and ours differ from call to call.
    """

    def call(*arguments: Any) -> Any:
        if not num_dispatch_modes():
            return real(*arguments)
        with without_dispatch_modes():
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


def _fake_forward(spec: str, tensors: Sequence[Tensor], sizes: Sequence[Any], *rest: Any) -> list[Tensor]:
    return allocate(forward_layouts(parse_spec(spec), sizes), tensors[0].device)


def _fake_backward(spec: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return allocate(parse_spec(spec).gradient_layouts(tensors), tensors[0].device)


def _fake_block_mask(spec: str, tensors: Sequence[Tensor], sizes: Sequence[Any], device: torch.device) -> Tensor:
    return allocate([block_mask_layout(parse_spec(spec), sizes)], device)[0]


def _decode_step(spec: str, tensors: Sequence[Tensor], caches: Sequence[Tensor], *rest: Any) -> Tensor:
    runner, inputs = runner_for(spec), [*tensors]
    for write, cache in zip(runner.spec.reference.writes, caches, strict=True):
        inputs.insert(write.input, cache)
    return runner.forward(inputs, *rest)[0]


forward = _define(
    f"attention_forward({_ARGUMENTS}) -> Tensor[]",
    lambda spec, *arguments: runner_for(spec).forward(*arguments),
    _fake_forward,
)
backward = _define(
    f"attention_backward({_ARGUMENTS}, Tensor[] saved, Tensor[] grads) -> Tensor[]",
    lambda spec, *arguments: runner_for(spec).backward(*arguments),
    _fake_backward,
)
# The forward of a site that writes its caches. They are not among its `tensors`.
decode_step = _define(
    "decode_step(str spec, Tensor[] tensors, Tensor(a!)[] caches, SymInt[] sizes, Tensor? seed, Tensor? block_mask)"
    " -> Tensor",
    _decode_step,
    lambda spec, tensors, caches, sizes, *rest: _fake_forward(spec, caches, sizes)[0],
)
block_mask = _define(
    "block_mask(str spec, Tensor[] tensors, SymInt[] sizes, Device device) -> Tensor",
    lambda spec, *arguments: runner_for(spec).block_mask(*arguments),
    _fake_block_mask,
)
barrier = _define("barrier(Tensor tensor) -> Tensor", Tensor.clone, torch.empty_like)
# A copy that is not dropped as needless, as `clone` is.
kept_copy = _define("kept_copy(Tensor tensor) -> Tensor", Tensor.clone, torch.empty_like)


class _Snapshot(torch.autograd.Function):
    """A copy of an input that may change before the backward."""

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
    """A site with its gradient. The output is not saved, so the model may go on to change it in place."""

    @staticmethod
    def forward(
        ctx: Any, spec: str, sizes: Sequence[Any], seed: Tensor | None, blocks: Tensor | None, *tensors: Tensor
    ) -> Any:
        num_outputs = parse_spec(spec).num_outputs
        results = forward(spec, tensors, sizes, seed, blocks)
        ctx.spec, ctx.sizes, ctx.count = spec, sizes, len(tensors)
        ctx.save_for_backward(seed, blocks, *tensors, *results[num_outputs:])
        ctx.mark_non_differentiable(*results[2:num_outputs])
        return tuple(results[:num_outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        seed, blocks, *rest = ctx.saved_tensors
        results = backward(ctx.spec, rest[: ctx.count], ctx.sizes, seed, blocks, rest[ctx.count :], grads[:2])
        found = dict(zip(parse_spec(ctx.spec).grad_inputs, results, strict=True))
        return None, None, None, None, *map(found.get, range(ctx.count))


def _attention(
    spec: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None, blocks: Tensor | None
) -> list[Tensor]:
    wanted = parse_spec(spec).grad_inputs
    tensors = [t.detach() if t.requires_grad and number not in wanted else t for number, t in enumerate(tensors)]
    return list(_Attention.apply(spec, sizes, seed, blocks, *tensors))


# What goes into the Dynamo graph. It is traced away into the operators above.
attention = _define_composite(f"attention({_ARGUMENTS}) -> Tensor[]", _attention)
