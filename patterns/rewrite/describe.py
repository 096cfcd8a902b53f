"""A solved chain as plain values: its `Attention`, its `Binding` and its `ReferenceGraph`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.ir.attention import Attention, AuxTensor, CacheWrite, ModSource, Operand, RowMod
from inductor_ext.ir.binding import Binding, Input, InputView, View
from inductor_ext.ir.expr import FLOAT, SCORE, Expr, const, index
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.ir.index import COLUMN, KEY, QUERY, dynamic_size, param
from inductor_ext.ir.reference import Node, Ref, ReferenceGraph, Write
from inductor_ext.ir.spec import Ring
from inductor_ext.patterns.arithmetic import call
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.inline import Load
from inductor_ext.patterns.match.operands import MatchedMod, OperandSource, value_in_key
from inductor_ext.patterns.match.rows import numbering, row_order
from inductor_ext.patterns.match.score import RowStatistics
from inductor_ext.patterns.match.solve import Solution
from inductor_ext.patterns.readers.derive import Probe
from inductor_ext.patterns.readers.dims import Dims
from inductor_ext.patterns.trace.axes import IterationSpace
from inductor_ext.patterns.trace.graph import (
    in_order,
    info,
    is_tensor,
    memory_order,
    opaque,
    origin,
    python_number,
    rank,
    shape,
    value,
)
from inductor_ext.patterns.trace.symints import size_of, typical

aten = torch.ops.aten

_MAX_NODES = 1000
# Eager converts their numbers to the tensor's type, and raises an error if that overflows. Inductor does not.
_FILLS = {aten.masked_fill, aten.fill, aten.full, aten.scalar_tensor, aten.constant_pad_nd, aten.threshold}
_CLAMPS = {aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh}  # only on a CPU


@dataclass(frozen=True)
class MatchedSite:
    """A site that can be fused: its three values, and the ATen nodes that the fused op reads and replaces."""

    attention: Attention
    binding: Binding
    reference: ReferenceGraph
    inputs: tuple[tuple[fx.Node, torch.dtype], ...]  # the op's tensors, and the types to pass them in
    sizes: tuple[sympy.Symbol, ...]  # the op's integers, as torch's symbols
    result: fx.Node
    statistics: RowStatistics | None
    row_order: tuple[int, ...]  # of the batch axes and the query, as the rows of the statistics have them
    queries: sympy.Expr  # their number, in torch's symbols
    space: IterationSpace
    before: fx.Node  # the Dynamo node in front of which the op goes
    dropout: fx.Node | None
    numbering: Hashable  # of its rows, on which dropout's mask depends; None if it is not known
    division: fx.Node | None  # the Dynamo node that normalises after the product, which the op does already
    chain: tuple[fx.Node, ...]  # from one product to the other
    replaced: frozenset[fx.Node]  # what is needless once the op is in
    bypassed: frozenset[fx.Node]  # what the op reads through, which others may still need
    writes: tuple[fx.Node, ...] = ()  # into caches, which the op makes in their place
    # The rest is for a family. Its first site has each reader with the node that stands in for it.
    stand_ins: tuple[tuple[fx.Node, fx.Node], ...] = ()
    directions: tuple[Dims, Dims] = field(default_factory=lambda: ({}, {}))  # where the keys go, and the queries
    purpose: str = ""  # of a site that only serves readers, and whose own result is not used
    probe: Probe | None = None  # if set, the op gives its gradient
    gradient: MatchedSite | None = None  # the site that differentiates that gradient
    ring: Ring | None = None  # if set, some of `inputs` are this rank's shards
    why_gathered: str = ""  # for sharded keys that it reads whole


class _Describer:
    """Numbers a solution's inputs, sizes and parameters as it meets them."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.builder, self.chain = solution, solution.builder, solution.builder.chain
        self.inputs: dict[fx.Node, torch.dtype] = {}
        self.orders: dict[fx.Node, tuple[int, ...]] = {}
        self.sizes: dict[sympy.Symbol, sympy.Symbol] = {}
        self.params: dict[sympy.Expr, sympy.Symbol] = {}
        self.nodes: list[Node] = []
        self.refs: dict[fx.Node, Ref] = {}
        sources = (solution.query, solution.key, solution.value, solution.result)
        slices = [source.operand_slice for source in sources if source.operand_slice]
        self.stand_ins = {operand_slice.whole: operand_slice.stand_in[-1] for operand_slice in slices}
        self.mods = [mod for source in sources for mod in source.mods]
        self.caches = [source for source in sources if source.write]
        in_rows = {source.node for source in sources}.union(each.node for mod in self.mods for each in mod.sources)
        self.only_compared = self.builder.only_compared() - in_rows
        self.packed = {source.node for source in sources if source.is_packed}
        self.on_path = {
            *(node for operand_slice in slices for node in operand_slice.stand_in),
            *self.chain.score_path,
            *self.chain.weight_path,
            *self.chain.softmax.inner,
            *(node for source in sources for node in (source.node, *source.passed)),
            *(node for mod in self.mods for node in mod.absorbed),
        }

    def size(self, size: sympy.Expr) -> sympy.Expr:
        for symbol in sorted(size.free_symbols, key=str):
            self.sizes.setdefault(symbol, dynamic_size(len(self.sizes)))
        return size.xreplace(self.sizes)

    def shape(self, sizes: tuple[sympy.Expr, ...]) -> tuple[sympy.Expr, ...]:
        return tuple(map(self.size, sizes))

    def view(self, view: View) -> View:
        def moves(pairs: tuple[tuple[int, sympy.Expr], ...]) -> tuple[tuple[int, sympy.Expr], ...]:
            return tuple((dim, self.size(amount)) for dim, amount in pairs)

        return View(self.shape(view.sizes), tuple(map(moves, view.moves)), moves(view.start))

    def use(self, node: fx.Node, dtype: torch.dtype, view: View | None) -> InputView:
        self.inputs.setdefault(node, dtype)
        return InputView(list(self.inputs).index(node), view and self.view(view))

    def needs_grad(self, node: fx.Node) -> bool:
        return value(node).requires_grad and not self.builder.is_detached and node not in self.only_compared

    def operand(self, source: OperandSource) -> Operand:
        spans = tuple(bool(moves) for moves in source.view.moves[:-2])
        return Operand(
            source.dtype,
            int(source.view.sizes[-1]),
            spans,
            self.needs_grad(source.node),
            self.mod(source.mod, source.dtype) if source.mod else None,
            self.write(source.write.mod, source.dtype) if source.write else None,
        )

    def in_params(self, expr: Expr) -> Expr:
        return expr.rewrite(lambda node: index(self.with_params(node.value)) if node.op == "index" else node)

    def mod(self, mod: MatchedMod, dtype: torch.dtype) -> RowMod:
        described = (ModSource(value(x.node).dtype, x.computed, x.widths, self.needs_grad(x.node)) for x in mod.sources)
        return RowMod(self.in_params(mod.expr), tuple(described), dtype, mod.looks_up)

    def write(self, mod: MatchedMod, dtype: torch.dtype) -> CacheWrite:
        assert mod.position is not None
        return CacheWrite(self.mod(mod, dtype), self.in_params(mod.position), int(self.builder.space.sizes[QUERY]))

    def sources(self, mod: MatchedMod | None) -> tuple[InputView, ...]:
        return tuple(self.use(each.node, value(each.node).dtype, each.view) for each in mod.sources) if mod else ()

    def reads(self) -> tuple[tuple[InputView, ...], ...]:
        """For each of `ROLES`."""
        found = self.solution
        operands = [
            self.sources(each.mod) or (self.use(each.node, each.dtype, each.view),)
            for each in (found.query, found.key, found.value)
        ]
        others = (found.result.mod, *(each.write.mod if each.write else None for each in (found.key, found.value)))
        return *operands, *map(self.sources, others)

    def aux(self, load: Load) -> tuple[AuxTensor, InputView]:
        known = value(load.node)
        dtype = FLOAT if known.dtype == torch.float64 else known.dtype
        if load.view and {QUERY, KEY} <= load.axes and known.storage not in self.chain.aten_graph.input_storages:
            # Computed in the graph, so it can as well be computed with its keys adjacent.
            inner, order = load.view.moves[-1][0][0], memory_order(load.node)
            if typical(known.stride[inner]) != 1:
                self.orders[load.node] = (*(dim for dim in order if dim != inner), inner)
        dims = len(load.view.sizes) if load.view else rank(load.node)
        return AuxTensor(dtype, dims, self.needs_grad(load.node)), self.use(load.node, dtype, load.view)

    def with_params(self, position: sympy.Expr) -> sympy.Expr:
        """The position, with a run-time parameter for each part that does not move with the axes."""
        axes = {*self.builder.space.sizes, COLUMN}
        if position.is_Integer or position in axes:
            return position
        if position.is_Symbol or not position.free_symbols & axes:
            return self.params.setdefault(position, param(len(self.params)))
        return position.func(*map(self.with_params, position.args))

    def expression(self, expr: Expr) -> Expr:
        """The expression in its final form: slots and parameters numbered, and the operands' scales applied."""
        slots = {slot: number for number, slot in enumerate(self.builder.used_slots())}
        scale = const(self.solution.query.scale * self.solution.key.scale)

        def finish(node: Expr) -> Expr:
            if node.op == "load":
                return Expr("load", node.dtype, node.args, slots[node.value])
            if node.op == "index":
                return index(self.with_params(node.value))
            return call("mul", SCORE, scale) if node == SCORE else _one_scale(node)

        return expr.rewrite(finish)

    def argument(self, arg: Any) -> Any:
        if isinstance(arg, (list, tuple)):
            return tuple(map(self.argument, arg))
        if isinstance(arg, torch.SymInt):
            return self.size(size_of(arg))
        if isinstance(arg, (torch.SymFloat, torch.SymBool)):
            return float(arg) if isinstance(arg, torch.SymFloat) else bool(arg)
        return self.refs[self.stand_ins.get(arg, arg)] if isinstance(arg, fx.Node) else arg

    def reference_node(self, node: fx.Node, target: Any, args: Any, kwargs: dict[str, Any]) -> Node:
        sizes, dtype = (
            (self.shape(shape(node)), self.inputs.get(node, value(node).dtype)) if is_tensor(node) else ((), FLOAT)
        )
        if is_tensor(node):
            _require_in_range(node, getattr(target, "overloadpacket", None), args, kwargs)
        keywords = tuple((key, self.argument(arg)) for key, arg in kwargs.items())
        return Node(
            target,
            self.argument(args),
            keywords,
            shape=sizes,
            dtype=dtype,
            on_path=node in self.on_path,
            rounds_if_masked=node in self.builder.rounded_if_masked,
            python_number=node.target is python_number,
        )

    def literal(self, node: fx.Node) -> float | None:
        """The value of a node that the reference graph need not be given."""
        if node in self.chain.others and node not in self.chain.weight_path:
            return 0.0
        if not is_tensor(node) or node in self.inputs:
            return None
        known = value(node)
        return known.constant if known.number is None else float(known.number)

    def add_nodes(self, outputs: list[fx.Node]) -> None:
        """Copies all that `outputs` need, back to the op's inputs, into the reference graph."""
        needed, queue = set(outputs), list(outputs)
        for node in queue:
            if node in self.inputs or self.literal(node) is not None:
                continue
            if node.target is opaque or info(node).crosses_ranks:
                self.use(node, value(node).dtype, None)  # folded out of the expression, yet read by eager
                continue
            inputs = (self.stand_ins.get(each, each) for each in node.all_input_nodes)
            queue.extend(fresh := [each for each in inputs if each not in needed])
            needed.update(fresh)
            if len(needed) > _MAX_NODES:
                raise Decline(f"its masks and biases take more than {_MAX_NODES} operations", self.chain.softmax.probs)
        for node in in_order(needed):
            if node in self.inputs:
                made = self.reference_node(node, reference.site_input, (list(self.inputs).index(node),), {})
            elif (fill := self.literal(node)) is not None:
                where = {"dtype": value(node).dtype, "device": value(node).device}
                made = self.reference_node(node, aten.full.default, (value(node).shape, fill), where)
            else:
                made = self.reference_node(node, node.target, node.args, dict(node.kwargs))
            self.refs[node] = Ref(len(self.nodes))
            self.nodes.append(made)

    def library_call(self) -> tuple[Ref, Node] | None:
        """The SDPA call that eager makes for the site, if it can be made from the op's inputs."""
        for node in self.refs:
            made = info(node).library_call
            if made and node in self.on_path and all(arg is None or arg in self.refs for arg in made.args):
                inner_inputs = (each for each in self.inputs if origin(each) is origin(node) and each not in made.args)
                if node in self.inputs or any(value(each).requires_grad for each in inner_inputs):
                    return None
                return self.refs[node], self.reference_node(node, made.target, made.args, made.kwargs)
        return None

    def attention(self, aux: tuple[AuxTensor, ...]) -> Attention:
        solution, builder, softmax = self.solution, self.builder, self.chain.softmax
        score_mod, prob_mod = self.expression(builder.score_mod), self.expression(builder.prob_mod)
        sink = builder.sink and self.expression(builder.sink)
        backends, is_sdpa = self.chain.aten_graph.backends[origin(softmax.probs)], softmax.spelling.kind == "sdpa"
        has_float32 = FLOAT in (solution.query.dtype, solution.value.dtype)
        # The switch is for matmuls. SDPA's kernels do not follow it.
        follows_tf32 = value(self.chain.pv).device.type == "cuda" and has_float32 and not is_sdpa
        query, key, values = map(self.operand, (solution.query, solution.key, solution.value))
        output_mod = self.mod(solution.result.mod, value(solution.result.node).dtype) if solution.result.mod else None
        return Attention(
            query=query,
            key=key,
            value=values,
            score_mod=score_mod,
            prob_mod=prob_mod,
            sink=sink,
            aux=aux,
            params=len(self.params),
            dropout=builder.dropout.args[1] if builder.dropout else 0.0,  # type: ignore[arg-type]
            zero_dead_rows=softmax.zero_dead_rows,
            returns_lse=self.chain.statistics is not None,
            tf32=follows_tf32 and _allows_tf32(),
            reads_masked=softmax.spelling.reads_masked,
            backends=backends,
            exact=is_sdpa and backends == ("MATH",),
            value_in_key=value_in_key(solution.key, solution.value, builder.space),
            output_mod=output_mod,
            is_decoding=builder.space.has_few_queries and not value(self.chain.pv).requires_grad,
        )

    def add_statistics(self, statistics: RowStatistics) -> list[Ref]:
        """Adds them to the reference graph as kernels give them: in float32, and by batch axes and query."""

        def add(target: Any, sizes: Any, *args: Any, **kwargs: Any) -> Ref:
            self.nodes.append(Node(target, args, tuple(kwargs.items()), self.shape(sizes), FLOAT, on_path=True))
            return Ref(len(self.nodes) - 1)

        space, order = self.builder.space, row_order(self.builder)
        sizes = [space.sizes[axis] for axis in (*space.outer, QUERY)]
        in_rows, back = tuple(sizes[axis] for axis in order), tuple(map(order.index, range(len(order))))
        scores = add(aten._to_copy.default, shape(statistics.scores), self.refs[statistics.scores], dtype=FLOAT)
        found = []
        for reduction in (aten.logsumexp.default, aten.amax.default):
            rows = add(reduction, shape(statistics.lse), scores, (statistics.dim,), True)
            by_axis = add(aten.view.default, in_rows, rows, self.shape(in_rows))
            found.append(add(aten.permute.default, sizes, by_axis, back))
        return found

    def reference_graph(self, exact: bool) -> ReferenceGraph:
        chain, space = self.chain, self.builder.space
        result = self.solution.result.node
        writes = {source.node: source.write for source in self.caches if source.write}
        self.add_nodes([result, *(node for write in writes.values() for node in (write.positions, write.rows))])
        outputs = (self.refs[result], *(self.add_statistics(chain.statistics) if chain.statistics else ()))
        return ReferenceGraph(
            nodes=tuple(self.nodes),
            outputs=outputs,
            logits=self.refs[chain.softmax.logits],
            product=self.refs[chain.pv],
            weights_first=chain.weights_first,
            batch_axes=space.batch_axes,
            row_axes=space.row_axes,
            operand_dtype=None if exact else chain.softmax.spelling.operand_dtype,
            library_call=self.library_call(),
            writes=tuple(
                Write(list(self.inputs).index(cache), write.dim, self.refs[write.positions], self.refs[write.rows])
                for cache, write in writes.items()
            ),
        )

    def input(self, node: fx.Node) -> Input:
        order = self.orders.get(node, memory_order(node))
        return Input(self.needs_grad(node), order, needs_order=node in self.orders, is_packed=node in self.packed)

    def binding(self, reads: tuple[tuple[InputView, ...], ...], aux: tuple[InputView, ...]) -> Binding:
        space, result = self.builder.space, self.solution.result
        rows = self.shape(tuple(space.sizes[axis] for axis in (*space.outer, QUERY)))
        return Binding(
            inputs=tuple(map(self.input, self.inputs)),
            batch=rows[:-1],
            queries=rows[-1],
            keys=self.size(space.keys),
            reads=reads,
            aux=aux,
            params=self.shape(tuple(self.params)),
            out_shape=self.shape(shape(result.node)),
            out_order=memory_order(result.node),
            out=self.view(result.view),
            lse_shape=rows if self.chain.statistics else (),
        )

    def describe(self) -> MatchedSite:
        chain, result = self.chain, self.solution.result
        sources = (self.solution.query, self.solution.key, self.solution.value)
        reads = self.reads()
        aux = [self.aux(load) for load in self.builder.used_loads()]
        num_slices = sum(source.operand_slice is not None for source in sources)
        if len(self.stand_ins) < num_slices or self.stand_ins.keys() & self.inputs:
            raise Decline("a tensor that is split between softmaxes has two roles", chain.qk, "split it first")
        # In this order: the first two add parameters, inputs and sizes, which the binding lists.
        attention = self.attention(tuple(tensor for tensor, _ in aux))
        reference_graph = self.reference_graph(attention.exact)
        binding = self.binding(reads, tuple(view for _, view in aux))
        storages = [value(node).storage for node in self.inputs]
        if any(storages.count(value(source.node).storage) > 1 for source in self.caches):
            raise Decline("a cache that it writes has two roles", chain.qk)
        middle = {*chain.score_path, *chain.weight_path, *chain.softmax.inner, chain.pv}
        passed = (*(source.passed for source in sources), *(mod.inlined for mod in self.mods))
        return MatchedSite(
            attention=attention,
            binding=binding,
            reference=reference_graph,
            inputs=tuple(self.inputs.items()),
            sizes=tuple(self.sizes),
            result=result.node,
            statistics=chain.statistics,
            row_order=row_order(self.builder) if chain.statistics else (),
            queries=self.builder.space.sizes[QUERY],
            space=self.builder.space,
            before=origin(result.node),
            dropout=self.builder.dropout,
            numbering=numbering(self.builder) if self.builder.dropout else None,
            division=info(chain.softmax.probs).late_division,
            chain=tuple(in_order(middle)),
            replaced=frozenset({*middle, *result.passed, result.node}.union(*(mod.absorbed for mod in self.mods))),
            bypassed=frozenset(self.builder.inliner.inlined.union(*passed)),
            writes=tuple(source.node for source in self.caches),
        )


