"""Dropout's seed. It is drawn in the graph, so that it follows the generator under checkpointing and CUDA graphs."""

from __future__ import annotations

import operator

import torch
from torch import fx

from inductor_ext.compat import collectives
from inductor_ext.ir.dropout import seed_from_row
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.rewrite.replace import Replacer
from inductor_ext.patterns.trace.graph import value
from inductor_ext.patterns.trace.provenance import PRODUCTS, call_name


def _gathers(tensors: list[fx.Node]) -> dict[str, tuple[int, int]]:
    """For each group over which these were gathered since their projections: this rank, and the group's size."""
    if not tensors[0].graph.find_nodes(op="call_function", target=collectives.all_gather):
        return {}  # or the search could follow the residual stream through all earlier layers
    found, queue = {}, list(tensors)
    for node in queue:
        if node.target is collectives.all_gather:
            found[str(node.args[4])] = int(node.args[2]), int(node.args[3])  # type: ignore[arg-type]
        if call_name(node) not in (*PRODUCTS, "linear", "attention"):
            queue.extend(each for each in node.all_input_nodes if each not in queue)
    return found


def draw_seed(site: MatchedSite, tensors: list[fx.Node], replacer: Replacer) -> fx.Node:
    """Ranks that were seeded alike must not drop the same weights of different heads or queries."""
    seed = replacer.call(torch.randint, 2**62, (1,), device=value(site.result).device)
    gathers, shard = {site.ring.group: (site.ring.rank, site.ring.size)} if site.ring else {}, 0
    gathers |= _gathers([tensors[number] for number in site.binding.inputs_of("key", "value")])
    if replacer.sharding is not None:
        seed = replacer.call(operator.add, seed, replacer.sharding.position(without=gathers))
    for rank, size in gathers.values():  # the last gather is over the outermost dimension of the mesh
        shard = shard * size + rank
    return replacer.call(seed_from_row, seed, replacer.size(shard * site.queries)) if gathers else seed
