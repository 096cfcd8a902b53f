"""The inputs of a graph that may have changed by the time a site's backward reads them.

Eager's backward reads the masks and operands that were made from them. A site looks through those to the inputs.

A write later in the graph would go unnoticed, so such an input is always copied. One after the graph is an error of
autograd's. That is worth a copy where the copy is tiny, or where eager and stock Inductor have one of their own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator
from functools import cached_property

import torch
from torch import fx

from inductor_ext.ir import KEY, QUERY
from inductor_ext.ir.attention import ROLES
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace import dtensor, views
from inductor_ext.patterns.trace.graph import AtenGraph, first, info, origin, packet, value
from inductor_ext.patterns.trace.private import saved_sdpa_masks
from inductor_ext.patterns.trace.provenance import call_name, is_buffer, is_inference_tensor
from inductor_ext.patterns.trace.recorder import storage_id
from inductor_ext.patterns.trace.symints import typical

aten = torch.ops.aten


def _elements(node: fx.Node) -> int:
    """The number of elements in memory, which for an expanded view is less than its shape says."""
    known = value(node)
    return math.prod(typical(size) for size, stride in zip(known.shape, known.stride, strict=True) if typical(stride))


def _bytes(node: fx.Node) -> int:
    return _elements(node) * value(node).dtype.itemsize


def _is_alias(node: fx.Node) -> bool:
    """Whether it is a view, or a copy that changes nothing, which Inductor drops."""
    is_copy = packet(node) in (aten.detach, aten._to_copy) and value(node).dtype == value(first(node)).dtype
    return is_copy or views.is_layout(node)


def _is_form(node: fx.Node) -> bool:
    """Whether it is made from one tensor alone, element by element."""
    return len(node.all_input_nodes) == 1 and (_is_alias(node) or pointwise.is_pointwise(node))


def _path_from_input(aten_graph: AtenGraph, site_input: fx.Node) -> list[fx.Node]:
    """The nodes from a graph input to the site input that stands for it. Empty if the graph computes that."""
    path, may_compute = [site_input], info(site_input).is_smaller_form
    while True:
        node = path[0]
        is_input = value(node).storage in aten_graph.input_storages
        if is_input and (aten_graph.writes.get(value(node).storage) or not _is_alias(node)):
            return path
        if not (_is_alias(node) or (may_compute and _is_form(node))):
            return []
        path.insert(0, node.all_input_nodes[0])


def _is_static(source: fx.Node) -> bool:
    """Whether it is a module's buffer or the like, which the partitioner saves at no cost."""
    held = origin(source)
    return held.op == "get_attr" or is_buffer(held)


