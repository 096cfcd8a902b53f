"""Finds the sites of a Dynamo graph, gives each a record, and decides which are fused."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext import lowerings
from inductor_ext.compat import inductor
from inductor_ext.flags import Settings
from inductor_ext.integration import calls
from inductor_ext.ir import serialize
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.digest import package_digest
from inductor_ext.ir.dropout import seed_from_row
from inductor_ext.ir.expr.pretty import formulas, type_name
from inductor_ext.ir.index import FEW_QUERIES, TINY_WORK
from inductor_ext.ir.spec import Origin, SiteSpec, Tuning, named_uses
from inductor_ext.patterns import Decline, MatchedSite, MatchResult, Replacer, find_sites, overlooked
from inductor_ext.patterns.decline import Edge, failure
from inductor_ext.patterns.rewrite import shards
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import AtenGraph, origin, value
from inductor_ext.patterns.trace.library import jagged
from inductor_ext.patterns.trace.provenance import (
    bodies,
    call_kind,
    devices,
    locate,
    may_hold_attention,
    names_attention,
)
from inductor_ext.records import Site, module_path
from inductor_ext.runtime import registry
from inductor_ext.runtime.ring.part import part_of


@dataclass
class Rewrite:
    """The pass over one Dynamo graph. With `fuse` off, sites are only matched and the graph is left as it is."""

    settings: Settings
    fuse: bool = True
    any_device: bool = False  # for a graph that is only to be shown: its sites are held to the assumed card
    tuning: Tuning = Tuning()
    cuda_graphs: bool = False
    layer: str = ""  # the path of the module whose graph this is
    sites: list[Site] = field(default_factory=list)
    specs: list[SiteSpec] = field(default_factory=list)  # of the sites that are not declined
    excluded: dict[int, fx.Node] = field(default_factory=dict)  # the softmax's call, by the place in `sites`
    split: list[tuple[Site, Edge]] = field(default_factory=list)  # declined, since they do not end in this graph
    _counts: Counter[Origin] = field(default_factory=Counter)

    def run(self, graph: fx.GraphModule) -> None:
        if not may_hold_attention(graph):
            return
        try:
            found = self._find_sites(graph)
        except Exception as error:
            for node in filter(names_attention, (node for body in bodies(graph) for node in body.graph.nodes)):
                self.decline(MatchResult(node, call_kind(node)), failure(error))
            return
        for call, problem in overlooked(graph, found):
            self.decline(MatchResult(call, call_kind(call)), problem)
        for aten_graph, groups in found:
            if groups:
                self._rewrite(aten_graph, groups)

    def _find_sites(self, graph: fx.GraphModule) -> list[tuple[AtenGraph, list[list[MatchResult]]]]:
        """Only our own kernels take mods. They skip eager's roundings, which parity would count against them."""
        has_kernels = self.any_device or not all(map(lowerings.without_kernels, devices(graph)))
        takes_mods = has_kernels and self.settings.guard != "parity" and not shards.has_gathers(graph)
        found = find_sites(graph, takes_mods)
        if any(self._is_kept_off_library_by_mods(each) for _, groups in found for group in groups for each in group):
            found = find_sites(graph, takes_mods=False)
        for group in (group for _, groups in found for group in groups):
            if (matched := group[0].matched) is not None and shards.gathers_keys(matched):
                group[0].matched = self._in_ring(matched, group)
        return found

    def _in_ring(self, site: MatchedSite, group: list[MatchResult]) -> MatchedSite:
        """The first of a group that gathers its keys: on its rank's shard, or with the reason why not."""
        try:
            if len(group) > 1 or site.probe is not None:
                raise Decline("it has several softmaxes or values, or its weights have other uses")
            if self.cuda_graphs:
                raise Decline("ranks tell each other which shards they need, which a CUDA graph does not allow")
            part = part_of(site.attention, site.binding)
            if (limit := lowerings.unsupported(part, None if self.any_device else group[0].device)) is not None:
                raise Decline(limit)
            return shards.in_ring(site)
        except Decline as problem:
            return replace(site, why_gathered=problem.reason)

    def _is_kept_off_library_by_mods(self, finding: MatchResult) -> bool:
        if finding.matched is None or not finding.matched.attention.mods or self._past_kernels(finding) is None:
            return False
        return self._why_no_library(finding, finding.matched.attention.without_mods(), False, self.settings) is None

    def _rewrite(self, aten_graph: AtenGraph, groups: list[list[MatchResult]]) -> None:
        replacer = Replacer(aten_graph)
        for group in groups:
            try:
                is_sum = len(group) > 1 and len({each.matched.result for each in group if each.matched}) == 1
                if is_sum and self.settings.guard == "parity":
                    reason = "its softmaxes are fused apart, so their sum cannot be held to eager's values"
                    raise Decline(reason, advice='use guard="accuracy"')
                for finding in group:
                    self._require_fusable(finding, is_term=is_sum)
                specs = [self._spec(finding, is_term=is_sum) for finding in group]
                gradients = [self._gradient_spec(finding) for finding in group]
                sites = [self._record(spec, locate(finding.call).source) for spec, finding in zip(specs, group)]
                if self.fuse:
                    with replacer.edit():
                        matched = [finding.matched for finding in group if finding.matched]
                        calls.put_in(matched, specs, gradients, replacer, self._call_site)
                self.sites += sites
                self.specs += [*specs, *filter(None, gradients)]
            except Exception as error:
                for finding in _one_for_each_softmax(group):
                    self.decline(finding, failure(error))
        if self.fuse:
            replacer.finish()

    def _require_fusable(self, finding: MatchResult, is_term: bool) -> None:
        place = locate(finding.call)
        if (pattern := self.settings.excludes(place.source, module_path(self.layer, place.module))) is not None:
            raise Decline(f"excluded by the pattern {pattern!r}", advice="change the `exclude` flag")
        if finding.declined is not None:
            raise finding.declined
        assert finding.matched is not None
        if (limit := self._past_kernels(finding)) is not None:
            why_not = partial(self._why_no_library, finding, finding.matched.attention, is_term)
            if (reason := why_not(self.settings)) is not None:
                auto_helps = why_not(replace(self.settings, kernel="auto")) is None
                advice = 'use kernel="auto"' if auto_helps else lowerings.advice_at_limit(finding.matched.attention)
                raise Decline(f"{limit}; PyTorch's fused attention {reason}", advice=advice)

    def _past_kernels(self, finding: MatchResult) -> str | None:
        assert finding.matched is not None
        return lowerings.unsupported(finding.matched.attention, None if self.any_device else finding.device)

    def _why_no_library(
        self, finding: MatchResult, attention: Attention, is_term: bool, settings: Settings
    ) -> str | None:
        assert finding.device is not None and finding.matched is not None
        binding, device = finding.matched.binding, finding.device
        is_captured = self.cuda_graphs and (self.any_device or device.type == "cuda")
        return why_no_library(finding.kind, attention, binding, device, settings, is_term, is_captured)

    def _call_site(self, spec: SiteSpec, matched: MatchedSite, replacer: Replacer) -> list[fx.Node]:
        return calls.call_site(spec, matched, replacer)

    def _record(self, spec: SiteSpec, source: str) -> Site:
        """`source` has the whole path, which the spec leaves out."""
        return registry.enrol(spec.json, source) if self.fuse else replace(spec.new_record(), source=source)

    def _origin(self, finding: MatchResult) -> Origin:
        place, matched = locate(finding.call), finding.matched
        found = Origin(
            source=place.portable_source,
            code=place.code,
            module=place.module,
            kind=finding.kind,
            device=str(finding.device or ""),
            chain=tuple(finding.chain),
            operands=tuple(_operands(matched).items()) if matched else (),
            formula=tuple(_formulas(matched).items()) if matched else (),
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
        on_library = self._past_kernels(finding) is not None
        if not on_library and matched.ring is None and may_compute_all_blocks(attention, binding, finding.device):
            attention = replace(attention, computes_all_blocks=True)
        values = attention, binding, matched.reference, self.settings, self.tuning, package_digest()
        return SiteSpec(self._origin(finding), *values, on_library, matched.ring)

    def _gradient_spec(self, finding: MatchResult) -> SiteSpec | None:
        """That of the site which differentiates this one's sums. It is reported once it has run."""
        if finding.matched is None or finding.matched.gradient is None:
            return None
        spec = self._spec(replace(finding, matched=finding.matched.gradient), is_term=False)
        self._record(spec, locate(finding.call).source)
        return spec

    def decline(self, finding: MatchResult, problem: Decline) -> None:
        found = self._origin(finding)
        site = found.new_record(serialize.dumps((found, problem.reason, self.settings, self.tuning)))
        site.status, site.reason, site.advice = "declined", problem.reason, problem.advice
        site.source = locate(finding.call).source
        stop = locate(origin(problem.node) if problem.node else finding.call)
        site.stopped_at, site.stopped_code = stop.source, stop.code
        site.excluded = self.settings.excludes(site.source, module_path(self.layer, site.module)) is not None
        if site.excluded:
            self.excluded[len(self.sites)] = finding.call
        elif problem.edge is not None:
            self.split.append((site, problem.edge))
        self.sites.append(site)


def may_compute_all_blocks(attention: Attention, binding: Binding, device: torch.device | None) -> bool:
    """Whether it is tiny at all its calls. Flex and decode steps must not read blocks that their masks leave out."""
    work = sympy.Mul(*binding.batch, binding.queries, binding.keys, attention.query.head_dim)
    if device is None or device.type != "cuda" or not attention.reads_masked or not work.is_Integer:
        return False
    return bool(binding.queries > FEW_QUERIES and work < TINY_WORK)


def why_no_library(
    kind: str,
    attention: Attention,
    binding: Binding,
    device: torch.device,
    settings: Settings,
    is_term: bool,
    is_captured: bool = False,
) -> str | None:
    """Why a site is not to run on PyTorch's fused attention, if so. The reason goes on from that subject."""
    if kind != "softmax":
        return "is what the site calls already"
    if binding.queries == 1:
        return "gains nothing for a single query"
    if is_term:
        return "would round each softmax's result before they are added"
    if is_captured:
        return "needs a look at its results, which a CUDA graph does not allow"
    left_out = 'is left out by kernel="template"' if settings.kernel == "template" else None
    return lowerings.library_unsupported(attention, device) or left_out


def with_cacheable_calls(patches: dict[str, Any]) -> dict[str, Any]:
    """Inductor's config patches, which tell AOTAutograd's cache of the plain functions that we put in a graph."""
    functions = (dtensor.to_local, dtensor.from_local, dtensor.redistributed, seed_from_row, *jagged.TARGETS)
    ours = {f"{each.__module__}.{each.__name__}": package_digest() for each in functions}
    name = "unsafe_marked_cacheable_functions"
    return {**patches, name: {**inductor.setting(name, patches), **ours}}


def _one_for_each_softmax(group: list[MatchResult]) -> list[MatchResult]:
    """Without the sites that a family adds to its first."""
    is_family = len({each.matched.result for each in group if each.matched}) > 1
    return group[:1] if is_family else group


def _unrounded(term: MatchedSite) -> tuple[Attention, Binding]:
    """The term with a float32 output. Terms of a sum may cancel, so they are added before they are rounded.

    Kernels keep the unrounded output only for a backward, so one is asked for.
    """
    attention = term.attention
    if not attention.needs_grad:
        attention = replace(attention, value=replace(attention.value, needs_grad=True))
    return attention, replace(term.binding, fp32_output=True)


def _formulas(matched: MatchedSite) -> dict[str, str]:
    found = formulas(matched.attention) | ({"gives": matched.purpose} if matched.purpose else {})
    if matched.ring is not None:
        found["keys"] = f"merged from the shards of {matched.ring.size} ranks"
    elif matched.why_gathered:
        found["keys"] = f"gathered whole, since {matched.why_gathered}"
    return found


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
