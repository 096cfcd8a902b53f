"""Attention with its sequence sharded, held against one process. Each rank of ranks.py runs these."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.compat import collectives
from inductor_ext.distributed import gather_sequence
from inductor_ext.patterns.trace.dtensor import local
from inductor_ext.runtime.ring.merge import Merged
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


def keys_of_sites():
    return [site.formula.get("keys", "") for site in sites()]


def assert_merged(count=1):
    assert_fused(count)
    assert all(each.startswith("merged from the shards") for each in keys_of_sites()), keys_of_sites()


def merges(fn, mesh, args, placements, count=1):
    """Without the guard, since a call that it checks gathers."""
    with Traffic() as traffic:
        fuses(fn, mesh, args, placements, count, guard="off")
    assert_merged(count)
    assert traffic.shards
    return traffic


class Traffic(contextlib.ExitStack):
    """The bytes of what this rank has gathered and received, and the most of the latter that it held at once."""

    def __enter__(self):
        self.gathered, self.shards, self.held, self.most_held = [], [], {}, 0
        gather, start_sending = collectives.gather, collectives.start_sending

        def gathering(shard, *args, **kwargs):
            if type(shard) is torch.Tensor and shard.is_floating_point():
                self.gathered.append(shard.nbytes)
            return gather(shard, *args, **kwargs)

        def sending(tensor, target, source, *args):
            arriving = start_sending(tensor, target, source, *args)
            if source is not None:
                gc.collect(0)  # Triton's interpreter leaves its arguments in cycles
                self.shards.append((source, arriving.nbytes))
                self.held[StorageWeakRef(arriving.untyped_storage())] = arriving.nbytes
                self.most_held = max(self.most_held, sum(n for each, n in self.held.items() if not each.expired()))
            return arriving

        gc.disable()
        self.callback(gc.enable)
        self.enter_context(mock.patch.multiple(collectives, gather=gathering, start_sending=sending))
        return self


@case(2)
def a_causal_mask_skips_later_shards(mesh):
    traffic = merges(causal, mesh, qkv(1, 1, 256, 16), [SEQUENCE] * 3)
    (site,) = sites()
    assert site.operands == {"query": "float32[128, 16]", "key": "float32[256, 16]", "value": "float32[256, 16]"}
    assert site.tiles["empty"] == 1 - mesh.get_rank()
    assert len(traffic.shards) == (4 if mesh.get_rank() else 2)  # keys and values twice, or their gradients once


@case(4)
def only_the_shards_in_a_window_travel(mesh):
    def fn(q, k, v, window):
        i, j = (replicated(each, q) for each in grid(16))
        return (q @ k.mT).masked_fill((j > i) | (i - j > window), -torch.inf).softmax(-1) @ v

    fresh()
    ours, args, rank = compiled(fn, guard="off"), qkv(1, 1, 16, 16), mesh.get_rank()
    size = args[1].nbytes // 4
    for window, reach in [(2, 1), (15, 3)]:
        with without_codegen(), Traffic() as traffic:
            agree(ours, fn, mesh, [*args, torch.tensor(window)], [SEQUENCE] * 3 + [R])
        earlier, later = range(max(0, rank - reach), rank), range(rank + 1, min(4, rank + reach + 1))
        assert sorted(traffic.shards) == [(each, size) for each in sorted([*earlier] * 4 + [*later] * 2)]
        assert not traffic.gathered
    assert rank < 3 or traffic.most_held == 2 * 2 * size  # the shard that it works on, and the next
    assert_merged()


def agrees_by_hand(ours, fn, mesh, args):
    """For `by_hand`. NaNs count too, and the arguments after the values are the same on all ranks."""

    def run(fn, args, part):
        args = [each.detach().requires_grad_(each.requires_grad) for each in args]
        out = fn(*args)
        return [out, *torch.autograd.grad(out, [each for each in args if each.requires_grad], part(grad))]

    def own(tensor):
        return tensor.chunk(mesh.size(), 2)[mesh.get_rank()]

    grad = rand(*args[0].shape, grad=False)
    want = run(by_hand(fn), args, lambda grad: grad)
    with without_codegen():
        got = run(ours, [*map(own, args[:3]), *args[3:]], own)
    for shared in got[4:]:
        dist.all_reduce(shared)
    want[:4] = map(own, want[:4])
    torch.testing.assert_close(got[0], want[0], atol=1e-5, rtol=1e-4, equal_nan=True)
    if all(each.isfinite().all() for each in want[1:]):
        close(got[1:], want[1:])
    else:
        assert not all(each.isfinite().all() for each in got[1:])


def by_hand(fn, mesh=None):
    """`fn` also takes the positions of the queries and of the keys, after the values."""

    def gathering(q, k, v, *others):
        k, v = gather_sequence(k, mesh, 2), gather_sequence(v, mesh, -2)
        first = 0 if mesh is None else mesh.get_local_rank() * q.shape[2]
        return fn(q, k, v, torch.arange(first, first + q.shape[2])[:, None], torch.arange(k.shape[2]), *others)

    return gathering


@case(2)
def hard_rows_merge_as_in_eager(mesh):
    def padded(q, k, v, i, j, padding, fill):
        return torch.where((j > i) | (j < padding), fill, q @ k.mT / 4).softmax(-1) @ v

    def finite(q, k, v, i, j, padding):
        return padded(q, k, v, i, j, padding, torch.finfo(torch.float32).min)

    def zeroing(q, k, v, i, j, padding):
        return sdpa(q, k, v, (j <= i) & (j >= padding))

    def infinite(q, k, v, i, j, padding):
        return padded(q, k, v, i, j, padding, -torch.inf)

    usual, spoilt = qkv(1, 1, 12, 16), qkv(1, 1, 66, 16)  # kernels may leave masked NaNs unread for 32 queries
    spoilt[2].data[0, 0, -1, 3] = torch.nan
    huge = qkv(1, 1, 12, 16, std=3000.0)
    for fn, batches in [
        (finite, [(usual, 3), (spoilt, 0), (huge, 0)]),
        (zeroing, [(usual, 3)]),
        (infinite, [(usual, 3)]),
    ]:
        fresh()
        ours = compiled(by_hand(fn, mesh), guard="off")
        for operands, padding in batches:
            agrees_by_hand(ours, fn, mesh, [*operands, torch.tensor(padding)])
        assert_merged(len({operands[0].shape for operands, _ in batches}))


@case(2)
def the_guard_checks_the_merged_result(mesh):
    def fn(q, k, v, i, j, sinks, table):
        scores = q @ k.mT / 4 + table[(i - j).abs().clamp(max=7)]
        return torch.cat([scores, sinks.expand(1, 1, q.shape[2], 1)], -1).softmax(-1)[..., :-1] @ v

    args = [*qkv(1, 1, 12, 16), rand(1, 1, 1), rand(8)]
    fresh()
    ours = compiled(by_hand(fn, mesh), on_reject="ignore")
    for _ in range(2):
        agrees_by_hand(ours, fn, mesh, args)
    assert_merged()
    inductor_ext.recheck()
    with mock.patch.object(Merged, "add"):
        agrees_by_hand(ours, fn, mesh, args)
    assert statuses() == ["rejected"]


@case(2)
def what_cannot_be_merged_is_gathered(mesh):
    def filled(q, k, v, i, j):
        return (q @ k.mT).masked_fill(j > i, -1e9).softmax(-1).masked_fill(j > i, 0) @ v

    def rotated(q, k, v, i, j):
        return plain(q, k * (j[:, None] / 8).cos(), v)

    for fn, reason in [(filled, "its weights are filled"), (rotated, "the keys are not read straight")]:
        fresh()
        agrees_by_hand(compiled(by_hand(fn, mesh), guard="off"), fn, mesh, qkv(1, 1, 12, 16))
        assert_fused()
        assert keys_of_sites()[0].startswith(f"gathered whole, since {reason}"), keys_of_sites()
    uneven = qkv(1, 1, 4 + mesh.get_rank(), 16, grad=False)
    with without_codegen(), pytest.raises(inductor_ext.InductorExtError, match="shards of 64 to 80 elements"):
        compiled(by_hand(lambda q, k, v, i, j: plain(q, k, v), mesh))(*uneven)


@case(2)
def grouped_keys_and_documents_travel_small(mesh):
    def fn(q, k, v, documents, slopes):
        k, v = (each[:, :, None].expand(2, 2, 2, 16, 16).reshape(2, 4, 16, 16) for each in (k, v))
        i, j = grid(16)
        scores = torch.einsum("bhid,bhjd->bhij", q, k).tanh() + slopes * replicated(j - i, q)
        apart = ~(documents[:, None, :, None] == documents[:, None, None])
        return torch.einsum("bhij,bhjd->bhid", scores.masked_fill(apart, -1e9).softmax(-1), v)

    documents = torch.randint(3, (2, 16), device=DEVICE).sort().values
    args = [rand(2, 4, 16, 16), rand(2, 2, 16, 16), rand(2, 2, 16, 16), documents, rand(4, 1, 1, std=0.1, grad=False)]
    placements = [SEQUENCE] * 3 + [Shard(1), R]
    traffic = merges(fn, mesh, args, placements)
    assert {size for _, size in traffic.shards} == {args[1].nbytes // 2} and not traffic.gathered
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
    merges(fn, mesh, args, [SEQUENCE] * 3 + [Shard(0), Shard(2), Shard(3)])


@case(2)
def the_result_is_placed_as_in_eager(mesh):
    """DTensor's own choice depends on the shapes."""
    seen = set()
    for fn, batch, heads, queries, keys in [(plain, 1, 1, 4, 64), (plain, 1, 1, 8, 8), (sdpa, 2, 2, 64, 64)]:
        args = [rand(batch, heads, queries, 16), rand(batch, heads, keys, 16), rand(batch, heads, keys, 16)]
        shards = [place(each, mesh, SEQUENCE) for each in args]
        fresh()
        with without_codegen():
            agree(ours := compiled(fn, guard="off"), fn, mesh, args, [SEQUENCE] * 3)
            assert ours(*shards).placements == fn(*shards).placements
        assert_fused()
        seen |= {fn(*shards).placements}
    assert len(seen) > 1


