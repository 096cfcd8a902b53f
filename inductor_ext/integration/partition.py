"""Makes the backward see the values that the forward saw, whatever torch's partitioner chooses to compute again.

It takes every operation for repeatable and every input for unchanged. Under a memory budget it draws dropout's seeds
again, and at any budget it may save an input that the forward then overwrites. A budget of 0 ignores `MUST_SAVE`, so
its result is mended instead.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.fx_utils import get_node_storage
from torch.types import py_sym_types
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext.compat.collectives import GATHERS_AGAIN
from inductor_ext.integration import ops
from inductor_ext.integration.machinery.flops import as_compute_intensive
from inductor_ext.ir.digest import package_digest

aten = torch.ops.aten


def _holds(node: fx.Node, kinds: Any) -> bool:
    return isinstance(node.meta.get("val"), kinds)


def _draws(node: fx.Node) -> bool:
    """Whether a second run gives other values. What replays the generator's state, as a checkpoint may, does not."""
    if node.target is torch.ops.higher_order.invoke_subgraph:
        body = operator.attrgetter(str(node.all_input_nodes[0].target))(node.graph.owning_module)
        return any(map(_draws, body.graph.nodes))
    return _holds(node, torch.Tensor) and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class _Halves:
    """The forward returns its results, the saved tensors, then saved sizes. The backward takes the sizes first."""

    def __init__(self, forward: fx.Graph, backward: fx.Graph, results: int) -> None:
        self.forward, self.backward, self.results = forward, backward, results
        self.output = forward.output_node()

    @property
    def saved(self) -> list[fx.Node]:
        return list(self.output.args[0][self.results :])  # type: ignore[index,arg-type]

    @saved.setter
    def saved(self, nodes: list[fx.Node]) -> None:
        if roles := self.output.meta.get("desc"):
            known = dict(zip(self.saved, roles[self.results :], strict=False))
            new = [known.get(node, SavedForBackwardsAOTOutput(number)) for number, node in enumerate(nodes)]
            self.output.meta["desc"] = [*roles[: self.results], *new]
        self.output.args = ((*self.output.args[0][: self.results], *nodes),)  # type: ignore[index,misc]

    def _taken_as(self, saved: fx.Node) -> fx.Node:
        return next(node for node in self.backward.find_nodes(op="placeholder") if node.name == saved.name)

    def _hand_over(self, first: fx.Node, again: fx.Node) -> None:
        """Replaces the backward's `again` by the saved value of the forward's `first`."""
        if _holds(again, (list, tuple)):
            for part in list(again.users):
                with self.forward.inserting_after(first):
                    own = self.forward.node_copy(part, {again: first}.__getitem__)
                self._hand_over(own, part)
        else:
            sizes = sum(_holds(node, py_sym_types) for node in self.saved)
            with self.backward.inserting_before(self.backward.find_nodes(op="placeholder")[sizes]):
                again.replace_all_uses_with(self.backward.placeholder(f"saved_{again.name}"), propagate_meta=True)
            self.saved = [*self.saved, first] if _holds(first, py_sym_types) else [first, *self.saved]
        self.backward.erase_node(again)

    def unpack_saved_lists(self) -> None:
        """Under a budget, torch 2.11 may save an operator's results as one list, which it then cannot handle."""
        for whole in [node for node in self.saved if _holds(node, (list, tuple))]:
            self._hand_over(whole, self._taken_as(whole))
            self.saved = [node for node in self.saved if node is not whole]

    def copy_overwritten_inputs(self) -> None:
        # What the backward writes to must stay the input itself.
        overwritten = _written_storages(self.forward) - _written_storages(self.backward)
        inputs = self.forward.find_nodes(op="placeholder")
        for stale in self.saved:
            if get_node_storage(stale) in overwritten and stale.target is not aten.copy_.default:
                with self.forward.inserting_after(inputs[-1] if stale.op == "placeholder" else stale):
                    copy = self.forward.call_function(ops.kept_copy, (stale,))
                with stale.meta["val"].fake_mode:
                    copy.meta["val"] = torch.empty_like(stale.meta["val"])
                taken = self._taken_as(stale)
                taken.meta = {**copy.meta, "is_static_input": False}  # it has no fixed address
                # Inductor may write over a copy. Its cache must not give that code to a graph with the input itself.
                taken.name = taken.target = f"{taken.name}_copy"
                self.saved = [copy if node is stale else node for node in self.saved]

    def save_draws(self) -> None:
        drawn = {node.name: node for node in self.forward.nodes if _draws(node)}
        for again in [node for node in self.backward.nodes if node.name in drawn and _draws(node)]:
            self._hand_over(drawn[again.name], again)


def _written_storages(graph: fx.Graph) -> set[int | None]:
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {get_node_storage(write.args[0]) for write in writes} - {None}


class _Partitioner(CustomPartitionerFn):
    def __init__(self, theirs: CustomPartitionerFn | None) -> None:
        self.theirs = theirs

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        for copy in gm.graph.find_nodes(op="call_function", target=ops.kept_copy):
            copy.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # inside a checkpoint, its policy decides
        for node in gm.graph.nodes:
            if GATHERS_AGAIN in node.meta.get("custom", {}) and node.meta.get("partitioner_tag") == "is_forward":
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        with as_compute_intensive():
            forward, backward = (self.theirs or min_cut_rematerialization_partition)(gm, joint_inputs, **kwargs)
        halves = _Halves(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
        halves.copy_overwritten_inputs()
        halves.unpack_saved_lists()
        halves.save_draws()
        forward.recompile()
        backward.recompile()
        return forward, backward

    def uuid(self) -> Any:
        """None, which turns the caches off, if the user's partitioner cannot be identified."""
        name = self.theirs.uuid() if self.theirs else ""
        return None if name is None else (package_digest(), name)


def with_faithful_backward(patches: dict[str, Any]) -> dict[str, Any]:
    """Inductor's config patches, with our partitioner around the user's or the default one."""
    theirs = patches.get("custom_partitioner_fn", config.custom_partitioner_fn)
    return {**patches, "custom_partitioner_fn": _Partitioner(theirs)}
