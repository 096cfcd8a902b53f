"""Ranks on gloo. Run by test_distributed.py as: ranks.py CASE RANKS FOLDER"""

import gc
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import inductor_ext
from inductor_ext.entry import register
from inductor_ext.runtime import registry
from inductor_ext.runtime.launcher import Launcher
from tests.attention import DEVICE, assert_agrees, close, compiled, grid, rand, sites, statuses
from tests.integration import dtensors, rings, sequences, sharded_scores  # noqa: F401  (they add to `sequences.CASES`)
from tests.integration.models import decoder, gradients

LENGTH = 4096


def expect(model, fn, batches, own, expected):
    reference = decoder(device=DEVICE)
    want = [grad / len(batches) for grad in gradients(reference, reference, *batches)]
    for _ in range(2):
        got = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in gradients(model, fn, own)]
        close(got, want)
    found = [(site.status, site.reason) for site in inductor_ext.report().sites]
    assert [status for status, _ in found] == expected, found


def ddp(rank, batches):
    """Tiny buckets make DDP cut the graph. Rank 1 goes through `enable()` and rejects its sites, yet stays in step."""
    if rank == 1:
        inductor_ext.enable()
        inductor_ext.config.guard, inductor_ext.config.atol, inductor_ext.config.rtol = "parity", 1e-30, 0.0
    graphs = []
    inductor_ext.backend.observers.append(graphs.append)
    model = decoder(device=DEVICE)
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    fn = torch.compile(
        DistributedDataParallel(model, bucket_cap_mb=0.004), backend="inductor" if rank else "inductor_ext"
    )
    expect(model, fn, batches, batches[rank], ["rejected" if rank else "fused"] * 2)
    assert len(graphs) == 2
    inductor_ext.recheck()  # only rank 0 has anything left to check
    expect(model, fn, batches, batches[rank], ["rejected" if rank else "fused"] * 2)
    assert rank or inductor_ext.report().sites[0].latest["output"].step == 3


def ddp_in_mid_run(rank, batches, mode=None):
    """Rank 1 alone checks, and then alone rejects. Under CUDA graphs, it alone leaves its graph for those steps."""
    model, reference = (decoder(device=DEVICE) for _ in range(2))
    inductor_ext.config.on_reject = "ignore"
    fn = torch.compile(DistributedDataParallel(model), backend="inductor_ext", mode=mode)
    want = [grad / len(batches) for grad in gradients(reference, reference, *batches)]
    forward = Launcher.forward

    def faulty(*args, **kwargs):
        results, *rest = forward(*args, **kwargs)
        results[0].add_(1)
        return results, *rest

    def step(rechecks=False):
        if rechecks:
            inductor_ext.recheck()
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        (out := fn(batches[rank])).square().mean().backward()
        grads = [parameter.grad.clone() for parameter in model.parameters()]
        close(grads, want)
        return out.detach().clone(), grads

    def checked_steps():
        return {check.step for site in sites() for check in site.history}

    before = [step() for _ in range(4)][-1]
    torch.testing.assert_close(step(rechecks=rank == 1), before, atol=0, rtol=0)
    assert statuses() == ["fused"] * 2 and checked_steps() == ({1, 5} if rank else {1})
    with mock.patch.object(Launcher, "forward", faulty if rank else forward):
        outputs = [step(rechecks=rank == 1)[0] for _ in range(3)]
    assert statuses() == ["rejected" if rank else "fused"] * 2
    if rank == 0:
        assert checked_steps() == {1} and all(torch.equal(out, before[0]) for out in outputs)
        in_python = {registry.fused(site.id).forwards for site in sites()}
        assert in_python == {2 if mode else 8}  # a warm-up and a capture, or every step


def ddp_under_cuda_graphs(rank, batches):
    ddp_in_mid_run(rank, batches, mode="reduce-overhead")


def fsdp(rank, batches):
    model, mesh = decoder(), init_device_mesh("cpu", (2,))
    for block in model:
        block.compile(backend="inductor_ext")
        fully_shard(block, mesh=mesh)
    expect(model, fully_shard(model, mesh=mesh), batches, batches[rank], ["fused"] * 2)


def tensor_parallel(rank, batches):
    model, mesh = decoder(), init_device_mesh("cpu", (2,))
    for block in model:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value")}
        parallelize_module(block, mesh, {**plan, "out": RowwiseParallel()})
    expect(model, torch.compile(model, backend="inductor_ext"), batches[:1], batches[0], ["fused"] * 2)
    assert inductor_ext.report().sites[0].operands["query"] == "float32[2, 12, 16]"  # one of the two heads


def on_dtensors(rank, batches):
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    for case in (dtensors.CASES if size == 2 else []) + sequences.CASES[size]:
        torch.manual_seed(0)
        case(mesh)


def at_a_real_size(rank, batches):
    """Under `context_parallel`, through Inductor. The guard checks the first step, and the second merges."""

    def attend(q, k, v):
        i, j = grid(q.shape[2])
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(j > i, -torch.inf).softmax(-1) @ v

    def results(fn, q, k, v, grad):
        operands = [each.detach().requires_grad_() for each in (q, k, v)]
        return [(out := fn(*operands)).detach(), *torch.autograd.grad(out, operands, grad)]

    torch.manual_seed(0)
    mesh, fn = DeviceMesh.from_group(dist.group.WORLD, DEVICE), compiled(attend)
    tensors = [rand(1, heads, LENGTH, 128, dtype=torch.bfloat16, grad=False) for heads in (8, 4, 4, 8)]
    eager, exact = results(attend, *tensors), results(attend, *(each.double() for each in tensors))
    with context_parallel(mesh, buffers=[*tensors, *eager, *exact], buffer_seq_dims=[2] * 12):
        for _ in range(2):
            with sequences.Traffic() as traffic:
                assert_agrees(results(fn, *tensors), eager, exact)
    sequences.assert_merged()
    assert traffic.shards and not traffic.gathered


def run(rank, case, size, folder):
    gc.set_threshold(50_000)  # as in conftest.py
    register()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    shape = (2, 2, 512 if DEVICE == "cuda" else 12, 32)
    globals()[case](rank, torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE).unbind())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._inductor.compile_fx  # noqa: F401  (the ranks are forked, so that they share the imports)

    case, size, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    method = "spawn" if DEVICE == "cuda" else "fork"
    torch.multiprocessing.start_processes(run, (case, size, folder), nprocs=size, start_method=method)
