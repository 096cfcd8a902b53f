"""Raises the running peaks of `ir.peaks` from what a library's forward shows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from inductor_ext.ir.peaks import HALF, PLACES
from inductor_ext.lowerings.analysis.score import LOWEST_MAX

_OPERANDS = ("query", "key", "value")


def largest_size(tensor: Tensor) -> float:
    """NaN if it holds one."""
    least, most = tensor.aminmax()
    return float(torch.maximum(-least, most))


def _raise(peaks: Tensor, found: dict[str, float]) -> None:
    values = [-math.inf] * len(peaks)
    for name, value in found.items():
        if value < math.inf:
            values[PLACES[name]] = value
        else:
            values[HALF + PLACES[name]] = math.inf
    torch.maximum(peaks, peaks.new_tensor(values), out=peaks)


def raise_by_sample(peaks: Tensor, operands: Sequence[Tensor], lse: Tensor, least: float, most: float) -> None:
    """The log-sum-exp, from `least` to `most`, stands for the logits, and an operand's last rows for all of it."""
    if not least > LOWEST_MAX:
        least = float(lse.where(lse > LOWEST_MAX, 0).amin())
    sizes = {name: largest_size(operand[..., -1, :]) for name, operand in zip(_OPERANDS, operands, strict=True)}
    _raise(peaks, {"logit": most, "depth": -least, **sizes})


def raise_by_search(peaks: Tensor, operands: Sequence[Tensor], out: Tensor) -> None:
    """For a call in which the library met a number that is not finite."""
    _raise(peaks, dict(zip(("output", *_OPERANDS), map(largest_size, (out, *operands)), strict=True)))
