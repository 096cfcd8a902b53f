"""What a site costs, for `FlopCounterMode`, the memory budget and the scheduler that overlaps collectives.

The counts are those that torch has for SDPA, which take no mask into account.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch._functorch import partitioners
from torch.utils.flop_counter import register_flop_formula

from inductor_ext.integration import ops
from inductor_ext.integration.cpp_wrapper import spec_of
from inductor_ext.ir.shapes import resolve
from inductor_ext.ir.spec import parse_spec


def _flops(spec: str, sizes: Sequence[Any], key_products: int, value_products: int) -> Any:
    site = parse_spec(spec_of(spec))
    attention, binding = site.attention, site.binding
    scores = math.prod(resolve((*binding.batch, binding.queries, binding.keys), sizes))
    return 2 * scores * (key_products * attention.key.head_dim + value_products * attention.value.head_dim)


@register_flop_formula(ops.forward.overloadpacket, get_raw=True)
def _forward_flops(spec: str, tensors: Any, sizes: Sequence[Any], *rest: Any, **results: Any) -> Any:
    return _flops(spec, sizes, key_products=1, value_products=1)


@register_flop_formula(ops.backward.overloadpacket, get_raw=True)
def _backward_flops(spec: str, tensors: Any, sizes: Sequence[Any], *rest: Any, **results: Any) -> Any:
    return _flops(spec, sizes, key_products=3, value_products=2)


@contextlib.contextmanager
def as_compute_intensive() -> Iterator[None]:
    """Under a memory budget, the partitioner weighs only the operators of one fixed list, and takes others for free."""
    listed = partitioners.get_default_op_list

    def with_ours() -> Any:
        kinds = listed()
        return replace(kinds, compute_intensive_ops=kinds.compute_intensive_ops | {ops.forward.overloadpacket})

    partitioners.get_default_op_list = with_ours
    try:
        yield
    finally:
        partitioners.get_default_op_list = listed