@case(2)
def sdpa_with_a_mask_and_grouped_heads(mesh):
    def fn(q, k, v, bias):
        return sdpa(q, k, v, bias, enable_gqa=True)

    args = [rand(1, 3, 12, 16), rand(1, 1, 12, 16), rand(1, 1, 12, 16), rand(12, 12)]
    merges(fn, mesh, args, [SEQUENCE] * 3 + [Shard(1)])


@case(4)
def dropout_is_that_of_one_process(mesh):
    args = qkv(1, 2, 16, 16)

    def seeded(fn):
        return lambda *args: (torch.manual_seed(1), fn(*args))[1]

    fresh()
    with without_codegen():
        ours = seeded(compiled(dropping, guard="off"))
        agree(ours, ours, mesh, args, [SEQUENCE] * 3)
    assert_fused(2)
    assert keys_of_sites() == ["merged from the shards of 4 ranks", ""]


@case(2)
def one_rank_checks_and_rejects(mesh):
    flags = {"guard": "parity", "atol": 1e-30, "rtol": 0.0, "on_reject": "ignore"}
    fresh()
    with without_codegen():
        fn = compiled(causal, **flags if mesh.get_rank() else {"guard": "off"})
        for _ in range(2):
            agree(fn, causal, mesh, qkv(1, 1, 12, 16), [SEQUENCE] * 3)
    assert statuses() == ["rejected" if mesh.get_rank() else "fused"]


