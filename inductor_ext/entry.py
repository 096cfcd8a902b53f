"""The backend as torch.compile finds it by name."""

from __future__ import annotations

from inductor_ext.compat.versions import require_torch

require_torch()

from inductor_ext.backend import compile_graph  # noqa: E402

__all__ = ["compile_graph", "register"]


def register() -> None:
    """Make `backend="inductor_ext"` work in a checkout that is not installed, and so has no entry point."""
    from torch._dynamo import list_backends, register_backend

    if "inductor_ext" not in list_backends(exclude_tags=()):
        register_backend(compile_graph, name="inductor_ext")  # type: ignore[arg-type]
