"""Edits the Dynamo graph where the shadow shows a site. Everything else in it stays as Dynamo traced it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir import program
from inductor_ext.ir.index import FOLDS
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.describe import Described
from inductor_ext.patterns.shadow import Shadow, is_tensor, opaque, origin, python_number, value
from inductor_ext.patterns.source import call_name
from inductor_ext.patterns.symbolic import expression_of, size_of

aten = torch.ops.aten


class Splicer:
    def __init__(self, shadow: Shadow) -> None:
        self.shadow, self.graph = shadow, shadow.source.graph
        self._made: dict[Any, fx.Node] = {}  # by shadow node, symbol, or a tuple of those
        self._renamed: dict[fx.Node, fx.Node] = {}
        self._rebuilt: set[fx.Node] = set()
        self._needless: set[fx.Node] = set()
        self._writers = {write.origin for writes in shadow.writes.values() for write in writes}
        self._before: Any = None

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self._before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self._before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in self._before.meta}
        )
        return node

    def once(self, key: Any, make: Callable[[], fx.Node]) -> fx.Node:
        """Sites are spliced in the graph's order, so later ones can use what an earlier one made."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def arguments(self, site: Described) -> tuple[list[fx.Node], list[fx.Node]]:
        """The op's tensors and integers. Calls made from now on go where the site's result was."""
        self._before = origin(site.result)
        device = value(site.result).device
        return [self._leaf(node, dtype, device) for node, dtype in site.leaves], [self._size(s) for s in site.sizes]

    def check(self, site: Described) -> None:
        """Decline now, rather than half way through the edit, if an argument cannot be had."""
        queue = [node for node, _ in site.leaves]
        for node in queue:
            known = value(node) if is_tensor(node) else None
            if known is None or (known.visible is None and known.constant is None):
                if node.target in (opaque, program.dropout):
                    raise Decline("one of its tensors exists only inside another call", node)
                queue.extend(node.all_input_nodes)
        self._before = origin(site.result)
        for symbol in site.sizes:
            self._size(symbol)

    def replace(self, site: Described, outputs: list[fx.Node]) -> None:
        """`outputs` stand for the site's result and its statistics."""
        call = origin(site.result)
        self._made.update(zip((site.result, *site.statistics), outputs, strict=True))
        # A library call may go on after the attention in it; the rest is then spelled out.
        calls = {call, *map(origin, site.statistics)}
        self._rebuilt |= calls
        holders = [holder for each in calls for holder in ([each] if each in self.shadow.held else list(each.users))]
        for holder in holders:
            held = self.shadow.held.get(holder)
            if held is not None and (held.users or held is site.result):
                self._renamed[holder] = self._tensor(held)
                holder.replace_all_uses_with(self._renamed[holder])
            self._needless.add(holder)
        self.discard(site)

    def discard(self, site: Described) -> None:
        self._needless.update(map(origin, site.replaced))
        self._needless.update(origin(node) for node in site.bypassed if origin(node) not in self._writers)
        # Dead code that draws random numbers would be kept, and with it the scores.
        dropout = origin(site.dropout) if site.dropout else None
        if dropout is not None and "dropout" in call_name(dropout):
            dropout.replace_all_uses_with(dropout.all_input_nodes[0])

    def finish(self) -> None:
        for node in reversed(self.graph.nodes):
            if node in self._needless and not node.users:
                self.graph.erase_node(node)
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        self.graph.lint()
        self.shadow.source.recompile()

    def _leaf(self, node: fx.Node, dtype: torch.dtype, device: torch.device) -> fx.Node:
        def make() -> fx.Node:
            tensor = self._tensor(node)
            if value(node).device != device and not value(node).shape:
                # As a factor, a CPU scalar reaches the device as a kernel argument, with no copy to wait for.
                tensor = self.call(operator.mul, self.call(torch.ones, (), dtype=dtype, device=device), tensor)
            if value(node).device != device or value(node).dtype != dtype:
                return self.call(aten._to_copy.default, tensor, dtype=dtype, device=device)
            return tensor

        return self.once((node, dtype), make)

    def _tensor(self, node: fx.Node) -> fx.Node:
        return self.once(node, lambda: self._make(node))

    def _make(self, node: fx.Node) -> fx.Node:
        known = value(node) if is_tensor(node) else None
        if known is not None and known.visible is not None and origin(node) not in self._rebuilt:
            held = self._renamed.get(known.visible, known.visible)
            return self._at(self.shadow.overwriter(node), held)
        if known is not None and known.constant is not None:
            return self.call(torch.full, tuple(known.shape), known.constant, dtype=known.dtype, device=known.device)
        if known is not None and node.target is python_number:
            return self.call(
                operator.mul, self.call(torch.ones, (), dtype=known.dtype, device=known.device), node.meta["number"]
            )
        return self.call(
            node.target,
            *self._values(node.args),
            **dict(zip(node.kwargs, self._values(node.kwargs.values()), strict=True)),
        )

    def _at(self, overwriter: fx.Node | None, held: fx.Node) -> fx.Node:
        """The tensor as it was before it is written over. Inductor removes the copy where it can."""
        if overwriter is None:
            return held
        with self.graph.inserting_before(min(overwriter, self._before)):
            return self.graph.call_function(aten.clone.default, (held,))

    def _values(self, args: Iterable[Any]) -> list[Any]:
        def one(arg: Any) -> Any:
            if isinstance(arg, (list, tuple)):
                return self._values(arg)
            if isinstance(arg, torch.SymInt):
                return self._size(size_of(arg))
            if isinstance(arg, torch.SymFloat):
                return float(arg)
            return self._tensor(arg) if isinstance(arg, fx.Node) else arg

        return [one(arg) for arg in args]

    def _size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return self.once(size, lambda: self._symbol(size))
        result, *rest = map(self._size, size.args)
        for part in rest:
            result = self.call(FOLDS[size.func], result, part)
        return result

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node:
        for node in self.graph.nodes:
            if node is self._before:
                break
            example = node.meta.get("example_value")
            if isinstance(example, torch.SymInt) and expression_of(example) == symbol:
                return node  # type: ignore[no-any-return]
            for dim, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and expression_of(size) == symbol:
                    return self.call(aten.sym_size.int, node, dim)
        raise Decline(f"the dynamic size {symbol} is not available in this graph", advice="compile with dynamic=False")
