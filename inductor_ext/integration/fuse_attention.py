"""Finds the sites of a Dynamo graph, gives each a record, and puts the fused operators in."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import fx

from inductor_ext import lowerings
from inductor_ext.flags import Settings
from inductor_ext.integration import ops
from inductor_ext.ir import serialize
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.digest import package_digest
from inductor_ext.ir.expr.pretty import formulas, type_name
from inductor_ext.ir.spec import Origin, SiteSpec, Tuning, named_uses
from inductor_ext.patterns import Decline, MatchedSite, MatchResult, Replacer, find_sites, mutated_inputs
from inductor_ext.patterns.decline import failure
from inductor_ext.patterns.trace.graph import AtenGraph, origin, value
from inductor_ext.patterns.trace.provenance import bodies, call_kind, locate, may_hold_attention, names_attention
from inductor_ext.records import Site
from inductor_ext.runtime import registry


@dataclass
class Rewrite:
    """The pass over one Dynamo graph. With `fuse` off, sites are only matched and the graph is left as it is."""

    settings: Settings
    fuse: bool = True
    any_device: bool = False  # for a graph that is only to be shown
    tuning: Tuning = Tuning()
    sites: list[Site] = field(default_factory=list)
    specs: list[SiteSpec] = field(default_factory=list)  # of the sites that are not declined
    _counts: Counter[Origin] = field(default_factory=Counter)

    def run(self, graph: fx.GraphModule) -> None:
        if not may_hold_attention(graph):
            return
        try:
            # Mods skip eager's roundings, which parity would count against them.
            found = find_sites(graph, takes_mods=self.settings.guard != "parity")
        except Exception as error:
            found = []
            for node in filter(names_attention, (node for body in bodies(graph) for node in body.graph.nodes)):
                self._decline(MatchResult(node, call_kind(node)), failure(error))
        for aten_graph, groups in found:
            if groups:
                self._rewrite(aten_graph, groups)

    def _rewrite(self, aten_graph: AtenGraph, groups: list[list[MatchResult]]) -> None:
        replacer = Replacer(aten_graph)
        for group in groups:
            try:
                if len(group) > 1 and self.settings.guard == "parity" and group[0].matched:
                    reason = "its softmaxes are fused apart, so their sum cannot be held to eager's values"
                    raise Decline(reason, advice='use guard="accuracy"')
                for finding in group:
                    self._require_fusable(finding)
                specs = [self._spec(finding, is_term=len(group) > 1) for finding in group]
                sites = [registry.enrol(spec.json) if self.fuse else spec.new_record() for spec in specs]
                if self.fuse:
                    with replacer.edit():
                        _replace([finding.matched for finding in group if finding.matched], specs, replacer)
                self.sites += sites
                self.specs += specs
            except Exception as error:
                for finding in group:
                    self._decline(finding, failure(error))
        if self.fuse:
            replacer.finish()

    def _require_fusable(self, finding: MatchResult) -> None:
        place = locate(finding.call)
        if (pattern := self.settings.excludes(place.source, place.module)) is not None:
            raise Decline(f"excluded by the pattern {pattern!r}", advice="change the `exclude` flag")
        if finding.declined is not None:
            raise finding.declined
        assert finding.matched is not None
        limit = lowerings.unsupported(finding.matched.attention, None if self.any_device else finding.device)
        if limit is not None:
            raise Decline(limit)

    def _origin(self, finding: MatchResult) -> Origin:
        place, matched = locate(finding.call), finding.matched
        found = Origin(
            source=place.source,
            code=place.code,
            module=place.module,
            kind=finding.kind,
            device=str(finding.device or ""),
            chain=tuple(finding.chain),
            operands=tuple(_operands(matched).items()) if matched else (),
            formula=tuple(formulas(matched.attention).items()) if matched else (),
        )
        self._counts[found] += 1
        return replace(found, occurrence=self._counts[found])

    def _spec(self, finding: MatchResult, is_term: bool) -> SiteSpec:
        """`is_term` says that the site's output is added to those of others."""
        matched = finding.matched
        assert matched is not None
        attention, binding = matched.attention, matched.binding
        if is_term and attention.value.dtype != torch.float32:
            attention, binding = _unrounded(matched)
        return SiteSpec(
            self._origin(finding), attention, binding, matched.reference, self.settings, self.tuning, package_digest()
        )

    def _decline(self, finding: MatchResult, problem: Decline) -> None:
        found = self._origin(finding)
        site = found.new_record(serialize.dumps((found, problem.reason, self.settings, self.tuning)))
        site.status, site.reason, site.advice = "declined", problem.reason, problem.advice
        stop = locate(origin(problem.node) if problem.node else finding.call)
        site.stopped_at, site.stopped_code = stop.source, stop.code
        self.sites.append(site)


