"""Compiled Jinja templates on disk. Compiling them anew is most of what a warm process spends on building kernels.

They are code, so they lie in Triton's cache, which a process already trusts, and not among the tuning results.
"""

from __future__ import annotations

import hashlib
import logging
import sys
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from inductor_ext.lowerings.autotune.cache import sources_digest

log = logging.getLogger(__name__)


def _store() -> Any:
    from triton.runtime.cache import get_cache_manager

    versions = f"{sources_digest()} {jinja2.__version__} {sys.version}"
    return get_cache_manager(hashlib.sha256(versions.encode()).hexdigest())


def _checksum(code: bytes) -> bytes:
    """Jinja checks only the template's text. Damaged bytecode could still load, and write a wrong kernel."""
    return hashlib.sha256(code).hexdigest().encode()


class TemplateCache(jinja2.BytecodeCache):
    """Any failure only costs a compile: Triton may be missing, and its cache manager may be the user's own."""

    def load_bytecode(self, bucket: Bucket) -> None:
        try:
            if path := _store().get_file(f"{bucket.key}.template"):
                checksum, _, code = Path(path).read_bytes().partition(b"\n")
                if checksum == _checksum(code):
                    bucket.bytecode_from_string(code)
        except Exception:
            log.debug("a compiled template could not be read", exc_info=True)

    def dump_bytecode(self, bucket: Bucket) -> None:
        code = bucket.bytecode_to_string()
        try:
            _store().put(_checksum(code) + b"\n" + code, f"{bucket.key}.template")
        except Exception:
            log.debug("a compiled template could not be stored", exc_info=True)
