"""Has CUDA load the kernels that checks use, while Inductor is busy with the graph.

CUDA loads each family of torch's kernels on its first use, which a compiled model would never have paid for.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Iterable, Iterator

import torch

from inductor_ext.compat.torch import softmax_backward

log = logging.getLogger(__name__)

_loaded: set[str] = set()


def rehearse(device: torch.device) -> None:
    """Runs a check's operators on a few numbers."""
    at = torch.arange(4, device=device)
    values = at.double()
    torch.linalg.vector_norm(values, math.inf)
    torch.stack([values.nan_to_num().clamp_(min=0).max(0).values, values.amax(), values.argmax(), values.sum()])
    (((at >> 1) ^ (at << 1) | at) & at) % 2 // 2
    ((at == at) & (at >= at) & (at <= at) & ~values.isfinite()).all().any()
    torch.where(at < at, torch.maximum(values, -values), (values * values + values - values / 3) ** 3).sqrt_()
    softmax_backward(values, values[at].softmax(0).gather(0, at), 0, values.dtype)
    values.index_put_((at,), values.clone().copy_(at)).index_add_(0, at, values.clone()).scatter_add(0, at, values)
    torch.cat([at, at]).unique(return_inverse=True)[0].nonzero()
    # Large enough for cuBLAS's tiled kernels. Its handle and workspace, 32 MiB on an H100, pass to the next thread
    # that multiplies matrices: in training, the backward's. Inference, or a job on its own stream, may not use them.
    rows = values.new_zeros(8, 128, 64)
    rows @ rows.mT @ rows


def _load(devices: Iterable[torch.device]) -> None:
    try:
        for device in devices:
            torch.cuda.set_device(device)  # for good: going back to the first card could open a context on it
            rehearse(device)
    except Exception:  # the first check then does the loading
        log.debug("the guard's kernels could not be loaded ahead", exc_info=True)


@contextlib.contextmanager
def preloading(devices: Iterable[str]) -> Iterator[None]:
    """Loads them in a thread, once for each device. It ends with the block, so it never runs beside user code."""
    new = {device for device in devices if device.startswith("cuda")} - _loaded
    if not (new and torch.cuda.is_initialized()):
        yield
        return
    _loaded.update(new)
    thread = threading.Thread(target=_load, args=[list(map(torch.device, new))], name="inductor_ext preload")
    thread.start()
    try:
        yield
    finally:
        thread.join()
