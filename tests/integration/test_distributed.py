"""Real ranks, on gloo over loopback."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from inductor_ext.compat import collectives, inductor
from inductor_ext.distributed import gather_sequence
from inductor_ext.ir.dropout import keep_mask, seed_from_row
from tests.attention import (
    assert_agrees,
    assert_fused,
    biased,
    compiled,
    evaluate,
    plain,
    qkv,
    rand,
    saved_bytes,
    sites,
    statuses,
)
from tests.integration.models import Decoder

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["ddp", "ddp_in_mid_run", pytest.param("ddp_under_cuda_graphs", marks=pytest.mark.gpu)]
)
def test_ranks_check_and_reject_each_for_itself(case, tmp_path):
    run_ranks(case, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "size"), [("fsdp", 2), ("tensor_parallel", 2), ("on_dtensors", 2), ("on_dtensors", 4)]
)
def test_ranks(case, size, tmp_path, device):
    if device == "cuda":
        pytest.skip("the ranks run in Triton's interpreter")
    run_ranks(case, size, tmp_path)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_share_a_card(size, tmp_path):
    run_ranks("at_a_real_size", size, tmp_path)


def run_ranks(case, size, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.integration.ranks", case, str(size), str(tmp_path)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.fixture
def second_of_two_ranks(device):
    """A mesh whose collectives do nothing, for work that needs none."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh(device, (2,))
    dist.destroy_process_group()


@pytest.mark.core
@pytest.mark.parametrize("attention", [biased, pytest.param(F.scaled_dot_product_attention, marks=pytest.mark.gpu)])
def test_dtensors_through_inductor(attention, second_of_two_ranks, device):
    from torch.distributed.tensor import DTensor, Shard

    def sharded(*shards):
        whole = (DTensor.from_local(shard, second_of_two_ranks, [Shard(1)]) for shard in shards)
        return attention(*whole).to_local()

    batch = 1 if attention is biased and torch.__version__.startswith("2.11.") else 2
    dtype, length = (torch.bfloat16, 256) if device == "cuda" else (torch.float32, 12)
    args = [*qkv(batch, 2, length, 32, dtype=dtype), rand(batch, 2, length, length, dtype=dtype)]
    got = evaluate(compiled(sharded), args)
    assert_fused()
    assert_agrees(got, evaluate(attention, args), evaluate(attention, args, wide=True))


@pytest.mark.core
@torch._functorch.config.patch(strict_autograd_cache=True)
def test_dtensor_sites_hit_the_cache(second_of_two_ranks):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    shards = qkv(2, 2, 8, 16, grad=False)
    for placement in (Shard(0), Replicate(), Shard(0)):
        torch._dynamo.reset(), counters.clear()
        got = compiled(plain)(*(DTensor.from_local(shard, second_of_two_ranks, [placement]) for shard in shards))
        assert got.placements == (placement,)
        torch.testing.assert_close(got.to_local(), plain(*shards))
    assert set(statuses()) == {"fused"} and counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_inductors_own_rewrite_is_kept_off_declined_dtensors(second_of_two_ranks):
    from torch.distributed.tensor import DTensor, Shard

    def over_queries(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(-2) @ v

    shards = qkv(2, 2, 16, 16, grad=False)
    got = compiled(over_queries)(*(DTensor.from_local(shard, second_of_two_ranks, [Shard(0)]) for shard in shards))
    assert statuses() == ["declined"]
    torch.testing.assert_close(got.to_local(), over_queries(*shards))


@pytest.mark.core
@pytest.mark.parametrize("balanced", [True, False])
def test_how_context_parallel_shows_itself_and_orders_its_shards(balanced, second_of_two_ranks, device, monkeypatch):
    from torch.distributed.tensor.experimental import _attention, context_parallel

    monkeypatch.setattr(_attention._cp_options, "enable_load_balance", balanced)
    positions = torch.arange(8, device=device)
    with context_parallel(second_of_two_ranks, buffers=[positions], buffer_seq_dims=[0]):
        assert torch.ops.aten._scaled_dot_product_flash_attention.default in collectives.ring_operators()
        assert collectives.ring_is_balanced() == balanced
        group = second_of_two_ranks.get_group().group_name
        assert collectives.context() == collectives.ContextShards(8, balanced, rank=1, size=2, group=group)
        assert positions.tolist() == ([2, 3, 4, 5] if balanced else [4, 5, 6, 7])
    assert not collectives.ring_operators() and collectives.context() is None


@pytest.mark.slow
@pytest.mark.core
def test_ddps_parts_compile_whenever_the_collector_frees_an_earlier_one(second_of_two_ranks, device, monkeypatch):
    def compile_graph(*arguments):
        frames.clear()
        frames.extend(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "run_node")
        return usual(*arguments)

    usual, frames = inductor.compile_graph, []  # held as a reference cycle would hold them
    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
    model = Decoder(*(torch.nn.Linear(32, 32) for _ in range(3))).to(device)
    x = rand(4, 32, grad=False)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.004, init_sync=False)
    torch.testing.assert_close(torch.compile(ddp, backend="inductor_ext")(x), model(x))
    assert frames


@pytest.mark.core
def test_only_shards_are_saved_whether_a_site_merges_or_gathers(second_of_two_ranks):
    from torch.distributed.tensor import DTensor, Shard

    def by_hand(q, k, v):
        k, v = gather_sequence(k, second_of_two_ranks, 2), gather_sequence(v, second_of_two_ranks, 2)
        return (q @ k.mT).softmax(-1).tril() @ v

    shards = qkv(1, 1, 16, 16)
    whole = [DTensor.from_local(shard, second_of_two_ranks, [Shard(2)]) for shard in shards]
    for fn, args in [(by_hand, shards), (plain, whole)]:
        assert saved_bytes(compiled(fn, guard="off"), *args) < 5 * shards[0].nbytes  # the operands and the output
    assert [(site.status, site.formula["keys"][:6]) for site in sites()] == [("fused", "gather"), ("fused", "merged")]


def test_a_seed_for_later_rows_continues_the_mask():
    rows, columns, head = torch.arange(8)[:, None], torch.arange(64), torch.tensor(3)
    for seed in torch.randint(2**62, (20, 1)):
        for first in (0, 5, 2**20):
            later = keep_mask(seed_from_row(seed, first), 0.5, head, rows, columns)
            assert torch.equal(later, keep_mask(seed, 0.5, head, rows + first, columns))
