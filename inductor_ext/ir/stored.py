"""A site as an exported program holds it. Users keep such programs, so this is a file format.

Unlike a `SiteSpec`, it has nothing that depends on this release, the machine or the process: no hash of our sources, no
choice between our kernels and PyTorch's, and no block mask or saved tensor. The names of the classes, their fields and
the expressions' operators are part of the format. A new field needs a default that keeps the old meaning. Any other
change needs the next `VERSION`, and a step in `parse_stored` that upgrades the older JSON.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_ext.errors import InductorExtError
from inductor_ext.flags import FLAGS, Settings, resolve
from inductor_ext.ir import serialize
from inductor_ext.ir.attention import ROLES, Attention
from inductor_ext.ir.binding import Binding
from inductor_ext.ir.digest import package_digest
from inductor_ext.ir.index import FEW_QUERIES
from inductor_ext.ir.reference import Node, ReferenceGraph, site_input
from inductor_ext.ir.spec import CLASSES, Origin, SiteSpec, Tuning

VERSION = 1


@dataclass(frozen=True)
class StoredSite:
    """It has no mods, and allows a gradient for every input that could have one."""

    origin: Origin
    attention: Attention
    binding: Binding
    reference: ReferenceGraph
    flags: tuple[tuple[str, Any], ...]  # those that did not have their defaults, by their public names

    @classmethod
    def of(cls, spec: SiteSpec) -> StoredSite:
        changed = ((name, getattr(spec.settings, name)) for name in FLAGS if name != "exclude")
        flags = tuple((name, value) for name, value in changed if value != FLAGS[name].default)
        return cls(spec.origin, replace(spec.attention, computes_all_blocks=False), spec.binding, spec.reference, flags)

    @functools.cached_property
    def json(self) -> str:
        return f'{{"version":{VERSION},"site":{serialize.dumps(self)}}}'

    @functools.cached_property
    def inputs(self) -> dict[int, Node]:
        """The shape and type of each input that the original operations read, by its number."""
        return {node.args[0]: node for node in self.reference.nodes if node.target is site_input}

    def settings(self, options: dict[str, Any] | None = None) -> Settings:
        """The stored flags count where neither `options` nor this process sets one."""
        return resolve(options, defaults={name: value for name, value in self.flags if name in FLAGS})[0]

    def spec(self, device: torch.device, settings: Settings, wanted: Collection[int] = ()) -> SiteSpec:
        """The site in this process, on a device that it may have been moved to, with gradients for `wanted` inputs."""
        inputs = tuple(replace(each, needs_grad=number in wanted) for number, each in enumerate(self.binding.inputs))
        origin, binding = replace(self.origin, device=str(device)), replace(self.binding, inputs=inputs)
        graph = _moved(self.reference, torch.device(self.origin.device), device)
        return SiteSpec(origin, self._attention(device, wanted), binding, graph, settings, Tuning(), package_digest())

    def _attention(self, device: torch.device, wanted: Collection[int]) -> Attention:
        attention, binding = self.attention, self.binding
        query, key, value = (
            replace(getattr(attention, role), needs_grad=binding.inputs_of(role)[0] in wanted) for role in ROLES[:3]
        )
        aux = (replace(each, needs_grad=use.input in wanted) for each, use in zip(attention.aux, binding.aux))
        follows_tf32 = device.type == "cuda" and self.origin.kind != "sdpa"
        has_float32 = torch.float32 in (query.dtype, value.dtype)
        return replace(
            attention,
            query=query,
            key=key,
            # Kernels keep the unrounded output only for a backward.
            value=replace(value, needs_grad=True) if binding.fp32_output and not wanted else value,
            aux=tuple(aux),
            tf32=follows_tf32 and has_float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
            is_decoding=not wanted and bool(binding.queries.is_Integer and binding.queries <= FEW_QUERIES),
        )


def _moved(graph: ReferenceGraph, source: torch.device, target: torch.device) -> ReferenceGraph:
    def moved(arg: Any) -> Any:
        is_source = isinstance(arg, torch.device) and arg in (source, torch.device(source.type))
        return target if is_source else arg

    nodes = (replace(node, kwargs=tuple((key, moved(arg)) for key, arg in node.kwargs)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


@functools.cache
def parse_stored(text: str) -> StoredSite:
    """The site whose `json` is `text`, in this release or an earlier one."""
    try:
        stored = json.loads(text)
        version = stored["version"]
        site = serialize.loads(json.dumps(stored["site"]), (StoredSite, *CLASSES)) if version <= VERSION else None
        if version <= VERSION and not isinstance(site, StoredSite):
            raise TypeError(f"it holds a {type(site).__name__}")
    except serialize.UNREADABLE as error:
        raise InductorExtError(
            f"this program has a fused attention site that cannot be read ({type(error).__name__}: {error}). "
            "If a later release of inductor_ext fused it, upgrade. Otherwise fuse the original program again."
        ) from error
    if site is None:
        raise InductorExtError(
            f"a later release of inductor_ext fused this program: its sites have format version {version}, and this "
            f"release reads up to version {VERSION}. Upgrade inductor_ext, or fuse the original program again."
        )
    return site
