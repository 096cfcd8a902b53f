"""What AOTInductor compiles in place of a program's sites. The guard decides that, on the example inputs."""

from __future__ import annotations

import operator
import random
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake

from inductor_ext.compat import dynamo, inductor
from inductor_ext.errors import InductorExtError, InductorExtWarning
from inductor_ext.flags import resolve
from inductor_ext.guard import compare
from inductor_ext.guard.check import Outcome, Verdict, check
from inductor_ext.guard.tolerance import NO_TOLERANCE, allows_no_difference
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.export import graphs, plain
from inductor_ext.integration.export.operators import exported_attention
from inductor_ext.integration.export.program import ExportRewrite
from inductor_ext.integration.export.running import local_spec, why_excluded, why_unfused
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.ir.stored import parse_stored
from inductor_ext.patterns import MatchResult
from inductor_ext.patterns.trace.provenance import bodies, call_name, locate
from inductor_ext.records import Note, Site
from inductor_ext.runtime import registry
from inductor_ext.runtime.guarding.fallback import Tier, fallback_order
from inductor_ext.runtime.log import SiteLog

_NO_KERNELS = "a package holds none of our kernels"
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl", "invoke_subgraph")
_KERNELS = {Tier.LIBRARY: "sdpa", Tier.FP32_LIBRARY: "sdpa, float32"}
_PACKAGED = Note("Packaged as PyTorch's scaled_dot_product_attention. The package's calls are not checked.")


class _PackageRewrite(ExportRewrite):
    """Takes only the sites that a package can hold fused. The others stay as they were written."""

    def _past_kernels(self, finding: MatchResult) -> str:
        return _NO_KERNELS

    def _record(self, spec: SiteSpec, source: str) -> Site:
        return spec.new_record()


def _whole_source(call: fx.Node, source: str) -> str:
    """A site's "file:line" with the folder that its description leaves out, if the call is in the same file."""
    (file, _, line), path = source.rpartition(":"), locate(call).source.rpartition(":")[0]
    return f"{path}:{line}" if path.endswith(file) else source


class _PackagedSite:
    """One call of `exported_attention`. Its node calls `check` on the example inputs, and `trace` for Inductor."""

    def __init__(self, node: fx.Node, options: dict[str, Any], has_barriers: bool) -> None:
        stored, device = parse_stored(node.args[0]), node.meta["val"][0].device  # type: ignore[arg-type]
        if isinstance(seed := node.args[3], fx.Node) and len(seed.users) > 1:
            raise InductorExtError(
                f"the sites at {stored.origin.source} share one dropout mask, which a package cannot hold. Export the "
                "model in eval mode, or package the program as it was before `fuse`."
            )
        self.spec = replace(stored.spec(device, stored.settings(options)), on_library=True)
        self.has_barriers, self.is_checked = has_barriers, self.spec.settings.guard == "off"
        self.tiers = fallback_order(self.spec)
        self.log = SiteLog(self.spec.origin.new_record(f"package of {self.spec.json}"), self.spec.settings)
        self.log.record.source = _whole_source(node, stored.origin.source)
        self.log.started()
        self.log.chose(_KERNELS[Tier.LIBRARY], ())
        registry.discard_unused(local_spec(stored, device)[0].new_record().id)
        registry.add(self.log.record)
        if reason := why_excluded(self.spec) or why_unfused(self.spec, _NO_KERNELS):
            self._decline(reason)
        elif allows_no_difference(self.spec.settings):
            self._reject(NO_TOLERANCE, is_tolerable=True)

    def _decline(self, reason: str) -> None:
        record, self.tiers = self.log.record, [Tier.EAGER]
        if self.spec.origin.kind != "softmax" and self.spec.reference.library_call is None:
            reason = f"{_NO_KERNELS}, so its {record.kind} call is spelled out, with all of its scores in memory"
            record.advice = "to keep PyTorch's kernel, package the program as it was before `fuse`"
            warnings.warn(f"inductor_ext: at {record.source}, {reason}; {record.advice}", InductorExtWarning, 2)
        record.status, record.reason, record.kernel = "declined", reason, None

    def _reject(self, reason: str, is_tolerable: bool) -> None:
        self.tiers = [Tier.EAGER]
        self.log.rejected(reason, is_tolerable)

    def trace(self, text: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None) -> list[Tensor]:
        if self.tiers[0] is Tier.EAGER:
            apart = self.has_barriers and self.log.record.status == "rejected"
            return plain.original_operations(self.spec, tensors, sizes, apart)
        return plain.on_sdpa(self.spec, tensors, sizes, exact=self.tiers[0] is Tier.FP32_LIBRARY)

    def check(self, text: str, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None) -> list[Tensor]:
        """Runs the very operations that the package is to hold, and goes down the tiers until they pass."""
        self.log.called()
        while True:
            results = self.trace(text, tensors, sizes, seed)
            if self.tiers[0] is Tier.EAGER or self.spec.settings.guard == "off" or not results[0].numel():
                return results
            verdict = self._verdict(tensors, sizes, results)
            if not verdict.failed:
                self.is_checked |= verdict.conclusive
                return results
            failed = _KERNELS[self.tiers.pop(0)]
            if self.tiers[0] is Tier.EAGER or verdict.outcome is Outcome.ERROR:
                self._reject(verdict.reason, verdict.is_tolerable)
            else:
                self.log.fell_back(failed, verdict.reason)
                self.log.chose(_KERNELS[self.tiers[0]], ())

    def _verdict(self, tensors: Sequence[Tensor], sizes: Sequence[int], results: Sequence[Tensor]) -> Verdict:
        spec, original = self.spec, plain.original_call(self.spec, tensors, sizes)
        line_up = partial(compare.outputs, spec.attention, original, results, None, random.Random(0))
        verdict = check(line_up, spec.settings, self.log.record.calls)
        self.log.checked(verdict)
        return verdict

    def settle(self, obstacle: str) -> None:
        """What the guard has not seen is not shipped."""
        if self.tiers[0] is not Tier.EAGER and not self.is_checked:
            self._decline(f"the guard could not check it: {obstacle}")
            self.log.record.advice = 'package with example inputs that reach it, or with guard="off"'
        if self.tiers[0] is not Tier.EAGER:
            self.log.record.notes.append(_PACKAGED)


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
    has_barriers = inductor.setting("use_joint_graph_passes", patches)  # without these, none would be taken out again
    calls = [node for node in graphs.nodes_of(module) if node.target is exported_attention]
    sites = {node: _PackagedSite(node, config_patches or {}, has_barriers) for node in calls}
    _call(module, {node: site.check for node, site in sites.items()})
    is_due = any(site.tiers[0] is not Tier.EAGER and not site.is_checked for site in sites.values())
    obstacle = _rehearse(module, example_inputs_) if is_due else ""
    for site in sites.values():
        site.settle(obstacle)
    _call(module, {node: site.trace for node, site in sites.items()})
    patches = without_stock_fusion(patches, rewrite.excluded)
    if _has_site_in_control_flow(module, sites):
        patches["allow_buffer_reuse"] = False  # torch 2.11 looks a body's buffers up in its parent's plan, and fails
    return stock(module, example_inputs_, *args, config_patches=patches, **kwargs)
