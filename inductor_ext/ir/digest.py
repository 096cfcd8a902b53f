"""Hashes that are the same in every process."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


@functools.cache
def package_digest() -> str:
    """A hash of all of this package's sources."""
    root = Path(__file__).parents[1]
    # Named apart, since in a checkout they are links, which `rglob` does not follow.
    folders = (root, root / "patterns", root / "lowerings")
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return digest(b"".join(file.read_bytes() for file in files))
