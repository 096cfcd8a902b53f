"""Attention on DTensors, held against the same function on whole tensors. Each rank of ranks.py runs these.

Where heads are sharded the batch is mostly 1, since DTensor in torch 2.11 cannot multiply larger ones.
"""

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.attention import DEVICE, assert_fused, biased, close, compiled, plain, qkv, rand, sites, without_codegen
from tests.integration.models import decoder, gradients

R, BATCH, HEADS = Replicate(), Shard(0), Shard(1)
CASES = []


def case(function):
    CASES.append(function)
    return function


def place(tensor, mesh, placed):
    placed = placed if isinstance(placed, tuple) else (placed,)
    if placed == (Partial(),):
        shards = DTensor.from_local(tensor.detach() / mesh.size(), mesh, placed)
    else:
        shards = distribute_tensor(tensor.detach(), mesh, placed, src_data_rank=None)
    return shards.requires_grad_(tensor.requires_grad)


def replicated(tensor, like):
    return DTensor.from_local(tensor, like.device_mesh) if isinstance(like, DTensor) else tensor


def agree(compiled_fn, fn, mesh, args, placements):
    """Returns the gradients as DTensors."""

    def run(fn, args):
        outs = [each.full_tensor() if isinstance(each, DTensor) else each for each in tree_leaves(fn(*args))]
        out = torch.cat([each.flatten() for each in outs]) if len(outs) > 1 else outs[0]
        wanted = [arg for arg in args if arg.requires_grad]
        weights = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape).sin()
        return out, torch.autograd.grad(out, wanted, weights) if wanted else ()

    out, grads = run(compiled_fn, [place(arg, mesh, placed) for arg, placed in zip(args, placements, strict=True)])
    torch.testing.assert_close((out, tuple(grad.full_tensor() for grad in grads)), run(fn, args), atol=2e-5, rtol=1e-4)
    return grads


def fuses(fn, mesh, args, placements, count=1, **flags):
    fresh()
    with without_codegen():
        grads = agree(compiled(fn, **flags), fn, mesh, args, placements)
    assert_fused(count)
    return grads


def declines(fn, mesh, args, placements, reason):
    fresh()
    with without_codegen():
        agree(compiled(fn), fn, mesh, args, placements)
    (site,) = sites()
    assert site.status == "declined" and reason in site.reason and site.advice, site


def fresh():
    torch._dynamo.reset()
    inductor_ext.reset()


def sdpa(q, k, v, mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):  # DTensor has no rule for the CPU's flash kernel
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


@case
def heads_with_a_bias_for_each(mesh):
    batch = 1 if torch.__version__.startswith("2.11.") else 3
    for fn, bias in [(biased, R), (biased, BATCH), (sdpa, R)]:
        fuses(fn, mesh, [*qkv(batch, 4, 12, 16), rand(4, 12, 12)], [HEADS] * 3 + [bias])
        assert sites()[0].operands["query"].endswith("2, 12, 16]")


@case
def a_shared_bias_has_a_partial_gradient(mesh):
    for fn, shape, placed in [(biased, (1, 4, 12, 16), HEADS), (sdpa, (4, 2, 12, 16), BATCH)]:
        grads = fuses(fn, mesh, [*qkv(*shape), rand(12, 12)], [placed] * 3 + [R])
        assert [grad.placements for grad in grads] == [(placed,)] * 3 + [(Partial(),)]


@case
def one_rank_rejects(mesh):
    flags = {"guard": "parity", "atol": 1e-30, "rtol": 0.0, "on_reject": "ignore"} if mesh.get_rank() else {}
    fresh()
    with without_codegen():
        agree(compiled(biased, **flags), biased, mesh, [*qkv(1, 4, 12, 16), rand(12, 12)], [HEADS] * 3 + [R])
    assert [site.status for site in sites()] == ["rejected" if flags else "fused"]


@case
def replicated_operands(mesh):
    grads = fuses(biased, mesh, [*qkv(2, 2, 12, 16), rand(12, 12)], [R] * 4)
    assert [grad.placements for grad in grads] == [(R,)] * 4


@case
def one_key_for_all_heads(mesh):
    def fn(q, k, v):
        return torch.einsum("hij,jd->hid", torch.einsum("hid,jd->hij", q, k).softmax(-1), v)

    grads = fuses(fn, mesh, [rand(4, 12, 16), rand(12, 16), rand(12, 16)], [BATCH, R, R])
    assert [grad.placements for grad in grads[1:]] == [(Partial(),)] * 2


