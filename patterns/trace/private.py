"""Private parts of torch that the later passes need. Only this folder may use such parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern

__all__ = ["PatternMatcherPass", "register_pattern", "saved_sdpa_masks", "set_grad_enabled"]

# As a node's target, it switches the gradient mode, as in the graphs that Dynamo makes.
set_grad_enabled = torch._C._set_grad_enabled


def register_pattern(patterns: PatternMatcherPass, targets: Iterable[Any], handler: Callable[[fx.Node], None]) -> None:
    """Makes the pass call `handler` with each node that has one of the targets."""

    def on_match(match: Match, *args: Any, **kwargs: Any) -> None:
        handler(match.output_node())

    register_graph_pattern(CallFunctionVarArgs(list(targets)), pass_dict=patterns)(on_match)  # type: ignore[arg-type]


def saved_sdpa_masks(output: Tensor) -> list[Tensor]:
    """The mask, if any, that the kernel behind an output of SDPA saved for its backward."""
    saved = (getattr(output.grad_fn, name, None) for name in ("_saved_attn_mask", "_saved_attn_bias"))
    return [mask for mask in saved if mask is not None]
