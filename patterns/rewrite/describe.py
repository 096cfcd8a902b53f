"""A match as plain values: the description, its binding to tensors, and the original operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.ir.attention import Attention, AuxTensor, Operand
from inductor_ext.ir.binding import Binding, Input, InputView, View
from inductor_ext.ir.expr import FLOAT, SCORE, Expr, const, index
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.ir.index import KEY, QUERY, dynamic_size, param
from inductor_ext.ir.reference import Node, Ref, ReferenceGraph
from inductor_ext.patterns.arithmetic import call
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.inline import Load
from inductor_ext.patterns.match.operands import OperandSource
from inductor_ext.patterns.match.solve import Solution
from inductor_ext.patterns.trace.axes import product
from inductor_ext.patterns.trace.graph import (
    in_order,
    info,
    is_tensor,
    opaque,
    origin,
    python_number,
    rank,
    shape,
    value,
)
from inductor_ext.patterns.trace.symints import size_of, typical

aten = torch.ops.aten

_MAX_STEPS = 1000


@dataclass(frozen=True)
class MatchedSite:
    attention: Attention
    binding: Binding
    reference: ReferenceGraph
    inputs: tuple[tuple[fx.Node, torch.dtype], ...]  # the op's tensors, and the types to pass them in
    sizes: tuple[sympy.Symbol, ...]  # the op's integers, as torch's symbols
    result: fx.Node
    statistics: tuple[fx.Node, ...]
    dropout: fx.Node | None
    division: fx.Node | None  # the Dynamo node that normalises after the product, which the op does already
    chain: tuple[fx.Node, ...]  # from one product to the other
    replaced: frozenset[fx.Node]  # what is needless once the op is in
    bypassed: frozenset[fx.Node]  # what the op reads through, which others may still need


def memory_order(node: fx.Node) -> tuple[int, ...]:
    strides = [typical(stride) for stride in value(node).stride]
    broadcast = 0 in strides
    return tuple(sorted(range(len(strides)), key=lambda dim: 0 if broadcast else -strides[dim]))


class _Describer:
    def __init__(self, found: Solution) -> None:
        self.found, self.builder, self.chain = found, found.builder, found.builder.chain
        self.inputs: dict[fx.Node, torch.dtype] = {}
        self.orders: dict[fx.Node, tuple[int, ...]] = {}
        self.sizes: dict[sympy.Symbol, sympy.Symbol] = {}
        self.params: dict[sympy.Expr, sympy.Symbol] = {}
        self.steps: list[Node] = []
        self.refs: dict[fx.Node, Ref] = {}
        sources = (found.query, found.key, found.value, found.result)
        slices = [source.operand_slice for source in sources if source.operand_slice]
        self.stand_ins = {operand_slice.whole: operand_slice.stand_in[-1] for operand_slice in slices}
        self.only_compared = self.builder.only_compared() - {source.node for source in sources}
        self.on_path = {
            *(node for operand_slice in slices for node in operand_slice.stand_in),
            *self.chain.score_path,
            *self.chain.weight_path,
            *self.chain.softmax.inner,
            *self.chain.softmax.statistics,
            *(node for source in sources for node in (source.node, *source.passed)),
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
        return value(node).requires_grad and node not in self.only_compared

    def operand(self, source: OperandSource) -> Operand:
        spans = tuple(bool(steps) for steps in source.view.moves[:-2])
        return Operand(source.dtype, int(source.view.sizes[-1]), spans, value(source.node).requires_grad)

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
        if position.is_Integer or position in self.builder.space.sizes:
            return position
        if position.is_Symbol or not position.free_symbols & self.builder.space.sizes.keys():
            return self.params.setdefault(position, param(len(self.params)))
        return position.func(*map(self.with_params, position.args))

    def expression(self, expr: Expr) -> Expr:
        slots = {slot: number for number, slot in enumerate(self.builder.used_slots())}
        scale = const(self.found.query.scale * self.found.key.scale)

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

    def step(self, node: fx.Node, target: Any, args: Any, kwargs: dict[str, Any]) -> Node:
        sizes, dtype = (
            (self.shape(shape(node)), self.inputs.get(node, value(node).dtype)) if is_tensor(node) else ((), FLOAT)
        )
        keywords = tuple((key, self.argument(arg)) for key, arg in kwargs.items())
        flags = (node in self.on_path, node in self.builder.rounded_if_masked, node.target is python_number)
        return Node(target, self.argument(args), keywords, sizes, dtype, *flags)

    def literal(self, node: fx.Node) -> float | None:
        """The value of a node that the program need not be given."""
        if node in self.chain.others and node not in self.chain.weight_path:
            return 0.0
        if not is_tensor(node) or node in self.inputs:
            return None
        known = value(node)
        return known.constant if known.number is None else float(known.number)

    def add_steps(self, outputs: list[fx.Node]) -> None:
        needed, queue = set(outputs), list(outputs)
        for node in queue:
            if node in self.inputs or self.literal(node) is not None:
                continue
            if node.target is opaque:
                self.use(node, value(node).dtype, None)  # folded out of the expression, yet read by eager
                continue
            inputs = (self.stand_ins.get(each, each) for each in node.all_input_nodes)
            queue.extend(fresh := [each for each in inputs if each not in needed])
            needed.update(fresh)
            if len(needed) > _MAX_STEPS:
                raise Decline(f"its masks and biases take more than {_MAX_STEPS} operations", self.chain.softmax.probs)
        for node in in_order(needed):
            if node in self.inputs:
                step = self.step(node, reference.site_input, (list(self.inputs).index(node),), {})
            elif (fill := self.literal(node)) is not None:
                where = {"dtype": value(node).dtype, "device": value(node).device}
                step = self.step(node, aten.full.default, (value(node).shape, fill), where)
            else:
                step = self.step(node, node.target, node.args, dict(node.kwargs))
            self.refs[node] = Ref(len(self.steps))
            self.steps.append(step)

    def library_call(self) -> tuple[Ref, Node] | None:
        """The SDPA call that eager makes for the site, if it can be made from the op's inputs."""
        for node in self.refs:
            made = info(node).library_call
            if made and node in self.on_path and all(arg is None or arg in self.refs for arg in made.args):
                inner_inputs = (each for each in self.inputs if origin(each) is origin(node) and each not in made.args)
                if node in self.inputs or any(value(each).requires_grad for each in inner_inputs):
                    return None
                return self.refs[node], self.step(node, made.target, made.args, made.kwargs)
        return None

    def describe(self) -> MatchedSite:
        found, builder, chain, space = self.found, self.builder, self.chain, self.builder.space
        sources = (found.query, found.key, found.value)
        query, key, values = (self.use(source.node, source.dtype, source.view) for source in sources)
        aux = [self.aux(load) for load in builder.used_loads()]
        if (
            len(self.stand_ins) < sum(bool(source.operand_slice) for source in sources)
            or self.stand_ins.keys() & self.inputs
        ):
            raise Decline("a tensor that is split between softmaxes has two roles", chain.qk, "split it first")
        score_mod, prob_mod, sink = (
            expr and self.expression(expr) for expr in (builder.score_mod, builder.prob_mod, builder.sink)
        )
        assert score_mod is not None and prob_mod is not None
        statistics, device = chain.softmax.statistics, value(chain.pv).device
        backends, is_sdpa = (
            chain.aten_graph.backends[origin(chain.softmax.probs)],
            chain.softmax.spelling.kind == "sdpa",
        )
        # The switch is for matmuls. SDPA's kernels do not follow it.
        tf32 = device.type == "cuda" and FLOAT in (found.query.dtype, found.value.dtype) and not is_sdpa
        attention = Attention(
            self.operand(found.query),
            self.operand(found.key),
            self.operand(found.value),
            score_mod=score_mod,
            prob_mod=prob_mod,
            sink=sink,
            aux=tuple(tensor for tensor, _ in aux),
            params=len(self.params),
            dropout=builder.dropout.args[1] if builder.dropout else 0.0,  # type: ignore[arg-type]
            zero_dead_rows=chain.softmax.zero_dead_rows,
            returns_lse=bool(statistics),
            tf32=tf32 and _allows_tf32(),
            reads_masked=chain.softmax.spelling.reads_masked,
            backends=backends,
            exact=is_sdpa and backends == ("MATH",),
        )
        outputs = [found.result.node, *statistics]
        self.add_steps(outputs)
        original = ReferenceGraph(
            tuple(self.steps),
            tuple(self.refs[node] for node in outputs),
            self.refs[chain.softmax.logits],
            self.refs[chain.pv],
            chain.weights_first,
            space.batch_axes,
            space.row_axes,
            None if attention.exact else chain.softmax.spelling.operand_dtype,
            self.library_call(),
        )
        assert not statistics or product(shape(statistics[0])) * space.keys == product(tuple(space.sizes.values()))
        binding = Binding(
            tuple(
                Input(self.needs_grad(n), self.orders.get(n, memory_order(n)), n in self.orders) for n in self.inputs
            ),
            self.shape(tuple(space.sizes[axis] for axis in space.outer)),
            self.size(space.sizes[QUERY]),
            self.size(space.keys),
            query,
            key,
            values,
            tuple(use for _, use in aux),
            self.shape(tuple(self.params)),
            self.shape(shape(found.result.node)),
            memory_order(found.result.node),
            self.view(found.result.view),
            self.shape(shape(statistics[0])) if statistics else (),
        )
        middle = {*chain.score_path, *chain.weight_path, *chain.softmax.inner, chain.pv}
        inputs = tuple(self.inputs.items())
        return MatchedSite(
            attention,
            binding,
            original,
            inputs,
            tuple(self.sizes),
            found.result.node,
            statistics,
            builder.dropout,
            info(chain.softmax.probs).late_division,
            tuple(in_order(middle)),
            frozenset({*middle, *found.result.passed, found.result.node}),
            frozenset(builder.inliner.inlined.union(*(source.passed for source in sources))),
        )


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _one_scale(node: Expr) -> Expr:
    """`q.k * a / b` as one product, which kernels fold into their exponential."""
    if node.op not in ("mul", "div"):
        return node
    scaled, factor = node.args[::-1] if node.op == "mul" and node.args[1].varies else node.args
    if not constant_value(factor) or not 1e-30 < abs(constant_value(factor)) < 1e30:
        return node
    by = constant_value(factor) if node.op == "mul" else 1 / constant_value(factor)
    if scaled.op == "mul" and scaled.args[0] == SCORE and constant_value(scaled.args[1]) is not None:
        return call("mul", SCORE, const(constant_value(scaled.args[1]) * by))
    return call("mul", SCORE, const(by)) if scaled == SCORE else node


def describe(found: Solution) -> MatchedSite:
    return _Describer(found).describe()
