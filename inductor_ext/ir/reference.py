"""A site's original ATen operations, kept to check the kernel against and to run in its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Ref:
    """The result of an earlier node."""

    node: int


def site_input(number: int) -> torch.Tensor:
    """As a node's target: one of the op's tensors."""
    raise NotImplementedError("a marker, resolved by whoever runs the graph")


def dropout(weights: torch.Tensor, p: float) -> torch.Tensor:
    """As a node's target: dropout, for which the kernel's own mask stands in."""
    raise NotImplementedError("a marker, resolved by whoever runs the graph")


def sdpa(*tensors: torch.Tensor | None, backends: Sequence[str], **options: Any) -> torch.Tensor:
    """As a node's target: SDPA, with the backends that it had to choose from where it was traced."""
    with sdpa_kernel([getattr(SDPBackend, name) for name in backends]):
        # Not by its name in `F`: under `context_parallel` that is a collective, and ranks check on their own.
        return torch.ops.aten.scaled_dot_product_attention(*tensors, **options)


@dataclass(frozen=True)
class Node:
    """One operation. Its arguments are constants, `Ref`s, sympy sizes, and lists of those."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    shape: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    # Between the operands and the output, where rounding is error. Elsewhere (masks, biases) it is meaning.
    on_path: bool = False
    rounds_if_masked: bool = False  # see `round_if_masked` in `ir.expr`
    python_number: bool = False  # a 0-d tensor that stands for a Python float


@dataclass(frozen=True)
class Write:
    """Rows that go into one of the op's tensors, before the other operations read that."""

    input: int
    dim: int
    positions: Ref
    rows: Ref

    def place(self, positions: torch.Tensor) -> tuple[Any, ...]:
        """The index of those rows."""
        return *[slice(None)] * self.dim, positions


@dataclass(frozen=True)
class ReferenceGraph:
    """The operations in order, from the op's inputs to its outputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]  # the output, then the log-sum-exp and the largest score if the site returns them
    logits: Ref  # what the softmax is taken of
    product: Ref  # weights @ values
    weights_first: bool  # False if that product is taken transposed
    # The product's batch and row dimensions, as mixed-radix numbers of the description's axes, outermost first.
    batch_axes: tuple[sympy.Symbol, ...]
    row_axes: tuple[sympy.Symbol, ...]
    # SDPA and flex have no operations of their own: the nodes spell them out in float32, and what eager's
    # kernels lose is that products round their operands to this type.
    operand_dtype: torch.dtype | None = None
    # Where there is one, the library call that eager makes for a node's result.
    library_call: tuple[Ref, Node] | None = None
    writes: tuple[Write, ...] = ()