@case(2)
def two_sites_in_a_checkpoint_with_a_plain_mask(mesh):
    def layer(q, k, v):
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v

    def fn(q, k, v):
        return checkpoint(lambda q, k, v: layer(layer(q, k, v), k, v), q, k, v, use_reentrant=False)

    with implicit_replication():
        merges(fn, mesh, qkv(1, 1, 12, 16), [SEQUENCE] * 3, count=2)


@case(4)
def two_dimensional_meshes(mesh):
    square = init_device_mesh(DEVICE, (2, 2))
    for placed in [(HEADS, SEQUENCE), (SEQUENCE, SEQUENCE)]:
        merges(biased, square, [*qkv(1, 2, 16, 16), rand(16, 16)], [placed] * 3 + [(R, R)])


@case(2)
def what_cannot_be_gathered_is_declined(mesh):
    def fn(q, k, v):
        return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)

    declines(fn, mesh, qkv(1, 12, 16), [R, Shard(1), Shard(1)], "exchange")
    declines(fn, mesh, qkv(1, 13, 16), [Shard(1)] * 3, "DTensor")


def on_a_card(mesh, attend):
    """Gives the CPU's flash kernel a rule for DTensors, as the kernels of a card have. `attend` runs it on shards."""

    def handler(op, args, kwargs):
        options = dict(zip(("dropout_p", "is_causal"), args[3:])) | {name: local(each) for name, each in kwargs.items()}
        placed, results = attend(op, args[:3], options)
        return tuple(DTensor.from_local(each, mesh, [placed]) for each in results)

    return {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: handler}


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
