"""What is remembered between calls can be given up at once, as when a kernel turns out to be wrong."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
LIMIT = 256
_caches: weakref.WeakSet[BoundedCache[Any]] = weakref.WeakSet()
_lock = threading.Lock()


class BoundedCache(Generic[T]):
    """Drops its oldest entry when it is full. `get` is a dict's, since each call of an operator makes one."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._limit = limit
        self._entries: dict[Hashable, T] = {}
        self.get = self._entries.get
        with _lock:
            _caches.add(self)

    def add(self, key: Hashable, value: T) -> T:
        with _lock:
            if len(self._entries) >= self._limit and key not in self._entries:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = value
        return value

    def clear(self) -> None:
        self._entries.clear()


def clear_all() -> None:
    with _lock:
        for cache in _caches:
            cache.clear()
