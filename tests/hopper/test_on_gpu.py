"""The Hopper kernels against float64, on a Hopper card."""

import math
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.lowerings import kernels
from inductor_ext.lowerings.backends.hopper.backward import BackwardConfig
from inductor_ext.lowerings.backends.hopper.forward import ForwardConfig
from inductor_ext.lowerings.device import device_of
from tests.hopper.sites import check_on_hopper, make_site
from tests.lowerings.harness import B0, BF16, COL, FP16, ROW, error, fused, plain, saved_of
from tests.lowerings.variants import VARIANTS, keep_only
from tests.public.helpers import python

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper card")]
HALF = {"causal", "left_padding", "padding_dropout", "softcap", "learned_bias", "sinks"}
LEARNED_PER_ROW = {"gathered_lines", "learned_divisor", "head_mask"}
BIASED = {"learned_bias", "pair_bias", "bias_under_padding"}
NOT_TAKEN = {"relative_table", "zeroed_after_softmax", "rows_and_columns", "shifted_bias"}


@pytest.fixture(autouse=True)
def use_processors(monkeypatch, tmp_path):
    """With few programs each runs many items, and its rings go round many times."""
    card = device_of(torch.device("cuda", 0))

    def use(count):
        monkeypatch.setattr(kernels, "device_of", lambda device: replace(card, num_sms=count))

    use(3)
    monkeypatch.setenv("INDUCTOR_EXT_CACHE_DIR", str(tmp_path))
    yield use
    lowerings.clear_caches()


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in NOT_TAKEN])
def test_every_form(name):
    number = list(VARIANTS).index(name)
    width, dtype = (64, 128, 32, 128, 80)[number % 5], FP16 if name in HALF else BF16
    queries, keys = ((333, 400), (512, 512), (401, 523), (200, 656))[number % 4]
    keys -= keys % 8 if name in BIASED else 0
    site = make_site(name, "cuda", queries=queries, keys=keys, width=width, dtype=dtype)
    if name in LEARNED_PER_ROW:
        site.aux = [tensor.detach() for tensor in site.aux]
    check_on_hopper(site)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("offset_window", ForwardConfig(3, 128), BackwardConfig(64)),
        ("bias_under_padding", ForwardConfig(2, 64), BackwardConfig(64)),
        ("learned_bias", ForwardConfig(3, 64), BackwardConfig(128)),
    ],
)
def test_other_configurations(name, forward, backward, monkeypatch):
    monkeypatch.setattr("inductor_ext.lowerings.backends.hopper.forward.forward_configs", lambda problem: [forward])
    monkeypatch.setattr("inductor_ext.lowerings.backends.hopper.backward.backward_configs", lambda problem: [backward])
    assert check_on_hopper(make_site(name, "cuda", queries=700, keys=904)).chosen()["forward"] == forward.name


@pytest.mark.parametrize(("name", "width"), [("bias_under_padding", 64), ("pair_bias", 32), ("learned_bias", 40)])
def test_a_shared_bias_gets_its_gradient_in_the_same_pass(name, width):
    site = make_site(name, "cuda", batch=(5, 2), width=width)
    site.query.requires_grad_(name != "learned_bias")
    passes = check_on_hopper(site).chosen()
    assert passes.keys() == {"forward", "backward"} and passes["backward"].endswith("with bias")


@pytest.mark.parametrize("width", [128, 256])
def test_grouped_heads_whole_and_split(use_processors, width):
    for processors in (1, 5, 132):
        use_processors(processors)
        lowerings.clear_caches()
        check_on_hopper(make_site("additive_causal", "cuda", batch=(2, 4), kv_batch=(2, 1), width=width))


def test_lengths_around_the_tiles_edges():
    for queries, keys in [(33, 2), (65, 127), (191, 129), (193, 7), (129, 1025)]:
        check_on_hopper(make_site("causal", "cuda", queries=queries, keys=keys, width=24, value_width=48))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("left_padding", {}),
        ("dense", {"queries": 64, "keys": 128, "dtype": FP16}),
        ("offset_window", {"width": 192, "value_width": 128}),
        ("top_k", {"width": 24, "value_width": 200}),
        ("softcap", {"queries": 512, "keys": 512, "kv_batch": (2, 1)}),
        ("padding_dropout", {"width": 160}),
        ("learned_bias", {}),
        ("causal_buffer", {"queries": 401, "keys": 523}),
    ],
)
def test_large_heads(name, sizes):
    check_on_hopper(make_site(name, "cuda", **{"width": 256, **sizes}))


@pytest.mark.parametrize(("width", "value_width"), [(72, 72), (96, 40), (128, 88)])
def test_heads_that_are_no_power_of_two(width, value_width):
    check_on_hopper(make_site("causal", "cuda", width=width, value_width=value_width))


@pytest.mark.parametrize(("width", "queries", "keys"), [(128, 512, 512), (64, 333, 401)])
def test_a_stored_mask_is_read_as_bits(width, queries, keys):
    site = make_site("dense", "cuda", queries=queries, keys=keys, width=width)
    keep = torch.rand(2, queries, keys, device="cuda") > 0.5
    keep[0, :128], keep[1, :, 128:256], keep[1, 200] = True, False, False
    keep_only(site, site.read(keep, B0, ROW, COL), fill=-1e9)
    assert lowerings.mask_of(site.describe()).has_bits
    check_on_hopper(site)


