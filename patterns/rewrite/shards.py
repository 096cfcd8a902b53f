"""Gives a site its rank's shard of the keys and values in place of the gathered ones, where the parts merge exactly."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from inductor_ext.compat import collectives
from inductor_ext.ir.binding import InputView
from inductor_ext.ir.spec import Ring, named_uses
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace.graph import first, info, opaque, origin, packet, rank
from inductor_ext.patterns.trace.provenance import bodies

aten = torch.ops.aten

PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


def _has_gathers(graph: fx.Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=collectives.all_gather))


def has_gathers(graph: fx.GraphModule) -> bool:
    return any(_has_gathers(body.graph) for body in bodies(graph))


def _gather(node: fx.Node) -> tuple[Any, ...] | None:
    """The arguments of the all-gather that gives the node, if one does: the trace's own, or the program's."""
    if node.target is collectives.all_gather:
        return node.args
    if node.target is opaque and origin(node).target is collectives.all_gather and node.args:
        source = first(node)
        return (first(source), *origin(node).args[1:]) if info(source).is_root else None
    return None


def gathers_keys(site: MatchedSite) -> bool:
    """Whether its keys or values have been gathered since their projections."""
    if not (_has_gathers(site.result.graph) or _has_gathers(origin(site.result).graph)):
        return False  # or the search could follow the residual stream through all earlier layers
    queue = [site.inputs[number][0] for number in site.binding.inputs_of("key", "value")]
    for node in queue:
        if (gather := _gather(node)) is not None:
            return bool(gather[3] > 1)
        if node.target is not opaque and packet(node) not in PRODUCTS:
            queue.extend(each for each in node.all_input_nodes if each not in queue)
    return False


def _goes_by_key(use: InputView, dim: int) -> bool:
    assert use.view is not None
    *batch, keys, columns = use.view.moves
    others = (moved for moves in (*batch, columns, use.view.start) for moved, _ in moves)
    return keys == ((dim, 1),) and dim not in others


def _has_other_uses(node: fx.Node, site: MatchedSite) -> bool:
    users = (user for user in node.users if user not in site.replaced)
    return any(user not in site.bypassed or _has_other_uses(user, site) for user in users)


def in_ring(site: MatchedSite) -> MatchedSite:
    """For a site without mods that gathers its keys. Raises a `Decline` with the reason why it must go on doing so."""
    # Such a fill hides the NaNs of a row, and one part does not know that another has found any.
    if any(node.op == "where" and node.varies for node in site.attention.prob_mod.walk()):
        raise Decline("its weights are filled after the softmax")
    inputs, dims, rings = [*site.inputs], {}, set()
    for role, use in (each for each in named_uses(site.attention, site.binding).items() if each[0] in ("key", "value")):
        node, dtype = site.inputs[use.input]
        if (gather := _gather(node)) is None:
            raise Decline(f"the {role}s are not read straight from their gather")
        shard, dim, *ranks = gather
        if not _goes_by_key(use, dim % rank(node)):
            raise Decline(f"the {role}s are not gathered along the sequence alone")
        inputs[use.input], dims[use.input] = (shard, dtype), dim % rank(node)
        rings.add(tuple(ranks))
    gathered = [site.inputs[number][0] for number in dims]
    others = {*site.binding.inputs_of("query"), *(use.input for use in site.binding.aux)}
    if others & dims.keys() or any(node.target is opaque and _has_other_uses(node, site) for node in gathered):
        raise Decline("the gathered keys or values have other uses")
    if len(rings) > 1:
        raise Decline("the keys and the values are sharded between different ranks")
    ring = Ring(tuple(dims.items()), *rings.pop())
    return replace(site, inputs=tuple(inputs), bypassed=site.bypassed.union(gathered), ring=ring)
