"""Attention with its sequence sharded, held against one process. Each rank of ranks.py runs these."""

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    compiled,
    grid,
    plain,
    qkv,
    rand,
    saved_bytes,
    sites,
    statuses,
    without_codegen,
)
from tests.integration.dtensors import HEADS, R, agree, declines, fresh, fuses, place, replicated, sdpa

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
def through_inductor_only_shards_are_saved(mesh):
    args = qkv(1, 2, 32, 16)
    fresh()
    agree(fn := compiled(causal), causal, mesh, args, [SEQUENCE] * 3)
    assert_fused()
    shard = args[0].nbytes // 2
    assert saved_bytes(fn, *(place(each, mesh, SEQUENCE) for each in args)) < 5 * shard  # the operands and the output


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
