"""The tensors of one call, in the canonical form that kernels take. Any strides are allowed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Inputs:
    batch: tuple[int, ...]
    query: Tensor  # [*batch, queries, width], with size 1 on the axes that it does not span
    key: Tensor  # [*batch, keys, width], likewise
    value: Tensor  # [*batch, keys, value width], likewise
    aux: Sequence[Tensor] = ()
    params: Sequence[int] = ()
    seed: Tensor | None = None  # int64 [1], for dropout
    block_map: Tensor | None = None  # from `build_block_map`, if the site has a mask


@dataclass(slots=True)
class Outputs:
    """Allocated by the caller, written by the forward."""

    out: Tensor  # [*batch, queries, value width]
    saved: Sequence[Tensor] = ()  # contiguous, as `saved_shapes` lists them
    lse: Tensor | None = None  # contiguous float32 [*batch, queries], if the site returns it
    row_max: Tensor | None = None  # likewise


@dataclass(slots=True)
class Gradients:
    """`out` and `lse` are read by the backward. It overwrites the rest, which are None where not needed."""

    out: Tensor
    lse: Tensor | None
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    aux: Sequence[Tensor | None] = ()  # each with its tensor's shape and dtype
