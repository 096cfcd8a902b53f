"""The operators that stand for fused sites in a graph. `spec` is a `SiteSpec` as JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.compat.torch import is_batching, is_profiling, num_dispatch_modes, without_dispatch_modes
from inductor_ext.integration import cpp_wrapper
from inductor_ext.integration.machinery import profiling
from inductor_ext.integration.machinery.batching import one_at_a_time
from inductor_ext.integration.machinery.checkpointing import saved_like_sdpa
from inductor_ext.ir.shapes import allocate
from inductor_ext.ir.spec import parse_spec
from inductor_ext.runtime.layouts import block_mask_layout, forward_layouts
from inductor_ext.runtime.registry import runner_for
from inductor_ext.runtime.runner import SiteRunner
from inductor_ext.runtime.trial import trial_runner

_library = torch.library.Library("inductor_ext", "DEF")
_ARGUMENTS = "str spec, Tensor[] tensors, SymInt[] sizes, Tensor? seed, Tensor? block_mask"


def _watched(op: Any, spec: str, *arguments: Any) -> Any:
    """Dispatch modes see the operator, and not the work inside it, which differs from call to call."""
    site, is_profiled = parse_spec(spec), is_profiling()
    name = profiling.site_name(site, saved=arguments[-2] if is_profiled and op is backward else ())
    with torch._C._profiler._RecordFunctionFast(f"{op.name()} ({name})"), saved_like_sdpa(forward) as is_checkpointed:
        results = op(spec, *arguments)
    if op is forward and is_profiled:
        profiling.note_saved(results[site.num_outputs :])
    if op is forward and is_checkpointed:  # the checkpoint may keep the outputs, which Inductor may write over
        with without_dispatch_modes():
            return [*(each.clone() for each in results[: site.num_outputs]), *results[site.num_outputs :]]
    return results


def _define_for_site(schema: str, run: Callable[..., Any], fake: Any) -> Any:
    """An operator whose first argument is a spec, for which `run` gets the runner."""

    def dispatched(text: str, *arguments: Any) -> Any:
        spec = cpp_wrapper.spec_of(text)
        # While Inductor compiles, it may time an operator on made-up tensors.
        runner = runner_for(spec) if TracingContext.try_get() is None else trial_runner(spec)
        return run(runner, *arguments)

    def direct(spec: str, *arguments: Any) -> Any:
        """The last argument is not the operator's: it is the buffers that Inductor has planned for the results."""
        if num_dispatch_modes() or is_profiling() or is_batching():
            return _watched(op, spec, *arguments[:-1])
        return run(runner_for(spec), *arguments)

    op = _define(schema, dispatched, fake)
    op.direct = direct  # what Inductor's generated code calls, to spare the dispatcher's time
    return op


def _define(schema: str, real: Any, fake: Any) -> Any:
    """An operator without a gradient of its own, which takes its tensors with any strides."""
    name = schema.split("(")[0]
    _library.define(schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"inductor_ext::{name}", fake, lib=_library)
    return getattr(torch.ops.inductor_ext, name).default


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


def with_caches(
    run: Callable[..., Any], runner: SiteRunner, tensors: Sequence[Tensor], caches: Sequence[Tensor], *rest: Any
) -> Any:
    """From the arguments of a decode step to those of a forward."""
    inputs = [*tensors]
    for write, cache in zip(runner.spec.reference.writes, caches, strict=True):
        inputs.insert(write.input, cache)
    return run(runner, inputs, *rest)


forward = _define_for_site(
    f"attention_forward({_ARGUMENTS}) -> Tensor[]",
    lambda runner, *arguments: runner.forward(*arguments),
    _fake_forward,
)
backward = _define_for_site(
    f"attention_backward({_ARGUMENTS}, Tensor[] saved, Tensor[] grads) -> Tensor[]",
    lambda runner, *arguments: runner.backward(*arguments),
    _fake_backward,
)
# The forward of a site that writes its caches. They are not among its `tensors`.
decode_step = _define_for_site(
    "decode_step(str spec, Tensor[] tensors, Tensor(a!)[] caches, SymInt[] sizes, Tensor? seed, Tensor? block_mask)"
    " -> Tensor",
    partial(with_caches, lambda runner, *arguments: runner.forward(*arguments)[0]),
    lambda spec, tensors, caches, sizes, *rest: _fake_forward(spec, caches, sizes)[0],
)
block_mask = _define_for_site(
    "block_mask(str spec, Tensor[] tensors, SymInt[] sizes, Device device) -> Tensor",
    lambda runner, *arguments: runner.block_mask(*arguments),
    _fake_block_mask,
)
_library.impl("attention_backward", partial(one_at_a_time, backward), "Batched")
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
        with saved_like_sdpa(forward):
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


def _detached(tensors: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    return [t.detach() if t.requires_grad and number not in wanted else t for number, t in enumerate(tensors)]


def _attention(
    spec: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None, blocks: Tensor | None
) -> list[Tensor]:
    tensors = _detached(tensors, parse_spec(spec).grad_inputs)
    return list(_Attention.apply(spec, sizes, seed, blocks, *tensors))


# What goes into the Dynamo graph. It is traced away into the operators above.
attention = _define_composite(f"attention({_ARGUMENTS}) -> Tensor[]", _attention)


def _gradients_of_total(spec: str, tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    """Those of the sum of a site's output."""
    output, *saved = forward(spec, tensors, *arguments)
    gradients: list[Tensor] = backward(spec, tensors, *arguments, saved, [torch.ones_like(output)])
    return gradients


class _WeightSums(torch.autograd.Function):
    """The weights, summed along some axes or none, from a site that multiplies them with a probe and constant values.

    That site's total is linear in the probe, and its gradient there is the sums. With the sums' own gradient as the
    probe, the total has the gradients that the sums pass on. `gradient_spec` is the site that gives those.
    """

    @staticmethod
    def forward(ctx: Any, spec: str, gradient_spec: str | None, sizes: Sequence[Any], *rest: Any) -> Any:
        seed, blocks, gradient_blocks, *tensors = rest
        (ctx.probe,), ctx.spec, ctx.sizes = parse_spec(spec).grad_inputs, gradient_spec, sizes
        ctx.save_for_backward(seed, gradient_blocks, *tensors[: ctx.probe], *tensors[ctx.probe + 1 :])
        return _gradients_of_total(spec, tensors, sizes, seed, blocks)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        seed, blocks, *tensors = ctx.saved_tensors
        tensors.insert(ctx.probe, grad)
        results = _gradients_of_total(ctx.spec, tensors, ctx.sizes, seed, blocks)
        found = dict(zip(parse_spec(ctx.spec).grad_inputs, results, strict=True))
        return *[None] * 6, *map(found.get, range(len(tensors)))


def _weight_sums(
    spec: str,
    tensors: Sequence[Tensor],
    sizes: Sequence[Any],
    seed: Tensor | None,
    blocks: Tensor | None,
    gradient_spec: str | None,
    gradient_blocks: Tensor | None,
) -> Tensor:
    tensors = _detached(tensors, parse_spec(gradient_spec).grad_inputs if gradient_spec else ())
    sums: Tensor = _WeightSums.apply(spec, gradient_spec, sizes, seed, blocks, gradient_blocks, *tensors)
    return sums


weight_sums = _define_composite(
    f"weight_sums({_ARGUMENTS}, str? gradient_spec, Tensor? gradient_block_mask) -> Tensor", _weight_sums
)
