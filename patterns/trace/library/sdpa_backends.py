"""What `torch.nn.attention.sdpa_kernel` allows. As under stock Inductor, the setting at compile time counts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import attention

from inductor_ext.ir.attention import SDPA_BACKENDS


def allowed() -> tuple[str, ...]:
    """The backends that SDPA may choose from now. MATH takes every call, so if it comes first it is the only one."""
    names = [backend.name for backend in attention._cur_sdpa_kernel_backends(with_priority=True)]
    names = [name for name in names if name in SDPA_BACKENDS]
    return ("MATH",) if names[:1] == ["MATH"] else tuple(sorted(names))


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Restores the allowed backends on exit: a graph that ends at a graph break can leave them changed."""
    backends, order = attention._cur_sdpa_kernel_backends(), torch._C._get_sdp_priority_order()
    try:
        yield
    finally:
        attention._sdpa_kernel(backends)
        torch._C._set_sdp_priority_order(order)
