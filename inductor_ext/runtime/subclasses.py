"""Inputs of a subclass that only overrides `__torch_function__`, such as torchvision's masks.

Dynamo has traced what such a class does, but hands the tensors on as they are. A site reads and saves its inputs
themselves, where Inductor's own code would use a view, and torch 2.11 fails on that in a graph's first call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


def _is_tagged(given: Any) -> bool:
    is_subclass = isinstance(given, Tensor) and type(given) is not Tensor and not isinstance(given, nn.Parameter)
    return is_subclass and type(given).__torch_dispatch__ is Tensor.__torch_dispatch__


def with_plain_inputs(compiled: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    if not any(map(_is_tagged, examples)):
        return compiled

    @functools.wraps(compiled)
    def plain(*args: Any) -> Any:
        return compiled(*(each.as_subclass(Tensor) if _is_tagged(each) else each for each in args))

    return plain
