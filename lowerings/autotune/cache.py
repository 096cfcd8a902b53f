"""Tuning results on disk: one small JSON file for each decision, so that writers never have to merge."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

from inductor_ext.compat import artifacts
from inductor_ext.errors import InductorExtWarning

VERSION = 1
Timings = dict[str, float | None]
_warned: set[tuple[str, Path]] = set()


def folder() -> Path:
    if chosen := os.environ.get("INDUCTOR_EXT_CACHE_DIR", "").strip():
        return Path(chosen).expanduser() / "tuning"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "inductor_ext" / "tuning"


@cache
def sources_digest() -> str:
    """Timings say nothing about a kernel whose code has changed."""
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(key: str) -> Path:
    return folder() / f"{hashlib.blake2b(key.encode(), digest_size=16).hexdigest()}.json"


def _artifact(key: str) -> str:
    return f"tuning_{_path(key).stem}"


def _warn_once(kind: str, message: str) -> None:
    if (kind, folder()) not in _warned:
        _warned.add((kind, folder()))
        warnings.warn(message, InductorExtWarning, stacklevel=2)


def read(key: str) -> Timings | None:
    """Milliseconds by candidate, None for one that did not fit."""
    if artifacts.caches_are_disabled():
        return None
    path = _path(key)
    try:
        entry = json.loads(path.read_text()) if path.exists() else artifacts.loaded(_artifact(key))
        if entry is None:
            return None
        if entry["version"] != VERSION or entry["key"] != key:
            return None
        timings = {str(name): None if ms is None else float(ms) for name, ms in entry["ms"].items()}
        if not all(ms is None or ms > 0 for ms in timings.values()) or not any(timings.values()):
            raise ValueError("no valid timing")
        artifacts.record(_artifact(key), entry)
        return timings
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        _warn_once("read", f"Ignoring the damaged tuning cache file {path} ({error!r}); tuning again.")
        return None


def write(key: str, timings: Timings) -> None:
    """Atomic: a reader sees a whole file or none, whoever else writes or dies."""
    if artifacts.caches_are_disabled():
        return
    path, temporary, entry = _path(key), None, {"version": VERSION, "key": key, "ms": timings}
    artifacts.record(_artifact(key), entry)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Inductor's `write_atomic` names its file by the process id, which hosts that share a folder have in common.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".tmp", delete=False) as file:
            temporary = file.name
            json.dump(entry, file, indent=1)
        os.chmod(temporary, 0o644)
        os.replace(temporary, path)
    except OSError as error:
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        _warn_once(
            "write",
            f"Cannot write the tuning cache in {path.parent} ({error}); the next process will tune again. "
            "Set INDUCTOR_EXT_CACHE_DIR to a writable folder.",
        )
