"""Adds operations to a finished ATen graph, by running plain torch code on stand-ins for its values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext.patterns.trace.graph import AtenGraph, info, site_result, value
from inductor_ext.patterns.trace.recorder import Recorder
from inductor_ext.patterns.trace.tracer import on_fake_tensors


class Extension(Recorder):
    """Its nodes read each value as it was made, whatever was written over it later."""

    def bind(self, tensor: Tensor, target: Any, args: Any, kwargs: Any = None, storage: int | None = None) -> fx.Node:
        # The trace's storages have been freed, so their addresses may come up again.
        return super().bind(tensor, target, args, kwargs, -self.aten_graph.count - 1)

    def read(self, tensor: Tensor) -> fx.Node:
        return self._nodes[id(tensor)][1]

    def tensor(self, node: fx.Node) -> Tensor:
        known = value(node)
        with self.paused():
            tensor = torch.empty_strided(known.shape, known.stride, dtype=known.dtype, device=known.device)
        self._nodes[id(tensor)] = (tensor, node)
        return tensor

    def result(
        self, shape: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> fx.Node:
        """A node for what a site's operator will give."""
        with self.paused():
            node = self.bind(torch.empty_strided(shape, stride, dtype=dtype, device=device), site_result, ())
        value(node).requires_grad, info(node).must_materialize = requires_grad, True
        return node


@contextlib.contextmanager
def extending(aten_graph: AtenGraph, call: fx.Node) -> Iterator[Extension]:
    """The new nodes count as part of the Dynamo node `call`."""
    extension = Extension(aten_graph)
    extension.origin = call
    with on_fake_tensors(aten_graph.shape_env):
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, False)
        with extension:
            yield extension


@contextlib.contextmanager
def tentatively(aten_graph: AtenGraph) -> Iterator[None]:
    """After an error, the nodes that were added are gone."""
    graph = aten_graph.module.graph
    last = next(iter(reversed(graph.nodes)))
    try:
        yield
    except Exception:
        while (node := next(iter(reversed(graph.nodes)))) is not last:
            graph.erase_node(node)
        raise
