"""Graph searches around a softmax: for `qk`, the matmul of queries and keys, and `pv`, that with the values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.patterns import pointwise
from inductor_ext.patterns.decline import Decline, Edge
from inductor_ext.patterns.match.softmax import SoftmaxMatch
from inductor_ext.patterns.trace import views
from inductor_ext.patterns.trace.graph import (
    first,
    in_order,
    is_tensor,
    name,
    opaque,
    origin,
    packet,
    rank,
    shape,
    time,
    value,
)
from inductor_ext.patterns.trace.provenance import call_kind, call_name, is_buffer

aten = torch.ops.aten

_PRODUCTS = {aten.bmm: 0, aten.mm: 0, aten.baddbmm: 1, aten.addmm: 1}
# No rule takes most of these on the path. They are followed so that the site is declined and not overlooked.
_PASSABLE = {
    *(aten.cat, aten.detach, aten.amax, aten.max, aten.constant_pad_nd, aten.index, aten.gather, aten.as_strided),
    *(aten.tril, aten.triu, aten.roll, aten.scatter, aten.index_put, aten.slice_scatter),
    *(aten._to_copy, aten.masked_fill, aten.native_dropout, aten.cumsum, aten.convolution, aten.copy),
    *(aten.native_layer_norm, aten.native_batch_norm, aten.native_group_norm, aten.index_select),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training, aten.cudnn_batch_norm, aten.avg_pool2d),
    *(aten.fake_quantize_per_tensor_affine_cachemask, aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams),
    *(aten.stack, operator.getitem, reference.dropout),
}
_REACH, _WEIGHT_REACH = 4000, 32

Neighbours = Callable[[fx.Node], Iterable[fx.Node]]


def is_product(node: fx.Node) -> bool:
    return packet(node) in _PRODUCTS


def is_batched(product: fx.Node) -> bool:
    return packet(product) in (aten.bmm, aten.baddbmm)


def factors(node: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The two matrices of a matmul, without the addend of `baddbmm` or `addmm`."""
    left, right = node.args[_PRODUCTS[packet(node)] :][:2]
    return left, right  # type: ignore[return-value]


def _is_weight(factor: fx.Node) -> bool:
    """Whether it is a matrix of parameters, perhaps scaled or normalised."""

    def derived(node: fx.Node) -> bool:
        simple = packet(node) in (aten.detach, aten.linalg_vector_norm) or packet(node) in pointwise.RULES
        return simple or views.is_layout(node)

    roots, queue = [], [factor]
    for node in queue:
        if derived(node) and len(queue) < _WEIGHT_REACH:
            queue.extend(node.all_input_nodes)
        elif is_tensor(node) and value(node).is_parameter:
            roots.append(node)
        else:
            return False
    # A matrix that is cut into heads is a learned memory of keys or values.
    whole = math.prod(shape(factor)[-2:])
    return any(rank(node) == 2 and (rank(factor) == 2 or math.prod(shape(node)) == whole) for node in roots)


def is_stored(tensor: fx.Node) -> bool:
    """Whether it is made from parameters and buffers alone, by any operations."""
    queue = [tensor]
    for node in queue:
        if len(queue) > _WEIGHT_REACH:
            return False
        if origin(node).op != "placeholder":
            queue.extend(each for each in node.all_input_nodes if each not in queue)
        elif is_tensor(node) and not (value(node).is_parameter or is_buffer(origin(node))):
            return False
    return True


def is_linear_layer(node: fx.Node) -> bool:
    if call_name(origin(node)) in ("scaled_dot_product_attention", "flex_attention"):
        return False
    # On the left of a batched product, a parameter is more likely a set of learned queries.
    candidates = factors(node) if packet(node) in (aten.mm, aten.addmm) else factors(node)[1:]
    return call_name(origin(node)) == "linear" or any(map(_is_weight, candidates))


def _passable(node: fx.Node) -> bool:
    """Whether the search for a matmul goes on through this node."""
    if packet(node) in _PASSABLE or views.is_layout(node):
        return True
    # A write through a view, or a custom autograd function.
    if node.target is opaque:
        return (
            bool(node.all_input_nodes) and origin(node).op != "output" and "checkpoint" not in call_name(origin(node))
        )
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet(node) in pointwise.RULES


def _keeps_shape(node: fx.Node) -> bool:
    return is_tensor(node) and any(is_tensor(each) and shape(each) == shape(node) for each in node.all_input_nodes)


