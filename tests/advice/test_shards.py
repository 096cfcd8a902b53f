"""Advice on DTensors, and under `context_parallel`."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.experimental._context_parallel import _attention as cp
from torch.testing._internal.distributed.fake_pg import FakeStore

import inductor_ext
from inductor_ext.distributed import gather_sequence
from tests.advice.following import D, H, T, assert_advice, assert_matched, weights
from tests.attention import DEVICE, biased, compiled, plain, qkv, rand, scores, sites
from tests.integration.rings import in_a_ring
from tests.integration.test_context_parallel import LENGTH, said, second_of_two_ranks, shards, spans

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


@pytest.fixture
def placed():
    """Makes operands for the first of two ranks. Matching needs no second."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = DeviceMesh(DEVICE, [0, 1])
    yield lambda *placements, heads=H: [
        distribute_tensor(each, mesh, [placement], src_data_rank=None)
        for each, placement in zip(qkv(1, heads, T, D), placements, strict=True)
    ]
    dist.destroy_process_group()


def test_advice_on_dtensors(placed):
    def dropped(q, k, v):
        return F.dropout(weights(q, k)) @ v

    def divided_last(q, k, v):
        return (e := scores(q, k).exp()) @ v / e.sum(-1, keepdim=True)

    def batched(q, k, v):
        return torch.bmm(torch.bmm(q[0], k[0].mT).softmax(-1), v[0])

    whole, heads, sequence, width = Replicate(), Shard(1), Shard(2), Shard(3)
    assert_advice("replicate them, or shard them evenly", plain, *placed(width, width, whole))
    assert_advice("use softmax", divided_last, *placed(heads, heads, heads))
    for placement in (whole, heads, sequence):
        assert_matched(plain, *placed(placement, placement, placement))
    assert_advice("shard the queries", plain, *placed(whole, whole, heads))
    assert_matched(plain, *placed(heads, whole, heads))
    assert_advice("over every dimension of the mesh", dropped, *placed(whole, whole, whole))
    assert_matched(dropped, *placed(heads, heads, heads))
    assert_advice("a multiple of the number of ranks", batched, *placed(heads, heads, heads, heads=3))
    assert_matched(batched, *placed(heads, heads, heads, heads=4))


def test_advice_on_partial_values(placed):
    q, k, v = placed(*[Replicate()] * 3)
    v = DTensor.from_local(v.to_local(), v.device_mesh, [Partial()])
    assert_advice("redistribute the tensors first", plain, q, k, v)
    assert_matched(plain, q, k, v.redistribute(placements=[Replicate()]))


def test_advice_on_one_of_several_results_that_is_kept_and_sharded_over_the_sequence(placed):
    args = placed(*[Shard(2)] * 3)

    def kept(q, k, v):
        top = (s := scores(q, k)).detach().max(-1, keepdim=True).values
        return (s - top).softmax(-1) @ v, top

    def gathered(q, k, v):
        return kept(q, *(gather_sequence(each, args[0].device_mesh, 2) for each in (k, v)))

    assert_advice("pass local tensors", kept, *args)
    assert {site.status for site in inductor_ext.explain(gathered, *map(DTensor.to_local, args)).sites} == {"matched"}


def test_advice_on_a_slice_with_steps_across_the_shards(placed):
    def stepped(q, k, v):
        s = scores(q, k)
        s[:, :, ::2] += 1
        return s.softmax(-1) @ v

    def selected(q, k, v):
        s, is_even = scores(q, k), DTensor.from_local(torch.arange(T, device=DEVICE)[:, None] % 2 == 0, q.device_mesh)
        return torch.where(is_even, s + 1, s).softmax(-1) @ v

    assert_advice("with `torch.where`", stepped, *placed(*[Shard(2)] * 3))
    assert_matched(selected, *placed(*[Shard(2)] * 3))


@pytest.mark.parametrize("part", [lambda s: s.tensor_split([3], 2)[1], lambda s: s[:, :, 3:].data])
def test_advice_on_a_write_that_dtensor_would_lose(part, placed):
    def fn(q, k, v):
        part(s := scores(q, k)).mul_(2)
        return s.softmax(-1) @ v

    assert_advice("with `torch.where`", fn, *placed(*[Shard(2)] * 3))


def test_advice_on_a_plain_bias_that_is_learned(placed):
    args, bias = placed(*[Shard(1)] * 3), rand(T, T)
    with implicit_replication():
        assert_advice("make it a DTensor", biased, *args, bias)
    assert_matched(biased, *args, DTensor.from_local(bias, args[0].device_mesh))


