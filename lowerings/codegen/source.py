"""Turns templates into source text, and source text into modules."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import sys
import threading
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2

_lock = threading.Lock()


class _BytecodeCache(jinja2.FileSystemBytecodeCache):
    """Compiled templates, which spare a warm start their parsing. A full disk only costs that."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)


@cache
def _environment(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        bytecode_cache=_BytecodeCache(),
    )


def render(path: Path, **context: Any) -> str:
    text = _environment(path.parent).get_template(path.name).render(context)
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip())


def finish(text: str) -> str:
    """The last stop of all kernel source. Tests replace this function to plant faults."""
    return text


def load(text: str) -> ModuleType:
    """The module with this source. It lives in memory only, so no folder has to be writable."""
    text = finish(text)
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