def _reach(start: fx.Node, neighbours: Neighbours, through: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """The nodes that can be reached, nearest first."""
    queue, seen = [start], {start}
    for node in queue:
        yield node
        if (node is start and not is_product(node)) or through(node):
            fresh = [each for each in neighbours(node) if each not in seen]
            seen.update(fresh)
            queue.extend(fresh if len(seen) < _REACH else ())


def _search(start: fx.Node, neighbours: Neighbours, through: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    return filter(is_product, _reach(start, neighbours, through))


def _inputs(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes


def _users(node: fx.Node) -> list[fx.Node]:
    return in_order(node.users)


def qk_candidates(softmax: SoftmaxMatch) -> list[fx.Node]:
    """The matmuls that could be of the queries and the keys. Relative positions often add others."""
    if not is_product(softmax.logits) and not _passable(softmax.logits):
        return []
    found = _search(softmax.logits, _inputs, lambda node: _passable(node) or (packet(node) is aten.baddbmm))
    return sorted((node for node in found if not is_linear_layer(node)), key=lambda node: packet(node) is aten.mm)


def pv_candidates(softmax: SoftmaxMatch) -> list[fx.Node]:
    """The matmuls that could be of the weights and the values, nearest first."""
    return [node for node in _search(softmax.probs, _users, _passable) if not is_linear_layer(node)]


def obstacle(softmax: SoftmaxMatch) -> fx.Node | None:
    """An operation of no known kind that keeps the scores' shape, and parts a softmax from the products around it."""

    def crossed(node: fx.Node) -> bool:
        return _passable(node) or (node.target is not opaque and not is_product(node) and _keeps_shape(node))

    def nearest(start: fx.Node, neighbours: Neighbours, through: Callable[[fx.Node], bool]) -> fx.Node | None:
        found = _search(start, neighbours, through) if is_product(start) or through(start) else ()
        return next((node for node in found if is_batched(node) and not is_linear_layer(node)), None)

    qk = nearest(softmax.logits, _inputs, crossed)
    # Weights that go on into another softmax are a bias of that one.
    pv = nearest(softmax.probs, _users, lambda node: node is softmax.probs or (crossed(node) and not _weighs(node)))
    if qk is None or pv is None or shape(softmax.logits)[softmax.dim] not in shape(qk)[1:]:
        return None
    ends = {qk, softmax.probs, pv, *softmax.inner}
    path = (between(qk, softmax.logits) | between(softmax.probs, pv)) - ends
    return next((node for node in in_order(path) if not _passable(node)), None)


def other_scores(softmax: SoftmaxMatch) -> fx.Node | None:
    """What compares each query with each key in place of a matmul: a distance, or a sum or a layer over the pairs."""
    sizes = shape(softmax.logits)
    if len(sizes) < 2 or 1 in sizes[-2:] or not (_passable(softmax.logits) or _is_over_pairs(softmax.logits, sizes)):
        return None
    near = _reach(softmax.logits, _inputs, lambda node: _passable(node) and not _is_over_pairs(node, sizes))
    return next((node for node in near if _is_over_pairs(node, sizes)), None)


def _is_over_pairs(node: fx.Node, sizes: tuple[Any, ...]) -> bool:
    if not is_tensor(node) or math.prod(shape(node)) != math.prod(sizes):
        return False
    if is_product(node):  # additive attention's last layer, or `F.linear` with keys for its weight
        return shape(node)[-1] == 1 or (call_name(origin(node)) == "linear" and not is_stored(factors(node)[1]))
    return packet(node) in (aten.sum, aten.linalg_vector_norm) or call_name(origin(node)) == "cdist"


def _weighs(node: fx.Node) -> bool:
    return packet(node) in (aten._softmax, aten._safe_softmax, aten._log_softmax)


def head_mixing_layer(softmax: SoftmaxMatch) -> fx.Node | None:
    """A linear layer between a softmax and the products around it, as in talking heads."""
    keys = shape(softmax.logits)[softmax.dim]

    def beyond(start: fx.Node, neighbours: Neighbours, fits: Callable[[fx.Node], bool]) -> tuple[bool, fx.Node | None]:
        near = list(_search(start, neighbours, _passable))
        if any(map(fits, near)):
            return True, None
        for layer in filter(is_linear_layer, near):
            if any(fits(node) for each in neighbours(layer) for node in _search(each, neighbours, _passable)):
                return True, layer
        return False, None

    before = beyond(softmax.logits, _inputs, lambda node: is_batched(node) and shape(node)[-1] == keys)
    after = beyond(softmax.probs, _users, lambda node: packet(node) is aten.bmm and shape(first(node))[-1] == keys)
    return (before[1] or after[1]) if before[0] and after[0] else None


def between(start: fx.Node, end: fx.Node) -> set[fx.Node]:
    """The nodes on any way from `start` to `end`, both included."""
    ancestors, queue = {end}, [end]
    for node in queue:
        fresh = [each for each in node.all_input_nodes if each not in ancestors and time(each) >= time(start)]
        ancestors.update(fresh)
        queue.extend(fresh)
    found = {start} & ancestors
    for node in in_order(ancestors):
        if found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def weight_paths(probs: fx.Node, product: fx.Node) -> list[frozenset[fx.Node]]:
    """The nodes from a softmax up to its product: one set, or one for each part that the weights are cut into."""
    path = between(probs, product) - {product}
    for node in in_order(path):
        parts = [user for user in in_order(node.users) if user in path and not views.keeps_all(user)]
        if len(parts) > 1 and len(parts) == len(node.users) and not any(map(_drops, between(probs, node))):
            return [frozenset(between(probs, part) | between(part, product) - {product}) for part in parts]
    return [frozenset(path)]


def _drops(node: fx.Node) -> bool:
    return node.target is reference.dropout


def reached_around(avoided: set[fx.Node], start: fx.Node, end: fx.Node) -> set[fx.Node]:
    """The nodes from `start` towards `end` that some way reaches without passing an `avoided` one."""
    reached = {start}
    for each in in_order(between(start, end) - avoided):
        if reached.intersection(each.all_input_nodes):
            reached.add(each)
    return reached


def is_bypassed(node: fx.Node, start: fx.Node, end: fx.Node) -> bool:
    """Whether some way from `start` to `end` avoids `node`."""
    return end in reached_around({node}, start, end)


def shared(node: fx.Node, user: fx.Node, what: str) -> Decline:
    """The decline for a use of the scores or the weights that no site serves."""
    if _returns(user):
        advice = f"do not return the {what}"
        return Decline(f"the attention {what} are returned from the compiled graph", node, advice, Edge.OUTPUT)
    advice = f"compute what needs the {what} apart, or only when it is needed"
    return Decline(f"the attention {what} are used twice: also by `{describe_call(user)}`", user, advice)


def other_use(path: set[fx.Node], allowed: set[fx.Node], what: str) -> Decline | None:
    """The same for the first user of `path` that lies outside it and `allowed`, if there is one."""
    uses = ((node, user) for node in in_order(path) for user in node.users if user not in path and user not in allowed)
    return next((shared(node, user, what) for node, user in uses), None)


def _returns(node: fx.Node) -> bool:
    if node.target is opaque:
        return origin(node).op == "output"
    copies = views.is_layout(node) or packet(node) in (aten._to_copy, aten.detach, reference.dropout)
    is_mean_matrix = packet(node) is aten.mean and shape(node)[-2:] == shape(first(node))[-2:]
    return (copies or is_mean_matrix) and any(map(_returns, node.users))


def leaves_graph(softmax: SoftmaxMatch, qk: fx.Node) -> bool:
    """Whether the weights are an output of the graph. A classifier's `einsum` has one matrix for the whole batch."""
    sizes = shape(softmax.logits)
    is_classifier = len(sizes) == 3 and shape(qk)[0] == 1 != sizes[0]
    return softmax.dim == len(sizes) - 1 and not is_classifier and any(map(_returns, softmax.probs.users))


def enters_graph(softmax: SoftmaxMatch, pv: fx.Node) -> bool:
    """Whether the scores are an input of the graph, but for pointwise operations, with several rows for each head."""
    sizes = shape(softmax.logits)
    if len(sizes) < 3 or sizes[-2] == 1 or softmax.dim != len(sizes) - 1 or 1 in shape(pv)[1:]:
        return False
    nodes = list(_reach(softmax.logits, _inputs, _passable))
    inputs = (node for node in nodes if origin(node).op == "placeholder" and is_tensor(node))
    return any(shape(node) == sizes and not is_stored(node) for node in inputs) and not any(map(is_product, nodes))


def describe_call(node: fx.Node) -> str:
    """The name by which the user knows an operation."""
    while node.target is opaque and is_tensor(node) and (writes := node.all_input_nodes[1:]):
        if is_tensor(writes[-1]) and value(writes[-1]).storage != value(node).storage:
            break  # an operand: this is the write itself
        node = writes[-1]
    if origin(node).target is getattr:
        return str(origin(node).args[1])
    return name(node) if call_kind(origin(node)) == "flex" else call_name(origin(node)) or name(node)
