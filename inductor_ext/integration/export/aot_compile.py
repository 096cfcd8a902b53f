"""What `torch.compile(...).aot_compile` saves: Inductor's code, and the means to run its sites in another process."""

from __future__ import annotations

import pickle
from typing import Any

from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._functorch import config

from inductor_ext.errors import InductorExtError
from inductor_ext.integration import lowering  # noqa: F401  (a process that loads a file gets the operators here)
from inductor_ext.ir.digest import package_digest


def load(package: str, code: bytes) -> Any:
    """Saved files name this function, so it keeps its name and place."""
    if package != package_digest():
        # Inductor's code has the layouts of what our kernels save and of their block masks built in.
        raise InductorExtError("another version of inductor_ext compiled this function. Run `aot_compile` again.")
    return pickle.loads(code)


class _Saved:
    """Unpickles as `code`, by way of `load`."""

    def __init__(self, code: Any) -> None:
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (package_digest(), pickle.dumps(self.code))


def saveable(compiled: Any, has_sites: bool) -> Any:
    """Inductor's function as `aot_compile` needs it from a backend. In any other compile it is returned as it is."""
    if not config.force_autograd_cache or (serialize := getattr(compiled, "serialize", None)) is None:
        return compiled
    if has_sites:
        compiled.serialize = lambda: _Saved(serialize())
    return BundledAOTAutogradSerializableCallable(compiled)
