"""Builds a site's expressions, from the weights back through the softmax to the matmul of queries and keys."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.ir.expr import FLOAT, PROB, SCORE, Expr, const, index, value_type
from inductor_ext.ir.expr.constants import constant_value
from inductor_ext.ir.index import KEY, Mod
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.arithmetic import NARROW, call, convert, round_if_masked, where
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.match.facts import (
    differentiated,
    has_row_max,
    is_biased,
    is_linear,
    is_row_max,
    without_infinite_weights,
    without_inner_mask,
    without_row_max,
    zeroes_nans,
)
from inductor_ext.patterns.match.inline import Inliner, Load
from inductor_ext.patterns.match.matmuls import describe_call, factors, is_bypassed
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.axes import ZERO, Index, IterationSpace, broadcast, product, ratio, same_size, symbols
from inductor_ext.patterns.trace.graph import AtenGraph, arg, first, opaque, packet, rank, shape, value

aten = torch.ops.aten

_MAX_DEPTH = 150  # each operation takes about five of Python's 1000 frames


@dataclass(frozen=True)
class RowStatistics:
    """The log-sum-exp and the maximum of `scores` along `dim`, which a site gives beside its output."""

    scores: fx.Node
    dim: int
    lse: fx.Node
    top: fx.Node


@dataclass(frozen=True)
class Chain:
    """One softmax with its two matmuls, and the nodes between them."""

    aten_graph: AtenGraph
    softmax: SoftmaxMatch
    qk: fx.Node  # queries @ keys
    pv: fx.Node  # weights @ values
    score_path: frozenset[fx.Node]
    weight_path: frozenset[fx.Node]  # from the softmax up to `pv`, which is not in it
    others: frozenset[fx.Node]  # the weights of other softmaxes that are added to these
    statistics: RowStatistics | None = None

    @property
    def weights_first(self) -> bool:
        return factors(self.pv)[0] in self.weight_path

    @property
    def weights(self) -> fx.Node:
        return factors(self.pv)[0 if self.weights_first else 1]


def as_operand(node: fx.Node, batch: sympy.Expr, row: sympy.Expr, column: sympy.Expr, plain: bool = True) -> Index:
    """A position in a product or in one of its factors, transposed unless `plain`."""
    return (batch, row, column)[-rank(node) :] if plain else (batch, column, row)[-rank(node) :]


def talking_heads(what: str, node: fx.Node) -> Decline:
    return Decline(f"{what} mixes the heads (talking heads), and a kernel sees one at a time", node)


def no_rule(node: fx.Node, is_before: bool) -> Decline:
    """The decline for an operation between the two matmuls that no rule covers."""
    called, place = describe_call(node), f"{'before' if is_before else 'after'} the softmax"
    what = f"`{called}` {place}"
    if called == "autograd_function_apply":  # Dynamo makes one of a tensor's hook too
        reason = f"a gradient hook or a custom backward {place} has no rule"
        return Decline(reason, node, "put it on the queries, the keys, the values or the output instead")
    if node.target is opaque and len(node.all_input_nodes) > 1:
        reason = f"{what} writes through `.data` or a slice with steps, or under `no_grad`"
        return Decline(reason, node, "write to the tensor itself, or use the form that is not in place")
    if packet(node) is aten.convolution and shape(node.all_input_nodes[1])[1] != 1:
        return talking_heads(f"`{called}`", node)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return Decline(f"{what} has no rule", node, "write it with other pointwise operations")
    advice = "only pointwise operations and reshapes can stand between the products: move it, or make a mask apart"
    return Decline(f"{what} has no rule", node, advice)


class ScoreBuilder:
    """The `score_mod`, `prob_mod` and `sink` of one chain in one iteration space. Constructing it builds them."""

    def __init__(self, chain: Chain, space: IterationSpace, stops: set[fx.Node]) -> None:
        self.chain, self.space, self.inliner = chain, space, Inliner(space, stops)
        self.rounded_if_masked: set[fx.Node] = set()
        self.dropout: fx.Node | None = None
        self.is_detached = False  # whether none of its tensors gets a gradient, though some ask for one
        self.score_mod: Expr = SCORE
        self.sink: Expr | None = None
        self.logits_at: Index | None = None
        self.qk_at: Index | None = None
        self._key_at: sympy.Expr = ZERO  # the key's position along the softmax's dimension
        self._known: dict[tuple[fx.Node, Index], Expr] = {}
        self._depth = 0
        self._is_assigning = False  # whether the new contents of a slice are being followed
        self._pinned: dict[sympy.Symbol, sympy.Expr] = {}
        self._indexers = {True: space.indexer(rows=True), False: space.indexer()}
        weights = self._at(chain.weights, as_operand(chain.weights, *space.position, chain.weights_first))
        self.prob_mod = without_infinite_weights(weights)
        # A NaN in one term of a sum would take the other terms with it.
        if not is_linear(self.prob_mod) or (chain.others and any(map(zeroes_nans, self.prob_mod.walk()))):
            advice = "after the softmax, only multiply by a factor or fill with zeros"
            raise Decline(
                "the weights are changed in a way that is not linear after the softmax", chain.weights, advice
            )

    def used_slots(self) -> list[int]:
        """The loads that are left in the final expressions, in order of appearance."""
        expressions = (self.score_mod, self.prob_mod, self.sink or SCORE)
        return list(dict.fromkeys(node.value for expr in expressions for node in expr.walk() if node.op == "load"))

    def used_loads(self) -> list[Load]:
        return [self.inliner.loads[slot] for slot in self.used_slots()]

    def only_compared(self) -> set[fx.Node]:
        """The tensors that reach the result through booleans and integers alone. Eager gives them no gradient."""
        seen = differentiated(self.score_mod, self.prob_mod, self.sink or SCORE)
        moving = {self.inliner.loads[node.value].node for node in seen if node.op == "load"}
        return {load.node for load in self.used_loads()} - moving

    def _at(self, node: fx.Node, position: Index) -> Expr:
        """The expression for the node's element at a position."""
        if node not in self.chain.score_path and node not in self.chain.weight_path:
            return const(0.0) if node in self.chain.others else self.inliner.at(node, self._inside(node, position))
        if (node, position) not in self._known:
            if value(node).dtype == torch.float64:
                raise Decline("it runs in float64", node, "use float32 or a 16-bit type")
            if self._depth == _MAX_DEPTH:
                reason = f"the operations in a row between its two products are past the limit of {_MAX_DEPTH}"
                raise Decline(reason, node, "add the biases up before they meet the scores")
            self._depth += 1
            self._known[node, position] = self._on_path(node, position)
            self._depth -= 1
        return self._known[node, position]

    def _on_path(self, node: fx.Node, position: Index) -> Expr:
        if node is self.chain.softmax.probs:
            return self._softmax(position)
        if node is self.chain.qk:
            return self._product(node, position)
        if (source := views.pull(node, position, self._indexers[node in self.chain.weight_path])) is not None:
            return self._at(first(node), source)
        kind = packet(node)
        if kind is reference.dropout:
            return self._dropout(node, position)
        if kind is aten.slice_scatter and (assigned := self._assigned(node, position)) is not None:
            return assigned
        if kind is aten.cat:
            return self._piece(node, position)
        if kind in (aten.amax, aten.max) and node in self.chain.score_path and not pointwise.is_pointwise(node):
            return self._row_max(node, position)
        if kind is operator.getitem and packet(first(node)) is aten.max and node.args[1] == 0:
            return self._row_max(first(node), position)
        if kind is aten.detach:
            inner = self._at(first(node), position)
            if is_row_max(inner) or not value(first(node)).requires_grad:
                return inner
            if not value(self.chain.pv).requires_grad:
                self.is_detached = True
                return inner
            raise Decline("the gradient is cut off in mid-attention", node, "detach the operands or the output instead")
        if kind in (aten.tril, aten.triu):
            return self.inliner.triangle(node, position, self._at(first(node), position))
        if pointwise.is_pointwise(node):
            result = pointwise.evaluate(node, lambda each: self._at(each, broadcast(position, shape(each))))
            if result is not None:
                return self._rounded(node, result)
        raise no_rule(node, is_before=node in self.chain.score_path)

    def _rounded(self, node: fx.Node, result: Expr) -> Expr:
        """A pointwise node's result as the kernel holds it.

        Scores stay in float32, except where eager's rounding decides what a masked row means.
        """
        dtype, kind = value(node).dtype, packet(node)
        if not dtype.is_floating_point:
            if result.dtype != value_type(dtype) or dtype != torch.bool:
                raise Decline("the scores or weights are cast to integers", node, "use `trunc`, `floor` or `round`")
            return result
        if dtype.itemsize == 1:
            advice = "round the queries, keys and values instead"
            raise Decline("the scores or weights are rounded to 8 bits", node, advice)
        result = convert(result, FLOAT)
        adds = kind in (aten.add, aten.sub, aten.rsub, aten.addcmul, aten.baddbmm, aten.addmm)
        overflows = kind in (aten.mul, aten.div) and dtype == torch.float16
        if node in self.chain.score_path and (adds or overflows or kind is aten._to_copy) and is_biased(result):
            self.rounded_if_masked.add(node)
            return round_if_masked(result, dtype) if dtype in NARROW and result.varies else result
        return result

    def _softmax(self, position: Index) -> Expr:
        softmax = self.chain.softmax
        if self.logits_at is not None:
            advice = "rearrange the output or the values instead"
            raise Decline("the weights are combined with a rearranged copy of themselves", softmax.probs, advice)
        along, across = position[softmax.dim], position[: softmax.dim] + position[softmax.dim + 1 :]
        offset, columns = along - self.space.position[2], shape(softmax.logits)[softmax.dim]
        spare = 0 if same_size(columns, self.space.keys, self.space.zeros) else sympy.expand(columns - self.space.keys)
        if KEY in symbols(across) & along.free_symbols and ratio(self.space.keys, columns) not in (None, 1):
            reason = "the product with the values sums over more than the softmax's axis"
            raise Decline(reason, self.chain.pv, "keep the other axes in that product, and sum its result")
        if KEY in symbols(across) or offset not in (0, 1):
            advice = "attention normalises along the axis that the product with the values sums over"
            raise Decline(
                "the softmax runs over another axis than the keys, or its weights are rearranged", softmax.probs, advice
            )
        if spare not in (0, 1) or offset > spare:
            advice = "join the further ones to the keys, with values of zero"
            raise Decline("the softmax has more columns than the keys and one sink", softmax.probs, advice)
        self.logits_at, self._key_at = position, along
        self.score_mod = without_inner_mask(without_row_max(self._at(softmax.logits, position), softmax.logits))
        if spare == 1:
            self._known.clear()  # the row maximum is walked again, at the sink
            self._key_at = ZERO if offset == 1 else self.space.keys
            sink = self._at(softmax.logits, (*across[: softmax.dim], self._key_at, *across[softmax.dim :]))
            self.sink = without_row_max(sink, softmax.logits)
            if self.sink.varies:
                advice = "keep it, and give its key a value of zero"
                raise Decline("a column of the scores is dropped after the softmax", softmax.probs, advice)
        return PROB

    def _product(self, node: fx.Node, position: Index) -> Expr:
        self.qk_at = self.qk_at or position
        if position not in (self.qk_at, tuple(at.xreplace(self._pinned) for at in self.qk_at)):
            if KEY not in symbols((*position, self._key_at)) and self.space.keys != 1:
                return SCORE  # the supposed sink, which is declined for it
            advice = "compute the copy by a product of its own, which is read as a bias"
            raise Decline("the scores are combined with a rearranged copy of themselves", node, advice)
        if packet(node) not in (aten.baddbmm, aten.addmm):
            return SCORE
        alpha, beta = (pointwise.expression(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        addend = self._at(first(node), broadcast(position, shape(first(node))))
        if constant_value(beta) == 0 and constant_value(addend) != 0:
            raise Decline("a tensor that needs a gradient is added with beta=0", node, "pass a tensor without one")
        return self._rounded(node, call("add", call("mul", SCORE, alpha), call("mul", addend, beta)))

    def _dropout(self, node: fx.Node, position: Index) -> Expr:
        whole = product(tuple(self.space.sizes.values()))
        own = product(tuple(size for axis, size in self.space.sizes.items() if axis in symbols(position)))
        inner = self._at(first(node), position)
        if node in self.chain.score_path:
            raise Decline("dropout comes before the softmax", node, "drop the weights after it")
        if self.dropout is not None or own != whole or is_bypassed(node, self.chain.softmax.probs, self.chain.weights):
            reason = "dropout is applied more than once or to part of the weights, or its mask is shared"
            raise Decline(reason, node, "drop the weights once, right before their product with the values")
        self.dropout = node
        return inner

    def _piece(self, node: fx.Node, position: Index) -> Expr:
        """The element of a `cat`, which must lie in the same piece for all positions."""
        dim, start = arg(node, 1, "dim", 0) % rank(node), ZERO
        for piece in arg(node, 0):
            if rank(piece) == rank(node):
                at, size = sympy.expand(position[dim] - start), shape(piece)[dim]
                if self._indexers[False].within(at, size):
                    found = self._at(piece, (*position[:dim], at, *position[dim + 1 :]))
                    if has_row_max(found):
                        reason = "the row maximum is subtracted from only a part of the softmax's columns"
                        raise Decline(reason, node, "subtract it after they are joined")
                    return found
                start += size
        advice = "join the keys and the values before the products; add shifted scores as a bias to unshifted ones"
        raise Decline("the scores or weights are joined from several pieces", node, advice)

    def _assigned(self, node: fx.Node, position: Index) -> Expr | None:
        """The element of a tensor with new contents in a slice."""
        whole, part, dim = first(node), arg(node, 1), arg(node, 2, "dim", 0) % rank(node)
        given = arg(node, 3, "start")
        if (start := views.from_start(0 if given is None else given, shape(node)[dim])) is None:
            return None
        at, old = sympy.expand(position[dim] - sympy.Max(start, 0)), self._at(whole, position)
        if shape(part)[dim] == 0 or (at.is_Integer and (at < 0 or (at - shape(part)[dim]).is_nonnegative)):
            return old
        # What is found for the new contents holds only inside the slice. One of length 1 pins its axis.
        outside = self._known, self._pinned, self._is_assigning
        pins = {position[dim]: start} if shape(part)[dim] == 1 and position[dim].is_Symbol else {}
        self._known, self._pinned, self._is_assigning = dict(self._known), self._pinned | pins, True
        new = self._at(part, (*position[:dim], at, *position[dim + 1 :]))
        self._known, self._pinned, self._is_assigning = outside
        if has_row_max(new) or has_row_max(old) or not old.varies:
            return None
        if sympy.expand(start + shape(part)[dim]) != shape(node)[dim]:
            new = where(call("lt", index(at), index(shape(part)[dim])), new, old)
        return new if start == 0 else where(call("ge", index(at), const(0)), new, old)

    def _inside(self, node: fx.Node, position: Index) -> Index:
        """Beside a slice, its new contents are worked out too and then dropped. Their reads must stay in range."""
        if not self._is_assigning:
            return position
        pairs = zip(position, shape(node), strict=True)
        return tuple(at if self._indexers[False].within(at, size) else Mod(at, size) for at, size in pairs)

    def _row_max(self, node: fx.Node, position: Index) -> Expr:
        source, dims = first(node), arg(node, 1, "dim", ())
        dims = [dims] if isinstance(dims, int) else dims
        while packet(source) is aten.detach:
            source = first(source)  # a shift of the whole row has no gradient anyway
        if len(dims) != 1 or shape(source)[dims[0]] != shape(self.chain.softmax.logits)[self.chain.softmax.dim]:
            advice = "subtract the maximum of each whole row, or none"
            raise Decline("a maximum of the scores is taken over other entries than the softmax's row", node, advice)
        dim = dims[0] % rank(source)
        after = position[dim + 1 :] if arg(node, 2, "keepdim", False) else position[dim:]
        return Expr("row_max", FLOAT, (self._at(source, (*position[:dim], self._key_at, *after)),))
