"""Stands between AOTInductor and a program: finds its sites, runs it once for the guard, and has it compiled."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake

from inductor_ext.compat import dynamo
from inductor_ext.errors import InductorExtError
from inductor_ext.flags import resolve
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.export import graphs
from inductor_ext.integration.export.aoti.kernels import CppFunction
from inductor_ext.integration.export.aoti.node import defining
from inductor_ext.integration.export.aoti.site import PackagedSite, why_no_kernels
from inductor_ext.integration.export.operators import exported_attention
from inductor_ext.integration.export.program import ExportRewrite
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.patterns import MatchResult
from inductor_ext.patterns.trace.provenance import bodies, call_name
from inductor_ext.records import Site
from inductor_ext.runtime import registry

_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl", "invoke_subgraph")


class _PackageRewrite(ExportRewrite):
    """Takes only the sites that a package can hold fused. The others stay as they were written."""

    def _past_kernels(self, finding: MatchResult) -> str | None:
        assert finding.matched is not None and finding.device is not None
        return why_no_kernels(finding.matched.attention, finding.device)

    def _record(self, spec: SiteSpec, source: str) -> Site:
        return spec.new_record()


class _Rehearsal(fx.Interpreter):
    """Runs a module on copies of its buffers, since the package is to start from their present values."""

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        return found.clone() if isinstance(found, Tensor) and not isinstance(found, torch.nn.Parameter) else found


def _rehearse(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Runs the module, and returns what kept the guard from any site that it has not checked."""
    if any(map(is_fake, (*inputs, *module.parameters()))):
        return "the example inputs or the weights are fake tensors"
    cards = {each.device.index for each in inputs if isinstance(each, Tensor) and each.is_cuda}
    interpreter = _Rehearsal(module)
    interpreter.extra_traceback = False
    try:
        with torch.no_grad(), torch.random.fork_rng(cards):
            interpreter.run(*(each.clone() if isinstance(each, Tensor) else each for each in inputs))
    except InductorExtError:
        raise
    except Exception as error:  # stock AOTInductor never runs the program
        return f"the program failed on its example inputs ({type(error).__name__}: {error})"
    return "the example inputs do not reach it"


def _call(module: fx.GraphModule, targets: dict[fx.Node, Any]) -> None:
    for node, target in targets.items():
        node.target = target
    for body in bodies(module):
        body.recompile()


def _fuse(module: fx.GraphModule, rewrite: _PackageRewrite) -> None:
    literals = (node for node in module.graph.find_nodes(op="get_attr") if "lifted_tensor" in node.target)
    graphs.simplify(module, {node: operator.attrgetter(node.target)(module) for node in literals})
    with graphs.as_dynamo_graph(module, training=False):
        rewrite.run(module)
    for site in rewrite.sites:
        if site.status == "declined":
            registry.add(site)


def _has_site_in_control_flow(module: fx.GraphModule, sites: Iterable[fx.Node]) -> bool:
    is_nested = any(node.graph is not module.graph for node in sites)
    return is_nested and any(call_name(node) in _CONTROL_FLOW for node in graphs.nodes_of(module))


def compile_package(
    stock: Callable[..., Any],
    model_: fx.GraphModule,
    example_inputs_: Sequence[Any],
    *args: Any,
    config_patches: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Stands for `stock`, which is `compile_fx_aot`. A program that is none of our business goes to it as it is."""
    if not dynamo.is_enabled() and all(node.target is not exported_attention for node in graphs.nodes_of(model_)):
        return stock(model_, example_inputs_, *args, config_patches=config_patches, **kwargs)
    module, (settings, patches) = graphs.copied(model_), resolve(config_patches)
    rewrite = _PackageRewrite(settings)
    if dynamo.is_enabled():
        _fuse(module, rewrite)
    functions: dict[Hashable, CppFunction] = {}
    calls = [node for node in graphs.nodes_of(module) if node.target is exported_attention]
    sites = {node: PackagedSite(node, config_patches or {}, functions) for node in calls}
    _call(module, {node: site.check for node, site in sites.items()})
    obstacle = _rehearse(module, example_inputs_) if any(site.needs_a_run for site in sites.values()) else ""
    for site in sites.values():
        site.settle(obstacle)
    _call(module, {node: site.trace for node, site in sites.items()})
    patches = without_stock_fusion(patches, rewrite.excluded)
    if _has_site_in_control_flow(module, sites):
        patches["allow_buffer_reuse"] = False  # torch 2.11 looks a body's buffers up in its parent's plan, and fails
    with defining(functions.values()):
        return stock(module, example_inputs_, *args, config_patches=patches, **kwargs)
