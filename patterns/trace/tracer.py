"""Runs a Dynamo graph on fresh fake tensors to record its ATen graph. The graph itself is not touched."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import dtensor, views
from inductor_ext.patterns.trace.decompositions import DECOMPOSITIONS, on_shards, sdpa
from inductor_ext.patterns.trace.graph import AtenGraph, info, is_tensor, opaque, origin, value
from inductor_ext.patterns.trace.library import jagged, sdpa_backends
from inductor_ext.patterns.trace.library.operators import OPERATORS
from inductor_ext.patterns.trace.provenance import call_name, checkpointed_bodies, is_library_call, names_attention
from inductor_ext.patterns.trace.recorder import Recorder, storage_id
from inductor_ext.patterns.trace.sequence.assignments import Assignments
from inductor_ext.patterns.trace.sequence.by_hand import ScoreCalls
from inductor_ext.patterns.trace.sequence.moves import Mover
from inductor_ext.patterns.trace.sequence.sdpa import sdpa_on_shards
from inductor_ext.patterns.trace.symints import expression_of, is_data_dependent

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, torch.Size)
# These are run as they are, or as the function given.
_STATE_CHANGES: dict[str, Callable[..., Any] | None] = {
    **dict.fromkeys(("_enter_autocast", "_exit_autocast", "set_autocast_enabled", "set_autocast_dtype")),
    **dict.fromkeys(("_set_grad_enabled", "_sdpa_kernel", "_backend_from_string")),
    # Inference mode itself would keep composite operators whole.
    "_enter_inference_mode": lambda mode: torch.set_grad_enabled(not mode),
    "_exit_inference_mode": lambda entered: entered.__exit__(None, None, None),
}
_SHAPE_READS = {"size", "sym_size", "stride", "sym_stride", "numel", "sym_numel", "dim", "getattr", "storage_offset"}
# Their effect on gradients does not show in the operations that they run.
_AUTOGRAD_CALLS = {"requires_grad_", "detach_", "register_hook", "retain_grad", "apply", "backward", "grad"}
_READ_ONLY = {"tag_activation_checkpoint", "flex_attention", "cond", "item", "tolist"}
# Their bodies are traced for the first turn, in which the state may not need a gradient yet.
_LOOPS = {"scan", "while_loop", "associative_scan"}
_ENTERS, _EXITS = ("_increment_nesting", "enter_dual_level"), ("_decrement_nesting", "exit_dual_level")
_DEVICES = ("cpu", "cuda")
_PLAIN_MODULES = ("torch", "_operator", "operator", "builtins", "einops")


class _Foreign:
    """Stands for a value that is no plain dense tensor."""

    def __init__(self, example: Any) -> None:
        self.kind = type(example).__name__ if type(example) is not FakeTensor else "a sparse, nested or batched tensor"


def is_plain(tensor: Any) -> bool:
    dense = type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _is_readable(tensor: Any) -> bool:
    return is_plain(dtensor.local(tensor)) and not dtensor.has_state(tensor)


def _decomposition(node: fx.Node) -> Callable[..., Any] | None:
    return DECOMPOSITIONS.get(node.target) or (OPERATORS.get(call_name(node)) if is_library_call(node) else None)


def is_decomposed(node: fx.Node) -> bool:
    """Whether it is a library's attention that the trace spells out."""
    return is_library_call(node) and _decomposition(node) is not None


def _autocast() -> dict[str, torch.dtype]:
    return {device: torch.get_autocast_dtype(device) for device in filter(torch.is_autocast_enabled, _DEVICES)}


def _converts(node: fx.Node) -> bool:
    return call_name(node).endswith(dtensor.CONVERSIONS)


def _is_transparent(node: fx.Node) -> bool:
    """Whether running the call shows all that it does. Others' functions may hide a custom backward."""
    if node.op not in ("call_function", "call_method") or call_name(node) in _AUTOGRAD_CALLS or _converts(node):
        return False
    if node.op == "call_method" or _decomposition(node):
        return True
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    module = getattr(node.target, "__module__", None) or "torch"
    return module.split(".")[0] in _PLAIN_MODULES and not module.startswith(("torch._dynamo", "torch.distributed"))


