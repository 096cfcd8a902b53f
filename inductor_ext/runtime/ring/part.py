"""A site over one shard of its keys. That is an ordinary site, so it runs on the usual kernels.

Its tensors are the whole site's operands and aux tensors as kernels see them, then each row's sink, then dropout's
words. Its integers are the batch sizes, the two lengths and the whole site's parameters, then the position of its first
key and whether it is the rank's own shard.
"""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch

from inductor_ext.ir import dropout
from inductor_ext.ir.attention import ROLES, Attention, AuxTensor
from inductor_ext.ir.binding import Binding, Input, InputView, View
from inductor_ext.ir.expr import FLOAT, Expr, apply, const, index, load
from inductor_ext.ir.index import KEY, QUERY, batch_axis, dynamic_size, param
from inductor_ext.ir.spec import SiteSpec


def key_dims(attention: Attention, binding: Binding) -> dict[int, int]:
    """By slot, for the aux tensors that are cut as the keys are: the dimension of their view that goes by the key."""
    loads = (node for expr in attention.expressions for node in expr.walk() if node.op == "load")
    viewed = (node for node in loads if binding.aux[node.value].view is not None)
    return {node.value: node.args.index(index(KEY)) for node in viewed if index(KEY) in node.args}


def part_of(attention: Attention, binding: Binding) -> Attention:
    first, is_own = param(attention.params), apply("ne", index(param(attention.params + 1)), index(0))
    cut, aux = key_dims(attention, binding), [*attention.aux]
    rows = [*map(batch_axis, range(attention.batch_rank)), QUERY]

    def shifted(node: Expr) -> Expr:
        if node.op == "load" and node.value in cut:
            return replace(node, args=tuple(index(arg.value.xreplace({first: 0})) for arg in node.args))
        return index(node.value.xreplace({KEY: KEY + first})) if node.op == "index" else node

    def added(dtype: torch.dtype, *axes: sympy.Symbol) -> Expr:
        aux.append(AuxTensor(dtype, len(axes)))
        return load(len(aux) - 1, dtype, *map(index, axes))

    sink, prob_mod = added(FLOAT, *rows), attention.prob_mod.rewrite(shifted)
    if attention.dropout:  # the kernels' own hash counts keys from 0
        product = apply("and", apply("mul", added(torch.int32, *rows), added(torch.int32, KEY)), index(dropout.BITS))
        is_kept = apply("ge", product, index(dropout.threshold(attention.dropout)))
        scale = 1 / (1 - attention.dropout) if attention.dropout < 1 else 0.0
        prob_mod = apply("mul", prob_mod, apply("where", is_kept, const(scale), const(0.0)))
    return replace(
        attention,
        # Kernels keep the unrounded output and the rows' sums only for a backward.
        value=attention.value if attention.needs_grad else replace(attention.value, needs_grad=True),
        score_mod=attention.score_mod.rewrite(shifted),
        prob_mod=prob_mod,
        sink=sink if attention.sink is None else apply("where", is_own, attention.sink, sink),
        aux=tuple(aux),
        params=attention.params + 2,
        dropout=0.0,
        zero_dead_rows=True,
        is_decoding=False,
    )


def part_spec(spec: SiteSpec) -> SiteSpec:
    """For a launcher alone: its reference graph is still the whole site's."""
    part = part_of(spec.attention, spec.binding)
    rank = part.batch_rank + 2
    sizes = tuple(map(dynamic_size, range(rank + part.params)))
    rows, dims = sizes[: rank - 1], tuple(range(rank))
    out_shape = (*rows, sympy.Integer(part.value.head_dim))
    inputs = [Input(each.needs_grad, dims) for each in (part.query, part.key, part.value)]
    inputs += [Input(each.needs_grad, tuple(range(each.rank))) for each in part.aux]
    uses = [InputView(number, None) for number in range(len(inputs))]
    binding = Binding(
        inputs=tuple(inputs),
        batch=rows[:-1],
        queries=rows[-1],
        keys=sizes[rank - 1],
        reads=tuple((uses[number],) if number < 3 else () for number in range(len(ROLES))),
        aux=tuple(uses[3:]),
        params=sizes[rank:],
        out_shape=out_shape,
        out_order=dims,
        out=View(out_shape, tuple(((dim, sympy.S.One),) for dim in dims)),
        lse_shape=rows if part.returns_lse else (),
    )
    return replace(spec, attention=part, binding=binding, ring=None)
