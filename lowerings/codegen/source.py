"""Turns generated source text into modules."""

from __future__ import annotations

import hashlib
import linecache
import sys
import threading
from types import ModuleType

_lock = threading.Lock()


def finish(text: str) -> str:
    """The last stop of all kernel source. Tests replace this function to plant faults."""
    return text


def load(text: str) -> ModuleType:
    """The module with this source. It lives in memory only, so no folder has to be writable."""
    name = f"inductor_ext_kernel_{hashlib.blake2b(text.encode(), digest_size=10).hexdigest()}"
    with _lock:
        if name not in sys.modules:
            module = ModuleType(name)
            module.__file__ = f"{name}.py"
            # Triton reads its functions' text through `inspect`. An entry with no time stamp is never evicted.
            linecache.cache[module.__file__] = (len(text), None, text.splitlines(keepends=True), module.__file__)
            exec(compile(text, module.__file__, "exec"), module.__dict__)
            sys.modules[name] = module
        return sys.modules[name]
