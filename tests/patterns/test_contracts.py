"""What `patterns/trace/` assumes of torch's private parts. A failure here names what a new release has changed."""

import inspect
import re
from pathlib import Path

import pytest
import sympy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from inductor_ext import patterns
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.trace import (
    decompositions,
    dtensor,
    private,
    provenance,
    recorder,
    symints,
    tracer,
)
from inductor_ext.patterns.trace.graph import value
from inductor_ext.patterns.trace.library import sdpa_backends

pytestmark = pytest.mark.core
aten = torch.ops.aten


def in_backend(fn, *args, look=lambda graph: graph, dynamic=False):
    """What `look` makes of the Dynamo graph of `fn`, while it is being compiled."""
    seen = []

    def backend(graph, inputs):
        seen.append(look(graph))
        return graph

    torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    return seen[0]


def call_names(graph):
    return [provenance.call_name(node) for node in graph.graph.nodes]


def test_the_aten_operators_with_private_names_exist():
    sources = "".join(file.read_text() for file in Path(patterns.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"\baten\.(_\w+)", sources))
    assert {"_softmax", "_to_copy"} <= names
    assert [name for name in names if not hasattr(aten, name)] == []


def test_a_pattern_is_called_with_each_node_of_its_targets():
    graph, seen = fx.Graph(), []
    x = graph.placeholder("x")
    nodes = [graph.call_function(op, (x,)) for op in (aten.exp.default, aten.neg.default, aten.exp.default)]
    graph.output(nodes)
    matcher = private.PatternMatcherPass()
    private.register_pattern(matcher, [aten.exp.default], seen.append)
    matcher.apply(fx.GraphModule(torch.nn.Module(), graph))
    assert set(seen) == {nodes[0], nodes[2]} and len(graph.nodes) == 5


def test_sdpa_saves_its_mask_under_a_known_name():
    q, mask = torch.randn(1, 2, 16, 16, requires_grad=True), torch.randn(1, 2, 16, 16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        (saved,) = private.saved_sdpa_masks(F.scaled_dot_product_attention(q, q, q, mask))
    assert recorder.storage_id(saved) == recorder.storage_id(mask)
    with sdpa_kernel(SDPBackend.MATH):
        assert private.saved_sdpa_masks(F.scaled_dot_product_attention(q, q, q, mask)) == []


def test_sdpa_backends_are_read_and_restored():
    before = sdpa_backends.allowed()
    with sdpa_backends.restored():
        math_first = sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True)
        math_first.__enter__()
        assert sdpa_backends.allowed() == ("MATH",)
    assert sdpa_backends.allowed() == before and len(before) > 1


def test_dynamo_spells_changes_of_state_as_the_tracer_expects():
    def fn(x):
        with torch.no_grad():
            x = x + 1
        with torch.autocast("cpu"):
            x = x + 1
        with sdpa_kernel(SDPBackend.MATH):
            x = x + 1
        with torch.inference_mode():
            return x + 1

    graph = in_backend(fn, torch.ones(2))
    assert private.set_grad_enabled in [node.target for node in graph.graph.nodes]
    assert set(call_names(graph)) - {"", "add"} <= tracer._STATE_CHANGES.keys()


def test_dynamo_brackets_a_transform():
    names = call_names(in_backend(lambda x: torch.vmap(torch.sin)(x), torch.ones(2, 2)))
    assert [sum(name.endswith(ends) for name in names) for ends in (tracer._ENTERS, tracer._EXITS)] == [1, 1]


def test_dynamo_marks_buffers_examples_and_checkpoints():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.ones(3))

        def forward(self, x):
            return checkpoint(torch.sin, x, use_reentrant=False) + self.table

    def look(graph):
        inputs = graph.graph.find_nodes(op="placeholder")
        marks = {node.meta["example_value"].dim(): provenance.is_buffer(node) for node in inputs}
        return marks, len(provenance.checkpointed_bodies(graph))

    assert in_backend(Model(), torch.ones(2, 3, requires_grad=True), look=look) == ({2: False, 1: True}, 1)


def test_a_graph_is_traced_on_fake_tensors_below_autocast():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.mT).add_(torch.tensor(2.0))

    (traced,) = in_backend(fn, torch.ones(2, 3, 4), look=tracer.trace_graph)
    nodes = {node.target: node for node in traced.module.graph.nodes}
    assert value(nodes[aten.bmm.default]).dtype == torch.bfloat16 and aten._to_copy.default in nodes
    assert value(nodes[aten.add.Tensor].args[1]).constant == 2.0


def test_dispatch_modes_see_operators_and_can_be_left():
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(2)
    with enable_python_dispatcher(), Mode():
        x.neg()
        with torch.utils._python_dispatch._disable_current_modes():
            x.exp()
    assert seen == [aten.neg.default]


def test_plain_tensors_are_told_from_wrapped_ones():
    with FakeTensorMode():
        x, inside = torch.ones(2, 2), []
        torch.vmap(lambda row: inside.append(tracer.is_plain(row)) or row)(x)
    assert type(x) is FakeTensor and tracer.is_plain(x) and inside == [False]