class Tracer:
    """Runs one Dynamo graph node by node. `visit` traces the bodies that it calls."""

    def __init__(
        self,
        aten_graph: AtenGraph,
        visit: Callable[[fx.GraphModule, bool], AtenGraph],
        in_loop: bool,
        shard_length: int | None,
    ) -> None:
        self.aten_graph, self.graph, self.visit, self.in_loop = aten_graph, aten_graph.source, visit, in_loop
        self.recorder = Recorder(self.aten_graph)
        self.env: dict[fx.Node, Any] = {}
        self.mover = Mover(self.recorder, self.env)
        self.score_calls = ScoreCalls(self.graph.graph, self.mover)
        self.assignments = Assignments(self.graph.graph, self.score_calls, shard_length)
        self.jagged_calls = jagged.JaggedCalls(self.recorder)
        self.aliases: dict[int, int] = {}  # storages of Dynamo's example values -> ours
        self.transforms = 0
        # Dynamo's examples show each tensor as it is at the graph's end.
        self.detaches_in_place = any(call_name(node) == "detach_" for node in self.graph.graph.nodes)

    def run(self) -> AtenGraph:
        backends, inference_modes = sdpa_backends.allowed(), [False]
        for node in self.graph.graph.nodes:
            self.recorder.origin, self.recorder.grad_enabled = node, torch.is_grad_enabled()
            self.aten_graph.backends[node], self.aten_graph.grad_enabled[node] = backends, torch.is_grad_enabled()
            self.aten_graph.autocast[node] = _autocast()
            if inference_modes[-1]:
                self.aten_graph.in_inference_mode.add(node)
            result = self.env[node] = self._evaluate(node)
            if (name := call_name(node)) == "_sdpa_kernel":
                backends = sdpa_backends.allowed()
            elif name == "_enter_inference_mode":
                inference_modes.append(bool(node.args[0]))
            elif name == "_exit_inference_mode":
                inference_modes.pop()
            if isinstance(result, Tensor):
                self._hold(node, dtensor.local(result))
            elif isinstance(result, torch.SymFloat):
                self.recorder.numbers.setdefault(expression_of(result), node)
        # Writes to the graph's inputs are outputs too.
        self._use(
            [w.node for storage in self.aten_graph.input_storages for w in self.aten_graph.writes.get(storage, ())]
        )
        self.aten_graph.drop_unused()
        return self.aten_graph

    def _hold(self, node: fx.Node, tensor: Tensor) -> None:
        """Notes which ATen node a Dynamo node holds, and what Dynamo knows of it."""
        held = self.aten_graph.held[node] = self.recorder.read(tensor)
        known, example = value(held), node.meta.get("example_value")
        if node not in self.score_calls.replaced:
            known.visible = known.visible or node
        elif origin(held) is node and info(held).call_result is self.env[node]:
            info(held).is_moved_result = True
        if node in self.aten_graph.exchanging:
            info(held).must_materialize = True  # what lies behind it is on other ranks too
        if isinstance(example, Tensor) and _is_readable(example):
            self.aliases.setdefault(storage_id(dtensor.local(example)), known.storage)
            # Dynamo's own answer, unless a later write changed it. A gradient that we overlooked would be lost.
            unwritten = not example.is_inference() and example._version == 0
            known.requires_grad |= unwritten and example.grad_fn is not None
        if node.op in ("placeholder", "get_attr"):
            self.aten_graph.input_storages.add(known.storage)
            known.requires_grad |= self.in_loop and known.dtype.is_floating_point

    def _use(self, nodes: list[fx.Node]) -> fx.Node:
        use = self.aten_graph.add(opaque, nodes, {}, self.recorder.origin, None)
        info(use).is_root = True
        return use

    def _evaluate(self, node: fx.Node) -> Any:
        example, name = node.meta.get("example_value"), call_name(node)
        attribute = operator.attrgetter(str(node.target))(self.graph) if node.op == "get_attr" else None
        if isinstance(attribute, fx.GraphModule):
            return attribute
        args: Any = fx.node.map_arg(node.args, self.env.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, self.env.__getitem__)
        inputs = tree_leaves([self.env[source] for source in node.all_input_nodes])
        if name in _STATE_CHANGES:
            return (_STATE_CHANGES[name] or node.target)(*args, **kwargs)  # type: ignore[operator]
        if node.target is operator.getitem and isinstance(args[0], (tuple, list)):
            self.score_calls.pass_on(node)
            return args[0][args[1]]
        if isinstance(example, _NUMBERS) and (name in _SHAPE_READS or not _tensors(inputs)):
            return example
        foreign = next((each for each in inputs if isinstance(each, _Foreign)), None)
        results = _tensors(tree_leaves(example))
        if name.endswith(_ENTERS):
            self.transforms += 1
        elif name.endswith(_EXITS):
            self.transforms -= 1
        writes = _may_write(node)
        if self.transforms:
            self._give_up(node, "it runs under a torch.func transform", "call it outside vmap, grad or jvp")
        elif jagged.operands(node):
            with self._or_giving_up(node):
                return self._call_on_jagged(node)
        elif foreign is not None:
            reason = f"its tensors are of a kind that is not supported: {foreign.kind}"
            self._give_up(node, reason, "pass plain tensors")
        elif call_name(node).endswith("from_local") and self._is_whole_shard(args, example):
            with self.recorder:
                return dtensor.placed_like(example, torch.ops.aten.alias.default(args[0]))
        elif (
            _is_transparent(node)
            and all(map(_is_readable, results))
            and (results or (example is None and _tensors(inputs)))
        ):
            if is_data_dependent(results) and not is_data_dependent(_tensors(inputs)):
                return self._stand_in(node, example, inputs, writes=False)
            with self._or_giving_up(node):
                if self.assignments.takes(node):
                    return self.assignments.call(node)
                call = self._call_on_shards if any(map(dtensor.is_dtensor, inputs)) else self._call
                return call(node, args, kwargs)
        elif name != "flex_attention":
            for body in inputs:
                if isinstance(body, fx.GraphModule):
                    inner = self.visit(body, self.in_loop or name in _LOOPS)
                    writes |= any(storage in inner.writes for storage in inner.input_storages)
        return self._stand_in(node, example, inputs, writes)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        with self.recorder:
            if node.op == "call_method":
                return getattr(args[0], str(node.target))(*args[1:], **kwargs)
            if (decomposition := _decomposition(node)) is not None:
                return decomposition(self.recorder, *args, **kwargs)
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def _call_on_jagged(self, node: fx.Node) -> _Foreign:
        def argument(source: fx.Node) -> Any:
            return source if isinstance(self.env[source], _Foreign) else self.env[source]

        args: Any = fx.node.map_arg(node.args, argument)
        kwargs: Any = fx.node.map_arg(node.kwargs, argument)
        with self.recorder:
            result = self.jagged_calls.sdpa(*args, **kwargs)
        held = self.aten_graph.held[node] = self.recorder.read(result)
        self._use([held])
        return _Foreign(node.meta["example_value"])

    def _call_on_shards(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        decomposition, inputs = _decomposition(node), self.score_calls.inputs(node)
        if inputs is not None:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), inputs.__getitem__)
        if decomposition is sdpa:
            result = sdpa_on_shards(self.mover, *args, **kwargs)
        elif decomposition is not None:
            with self.recorder:
                result = on_shards(decomposition, self.recorder, *args, **kwargs)
        else:
            result = self._call(node, args, kwargs)
        is_placed_here = decomposition is sdpa or inputs is not None
        ours, theirs = (map(dtensor.placements, tree_leaves(each)) for each in (result, node.meta.get("example_value")))
        if not is_placed_here and any(a != b for a, b in zip(ours, theirs, strict=False)):
            if self.score_calls.replaced.isdisjoint(node.all_input_nodes):
                raise Decline("DTensor places its result in more than one way", advice=dtensor.ADVICE)
            # It reads weights that the program places otherwise. What it writes has just been recorded.
            return self._stand_in(node, node.meta["example_value"], tree_leaves((args, kwargs)), writes=False)
        shards_a_replica = any(dtensor.is_cut_further(each, result) for each in tree_leaves((args, kwargs)))
        cuts_scores = call_name(node) in ("getitem", "narrow") and node.args[0] in self.score_calls.inner
        for made in itertools.takewhile(
            lambda each: origin(each) is node, reversed(self.aten_graph.module.graph.nodes)
        ):
            info(made).call_result = result if is_placed_here else None
            if is_tensor(made) and not views.keeps_all(made) and (shards_a_replica or not cuts_scores):
                # This rank's part of a replicated tensor. A kernel gives gradients only for what it reads in full.
                info(made).shards_a_replica = shards_a_replica
                info(made).must_materialize = value(made).requires_grad
        if is_placed_here and node in self.score_calls.inner:
            self.score_calls.replaced.add(node)
            self.aten_graph.superseded.add(node)
            return result
        return self.mover.as_in_eager(result) if is_placed_here else result

    def _is_whole_shard(self, args: Any, example: Any) -> bool:
        """Whether `from_local` only labels a tensor without a gradient, so that a mask behind it can be inlined."""
        if not (args and is_plain(args[0]) and dtensor.is_dtensor(example) and _is_readable(example)):
            return False
        return not example.requires_grad and example.device_mesh.get_coordinate() is not None

    @contextlib.contextmanager
    def _or_giving_up(self, node: fx.Node) -> Iterator[None]:
        try:
            yield
        except Decline as problem:
            self._give_up(node, problem.reason, problem.advice)
        except Exception as error:  # the call stays in the graph, where Inductor deals with it
            self._give_up(node, f"it could not be analysed ({type(error).__name__}: {error})", "")

    def _give_up(self, node: fx.Node, reason: str, advice: str) -> None:
        if names_attention(node):
            self.aten_graph.unreadable[node] = Decline(reason, advice=advice)

    def _stand_in(self, node: fx.Node, example: Any, inputs: list[Any], writes: bool) -> Any:
        """New tensors like the node's results, of which nothing else is known."""
        tensors = list(map(dtensor.local, _tensors(inputs)))
        use = self._use([self.recorder.read(tensor) for tensor in tensors])
        if call_name(node) in _AUTOGRAD_CALLS:
            for each in use.all_input_nodes:
                info(each).must_materialize = True  # a hook must see the gradient of a site that came before it
        for tensor in tensors if writes else ():
            self.recorder.note_write(tensor, use)

        def fresh(like: Tensor) -> Any:
            if not _is_readable(like):
                return _Foreign(like)
            own = dtensor.local(like)
            tensor = torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=own.device)
            known = value(self.recorder.bind(tensor, opaque, (use,), storage=self.aliases.get(storage_id(own))))
            self.aliases.setdefault(storage_id(own), known.storage)  # a body's results may be views of each other
            known.requires_grad, known.is_parameter = like.requires_grad, isinstance(like, torch.nn.Parameter)
            if self.detaches_in_place and call_name(node) != "detach_" and like.is_floating_point():
                known.requires_grad |= any(value(each).requires_grad for each in use.all_input_nodes)
            return dtensor.placed_like(like, tensor)

        return tree_map_only(Tensor, fresh, example)


