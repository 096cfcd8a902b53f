"""The running figures that a site's forward kernels keep on the device, and that the guard watches between checks."""

from __future__ import annotations

from typing import NamedTuple

import torch

from inductor_ext.ir.shapes import contiguous


class Peaks(NamedTuple):
    """The largest finite value of each that the kernels have met, or -inf. All but the first are sizes."""

    logit: float
    depth: float  # how far below zero the largest logit of a row lies, in the rows that are not masked
    output: float
    query: float
    key: float
    value: float
    bias: float  # the logit of a score of zero, where that is not masked


PLACES = {name: place for place, name in enumerate(Peaks._fields)}
# A peak's place in the second half holds inf once a number of its kind was not finite.
HALF = 8
PEAKS = contiguous((2 * HALF,), torch.float32)
