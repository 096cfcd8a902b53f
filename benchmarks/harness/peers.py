"""The library kernels that rewrites call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks.harness.bench import Absent, Unsupported

SDPA_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@contextmanager
def refusal_as_unsupported(side: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if side in SDPA_KERNELS and ("No available kernel" in str(error) or "No viable backend" in str(error)):
            raise Unsupported("this SDPA kernel does not take it") from None
        raise


def flash_attention_3(keywords: dict[str, Any] | None, device: str) -> Callable[..., Tensor]:
    """FlashAttention-3 from the `fa3-fwd` wheel, which takes bfloat16 and has no backward and no window."""
    if keywords is None:
        raise Unsupported("it has no FlashAttention-3 rewrite")
    try:
        attend = importlib.import_module("fa3_fwd_interface").flash_attn_func
    except ImportError as error:
        raise Absent(f"it needs the fa3-fwd wheel: {error}") from None
    if device == "cpu":
        raise Unsupported("FlashAttention-3 needs a card")
    return lambda q, k, v: attend(*(t.transpose(1, 2) for t in (q, k, v)), **keywords).transpose(1, 2)