def _require_in_range(node: fx.Node, kind: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Code that eager cannot run has no reference to be checked against, and none to fall back to."""
    dtype, on_cpu = value(node).dtype, value(node).device.type == "cpu"
    if not dtype.is_floating_point or (on_cpu and kind is aten.full and math.prod(shape(node)) == 1):
        return  # a CPU rounds the fill of a single element
    if kind in (aten.add, aten.sub):
        args = [kwargs.get("alpha")]
    elif kind not in _FILLS and not (on_cpu and kind in _CLAMPS):
        return
    for number in args:
        if isinstance(number, (int, float)) and torch.finfo(dtype).max < abs(number) < math.inf:
            reason = f"the number {number:g} overflows {type_name(dtype)}"
            raise Decline(reason, node, "use `torch.finfo(scores.dtype).min`, or an infinity")


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _one_scale(node: Expr) -> Expr:
    """`q.k * a / b` as one product, which kernels fold into their exponential."""
    if node.op not in ("mul", "div"):
        return node
    scaled, factor = node.args
    if node.op == "mul" and factor.varies:
        scaled, factor = factor, scaled
    if not constant_value(factor) or not 1e-30 < abs(constant_value(factor)) < 1e30:
        return node
    by = constant_value(factor) if node.op == "mul" else 1 / constant_value(factor)
    if scaled.op == "mul" and scaled.args[0] == SCORE and constant_value(scaled.args[1]) is not None:
        return call("mul", SCORE, const(constant_value(scaled.args[1]) * by))
    return call("mul", SCORE, const(by)) if scaled == SCORE else node


def describe(solution: Solution) -> MatchedSite:
    return _Describer(solution).describe()
