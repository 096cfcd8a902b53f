"""Inductor's entry point and settings. They are imported at the first compile, as the stock backend does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx


def setting(name: str, patches: dict[str, Any]) -> Any:
    """One of Inductor's settings, as a compile with these config patches sees it."""
    from torch._inductor import config

    return patches.get(name, operator.attrgetter(name)(config))


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], name: str | None) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # Only a torch whose torch.compile takes a name has this argument.
    named: dict[str, Any] = {"compile_region_name": name} if name else {}
    return compile_fx(graph, inputs, config_patches=patches, **named)
