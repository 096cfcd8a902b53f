"""The registered patterns: each spelling of a softmax, from which a match grows outward."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.normalize.division import keeps_fractions
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    SoftmaxSpelling,
    arg,
    first,
    info,
    is_tensor,
    opaque,
    origin,
    packet,
    rank,
    shape,
    time,
    value,
)
from inductor_ext.patterns.trace.private import PatternMatcherPass, register_pattern
from inductor_ext.patterns.trace.provenance import hides_softmax

aten = torch.ops.aten

SOFTMAXES = PatternMatcherPass(pass_name="inductor_ext_softmaxes")


@dataclass(frozen=True)
class SoftmaxMatch:
    """A softmax in any spelling: `probs` is that of `logits` along `dim`, by way of the `inner` nodes."""

    probs: fx.Node
    logits: fx.Node
    dim: int
    inner: tuple[fx.Node, ...] = ()
    zero_dead_rows: bool = False
    problem: Decline | None = None  # for what is nearly a softmax

    @property
    def spelling(self) -> SoftmaxSpelling:
        return info(self.probs).spelling


# What the running pass has matched, by the node that each pattern started from. Its handlers take no state.
_MATCHES: ContextVar[dict[fx.Node, SoftmaxMatch]] = ContextVar("softmax_matches")

Rule = Callable[[fx.Node], "SoftmaxMatch | None"]
# Rules look through these, and `_spoils` then says whether one changes anything.
_COPIES = (aten._to_copy, aten.detach)


def _spoils(node: fx.Node) -> Decline | None:
    """Why an inner step makes the whole something else than a softmax."""
    dtype, source = value(node).dtype, value(first(node))
    if not keeps_fractions(node) or (packet(node) is aten.view and dtype != source.dtype):
        reason = f"a part of the written-out softmax is cast to {type_name(dtype)}"
        return Decline(reason, node, "keep it in float32 or a 16-bit type")
    if packet(node) is aten.detach and source.requires_grad:
        return Decline("the gradient is cut off inside the written-out softmax", node, "detach only the row maximum")
    return None


def _checked(softmax: SoftmaxMatch) -> SoftmaxMatch:
    problem = softmax.problem or next(filter(None, map(_spoils, softmax.inner)), None)
    if problem is None and shape(softmax.probs) != shape(softmax.logits):
        problem = Decline("the row sums are broadcast beyond the scores", softmax.probs, "expand the queries instead")
    return replace(softmax, problem=problem)


def _pattern(*targets: Any) -> Callable[[Rule], Rule]:
    """Registers a rule with the pattern-matcher pass, for the nodes that have one of these targets."""

    def register(rule: Rule) -> Rule:
        def note(node: fx.Node) -> None:
            if (softmax := rule(node)) is not None:
                _MATCHES.get()[node] = _checked(softmax)

        register_pattern(SOFTMAXES, targets, note)
        return rule

    return register


def _dim(node: fx.Node, dims: Any) -> int | None:
    dims = dims if isinstance(dims, (list, tuple)) else [dims]
    return dims[0] % rank(node) if len(dims) == 1 and dims[0] is not None and rank(node) else None


@_pattern(aten._softmax.default, aten._safe_softmax.default)
def aten_softmax(node: fx.Node) -> SoftmaxMatch | None:
    dim = _dim(node, node.args[1])
    return (
        None if dim is None else SoftmaxMatch(node, first(node), dim, zero_dead_rows=packet(node) is aten._safe_softmax)
    )


def _behind(node: fx.Node, passed: list[fx.Node], *kinds: Any) -> fx.Node:
    while packet(node) in kinds:
        passed.append(node)
        node = first(node)
    return node


def _row_reduction(node: Any, kind: Any, passed: list[fx.Node]) -> tuple[fx.Node, int] | None:
    """The tensor and the dimension that `node` reduces, if the result is lined up with that tensor again."""
    if not is_tensor(node):
        return None
    lined_up = _behind(node, passed, aten.expand, *_COPIES)
    reduction = _behind(lined_up, passed, aten.unsqueeze, aten.view, *_COPIES)
    if packet(reduction) is not kind or (dim := _dim(first(reduction), arg(reduction, 1, "dim"))) is None:
        return None
    passed.append(reduction)
    source = _behind(first(reduction), passed, *_COPIES)
    fits = shape(lined_up) == (*shape(source)[:dim], 1, *shape(source)[dim + 1 :])
    return (source, dim) if fits else None


def _normalised(powers: fx.Node, user: fx.Node) -> SoftmaxMatch | None:
    """`user` as `powers / powers.sum()` or `powers * (1 / powers.sum())`."""
    passed = [powers]
    if packet(user) not in (aten.div, aten.mul) or user.kwargs.get("rounding_mode"):
        return None
    total: Any = user.args[1] if user.args[0] is powers or packet(user) is aten.div else user.args[0]
    if packet(user) is aten.mul:
        if is_tensor(total) and packet(total) is aten.mul and total.args[1] == 1:
            passed.append(total)
            total = first(total)
        if not is_tensor(total) or packet(total) is not aten.reciprocal:
            return None
        passed.append(total)
        total = first(total)
    found = _row_reduction(total, aten.sum, passed)
    return SoftmaxMatch(user, first(powers), found[1], tuple(passed)) if found and found[0] is powers else None


def _log_sum(node: Any, passed: list[fx.Node]) -> tuple[fx.Node, int] | None:
    """As `_row_reduction`, for `logsumexp(x)` and `log(sum(exp(x)))`."""
    if not (is_tensor(node) and packet(node) is aten.log):
        return _row_reduction(node, aten.logsumexp, passed)
    found = _row_reduction(first(node), aten.sum, passed)
    if found is None or packet(found[0]) is not aten.exp:
        return None
    passed += [node, found[0]]
    return first(found[0]), found[1]


def _is_summed(node: fx.Node, depth: int = 2) -> bool:
    """Whether the node goes into a sum, directly or after a mask or a cast."""
    between = (aten.mul, aten.masked_fill, aten.where, aten.tril, *_COPIES) if depth else ()
    sums = (aten.sum, aten.linalg_vector_norm)  # the second is `F.normalize`
    return any(packet(user) in sums or (packet(user) in between and _is_summed(user, depth - 1)) for user in node.users)


@_pattern(aten.exp.default)
def exponential(node: fx.Node) -> SoftmaxMatch | None:
    """`e / e.sum()`, `exp(log_softmax(x))` and `exp(x - logsumexp(x))`."""
    passed: list[fx.Node] = []
    source = _behind(first(node), passed, *_COPIES)
    if packet(source) is aten._log_softmax and (dim := _dim(source, source.args[1])) is not None:
        return SoftmaxMatch(node, first(source), dim, (*passed, source))
    if packet(source) is aten.sub and source.kwargs.get("alpha", 1) == 1:
        found = _log_sum(source.args[1], passed)
        if found and found[0] is source.args[0]:
            return SoftmaxMatch(node, *found, (*passed, source))
    # A division that was moved in front of a product comes before any other of the same exponentials.
    for user in sorted(node.users, key=lambda user: info(user).late_division is None):
        if softmax := _normalised(node, user):
            return softmax
    if _is_summed(node):
        reason = "the exponentials are not divided by exactly their row sum"
        advice = "mask the scores, then use softmax; for a constant in the sum, pad them with its logarithm, as a sink"
        return SoftmaxMatch(node, first(node), 0, problem=Decline(reason, node, advice))
    return None


@_pattern(aten.exp2.default)
def power_of_two(node: fx.Node) -> SoftmaxMatch | None:
    problem = Decline("its softmax is written with `exp2`", node, "use softmax")
    return SoftmaxMatch(node, first(node), 0, problem=problem) if _is_summed(node) else None


def _hidden(node: fx.Node) -> SoftmaxMatch | None:
    """The result of a call that has the softmax inside, so that the site is declined and not overlooked."""
    if not (is_tensor(node) and rank(node) > 2 and node.all_input_nodes):
        return None
    call = node.all_input_nodes[0]
    logits = [each for each in call.all_input_nodes if is_tensor(each) and shape(each) == shape(node)]
    if not (logits and hides_softmax(origin(call))):
        return None
    reason = "its softmax is inside an `autograd.Function` or a checkpoint, and its products are outside"
    problem = Decline(reason, node, "use torch's own softmax, and checkpoint the whole attention")
    return SoftmaxMatch(node, logits[0], rank(node) - 1, problem=problem)


def find_softmaxes(aten_graph: AtenGraph) -> list[SoftmaxMatch]:
    """Every softmax of a normalised graph, and what is nearly one, in the order in which they ran."""
    matches: dict[fx.Node, SoftmaxMatch] = {}
    token = _MATCHES.set(matches)
    try:
        SOFTMAXES.apply(aten_graph.module)
    finally:
        _MATCHES.reset(token)
    found = (_hidden(node) if node.target is opaque else matches.get(node) for node in aten_graph.module.graph.nodes)
    return sorted(filter(None, found), key=lambda softmax: time(softmax.probs))
