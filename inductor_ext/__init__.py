"""Fused, checked attention for torch.compile: `torch.compile(model, backend="inductor_ext")`.

Importing this package imports no torch, and changes nothing that torch does. It only lets fused programs load.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from inductor_ext.compat.versions import require_torch
from inductor_ext.errors import (
    FusionRejectedError,
    FusionRejectedWarning,
    InductorExtError,
    InductorExtWarning,
    KernelBuildError,
    NothingFusedWarning,
)
from inductor_ext.flags import FlagError, config
from inductor_ext.integration.export import hooks
from inductor_ext.records import Site

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from inductor_ext.reporting import Report
    from inductor_ext.runtime.guarding.replays import ReplayGuard

__version__ = "0.2.0.dev0"
__all__ = [
    "FlagError",
    "FusionRejectedError",
    "FusionRejectedWarning",
    "InductorExtError",
    "InductorExtWarning",
    "KernelBuildError",
    "NothingFusedWarning",
    "Site",
    "config",
    "disable",
    "enable",
    "explain",
    "fuse",
    "guard_replays",
    "recheck",
    "report",
    "reset",
]

# A process that only loads a fused program is told of a mistaken `exclude` too.
hooks.define_operators_on_demand(then=lambda: importlib.import_module("inductor_ext.diagnosis.notices"))


def enable() -> None:
    """Make a plain `torch.compile(model)` fuse attention too, for code that names no backend, and AOTInductor."""
    require_torch()
    from inductor_ext import backend

    backend.enable()


def disable() -> None:
    """Undo `enable()`."""
    require_torch()
    from inductor_ext import backend

    backend.disable()


def fuse(program: ExportedProgram) -> ExportedProgram:
    """A copy of an exported program with its attention fused. The two share their weights."""
    require_torch()
    from inductor_ext import backend

    return backend.fuse(program)


def report() -> Report:
    """A snapshot of every attention site that this process has compiled."""
    from inductor_ext.reporting import Report
    from inductor_ext.runtime import registry

    registry.catch_up()
    return Report(registry.sites())


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The sites of `fn(*args, **kwargs)`, from matching alone. Needs no GPU, and undoes what the call changes."""
    require_torch()
    from inductor_ext.explanation import explain_sites
    from inductor_ext.reporting import Report

    return Report(explain_sites(fn, *args, **kwargs))


def recheck() -> None:
    """Have the guard check every site on its next call."""
    from inductor_ext.runtime import registry

    registry.recheck()


def guard_replays() -> ReplayGuard:
    """A context for the capture of your own CUDA graph. Ask its `check_is_due()` before each replay."""
    from inductor_ext.runtime.guarding.replays import ReplayGuard

    return ReplayGuard()


def reset() -> None:
    """Forget all sites and the guard's verdicts on them."""
    from inductor_ext.runtime import registry

    registry.reset()
