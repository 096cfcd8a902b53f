"""The backend as torch.compile finds it by name."""

from __future__ import annotations

from inductor_ext.compat.versions import require_torch

require_torch()

from inductor_ext.backend import compile_graph  # noqa: E402
from inductor_ext.compat.dynamo import register_backend  # noqa: E402

__all__ = ["compile_graph", "register"]


def register() -> None:
    """Make `backend="inductor_ext"` work in a checkout that is not installed, and so has no entry point."""
    register_backend(compile_graph, "inductor_ext")
