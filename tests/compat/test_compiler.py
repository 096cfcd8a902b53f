"""What `compat/` and `integration/` take for granted about the private parts of Dynamo and Inductor."""

import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from inductor_ext.compat import dynamo, inductor
from inductor_ext.compat.versions import require_torch
from inductor_ext.errors import InductorExtError
from inductor_ext.integration import ops
from inductor_ext.integration.block_stock_fusion import without_stock_fusion
from inductor_ext.integration.partition import with_faithful_backward
from tests.attention import assert_fused, close, compiled, evaluate, plain, qkv

pytestmark = pytest.mark.core


def double(x):
    return 2 * x


def test_a_backend_is_called_by_its_wrapper():
    wrappers = []

    def backend(graph, inputs):
        wrappers.append(dynamo.calling_wrapper())
        return graph

    torch.compile(double, backend=backend)(torch.ones(1))
    assert [type(each) for each in wrappers] == [torch._TorchCompileWrapper]


def test_disable_can_be_taken_off():
    assert dynamo.without_disable(torch.compiler.disable(double)) is dynamo.without_disable(double) is double


def test_the_default_backend_can_be_taken_over_and_given_back():
    seen = []
    earlier = torch.compile(double, options={"max_autotune": True})
    dynamo.take_over(lambda graph, inputs, settings, patches, name: seen.append(patches) or graph, lambda: 0)
    try:
        earlier(torch.ones(1))
        torch.compile(double)(torch.ones(1))
    finally:
        dynamo.give_back()
    assert seen == [{"max_autotune": True}, {}]
    assert torch._TorchCompileInductorWrapper.__module__ == "torch"


def test_modes_and_options_become_inductors_settings():
    assert inductor.setting("triton.cudagraphs", dynamo.inductor_patches("reduce-overhead", {})) is True
    assert [inductor.setting(name, {}) for name in ("max_autotune", "deterministic")] == [False, False]
    with pytest.raises(RuntimeError, match="no_such_option"):
        dynamo.inductor_patches(None, {"no_such_option": 1})


def test_cuda_graphs_can_be_reset():
    import torch._inductor.cudagraph_trees  # noqa: F401

    dynamo.reset_cuda_graphs()


@pytest.mark.parametrize("forced", [False, True])
def test_a_function_that_is_warm_can_be_made_to_warm_up_again(forced):
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    manager = mock.MagicMock(in_recording=True, in_warmup=False, warmed_up_functions={0}, current_node=None)
    manager.skip_cudagraph = manager.non_cudagraph_managed_mutation_hint = {manager._get_node_id(): {0: False}}
    manager.exceed_rerecord_limit.return_value = False
    with torch._inductor.config.patch({"triton.force_cudagraphs_warmup": forced}):
        CUDAGraphTreeManager._run(manager, [], 0)
    assert (manager.run_eager.called, manager.record_function.called) == (forced, not forced)


def test_dynamo_traces_again_after_a_restart():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        if len(graphs) == 1:
            raise torch._dynamo.exc.TensorifyScalarRestartAnalysis
        return graph

    torch.compile(double, backend=backend)(torch.ones(1))
    assert len(graphs) == 2 and issubclass(torch._dynamo.exc.TensorifyScalarRestartAnalysis, dynamo.ABANDONS_GRAPH)


def test_a_backend_can_be_registered_twice():
    for _ in range(2):
        dynamo.register_backend(lambda graph, inputs: graph, "inductor_ext_contract")
    assert torch.compile(double, backend="inductor_ext_contract")(torch.ones(1)) == 2


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductor_runs_our_passes_and_partitioner():
    seen = []

    class Watching(torch._inductor.custom_graph_pass.CustomPartitionerFn):
        def __call__(self, graph, inputs, **options):
            seen.extend(node.target for node in graph.graph.nodes)
            return torch._functorch.partitioners.min_cut_rematerialization_partition(graph, inputs, **options)

        def uuid(self):
            return None

    def backend(graph, inputs):
        patches = {"custom_partitioner_fn": Watching(), "joint_custom_post_pass": lambda graph: seen.append("pass")}
        return inductor.compile_graph(graph, inputs, with_faithful_backward(without_stock_fusion(patches, {})), None)

    x = torch.zeros(0, requires_grad=True)  # with no elements there is no kernel to build
    torch.compile(lambda x: x.exp(), backend=backend)(x)
    assert seen[0] == "pass" and torch.ops.aten.exp.default in seen and ops.barrier not in seen


def test_generated_code_calls_the_operators_directly():
    args = qkv(1, 8, 16)
    got, modules = run_and_get_code(evaluate, compiled(plain), args)
    close(got, evaluate(plain, args))
    assert_fused()
    calls = [re.findall(r"(\w+)\.default\.direct\(site_\w+,", module) for module in modules]
    assert calls == [["attention_forward"], ["attention_backward"]]


@pytest.mark.parametrize(
    ("version", "enough"),
    [
        ("2.9.1+cu128", False),
        ("2.10.0", False),
        ("2.11.0a0+git1234", True),
        ("2.11.0.dev20260101", True),
        ("3.0", True),
    ],
)
def test_prereleases_of_the_oldest_torch_are_enough(version, enough, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    if enough:
        require_torch()
    else:
        with pytest.raises(InductorExtError, match="or later"):
            require_torch()