def test_storages_versions_and_schemas():
    x = torch.ones(4)
    assert recorder.storage_id(x) == recorder.storage_id(x[1:]) != recorder.storage_id(torch.ones(4))
    assert (x._version, x.add_(1)._version) == (0, 1)
    assert recorder._pure_twin(aten.add_.Tensor) is aten.add.Tensor
    assert aten.add_.Tensor._schema.arguments[0].alias_info.is_write
    assert isinstance(aten.add.Tensor, torch._ops.OperatorBase) and isinstance(aten.add, torch._ops.OpOverloadPacket)


def test_pytrees():
    tree = ([1, "a"], {"b": 2})
    assert tree_leaves(tree) == [1, "a", 2] and tree_map(str, tree) == (["1", "a"], {"b": "2"})
    assert tree_map_only(int, float, tree) == ([1.0, "a"], {"b": 2.0})


def first_tensor(graph):
    examples = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
    return next(each for each in examples if isinstance(each, torch.Tensor))


def test_symbolic_sizes_are_read_without_guards():
    def look(graph):
        size = first_tensor(graph).shape[0]
        symbol, guards = symints.expression_of(size), len(size.node.shape_env.guards)
        sizes = [symints.size_of(each) for each in (size // 4, size % 5, torch.sym_max(size, 7), 2 * size)]
        assert sizes == [FloorDiv(symbol, 4), Mod(symbol, 5), sympy.Max(symbol, 7), 2 * symbol]
        assert symints.typical(size) == 12 and symints.surely(size >= 0) and not symints.surely(size == 12)
        return len(size.node.shape_env.guards) - guards

    assert in_backend(torch.sin, torch.ones(12), look=look, dynamic=True) == 0


def test_guards_give_the_sizes_that_are_zero():
    fn, look = lambda x: x + 1 if x.shape[0] % 4 == 0 else x - 1, lambda graph: symints.guarded_zeros()
    zeros = in_backend(fn, torch.ones(12), look=look, dynamic=True)
    assert any(zero.has(FloorDiv) for zero in zeros)


def test_a_size_is_fixed_unless_it_is_marked_dynamic():
    def look(graph):
        marked, free = first_tensor(graph).shape
        with pytest.raises(Decline, match="must stay dynamic"):
            symints.fixed(marked, "length")
        return symints.fixed(free, "head size"), symints.size_of(free)

    x = torch.ones(5, 12)
    torch._dynamo.mark_dynamic(x, 0)
    assert in_backend(torch.sin, x, look=look, dynamic=True) == (12, 12)


def test_sizes_that_the_data_decides():
    shape_env = ShapeEnv()
    with FakeTensorMode(shape_env=shape_env), shape_env.ignore_fresh_unbacked_symbols():
        x = torch.ones(4)
        assert symints.is_data_dependent([x.nonzero()]) and not symints.is_data_dependent([x])
    assert not shape_env.pending_fresh_unbacked_symbols


def test_tensor_indices_work_under_vmap():
    table, at = torch.arange(6).view(3, 2), torch.tensor([2, 0])
    with decompositions._Lookups():
        assert torch.vmap(lambda i: table[i, 1])(at).tolist() == [5, 1]


def test_the_order_of_a_block_masks_parts():
    mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 64, 64, "cpu", BLOCK_SIZE=(16, 32))
    parts = mask.as_tuple()
    lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    assert all(ours is theirs for ours, theirs in zip(parts[2:6], lists, strict=True))
    assert parts[-3:] == (16, 32, mask.mask_mod)


def test_the_arguments_of_the_native_attention_kernels():
    def names(op):
        return " ".join(argument.name for argument in op.default._schema.arguments)

    weights = "embed_dim num_head{} qkv_weight qkv_bias proj_weight proj_bias"
    assert names(aten._native_multi_head_attention) == (
        f"query key value {weights.format('')} mask need_weights average_attn_weights mask_type"
    )
    assert names(aten._transformer_encoder_layer_fwd) == (
        f"src {weights.format('s')} use_gelu norm_first eps norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 "
        "ffn_weight_1 ffn_bias_1 ffn_weight_2 ffn_bias_2 mask mask_type"
    )


def test_multi_head_attention_finds_its_calls_among_its_globals():
    function = F.multi_head_attention_forward
    assert {"dropout", "scaled_dot_product_attention"} <= set(function.__code__.co_names) & function.__globals__.keys()
    assert inspect.unwrap(function) is function and not function.__closure__ and not function.__kwdefaults__


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_dtensors_shard_and_spec():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh, whole = DeviceMesh("cpu", [0, 1]), torch.arange(24.0).view(4, 2, 3)
        replica, sharded = (
            DTensor.from_local(whole, mesh, [Replicate()]),
            DTensor.from_local(whole[2:], mesh, [Shard(0)]),
        )
        assert torch.equal(dtensor.local(sharded), whole[2:])
        assert dtensor.placed_like(sharded, whole[:2]).shape == whole.shape
        assert torch.equal(dtensor.shard_of(replica, mesh, sharded.placements), whole[2:])
    finally:
        dist.destroy_process_group()
