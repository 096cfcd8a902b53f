"""Puts the calls of the fused operators into a graph, in place of their sites."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from inductor_ext import lowerings
from inductor_ext.integration import ops
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.patterns import MatchedSite, Replacer, mutated_inputs
from inductor_ext.patterns.rewrite.seeds import draw_seed
from inductor_ext.patterns.trace.graph import value


def put_in(
    sites: list[MatchedSite],
    specs: list[SiteSpec],
    gradients: list[SiteSpec | None],
    replacer: Replacer,
    call: Callable[..., list[fx.Node]],
) -> None:
    """Puts in the operators of a group. The outputs of sites with one result are added up."""
    totals: dict[fx.Node, fx.Node] = {}
    for matched, spec, gradient in sorted(zip(sites, specs, gradients, strict=True), key=lambda each: each[0].before):
        if matched.probe is not None:
            replacer.results[matched.probe.sums] = _call_for_sums(spec, gradient, matched, replacer)
            continue
        output, *statistics = call(spec, matched, replacer)
        if statistics:
            replacer.give_statistics(matched, *statistics)
        earlier = totals.get(matched.result)
        totals[matched.result] = output if earlier is None else replacer.call(operator.add, earlier, output)
    if specs[0].binding.fp32_output:
        result, dtype = sites[0].result, specs[0].attention.value.dtype
        totals[result] = replacer.call(torch.ops.aten._to_copy.default, totals[result], dtype=dtype)
    replacer.results |= totals
    replacer.replace(sites)


def site_arguments(
    matched: MatchedSite, replacer: Replacer, has_backward: bool = True
) -> tuple[Any, Any, fx.Node | None]:
    """The op's tensors, sizes and seed."""
    tensors, sizes = replacer.arguments(matched)
    for number, contents in (mutated_inputs(replacer.aten_graph, matched) if has_backward else {}).items():
        copy = partial(replacer.call, ops.snapshot, tensors[number])
        tensors[number] = replacer.once((contents, replacer.context, "snapshot"), copy)
    draw = partial(draw_seed, matched, tensors, replacer)
    return tensors, sizes, None if matched.dropout is None else replacer.once((matched.dropout, "seed"), draw)


def _block_mask(spec: SiteSpec, matched: MatchedSite, tensors: Any, sizes: Any, replacer: Replacer) -> fx.Node | None:
    if spec.on_library or spec.ring or (mask := lowerings.mask_of(spec.attention)) is None:
        return None
    binding, device = matched.binding, value(matched.result).device
    uses = [binding.aux[slot] for slot in mask.slots]
    read = [tensors[use.input] for use in uses]
    shape = (binding.batch, binding.queries, binding.keys, binding.params, *(use.view for use in uses), *sizes)
    return replacer.once((mask, shape, *read), lambda: replacer.call(ops.block_mask, spec.json, read, sizes, device))


def _call_for_sums(spec: SiteSpec, gradient: SiteSpec | None, matched: MatchedSite, replacer: Replacer) -> fx.Node:
    tensors, sizes, seed = site_arguments(matched.gradient or matched, replacer, has_backward=gradient is not None)
    blocks = [each and _block_mask(each, matched, tensors, sizes, replacer) for each in (spec, gradient)]
    return replacer.call(
        ops.weight_sums, spec.json, tensors, sizes, seed, blocks[0], gradient and gradient.json, blocks[1]
    )


def call_site(spec: SiteSpec, matched: MatchedSite, replacer: Replacer) -> list[fx.Node]:
    tensors, sizes, seed = site_arguments(matched, replacer)
    blocks = _block_mask(spec, matched, tensors, sizes, replacer)
    if caches := [tensors[write.input] for write in spec.reference.writes]:
        return [replacer.call(ops.decode_step, spec.json, spec.without_caches(tensors), caches, sizes, seed, blocks)]
    results = replacer.call(ops.attention, spec.json, tensors, sizes, seed, blocks)
    return [replacer.call(operator.getitem, results, number) for number in range(spec.num_outputs)]