def _replace(terms: list[MatchedSite], specs: list[SiteSpec], replacer: Replacer) -> None:
    """Puts in the operator of one site, or the sum of several."""
    total: list[fx.Node] = []
    for matched, spec in zip(terms, specs, strict=True):
        outputs = _call_site(spec, matched, replacer)
        total = [replacer.call(operator.add, total[0], outputs[0])] if total else outputs
    if specs[0].binding.fp32_output:
        total = [replacer.call(torch.ops.aten._to_copy.default, total[0], dtype=specs[0].attention.value.dtype)]
    replacer.replace(terms, total)


def _unrounded(term: MatchedSite) -> tuple[Attention, Binding]:
    """The term with a float32 output. Terms of a sum may cancel, so they are added before they are rounded.

    Kernels keep the unrounded output only for a backward, so one is asked for.
    """
    attention = term.attention
    if not attention.needs_grad:
        attention = replace(attention, value=replace(attention.value, needs_grad=True))
    return attention, replace(term.binding, fp32_output=True)


def _call_site(spec: SiteSpec, matched: MatchedSite, replacer: Replacer) -> list[fx.Node]:
    tensors, sizes = replacer.arguments(matched)
    for number, contents in mutated_inputs(replacer.aten_graph, matched).items():
        copy = partial(replacer.call, ops.snapshot, tensors[number])
        tensors[number] = replacer.once((contents, replacer.sharding, "snapshot"), copy)
    binding, device, seed, blocks = matched.binding, value(matched.result).device, None, None
    if matched.dropout is not None:
        seed = replacer.once((matched.dropout, "seed"), lambda: _draw_seed(replacer, device))
    if (mask := lowerings.mask_of(spec.attention)) is not None:
        uses = [binding.aux[slot] for slot in mask.slots]
        read = [tensors[use.input] for use in uses]
        shape = (binding.batch, binding.queries, binding.keys, binding.params, *(use.view for use in uses), *sizes)
        blocks = replacer.once(
            (mask, shape, *read), lambda: replacer.call(ops.block_mask, spec.json, read, sizes, device)
        )
    if caches := [tensors[write.input] for write in spec.reference.writes]:
        return [replacer.call(ops.decode_step, spec.json, spec.without_caches(tensors), caches, sizes, seed, blocks)]
    results = replacer.call(ops.attention, spec.json, tensors, sizes, seed, blocks)
    return [replacer.call(operator.getitem, results, number) for number in range(spec.num_outputs)]


def _draw_seed(replacer: Replacer, device: torch.device) -> fx.Node:
    """A dropout seed, drawn in the graph so that it follows the generator under checkpointing and CUDA graphs."""
    seed = replacer.call(torch.randint, 2**62, (1,), device=device)
    # Ranks that were seeded alike must not drop the same weights of different heads.
    return seed if replacer.sharding is None else replacer.call(operator.add, seed, replacer.sharding.position)


def _operands(matched: MatchedSite) -> dict[str, str]:
    found, binding = {}, matched.binding
    for role, length in (("query", binding.queries), ("key", binding.keys), ("value", binding.keys)):
        operand = getattr(matched.attention, role)
        sizes = (*(size if spans else 1 for size, spans in zip(binding.batch, operand.spans, strict=True)), length)
        found[role] = f"{type_name(operand.dtype)}[{', '.join(map(str, sizes))}, {operand.head_dim}]"
    for name, use in named_uses(matched.attention, matched.binding).items():
        node, dtype = matched.inputs[use.input]
        found[name] = f"{type_name(dtype)}[{', '.join(map(str, use.view.sizes if use.view else value(node).shape))}]"
    return found