class _Inputs:
    """What one site reads of its graph's inputs."""

    def __init__(self, aten_graph: AtenGraph, site: MatchedSite) -> None:
        self.aten_graph, self.site, self.chain = aten_graph, site, set(site.chain)
        self.operands = set(site.binding.inputs_of(*ROLES))
        self.library = next((node for node in site.chain if info(node).spelling.kind in ("sdpa", "flex")), None)

    @cached_property
    def small(self) -> set[int]:
        """The site inputs that are read for each query or for each key at most, such as lengths and padding."""
        aux = self.site.binding.aux
        nodes = (node for expr in self.site.attention.expressions for node in expr.walk())
        large = {aux[node.value].input for node in nodes if node.op == "load" and node.symbols >= {QUERY, KEY}}
        return {use.input for use in aux} - large - self.operands

    def mutated(self) -> Iterator[tuple[int, list[fx.Node]]]:
        """The number of each site input to copy, and its path from the graph input."""
        if not any(site_input.needs_grad for site_input in self.site.binding.inputs):
            return
        for number, (site_input, _) in enumerate(self.site.inputs):
            path = _path_from_input(self.aten_graph, site_input)
            if path and (self._cannot_be_saved(path[0]) or self._may_be_refilled(number, path)):
                yield number, path

    def _cannot_be_saved(self, source: fx.Node) -> bool:
        return self.aten_graph.overwriter(source) is not None or is_inference_tensor(origin(source))

    def _may_be_refilled(self, number: int, path: list[fx.Node]) -> bool:
        """Whether the input is worth a copy in case it is changed between the graph's end and its backward."""
        source, site_input = path[0], path[-1]
        if value(site_input).requires_grad or (value(source).is_parameter and not value(source).requires_grad):
            return False
        if number in self.small or info(site_input).is_smaller_form:
            return True
        if self.aten_graph.is_checkpointed:
            return False  # eager reads it again too
        if self._is_read_as_it_is(site_input, number in self.operands):
            return number not in self.operands and self._library_makes_a_copy(source)
        entries = [node for node in self._made_from(site_input) if self.chain & node.users.keys()]
        if self.library or number in self.operands or any(value(node).dtype != torch.bool for node in entries):
            return True
        # Stock Inductor makes a boolean mask again from its input, unless that is twice as large and costs memory.
        return not _is_static(source) and _bytes(source) >= 2 * _bytes(self.smallest_form(site_input))

    def _users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in self.site.bypassed or user in self.chain]

    def _made_from(self, site_input: fx.Node) -> list[fx.Node]:
        found = [site_input]
        for node in found:
            found += [user for user in self._users(node) if user not in self.chain and user not in found]
        return found

    def _is_read_as_it_is(self, node: fx.Node, is_operand: bool) -> bool:
        """Whether the tensor itself, or a view of it, goes into the products, the scores or a library's kernel."""
        for user in self._users(node):
            in_library = self.library is not None and origin(user) is origin(self.library)
            is_flex = self.library is not None and info(self.library).spelling.kind == "flex"
            if user in self.chain or (in_library and (is_operand or is_flex)):
                return True
            spreads = _elements(user) > _elements(node)  # as grouped keys are
            if _is_alias(user) and not spreads and self._is_read_as_it_is(user, is_operand):
                return True
        return False

    def _library_makes_a_copy(self, mask: fx.Node) -> bool:
        """Whether eager's SDPA saves something else than this float mask.

        Its kernels save the mask itself, unless they pad it. Its math backend saves the weights instead.
        """
        if self.library is None or not call_name(origin(self.library)).endswith("scaled_dot_product_attention"):
            return False
        output, given = (origin(node).meta.get("example_value") for node in (self.library, mask))
        if not (isinstance(given, torch.Tensor) and isinstance(output, torch.Tensor)) or dtensor.is_dtensor(output):
            return False
        return all(storage_id(each) != storage_id(given) for each in saved_sdpa_masks(output))

    def smallest_form(self, site_input: fx.Node) -> fx.Node:
        """The smallest of the slices, casts and comparisons through which the site reads this input."""
        forms = [site_input]
        while len(users := self._users(forms[-1])) == 1 and users[0] not in self.chain and _is_form(users[0]):
            forms.append(users[0])
        return min(forms, key=_bytes)


def mutated_inputs(aten_graph: AtenGraph, site: MatchedSite) -> dict[int, Hashable]:
    """The numbers of the op's tensors that its backward needs a copy of, each with a name for its contents.

    Layers that each cut or compare one input in the same way get the same name.
    """

    def signature(node: fx.Node) -> Hashable:
        return node.target, str(fx.node.map_arg((node.args, node.kwargs), lambda _: None))

    return {
        number: (path[0], *map(signature, path[1:]), site.inputs[number][1])
        for number, path in _Inputs(aten_graph, site).mutated()
    }


def smaller_forms(aten_graph: AtenGraph, site: MatchedSite) -> Iterator[str]:
    """The names of the nodes that the site had better stop at, since they are less to copy than its inputs."""
    inputs = _Inputs(aten_graph, site)
    query = site.inputs[site.binding.inputs_of("query")[0]][0]
    for number, (*_, site_input) in inputs.mutated():
        is_trifle = number in inputs.small and _elements(site_input) <= _elements(query)
        if not (is_trifle or value(site_input).requires_grad or info(site_input).must_materialize):
            if (form := inputs.smallest_form(site_input)) is not site_input:
                yield form.name


def stop_at_smaller_forms(aten_graph: AtenGraph, names: Collection[str]) -> None:
    """Makes sites stop at the nodes that `smaller_forms` named in another trace of the same graph."""
    for node in aten_graph.module.graph.nodes:
        if node.name in names:
            info(node).must_materialize = info(node).is_smaller_form = True
