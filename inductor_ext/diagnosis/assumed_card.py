"""Matching without running: the card that is assumed where there is none, and what a run here would do instead."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from inductor_ext import lowerings
from inductor_ext.integration.fuse_attention import Rewrite
from inductor_ext.patterns.trace.provenance import devices
from inductor_ext.records import Note, NoteKind
from inductor_ext.reporting.groups import short_path

ASSUMED = Note(f"Assumes an {lowerings.ASSUMED_CARD}, since the site is on no GPU.", NoteKind.ASSUMED_CARD)


def needs_one(graph: fx.GraphModule) -> bool:
    return not torch.cuda.is_available() or any(device.type == "meta" for device in devices(graph))


def add_notes(assumed: Rewrite, graph: fx.GraphModule) -> None:
    """`assumed` has run on a copy of the graph, or has left it as it was."""
    for site in assumed.sites:
        site.notes = [ASSUMED]
    matched = [site for site in assumed.sites if site.status == "matched"]
    if not any(site.device != "meta" and lowerings.without_kernels(torch.device(site.device)) for site in matched):
        return
    here = Rewrite(assumed.settings, fuse=False, layer=assumed.layer, cuda_graphs=assumed.cuda_graphs)
    here.run(graph)
    outcomes = defaultdict(list)
    for site in here.sites:
        outcomes[site.source, site.module].append(site)
    for site in assumed.sites:
        if (found := outcomes[site.source, site.module]) and (real := found.pop(0)) and site.status == "matched":
            what = "run on PyTorch's fused attention" if real.status == "matched" else f"be declined: {real.reason}"
            site.notes.append(Note(f"On this machine, the site at {short_path(site.source)} would {what}."))