def _tensors(values: list[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


def _may_write(node: fx.Node) -> bool:
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    if schema is not None:
        return bool(schema.is_mutable)
    return node.op != "output" and call_name(node) not in _READ_ONLY and not _converts(node)


@contextlib.contextmanager
def on_fake_tensors(shape_env: Any) -> Iterator[None]:
    """A fake mode of our own. Whatever switches are turned inside it are put back."""
    with contextlib.ExitStack() as stack:
        grad = torch.is_grad_enabled()
        # A graph that ends at a graph break can leave autocast changed.
        for device in _DEVICES:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        stack.enter_context(sdpa_backends.restored())
        stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        # In inference mode, composite operators would reach the recorder whole.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True))
        stack.enter_context(enable_python_dispatcher())
        if shape_env is not None:
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        yield


def trace_graph(graph: fx.GraphModule, shard_length: int | None = None) -> list[AtenGraph]:
    """The ATen graphs of a Dynamo graph and of the bodies that it calls, such as checkpointed regions.

    `shard_length` is given if its sites are to be lengthened under `context_parallel`.
    """
    examples = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    shape_env = next((t.fake_mode.shape_env for t in map(dtensor.local, examples) if isinstance(t, FakeTensor)), None)
    aten_graphs: dict[fx.GraphModule, AtenGraph] = {}

    def visit(body: fx.GraphModule, in_loop: bool) -> AtenGraph:
        """Calls with and without gradients may share a body. Its sites must then have a backward."""
        has_one_autocast = True
        if (known := aten_graphs.get(body)) is not None:
            start = next(iter(body.graph.nodes))
            is_same = known.autocast[start] == _autocast()
            if is_same and (known.grad_enabled[start] or not torch.is_grad_enabled()):
                return known
            has_one_autocast = known.has_one_autocast and is_same
        aten_graph = AtenGraph(body, shape_env=shape_env, has_one_autocast=has_one_autocast)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            aten_graphs[body] = Tracer(aten_graph, visit, in_loop, shard_length).run()
        return aten_graphs[body]

    with on_fake_tensors(shape_env):
        visit(graph, False)
    for body in checkpointed_bodies(graph) & aten_graphs.keys():
        aten_graphs[body].is_checkpointed = True
    return list(aten_graphs.values())
