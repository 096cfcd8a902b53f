"""Private parts of torch that the later passes need. Only this folder may use such parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

__all__ = ["PatternMatcherPass", "add_example_values", "register_pattern", "saved_sdpa_masks"]
__all__ += ["SWITCHES", "enter_autocast", "exit_autocast", "set_grad_enabled"]

# As a node's target, it switches the gradient mode, as in the graphs that Dynamo makes.
set_grad_enabled = torch._C._set_grad_enabled
enter_autocast, exit_autocast = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
SWITCHES = (set_grad_enabled, enter_autocast, exit_autocast)


def add_example_values(graph: fx.Graph, grad_enabled: dict[fx.Node, bool]) -> None:
    """Runs the nodes that were added to a Dynamo graph, without autocast. `grad_enabled` has the older ones' modes."""
    examples = tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    mode = next(each.fake_mode for each in examples if isinstance(each, FakeTensor))
    added: list[fx.Node] = []
    for node in graph.nodes:
        if node not in grad_enabled:
            if "example_value" not in node.meta and node.target not in (enter_autocast, exit_autocast):
                added.append(node)
        elif added:
            with (
                mode,
                enable_python_dispatcher(),
                torch._C._DisableAutocast(),
                torch.set_grad_enabled(grad_enabled[node]),
            ):
                for each in added:
                    args, kwargs = fx.node.map_arg((each.args, each.kwargs), lambda arg: arg.meta["example_value"])
                    each.meta["example_value"] = each.target(*args, **kwargs)  # type: ignore[operator]
            added.clear()


def register_pattern(patterns: PatternMatcherPass, targets: Iterable[Any], handler: Callable[[fx.Node], None]) -> None:
    """Makes the pass call `handler` with each node that has one of the targets."""

    def on_match(match: Match, *args: Any, **kwargs: Any) -> None:
        handler(match.output_node())

    register_graph_pattern(CallFunctionVarArgs(list(targets)), pass_dict=patterns)(on_match)  # type: ignore[arg-type]


def saved_sdpa_masks(output: Tensor) -> list[Tensor]:
    """The mask, if any, that the kernel behind an output of SDPA saved for its backward."""
    saved = (getattr(output.grad_fn, name, None) for name in ("_saved_attn_mask", "_saved_attn_bias"))
    return [mask for mask in saved if mask is not None]
