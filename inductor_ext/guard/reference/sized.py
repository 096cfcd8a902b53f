"""What a sampled run needs to know of a reference graph. It follows from the sizes alone, so it is kept."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Any

import sympy
import torch

from inductor_ext.guard.reference.eager import references
from inductor_ext.guard.reference.indexing import MOVES, Move
from inductor_ext.ir import reference
from inductor_ext.ir.index import evaluator
from inductor_ext.ir.reference import Node, Ref, ReferenceGraph


class SizedGraph:
    """Each list has an item for each node."""

    def __init__(self, graph: ReferenceGraph, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.nodes = [self._sized(node) for node in graph.nodes]
        self.shapes: list[tuple[int, ...]] = [self._filled(node.shape) for node in graph.nodes]
        self.sources = [references(node) for node in graph.nodes]
        self.inputs: list[frozenset[int]] = []  # those of the site that it depends on
        self.has_error: list[bool] = []  # whether it is on the path, or depends on a node that is
        for node, sources in zip(graph.nodes, self.sources, strict=True):
            own = frozenset(node.args[:1] if node.target is reference.site_input else ())
            self.inputs.append(own.union(*(self.inputs[ref.node] for ref in sources)))
            self.has_error.append(node.on_path or any(self.has_error[ref.node] for ref in sources))
        self.moves: dict[int, tuple[list[Move], Ref]] = {}  # a run of them from this node down, and what that reads
        self._find_moves(graph)

    def _find_moves(self, graph: ReferenceGraph) -> None:
        """Most nodes are views. A run of them is followed in one go, up to a node that another also reads."""
        uses = Counter(chain(*self.sources, graph.outputs, [graph.logits]))
        for number, node in enumerate(self.nodes):
            if getattr(node.target, "overloadpacket", None) not in MOVES:
                continue
            ref, source = node.args[0], self.nodes[node.args[0].node]
            if node.on_path or node.dtype == source.dtype:
                move = Move(node.target, node.args[1:], node.kwargs, self.shapes[number], self.shapes[ref.node])
                goes_on = source.on_path and uses[ref] == 1 and source.target is not torch.ops.aten.detach.default
                rest, origin = self.moves.get(ref.node, ([], ref)) if goes_on else ([], ref)
                self.moves[number] = [move, *rest], origin

    def _sized(self, node: Node) -> Node:
        return replace(node, args=self._filled(node.args), kwargs=self._filled(node.kwargs))

    def _filled(self, arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(self._filled, arg))
        return evaluator(arg)(self.sizes) if isinstance(arg, sympy.Expr) else arg


_latest: dict[int, SizedGraph] = {}  # by the graph's identity, since its hash takes as long as making one


def sized_graph(graph: ReferenceGraph, sizes: tuple[int, ...]) -> SizedGraph:
    if (sized := _latest.get(id(graph))) is None:
        weakref.finalize(graph, _latest.pop, id(graph), None)
    if sized is None or sized.sizes != sizes:
        sized = _latest[id(graph)] = SizedGraph(graph, sizes)
    return sized
