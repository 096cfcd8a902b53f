"""Attention with its sequence sharded, held against one process. Each rank of ranks.py runs these."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.distributed.tensor.experimental._context_parallel import _attention as cp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.distributed import gather_sequence
from inductor_ext.patterns.trace.dtensor import local
from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    close,
    compiled,
    grid,
    plain,
    qkv,
    rand,
    sites,
    statuses,
    without_codegen,
)
from tests.integration.dtensors import BATCH, HEADS, R, agree, declines, fresh, fuses, place, replicated, sdpa
from tests.integration.models import gradients

SEQUENCE = Shard(2)
CASES = {2: [], 4: []}


def case(*sizes):
    def register(function):
        for size in sizes:
            CASES[size].append(function)
        return function

    return register


def causal(q, k, v):
    i, j = grid(q.shape[-2])
    return (q @ k.mT / 4).masked_fill(replicated(j > i, q), -torch.inf).softmax(-1) @ v


def dropping(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v


class Traffic(TorchDispatchMode):
    """Each collective, with the bytes that this rank hands it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if op.namespace == "_c10d_functional" and "wait" not in op.__name__:
            self.calls.append((op.__name__.split("_")[1], args[0].nbytes))
        return op(*args, **kwargs or {})

    @classmethod
    def ignore_compile_internals(cls):
        return True


@case(2)
def a_causal_mask_skips_later_shards(mesh):
    fuses(causal, mesh, qkv(1, 1, 256, 16), [SEQUENCE] * 3)
    (site,) = sites()
    assert site.operands == {"query": "float32[128, 16]", "key": "float32[256, 16]", "value": "float32[256, 16]"}
    assert site.tiles["empty"] == 1 - mesh.get_rank()