def test_operands_cut_from_one_projection():
    site = make_site("causal", "cuda", batch=(2, 3, 2), queries=300, keys=300)
    packed = torch.randn(2, 300, 3, 3, 2, 64, device="cuda", dtype=BF16)
    site.query, site.key, site.value = (x.requires_grad_() for x in packed.permute(2, 0, 3, 4, 1, 5))
    site.value = site.value.detach()[:1].expand(site.key.shape).requires_grad_()
    check_on_hopper(site)


@pytest.mark.parametrize("trained", ["query", "key"])
def test_frozen_operands(trained):
    site = make_site("dense", "cuda", batch=(), width=64 if trained == "key" else 128).frozen()
    getattr(site, trained).requires_grad_()
    check_on_hopper(site)


def test_nans_and_huge_logits_stay_in_their_rows():
    site = make_site("dense", "cuda")
    with torch.no_grad():
        site.query[0, 0, 70, 3] = math.nan
        site.query[1, 2, 200] *= 2.0**15
    check_on_hopper(site)


@pytest.mark.parametrize("width", [64, 128])
def test_offset_keys_and_values_leave_the_query_gradient_no_worse_than_eager(width):
    site = make_site("dense", "cuda", queries=512, keys=512, width=width)
    site.key, site.value = ((x.detach() + 8).requires_grad_() for x in (site.key, site.value))
    want = plain(site, exact=True)["query"]
    assert error(fused(site, only="hopper")["query"], want) <= error(plain(site, exact=False)["query"], want)


def test_graph_replays_on_a_side_stream():
    site = make_site("causal", "cuda")
    driver, inputs, outputs, gradients = check_on_hopper(site), site.inputs(), site.outputs(), site.gradients()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        driver.run("forward", site, inputs | outputs)
        driver.run("backward", site, inputs | saved_of(outputs) | gradients)
    for _ in range(3):
        site.key.detach().normal_()
        graph.replay()
        want = plain(site, exact=True)
        for name, got in {"out": outputs["OUT"], "query": gradients["DQ"], "key": gradients["DK"]}.items():
            assert error(got, want[name]) < 1e-2, name


def test_a_new_thread_can_launch_on_new_tensors():
    site = make_site("dense", "cuda", width=128).frozen()
    driver, inputs, outputs = check_on_hopper(site), site.inputs(), site.outputs()
    inputs["K"] = site.key = torch.randn_like(site.key)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(driver.run, "forward", site, inputs | outputs).result()
    assert error(outputs["OUT"], plain(site, exact=True)["out"]) < 1e-2


def test_forward_gives_the_same_bits_however_items_are_dealt(use_processors):
    site = make_site("documents", "cuda", batch=(4, 8), queries=2048, keys=2048, width=128).frozen()
    few = fused(site, only="hopper")["out"]
    use_processors(132)
    lowerings.clear_caches()
    assert all(torch.equal(fused(site, only="hopper")["out"], few) for _ in range(10))


def assert_same_bits(again, first):
    assert [name for name in ("out", "key", "value") if not torch.equal(again[name], first[name])] == []


@pytest.mark.parametrize(("width", "value_width"), [(24, 200), (64, 64)])
def test_slow_loads_of_a_mask_change_no_bit(use_processors, width, value_width):
    """The reads of a fetched bias queue behind them, while the loader waits to fill that buffer again."""
    use_processors(132)
    site = make_site("top_k", "cuda", batch=(2, 8), queries=2048, keys=2048, width=width, value_width=value_width)
    keep = site.aux[0]
    site.aux[0] = keep.new_zeros(*keep.shape, 16384)[..., 0].copy_(keep)
    first = fused(site, only="hopper")
    for _ in range(50):
        assert_same_bits(fused(site, only="hopper"), first)


NEIGHBOUR = """
import torch

x = torch.ones(8192, 8192, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.mark.parametrize("width", [64, 128, 256])
def test_another_process_on_the_card_changes_no_bit(use_processors, width):
    """The card switches between processes in the middle of a kernel."""
    use_processors(132)
    site = make_site("dense", "cuda", batch=(2, 2048 // width), queries=8192, keys=8192, width=width)
    first = fused(site, only="hopper")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline()
            for _ in range(30):
                again = fused(site, only="hopper")
                assert_same_bits(again, first)
                assert error(again["query"], first["query"].double()) < 1e-2  # summed in no fixed order
        finally:
            neighbour.kill()


MEMCHECK = """
from tests.hopper.sites import make_site
from tests.lowerings.harness import fused

site = make_site("bias_under_padding", "cuda", batch=(4, 2), queries=150, keys=200, width=40, kv_batch=(4, 1))
assert all(x.isfinite().all() for x in fused(site, only="hopper").values())
site = make_site("top_k", "cuda", queries=150, keys=203, width=104)
assert all(x.isfinite().all() for x in fused(site, only="hopper").values())
site = make_site("causal_buffer", "cuda", queries=150, keys=203, width=136)
assert all(x.isfinite().all() for x in fused(site, only="hopper").values())
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_on_ragged_sizes():
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "regex=hopper_|attention_"]
    # Without caching, each tensor ends where its allocation does.
    done = python("-c", MEMCHECK, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, prefix=sanitizer)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, (done.stdout + done.stderr)[-3000:]
