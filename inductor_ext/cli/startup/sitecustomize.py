"""What each Python process under `inductor-ext run` imports as it starts, since this folder is on PYTHONPATH.

It imports nothing heavy, waits for the process to import torch, and then redirects `torch.compile`.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
# The id of the command's process, and a file that exists until any process under it has compiled.
_FIRST_PROCESS, _, _MARKER = os.environ.get("INDUCTOR_EXT_RUN", "").partition(":")


def _remove_marker() -> bool:
    with contextlib.suppress(OSError):
        os.remove(_MARKER)
        return True
    return False


def _tell_if_nothing_compiled() -> None:
    if (registry := sys.modules.get("inductor_ext.runtime.registry")) and registry.sites():  # as of a fused program
        _remove_marker()
    # After a traceback, the script's author has another matter to see to.
    if str(os.getpid()) == _FIRST_PROCESS and _remove_marker() and not hasattr(sys, "last_value"):
        message = "the script compiled nothing, so nothing was fused: torch.compile made no graph in any process"
        print(f"inductor-ext: {message}", file=sys.__stderr__)


def _import_package() -> None:
    """The command may come from a checkout, or from another environment than this process."""
    if importlib.util.find_spec("inductor_ext") is None:
        spec = importlib.util.spec_from_file_location("inductor_ext", os.path.join(_PACKAGE, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["inductor_ext"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)


class _AfterTorch:
    """An import hook. Libraries also look torch up without importing it, so it stays until torch is loaded."""

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_redirect(torch: ModuleType) -> None:
                load(torch)
                sys.meta_path.remove(self)
                _import_package()
                importlib.import_module("inductor_ext.cli.redirect").redirect_for_good(_remove_marker)

            spec.loader.exec_module = load_and_redirect  # type: ignore[method-assign, assignment]
        return spec


def _run_hidden_sitecustomize() -> None:
    """The user's or their system's own, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if importlib.machinery.PathFinder.find_spec(__name__) is not None:
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    atexit.register(_tell_if_nothing_compiled)
    _run_hidden_sitecustomize()
