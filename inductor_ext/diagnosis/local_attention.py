"""Warns of attention that stays within one rank's shard under `context_parallel`, which only reaches SDPA."""

from __future__ import annotations

import warnings

from torch import Tensor, fx

from inductor_ext.compat import collectives
from inductor_ext.errors import InductorExtWarning
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.provenance import bodies, call_kind, is_softmax, locate, names_attention
from inductor_ext.patterns.trace.symints import typical
from inductor_ext.reporting.groups import short_path


def _has_only_own_keys(call: fx.Node) -> bool:
    """Whether it has as many keys as queries. Gathered keys are more."""
    if call_kind(call) == "flex":
        query, key = (each.meta["example_value"] for each in call.args[:2])  # type: ignore[union-attr]
        return typical(query.shape[-2]) == typical(key.shape[-2])
    scores = call.meta.get("example_value")
    if not (is_softmax(call) and isinstance(scores, Tensor)) or scores.dim() < 2 or dtensor.is_dtensor(scores):
        return False
    return typical(scores.shape[-2]) == typical(scores.shape[-1])


def warn_under_context_parallel(graph: fx.GraphModule) -> None:
    if not collectives.ring_operators():
        return
    calls = (node for body in bodies(graph) for node in body.graph.nodes if names_attention(node))
    for source in dict.fromkeys(locate(call).source for call in calls if _has_only_own_keys(call)):
        message = (
            f"inductor_ext: under context_parallel, the attention at {short_path(source)} sees only this rank's keys, "
            "as it does in eager. If it is to span the whole sequence, pass its keys, its values and their positions "
            "through inductor_ext.distributed.gather_sequence."
        )
        warnings.warn(message, InductorExtWarning, stacklevel=1)
