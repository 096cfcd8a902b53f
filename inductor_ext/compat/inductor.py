"""Inductor's entry point, settings, compile workers and CUDA graphs. They are imported at the first compile."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import fx

from inductor_ext.compat.torch import current_stream, is_capturing


def setting(name: str, patches: dict[str, Any]) -> Any:
    """One of Inductor's settings, as a compile with these config patches sees it."""
    from torch._inductor import config

    return patches.get(name, operator.attrgetter(name)(config))


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], name: str | None) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # Only a torch whose torch.compile takes a name has this argument.
    named: dict[str, Any] = {"compile_region_name": name} if name else {}
    return compile_fx(graph, inputs, config_patches=patches, **named)


def has_workers() -> bool:
    """Whether Inductor may compile in other processes."""
    from torch._inductor.async_compile import get_compile_threads

    return get_compile_threads() > 1


def workers_are_up() -> bool:
    """They take seconds to start."""
    from torch._inductor.async_compile import AsyncCompile

    return bool(AsyncCompile.use_process_pool())  # type: ignore[no-untyped-call]


def in_worker(function: Callable[..., None], *arguments: Any) -> Future[None]:
    from torch._inductor.async_compile import AsyncCompile

    workers_are_up()  # which tells by a job of its own, and that must not queue behind ours
    return AsyncCompile.process_pool().submit(function, *arguments)


def triton_cache(card: int) -> str:
    """The folder of Triton's cache. Unless the user has named one, Inductor sets its own at its first kernel."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(card))


def _warming_pool(card: int) -> tuple[int, int] | None:
    """The memory pool of Inductor's CUDA graphs, if one of them is being run without its capture."""
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is None or is_capturing():
        return None
    try:
        manager = trees.get_manager(card, create_if_none_exists=False)
    except AssertionError:  # a thread of the user's has none
        return None
    is_warming = manager is not None and manager.stream.cuda_stream == current_stream(card)
    return manager.cuda_graphs_thread_pool if is_warming else None


@contextlib.contextmanager
def outside_graph_pool(device: torch.device) -> Iterator[None]:
    """For temporary tensors. A pool of CUDA graphs keeps for good whatever it has once held."""
    pool = _warming_pool(device.index) if device.type == "cuda" else None
    if pool is not None:
        try:
            torch._C._cuda_endAllocateToPool(device.index, pool)
        except RuntimeError:  # an outer block has left it
            pool = None
    try:
        yield
    finally:
        if pool is not None:
            torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)  # which counts one more user for each beginning