def test_advice_on_torchs_own_layer_with_dtensors(placed):
    x, layer = placed(*[Replicate()] * 3)[0][0], torch.nn.MultiheadAttention(D, H, device=DEVICE)
    assert_matched(lambda x: layer(x, x, x)[0], x.to_local())
    distribute_module(layer, x.device_mesh)
    assert_advice("or pass local tensors", lambda x: layer(x, x, x)[0], x)


@pytest.fixture
def mesh():
    with second_of_two_ranks() as found:
        yield found


def assert_stays_local(words, fn, mesh, *args, **options):
    (message,) = said(fn, mesh, *args, **options)
    assert words in message.partition("To span the whole sequence, ")[2] and not any(spans())
    inductor_ext.reset()


def assert_spans(fn, mesh, *args):
    assert not said(fn, mesh, *args)
    assert spans() == [True]


def test_advice_on_uneven_shards(mesh, monkeypatch):
    monkeypatch.setattr(cp._cp_options, "enable_load_balance", False)  # with it, torch refuses them itself
    assert_stays_local("pad the sequence", compiled(plain), mesh, *shards(), whole=2 * LENGTH + 1)
    assert_spans(compiled(plain), mesh, *shards())


def test_advice_on_dtensors_that_are_not_sharded_over_the_sequence(mesh):
    replicas = [DTensor.from_local(each, mesh) for each in shards()]
    assert_stays_local("shard them so, or pass local tensors", compiled(plain), mesh, *replicas)
    assert_spans(compiled(plain), mesh, *shards())


@pytest.mark.parametrize("dynamic", [False, True])
def test_advice_on_one_dynamic_length(mesh, dynamic):
    def fn(q, k, v):
        return plain(q, k, v)

    args = shards()
    torch._dynamo.mark_dynamic(args[0], 2)
    assert_stays_local("with dynamic=False or dynamic=True", compiled(fn, dynamic=None), mesh, *args)
    assert_spans(compiled(fn, dynamic=dynamic), mesh, *shards())


def test_advice_on_a_bias_that_holds_for_one_shard(mesh):
    def by_length(q, k, v):
        return biased(q, k, v, torch.arange(LENGTH, device=DEVICE) / torch.tensor(q.shape[2]))

    def gathered(q, k, v, positions):
        k, v, positions = gather_sequence(k, mesh, 2), gather_sequence(v, mesh, 2), gather_sequence(positions, mesh, 0)
        return biased(q, k, v, positions / (2 * LENGTH))

    assert_stays_local("through inductor_ext.distributed.gather_sequence", compiled(by_length), mesh, *shards())
    assert_spans(compiled(gathered), mesh, *shards(), torch.arange(LENGTH, 2 * LENGTH, device=DEVICE))


def in_torchs_ring(fn, mesh, *args):
    """The advice of each site that is declined, or whose warning says that it stays local."""
    inductor_ext.reset()
    whole = torch.zeros(2 * LENGTH, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught, in_a_ring(mesh, [whole], [0], balanced=False), torch.no_grad():
        warnings.simplefilter("always")
        compiled(fn)(*args)
    local = [str(each.message) for each in caught if "sees only this rank's keys" in str(each.message)]
    return " ".join([*local, *(site.advice for site in sites())])


@pytest.mark.skipif(DEVICE != "cpu", reason="it puts torch's ring around the CPU's kernel")
def test_advice_on_library_calls_under_context_parallel(mesh):
    def imported_early(q, k, v):
        return torch._C._nn.scaled_dot_product_attention(q, k, v)

    args, layer = shards(), torch.nn.MultiheadAttention(D, H)
    x = args[0][0].transpose(0, 1)
    assert "call it as `F.scaled_dot_product_attention`" in in_torchs_ring(imported_early, mesh, *args)
    assert "call scaled_dot_product_attention" in in_torchs_ring(lambda x: layer(x, x, x, need_weights=False), mesh, x)
    assert not in_torchs_ring(lambda *args: F.scaled_dot_product_attention(*args), mesh, *args) and spans() == [True]


@pytest.mark.skipif(DEVICE != "cpu", reason="it puts torch's ring around the CPU's kernel")
def test_advice_on_a_mask_in_torchs_ring(mesh):
    def written_out(q, k, v, mask):
        return biased(q, gather_sequence(k, mesh, 2), gather_sequence(v, mesh, 2), mask)

    args = *shards(), rand(1, 1, LENGTH, 2 * LENGTH, grad=False)
    ring = in_a_ring(mesh, [torch.zeros(2 * LENGTH)], [0], balanced=False)
    with ring, torch.no_grad(), pytest.raises(RuntimeError, match="expanded size"):  # torch's own ring fails on it
        compiled(lambda *args: F.scaled_dot_product_attention(*args))(*args)
    assert [site.advice for site in sites()] == ["gather the keys and values, and write the attention out"]
    assert not in_torchs_ring(written_out, mesh, *args) and spans() == [True]
