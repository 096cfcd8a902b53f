"""What inference servers do around attention."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers

import inductor_ext
from inductor_ext.runtime import registry
from tests.attention import DEVICE, assert_fused, biased, close, compiled, plain, qkv, rand, sites, without_codegen
from tests.integration.models import decoder


def padding(length, visible):
    return torch.zeros(length, device=DEVICE).masked_fill(torch.arange(length, device=DEVICE) >= visible, -torch.inf)


@pytest.mark.core
def test_inference_mode():
    with torch.inference_mode():
        args = (*qkv(2, 2, 12, 16, grad=False), torch.nn.Parameter(padding(12, 7)))
        close(compiled(biased)(*args), biased(*args))
    assert_fused()


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate_gives_eagers_tokens(cache, attention):
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE).eval()
    ids, mask = torch.randint(1, 64, (2, 6), device=DEVICE), torch.ones(2, 6, dtype=torch.long, device=DEVICE)
    mask[1, :2] = 0
    options = dict(max_new_tokens=8, do_sample=False, cache_implementation=cache, pad_token_id=0, disable_compile=True)
    want = model.generate(ids, attention_mask=mask, **options)
    model.forward = compiled(model.forward, dynamic=None, fullgraph=False)
    with without_codegen():
        assert torch.equal(model.generate(ids, attention_mask=mask, **options), want)
    assert_fused(len(sites()))
    assert len(sites()) <= 3 and sum(site.calls for site in sites()) == 8


@pytest.mark.core
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_original_operations(strict):
    model, x = decoder(1, DEVICE), rand(2, 12, 32, grad=False)
    inductor_ext.enable()
    try:
        exported = torch.export.export(model, (x,), strict=strict)
    finally:
        inductor_ext.disable()
    assert not sites() and "inductor_ext" not in str(exported.graph)
    close(exported.module()(x), model(x))


def test_a_mask_changed_in_place_between_calls():
    fn, args, mask = compiled(biased), qkv(1, 2, 300, 16, grad=False), padding(300, 20)
    for visible in (20, 290, 130):
        close(fn(*args, mask.copy_(padding(300, visible))), biased(*args, mask))
    assert_fused()


@pytest.mark.gpu  # Triton's interpreter keeps its state in globals
def test_calls_from_several_threads_and_streams():
    # In torch 2.11, overlapping fullgraph calls leave a process-wide switch set, which spoils later graph breaks.
    fn = compiled(biased, dynamic=True, fullgraph=False, check_every=7)
    work = [(*qkv(2, 4, 200 + 8 * n, 64, grad=False), padding(200 + 8 * n, 150)) for n in range(8)]
    fn(*work[0])
    torch.cuda.synchronize()

    def serve(args):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [fn(*args) for _ in range(20)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for args, results in zip(work, pool.map(serve, work)):
            close(results, [biased(*args)] * 20)
    assert_fused()


def masked_with_dropout(q, k, v, mask):
    return F.dropout((q @ k.mT / 8 + mask).softmax(-1), 0.25) @ v


def assert_replays_are_fresh(run, q, k, mask):
    """The values are the identity, so an output shows both masks."""
    dropped = []
    for visible in (256, 256, 256, 100, 200, 200):
        mask.copy_(padding(256, visible))
        out = run().detach().clone()
        weights = (q @ k.mT / 8 + mask).softmax(-1).detach()
        close(out, weights * (out != 0) / 0.75)
        dropped.append(out[..., :100] == 0)
        assert dropped[-1].float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert not any(torch.equal(a, b) for a, b in zip(dropped, dropped[1:]))
    assert_fused()


@pytest.mark.gpu
def test_reduce_overhead():
    q, k, _ = qkv(2, 2, 256, 64)
    eye, mask = torch.eye(256, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_(), padding(256, 256)
    fn = torch.compile(masked_with_dropout, backend="inductor_ext", mode="reduce-overhead")

    def run():
        out = fn(q, k, eye, mask)
        close(torch.autograd.grad(out, eye, torch.ones_like(out))[0][..., 0], out.detach().sum(-2))
        return out

    assert_replays_are_fresh(run, q, k, mask)
    assert registry.fused(sites()[0].id).forwards == 2 < sites()[0].calls
    assert sites()[0].latest["grad_query"].passed


@pytest.mark.gpu
def test_tuning_and_checks_leave_the_pool_of_the_graphs_alone():
    def pool_bytes(**options):
        torch._dynamo.reset()
        inductor_ext.reset()
        before = {each["segment_pool_id"] for each in torch.cuda.memory_snapshot()} | {(0, 0)}
        fn = torch.compile(plain, backend="inductor_ext", options={"triton.cudagraphs": True, **options})
        for step in range(6):
            torch.autograd.grad(fn(*args).sum(), args)
            if step == 3:
                inductor_ext.recheck()
        assert_fused()
        return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] not in before)

    args = qkv(2, 8, 1024, 64, dtype=torch.bfloat16)
    while_tuning = pool_bytes()
    assert len({check.step for check in sites()[0].history}) == 2
    assert while_tuning < 32 * args[0].nbytes  # the size of the tuner's flush
    # The pool's size goes by the kernels that the tuner picked. This run has those picks from the start.
    assert 0 < while_tuning <= pool_bytes(**{"inductor_ext.guard": "off"})


@pytest.mark.gpu
def test_a_users_own_cuda_graph():
    q, k, _ = qkv(2, 2, 256, 64, grad=False)
    args = q, k, torch.eye(256, device=DEVICE).repeat(2, 2, 1, 1), padding(256, 256)
    fn, graph = compiled(masked_with_dropout), torch.cuda.CUDAGraph()
    fn(*args)
    with torch.cuda.graph(graph):
        out = fn(*args)
    assert_replays_are_fresh(lambda: graph.replay() or out, q, k, args[3])
    assert any("CUDA graph" in note for note in sites()[0].notes)
