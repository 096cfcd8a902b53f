"""Starts the builds of a site's kernels when Inductor lowers it, so that they run beside the rest of the compile."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map

from inductor_ext.compat.torch import without_dispatch_modes
from inductor_ext.runtime.registry import runner_for

log = logging.getLogger(__name__)


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _example(argument: Any) -> Any:
    """A meta tensor or an integer, as the graph's first call has it."""
    value = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    if isinstance(value, torch.Tensor):
        shape, strides = ([*map(_hint, each)] for each in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return _hint(value) if isinstance(value, torch.SymInt) else value


def build_ahead(start: Callable[..., None]) -> None:
    """For the node that is being lowered. `start` gets its site's runner and its other arguments."""
    spec, *arguments = V.graph.current_node.args
    runner = runner_for(str(spec))
    if not runner.can_build_ahead:
        return
    try:
        with without_dispatch_modes():
            start(runner, *tree_map(_example, arguments))
    except Exception:  # such as a size that the data decides. The first call builds what is missing, and reports errors
        log.debug("a site's kernels could not be built ahead", exc_info=True)
