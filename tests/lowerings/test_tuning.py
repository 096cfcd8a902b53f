"""The tuner's decisions and its cache on disk."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from inductor_ext import lowerings, progress
from inductor_ext.errors import InductorExtWarning, KernelBuildError
from inductor_ext.lowerings.autotune import cache, tuner
from inductor_ext.lowerings.backends.base import Choice, backends
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.executor import CompiledPlan
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from tests.faults import with_fault
from tests.lowerings.harness import Driver, Site, check, fused
from tests.lowerings.variants import VARIANTS


@pytest.fixture
def pick(device, monkeypatch):
    """Asks a new tuner to choose among kernels that take as long as their names say."""
    timed = []

    def measure(runs, device):
        timed.append(list(runs))
        return {name: float(name) for name in runs}

    def too_big():
        raise KernelBuildError("does not fit")

    def refuse():
        raise torch.OutOfMemoryError

    def choose(*names, site=None):
        site = site or VARIANTS["causal"](Site.random(device))
        plans = {"big": too_big, "0": lambda: LaunchPlan((AtenCall(refuse, {}),))}
        choices = [Choice(name, plans.get(name, LaunchPlan)) for name in names]
        trial = tuner.Trial(*site.call(site.inputs() | site.outputs()))
        return tuner.Tuner().pick(site.problem("forward"), trial, "forward", choices)[0].name

    monkeypatch.setattr(tuner, "can_time", lambda problem: True)
    monkeypatch.setattr(tuner, "measure", measure)
    choose.timed = timed
    return choose


def test_the_fastest_that_fits_wins_and_is_timed_once(pick):
    assert [pick("3", "big", "1", "2") for _ in range(2)] == ["1", "1"]
    assert pick.timed == [["3", "1", "2"]]


def test_a_choice_that_fails_to_run_is_dropped_but_not_for_good(pick):
    assert pick("0", "2", "1") == "1"
    assert not cache.folder().exists()


def test_nothing_fits(pick):
    with pytest.raises(KernelBuildError, match="does not fit"):
        pick("big", "big")


def test_results_are_kept_by_shape_bucket_and_mask_density(pick, device):
    def padded(keys, visible):
        site = VARIANTS["padding"](Site.random(device, batch=(1,), keys=keys))
        site.aux[0][:, :visible], site.aux[0][:, visible:] = 0, -torch.inf
        return site

    for count, (keys, visible) in [(1, (512, 512)), (1, (500, 500)), (2, (512, 128)), (3, (1024, 1024))]:
        pick("1", "2", site=padded(keys, visible))
        assert len(pick.timed) == count


@pytest.mark.parametrize("damage", [b"", b'{"version": 1, "key', b"[1]", b"\xff\xfe", None])
def test_a_damaged_file_costs_a_warning_and_is_replaced(pick, damage):
    pick("2", "1")
    [path] = cache.folder().iterdir()
    path.write_bytes(path.read_bytes().replace(b"1.0", b'"fast"') if damage is None else damage)
    with pytest.warns(InductorExtWarning, match="damaged tuning cache"):
        assert pick("2", "1") == "1"
    assert json.loads(path.read_text())["ms"] == {"2": 2.0, "1": 1.0}


@pytest.mark.core
def test_results_travel_with_torchs_cache_artifacts(pick, tmp_path, monkeypatch):
    with CacheArtifactManager.with_fresh_cache():
        pick("2", "1")
        artifacts, _ = torch.compiler.save_cache_artifacts()
    for name in ("INDUCTOR_EXT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "elsewhere" / name))
    torch.compiler.load_cache_artifacts(artifacts)
    assert pick("2", "1") == "1" and len(pick.timed) == 1


def test_results_on_disk_are_neither_read_nor_written_with_caches_disabled(pick):
    pick("2", "1")
    with torch._inductor.config.patch(force_disable_caches=True):
        pick("2", "1"), pick("3", "1")
    assert len(pick.timed) == 3 and len(list(cache.folder().iterdir())) == 1


def test_a_cached_winner_that_no_longer_builds_gives_way_to_the_next_fastest(pick, monkeypatch):
    monkeypatch.setattr(cache, "read", lambda key: {"3": 3.0, "big": 1.0, "2": 2.0})
    assert pick("3", "big", "2") == "2"


def test_another_version_is_tuned_again(pick, monkeypatch):
    pick("2", "1")
    monkeypatch.setattr(cache, "VERSION", 2)
    pick("2", "1")
    assert len(pick.timed) == 2


@pytest.mark.parametrize("code", [13, 28], ids=["read-only", "full"])
def test_a_folder_that_cannot_be_written_costs_one_warning(pick, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.os, "replace", refuse)
    with pytest.warns(InductorExtWarning, match="INDUCTOR_EXT_CACHE_DIR") as caught:
        assert [pick("2", "1") for _ in range(2)] == ["1", "1"]
    assert sum(issubclass(w.category, InductorExtWarning) for w in caught) == 1
    assert not list(cache.folder().iterdir())


def test_a_file_in_place_of_the_folder(pick, tmp_path):
    (tmp_path / "cache").write_text("")
    with pytest.warns(InductorExtWarning, match="Cannot write"):
        assert pick("2", "1") == "1"


@pytest.mark.filterwarnings("error")
def test_readers_see_whole_files_while_others_write():
    def write_and_read(n):
        cache.write("key", {f"kernel {m}": n + 1.0 for m in range(200)})
        return set(cache.read("key").values())

    with ThreadPoolExecutor(8) as pool:
        assert all(len(values) == 1 for values in pool.map(write_and_read, range(100)))
    assert len(list(cache.folder().iterdir())) == 1


KILLED = """
import json, os, signal
from inductor_ext.lowerings.autotune import cache

