"""A site's name in the profiler. Layers that are compiled one by one share a spec, which does not know their names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings import BoundedCache
from inductor_ext.records import module_path

_layer = ContextVar("layer", default="")
# No module is running in a backward, so it is known by the address of the first tensor that its forward has saved.
_savers: BoundedCache[str] = BoundedCache(4096)


@contextmanager
def in_layer(layer: str) -> Iterator[None]:
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


def note_saved(saved: Sequence[Tensor]) -> None:
    for tensor in saved[:1]:
        _savers.add(tensor.data_ptr(), _layer.get())


def site_name(site: SiteSpec, saved: Sequence[Tensor]) -> str:
    """`saved` is empty but for a backward."""
    layer = _savers.get(saved[0].data_ptr(), "") if saved else _layer.get()
    return module_path(layer, site.origin.module) or site.origin.code
