"""Hashes that are the same in every process. Inductor's caches see a site only through its id."""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def digest(*values: object) -> str:
    return hashlib.blake2b(_ADDRESS.sub("", repr(values)).encode(errors="replace"), digest_size=8).hexdigest()


@functools.cache
def package_digest() -> str:
    root = Path(__file__).parents[1]
    # Named apart, since in a checkout they are links, which `rglob` does not follow.
    folders = (root, root / "patterns", root / "lowerings")
    files = sorted({file for folder in folders for kind in ("*.py", "*.jinja") for file in folder.rglob(kind)})
    return hashlib.blake2b(b"".join(file.read_bytes() for file in files), digest_size=8).hexdigest()
