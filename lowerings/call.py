"""One call of a site's kernels: its sizes, and where each kernel tensor lies among the operator's tensors.

| Name | Tensor |
|---|---|
| Q, K, V | `[*batch, length, head size]`, with size 1 on the batch axes that the operand does not span |
| QS0, KS0, VS0, YS0... | the sources of the mods of Q, K, V and the output. Such an operand is at most workspace |
| NEWKS0, NEWVS0... | the sources of the rows that a decode step writes into K and V |
| T0, T1... | the aux tensors |
| SEED, BLOCK_MASK | dropout's seed, and the block mask |
| OUT, LSE, TOP | the output, and each row's log-sum-exp and largest score if the site returns them |
| Y, DY | with an output mod, its result and that one's gradient. They take the place of OUT and DO |
| OUT32, MAX, SUM | what the backward needs: see `analysis.saved_tensors` |
| PEAKS | running figures of the forward, if the guard watches it: see `ir.peaks` |
| DO, DLSE | the incoming gradients |
| DQ, DK, DV, DQS0, DT0... | the gradients that are wanted |

LSE, TOP, DLSE and the saved tensors are contiguous. The others may have any strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from inductor_ext.ir import Attention
from inductor_ext.ir.attention import ROLES

ALIGNMENT = 16  # bytes, for vector loads and for TMA
OPERAND_NAMES = {"query": "Q", "key": "K", "value": "V"}
_PREFIXES = {**OPERAND_NAMES, "output": "Y", "new_key": "NEWK", "new_value": "NEWV"}


def source_names(attention: Attention, role: str) -> list[str]:
    count = len(attention.mods[role].sources) if role in attention.mods else 0
    return [f"{_PREFIXES[role]}S{number}" for number in range(count)]


def aux_name(slot: int) -> str:
    return f"T{slot}"


def aux_grad_name(slot: int) -> str:
    return f"D{aux_name(slot)}"


def input_names(attention: Attention) -> list[str]:
    """In the order of a spec's `uses`."""
    names = []
    for role in ROLES:
        is_plain = role in OPERAND_NAMES and role not in attention.mods
        names += [OPERAND_NAMES[role]] if is_plain else source_names(attention, role)
    return names + [aux_name(slot) for slot in range(len(attention.aux))]


def output_name(attention: Attention) -> str:
    return "OUT" if attention.output_mod is None else "Y"


def incoming_name(attention: Attention) -> str:
    """Of the output's gradient."""
    return "DO" if attention.output_mod is None else "DY"


@dataclass(frozen=True)
class Placement:
    """Where a kernel tensor lies in the operator's tensor number `base`."""

    base: int
    offset: int  # elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool

    @classmethod
    def whole(cls, tensors: Sequence[Tensor], base: int) -> Placement:
        tensor = tensors[base]
        return cls(base, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT == 0)

    @classmethod
    def part(
        cls, tensors: Sequence[Tensor], base: int, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Placement:
        tensor = tensors[base]
        aligned = (tensor.data_ptr() + offset * tensor.element_size()) % ALIGNMENT == 0
        return cls(base, offset, tuple(shape), tuple(strides), tensor.dtype, aligned)

    @property
    def stored_bytes(self) -> int:
        """An expanded dimension counts once."""
        return self.dtype.itemsize * math.prod(size for size, stride in zip(self.shape, self.strides) if stride)

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        tensor = tensors[self.base].detach()
        if tensor.dtype != self.dtype:  # the workspace is one block of float32
            tensor = tensor.view(self.dtype)
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


@dataclass(frozen=True)
class Call:
    batch: tuple[int, ...]
    seqlen_q: int
    seqlen_k: int
    params: tuple[int, ...]
    views: Mapping[str, Placement]
    device: torch.device
    is_general: bool = False  # its plan is to be right for any sizes, strides and addresses, however slow that makes it

    @cached_property
    def values(self) -> dict[str, int]:
        """What a plan's sizes are expressions of. The stride along a dimension of size 1 counts as 0."""
        return self.named(lambda size, stride: 0 if size == 1 else stride)

    def named(self, counted_stride: Callable[[Any, Any], Any]) -> dict[str, Any]:
        """The same for a call whose sizes are symbols."""
        values = {"NQ": self.seqlen_q, "NK": self.seqlen_k}
        values.update({f"B{axis}": size for axis, size in enumerate(self.batch)})
        values.update({f"p{number}": value for number, value in enumerate(self.params)})
        for name, view in self.views.items():
            for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
                values[f"{name}_n{dim}"], values[f"{name}_s{dim}"] = size, counted_stride(size, stride)
        return values

    @property
    def signature(self) -> tuple[object, ...]:
        """All that a plan depends on apart from sizes and strides."""
        alignments = ((name, view.aligned) for name, view in self.views.items())
        return self.device, self.is_general, len(self.batch), len(self.params), *alignments
