"""Has a selective checkpoint save a fused site if its policy saves the attention that the site stands for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy, _CachedTorchDispatchMode, _CachingTorchDispatchMode

from inductor_ext.integration.cpp_wrapper import spec_of
from inductor_ext.ir.shapes import resolve
from inductor_ext.ir.spec import SiteSpec, parse_spec

aten = torch.ops.aten

# Each with the arguments that it needs after the query, the key and the value.
_SDPA = {
    aten._scaled_dot_product_flash_attention.default: (),
    aten._scaled_dot_product_cudnn_attention.default: (None, True),
    aten._scaled_dot_product_efficient_attention.default: (None, True),
    aten._scaled_dot_product_flash_attention_for_cpu.default: (),
}
_SAVES = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def _operands(site: SiteSpec, like: Tensor, sizes: Any) -> Iterator[Tensor]:
    """With the shapes that SDPA would get, for a policy that looks at them. They take no memory."""
    attention, binding = site.attention, site.binding
    *batch, queries, keys = resolve((*binding.batch, binding.queries, binding.keys), sizes)
    for operand, length in ((attention.query, queries), (attention.key, keys), (attention.value, keys)):
        shape = (math.prod(batch[:1]), math.prod(batch[1:]), length, operand.head_dim)
        yield like.new_empty((), dtype=operand.dtype).expand(shape)


def _ask(policy: Callable[..., Any], forward: Any, context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    answer = policy(context, op, *args, **kwargs)
    if op is not forward or answer in _SAVES:
        return answer
    site = parse_spec(spec_of(args[0]))
    operands = list(_operands(site, args[1][0], args[2]))
    peers = {torch.ops.higher_order.flex_attention: ()} if site.origin.kind == "flex" else _SDPA
    answers = (policy(context, peer, *operands, *rest) for peer, rest in peers.items())
    return next((each for each in answers if each in _SAVES), answer)


@contextlib.contextmanager
def saved_like_sdpa(forward: Any) -> Iterator[bool]:
    """Around a call of the operator `forward`. Yields whether it is inside a selective checkpoint."""
    kinds = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)
    modes: list[Any] = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, kinds)]
    policies = {mode: mode.policy_fn for mode in modes if hasattr(mode, "policy_fn")}  # newer replays ask none
    for mode, policy in policies.items():
        mode.policy_fn = partial(_ask, policy, forward)
    try:
        yield bool(modes)
    finally:
        for mode, policy in policies.items():
            mode.policy_fn = policy
