"""The work around a site that its kernels take in: mods of the operands as they are loaded, and of the output.

| Mod | Pays if |
|---|---|
| Query | nothing else reads its nodes, and what it starts from is in memory anyway |
| Key, value | also there is one tile of queries, and no backward: a mod is redone for each such tile |
| Key, joined along the head | there is no backward, which would need the joined keys in memory |
| A cache's new rows | there is one tile of queries, and no backward: see `cache_writes` |
| Output | its result goes to memory anyway, and in training it is a gate, whose gradient needs a pass in any case |

What does not pay, or cannot be expressed, stays with Inductor.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from inductor_ext.ir.attention import OUTPUT
from inductor_ext.ir.expr import FLOAT, Expr, columns
from inductor_ext.ir.expr.autodiff import gradients
from inductor_ext.ir.expr.operators import FLAT, OPERATORS
from inductor_ext.ir.expr.simplify import ONE, variable
from inductor_ext.ir.index import COLUMN, KEY, QUERY
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.arithmetic import convert
from inductor_ext.patterns.match.around.rows import LOOKUPS, RowInliner, RowSource, Unreadable, has_rule, is_alias
from inductor_ext.patterns.match.operands import MatchedMod, OperandSource
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import Index, IterationSpace
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    first,
    info,
    is_tensor,
    opaque,
    origin,
    packet,
    shape,
    time,
    value,
)

aten = torch.ops.aten

_MAX_SOURCES, _MAX_NODES = 12, 200
# Inductor leaves these to a library, so their operands and results are in memory.
_EXTERNAL = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten._scaled_mm, opaque}


@dataclass(frozen=True)
class Surroundings:
    """Finds the mods of one site. It does not look through `stops`, nor take the nodes of other sites."""

    aten_graph: AtenGraph
    space: IterationSpace
    stops: set[fx.Node]
    taken: Collection[fx.Node]
    computes: bool = True  # if not, mods only move elements
    looks_up: bool = False  # only where portable kernels apply the mod, as they alone check the user's indices

    def _is_wanted(self, node: fx.Node) -> bool:
        if packet(node) in LOOKUPS:
            return self.looks_up
        return self.computes or is_alias(node) or packet(node) is aten.cat

    def _may_absorb(self, node: fx.Node, dtype: torch.dtype) -> bool:
        """A rounding to another 16-bit type is the user's meaning."""
        if node in self.stops or node in self.taken or info(node).must_materialize:
            return False
        if info(node).in_place and value(node).visible is not None:  # a library call's own temporaries do not count
            return False
        is_held = not is_tensor(node) or value(node).dtype in (dtype, FLOAT)
        moves = is_tensor(node) and any(
            is_tensor(x) and value(x).device != value(node).device for x in node.all_input_nodes
        )
        return has_rule(node) and self._is_wanted(node) and is_held and not moves

    def _region(self, last: fx.Node, dtype: torch.dtype, barred: Collection[fx.Node]) -> set[fx.Node]:
        """`last`, and the nodes before it that nothing else reads."""
        region: set[fx.Node] = set()
        queue, seen = [(-time(last), last.name, last)], {last}
        while queue and len(region) < _MAX_NODES:
            node = heapq.heappop(queue)[2]
            if (node is last or region.issuperset(node.users)) and node not in barred and self._may_absorb(node, dtype):
                region.add(node)
                for each in set(node.all_input_nodes) - seen:
                    seen.add(each)
                    heapq.heappush(queue, (-time(each), each.name, each))
        return region

    def _inlined(
        self,
        last: fx.Node,
        position: Index,
        source: OperandSource,
        row: sympy.Symbol,
        given: fx.Node | None = None,
        place: Callable[[RowInliner], Expr] | None = None,
    ) -> MatchedMod | None:
        """The largest mod that ends at `last`. The node `given` is the attention's own output.

        A new row has a `place`, and its mod may be a plain copy.
        """
        spans = zip((*self.space.outer, row), source.view.moves, strict=False)
        axes, width = frozenset(axis for axis, moves in spans if moves), int(source.view.sizes[-1])
        barred: set[fx.Node] = set() if given is None else {given}
        while (region := self._region(last, source.dtype, barred)) or place:
            inliner = RowInliner(self.space, self.stops, region, axes, width, self._is_wanted)
            inliner.given = {} if given is None else {given: variable(OUTPUT)}
            try:
                mod = _numbered(convert(inliner.at(last, position), FLOAT), place and place(inliner), inliner)
                for each in mod.sources:
                    self._require_gradient(each, mod, axes)
                if mod.looks_up and not _can_check_indices(mod):
                    return Surroundings._inlined(
                        replace(self, looks_up=False), last, position, source, row, given, place
                    )
                is_small = len(mod.sources) <= _MAX_SOURCES and len([*mod.expr.walk()]) <= _MAX_NODES
                return mod if is_small and (mod.sources or given) else None
            except Unreadable as problem:
                # Stop one step earlier. At a table that was looked through, stop at what is made from it.
                nearer = {problem.node} & region or region.intersection(problem.node.users)
                if not nearer:
                    return None
                barred |= nearer
        return None

    def _require_gradient(self, source: RowSource, mod: MatchedMod, axes: frozenset[sympy.Symbol]) -> None:
        """Kernels write a gradient through the source's view, so each of its elements must have a writer."""
        node = source.node
        if not value(node).requires_grad:
            return
        is_alone = sum(each.node is node for each in mod.sources) == 1 and node not in mod.absorbed
        if not (is_alone and views.covers(source.view, shape(node), self.space.zeros)):
            raise Unreadable(node)
        reads = [read for read in columns.loads_in([mod.expr]) if mod.sources[read.value] is source]
        if _reached(mod.expr).isdisjoint(reads):  # eager would give it no gradient, and kernels one of zeros
            raise Unreadable(node)
        if source.computed:
            dim = -1 - len(source.widths)
            is_once = source.computed == 1 and len({read.args[dim] for read in reads}) == 1 and axes <= reads[0].symbols
            if not (is_once and self._is_piece(reads[0].args[dim], source.view.sizes[dim])):
                raise Unreadable(node)

    def _is_piece(self, at: Expr, size: sympy.Expr) -> bool:
        """Whether an index runs through one whole piece of a sequence that is joined from several."""
        start = sympy.expand(QUERY - at.value) if at.op == "index" else QUERY
        is_fixed = not start.free_symbols & self.space.sizes.keys()
        return bool(
            is_fixed and start.is_nonnegative and sympy.expand(self.space.sizes[QUERY] - start - size).is_nonnegative
        )

    def _is_stored(self, node: fx.Node, mod: MatchedMod) -> bool:
        """Whether the tensor would be in memory even if Inductor ran the mod."""
        readers = set(mod.absorbed)
        while readers.issuperset(node.users) and node not in self.stops and packet(node) not in _EXTERNAL:
            if not is_alias(node):
                return False
            readers.add(node)
            node = first(node)
        return True

    def of_operand(self, source: OperandSource, row: sympy.Symbol) -> OperandSource:
        """The operand with its mod, if it has one that pays."""
        is_private = all(len(node.users) == 1 for node in (*source.passed, source.node))
        if not is_private or source.operand_slice or not source.view.moves[-1]:
            return source
        mod = self._inlined(source.node, source.position, source, row)
        if mod is None or not any(map(_is_work, mod.absorbed)):
            return source
        own = (each for each in mod.sources if mod.absorbed.intersection(each.node.users) and each.widths)
        sized = (each.node for each in own if len(each.view.sizes) > sum(map(bool, source.view.moves[:-1])))
        return replace(source, mod=mod) if all(self._is_stored(node, mod) for node in sized) else source

    def of_joined_keys(self, source: OperandSource) -> OperandSource:
        """The keys with a mod that reads each of two segments of their head in place, if they are so joined."""
        joined = replace(self, computes=False).of_operand(source, KEY)
        if joined.mod is None or (expr := joined.mod.expr).op != "where":
            return source
        return joined if expr.args[0].symbols == {COLUMN} and {x.op for x in expr.args[1:]} == {"load"} else source

    def of_new_rows(self, rows: OperandSource, positions: fx.Node, row: sympy.Expr) -> MatchedMod | None:
        """The mod that gives a cache's new rows, and their positions."""

        def place(inliner: RowInliner) -> Expr:
            return inliner.looked_up(positions, (row,), self.space.keys)

        return self._inlined(rows.node, rows.position, rows, QUERY, place=place)

    def _goes_to_memory(self, node: fx.Node) -> bool:
        return any(
            packet(user) in _EXTERNAL or (views.is_layout(user) and self._goes_to_memory(user)) for user in node.users
        )

    def of_output(self, result: OperandSource) -> OperandSource:
        """The result after its epilogue, if it has one that pays."""
        node, position, passed, found = result.node, result.position, [*result.passed], None
        indexer, axes = self.space.indexer(result.view.sizes[-1]), (*self.space.outer, QUERY, COLUMN)
        while len(node.users) == 1 and self._is_step(node, user := next(iter(node.users)), result.dtype):
            moved = position if pointwise.is_pointwise(user) else views.push(user, position, indexer)
            if moved is None:
                break
            passed.append(node)
            node, position, view = user, moved, views.strided(moved, axes, indexer)
            if view and value(node).visible is origin(node) and views.covers(view, shape(node), indexer.zeros):
                found = replace(result, node=node, position=position, view=view, passed=tuple(passed))
        if found is None or not self._goes_to_memory(found.node) or not result.view.moves[-1]:
            return result
        mod = self._inlined(found.node, found.position, result, QUERY, given=result.node)
        nodes = {*found.passed[len(result.passed) + 1 :], found.node}
        if mod is None or not nodes <= mod.absorbed or not any(map(_is_work, mod.absorbed)):
            return result
        if any(node.op == "row_sum" for node in mod.expr.walk()):
            return result
        if value(found.node).requires_grad and not (value(result.node).requires_grad and _is_gate(mod.expr)):
            return result
        return replace(found, mod=mod)

    def _is_step(self, node: fx.Node, user: fx.Node, dtype: torch.dtype) -> bool:
        """Whether the epilogue may go on to this user. A write must reach a tensor and all of its views."""
        if not is_tensor(user) or not self._may_absorb(user, dtype) or self.aten_graph.overwriter(node) is not None:
            return False
        return views.is_layout(user) or (pointwise.is_pointwise(user) and shape(user) == shape(node))


