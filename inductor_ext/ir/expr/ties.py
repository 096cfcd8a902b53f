"""Gradients at a tie differ between torch's releases, so the installed one is asked."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def gradient_at_tie(op: str, constant_bound: bool) -> float:
    """The fraction of the gradient that a clamp, `fmax` or `fmin` gives a first operand equal to the second."""

    def ask() -> float:
        x = torch.ones((), device="cpu", requires_grad=True)
        return torch.autograd.grad(getattr(torch, op)(x, 1.0 if constant_bound else x.detach()), x)[0].item()

    with ThreadPoolExecutor(1) as pool:  # autograd is switched off in the thread that runs an operator
        return pool.submit(ask).result()
