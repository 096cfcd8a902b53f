"""Inductor's workers build a site's kernels while its graph compiles, and a tiny site needs few."""

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import lowerings
from inductor_ext.integration import fuse_attention
from inductor_ext.ir.index import TINY_WORK
from inductor_ext.lowerings import executor
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.plan import Launch
from inductor_ext.runtime import registry
from tests.attention import DEVICE, assert_agrees, assert_fused, compiled, evaluate, qkv, sites
from tests.public.helpers import python

IN_A_WORKER = """
import os
from inductor_ext.lowerings.codegen import compiler, launches
from inductor_ext.lowerings.plan import Buffer
from tests.lowerings.harness import CARDS, Site

plan = launches.zeroing(Site.random("meta").problem("forward", CARDS[90]), [Buffer("SUMS", (64,))])
(build,) = compiler.build_ahead([plan], CARDS[90])
build.result()
assert not compiler.build_ahead([plan], CARDS[90])
built = sorted(os.listdir(os.environ["TRITON_CACHE_DIR"]))
assert compiler.binary_of(plan.nodes[0], CARDS[90]).kernel.asm["cubin"]
assert built and sorted(os.listdir(os.environ["TRITON_CACHE_DIR"])) == built
"""


def padded(q, k, v, is_real):
    return F.scaled_dot_product_attention(q, k, v, is_real[:, None, None])


def padded_batch(length):
    return *qkv(2, 1, length, 16), torch.arange(length, device=DEVICE) < torch.tensor([[length], [9]], device=DEVICE)


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_that_the_first_step_builds_was_started_during_the_compile(monkeypatch, dynamic):
    started, missed, binary_of = set(), [], executor.binary_of

    def build_ahead(plans, device):
        started.update(compiler._key(x, device) for plan in plans for x in plan.nodes if isinstance(x, Launch))
        return []

    def noting_misses(launch, device):
        missed.extend([] if compiler._key(launch, device) in started else [launch.kernel.name])
        return binary_of(launch, device)

    for module in (lowerings, compiler, builder):
        monkeypatch.setattr(module, "can_build_ahead", lambda device: True)
    for module in (compiler, builder):
        monkeypatch.setattr(module, "build_ahead", build_ahead)
    monkeypatch.setattr(executor, "binary_of", noting_misses)
    lowerings.clear_caches()
    with torch.compiler.config.patch(force_disable_caches=True):
        evaluate(compiled(padded, dynamic=dynamic), padded_batch(140))
    assert_fused()
    assert {"block_mask_states", "attention_peaks", "attention_backward_dq"} <= {key[0].name for key in started}
    assert not missed


@pytest.mark.core
@pytest.mark.slow
def test_a_worker_builds_into_the_cache_that_this_process_reads(tmp_path):
    variables = {"TRITON_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "2", "TRITON_INTERPRET": "0"}
    result = python("-c", IN_A_WORKER, env=variables)
    assert result.returncode == 0, result.stderr


def test_a_tiny_site_is_one_launch_and_still_shows_its_mask(quick, monkeypatch):
    may_compute_all_blocks = fuse_attention.may_compute_all_blocks
    monkeypatch.setattr(fuse_attention, "TINY_WORK", TINY_WORK)
    monkeypatch.setattr(
        fuse_attention, "may_compute_all_blocks", lambda *site: may_compute_all_blocks(*site[:2], torch.device("cuda"))
    )
    for dynamic, launches in ((False, 1), (True, 3)):
        inductor_ext.reset()
        torch._dynamo.reset()
        args = padded_batch(140)
        results = evaluate(compiled(padded, dynamic=dynamic), args)
        assert_agrees(results, evaluate(padded, args), evaluate(padded, args, wide=True))
        assert_fused()
        assert len(registry.plans(sites()[0].id)["forward"].nodes) == launches
        assert sites()[0].tiles["empty"] == 2
