"""`fuse`: puts the operator of a stored site in place of each attention of an exported program."""

from __future__ import annotations

import copy
import operator
from dataclasses import replace

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from inductor_ext.flags import Settings
from inductor_ext.integration.calls import site_arguments
from inductor_ext.integration.export import graphs
from inductor_ext.integration.export.operators import exported_attention
from inductor_ext.integration.export.running import local_spec
from inductor_ext.integration.fuse_attention import Rewrite
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.ir.stored import StoredSite
from inductor_ext.patterns import Decline, MatchedSite, MatchResult, Replacer, find_sites
from inductor_ext.patterns.trace.graph import AtenGraph, value
from inductor_ext.records import Site
from inductor_ext.runtime import registry


class ExportRewrite(Rewrite):
    """The pass over an exported graph. Its sites take no mods, so that they can run without our kernels too."""

    def _find_sites(self, graph: fx.GraphModule) -> list[tuple[AtenGraph, list[list[MatchResult]]]]:
        found = find_sites(graph, takes_mods=False)
        for aten_graph, _ in found:
            for node, held in aten_graph.held.items():
                if isinstance(like := node.meta.get("val"), Tensor) and like.dtype != value(held).dtype:
                    advice = "put `torch.autocast` inside the model's forward, or around both `export` and `fuse`"
                    raise Decline("the program was exported under other autocast settings", advice=advice)
        return found

    def _require_fusable(self, finding: MatchResult, is_term: bool) -> None:
        super()._require_fusable(finding, is_term)
        if finding.matched is not None and finding.matched.probe is not None:
            reason = f"an exported program has no operator for {finding.matched.purpose}"
            raise Decline(reason, advice="export a model that does not use its attention weights")

    def _why_no_library(
        self, finding: MatchResult, attention: Attention, is_term: bool, settings: Settings
    ) -> str | None:
        """Any mask may come to need a gradient. That is a matter for the call in which it does."""
        aux = tuple(replace(tensor, needs_grad=False) for tensor in attention.aux)
        return super()._why_no_library(finding, replace(attention, aux=aux), is_term, settings)

    def _record(self, spec: SiteSpec, source: str) -> Site:
        return registry.enrol(local_spec(StoredSite.of(spec), spec.device)[0].json, source)

    def _call_site(self, spec: SiteSpec, matched: MatchedSite, replacer: Replacer) -> list[fx.Node]:
        arguments = site_arguments(matched, replacer, has_backward=False)  # a program holds no `snapshot`
        results = replacer.call(exported_attention, StoredSite.of(spec).json, *arguments)
        return [replacer.call(operator.getitem, results, number) for number in range(spec.num_outputs)]


def _restore_names(module: fx.GraphModule, successors: dict[str, str]) -> None:
    """The program's signatures name nodes, so what took a node's place takes its name."""
    nodes = {node.name: node for node in module.graph.nodes}
    for old, new in successors.items():
        if old not in nodes and new in nodes and nodes[new].op == "call_function":
            nodes[new].name = old
    module.recompile()


def _with_graph(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    signature, calls = copy.deepcopy(program.graph_signature), list(map(copy.copy, program.module_call_graph))
    for spec, result in zip(signature.output_specs, module.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, fx.Node):
            spec.arg.name = result.name
    names = {node.name for node in module.graph.nodes}
    for call in calls:
        arguments = (*call.signature.inputs, *call.signature.outputs) if call.signature else ()
        if any(each.name not in names for each in arguments if not isinstance(each, ConstantArgument)):
            call.signature = None  # a site has taken in one of this module's arguments or results
    fused = ExportedProgram(
        module,
        module.graph,
        signature,
        dict(program.state_dict),
        copy.deepcopy(program.range_constraints),
        calls,
        program.example_inputs,
        dict(program.constants),
        verifiers=program.verifiers,
    )
    fused._guards_code = list(program._guards_code)  # a program that was loaded cannot work them out again
    return fused


def fuse_program(program: ExportedProgram, rewrite: ExportRewrite) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"inductor_ext.fuse takes what torch.export.export returns, and got a {type(program).__name__}. "
            'For a module, use torch.compile(module, backend="inductor_ext"), or export it first.'
        )
    module, signature = graphs.copied(program.graph_module), program.graph_signature
    inputs = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
    lifted = signature.inputs_to_lifted_tensor_constants
    graphs.simplify(module, {inputs[name]: program.constants[target] for name, target in lifted.items()})  # type: ignore[misc]
    frozen = {name for name in (*signature.inputs_to_buffers, *lifted) if not inputs[name].meta["val"].requires_grad}
    successors: dict[str, str] = {}

    def note_successor(old: fx.Node, new: str, user: fx.Node) -> None:
        successors[old.name] = new

    with graphs.as_dynamo_graph(module, frozen), module._set_replace_hook(note_successor):
        rewrite.run(module)
    _restore_names(module, successors)
    return _with_graph(program, module if rewrite.specs else graphs.copied(program.graph_module))
