"""Replaces matched sites in the Dynamo graph. Everything else in it stays as Dynamo traced it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from inductor_ext.ir import reference
from inductor_ext.ir.attention import ROLES
from inductor_ext.ir.index import FOLDS
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.pointwise import is_pointwise
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.trace import dtensor
from inductor_ext.patterns.trace.graph import (
    AtenGraph,
    call_result,
    info,
    is_tensor,
    opaque,
    origin,
    python_number,
    shape,
    site_result,
    value,
)
from inductor_ext.patterns.trace.library import jagged
from inductor_ext.patterns.trace.private import enter_autocast, exit_autocast, set_grad_enabled
from inductor_ext.patterns.trace.provenance import call_name
from inductor_ext.patterns.trace.recorder import storage_id
from inductor_ext.patterns.trace.symints import expression_of, size_of, surely

aten = torch.ops.aten

_GATHER = "pass local tensors, with the keys and values from inductor_ext.distributed.gather_sequence"


def _hidden(node: fx.Node) -> Decline:
    reason = f"it reads a tensor that exists only inside `{call_name(origin(node))}`"
    return Decline(reason, node, "make that tensor apart, then multiply by it or add it")


def require_arguments(aten_graph: AtenGraph, site: MatchedSite) -> None:
    """Declines a site whose tensors the Dynamo graph cannot give."""
    queue, sharding = [node for node, _ in site.inputs], dtensor.sharding(call_result(site.result))
    if sharding is not None:
        _require_shards(site, sharding)
    for node in queue:
        if site.attention.needs_grad and is_tensor(node) and value(node).visible in aten_graph.in_inference_mode:
            raise Decline("its backward needs a tensor that is made in inference mode", node, "use `torch.no_grad`")
        if not is_tensor(node) or (value(node).visible is None and value(node).constant is None):
            if node.target in (opaque, reference.dropout):
                raise _hidden(node)
            queue.extend(node.all_input_nodes)
        elif sharding is not None and (visible := value(node).visible) is not None:
            if dtensor.sharding_of(visible) is not None:
                sharding.require(visible.meta["example_value"])
            elif value(node).requires_grad:
                raise Decline("a plain tensor that needs a gradient is mixed with DTensors", node, "make it a DTensor")


def _require_shards(site: MatchedSite, sharding: dtensor.Sharding) -> None:
    sharding.require(call_result(site.result))
    # The weights can be replicas though the result is not, as when only the values are sharded.
    if site.dropout is not None and (dtensor.sharding(call_result(site.dropout)) or sharding).has_replicas:
        reason = "it has dropout, and replicas of its DTensors might draw different masks"
        raise Decline(reason, site.dropout, "shard it over every dimension of the mesh, or pass local tensors")
    if site.division is not None:
        raise Decline("its DTensors are normalised after the product with the values", site.result, "use softmax")


def require_placeable(aten_graph: AtenGraph, reader: fx.Node) -> None:
    """Declines a reader on DTensors whose result cannot be handed to the program as that places it."""
    call = origin(reader)
    if call not in aten_graph.superseded:
        return
    if call not in aten_graph.held or not info(aten_graph.held[call]).is_moved_result:
        reason = f"a result of `{call_name(call)}` is kept, and is a DTensor that is sharded over the sequence"
        raise Decline(reason, reader, _GATHER)
    traced, example = call_result(reader), call.meta["example_value"]
    for each in (traced, example):
        dtensor.require_even(each.shape, each.device_mesh, each.placements)
    if traced.placements != example.placements and any(each.is_partial() for each in example.placements):
        raise Decline(f"one of its DTensors is placed as {example.placements}", reader, _GATHER)


def _dimension(example: Any, symbol: sympy.Symbol) -> int | None:
    sizes = enumerate(example.shape if isinstance(example, torch.Tensor) else ())
    return next((dim for dim, size in sizes if isinstance(size, torch.SymInt) and expression_of(size) == symbol), None)


def _repeated_dims(node: fx.Node, depth: int = 4) -> set[int]:
    """The dimensions, counted from the end, along which it is an expanded view or is made pointwise from such views."""
    known = value(node)
    dims = {dim for dim in range(-len(known.shape), 0) if not surely(known.shape[dim] == 1)}
    sources = list(filter(is_tensor, node.all_input_nodes))
    if not (depth and sources and is_pointwise(node)):
        return {dim for dim in dims if surely(known.stride[dim] == 0)}
    for source in sources:
        sizes = value(source).shape
        varying = {dim for dim in range(-len(sizes), 0) if not surely(sizes[dim] == 1)}
        dims -= varying - _repeated_dims(source, depth - 1)
    return dims


class Replacer:
    """Edits the Dynamo graph behind one ATen graph.

    Per site: `arguments`, the op's own calls, and its `results`. Then `replace` for the sites that belong together,
    all inside one `edit`. At the end, `finish`.
    """

    def __init__(self, aten_graph: AtenGraph) -> None:
        self.aten_graph, self.graph = aten_graph, aten_graph.source.graph
        self._made: dict[Any, fx.Node] = {}  # by ATen node, symbol, or a tuple of those
        self._renamed: dict[fx.Node, fx.Node] = {}  # Dynamo nodes -> what now stands for them
        self.results: dict[fx.Node, fx.Node] = {}  # what the ops give, by ATen node
        self._needless: set[fx.Node] = set()
        self._taken_over: set[fx.Node] = set()  # needless calls whose effect the op has in their place
        self._writers: dict[fx.Node, set[int]] = {}  # with the storages that they write
        for storage, writes in aten_graph.writes.items():
            for write in writes:
                self._writers.setdefault(write.origin, set()).add(storage)
        self._added: list[fx.Node] = []
        self._before: Any = None  # where calls go
        self.sharding: dtensor.Sharding | None = None  # of the site at hand, if it has DTensors

    @contextlib.contextmanager
    def edit(self) -> Iterator[None]:
        """A transaction: after an error, the graph is as it was."""
        made, self._added = dict(self._made), []
        try:
            yield
        except Exception:
            self._made = made
            for node in reversed(self._added):
                self.graph.erase_node(node)
            raise

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._insert(self._before, target, *args, **kwargs)

    def _insert(self, before: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update({key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta})
        self._added.append(node)
        return node

    def once(self, key: Any, make: Callable[[], fx.Node]) -> fx.Node:
        """The node made for this key, made now unless there is one before the place where calls go."""
        if key not in self._made or self._made[key] >= self._before:
            self._made[key] = make()
        return self._made[key]

    @property
    def context(self) -> Hashable:
        """Tensors are shared only between sites with the same."""
        return self.sharding, self.aten_graph.grad_enabled[self._before]

    def arguments(self, site: MatchedSite) -> tuple[list[fx.Node], list[fx.Node]]:
        """The op's tensors and integers. Calls made from now on go in front of `site.before`."""
        self._before = site.before
        self.sharding = dtensor.sharding(call_result(site.result))
        device = value(site.result).device
        in_rows = site.binding.inputs_of(*ROLES)
        tensors = [self._input(*each, device, number not in in_rows) for number, each in enumerate(site.inputs)]
        return tensors, [self.size(size) for size in site.sizes]

    def give_statistics(self, site: MatchedSite, lse: fx.Node, top: fx.Node) -> None:
        """Takes them from the op's axes to the rows of the scores."""
        assert site.statistics is not None
        for node, found in ((site.statistics.lse, lse), (site.statistics.top, top)):
            in_rows = self.call(aten.contiguous.default, self.call(aten.permute.default, found, list(site.row_order)))
            self.results[node] = self.call(aten.view.default, in_rows, list(map(self.size, shape(node))))

    def replace(self, sites: list[MatchedSite]) -> None:
        """Puts the ops' results in place of those of the sites and of their readers."""
        given = {site.result: self.results[site.result] for site in sites if not site.purpose}
        for reader, stand_in in sites[0].stand_ins:
            self._before = origin(reader)
            given[reader] = self.results.get(reader) or self._tensor(stand_in)
        calls = set(map(origin, given))

        def after(node: fx.Node) -> fx.Node:
            """The Dynamo node for an ATen node. What a library call does after its attention is spelled out."""
            if node not in given:
                inside = origin(node) in calls and node.target not in (opaque, python_number)
                given[node] = self._repeat(node, after) if inside else self._tensor(node)
            return given[node]

        held, holders, new = self.aten_graph.held, list[fx.Node](), dict[fx.Node, fx.Node]()
        for call in sorted(calls):
            self._before = call
            holders += (own := [call] if call in held else list(call.users))
            used = (each for each in own if each in held and (held[each].users or held[each] in given))
            new |= {each: self._placed_like(each, self._as_view(held[each], after(held[each]))) for each in used}
        for division in filter(None, (site.division for site in sites)):
            self._divide_by_one(division)
        for holder, node in new.items():
            # AOTAutograd caches no graph that calls a method of something that it does not know for a tensor.
            node.meta.setdefault("example_value", holder.meta["example_value"])
            holder.replace_all_uses_with(node)
        self._renamed.update(new)
        self._made = {key: new.get(node, node) for key, node in self._made.items()}
        self._needless.update(holders)
        for site in sites:
            self._discard(site)

    def _as_view(self, node: fx.Node, result: fx.Node) -> fx.Node:
        """AOTAutograd fails on `transpose_` and the like of a tensor with views, unless it is one, as a matmul's is."""
        writes = self.aten_graph.writes.get(value(node).storage, ())
        return self.call(aten.alias.default, result) if any(each.reshapes for each in writes) else result

    def _placed_like(self, holder: fx.Node, shard: fx.Node) -> fx.Node:
        if (sharding := dtensor.sharding_of(holder)) is None:
            return shard
        whole, held = holder.meta["example_value"], self.aten_graph.held[holder]
        if info(held).is_moved_result and (move := dtensor.redistribution(call_result(held), whole)):
            shard = self.call(dtensor.redistributed, shard, *move)
        shape, stride = ([self.size(size_of(each)) for each in sizes] for sizes in (whole.shape, whole.stride()))
        placed = self.call(dtensor.from_local, shard, sharding.name, shape, stride)
        # Its shard is a view, and AOTAutograd fails if two DTensors that it returns have views of one tensor.
        return self.call(aten.clone.default, placed) if self._count_outputs_sharing(whole) > 1 else placed

    def _count_outputs_sharing(self, example: Any) -> int:
        outputs = (each.meta.get("example_value") for each in self.graph.output_node().all_input_nodes)
        storages = [storage_id(dtensor.local(each)) for each in outputs if dtensor.is_dtensor(each)]
        return storages.count(storage_id(dtensor.local(example)))

    def _divide_by_one(self, division: fx.Node) -> None:
        """Sets the divisor to ones of its own type, which the result may take."""
        known = division.args[1].meta["example_value"]  # type: ignore[union-attr]
        one = self._insert(division, torch.ones, (1,) * known.dim(), dtype=known.dtype, device=known.device)
        division.update_arg(1, one)

    def _discard(self, site: MatchedSite) -> None:
        self._needless.update(map(origin, site.replaced))
        self._needless.update(origin(node) for node in site.bypassed if origin(node) not in self._writers)
        for write in map(origin, site.writes):
            write.replace_all_uses_with(cache := write.all_input_nodes[0])
            self._renamed[write] = cache
            self._taken_over.add(write)
        # Dead code that draws random numbers would be kept, and with it the scores.
        dropout = origin(site.dropout) if site.dropout else None
        if dropout is not None and "dropout" in call_name(dropout):
            for holder in [dropout] if dropout in self.aten_graph.held else list(dropout.users):
                holder.replace_all_uses_with(dropout.all_input_nodes[0])
                self._taken_over.add(holder)

    def finish(self) -> None:
        """Removes what the replaced sites have left unused. A write stays if anything that stays can see it."""
        self._needless |= self.aten_graph.superseded - self._writers.keys()
        held, seen = self.aten_graph.held, set(self.aten_graph.input_storages)
        for node in reversed(self.graph.nodes):
            is_needless = node in self._needless and seen.isdisjoint(self._writers.get(node, ()))
            if (is_needless or node in self._taken_over) and not node.users:
                self.graph.erase_node(node)
            else:
                seen.update(value(held[each]).storage for each in node.all_input_nodes if each in held)
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        self.graph.lint()
        self.aten_graph.source.recompile()

    def _input(self, node: fx.Node, dtype: torch.dtype, device: torch.device, is_aux: bool) -> fx.Node:
        def make() -> fx.Node:
            tensor = self._tensor(node)
            if value(node).device != device and not value(node).shape:
                # As a factor, a CPU scalar reaches the device as a kernel argument, with no copy to wait for.
                tensor = self.call(operator.mul, self.call(torch.ones, (), dtype=dtype, device=device), tensor)
            repeated = _repeated_dims(node) if is_aux and not value(node).requires_grad else set()
            is_spelled_out = any(not surely(value(node).stride[dim] == 0) for dim in repeated)
            if is_spelled_out or value(node).device != device or value(node).dtype != dtype:
                return self._copy(tensor, repeated, dtype, device)
            return tensor

        return self.once((node, dtype, self.context, is_aux), make)

    def _copy(self, tensor: fx.Node, repeated: set[int], dtype: torch.dtype, device: torch.device) -> fx.Node:
        """It is an expanded view along the `repeated` dimensions, so that it is not saved at full size."""
        stored = tensor
        for dim in sorted(repeated):
            stored = self.call(aten.slice.Tensor, stored, dim, 0, 1)
        copy = self.call(aten._to_copy.default, stored, dtype=dtype, device=device)
        return copy if stored is tensor else self.call(aten.expand_as.default, copy, tensor)

    def _tensor(self, node: fx.Node) -> fx.Node:
        return self.once((node, self.context), lambda: self._make(node))

    def _make(self, node: fx.Node) -> fx.Node:
        if node.target is site_result:
            return self.results[node]
        known = value(node) if is_tensor(node) else None
        if known is not None and known.visible is not None:
            tensor = self._as_it_was(node, self._renamed.get(known.visible, known.visible))
            placed = dtensor.sharding_of(known.visible)
            return tensor if placed is None else self.call(dtensor.to_local, tensor, (self.sharding or placed).name)
        if known is not None and known.constant is not None:
            return self.call(torch.full, tuple(known.shape), known.constant, dtype=known.dtype, device=known.device)
        if known is not None and node.target is python_number:
            one = self.call(torch.ones, (), dtype=known.dtype, device=known.device)
            return self.call(operator.mul, one, info(node).dynamo_number)
        return self._repeat(node, self._tensor)

    def _as_it_was(self, node: fx.Node, held: fx.Node) -> fx.Node:
        """`held`, or a copy if it is written over later. That only names the old value, and Inductor removes it."""
        write = self.aten_graph.overwriter(node)
        if write is None:
            return held
        if write.origin > self._before or write.grad_enabled or not value(node).requires_grad:
            return self._insert(min(write.origin, self._before), aten.clone.default, held)
        self._insert(write.origin, set_grad_enabled, True)
        copy = self._insert(write.origin, aten.clone.default, held)
        self._insert(write.origin, set_grad_enabled, False)
        return copy

    def _repeat(self, node: fx.Node, tensor: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """An operation that the Dynamo graph runs only inside another call, as a call of its own."""
        if node.target in (opaque, reference.dropout):
            raise _hidden(node)

        def argument(arg: Any) -> Any:
            if isinstance(arg, (list, tuple)):
                return list(map(argument, arg))
            if isinstance(arg, torch.SymInt):
                return self.size(size_of(arg))
            if isinstance(arg, torch.SymFloat):
                return float(arg)
            return tensor(arg) if isinstance(arg, fx.Node) else arg

        args, kwargs = argument(node.args), {key: argument(arg) for key, arg in node.kwargs.items()}
        here, there = (self.aten_graph.autocast[each] for each in (self._before, origin(node)))
        # Its own casts are spelled out, and it must not get those of a region that it has been moved into.
        entered = [self.call(enter_autocast, device, None, False, None) for device in here if here != there]
        repeated = self.call(node.target, *args, **kwargs)
        for each in reversed(entered):
            self.call(exit_autocast, each)
        return repeated

    def size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return self.once(size, lambda: self._symbol(size))
        result, *rest = map(self.size, size.args)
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
            if (dim := _dimension(example, symbol)) is not None:
                return self.call(aten.sym_size.int, node, dim)
            if (sharding := dtensor.sharding_of(node)) and (
                dim := _dimension(dtensor.local(example), symbol)
            ) is not None:
                return self.call(aten.sym_size.int, self.call(dtensor.to_local, node, sharding.name), dim)
            if jagged.is_jagged(example) and (dim := _dimension(jagged.packed(example), symbol)) is not None:
                return self.call(aten.sym_size.int, self.call(jagged.rows_of, node), dim)
        raise Decline(f"the dynamic size {symbol} is not available in this graph", advice="compile with dynamic=False")
