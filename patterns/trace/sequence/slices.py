"""Which calls of a Dynamo graph assign to a slice of the scores, and where such a slice lies."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.symints import expression_of, surely

RESHAPES = ("view", "view_as", "reshape", "flatten", "unflatten")
_CUTS = ("getitem", "narrow", "select", "diagonal", "chunk", "split", "unbind")
# Calls whose result may share its operand's memory in one process, though autograd knows no view here.
_VIEWS = {*RESHAPES, *_CUTS, "getattr", "_get_data_attr", "contiguous", "detach"}
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow")
_PURE = ("and_", "or_", "not_")  # of the module `operator`


@dataclass(frozen=True)
class Cut:
    """Along one dimension. Negative bounds count from the end, as in Python."""

    dim: int
    start: Any  # this and the end are None, ints or SymInts
    end: Any
    drops: bool = False  # as an integer index does

    @property
    def key(self) -> tuple[Any, ...]:
        bounds = (expression_of(x) if isinstance(x, torch.SymInt) else x for x in (self.start, self.end))
        return self.dim, self.drops, *bounds


def cuts_of(index: Any, rank: int) -> tuple[Cut, ...] | None:
    """None unless the index has only integers, `...` and slices without steps, and the signs are known."""
    entries = list(index) if isinstance(index, tuple) else [index]
    cuts, dim = [], 0
    for entry in entries:
        if entry is Ellipsis:
            dim += rank - len(entries) + 1
            continue
        is_slice = isinstance(entry, slice) and (entry.step is None or _is_number(entry.step, 1))
        start, end = (entry.start, entry.stop) if is_slice else (entry, None)
        if not all(_has_sign(each) or (is_slice and each is None) for each in ((start, end) if is_slice else [start])):
            return None
        if not is_slice:
            end = None if _is_number(start, -1) else start + 1
            if not (end is None or (_has_sign(end) and surely(end != 0))):
                return None
        start = None if _is_number(start, 0) else start
        if not (is_slice and start is None and end is None):
            cuts.append(Cut(dim, start, end, drops=not is_slice))
        dim += 1
    return tuple(cuts)


def _is_number(given: Any, number: int) -> bool:
    return type(given) is int and given == number


def _has_sign(bound: Any) -> bool:
    return type(bound) in (int, torch.SymInt) and (surely(bound >= 0) or surely(bound < 0))


def is_in_place(call: fx.Node) -> bool:
    name = call_name(call)
    if name.strip("_") in _AUGMENTED or (name.endswith("_") and not name.startswith("_") and name not in _PURE):
        return True
    names = inspect.signature(call.target).parameters if inspect.isfunction(call.target) else ()
    return bool({**dict(zip(names, call.args, strict=False)), **call.kwargs}.get("inplace"))


def returns_its_operand(call: fx.Node) -> bool:
    """As `float` does for float32, so that a write to either is one to both."""
    return _example(call) is _example(call.all_input_nodes[0]) and isinstance(_example(call), Tensor)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _bases(node: fx.Node) -> set[int]:
    tensors = (each for each in tree_leaves(_example(node)) if isinstance(each, Tensor))
    return {id(each if each._base is None else each._base) for each in tensors}


def _is_view(call: fx.Node, of: fx.Node) -> bool:
    return call_name(call) in _VIEWS or not _bases(call).isdisjoint(_bases(of))


def assigning_calls(graph: fx.Graph, scores: set[fx.Node]) -> set[fx.Node]:
    """Each `setitem` on the scores or a view of them, each view that is written to, and each cut written back."""
    aliases, found = set(scores), set[fx.Node]()
    for node in graph.nodes if scores else ():
        target: Any = node.args[0] if node.args else None
        if not (isinstance(target, fx.Node) and target in aliases):
            continue
        if _is_view(node, target) or is_in_place(node):
            aliases.add(node)
        if (is_assignment := call_name(node) == "setitem") or is_in_place(node):
            if is_assignment:
                found |= {node, *_cuts_behind(node.args[2], target)}
            while target not in scores:
                found.update(() if is_in_place(target) else [target])
                target = target.args[0]
    return found


def _cuts_behind(assigned: Any, whole: fx.Node) -> list[fx.Node]:
    queue = [assigned] if isinstance(assigned, fx.Node) else []
    for node in queue:
        queue.extend(each for each in node.all_input_nodes if each > whole and each not in queue)
    return [node for node in queue if call_name(node) in _CUTS and node.args[0] is whole]
