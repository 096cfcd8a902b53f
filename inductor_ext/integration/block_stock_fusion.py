"""Keeps Inductor's own attention rewrite off what it would miscompile. It checks nothing.

With a mask, its SDPA gives other results than eager in rows that see no key. Torch 2.11 also takes any permutation and
any dimension of the softmax for those of its patterns. Each pattern holds a decomposed softmax, so an identity after
the exponential stops it. The identities go into the joint graph, where tensor subclasses, `torch.func` transforms and
calls that the matcher cannot see into have become plain operations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_ext.integration import ops
from inductor_ext.integration.plain_attention import follows_product, is_plain_attention
from inductor_ext.ir.digest import package_digest

_EXCLUDED = "inductor_ext.excluded"


def _add_barriers(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
        if _EXCLUDED in node.meta.get("custom", {}) or not follows_product(node) or is_plain_attention(node):
            continue
        with graph.inserting_after(node):
            barrier = graph.call_function(ops.barrier)
        node.replace_all_uses_with(barrier, propagate_meta=True)
        barrier.args = (node,)


def _remove_barriers(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.barrier):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


class _Passes(CustomGraphPass):
    """One pass of ours, in a row with the user's."""

    def __init__(self, *passes: Callable[[fx.Graph], None], excluded: Sequence[int] = ()) -> None:
        self.passes, self.excluded = passes, excluded

    def __call__(self, graph: fx.Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> Any:
        """None, which turns the caches off, if a user's pass cannot be identified."""
        theirs = (each for each in self.passes if each not in (_add_barriers, _remove_barriers))
        names = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in theirs]
        return None if None in names else (package_digest(), *self.excluded, *names)


def without_stock_fusion(patches: dict[str, Any], excluded: Mapping[int, fx.Node]) -> dict[str, Any]:
    """Inductor's config patches with the barriers added. The user's own passes never see one.

    `excluded` has the softmaxes that get none, whatever the rewrite makes of them, by their sites' places in the graph.
    """
    for call in excluded.values():
        call.meta["custom"] = {**call.meta.get("custom", {}), _EXCLUDED: True}  # it is handed on to the joint graph

    def theirs(name: str) -> list[Any]:
        given = patches.get(name, getattr(config, name))
        return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]

    return {
        **patches,
        "joint_custom_pre_pass": _Passes(*theirs("joint_custom_pre_pass"), _add_barriers, excluded=list(excluded)),
        "joint_custom_post_pass": _Passes(_remove_barriers, *theirs("joint_custom_post_pass")),
    }
