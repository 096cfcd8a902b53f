"""Finds the sites of a Dynamo graph, gives each a record, and puts the fused operators in."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from inductor_ext import lowerings
from inductor_ext.flags import Settings
from inductor_ext.integration import ops
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.digest import digest, package_digest
from inductor_ext.ir.expr.pretty import formulas, type_name
from inductor_ext.patterns import Decline, Described, Finding, Splicer, changing_leaves, find_sites, trace
from inductor_ext.patterns.decline import failure
from inductor_ext.patterns.rewrite.mutation import keep_whole, mark_checkpoints, smaller_forms
from inductor_ext.patterns.trace.graph import Shadow, origin, value
from inductor_ext.patterns.trace.provenance import bodies, call_kind, locate, may_hold_attention, names_attention
from inductor_ext.records import Site
from inductor_ext.runtime import registry
from inductor_ext.runtime.runner import FusedSite, Tuning


@dataclass
class Rewrite:
    """With `fuse` off, sites are only matched and the graph is left as it is."""

    settings: Settings
    fuse: bool = True
    any_device: bool = False  # for a graph that is only to be shown
    tuning: Tuning = Tuning()
    sites: list[Site] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)

    def run(self, graph: fx.GraphModule) -> None:
        if not may_hold_attention(graph):
            return
        try:
            found = _find(graph)
        except Exception as error:
            found = []
            for node in filter(names_attention, (node for body in bodies(graph) for node in body.graph.nodes)):
                self._decline(Finding(node, call_kind(node)), failure(error))
        for shadow, groups in found:
            if groups:
                self._rewrite(shadow, groups)

    def _rewrite(self, shadow: Shadow, groups: list[list[Finding]]) -> None:
        splicer = Splicer(shadow)
        for group in groups:
            try:
                if len(group) > 1 and self.settings.guard == "parity" and group[0].described:
                    reason = "its softmaxes are fused apart, so their sum cannot be held to eager's values"
                    raise Decline(reason, advice='use guard="accuracy"')
                for finding in group:
                    self._require_fusable(finding)
                with splicer.edit():
                    self.sites += self._splice(group, splicer) if self.fuse else list(map(self._record, group))
            except Exception as error:
                for finding in group:
                    self._decline(finding, failure(error))
        if self.fuse:
            splicer.finish()

    def _require_fusable(self, finding: Finding) -> None:
        place = locate(finding.call)
        if (pattern := self.settings.excludes(place.source, place.module)) is not None:
            raise Decline(f"excluded by the pattern {pattern!r}", advice="change the `exclude` flag")
        if finding.declined is not None:
            raise finding.declined
        assert finding.described is not None
        limit = lowerings.unsupported(finding.described.attention, None if self.any_device else finding.device)
        if limit is not None:
            raise Decline(limit)

    def _record(self, finding: Finding, *identity: Any) -> Site:
        place, described = locate(finding.call), finding.described
        site = Site("matched", "not run yet", place.source, code=place.code, module=place.module, kind=finding.kind)
        site.device, site.chain = str(finding.device or ""), finding.chain
        if described is not None:
            site.operands, site.formula = _operands(described), formulas(described.attention)
            identity += (described.attention, described.binding, described.program)
        name = digest(place, site.device, identity, self.settings, self.tuning, package_digest())
        self._counts[name] += 1
        site.id = f"{name}-{self._counts[name]}"
        return site

    def _decline(self, finding: Finding, problem: Decline) -> None:
        site = self._record(finding, problem.reason)
        site.status, site.reason, site.advice = "declined", problem.reason, problem.advice
        stop = locate(origin(problem.node) if problem.node else finding.call)
        site.stopped_at, site.stopped_code = stop.source, stop.code
        self.sites.append(site)

    def _splice(self, group: list[Finding], splicer: Splicer) -> list[Site]:
        total: list[fx.Node] = []
        sites, descriptions = [], [finding.described for finding in group if finding.described]
        dtype = descriptions[0].attention.value.dtype
        wide = len(group) > 1 and dtype != torch.float32
        for finding, described in zip(group, descriptions, strict=True):
            parts = (*(_unrounded(described) if wide else (described.attention, described.binding)), described.program)
            fused = registry.enrol(FusedSite(self._record(finding), *parts, self.settings, self.tuning))
            sites.append(fused.site)
            outputs = _call_site(fused, described, splicer)
            total = [splicer.call(operator.add, total[0], outputs[0])] if total else outputs
        splicer.replace(
            descriptions, [splicer.call(torch.ops.aten._to_copy.default, total[0], dtype=dtype)] if wide else total
        )
        return sites


def _find(graph: fx.GraphModule) -> list[tuple[Shadow, list[list[Finding]]]]:
    """Sites that would copy more of an input than they need are matched again, up to its smallest form."""
    mark_checkpoints(graph)
    found = [(shadow, find_sites(shadow)) for shadow in trace(graph)]
    stops = [
        {name for group in groups for each in group if each.described for name in smaller_forms(shadow, each.described)}
        for shadow, groups in found
    ]
    if not any(stops):
        return found
    shadows = trace(graph)  # matching has changed the first ones
    for shadow, names in zip(shadows, stops, strict=True):
        keep_whole(shadow, names)
    return [(shadow, find_sites(shadow)) for shadow in shadows]


def _unrounded(term: Described) -> tuple[Attention, Binding]:
    """Terms of a sum may cancel, so they are added before they are rounded.

    Kernels keep the unrounded output only for a backward, so one is asked for.
    """
    attention = term.attention
    if not attention.needs_grad:
        attention = replace(attention, value=replace(attention.value, needs_grad=True))
    return attention, replace(term.binding, wide_output=True)


def _call_site(fused: FusedSite, described: Described, splicer: Splicer) -> list[fx.Node]:
    tensors, sizes = splicer.arguments(described)
    for number, contents in changing_leaves(splicer.shadow, described).items():
        copy = partial(splicer.call, ops.snapshot, tensors[number])
        tensors[number] = splicer.once((contents, splicer.spread, "snapshot"), copy)
    binding, device, seed, blocks = described.binding, value(described.result).device, None, None
    if described.dropout is not None:
        seed = splicer.once((described.dropout, "seed"), lambda: _draw_seed(splicer, device))
    if fused.mask is not None:
        uses = [binding.aux[slot] for slot in fused.mask.slots]
        read = [tensors[use.leaf] for use in uses]
        shape = (binding.batch, binding.queries, binding.keys, binding.params, *(use.view for use in uses), *sizes)
        blocks = splicer.once(
            (fused.mask, shape, *read), lambda: splicer.call(ops.block_map, fused.site.id, read, sizes, device)
        )
    results = splicer.call(ops.attention, fused.site.id, tensors, sizes, seed, blocks)
    return [splicer.call(operator.getitem, results, number) for number in range(fused.launcher.visible)]


def _draw_seed(splicer: Splicer, device: torch.device) -> fx.Node:
    """In the graph, so that it follows the generator under checkpointing and CUDA graphs."""
    seed = splicer.call(torch.randint, 2**62, (1,), device=device)
    # Ranks that were seeded alike must not drop the same weights of different heads.
    return seed if splicer.spread is None else splicer.call(operator.add, seed, splicer.spread.position)


def _operands(described: Described) -> dict[str, str]:
    binding, found = described.binding, {}
    roles = [("query", binding.query), ("key", binding.key), ("value", binding.value)]
    for name, use in roles + [(f"t{slot}", use) for slot, use in enumerate(binding.aux)]:
        node, dtype = described.leaves[use.leaf]
        found[name] = f"{type_name(dtype)}[{', '.join(map(str, use.view.sizes if use.view else value(node).shape))}]"
    return found