@case(2)
def grouped_keys_and_documents_are_gathered_small(mesh):
    def fn(q, k, v, documents, slopes):
        k, v = (each[:, :, None].expand(2, 2, 2, 16, 16).reshape(2, 4, 16, 16) for each in (k, v))
        i, j = grid(16)
        scores = torch.einsum("bhid,bhjd->bhij", q, k).tanh() + slopes * replicated(j - i, q)
        apart = ~(documents[:, None, :, None] == documents[:, None, None])
        return torch.einsum("bhij,bhjd->bhid", scores.masked_fill(apart, -1e9).softmax(-1), v)

    documents = torch.randint(3, (2, 16), device=DEVICE).sort().values
    args = [rand(2, 4, 16, 16), rand(2, 2, 16, 16), rand(2, 2, 16, 16), documents, rand(4, 1, 1, std=0.1, grad=False)]
    placements = [SEQUENCE] * 3 + [Shard(1), R]
    fuses(fn, mesh, args, placements)
    shards = list(map(place, args, [mesh] * 5, placements))
    with without_codegen(), Traffic() as traffic:
        compiled(fn)(*shards)
    assert {size for _, size in traffic.calls} == {args[1].nbytes // 2, documents.nbytes // 2}, traffic.calls
    operands = sites()[0].operands
    assert operands["key"] == "float32[2, 2, 1, 16, 16]", operands
    assert not any(each.endswith("8, 16]") for name, each in operands.items() if name != "query"), operands


@case(2)
def biases_in_every_placement(mesh):
    def fn(q, k, v, rows, columns, padding):
        scores = q @ k.mT / 4 + rows
        scores += columns
        return scores.masked_fill(padding, torch.finfo(torch.float32).min).softmax(-1) @ v

    padding = torch.arange(12, device=DEVICE) >= torch.tensor([0, 5], device=DEVICE).view(2, 1, 1, 1)
    args = [*qkv(2, 2, 12, 16), rand(12, 12), rand(2, 1, 12), padding]
    fuses(fn, mesh, args, [SEQUENCE] * 3 + [Shard(0), Shard(2), Shard(3)])


@case(2)
def the_result_is_placed_as_in_eager(mesh):
    """DTensor's own choice depends on the shapes."""
    seen = set()
    for fn, batch, heads, queries, keys in [(plain, 1, 1, 4, 64), (plain, 1, 1, 8, 8), (sdpa, 2, 2, 64, 64)]:
        args = [rand(batch, heads, queries, 16), rand(batch, heads, keys, 16), rand(batch, heads, keys, 16)]
        shards = [place(each, mesh, SEQUENCE) for each in args]
        fresh()
        with without_codegen():
            agree(ours := compiled(fn), fn, mesh, args, [SEQUENCE] * 3)
            assert ours(*shards).placements == fn(*shards).placements
        assert_fused()
        seen |= {fn(*shards).placements}
    assert len(seen) > 1


@case(2)
def sdpa_with_a_mask_and_grouped_heads(mesh):
    def fn(q, k, v, bias):
        return sdpa(q, k, v, bias, enable_gqa=True)

    args = [rand(1, 3, 12, 16), rand(1, 1, 12, 16), rand(1, 1, 12, 16), rand(12, 12)]
    fuses(fn, mesh, args, [SEQUENCE] * 3 + [Shard(1)])


@case(4)
def dropout_is_that_of_one_process(mesh):
    args = qkv(1, 2, 16, 16)

    def seeded(fn):
        return lambda *args: (torch.manual_seed(1), fn(*args))[1]

    fresh()
    with without_codegen():
        agree(seeded(compiled(dropping)), seeded(compiled(dropping)), mesh, args, [SEQUENCE] * 3)
    assert_fused(2)


@case(2)
def one_rank_checks_and_rejects(mesh):
    flags = {"guard": "parity", "atol": 1e-30, "rtol": 0.0, "on_reject": "ignore"}
    fresh()
    with without_codegen():
        fn = compiled(causal, **flags if mesh.get_rank() else {"guard": "off"})
        for _ in range(2):
            agree(fn, causal, mesh, qkv(1, 2, 12, 16), [SEQUENCE] * 3)
    assert statuses() == ["rejected" if mesh.get_rank() else "fused"]


@case(2)
def two_sites_in_a_checkpoint_with_a_plain_mask(mesh):
    def layer(q, k, v):
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v

    def fn(q, k, v):
        return checkpoint(lambda q, k, v: layer(layer(q, k, v), k, v), q, k, v, use_reentrant=False)

    with implicit_replication():
        fuses(fn, mesh, qkv(1, 1, 12, 16), [SEQUENCE] * 3, count=2)


@case(4)
def two_dimensional_meshes(mesh):
    square = init_device_mesh(DEVICE, (2, 2))
    for placed in [(HEADS, SEQUENCE), (SEQUENCE, SEQUENCE)]:
        fuses(biased, square, [*qkv(1, 2, 16, 16), rand(16, 16)], [placed] * 3 + [(R, R)])


@case(2)
def what_cannot_be_gathered_is_declined(mesh):
    def fn(q, k, v):
        return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)

    declines(fn, mesh, qkv(1, 12, 16), [R, Shard(1), Shard(1)], "exchange")
    declines(fn, mesh, qkv(1, 13, 16), [Shard(1)] * 3, "DTensor")


def on_a_card(mesh, attend):
    """Gives the CPU's flash kernel a rule for DTensors, as the kernels of a card have. `attend` runs it on shards."""

    def handler(op, args, kwargs):
        options = dict(zip(("dropout_p", "is_causal"), args[3:])) | kwargs
        placed, results = attend(op, args[:3], options)
        return tuple(DTensor.from_local(each, mesh, [placed]) for each in results)

    return {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: handler}


@contextlib.contextmanager
def in_a_ring(mesh, buffers, dims, balanced=True):
    """`context_parallel`, with torch's own ring around the CPU's kernel."""

    def ring(op, operands, options):
        return SEQUENCE, cp._templated_ring_attention(mesh.get_group(), 2, op, *map(local, operands), **options)

    with (
        mock.patch.dict(cp.custom_ops, on_a_card(mesh, ring)),
        mock.patch.object(cp._cp_options, "enable_load_balance", balanced),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=dims),
    ):
        yield


def agrees_in_a_ring(compiled_fn, fn, mesh, balanced=True):
    """The functions take the queries, keys, values and positions."""
    args = [*qkv(1, 2, 16, 16), torch.arange(16)]
    out, grad = fn(*args), rand(1, 2, 16, 16, grad=False)
    want = [each.detach().clone() for each in (out, *torch.autograd.grad(out, args[:3], grad))]
    args = [each.detach().clone() for each in args]
    with in_a_ring(mesh, [*args, grad, *want], [2, 2, 2, 0] + [2] * 5, balanced), without_codegen():
        shards = [each.clone().requires_grad_(each.is_floating_point()) for each in args]
        out = compiled_fn(*shards)
        close([out, *torch.autograd.grad(out, shards[:3], grad)], want)