@case
def grouped_heads(mesh):
    def fn(q, k, v):
        return sdpa(q, k, v, enable_gqa=True)

    fuses(fn, mesh, [rand(1, 8, 12, 16), rand(1, 4, 12, 16), rand(1, 4, 12, 16)], [HEADS] * 3)


@case
def a_mask_and_a_bias_from_the_index_of_the_head(mesh):
    def fn(q, k, v):
        head, i = torch.arange(4, device=q.device)[:, None, None], torch.arange(12, device=q.device)
        back = i[:, None] - i
        scores = q @ k.mT + replicated(back * -0.25 * (head + 1), q)
        return scores.masked_fill(replicated((back < 0) | (back > 2 * head), q), -torch.inf).softmax(-1) @ v

    fuses(fn, mesh, qkv(1, 4, 12, 16), [HEADS] * 3)
    assert all(operand.count("12") < 2 for operand in sites()[0].operands.values())  # nothing is built in full


@case
def only_the_queries_are_sharded_over_the_sequence(mesh):
    fuses(biased, mesh, [*qkv(1, 2, 12, 16), rand(12, 12)], [Shard(2), R, R, R])


@case
def two_sites_in_a_checkpoint_and_inference(mesh):
    def fn(q, k, v):
        return checkpoint(lambda q, k, v: plain(plain(q, k, v), k, v), q, k, v, use_reentrant=False)

    fuses(fn, mesh, qkv(2, 2, 12, 16), [BATCH] * 3, count=2)
    with torch.no_grad():
        fuses(plain, mesh, qkv(1, 2, 12, 16, grad=False), [HEADS] * 3)


@case
def dynamic_lengths(mesh):
    fresh()
    fn = compiled(plain, dynamic=None)
    with without_codegen():
        for length in (12, 20, 28):
            agree(fn, plain, mesh, qkv(4, 2, length, 16), [BATCH] * 3)
    assert_fused(2)


@case
def two_dimensional_meshes(mesh):
    for shape in [(2, 1), (1, 2)] if mesh.size() == 2 else [(2, mesh.size() // 2)]:
        grid = init_device_mesh(DEVICE, shape)
        fuses(biased, grid, [*qkv(1, 4, 12, 16), rand(12, 12)], [(R, HEADS)] * 3 + [(R, R)])
        fuses(biased, grid, [*qkv(4, 12, 16), rand(4, 1, 12)], [(BATCH, BATCH)] * 3 + [(BATCH, R)])


@case
def dropout_differs_between_shards(mesh):
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v

    # With equal scores and the identity as values, the output is the mask.
    zeros, identity = torch.zeros(1, 4, 16, 16, device=DEVICE), torch.eye(16, device=DEVICE).repeat(1, 4, 1, 1)
    q, k, v = (place(each, mesh, HEADS) for each in (zeros, zeros, identity.requires_grad_()))
    fresh()
    with without_codegen():
        out = compiled(fn)(q, k, v)
        (grad,) = torch.autograd.grad(out, v, v.detach())
        assert_fused()
        kept = out.full_tensor()[0] * 8
        torch.testing.assert_close(grad.full_tensor()[0] * 8, kept.mT)
        assert set(kept.unique().tolist()) == {0, 1} and 0.4 < kept.mean() < 0.6
        assert 0.4 < (kept[:2] == kept[2:]).float().mean() < 0.6
        for values in (R, Shard(3)):
            fresh()
            compiled(fn)(place(zeros, mesh, R), place(zeros, mesh, R), place(identity, mesh, values))
            assert [(site.status, "replicas" in site.reason) for site in sites()] == [("declined", True)]


@case
def other_placements_are_declined(mesh):
    for fn in (plain, sdpa):
        for placed in ([Shard(3), Shard(3), R], [Partial(), R, R]):
            declines(fn, mesh, qkv(1, 2, 12, 16), placed, "DTensor")
    declines(plain, mesh, qkv(1, 4, 12, 16), [R, R, HEADS], "replicated DTensor")


@case
def uneven_shards_are_declined(mesh):
    def fn(q, k, v):
        return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)

    declines(fn, mesh, qkv(3, 12, 16), [BATCH] * 3, "unevenly")


@case
def a_model(mesh):
    """One head for each rank, and DTensors from the first projection to the last."""
    reference, model, x = decoder(1, DEVICE), decoder(1, DEVICE), rand(1, 12, 32, grad=False)
    plan = {name: ColwiseParallel(use_local_output=False) for name in ("query", "key", "value")}
    parallelize_module(model[0], mesh, {**plan, "out": RowwiseParallel()})
    fresh()
    with without_codegen():
        got = [grad.full_tensor() for grad in gradients(model, compiled(model), x)]
    close(got, gradients(reference, reference, x))
    assert_fused()
