"""The operator that stands for a site in an exported program, and its backward. `site` is a `StoredSite` as JSON.

Saved programs hold the name and the schema of `exported_attention`, so neither may change. It is never traced away,
since the choice of kernels belongs to the process that runs it. So it saves only its inputs, and the backward runs the
forward again.

This module runs while torch loads a program, which needs nothing else. The first call imports the rest of the package.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.integration.export import hooks

_ARGUMENTS = "str site, Tensor[] tensors, SymInt[] sizes, Tensor? seed"


def _from_running(name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        from inductor_ext.integration.export import running

        return getattr(running, name)(*arguments)

    return call


def _define(name: str, arguments: str, function: str) -> Any:
    schema = f"({arguments}) -> Tensor[]"
    op = torch.library.custom_op(f"inductor_ext::{name}", _from_running(function), mutates_args=(), schema=schema)
    op.register_fake(_from_running(f"fake_{function}"))
    return op


_forward = _define("exported_attention", _ARGUMENTS, "forward")
_backward = _define("exported_attention_backward", f"{_ARGUMENTS}, Tensor[] grads, int[] wanted", "backward")
exported_attention = torch.ops.inductor_ext.exported_attention.default


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.site, tensors, ctx.sizes, seed = inputs
    ctx.save_for_backward(seed, *tensors)
    ctx.mark_non_differentiable(*output[2:])


def _gradients(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    from inductor_ext.ir.stored import parse_stored

    (seed, *tensors), inputs = ctx.saved_tensors, parse_stored(ctx.site).binding.inputs
    wanted = [number for number, each in enumerate(inputs) if each.needs_grad and ctx.needs_input_grad[1][number]]
    found = dict(zip(wanted, _backward(ctx.site, tensors, ctx.sizes, seed, grads[:2], wanted))) if wanted else {}
    # Torch takes an empty list of sizes for one of tensors, and wants it back.
    return None, [found.get(number) for number in range(len(tensors))], None if ctx.sizes else [], None


_forward.register_autograd(_gradients, setup_context=_save)
hooks.reach_aot_inductor()