json.dump = lambda record, file, **_: (file.write("{"), file.flush(), os.kill(os.getpid(), signal.SIGKILL))
cache.write("key", {"new": 2.0})
"""


RANK = """
import sys, warnings
from inductor_ext.lowerings.autotune import cache

warnings.simplefilter("error")
print(flush=True), input()
for _ in range(300):
    cache.write("key", {f"kernel {n}": float(sys.argv[1]) for n in range(200)})
    assert len(set(cache.read("key").values())) == 1
"""


@pytest.mark.slow
def test_processes_share_the_folder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, n], **pipes) for n in "12"]
    assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * 2
    for rank in ranks:
        rank.stdin.write(b"\n"), rank.stdin.close()
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert len(list(cache.folder().iterdir())) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_writer_killed_in_mid_write_leaves_the_old_record():
    cache.write("key", {"old": 1.0})
    assert subprocess.run([sys.executable, "-c", KILLED], timeout=120).returncode == -signal.SIGKILL
    assert [path.read_text() for path in cache.folder().glob("*.tmp")] == ["{"]
    assert cache.read("key") == {"old": 1.0}


def test_long_tuning_shows_progress(pick, monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    monkeypatch.setattr(progress, "LOG_EVERY", 0.01)
    monkeypatch.setattr(progress.log, "warning", lambda _, task, *rest: "forward (3/3)" in str(task) and said.set())
    run_all = tuner.in_parallel
    monkeypatch.setattr(tuner, "in_parallel", lambda *args: (run_all(*args), said.wait(10))[0])
    pick("3", "2", "1")
    assert said.is_set()


def test_the_bucket_changes_with_powers_of_two(device):
    driver, buckets = Driver(), []
    for length in (9, 12, 17):
        fused(Site.random(device, batch=(1,), queries=length).frozen(), driver)
        buckets.append(driver.latest["forward"].bucket)
    assert buckets[0] == buckets[1] != buckets[2]
    assert driver.chosen() == {"forward": driver.latest["forward"].kernel}


def test_planted_faults_reach_the_kernels(device, monkeypatch):
    site = Site.random(device, batch=(1,), queries=9).frozen()
    check(site)
    monkeypatch.setattr(source, "finish", with_fault(r"scale / stats.sum", "2 * scale / stats.sum"))
    lowerings.clear_caches()
    with pytest.raises(AssertionError, match="out: error"):
        check(site)


@pytest.mark.gpu
def test_the_pick_for_append_is_the_fastest_when_timed_apart(device):
    from triton.testing import do_bench_cudagraph

    site = Site.random(device, batch=(8, 4), queries=512, keys=1664, width=128, dtype=torch.float16, kv_batch=(8, 1))
    site = VARIANTS["offset_window"](site).frozen()
    site.params = (1152, 1664)
    named, driver = site.inputs() | site.outputs(), Driver(only=None, max_autotune=True)
    driver.run("forward", site, named)
    timed = {each.name for each in driver.latest["forward"].timings if each.ms}
    problem, trial, times = site.problem("forward", max_autotune=True), tuner.Trial(*site.call(named)), {}
    for backend in backends():
        for choice in [] if backend.unsupported(problem) else backend.choices(problem):
            if choice.name in timed:
                run = trial.timed_part(CompiledPlan(choice.plan, problem.device), first=0)
                times[choice.name] = do_bench_cudagraph(run, return_mode="median")
    assert times.keys() == timed
    assert times[driver.latest["forward"].kernel] <= 1.03 * min(times.values()), times


@pytest.mark.gpu
def test_a_slow_host_is_not_in_the_timing(device):
    def launched_late():
        time.sleep(0.001)
        tensor.zero_()

    tensor = torch.ones(8, device=device)
    assert tuner.measure({"late": launched_late}, tensor.device)["late"] < 0.1