def _numbered(expr: Expr, position: Expr | None, inliner: RowInliner) -> MatchedMod:
    """The mod, with only the sources that are left in its expressions."""
    used = list(dict.fromkeys(node.value for node in columns.loads_in([expr, position or expr])))

    def renumber(node: Expr) -> Expr:
        return Expr("load", node.dtype, node.args, used.index(node.value)) if node.op == "load" else node

    sources = tuple(inliner.sources[slot] for slot in used)
    expr, position = expr.rewrite(renumber), position and position.rewrite(renumber)
    return MatchedMod(expr, sources, frozenset(inliner.absorbed), frozenset(inliner.inlined), position)


def _reached(expr: Expr) -> set[Expr]:
    """The nodes that a gradient can reach."""
    found = {expr}
    for node in reversed([*expr.walk()]):
        if node in found and OPERATORS[node.op].derivative is not FLAT:
            found.update(arg for arg in node.args if arg.dtype == FLOAT)
    return found


def _can_check_indices(mod: MatchedMod) -> bool:
    """Whether each computed index is one for each row, and counts in all rows. In a join it does in one piece."""
    conditions = (node.args[0] for node in mod.expr.walk() if node.op == "where")
    if any(columns.is_positional(each) and each.symbols - {COLUMN} for each in conditions):
        return False
    rows = (read.args[: len(read.args) - len(mod.sources[read.value].widths)] for read in columns.loads_in([mod.expr]))
    return not any(COLUMN in at.symbols for indices in rows for at in indices)


def _is_work(node: fx.Node) -> bool:
    """Whether a kernel could not get the same from strides."""
    return not views.is_layout(node)


def _is_gate(expr: Expr) -> bool:
    """Whether the output's own gradient depends on a tensor."""
    slope = gradients(expr, ONE).get(variable(OUTPUT))
    return slope is not None and bool(columns.loads_in([slope]))