def causal_sdpa(q, k, v, positions):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@case(2)
def sdpa_that_dtensor_moves_to_the_heads(mesh):
    def by_head(op, operands, options):
        return HEADS, op(*(each.redistribute(mesh, [HEADS]).to_local() for each in operands), **options)

    def fn(q, k, v):
        return causal_sdpa(q, k, v, None)

    with mock.patch.dict(DTensor._op_dispatcher._custom_op_handlers, on_a_card(mesh, by_head)):
        fuses(fn, mesh, qkv(2, 4, 12, 16), [SEQUENCE] * 3)
    assert sites()[0].operands["query"] == "float32[2, 2, 12, 16]"


@case(2)
def sdpa_under_context_parallel(mesh):
    """Only the first rank has a guard, which must not run the ring."""
    for balanced in (True, False):
        fresh()
        agrees_in_a_ring(
            compiled(causal_sdpa, guard="off" if mesh.get_rank() else "parity"), causal_sdpa, mesh, balanced
        )
        assert_fused()


@case(2)
def local_attention_under_context_parallel_stays_as_in_eager(mesh):
    """Its SDPA is the one that was imported before the context began."""

    def fn(q, k, v):
        return plain(q, k, v) + torch._C._nn.scaled_dot_product_attention(q, k, v, is_causal=True)

    args, layer = list(qkv(1, 2, 16, 16, grad=False)), torch.nn.MultiheadAttention(16, 2)
    fresh()
    with in_a_ring(mesh, args, [2] * 3), without_codegen():
        with pytest.warns(inductor_ext.InductorExtWarning, match="attention.py.* only this rank's keys"):
            close(compiled(fn, guard="off" if mesh.get_rank() else "parity")(*args), fn(*args))
        assert_fused(2)
    fresh()
    with in_a_ring(mesh, args, [2] * 3, balanced=False), torch.no_grad(), without_codegen():
        x = args[0][0].transpose(0, 1)
        close(compiled(layer)(x, x, x, need_weights=False)[0], layer(x, x, x, need_weights=False)[0])
    assert [(site.status, "ring" in site.reason) for site in sites()] == [("declined", True)]


@case(2)
def gathered_by_hand_with_statistics(mesh):
    def by_hand(q, k, v, positions, mesh=None):
        k, v = gather_sequence(k, mesh, -2), gather_sequence(v, mesh, 2)
        back = positions[:, None] - gather_sequence(positions, mesh, 0)
        scores = (q @ k.mT / 4 - back / 8).masked_fill((back < 0) | (back > 9), -torch.inf)
        return scores.softmax(-1) @ v * scores.logsumexp(-1, keepdim=True)

    fresh()
    with warnings.catch_warnings():
        warnings.simplefilter("error", inductor_ext.InductorExtWarning)
        agrees_in_a_ring(partial(compiled(by_hand), mesh=mesh), by_hand, mesh)
    assert_fused()
    agrees_in_a_ring(partial(by_hand, mesh=mesh), by_hand, mesh)
    with pytest.raises(TypeError, match="plain tensors"):
        gather_sequence(place(rand(4, 4), mesh, BATCH), mesh, 0)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = torch.nn.Linear(32, 96)

    def forward(self, x):
        return causal_sdpa(*self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4), None)


@case(4)
def fsdp_under_context_parallel(mesh):
    reference, model, x = Layer(), Layer(), rand(2, 16, 32, grad=False)
    want = gradients(reference, reference, x)
    fresh()
    model.compile(backend="inductor_ext")
    fully_shard(model, mesh=mesh)
    with in_a_ring(mesh, [x], [1]), without_codegen():
        close([grad.full_tensor() for grad in gradients(model, model, x)], want)
    assert_fused()
    with pytest.raises(ValueError, match="1 dimension"):
        gather_sequence(x, init_device_mesh(DEVICE, (2, 2)), 1)
