"""How a site's tensors, as the model has them, map to the axes of its description.

Sizes are sympy expressions in `index.dynamic_size` symbols.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import sympy

from inductor_ext.ir.attention import ROLES


@dataclass(frozen=True)
class View:
    """A strided view of one tensor. It holds for whatever strides that tensor has at run time."""

    sizes: tuple[sympy.Expr, ...]
    # For each dimension of the view: by how much one step moves along which dimensions of the tensor.
    moves: tuple[tuple[tuple[int, sympy.Expr], ...], ...]
    start: tuple[tuple[int, sympy.Expr], ...] = ()


@dataclass(frozen=True)
class InputView:
    """One of the op's tensors in one role. Without a view the kernel takes it as it is."""

    input: int  # its number in `Binding.inputs`
    view: View | None


@dataclass(frozen=True)
class Input:
    """One of the op's tensors."""

    needs_grad: bool
    order: tuple[int, ...]  # its dimensions from outermost to innermost, as its gradient is laid out
    # The kernel is much slower on any other order than this one, so it is worth a copy.
    needs_order: bool = False
    # Its roles each have a part of it, as of a packed QKV, and write their gradients side by side.
    is_packed: bool = False


@dataclass(frozen=True)
class Binding:
    """A site's sizes, and the views through which its kernels read the inputs and write the output."""

    inputs: tuple[Input, ...]
    batch: tuple[sympy.Expr, ...]
    queries: sympy.Expr
    keys: sympy.Expr
    # For each of `ROLES`: the operand's one tensor, or the sources of the role's mod.
    reads: tuple[tuple[InputView, ...], ...]
    aux: tuple[InputView, ...]
    params: tuple[sympy.Expr, ...]
    # The result has eager's shape and strides; the kernel writes it through `out`.
    out_shape: tuple[sympy.Expr, ...]
    out_order: tuple[int, ...]
    out: View
    lse_shape: tuple[sympy.Expr, ...] = ()
    # The result is one term of a sum that may cancel, so it is left in float32.
    fp32_output: bool = False

    @property
    def has_fixed_keys(self) -> bool:
        """Whether their number is the same in all calls."""
        return not self.keys.free_symbols

    def aux_inputs(self, slots: Iterable[int]) -> list[int]:
        """The number of the input that each slot reads."""
        return [self.aux[slot].input for slot in slots]

    def inputs_of(self, *roles: str) -> list[int]:
        return [use.input for role in roles for use in self.reads[ROLES.index(role)]]
