"""Copies of an exported graph's fake values, for the matcher. What it learns of their sizes stays with the copies."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.types import py_sym_types
from torch.utils._pytree import tree_map

from inductor_ext.patterns import Decline
from inductor_ext.patterns.trace.recorder import storage_id
from inductor_ext.patterns.trace.tracer import is_plain


def _refuse_to_specialize(expr: sympy.Basic, outcome: sympy.Basic) -> None:
    """Nothing would recompile a program for another size. That two sizes are equal is checked in each call."""
    is_equality = isinstance(expr, sympy.Eq if outcome is sympy.true else sympy.Ne)
    if not outcome.is_Boolean or (is_equality and any(side.is_number for side in expr.args)):
        raise Decline("a size that is dynamic would have to be fixed", advice="keep head sizes static when exporting")


def _apart(shape_env: ShapeEnv) -> ShapeEnv:
    """One that knows the same, and whose guards do not reach the user's program."""
    own = copy.copy(shape_env)
    vars(own).update({name: copy.copy(each) for name, each in vars(own).items() if isinstance(each, (dict, list, set))})
    own._check_frozen = _refuse_to_specialize  # type: ignore[method-assign,assignment]
    return own


class Examples:
    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._shape_env = _apart(shape_env or ShapeEnv())
        self._mode = FakeTensorMode(shape_env=self._shape_env)
        self._by_storage: dict[tuple[int, torch.dtype], Tensor] = {}

    def like(self, values: Any, may_train: bool) -> Any:
        return tree_map(partial(self._copy, may_train=may_train), values)

    def _copy(self, value: Any, may_train: bool = False) -> Any:
        if isinstance(value, py_sym_types):
            return type(value)(SymNode(value.node.expr, self._shape_env, value.node.pytype, value.node.hint))
        if not is_plain(value):
            return value
        shape, strides = ([self._copy(each) for each in sizes] for sizes in (value.shape, value.stride()))
        with self._mode:
            if (base := self._by_storage.get(key := (storage_id(value), value.dtype))) is not None:
                tensor = base.as_strided(shape, strides)
            else:
                tensor = self._by_storage[key] = torch.empty_strided(
                    shape, strides, dtype=value.dtype, device=value.device
                )
            return tensor.detach().requires_grad_(may_train and tensor.is_floating_point())
